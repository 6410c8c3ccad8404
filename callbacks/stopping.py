"""Ending a run that no longer improves."""

import math
from typing import Any

from flowtrain._util.checks import whole_number

from ..run.callback import StopTraining
from .watching import StatWatcher


class EarlyStopping(StatWatcher):
    """Stops after `patience` epochs in a row in which a stat does not beat its best by `min_delta`.

    Only epochs with a new value count, and NaN is never better. Unless `maximize` says, lower is
    better, except for a `MaxSaver`'s stat or a telling name such as "val-accuracy".
    """

    phase = "decide"

    def __init__(
        self, stat: str, patience: int, min_delta: float = 0.0, *, maximize: bool | None = None
    ) -> None:
        super().__init__([stat])
        if not min_delta >= 0:
            raise ValueError(f"min_delta must be at least 0, but it is {min_delta}.")
        self._patience, self._min_delta = whole_number("patience", patience), min_delta
        self._maximize = maximize
        self._best, self._failures = math.nan, 0

    def _prepare(self) -> None:
        if self._maximize is not None:
            self._run.stats.history.directions[self._subject] = -1 if self._maximize else 1

    def _sign(self, name: str) -> int:
        if self._maximize is not None:
            return -1 if self._maximize else 1
        history = self._run.stats.history
        return history.directions.setdefault(name, history.direction(name) or 1)

    def before_train(self) -> None:
        self._sign(self._subject)  # for "best" in messages, once the savers have had their say

    def trigger(self) -> None:
        for name, value in self._fresh(self._sign).items():
            gain = self._sign(name) * (self._best - value)  # NaN while there is no best
            if math.isfinite(value) and not gain <= self._min_delta:
                self._best, self._failures = value, 0
                return
            self._failures += 1
            if self._failures >= self._patience:
                raise StopTraining(
                    f"{name} has not improved on {self._best:.6g} in {self._failures} tries"
                )

    def state_dict(self) -> Any:
        return {**super().state_dict(), "best": self._best, "failures": self._failures}

    def load_state_dict(self, state: Any) -> None:
        super().load_state_dict(state)
        self._best, self._failures = state["best"], state["failures"]
