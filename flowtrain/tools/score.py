"""Scoring each checkpoint of a run once, with the validation of its config."""

import contextlib
import dataclasses
import gc
import json
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from .._util.checks import Refusal
from .._util.filenames import SCORED, STATS
from .._util.samples import SampleFolder
from .._util.stats_file import read_stats
from .._util.text import json_safe, printable, some
from .._util.trees import diff, named
from ..base_trainer import BaseTrainer
from ..callbacks import EarlyStopping, MinSaver, SendStat
from ..callbacks.notify.scores import Scores, ScoreSender
from ..checkpoint.checkpoint import Checkpoint, DamagedCheckpoint
from ..checkpoint.formats import format6
from ..checkpoint.store import CHECKPOINTS, Store
from ..loop.run import Run
from ..loop.start.resume import Restored, load_state
from ..model.state import Params
from ..parallel import processes
from ..parallel.live_state import with_values
from ..rundir import status
from ..rundir.lock import Lock
from ..rundir.storage import files
from ..rundir.storage.locations import Location, path_text
from ..weights.restore import ParamRestore, SaverRestore

_POLL_SECONDS = 1.0
_MOST_PRINTED = 12


def wait_for_checkpoints(run: Location, watch: bool) -> None:
    """Refuses a folder that has none and, unless it is watched, will have none."""
    if watch and not _state(run):
        print(f"Waiting for a run to start in {run}.", flush=True)
        while not _state(run):
            time.sleep(files.poll_pause(run, _POLL_SECONDS))
    if not (_checkpoints(run) or (watch and _state(run) == "alive")):
        raise Refusal(
            f"{run} holds no checkpoint. Expected the folder of a run that has a ModelSaver."
        )


def score_all(trainer: BaseTrainer, run: Location, folder: Location, watch: bool) -> bool:
    """Writes the scores to `folder`. Returns False if a checkpoint was damaged.

    With `watch`, the script's `SendStat`s send each new score.
    """
    if not processes.is_alone():
        raise Refusal("It runs in a single process. Start it as one task.")
    listed = trainer._callbacks()
    if not any(callback.answers_eval for callback in listed):
        raise Refusal("The script's config has no validation. Add an InferenceRunner to it.")
    skipped: set[Location] = set()
    senders = [one._score_sender() for one in listed if watch and isinstance(one, SendStat)]
    with _claim(folder), contextlib.ExitStack() as ending:
        results, scorer = _Results(folder), _Scorer(trainer, folder)
        for sender in senders:
            ending.callback(sender.close)
        for row in results.rows():
            _show(f"{row['checkpoint']} (scored before)", row["stats"])
        while True:
            is_last_round = not watch or _state(run) == "ended"
            for checkpoint in _checkpoints(run):
                if checkpoint.path in skipped:
                    continue
                try:
                    _score(checkpoint, run, scorer, results, senders)
                except DamagedCheckpoint as error:
                    print(printable(f"{error} It is skipped."), flush=True)
                    skipped.add(checkpoint.path)
                checkpoint.copy.release()
            if is_last_round:
                break
            for sender in senders:
                sender.send_if_due()
            time.sleep(files.poll_pause(run, _POLL_SECONDS))
    if results.rows():
        print(f"The scores are in {folder / STATS}.")
    return not skipped


class _Scorer:
    """Loads checkpoints as a resume does, so that validation sees the step and state that it saw.

    Args:
        trainer: The script's. It gets each checkpoint, since an inferencer may refer to it.
        folder: It takes the place of `log_dir`, for what the inferencers write.
    """

    def __init__(self, trainer: BaseTrainer, folder: Location) -> None:
        self.trainer, self._folder = trainer, folder
        self._is_open = False

    def load(self, checkpoint: Checkpoint) -> None:
        """The model is built and compiled once, and again only after a load has failed."""
        trainer, is_whole = self.trainer, format6.RUN in checkpoint.contents
        was_open, self._is_open = self._is_open, False
        if not was_open:
            init = (SaverRestore if is_whole else ParamRestore)(checkpoint.path)
            changes: dict[str, Any] = {
                "log_dir": self._folder,
                "session_init": init,
                "resume": False,
            }
            trainer._switch_to(dataclasses.replace(trainer.config, **changes))
            gc.collect()  # frees the earlier model's memory
        run, evaluator = trainer._open()
        evaluator.saved_params = None if is_whole else _load_weights(run, checkpoint)
        if is_whole and was_open:
            saved = Restored(run, checkpoint).saved
            run.hooks.states.load(saved, run.hooks.callbacks, is_last_chance=False)
        self._is_open = True

    def score(self) -> Scores:
        trainer = self.trainer
        for callback in trainer._run.hooks.callbacks.values():
            if isinstance(callback, MinSaver | EarlyStopping):
                callback.on_setup()  # which only declares which way its stat is better
        with (
            trainer._run.hooks.only(lambda callback: callback.answers_eval),
            trainer.monitors._collecting_samples() as samples,
        ):
            stats = trainer.evaluate()
        texts = {name: x for (name, kind), x in samples.items() if kind == "text"}
        images = {name: x for (name, kind), x in samples.items() if kind == "image"}
        directions = {name: trainer.monitors.direction(name) for name in stats}
        return Scores(trainer.global_step, trainer.epoch_num, stats, directions, texts, images)


def _load_weights(run: Run, checkpoint: Checkpoint) -> Params:
    """For a checkpoint with no optimizer state and no progress. Returns its evaluation weights."""
    live, progress, specs = run.learner.live, run.progress, checkpoint.specs("params")
    for name, wanted, found in diff(named(live.state.params), checkpoint.shapes("params")):
        raise ValueError(f"The model has changed: {name} was {found} and is now {wanted}.")
    if checkpoint.contents["format"] >= 4:  # before it, nothing could be unfrozen
        constants = [name for name, spec in specs.items() if spec.get("under") == format6.FROZEN]
        run.freezing.load_constants(constants)
    load_state(checkpoint, live)
    progress.step = checkpoint.contents["step"]
    progress.epoch = -(-progress.step // progress.steps_per_epoch)
    # The model may choose these by the optimizer's state, so it cannot be asked again.
    return with_values(live.state.params, checkpoint.read(format6.EVALUATION))


def _state(run: Location) -> str | None:
    try:
        return "alive" if status.read(run).is_running else "ended"
    except FileNotFoundError:
        return None


def _checkpoints(run: Location) -> list[Checkpoint]:
    """By step, and a regular one before a best one."""
    found = []
    for store in [run / CHECKPOINTS, *files.matching(run, "min-*"), *files.matching(run, "max-*")]:
        with contextlib.suppress(FileNotFoundError):  # it has just been moved aside
            found += Store(store).checkpoints()
    return sorted(found, key=lambda checkpoint: checkpoint.order[0])


class _Results:
    """The scores so far. scored.json has their checkpoints too, and stats.jsonl is made from it."""

    def __init__(self, folder: Location) -> None:
        self.folder, self._samples = folder, SampleFolder(folder)

    def rows(self) -> list[dict[str, Any]]:
        path = self.folder / SCORED
        fix = "Delete it to score everything again."
        return list(files.read_json(path, fix)) if path.exists() else []

    def add(self, name: str, checkpoint: Checkpoint, scores: Scores) -> None:
        step, saved = checkpoint.contents["step"], checkpoint.contents["time"]
        for sample, content in (*scores.texts.items(), *scores.images.items()):
            self._samples.add(sample, step, content)
        row = {"global_step": step, "epoch_num": scores.epoch, **json_safe(scores.stats)}
        rows = [*self.rows(), {"checkpoint": name, "saved": saved, "step": step, "stats": row}]
        files.write(self.folder / SCORED, json.dumps(rows, indent=1).encode())
        newest = {row["step"]: row["stats"] for row in rows}  # a rollback repeats steps
        lines = [json.dumps(newest[step]) + "\n" for step in sorted(newest)]
        files.write(self.folder / STATS, "".join(lines).encode())


def _is_scored(name: str, checkpoint: Checkpoint, rows: list[dict[str, Any]]) -> bool:
    """A step that is saved again is new, but its copy in another store has the same weights."""
    return any(
        row["saved"] == checkpoint.contents["time"]
        or Path(str(row["checkpoint"])).parent != Path(name).parent
        for row in rows
        if row["step"] == checkpoint.order[0]
    )


def _score(
    checkpoint: Checkpoint,
    run: Location,
    scorer: _Scorer,
    results: _Results,
    senders: Sequence[ScoreSender],
) -> None:
    """Retention may remove a checkpoint at any moment, and any read may then fail."""
    name = path_text(checkpoint.path, run)
    try:
        with contextlib.suppress(OSError, ValueError, KeyError):  # `verify` tells what is wrong
            if _is_scored(name, checkpoint, results.rows()):
                return
        scorer.load(checkpoint.verify())
    except Exception as error:
        if files.is_whole(checkpoint.path):
            error.add_note("flowtrain eval needs the script and settings that the run had.")
            raise
    if not files.is_whole(checkpoint.path):  # a read that succeeded may still have missed a part
        print(printable(f"{name} was removed before it could be read."), flush=True)
        return
    scores = scorer.score()
    results.add(name, checkpoint, scores)
    _show(name, scores.stats)
    for sender in senders:
        sender.add(run.name, scores, read_stats(results.folder))


def _show(name: str, stats: dict[str, float]) -> None:
    shown = [
        f"{stat} {float(value):.6g}"
        for stat, value in sorted(stats.items(), key=lambda item: "/" in item[0])
        if stat not in ("global_step", "epoch_num")
    ]
    print(printable(f"{name}: {some(shown, _MOST_PRINTED)}"), flush=True)


@contextlib.contextmanager
def _claim(folder: Location) -> Iterator[None]:
    """The lock of the results' folder, which is not the run's."""
    with contextlib.ExitStack() as stack:
        try:
            stack.enter_context(Lock(folder).held())
        except (RuntimeError, OSError) as error:
            why = "it is not writable" if isinstance(error, OSError) else "another eval is using it"
            raise Refusal(f"Cannot keep scores in {folder}: {why}. Pass --output.") from error
        yield
