"""Beginning a new run from another run's checkpoint: what it keeps, and where its data goes on."""

import contextlib
from collections.abc import Collection
from typing import NamedTuple

from .._util.log import logger
from .._util.text import some
from .._util.trees import named
from ..checkpoint import inherit
from ..checkpoint.checkpoint import Checkpoint
from ..checkpoint.resume import begins_alike, data_changes
from ..dataflow.reader import BEGINNING, Position
from ..parallel import processes
from ..step import hyperparams
from .events import Event
from .run import Run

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
        learner.load({"": parent.contents["step"]}, "step")
        self._why_new_data = processes.gather(self._data_change(run))[0]
        self._set_progress(run)
        self._hyperparams = inherit.load_hyperparams(
            parent, learner, before["hyperparams"], run.experiment["hyperparams"]
        )
        self._kept: dict[str, Collection[str]] = {
            part: inherit.fitting(parent, part, named(getattr(learner.state, part)))
            for part in ("params", "model_state")
        }
        # A row of `PerExample` state belongs to a place in the data.
        moved = self._why_new_data or before["batch_size"] != learner.batch_size
        self._load(run, "extra", learner.per_example if moved else ())
        self._load(run, "loss_scale")
        self._load_what_is_trained(run)

    def _load(self, run: Run, part: str, but: Collection[str] = ()) -> None:
        arrays = named(getattr(run.learner.donated, part))
        names = [name for name in inherit.fitting(self._parent, part, arrays) if name not in but]
        inherit.load(self._parent, run.learner, part, dict(zip(names, names, strict=True)))
        self._kept[part] = names

    def _load_what_is_trained(self, run: Run) -> None:
        learner, starts = run.learner, self._saved.unfreezing["late_starts"]
        self._frozen = learner.frozen
        self._load(run, "average")
        live = hyperparams.find(learner.state.opt_state)
        settings = [live[name].path for name in self._hyperparams]
        self._kept["opt_state"] = {
            *inherit.load_optimizer(self._parent, learner, starts),
            *settings,
        }
        report = BranchReport([], [])
        for part in _PARTS:
            for name in _names(run, part):
                (report.kept if name in self._kept[part] else report.afresh).append(
                    f"{part}/{name}"
                )
        (report.afresh if self._why_new_data else report.kept).append("data_position")
        run.start.report_branch(report)

    def _data_change(self, run: Run) -> str:
        """Why the data is not the parent's, or an empty string."""
        before, now = self._saved.experiment, run.experiment
        if changes := data_changes(before, now):
            return changes
        alike = begins_alike(before, now, run.reader)
        if before["seed"] != now["seed"] and not alike:
            return "the seed is another"
        return "its first examples are not the same" if alike is False else ""

    def _set_progress(self, run: Run) -> None:
        progress, saved, before = run.progress, self._saved.progress, self._saved.experiment
        progress.load({**saved, "pending_hooks": [], "stop_reason": None})
        old_size, new_size = before["batch_size"], run.learner.batch_size
        left = progress.epoch_end - progress.step
        pass_num, _, taken = progress.position
        with contextlib.closing(run.reader):
            if self._why_new_data:
                progress.position = BEGINNING
            elif old_size != new_size and saved["epoch_is_a_pass"] and not left and taken:
                progress.position = Position(pass_num + 1)
            elif old_size != new_size or before["dense"] != run.experiment["dense"]:
                progress.position = run.reader.after(pass_num, taken * old_size // new_size)
        if not left:
            return
        if progress.epoch_lasts_to_limit:
            left = 0
        elif self._why_new_data:
            left = progress.steps_per_epoch
        elif progress.epoch_is_a_pass and old_size != new_size:
            left = max(1, progress.steps_per_epoch - progress.position.taken)
        else:
            left = min(left, progress.steps_per_epoch)
        progress.epoch_end = progress.step + left

    def announce(self, run: Run) -> None:
        progress = run.progress
        if progress.finish_reason:
            raise ValueError(
                f"The branch begins at step {progress.step}, with {progress.epochs_done} epochs "
                f"done, so it has nothing to train: {progress.finish_reason}. Steps and epochs "
                "count from the parent's beginning. Raise the limit."
            )
        if run.learner.frozen != self._frozen:  # a callback has unfrozen what the parent had
            self._load_what_is_trained(run)
        logger.info("Branching from step %d of %s.", progress.step, self._parent.path)
        for part, what in _PARTS.items():
            names = _names(run, part)
            if afresh := [name for name in names if name not in self._kept[part]]:
                log = logger.warning if part in ("params", "model_state") else logger.info
                kept = len(names) - len(afresh)
                log("Kept %d of %d arrays of %s. Afresh: %s.", kept, len(names), what, some(afresh))
            elif names:
                logger.info("Kept %s.", what)
        for name, value in self._hyperparams.items():
            if value != run.experiment["hyperparams"][name]:
                logger.info("Kept %s at %g, to which the parent had set it.", name, value)
        if self._why_new_data:
            logger.info("The data starts at its beginning, since %s.", self._why_new_data)
        else:
            logger.info("The data goes on where it was.")
        logger.info("The stats and the callbacks start afresh.")
        run.emit(Event("branch", progress.step))


def _names(run: Run, part: str) -> list[str]:
    """A frozen parameter has no average of its own."""
    return list(
        named(getattr(run.learner.donated if part == "average" else run.learner.state, part))
    )
