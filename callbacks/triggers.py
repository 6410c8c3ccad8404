"""Saying when a callback does its work."""

import math
from collections.abc import Mapping
from typing import Any

from flowtrain._util.checks import whole_number

from ..run.callback import Builtin, Callback, overrides
from ..run.spelling import check_callback


class PeriodicTrigger(Builtin):
    """Triggers `callback` whenever one of the periods is due, instead of after each epoch.

    It is triggered at most once for a step. Its other hooks run as usual.
    """

    def __init__(
        self,
        callback: Callback,
        *,
        every_k_steps: int | None = None,
        every_k_epochs: int | None = None,
        every_seconds: float | None = None,
    ) -> None:
        check_callback(callback)
        if not overrides(callback, "trigger") and not overrides(callback, "trigger_epoch"):
            raise TypeError(f"{type(callback).__name__} defines no trigger(self) to call.")
        if every_k_steps is every_k_epochs is every_seconds is None:
            raise ValueError(
                "PeriodicTrigger needs every_k_steps, every_k_epochs or every_seconds."
            )
        if every_seconds is not None and not every_seconds > 0:
            raise ValueError(f"every_seconds must be above 0, but it is {every_seconds}.")
        self._wrapped: Callback = callback
        self.phase = callback.phase
        self._steps = (
            None if every_k_steps is None else whole_number("every_k_steps", every_k_steps)
        )
        self._epochs = (
            None if every_k_epochs is None else whole_number("every_k_epochs", every_k_epochs)
        )
        self._seconds = every_seconds
        self._waited = 0.0  # in earlier launches
        self._since: float | None = None

    def _elapsed(self) -> float:
        since = self._since
        return self._waited + (0 if since is None else self._run.consensus.now() - since)

    def _due(self) -> bool:
        if self._steps and self.global_step % self._steps == 0:
            return True
        return self._seconds is not None and self._elapsed() >= self._seconds

    def _next_step(self) -> float:
        return (self.global_step // self._steps + 1) * self._steps if self._steps else math.inf

    def trigger(self) -> None:
        callback = self._wrapped
        self._run.consensus.settle_soon()
        (callback.trigger if overrides(callback, "trigger") else callback.trigger_epoch)()
        self._waited, self._since = 0.0, self._run.consensus.now()

    def trigger_step(self, metrics: Mapping[str, float]) -> None:
        self._run.hooks.guarded(self._wrapped.trigger_step, metrics)
        # At an epoch's last step it waits, to take its turn among the epoch's triggers.
        if not self._run.clock.epoch_over and self._due():
            self.trigger()

    def trigger_epoch(self) -> None:
        if self._due() or (self._epochs and self.epoch_num % self._epochs == 0):
            self.trigger()

    def before_train(self) -> None:
        self._since = self._run.consensus.now()
        self._wrapped.before_train()

    def before_epoch(self) -> None:
        self._wrapped.before_epoch()

    def after_epoch(self) -> None:
        self._wrapped.after_epoch()

    def after_train(self) -> None:
        self._wrapped.after_train()

    def on_error(self, error: BaseException) -> None:
        self._wrapped.on_error(error)

    def state_dict(self) -> Any:
        return {"waited": self._elapsed()}

    def load_state_dict(self, state: Any) -> None:
        self._waited = state["waited"]
        self._since = None if self._since is None else self._run.consensus.now()
