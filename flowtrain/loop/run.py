"""The parts of a run. `start/open_run.py` makes one, and no part holds a reference to the whole."""

import enum
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Literal, Protocol

import numpy as np

from .._util.text import how_to_explain
from ..checkpoint.formats import format6
from ..checkpoint.formats.format6 import Experiment, SavedRun
from ..checkpoint.store import RunCheckpoints
from ..dataflow.reader import Reader
from ..learner.freezing import Freezing
from ..learner.learner import Learner, Settings
from ..rundir.folder import RunFolder
from ..weights.restore import Branch, ParamRestore, SaverRestore
from .actions import Actions, RollBack, SetHyperparam
from .control import Control
from .experiment import describe_data, describe_validation
from .hooks.callback import Callback
from .hooks.callback_api import Hyperparams
from .hooks.events import Event
from .hooks.hooks import Hooks
from .progress import Progress
from .saving import Checkpoints, Saving
from .stats.monitors import Monitors
from .stats.stats import Stats
from .timer import Timer


class RunSettings(Settings, Protocol):
    """The fields of a `TrainConfig` that a run needs."""

    dataflow: Any
    callbacks: list[Callback]
    default_callbacks: list[Callback]
    max_epoch: int | None
    max_steps: int | None
    steps_per_epoch: int | None
    session_init: SaverRestore | Branch | ParamRestore | None
    resume: bool | Literal["anyway"]
    record_source: bool


class Interrupted(BaseException):
    """Unwinds from a validation or a wait for data to the loop, for a signal or a rollback."""


class Stage(enum.Enum):
    OPENED = "nothing has been written"
    IDLE = "its folder is its own, and it may train"
    TRAINING = "the loop is running"
    FAILED = "its state may be unsound, so it can go on only from a checkpoint"


class Beginning:
    """How a run's next launch begins. This one goes on from the state in memory.

    Attributes:
        saved: What the checkpoint that the run resumes from holds.
        changes: How the experiment differs from that checkpoint's.
        has_weights: False if the weights are as they were initialised.
        needs_checkpoint: True if the launch must save before its first step.
        has_news: True if an interim checkpoint must record at once what the launch has accepted.
    """

    saved: SavedRun | None = None
    changes: Sequence[str] = ()
    has_weights, needs_checkpoint, has_news = True, False, False

    def load_callbacks(self, run: "Run") -> None:
        """Gives the callbacks their saved states, once they have their trainer."""

    def check_experiment(self) -> None:
        """Refuses to train on in the folder of another experiment."""

    def arrange_folder(self, run: "Run") -> None:
        """Makes the locked folder agree with the run, before anything is written there."""

    def begin(self, run: "Run") -> None:
        """Tells the callbacks where the launch begins."""
        with run.hooks.states.outlasting_before_train():
            run.hooks.fire("before_train")


@dataclass(eq=False)
class Run:
    """One experiment in one folder.

    Attributes:
        config: A copy of the config, as it was when the run was opened.
        origin: What checkpoints record of where the run came from.
        settings: What they record of the experiment, but for its data.
        before_last_validation: Once a run that has ended in mid-epoch has been validated, what
            checkpoints go on holding.
    """

    config: Any
    folder: RunFolder
    stores: RunCheckpoints
    actions: Actions
    progress: Progress
    timer: Timer
    hooks: Hooks
    reader: Reader
    learner: Learner
    origin: format6.Origin
    settings: Experiment
    beginning: Beginning = field(default_factory=Beginning)
    stage: Stage = Stage.OPENED
    before_last_validation: SavedRun | None = None

    def __post_init__(self) -> None:
        learner, progress, actions = self.learner, self.progress, self.actions
        self.freezing = Freezing(learner)
        self.stats = Stats(learner, progress, self.timer, self.hooks)
        self.saving = Saving(self.stores, learner, progress, self.stats, actions.now)
        self.control = Control(self.folder, progress, actions, self.stats, self.timer)
        self.control.stall_seconds = self.config.stall_seconds
        self.monitors = Monitors(self.stats, learner.metric_names)
        self.hyperparams = Hyperparams(learner.live, actions)
        self.checkpoints = Checkpoints(self.saving, actions, self.stats)

    @cached_property
    def experiment(self) -> Experiment:
        """The `settings` with the data's fingerprints, for a resume to compare."""
        share = self.learner.layout.share
        data = describe_data(self.config.dataflow, self.reader, share, training=True)
        validation = describe_validation(self.hooks.callbacks, self.settings["seed"], share)
        return {**self.settings, "data": data, "validation": validation}

    def describe(self) -> SavedRun:
        """All that a checkpoint holds besides the state. The stats must have been flushed."""
        if self.before_last_validation is not None:
            return self.before_last_validation
        callbacks, attributes, arrays = self.hooks.states.encode()
        return SavedRun(
            experiment=self.experiment,
            origin={**self.origin, "has_saver": self.origin["has_saver"] or self.saving.has_saver},
            progress=self.progress.save(self.reader.savable(self.progress.position)),
            unfreezing=self.freezing.save(),
            journal=self.progress.journal,
            stats=self.stats.save(),
            callbacks=callbacks,
            attributes=attributes,
            arrays=arrays,
        )

    def fail(self) -> None:
        self.stage, self._failed_revision = Stage.FAILED, self.learner.live.revision
        self.actions.discard(SetHyperparam)  # its hook will run again

    @property
    def has_unsavable_change(self) -> bool:
        """True if the script has assigned weights to a run that cannot be saved as it stands."""
        if self.stage is Stage.FAILED:
            return self.learner.live.revision != self._failed_revision
        return self.stage is Stage.OPENED and not self.saving.is_current

    def use_hooks(self, hooks: Hooks) -> None:
        """Replaces the callbacks. The stats must have been flushed."""
        self.hooks = self.stats.listeners = hooks

    def release(self) -> None:
        """Frees the devices' memory, which a traceback or a callback would keep. The stats stay."""
        self.stats.origins.clear()
        self.learner.live.release()

    def set_hyperparam(self, name: str, value: float) -> None:
        """The new value is logged, unless each step logs it, so that a replay can follow it."""
        self.learner.live.set_hyperparam(name, value)
        if name not in self.learner.metric_names:
            self.stats.put_scalar(name, np.float64(value), quiet=False)

    def emit(self, event: Event) -> None:
        self.hooks.fire("on_event", event)

    def report_divergence(self, step: int, problem: str) -> None:
        self.control.diverged_step = step
        if not self.actions.waiting(RollBack):
            self.emit(Event("divergence", step, problem))
        if not self.actions.waiting(RollBack):
            if step == 1:
                problem += " So early, the cause is often a label or a token that is out of range."
            raise FloatingPointError(
                f'{problem} Try a lower learning rate or gradient clipping, with resume="anyway", '
                f"or a DivergenceGuard to roll back. {how_to_explain(self.folder.path, step)}"
            )
        self.control.diverged_step = None

    def trigger_validation(self, chosen: Callable[[Callback], bool]) -> dict[str, float]:
        """Triggers some of the validation callbacks. Returns their stats without logging them."""
        keys = [
            key
            for key, callback in self.hooks.callbacks.items()
            if callback.phase == "evaluate" and not callback.wrapped_callback and chosen(callback)
        ]
        if not keys:
            raise ValueError("There is nothing to evaluate: add an InferenceRunner to callbacks.")
        with self.stats.capturing() as captured:
            for key in keys:
                self.hooks.trigger_aside(key)
        return captured
