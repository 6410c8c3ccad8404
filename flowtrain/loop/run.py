"""Builds the parts of a run and connects them. No part holds a reference to the whole."""

from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Protocol

from ..checkpoint.format5 import Experiment
from ..checkpoint.restore import Branch, ParamRestore, SaverRestore
from ..checkpoint.resume import describe_data, describe_experiment
from ..checkpoint.start import Start
from ..checkpoint.store import RunCheckpoints
from ..dataflow.iterables import reader_for
from ..parallel.layout import Layout
from ..parallel.learner import Settings
from ..parallel.local_learner import learner_class
from ..rundir.folder import RunFolder
from .actions import Actions
from .callback import Callback
from .evaluator import Evaluator, check_same_batches
from .events import Event
from .hooks import Hooks
from .hyperparams import Hyperparams
from .monitors import Monitors
from .progress import Progress
from .saving import Checkpoints, Saving
from .stats import Stats
from .steering import Steering
from .timer import Timer
from .twins import settings_digest

_BATCHES_BETWEEN_EXCHANGES = 8


class RunSettings(Settings, Protocol):
    """The fields of a `TrainConfig` that a run needs."""

    dataflow: object
    callbacks: list[Callback]
    default_callbacks: list[Callback]
    max_epoch: int | None
    max_steps: int | None
    session_init: SaverRestore | Branch | ParamRestore | None
    resume: bool


class Interrupted(BaseException):
    """Unwinds from a validation to the loop, which has a signal or a rollback to attend to."""


class Run:
    """Builds the model and every other part. It writes nothing, and restores nothing yet."""

    def __init__(
        self,
        config: RunSettings,
        layout: Layout,
        folder: RunFolder,
        actions: Actions,
        to_train: bool,
    ) -> None:
        self.actions, self.timer, self.folder = actions, Timer(), folder
        self.progress = progress = Progress(config.max_epoch, config.max_steps)
        listed: Sequence[Callback] = [*config.callbacks, *config.default_callbacks]
        self.hooks = Hooks(listed, progress, actions, self.timer)
        digests = {key: settings_digest(one) for key, one in self.hooks.callbacks.items()}
        self.reader = reader_for(config.dataflow, int(config.seed), layout.share)
        self.stores = RunCheckpoints(self.folder)
        self.start = Start(self.folder, self.stores, config.session_init, config.resume)
        if self.reader.is_live and (config.steps_per_call or 1) > 1:
            raise ValueError(
                "LiveData makes each batch after the step before it, so steps cannot be fused. "
                "Leave steps_per_call out."
            )
        batch = self.reader.first_batch(training=True)
        check_same_batches(self.reader, training=True)
        # A checkpoint or a StepCallback may yet change the step, which would waste the compiling.
        is_final = not (self.start.checkpoint or self.start.parent or self.hooks.observers())
        self.learner = learner = learner_class(layout)(
            config, layout, batch, self.start.pretrained, compile_ahead=to_train and is_final
        )
        if self.reader.is_live:
            learner.steps_per_call = 1
        actions.round_end = layout.round_end
        self._settings = describe_experiment(config, learner, self.reader, digests)
        self._dataflow = config.dataflow
        self.stats = stats = Stats(learner, progress, self.timer, self.hooks)
        self.saving = Saving(self.stores, learner, progress, stats)
        self.steering = Steering(folder, progress, actions, stats, self.timer)
        check = _interruption_check(self.hooks, actions, progress, self.timer)
        self.evaluator = Evaluator(learner, config.dataflow, check)
        self.monitors = Monitors(stats, learner.metric_names)
        self.hyperparams = Hyperparams(learner, actions)
        self.checkpoints = Checkpoints(self.saving, actions, stats)

    @cached_property
    def experiment(self) -> Experiment:
        """The settings that this launch began with, for a resume to compare."""
        return {**self._settings, "data": describe_data(self._dataflow, self.reader, self.learner)}

    def emit(self, event: Event) -> None:
        self.hooks.fire("on_event", event)

    def run_evaluators(self, chosen: Callable[[Callback], bool]) -> dict[str, float]:
        """Triggers some of the validation callbacks. Returns their stats without logging them."""
        evaluators = [
            key
            for key, callback in self.hooks.callbacks.items()
            if callback.phase == "evaluate" and not callback.wrapped_callback and chosen(callback)
        ]
        if not evaluators:
            raise ValueError("There is nothing to evaluate: add an InferenceRunner to callbacks.")
        with self.stats.capturing() as captured:
            for key in evaluators:
                self.hooks.trigger_aside(key)
        return captured


def _interruption_check(
    hooks: Hooks, actions: Actions, progress: Progress, timer: Timer
) -> Callable[[int], None]:
    def between_batches(number: int) -> None:
        timer.heartbeats += 1
        may_repeat = hooks.current is not None and hooks.current.phase == "evaluate"
        exchange = number % _BATCHES_BETWEEN_EXCHANGES == 0
        if may_repeat and actions.must_interrupt(progress.step, exchange):
            raise Interrupted

    return between_batches
