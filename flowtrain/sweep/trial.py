"""One trial: the process that trains it, and the callback that records and prunes it."""

import json
import math
import os
import signal
import sys
import threading
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from .. import scripts
from .._util.digests import digest
from .._util.log import traceback_without_source
from ..callbacks import Callback, MinSaver, SendStat, StopTraining
from ..loop.start.changes import ChangedExperiment
from ..rundir.record import launch as record
from ..rundir.record import provenance, run_file
from ..rundir.trials import Outcome, best_of, read_outcome, write_outcome
from ..trainers import Trainer
from . import search
from .folder import SweepFolder
from .processes import BAD_STAT

_PRUNED = "it was pruned"


class _BadStat(Exception):
    """The trial cannot be ranked by the sweep's stat."""


class SweepTrial(Callback):
    """Records the sweep's stat, keeps its best weights, and ends a search's trial that lags."""

    phase, provides = "save", ()  # it comes last, so as to see what any other callback logs

    def __init__(self, sweep: SweepFolder, name: str) -> None:
        self._sweep, self._name, self._plan = sweep, name, sweep.plan()
        self.stat = self._plan.stat
        self.silenced: list[SendStat] = []

    def secrets_to_withhold(self) -> Sequence[str]:
        return [secret for sender in self.silenced for secret in sender.secrets_to_withhold()]

    def on_setup(self) -> None:
        monitors, checkpoints = self.trainer.monitors, self.trainer.checkpoints
        if self.stat in monitors.step_metrics:
            raise _BadStat(
                f"{self.stat!r} is measured on one training batch, which is too noisy to rank "
                "trials by. Name a validation stat, such as the 'validation_loss' of "
                "InferenceRunner(ds, ScalarStats('loss'))."
            )
        monitors.set_direction(self.stat, maximize=self._plan.maximize)
        self._saves = not checkpoints.enabled
        if self._saves:
            checkpoints.keep(1)

    def before_train(self) -> None:
        config = self.trainer.config
        if all(one.provides is not None for one in (*config.callbacks, *config.default_callbacks)):
            self.history()
        self.requires = [self.stat]  # only now, for the error above to come first

    def history(self) -> list[tuple[int, float]]:
        try:
            return self.trainer.monitors.get_history(self.stat)
        except KeyError as error:
            raise _BadStat(error.args[0]) from None

    def next_trigger_step(self) -> float:
        return math.inf  # through `requires`, it sees the steps at which validation runs

    def trigger_step(self, metrics: Mapping[str, float]) -> None:
        if self.trainer.progress.steps_left_in_epoch:
            self._judge(is_missed=False)

    def trigger(self) -> None:
        if self._saves:
            self.trainer.request_save()
        trainer = self.trainer
        is_missed = (
            self.global_step == trainer.progress.last_step != trainer.monitors.put_at(self.stat)
        )
        if is_missed and any(one.phase == "evaluate" for one in trainer.config.callbacks):
            self._validate()
        self._judge(is_missed)

    def _judge(self, is_missed: bool) -> None:
        last_step, callbacks = self.trainer.progress.last_step, self.trainer.config.callbacks
        if not (pairs := self.history()) or pairs[-1][0] != self.global_step:
            return
        values = [value for _, value in pairs]
        has_saver = any(isinstance(x, MinSaver) and self.stat in x.requires for x in callbacks)
        if is_missed or not has_saver:
            self._keep_if_best(values)
        write_outcome(self._sweep.path / self._name, Outcome(values=values))
        if self._plan.budget is not None and self.global_step != last_step:
            # No trial is judged before a tenth of its training.
            self._prune_if_behind(values, max(1, (last_step or 0) // max(pairs[0][0], 1) // 10))

    def _validate(self) -> None:
        """Without it, trials whose epochs differ in length would be scored at unlike steps."""
        monitors = self.trainer.monitors
        for name, value in self.trainer.evaluate().items():
            if monitors.put_at(name) != self.global_step:
                monitors.put_scalar(name, value, quiet=name != self.stat)

    def _keep_if_best(self, values: list[float]) -> None:
        *earlier, value = values
        maximize = self._plan.maximize
        if value == best_of(values, maximize) and value not in earlier:
            checkpoints = self.trainer.checkpoints
            checkpoints.request_best(self.stat, value, maximize=maximize, weights_only=True)

    def _prune_if_behind(self, values: list[float], first_rung: int) -> None:
        """Only the first seed or fold of each combination is compared. The others follow it."""
        plan = self._sweep.plan()
        firsts = {name: group[0] for group in plan.groups() for name in group}
        if (first := firsts[self._name]) != self._name:
            if read_outcome(self._sweep.path / first).state == "pruned":
                raise StopTraining(f"{_PRUNED} with {first}")
        elif search.is_rung(len(values), first_rung):
            rivals = [name for name in dict.fromkeys(firsts.values()) if name != first]
            others = [read_outcome(self._sweep.path / name).values for name in rivals]
            if search.lags(plan, values, others, first_rung):
                raise StopTraining(f"{_PRUNED}, since its {self.stat} was not in the better half")


def _senders(callback: Callback | None) -> list[SendStat]:
    if isinstance(callback, SendStat):
        return [callback]
    return _senders(callback.wrapped_callback) if isinstance(callback, Callback) else []


def _adapt(trainer: Trainer, folder: Path, watcher: SweepTrial) -> None:
    """Leaves each SendStat out, or a sweep would send hundreds of messages."""
    config = trainer.config
    for callback in (*config.callbacks, *config.default_callbacks):
        watcher.silenced += _senders(callback)
    config.log_dir, config.resume = folder, True
    config.callbacks = [one for one in config.callbacks if not _senders(one)]
    config.default_callbacks = [one for one in config.default_callbacks if not _senders(one)]
    config.default_callbacks.append(watcher)


def _code(*folders: Path) -> dict[str, str]:
    """A digest of each module that has been loaded from these folders, by its path in them."""
    found = {}
    for name, module in list(sys.modules.items()):
        path = Path(getattr(module, "__dict__", {}).get("__file__") or os.sep)
        homes = [home for home in folders if path.is_relative_to(home)]
        is_ours = name == "__main__" or name.partition(".")[0] == "flowtrain"
        if homes and path.is_file() and not (is_ours or provenance.is_installed(path)):
            found[str(path.relative_to(homes[0]))] = run_file.digest(path.read_bytes())
    return found


def _build(
    request: Mapping[str, Any], folder: Path, watcher: SweepTrial
) -> tuple[Trainer, dict[str, str]]:
    """Returns the trainer, and the digests of the code that made it."""
    cwd, script = Path.cwd(), Path(request["script"])
    code = {script.name: run_file.digest(script.read_bytes())}
    trainer, _ = scripts.trainer_of(script, request["arguments"], request["yaml_files"])
    code |= _code(cwd, (cwd / script).parent, (cwd / script).resolve().parent)
    _adapt(trainer, folder, watcher)
    return trainer, code


def _recheck(request: Mapping[str, Any], folder: Path, watcher: SweepTrial) -> None:
    trainer, code = _build(request, folder, watcher)
    try:
        trainer._run.beginning.check_experiment()
        changes = ""
    except ChangedExperiment as error:
        changes = "; ".join(error.changes)
    Path(request["answer"]).write_text(json.dumps({"changes": changes, "code": code}))


def _train(request: Mapping[str, Any], folder: Path, watcher: SweepTrial) -> Outcome:
    cwd = os.getcwd()
    trainer, code = _build(request, folder, watcher)
    with record.declared(Path(request["script"]), request["arguments"], cwd):
        try:
            trainer.train()
        except ChangedExperiment as error:
            raise ValueError(
                f"Since it began, {'; '.join(error.changes)}. Delete its folder to run it afresh."
            ) from None
    experiment = trainer._run.experiment
    data = digest(
        [x and x["sources"] for x in (experiment["data"], *experiment["validation"].values())]
    )
    ending: dict[str, Any] = {"step": trainer.global_step, "code": code, "data": data}
    values, progress = [value for _, value in watcher.history()], trainer.progress
    reason = progress.end_reason or ""
    if not progress.finished:
        return Outcome("unfinished", values)
    if reason.startswith(_PRUNED):
        return Outcome("pruned", values, reason, **ending)
    if not values:
        raise _BadStat(
            f"The trial finished at step {trainer.global_step} without logging {watcher.stat!r}. "
            "Log it more often, or train for longer."
        )
    if not math.isfinite(values[-1]):
        return Outcome("diverged", values, f"its last value is {values[-1]}")
    return Outcome("finished", values, reason, **ending)


def _stop_with_worker(pipe: int) -> None:
    """The pipe closes when the worker dies, however it does. The trial then saves and ends."""
    os.read(pipe, 1)
    os.kill(os.getpid(), signal.SIGTERM)


def _main() -> int:
    request = json.loads(sys.stdin.readline())
    threading.Thread(target=_stop_with_worker, args=[os.dup(0)], daemon=True).start()
    with open(os.devnull) as nothing:
        os.dup2(nothing.fileno(), 0)
    sweep = SweepFolder(Path(request["sweep"]))
    folder, status = sweep.path / (name := request["name"]), 0
    if "answer" in request:
        _recheck(request, folder, SweepTrial(sweep, name))
        return 0
    with sweep.waiting_for("processes", name):  # that of a killed worker may still be saving
        if (earlier := read_outcome(folder)).is_final:
            return 0
        write_outcome(folder, Outcome(values=earlier.values))
        try:
            watcher = SweepTrial(sweep, name)
            outcome = _train(request, folder, watcher)
        except _BadStat as error:
            outcome, status = Outcome("failed", [], str(error), request["launch"]), BAD_STAT
        except Exception as error:
            print(traceback_without_source(error), file=sys.stderr)  # it goes to output.log
            state = "diverged" if isinstance(error, FloatingPointError) else "failed"
            detail = f"{type(error).__name__}: {error}"[:500]
            outcome = Outcome(state, read_outcome(folder).values, detail, request["launch"])
        write_outcome(folder, outcome)
    return status


if __name__ == "__main__":
    sys.exit(_main())
