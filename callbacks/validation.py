"""Running a validation set through the model."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from flowtrain._util import checks

from ..dataflow.base import node_of
from ..dataflow.core.node import WHOLE
from ..dataflow.reader import Reader
from ..model.desc import Forward
from ..model.inputs import check_inputs
from ..run.callback import Builtin
from .inferencers import Inferencer, StockInferencer

_BATCHES_BETWEEN_SETTLING = 8


class _Values(Mapping[str, Any]):
    """The results of `loss`. Where it could not run, reading them raises its error."""

    def __init__(self, values: dict[str, Any], failure: Exception | None) -> None:
        self._values, self._failure = values, failure

    def _checked(self) -> dict[str, Any]:
        if self._failure is not None:
            raise self._failure
        return self._values

    def __getitem__(self, name: str) -> Any:
        if name not in self._checked():
            raise KeyError(f"loss() returns no {name!r}. {checks.choices(name, self._values)}")
        return self._values[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._checked())

    def __len__(self) -> int:
        return len(self._checked())


class InferenceRunner(Builtin):
    """Runs pass 0 of `ds` in evaluation mode, every example once, and logs the inferencers' stats.

    `fn(net, batch, ctx)` replaces the model's `forward`. `loss` need not suit its outputs or the
    data unless an inferencer reads the values. With `ema_decay`, the moving average of the weights
    is used unless `averaged` is False.
    """

    phase = "evaluate"

    def __init__(
        self,
        ds: Any,
        inferencers: Inferencer | Sequence[Inferencer],
        prefix: str = "validation",
        fn: Forward | None = None,
        *,
        averaged: bool = True,
    ) -> None:
        listed = list(inferencers) if isinstance(inferencers, Sequence) else [inferencers]
        if not listed or not all(isinstance(item, Inferencer) for item in listed):
            raise TypeError(
                f"InferenceRunner needs instances of Inferencer, such as [ScalarStats('loss')], "
                f"but got {inferencers!r:.80}."
            )
        if node_of(ds).endless:
            raise ValueError("The validation data repeats for ever. Remove RepeatedData(ds, -1).")
        self._ds, self._inferencers, self._fn, self._averaged = ds, listed, fn, averaged
        self._prefix = self._subject = prefix
        self._keep_outputs = any(
            type(item).__module__ != StockInferencer.__module__
            or getattr(item, "_reads_outputs", True)
            for item in listed
        )
        self._trying = False

    def _prepare(self) -> None:
        learner = self._run.learner
        # An inferencer that may read the batch gets all of it; for means, a share is enough.
        share = WHOLE if self._keep_outputs else learner.layout.share
        self._reader = Reader(self._ds, learner.seed, share)
        batch = self._reader.first_batch(training=False)
        self._inference = learner.inference(self._fn, True, self._keep_outputs)
        self._failure: Exception | None = None
        check_inputs(learner.model, batch, allow_missing=True)
        try:
            self._inference(learner.state, batch)
        except Exception as error:
            self._failure = error  # if `forward` is at fault, the trial below raises again
            self._inference = learner.inference(self._fn, False, self._keep_outputs)
        self._trying = True
        self.provides = list(self._stats([batch]))
        self._trying = False
        self._run.stats.of_raw.update([] if self._averaged else self.provides)

    def trigger(self) -> None:
        self._run.stats.flush()
        stats = self._stats(self._reader.evaluation_batches())
        for name, value in stats.items():
            self.trainer.monitors.put_scalar(name, value)

    def _stats(self, batches: Iterable[Any]) -> dict[str, float]:
        run = self._run
        for inferencer in self._inferencers:
            if isinstance(inferencer, StockInferencer):
                inferencer._runner = self
            inferencer.reset()
        state = run.learner.averaged_state() if self._averaged else run.learner.state
        for number, (outputs, values, batch) in enumerate(self._inference.each(state, batches)):
            run.timer.beats += 1
            if run.hooks.can_repeat_current:
                if number % _BATCHES_BETWEEN_SETTLING == 0:
                    run.consensus.settle()
                run.check()
            for inferencer in self._inferencers:
                inferencer.update(outputs, _Values(values, self._failure), batch)
        stats: dict[str, float] = {}
        for inferencer in self._inferencers:
            result = _checked_result(inferencer)
            if repeated := sorted(result.keys() & stats.keys()):
                raise ValueError(f"Two inferencers log a stat named {repeated[0]!r}. Rename one.")
            stats |= result
        return stats

    def _close(self) -> None:
        self._reader.close()


def _checked_result(inferencer: Inferencer) -> dict[str, float]:
    result = inferencer.result()
    try:
        return {name: float(value) for name, value in result.items()}
    except (AttributeError, TypeError, ValueError):
        raise TypeError(
            f"{type(inferencer).__name__}.result() must return a dict of numbers, such as "
            f"{{'accuracy': 0.9}}, but it returned {result!r:.80}."
        ) from None
