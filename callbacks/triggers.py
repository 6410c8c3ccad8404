"""Saying when a callback does its work."""

import math
from collections.abc import Mapping
from typing import Any

from flowtrain._util.checks import whole_number
from flowtrain._util.classes import overrides

from .base import Callback


class PeriodicTrigger(Callback):
    """Triggers a callback whenever one of the periods is due, instead of after each epoch.

    The callback is triggered at most once for a step. Its other hooks run as usual.

    Args:
        callback: A callback that defines `trigger`.
        every_k_steps: Triggers it when `global_step` is a multiple of this.
        every_k_epochs: Triggers it after each epoch whose number is a multiple of this.
        every_seconds: Triggers it after the first step that begins so long after the last time.
    """

    provides, state_per_run, shares_state_key = (), True, True

    def __init__(
        self,
        callback: Callback,
        *,
        every_k_steps: int | None = None,
        every_k_epochs: int | None = None,
        every_seconds: float | None = None,
    ) -> None:
        if every_k_steps is every_k_epochs is every_seconds is None:
            raise ValueError(
                "PeriodicTrigger needs every_k_steps, every_k_epochs or every_seconds."
            )
        if every_seconds is not None and not every_seconds > 0:
            raise ValueError(f"every_seconds must be above 0, but it is {every_seconds}.")
        self.wrapped_callback: Callback = callback  # the trainer checks it, as it does any callback
        self.phase = getattr(callback, "phase", self.phase)
        self._steps = _period("every_k_steps", every_k_steps)
        self._epochs = _period("every_k_epochs", every_k_epochs)
        self._seconds = every_seconds or math.inf
        self._waited = 0.0  # in earlier launches
        self._since: float | None = None

    def on_setup(self) -> None:
        callback = self.wrapped_callback
        if not any(overrides(callback, hook, Callback) for hook in ("trigger", "trigger_epoch")):
            raise TypeError(f"{type(callback).__name__} defines no trigger(self) to call.")

    def before_train(self) -> None:
        self._since = self.trainer.progress.clock

    def on_close(self) -> None:
        self._waited, self._since = self._elapsed(), None

    def _elapsed(self) -> float:
        return self._waited + (
            0 if self._since is None else self.trainer.progress.clock - self._since
        )

    def _is_overdue(self) -> bool:
        return self._seconds < math.inf and self._elapsed() >= self._seconds

    def _is_due(self) -> bool:
        return bool(self._steps and self.global_step % self._steps == 0) or self._is_overdue()

    def next_trigger_step(self) -> float:
        if self._is_overdue():
            return self.global_step + 1
        return (self.global_step // self._steps + 1) * self._steps if self._steps else math.inf

    def trigger_step(self, metrics: Mapping[str, float]) -> None:
        # At an epoch's last step it waits, to take its turn among the epoch's triggers.
        if self.trainer.progress.steps_left_in_epoch and self._is_due():
            self.trigger()

    def trigger_epoch(self) -> None:
        if self.trainer.progress.steps_left_in_epoch:  # the run ends here, in mid-epoch
            if not (self._steps and self.global_step % self._steps == 0):
                self.trigger()
        elif self._is_due() or (self._epochs and self.epoch_num % self._epochs == 0):
            self.trigger()

    def trigger(self) -> None:
        callback = self.wrapped_callback
        (callback.trigger if overrides(callback, "trigger", Callback) else callback.trigger_epoch)()
        self._waited, self._since = 0.0, self.trainer.progress.clock

    def state_dict(self) -> Any:
        return {"waited": self._elapsed()}

    def load_state_dict(self, state: Any) -> None:
        self._waited = state["waited"]
        self._since = None if self._since is None else self.trainer.progress.clock


def _period(name: str, value: int | None) -> int | None:
    return None if value is None else whole_number(name, value)
