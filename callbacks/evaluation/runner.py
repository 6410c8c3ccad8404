"""Running a validation set through the model."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, Self

from flowtrain.dataflow.iterables import LoaderReader
from flowtrain.dataflow.reader import check_ends

from ..base import Callback, Inferencer
from ..watching import prefixed


class InferenceRunner(Callback):
    """Validates the model after each epoch, on every example once, and logs the stats.

    It is tried on one batch before step 1, so that a mistake does not wait for the epoch's end.

    Args:
        ds: The validation batches. Pass 0 is used each time, so the scores are comparable. Those of
            a generator or another iterator are read once, and kept in memory.
        inferencers: They compute the stats.
        prefix: What the stock inferencers put in front of their stats' names. Give a second runner
            its own. A stat that two runners would both log gets it too.
        fn: `fn(net, batch, ctx)` replaces the model's `forward`. `loss` need not suit its outputs
            unless an inferencer has `reads_values`.
        averaged: Uses the evaluation weights: the moving average if the run keeps one, or what the
            model's `evaluation_params` chooses. If False, uses the trained weights themselves.
        carry: Has `update_extra` carry `PerExample` state from each batch to the next, as an RNN's
            perplexity needs. Each pass starts from what `init_extra` gives.
    """

    phase, answers_eval, not_saved = "evaluate", True, ("_ds",)
    provides: Sequence[str] | None = ()

    def __init__(
        self,
        ds: Any,
        inferencers: Inferencer | Sequence[Inferencer],
        prefix: str = "validation",
        fn: Callable[..., Any] | None = None,
        *,
        averaged: bool = True,
        carry: bool = False,
    ) -> None:
        check_ends(ds)
        self.state_key = f"{self.state_key}({prefix})" if prefix else self.state_key
        self._ds = self.validates_on = ds
        self._inferencers = [*inferencers] if isinstance(inferencers, Sequence) else [inferencers]
        self._pass_options: dict[str, Any] = {
            "prefix": prefix,
            "fn": fn,
            "averaged": averaged,
            "carry": carry,
        }
        self._tried_by: object = None
        self._stat_names: list[str] = []  # as the inferencers give them
        self._sample_names: list[str] = []
        self._shared_stats: set[str] = set()  # those that another runner has too

    def on_setup(self) -> None:
        if isinstance(self._ds, Iterator) and self._ds is not self.trainer.config.dataflow:
            self._ds = [*LoaderReader(self._ds).evaluation_batches()]
        if self._tried_by is not self.trainer:
            tried = self._run_pass(trial=True)
            declared = _declared(self._inferencers, "provides")
            self._stat_names = list(dict.fromkeys([*tried, *declared]))
            self._sample_names = list(dict.fromkeys(_declared(self._inferencers, "sample_names")))
            self._tried_by = self.trainer
        self._shared_stats = set()
        self._declare()
        for other in _runners(self.trainer.config.callbacks):
            self._share_names(other)

    def planned_evaluations(self) -> Sequence[Mapping[str, Any]]:
        return [{"ds": self._ds, "inferencers": self._inferencers, **self._pass_options}]

    def _share_names(self, other: Self) -> None:
        """Prefixes the stats that both runners log. It acts once both have had their trial."""
        if other is not self and other._tried_by is self.trainer:
            both = set(self._stat_names) & set(other._stat_names)
            self._shared_stats |= both
            other._shared_stats |= both
            self._declare()
            other._declare()

    def _declare(self) -> None:
        self.provides = [*map(self._logged_as, self._stat_names), *self._sample_names]

    def _logged_as(self, name: str) -> str:
        return prefixed(self._pass_options["prefix"], name) if name in self._shared_stats else name

    def trigger(self) -> None:
        stats = self._run_pass(trial=False)
        quiet = set(_declared(self._inferencers, "quiet_stats"))
        for name, value in stats.items():
            self.trainer.monitors.put_scalar(self._logged_as(name), value, quiet=name in quiet)

    def _run_pass(self, trial: bool) -> dict[str, float]:
        return self.trainer.evaluate(self._ds, self._inferencers, trial=trial, **self._pass_options)


def _declared(inferencers: Sequence[Inferencer], attribute: str) -> list[str]:
    """The stats that an optional attribute of the inferencers names."""
    found: list[str] = []
    for inferencer in inferencers:
        names = getattr(inferencer, attribute, ())
        found += [names] if isinstance(names, str) else names
    return found


def _runners(callbacks: Sequence[Callback]) -> Iterator[InferenceRunner]:
    for callback in callbacks:
        if isinstance(callback, InferenceRunner):
            yield callback
        elif callback.wrapped_callback is not None:
            yield from _runners([callback.wrapped_callback])
