"""Calling the callbacks: who runs when, and in what order."""

import contextlib
import math
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

from .._util.classes import describes, overrides
from .._util.log import logger
from ..step.train_step import Observer
from .actions import Actions
from .callback import PHASES, Callback, Monitor, PauseTraining, StepCallback, StopTraining
from .progress import Progress
from .spelling import check_callback
from .timer import Timer


class Hooks:
    """A run's callbacks, wrapped ones included, in the order of their phases.

    Attributes:
        callbacks: Each callback by its key, under which it is saved and timed.
        current: The callback whose step or epoch hook is running.
    """

    def __init__(
        self, listed: Sequence[Callback], progress: Progress, actions: Actions, timer: Timer
    ) -> None:
        self._progress, self._actions, self._timer = progress, actions, timer
        self.callbacks: dict[str, Callback] = {}
        self._counts: Counter[str] = Counter()
        triggered = {self._add(callback) for callback in listed}
        ordered = sorted(self.callbacks.items(), key=lambda item: PHASES.index(item[1].phase))
        self.callbacks = dict(ordered)
        self.current: Callback | None = None
        self._monitors = [key for key, callback in ordered if isinstance(callback, Monitor)]
        self._stepping = {key: c for key, c in ordered if overrides(c, "trigger_step", Callback)}
        self._scheduled = {
            key: callback
            for key, callback in self._stepping.items()
            if describes(callback, "next_trigger_step", "trigger_step")
        }
        self._due: dict[str, float] = {}
        self._at_epoch = [("after_epoch", key) for key in self.callbacks]
        self._at_epoch += [("trigger_epoch", key) for key in self.callbacks if key in triggered]

    def _add(self, callback: Callback) -> str:
        for key, known in self.callbacks.items():
            if known is callback:
                return key
        check_callback(callback)
        key = callback.state_key
        if callback.wrapped_callback is not None:
            key += f"({self._add(callback.wrapped_callback)})"
        self._counts[key] += 1
        key += f"#{self._counts[key]}" if self._counts[key] > 1 else ""
        self.callbacks[key] = callback
        return key

    def observers(self) -> dict[str, Observer]:
        return {
            key: Observer(int(callback.every), callback.inside_step)
            for key, callback in self.callbacks.items()
            if isinstance(callback, StepCallback)
        }

    def call(self, key: str, hook: str, *args: Any) -> None:
        """Runs one hook. A stop or a pause that it raises is queued, so other hooks still run."""
        callback, outer = self.callbacks[key], self._timer.switch(key)
        try:
            getattr(callback, hook)(*args)
        except (StopTraining, PauseTraining) as wish:
            reason = str(wish) or f"{type(callback).__name__} raised {type(wish).__name__}"
            if isinstance(wish, PauseTraining):
                self._actions.put("save")
            self._actions.put("stop" if isinstance(wish, StopTraining) else "pause", reason=reason)
        finally:
            self._timer.switch(outer)

    def fire(self, hook: str, *args: Any) -> None:
        for key in self.callbacks:
            self.call(key, hook, *args)

    def trigger_aside(self, key: str) -> None:
        """Triggers a callback outside its schedule. It cannot stop or pause the run."""
        with contextlib.suppress(StopTraining, PauseTraining):
            self.callbacks[key].trigger_epoch()

    def tell_monitors(self, hook: str, *args: Any) -> None:
        """Calls every monitor even if one raises, so that the NaN that ends a run is logged."""
        errors = []
        for key in self._monitors:
            try:
                self.call(key, hook, *args)
            except Exception as error:
                errors.append(error)
        if errors:
            raise errors[0]

    def fire_on_error(self, error: BaseException) -> None:
        for key, callback in self.callbacks.items():
            try:
                callback.on_error(error)
            except Exception:
                logger.exception("%s.on_error failed too:", key)

    def next_step(self) -> float:
        """The next step after which some `trigger_step` must run."""
        following = self._progress.step + 1
        self._due = dict.fromkeys(self._stepping, following)
        for key, callback in self._scheduled.items():
            wanted = callback.next_trigger_step()
            self._due[key] = math.inf if wanted is None else max(following, wanted)
        return min(self._due.values(), default=math.inf)

    def schedule(self) -> None:
        """Makes the hooks that follow the step just taken pending."""
        progress = self._progress
        due = [key for key, step in self._due.items() if step < progress.step + 1]
        if due or progress.epoch_over:
            stepping = [key for key, c in self._stepping.items() if key in due or c.requires]
            progress.pending_hooks = [("trigger_step", key) for key in stepping]
            progress.pending_hooks += self._at_epoch if progress.epoch_over else []

    def run_pending(self, metrics: Mapping[str, float]) -> None:
        """A hook stays pending until it returns, so a checkpoint knows where to go on."""
        pending = self._progress.pending_hooks
        try:
            while pending:
                hook, key = pending[0]
                if (callback := self.callbacks.get(key)) is not None:  # or it has been removed
                    self.current = callback
                    self.call(key, hook, *([metrics] if hook == "trigger_step" else []))
                del pending[0]
        finally:
            self.current = None
