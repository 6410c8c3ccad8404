"""Running a validation set through the model."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, Self

from flowtrain.dataflow.reader import check_ends

from .base import Callback, Inferencer
from .watching import stat_names


class InferenceRunner(Callback):
    """Validates the model after each epoch, on every example once, and logs the stats.

    It is tried on one batch before step 1, so that a mistake does not wait for the epoch's end.

    Args:
        ds: The validation batches. Pass 0 is used each time, so the scores are comparable.
        inferencers: They compute the stats.
        prefix: What the stock inferencers put in front of their stats' names. Give a second runner
            its own. A stat that two runners would both log gets it too.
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
        check_ends(ds)
        self.state_key = f"{self.state_key}({prefix})" if prefix else self.state_key
        self._ds, self._inferencers = ds, inferencers
        self._options: dict[str, Any] = {"prefix": prefix, "fn": fn, "averaged": averaged}
        self._tried_by: object = None
        self._names: list[str] = []  # as the inferencers give them
        self._shared: set[str] = set()  # those that another runner has too

    def on_setup(self) -> None:
        if self._tried_by is not self.trainer:
            listed = self._listed()
            tried = self._evaluate(trial=True)
            declared = [name for one in listed if one.provides for name in stat_names(one.provides)]
            self._names, self._tried_by = list(dict.fromkeys([*tried, *declared])), self.trainer
        self.provides, self._shared = self._names, set()
        for other in _runners(self.trainer.config.callbacks):
            self._share_names(other)

    def _share_names(self, other: Self) -> None:
        """Of two runners, the one that is set up later finds the names that both must prefix."""
        if other is not self and other._tried_by is self.trainer:
            both = set(self._names) & set(other._names)
            self._shared |= both
            other._shared |= both
            self.provides = list(map(self._logged_as, self._names))
            other.provides = list(map(other._logged_as, other._names))

    def _logged_as(self, name: str) -> str:
        prefix = self._options["prefix"]
        return f"{prefix}_{name}" if prefix and name in self._shared else name

    def trigger(self) -> None:
        stats = self._evaluate(trial=False)
        quiet = {name for one in self._listed() for name in one.quiet_stats}
        for name, value in stats.items():
            self.trainer.monitors.put_scalar(self._logged_as(name), value, quiet=name in quiet)

    def _listed(self) -> Sequence[Inferencer]:
        given = self._inferencers
        return given if isinstance(given, Sequence) else [given]

    def _evaluate(self, trial: bool) -> dict[str, float]:
        return self.trainer.evaluate(self._ds, self._inferencers, trial=trial, **self._options)


def _runners(callbacks: Sequence[Callback]) -> Iterator[InferenceRunner]:
    for callback in callbacks:
        if isinstance(callback, InferenceRunner):
            yield callback
        elif callback.wrapped_callback is not None:
            yield from _runners([callback.wrapped_callback])
