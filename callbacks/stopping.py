"""Ending a run that no longer improves, and pausing one that is out of time."""

import math
from collections.abc import Mapping
from typing import Any

from flowtrain._util.checks import whole_number
from flowtrain._util.text import duration

from .base import Callback, Event, PauseTraining, StopTraining
from .watching import StatWatcher


class EarlyStopping(StatWatcher):
    """Finishes the run once a stat has stopped improving.

    Only epochs with a new value count, and NaN is never an improvement.

    If an epoch has several validations, its best one counts.

    Args:
        stat: The stat's name, such as "val-error".
        patience: How many epochs in a row may pass without an improvement.
        min_delta: By how much a value must beat the best so far to count as one.
        maximize: True if higher is better. It is needed unless the stat's metric, a `MinSaver`, a
            `MaxSaver` or a name such as "val-accuracy" tells.
    """

    phase, state_per_run = "decide", True

    def __init__(
        self, stat: str, patience: int, min_delta: float = 0.0, *, maximize: bool | None = None
    ) -> None:
        super().__init__([stat])
        if not min_delta >= 0:
            raise ValueError(f"min_delta must be at least 0, but it is {min_delta}.")
        self._patience, self._min_delta = whole_number("patience", patience), min_delta
        self._stat, self._maximize = stat, maximize
        self._best, self._failures = math.nan, 0

    def on_setup(self) -> None:
        if self._maximize is not None:
            self.trainer.monitors.set_direction(self._stat, maximize=self._maximize)

    def before_train(self) -> None:
        self._sign(self._stat)

    def on_event(self, event: Event) -> None:
        if event.kind == "branch" and self._failures >= self._patience:
            self._failures = 0  # they have stopped another run

    def _sign(self, name: str) -> int:
        if self._maximize is not None:
            return -1 if self._maximize else 1
        return self._known_direction(name, "Pass maximize=True or maximize=False.")

    def trigger(self) -> None:
        for name, value in self._new_values(self._sign).items():
            gain = self._sign(name) * (self._best - value)  # NaN while there is no best
            if math.isfinite(value) and not gain <= self._min_delta:
                self._best, self._failures = value, 0
                return
            self._failures += 1
            if self._failures >= self._patience:
                better = "lower" if self._sign(name) > 0 else "higher"
                raise StopTraining(
                    f"{name} has not improved on {self._best:.6g} in {self._failures} tries "
                    f"({better} counts as better)"
                )

    def state_dict(self) -> Any:
        return {**super().state_dict(), "best": self._best, "failures": self._failures}

    def load_state_dict(self, state: Any) -> None:
        super().load_state_dict(state)
        self._best, self._failures = state["best"], state["failures"]


class TimeLimit(Callback):
    """Saves the run and returns from `train` once this launch has trained for so long.

    The same command resumes, with the same time again. The time counts from `before_train`, so
    leave room for starting up, for a validation that is under way, and for the checkpoint.

    Args:
        seconds: The time. The three arguments are added up.
        minutes: More time.
        hours: More time.

    Examples:
        >>> within_a_four_hour_job = TimeLimit(hours=3, minutes=50)
    """

    phase, provides = "decide", ()

    def __init__(self, seconds: float = 0, *, minutes: float = 0, hours: float = 0) -> None:
        self._seconds = seconds + 60 * minutes + 3600 * hours
        if not self._seconds > 0:
            raise ValueError(
                f"The time limit must be above 0, but it is {self._seconds} seconds. Write it like "
                "this: TimeLimit(hours=3, minutes=50)."
            )

    def before_train(self) -> None:
        self._deadline = self.trainer.progress.clock + self._seconds

    def _is_over(self) -> bool:
        return self.trainer.progress.clock >= self._deadline

    def next_trigger_step(self) -> float:
        return self.global_step + 1 if self._is_over() else math.inf

    def trigger_step(self, metrics: Mapping[str, float]) -> None:
        if self._is_over():
            raise PauseTraining(f"it reached its time limit of {duration(self._seconds)}")
