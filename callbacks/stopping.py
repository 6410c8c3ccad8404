"""Ending a run that no longer improves."""

import math
from typing import Any

from ..dataflow.core.checks import whole_number
from ..run.callback import StopTraining
from .watching import StatWatcher


class EarlyStopping(StatWatcher):
    """Stops after `patience` values of a stat in a row fail to beat the best by over `min_delta`.

    Lower is better unless `maximize`. NaN never counts as better.
    """

    phase = "decide"

    def __init__(
        self, stat: str, patience: int, min_delta: float = 0.0, *, maximize: bool = False
    ) -> None:
        super().__init__([stat])
        if not min_delta >= 0:
            raise ValueError(f"min_delta must be at least 0, but it is {min_delta}.")
        self._patience, self._min_delta = whole_number("patience", patience), min_delta
        self._sign = -1 if maximize else 1
        self._best, self._failures = self._sign * math.inf, 0

    def _prepare(self) -> None:
        self._run.stats.history.directions[self._needs[0]] = self._sign

    def trigger(self) -> None:
        for name, value in self._fresh().items():
            if self._sign * (self._best - value) > self._min_delta and math.isfinite(value):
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
