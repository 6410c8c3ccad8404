"""Running a validation set through the model."""

from collections.abc import Callable, Sequence
from typing import Any

from .base import Callback, Inferencer


class InferenceRunner(Callback):
    """Validates the model after each epoch, on every example once, and logs the stats.

    It is tried on one batch before step 1, so that a mistake does not wait for the epoch's end.

    Args:
        ds: The validation batches. Pass 0 is used each time, so the scores are comparable.
        inferencers: They compute the stats.
        prefix: What the stock inferencers put in front of their stats' names. Give a second runner
            its own.
        fn: `fn(net, batch, ctx)` replaces the model's `forward`. `loss` need not suit its outputs
            or the data unless an inferencer reads the values.
        averaged: Uses the evaluation weights: the moving average if the run keeps one, or what the
            model's `evaluation_params` chooses. If False, uses the trained weights themselves.
    """

    phase, answers_eval = "evaluate", True
    provides: Sequence[str] | None = ()

    def __init__(
        self,
        ds: Any,
        inferencers: Inferencer | Sequence[Inferencer],
        prefix: str = "validation",
        fn: Callable[..., Any] | None = None,
        *,
        averaged: bool = True,
    ) -> None:
        self.state_key = f"{self.state_key}({prefix})" if prefix else self.state_key
        self._ds, self._inferencers = ds, inferencers
        self._options: dict[str, Any] = {"prefix": prefix, "fn": fn, "averaged": averaged}
        self._tried_by: object = None

    def on_setup(self) -> None:
        if self._tried_by is not self.trainer:
            self.provides = list(self._evaluate(trial=True))
            self._tried_by = self.trainer

    def trigger(self) -> None:
        for name, value in self._evaluate(trial=False).items():
            self.trainer.monitors.put_scalar(name, value)

    def _evaluate(self, trial: bool) -> dict[str, float]:
        return self.trainer.evaluate(self._ds, self._inferencers, trial=trial, **self._options)
