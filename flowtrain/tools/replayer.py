"""Taking a run's past steps again, in a second trainer. `rerun`, `replay` and `explain` use it."""

import bisect
import contextlib
import copy
import dataclasses
import logging
import math
import tempfile
from collections import deque
from collections.abc import Iterator, Sequence
from typing import Any

from .._util import samples
from .._util.checks import Refusal
from .._util.log import filtered
from ..base_trainer import BaseTrainer, Purpose
from ..checkpoint.formats.format6 import Journal
from ..config import TrainConfig
from ..dataflow.core.datapoints import Part
from ..dataflow.iterables import check_rereadable
from ..loop import last_validation, lifecycle, recording
from ..loop.actions import Action, SetHyperparam
from ..loop.feed import Stack
from ..loop.hooks.callback import Callback, listed
from ..loop.hooks.hooks import Hooks, with_wrapped
from ..loop.hooks.states import lent
from ..loop.loop import Loop
from ..loop.progress import RAN_OUT
from ..loop.run import Run
from ..loop.stats.monitors import Monitors
from ..model.state import Batch
from ..parallel.layout import Layout
from ..rundir.reruns import is_same_loss
from ..rundir.storage.locations import Location
from ..step.optimizers import hyperparams
from ..weights.restore import SaverRestore
from .timeline import Timeline

_OTHER_CAUSES = (
    "A replay needs the run's code, settings, data and devices, and on a GPU deterministic=True. "
    "If a callback changes the weights or the data, give it runs_in_replay = True. If the script "
    "did, start at a later checkpoint."
)


@contextlib.contextmanager
def replaying(
    config: TrainConfig,
    layout: Layout,
    timeline: Timeline,
    step: int,
    log_dir: Location | None = None,
) -> Iterator["Replayer"]:
    """A replay that stands at the last checkpoint before `step`, or else at the run's start.

    It has only the callbacks with `runs_in_replay`. They write to `log_dir`, or a temporary one.
    """
    check_rereadable(config.dataflow, "A replay")
    timeline.check_has(step)
    with contextlib.ExitStack() as ending:
        ending.enter_context(filtered((notes := _Notes()).take))
        checkpoint = timeline.checkpoint_before(step)
        own = [*config.callbacks, *config.default_callbacks]
        kept = [one for one in own if any(c.runs_in_replay for c in with_wrapped([one]))]
        _borrow(with_wrapped(kept), ending)
        changes: dict[str, Any] = {
            "callbacks": kept,
            "default_callbacks": [],
            "log_dir": log_dir or ending.enter_context(tempfile.TemporaryDirectory()),
            "session_init": (
                SaverRestore(checkpoint.path) if checkpoint else copy.copy(config.session_init)
            ),
            "max_steps": config.max_steps and max(config.max_steps, timeline.last_step),
        }
        if config.accumulate == "auto":  # which would go by the checkpoint, and there may be none
            changes["accumulate"] = recording.accumulate_at(timeline.folder, step) or "auto"
        trainer = BaseTrainer(dataclasses.replace(config, **changes), layout)
        trainer._purpose = Purpose.REPLAY
        ending.callback((run := trainer._run).release)
        if "loss" not in run.learner.metric_names:
            raise Refusal('A replay is checked by its loss. Have train_step log one as "loss".')
        if run.progress.step >= step:
            raise Refusal(
                f"The run in {timeline.folder} began after step {run.progress.step}, with "
                f"{config.session_init}. Replay step {step} in the run that it came from."
            )
        if trainer.is_chief:
            ending.enter_context(run.folder.lock.held())
        ending.enter_context(run.folder.mirror.running())
        run.monitors = _MonitorsWithLog(run, timeline)
        run.saving.has_saver = True  # for a callback that insists on one
        trainer._set_up_callbacks(ending)
        run.learner.observe(run.hooks.observers())
        run.progress.set_limits(config.max_epoch, trainer.config.max_steps)
        run.progress.journal = Journal(skips=timeline.skips, commands={}, held={})
        run.beginning.begin(run)
        notes.found += recording.changes_since(timeline.folder, step, run)
        replayer = Replayer(trainer, timeline, notes, ending, with_wrapped(own))
        ending.callback(replayer.close_feed)
        yield replayer


def _borrow(callbacks: Sequence[Callback], ending: contextlib.ExitStack) -> None:
    for callback in {id(one): one for one in callbacks}.values():
        ending.enter_context(lent(callback))


class _Notes:
    """Keeps a replay out of the log. Its warnings may yet explain why a loss differs."""

    def __init__(self) -> None:
        self.found: list[str] = []
        self.is_quiet = True

    def take(self, record: logging.LogRecord) -> bool:
        if self.is_quiet and record.levelno >= logging.WARNING:
            self.found.append(record.getMessage())
        return not self.is_quiet


class _MonitorsWithLog(Monitors):
    """A stat that no callback of the replay logs is read from the run's log, up to this step."""

    def __init__(self, run: Run, timeline: Timeline) -> None:
        super().__init__(run.stats, run.learner.metric_names)
        self._run, self._began = run, run.progress.step
        self._to_come = {
            name: deque(point for point in series.items() if point[0] >= self._began)
            for name, series in timeline.logged.items()
            if name not in self.step_metrics
        }
        run.stats.declared = {*timeline.logged, *(x.name for x in samples.listed(timeline.folder))}

    def _catch_up(self, name: str) -> None:
        own = (listed(one.provides) for one in self._run.hooks.callbacks.values())
        if any(name in names for names in own) or (self.put_at(name) or 0) > self._began:
            return
        points = self._to_come.get(name)
        while points and points[0][0] <= self._run.progress.step:
            step, value = points.popleft()
            if not self._history.pairs(name, step - 1):  # or the checkpoint has it
                self._history.extend(name, [step], [value])
                self._history.update_best(name, value)

    def _flushed(self, name: str) -> float | None:
        self._stats.flush()
        self._catch_up(name)
        return super()._flushed(name)

    def peek(self) -> dict[str, float]:
        for name in self._to_come:
            self._catch_up(name)
        return super().peek()

    def peek_best(self, name: str) -> float | None:
        self._catch_up(name)
        return super().peek_best(name)


class Replayer(Loop):
    """A loop that goes where it is told. It takes the hyperparameters from the log.

    Attributes:
        first_step: The first that it takes.
        batch: That of the last step taken.
        is_strict: Whether a loss that differs from the log by more than rounding is an error.
    """

    batch: Batch = None
    is_strict = False

    def __init__(
        self,
        trainer: BaseTrainer,
        timeline: Timeline,
        notes: _Notes,
        ending: contextlib.ExitStack,
        configs_own: Sequence[Callback],
    ) -> None:
        super().__init__(run := trainer._run)
        self.run, self._trainer, self._timeline = run, trainer, timeline
        self._notes, self._ending, self._configs_own = notes, ending, configs_own
        self.first_step, self._last_step = run.progress.step + 1, 0
        self._settings = _settings(run, timeline)
        self._setting_steps = [*sorted(self._settings), math.inf]
        self._is_checked, self._first_difference = False, ""
        run.stats.check_losses = self._check_losses

    def add_callbacks(self, callbacks: Sequence[Callback], start: int) -> None:
        """Goes on to the end of step `start`, where they begin as in a new launch."""
        run, trainer, before = self.run, self._trainer, self.run.hooks
        old = {id(one) for one in before.callbacks.values()}
        borrowed = {id(one) for one in self._configs_own} - old
        _borrow([one for one in with_wrapped(callbacks) if id(one) in borrowed], self._ending)
        trainer.config.callbacks = [*trainer.config.callbacks, *callbacks]
        hooks = Hooks(trainer.config.callbacks, run.progress, run.actions, run.timer)

        def is_new(callback: Callback) -> bool:
            return id(callback) not in old

        run.use_hooks(hooks)  # for now, only so that a mistake does not wait for the steps
        with hooks.only(is_new):
            hooks.set_up(trainer, self._ending)
        lifecycle.check_stat_names(run)
        run.use_hooks(before)
        self._finish_step(start)
        run.stats.flush()
        self.close_feed()
        run.use_hooks(hooks)
        run.learner.observe(hooks.observers())
        run.stats.monitors_listen = trainer.is_chief
        with hooks.only(is_new):
            for callback in hooks.callbacks.values():
                for name in listed(callback.provides):
                    run.stats.history.forget(name)  # another callback has logged those values
            hooks.fire("before_train")
            if not run.progress.epoch_over:
                hooks.fire("before_epoch")

    def end_at(self, stop: int) -> None:
        """Goes on aloud, and ends as a run does that reaches its limit at `stop`."""
        run, self._notes.is_quiet = self.run, False
        run.progress.goal = stop
        try:
            self._finish_step(stop)
            run.learner.live.share_metrics()
            run.stats.flush()
            if not run.progress.epoch_over:
                last_validation.trigger(run)
                run.stats.flush()
            run.hooks.fire("after_train")
            run.stats.flush()
        except BaseException as error:
            run.hooks.fire_on_error(error)
            raise

    def go_to(self, step: int) -> None:
        """Does all that comes before a step's update."""
        self._finish_step(step - 1)
        while self._progress.epoch_over:
            self._go_on()
        self._set_hyperparams()

    def _finish_step(self, step: int) -> None:
        """Takes the steps up to this one, and runs their hooks."""
        self._last_step = step
        self._apply_actions(exchange=True)
        while self._progress.pending_hooks or self._progress.step < step:
            self._go_on()
            if self._progress.stop_reason == RAN_OUT and self._progress.step < step:
                raise Refusal(f"The data has ended before step {step}. {_OTHER_CAUSES}")

    def take_step(self) -> float:
        """Takes the step that `go_to` has led to, and returns its loss. No hook runs yet."""
        self._last_step = self._progress.step + 1
        metrics = self._take_steps()
        self.run.learner.live.share_metrics()
        self.run.stats.flush()
        return metrics["loss"]

    def _set_hyperparams(self) -> None:
        for name, value in self._settings.get(self._progress.step, {}).items():
            self.run.learner.live.set_hyperparam(name, value)

    def _take_batches(self, most: int) -> tuple[Stack, int, int]:
        self._set_hyperparams()
        step, due = self._progress.step, self._setting_steps
        last = min(self._last_step, due[bisect.bisect_right(due, step)])
        stack, start, stop = super()._take_batches(min(most, int(last) - step))
        loaded = stack.loaded[stop - 1]
        self.batch = loaded.batch if isinstance(loaded, Part) else loaded
        return stack, start, stop

    def _apply(self, action: Action) -> None:
        """Nothing is saved, and nothing ends the replay."""
        if isinstance(action, SetHyperparam):
            super()._apply(action)

    def _check_losses(self, first_step: int, losses: Sequence[float]) -> None:
        logged = self._timeline.logged["loss"]
        for step, loss in enumerate(losses, first_step):
            if (was := logged.get(step)) is None:
                continue
            self._is_checked = True
            if is_same_loss(loss, was, exactly=True):
                continue
            difference = f"at step {step} its loss is {loss:.9g}, but the run logged {was:.9g}"
            if self.is_strict and not is_same_loss(loss, was):
                raise Refusal(self._with_causes(f"The replay has left the run: {difference}."))
            self._first_difference = self._first_difference or difference

    def compare(self) -> tuple[bool | None, str]:
        """Whether the losses so far are the logged ones, and a paragraph that says so."""
        steps = f"steps {self.first_step} to {self._progress.step}"
        if not self._is_checked:
            return None, (
                f"The run has logged no loss for {steps}, so the replay could not be checked. "
                "Nor does it know of any change to a hyperparameter."
            )
        if not self._first_difference:
            return True, f"Replayed {steps}. The losses are the logged ones, bit for bit."
        problem = f"The replay differs from the run{', if only by rounding' * self.is_strict}"
        return False, self._with_causes(f"{problem}: {self._first_difference}.")

    def _with_causes(self, problem: str) -> str:
        return "\n".join([problem, *dict.fromkeys(self._notes.found), _OTHER_CAUSES])


def _settings(run: Run, timeline: Timeline) -> dict[int, dict[str, float]]:
    """The hyperparameters' new values, by the step after which they were set."""
    opt_state, found = run.learner.live.local_opt_state, dict[int, dict[str, float]]()
    of_each_step = hyperparams.logged_each_step(opt_state)
    for name, hyperparam in hyperparams.find(opt_state).items():
        if name in of_each_step:  # a step logs the value that it has used
            series = {step - 1: value for step, value in timeline.logged[name].items()}
        else:  # it is logged when it is set
            series = {} if name in run.learner.metric_names else dict(timeline.logged[name])
            if name in timeline.commands:  # which earlier releases did not log
                series.setdefault(int(timeline.commands[name][0]), timeline.commands[name][1])
        current = float(hyperparam.value)
        for step in sorted(() if hyperparam.scheduled else series):
            if step >= run.progress.step and series[step] != current:
                current = found.setdefault(step, {})[name] = series[step]
    return found
