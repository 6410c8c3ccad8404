"""`flowtrain eval`: scoring each checkpoint of a run once, with the run's own validation."""

import contextlib
import json
import time
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any, NoReturn

from .._util.filenames import EVAL, SCORED, STATS
from .._util.text import json_safe, printable, some
from ..checkpoint.checkpoint import Checkpoint, DamagedCheckpoint
from ..checkpoint.store import CHECKPOINTS, Store
from ..loop.scorer import Scorer
from ..loop.trainer import Trainer
from ..parallel import processes
from ..rundir import files, status
from ..rundir.locations import Location, spelling
from ..rundir.lock import Lock
from . import relaunch
from .replay import Refusal

_POLL_SECONDS = 1.0
_MOST_PRINTED = 12


def evaluate(
    run: Location, output: Location | None, watch: bool, command: Sequence[str]
) -> NoReturn:
    folder = run.resolve()
    results = (output or folder / EVAL).resolve()
    if results == folder or (results / status.STATUS).exists():
        raise Refusal(f"{results} is a run's folder. Give --output a folder of its own.")
    if watch and not _state(folder):
        print(f"Waiting for a run to start in {run}.", flush=True)
        while not _state(folder):
            time.sleep(_POLL_SECONDS * files.pace(run))
    if not (_checkpoints(folder) or (watch and _state(folder) == "alive")):
        raise Refusal(
            f"{run} holds no checkpoint. Expected the folder of a run that has a ModelSaver."
        )
    found = relaunch.command_for("eval", folder, command)
    relaunch.until_train(
        "eval", found, folder, results, partial(_score_all, folder, results, watch)
    )


def _state(run: Location) -> str | None:
    try:
        return str(status.read(run)["state"])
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
        self._folder = folder

    def rows(self) -> list[dict[str, Any]]:
        path = self._folder / SCORED
        try:
            return list(json.loads(path.read_bytes())) if path.exists() else []
        except ValueError:
            raise Refusal(f"{path} is damaged. Delete it to score everything again.") from None

    def add(self, name: str, checkpoint: Checkpoint, epoch: int, stats: dict[str, float]) -> None:
        step, saved = checkpoint.contents["step"], checkpoint.contents["time"]
        row = {"global_step": step, "epoch_num": epoch, **json_safe(stats)}
        rows = [*self.rows(), {"checkpoint": name, "saved": saved, "step": step, "stats": row}]
        files.write(self._folder / SCORED, json.dumps(rows, indent=1).encode())
        newest = {row["step"]: row["stats"] for row in rows}  # a rollback repeats steps
        lines = [json.dumps(newest[step]) + "\n" for step in sorted(newest)]
        files.write(self._folder / STATS, "".join(lines).encode())


def _is_scored(name: str, checkpoint: Checkpoint, rows: list[dict[str, Any]]) -> bool:
    """A step that is saved again is new, but its copy in another store has the same weights."""
    return any(
        row["saved"] == checkpoint.contents["time"]
        or Path(str(row["checkpoint"])).parent != Path(name).parent
        for row in rows
        if row["step"] == checkpoint.order[0]
    )


def _score_all(run: Location, folder: Location, watch: bool, trainer: Trainer) -> int:
    if not processes.is_alone():
        raise Refusal("It runs in a single process. Start it as one task.")
    results, scorer = _Results(folder), Scorer(trainer, folder)
    if not scorer.has_validation:
        raise Refusal("The script's config has no validation. Add an InferenceRunner to it.")
    skipped: set[Location] = set()
    with _claim(folder):
        for row in results.rows():
            _show(f"{row['checkpoint']} (scored before)", row["stats"])
        while True:
            is_last_round = not watch or _state(run) not in ("alive", None)
            for checkpoint in _checkpoints(run):
                if checkpoint.path in skipped:
                    continue
                try:
                    _score(checkpoint, run, scorer, results)
                except DamagedCheckpoint as error:
                    print(printable(f"{error} It is skipped."), flush=True)
                    skipped.add(checkpoint.path)
                checkpoint.copy.release()
            if is_last_round:
                break
            time.sleep(_POLL_SECONDS * files.pace(run))
    if results.rows():
        print(f"The scores are in {folder / STATS}.")
    return int(bool(skipped))


def _score(checkpoint: Checkpoint, run: Location, scorer: Scorer, results: _Results) -> None:
    """Retention may remove a checkpoint at any moment, and any read may then fail."""
    name = spelling(checkpoint.path, run)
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
    stats = scorer.score()
    results.add(name, checkpoint, scorer.epoch, stats)
    _show(name, stats)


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
