"""Beginning a new run from another run's checkpoint: what it keeps, and where its data goes on."""

import contextlib
from collections.abc import Collection
from typing import NamedTuple

from ..._util.log import logger
from ..._util.text import some
from ..._util.trees import named
from ...checkpoint.checkpoint import Checkpoint
from ...dataflow.reader import BEGINNING, Position
from ...parallel import processes
from ...rundir.record.comparison import source_changes
from ...step.optimizers import hyperparams
from ..hooks.events import Event
from ..run import Run
from . import inherit
from .changes import begins_alike

_PARTS = {
    "params": "the parameters",
    "model_state": "the model's state",
    "opt_state": "the optimizer's state",
    "average": "the moving average",
    "loss_scale": "the loss scale",
    "extra": "the extra state",
}


class BranchReport(NamedTuple):
    """The arrays that were `kept` and that start `afresh`, and likewise "data_position"."""

    kept: list[str]
    afresh: list[str]


class Branching:
    """Loads the parent's state into a run that has its weights, and its epoch's length, already.

    `announce` then tells the user and the callbacks.
    """

    def __init__(self, run: Run, parent: Checkpoint) -> None:
        self._parent, self._saved = parent, parent.saved_run()
        learner, before = run.learner, self._saved.experiment
        learner.live.assign("step", {"": parent.contents["step"]})
        self._why_new_data = processes.gather(self._data_change(run))[0]
        self._set_progress(run)
        self._hyperparams = inherit.load_hyperparams(
            parent, learner.live, before["hyperparams"], run.experiment["hyperparams"]
        )
        self._kept: dict[str, Collection[str]] = {
            part: parent.fitting(part, named(getattr(learner.state, part)))
            for part in ("params", "model_state")
        }
        # A row of `PerExample` state belongs to a place in the data.
        moved = self._why_new_data or before["batch_size"] != learner.batch_size
        self._load(run, "extra", learner.live.treatment.per_example if moved else ())
        self._load(run, "loss_scale")
        self._load_average_and_optimizer(run)
        self._frozen = run.freezing.frozen
        self._report(run)

    def _load(self, run: Run, part: str, but: Collection[str] = ()) -> None:
        live = run.learner.live
        fitting = self._parent.fitting(part, named(live.stored(part)))
        sources = {name: name for name in fitting if name not in but}
        self._kept[part] = live.load(self._parent, part, sources)

    def _load_average_and_optimizer(self, run: Run) -> None:
        self._load(run, "average")
        found = hyperparams.find(run.learner.state.opt_state)
        settings = {found[name].path for name in self._hyperparams}
        starts = self._saved.unfreezing["late_starts"]
        self._kept["opt_state"] = inherit.load_optimizer(self._parent, run, starts) | settings

    def _load_unfrozen(self, run: Run) -> None:
        """Loads what the parent had for the parameters that an `on_setup` has unfrozen since."""
        if run.freezing.frozen == self._frozen:
            return
        # While they were frozen, 16-bit weights had no room for all of the parent's digits.
        widened = run.freezing.widened().intersection(self._kept["params"])
        run.learner.live.load(self._parent, "params", {name: name for name in sorted(widened)})
        self._load_average_and_optimizer(run)
        self._report(run)

    def _report(self, run: Run) -> None:
        report = run.config.session_init.report = BranchReport([], [])
        for part in _PARTS:
            for name in _names(run, part):
                listed = report.kept if name in self._kept[part] else report.afresh
                listed.append(f"{part}/{name}")
        (report.afresh if self._why_new_data else report.kept).append("data_position")

    def _data_change(self, run: Run) -> str:
        """Why the data is not the parent's, or an empty string."""
        before, now = self._saved.experiment, run.experiment
        if changes := source_changes(before["data"], now["data"]):
            return changes
        if before["data"] is None and self._has_another_length(run):
            return "it has another number of examples"
        alike = begins_alike(before["data"], now["data"], run.reader)
        if before["seed"] != now["seed"] and not alike:
            return "the seed has changed"
        return "its first examples are not the same" if alike is False else ""

    def _has_another_length(self, run: Run) -> bool:
        """All that formats 1 and 2 tell of their data is the number of full batches in a pass."""
        saved, progress = self._saved.progress, run.progress
        if not (saved["epoch_is_a_pass"] and progress.epoch_is_a_pass):
            return False
        old_size, new_size = self._saved.experiment["batch_size"], run.learner.batch_size
        old, new = saved["steps_per_epoch"] * old_size, progress.steps_per_epoch * new_size
        return new >= old + old_size or old >= new + new_size

    def _set_progress(self, run: Run) -> None:
        progress = run.progress
        progress.load({**self._saved.progress, "pending_hooks": [], "stop_reason": None})
        with contextlib.closing(run.reader):
            progress.position = self._position(run)
        if not progress.epoch_over:
            progress.epoch_end = progress.step + self._steps_left_in_epoch(run)

    def _position(self, run: Run) -> Position:
        """The parent's place in the data, in this run's batches."""
        if self._why_new_data:
            return BEGINNING
        saved, before = self._saved.progress, self._saved.experiment
        position = run.progress.position
        old_size, new_size = before["batch_size"], run.learner.batch_size
        if old_size == new_size and before["dense"] == run.experiment["dense"]:
            return position
        if saved["epoch_is_a_pass"] and position.taken == saved["steps_per_epoch"]:
            return Position(position.pass_num + 1)
        return run.reader.after(position.pass_num, position.taken * old_size // new_size)

    def _steps_left_in_epoch(self, run: Run) -> int:
        progress, old_size = run.progress, self._saved.experiment["batch_size"]
        if progress.epoch_lasts_to_limit:
            return 0  # the next one begins at once, and lasts to this run's limit
        if self._why_new_data:
            return progress.steps_per_epoch
        if progress.epoch_is_a_pass and old_size != run.learner.batch_size:
            return max(1, progress.steps_per_epoch - progress.position.taken)
        return min(progress.epoch_end - progress.step, progress.steps_per_epoch)

    def announce(self, run: Run) -> None:
        progress = run.progress
        if progress.finish_reason:
            raise ValueError(
                f"The branch begins at step {progress.step}, with {progress.epochs_done} epochs "
                f"done, so it has nothing to train: {progress.finish_reason}. Steps and epochs "
                "count from the parent's beginning. Raise the limit."
            )
        self._load_unfrozen(run)
        logger.info(
            "Branching from step %d of %s. Schedules go on from that step.",
            progress.step,
            self._parent.path,
        )
        if refrozen := sorted(run.freezing.frozen.intersection(self._saved.unfreezing["unfrozen"])):
            logger.warning(
                "The parent had unfrozen %s, which this run's freeze holds still again. To go on "
                "training them, take them out of freeze.",
                some(refrozen),
            )
        for part, what in _PARTS.items():
            names = _names(run, part)
            if afresh := [name for name in names if name not in self._kept[part]]:
                log = logger.warning if part in ("params", "model_state") else logger.info
                kept = len(names) - len(afresh)
                log("Kept %d of %d arrays of %s. Afresh: %s.", kept, len(names), what, some(afresh))
            elif names:
                logger.info("Kept %s.", what)
        run.learner.live.inherit_hidden(self._parent)
        for name, value in self._hyperparams.items():
            if value != run.experiment["hyperparams"][name]:
                logger.info("Kept %s at %g, to which the parent had set it.", name, value)
        if self._why_new_data:
            logger.info("The data starts at its beginning, since %s.", self._why_new_data)
        elif self._saved.experiment["data"] is None:
            logger.warning(
                "The data goes on where it was, but the parent's checkpoint is too old to show "
                "whether it is the same data. If it is not, the first pass misses some examples."
            )
        else:
            logger.info("The data goes on where it was.")
        logger.info("The stats and the callbacks start afresh.")
        run.emit(Event("branch", progress.step))


def _names(run: Run, part: str) -> list[str]:
    return list(named(run.learner.live.stored(part)))
