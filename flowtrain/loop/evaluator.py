"""Running the model over a dataflow, for inferencers."""

import contextlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import cached_property
from typing import Any, NoReturn

import numpy as np

from .._util.checks import choices
from .._util.classes import describes
from ..dataflow.core.batches import has_rows
from ..dataflow.core.node import WHOLE
from ..dataflow.identity import check_same_classes
from ..dataflow.iterables import check_rereadable, digest_of, reader_for
from ..dataflow.reader import Reader, check_ends
from ..model.state import Batch, TrainState
from ..parallel import processes
from ..parallel.inference import as_they_divide, pipelined
from ..parallel.learner import Learner
from ..step.evaluation import Job
from .inferencer import Inferencer

_MOST_READERS = 8
_UNDEFINED = ArithmeticError, LookupError, ValueError  # as a metric raises for too few examples


class _ValuesRead(BaseException):
    pass


class _Values(Mapping[str, Any]):
    """The results of `loss`, computed when they are first read."""

    def __init__(self, compute: Callable[[], dict[str, Any]]) -> None:
        self._compute = compute

    @cached_property
    def _values(self) -> dict[str, Any]:
        return self._compute()

    def __getitem__(self, name: str) -> Any:
        if name not in self._values:
            raise KeyError(f"loss() returns no {name!r}. {choices(name, self._values)}")
        return self._values[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._values)

    def __len__(self) -> int:
        return len(self._values)


class Evaluator:
    """Makes validation passes. `between_batches(number)` may raise to interrupt one."""

    def __init__(
        self, learner: Learner, training_data: Any, between_batches: Callable[[int], None]
    ) -> None:
        self._training_data = training_data
        self._learner, self._between_batches = learner, between_batches
        self._reads_values: dict[tuple[Any, ...], bool] = {}
        self._readers: dict[tuple[int, bool], tuple[Any, Reader]] = {}

    def run(
        self,
        ds: Any,
        inferencers: Sequence[Inferencer],
        state: TrainState,
        job: Job,
        trial: bool,
    ) -> dict[str, float]:
        """A trial runs only the first batch, unless some stat needs more to be defined."""
        self._feed(ds, inferencers, state, job, first_batch_only=trial)
        if not trial:
            return _merged_results(inferencers)
        stats = None
        with contextlib.suppress(*_UNDEFINED):
            stats = _merged_results(inferencers)
        if all(processes.gather(stats is not None)):
            return stats or {}
        self._feed(ds, inferencers, state, job, first_batch_only=False)
        try:
            return _merged_results(inferencers)
        except _UNDEFINED as error:
            error.add_note(
                "This was a trial before training, on all the validation data. Where a stat is "
                "undefined, have result() give NaN."
            )
            raise

    def _feed(
        self,
        ds: Any,
        inferencers: Sequence[Inferencer],
        state: TrainState,
        job: Job,
        first_batch_only: bool,
    ) -> None:
        keep_outputs = any(
            one.reads_outputs or not describes(one, "reads_outputs", "update")
            for one in inferencers
        )
        reader = self._reader(ds, keep_outputs)
        first = reader.first_batch(training=False)
        self._learner.trainable.check_inputs(first, allow_missing=True)
        # Where the fields differ in length, what is wrong may show only between batches.
        batches = [first] if first_batch_only and has_rows(first) else reader.evaluation_batches()
        # `loss` may not suit this data or `fn`, so it runs only once its values are read.
        key = job.fn, id(ds), *map(id, inferencers)
        if first_batch_only and keep_outputs and not (processes.is_alone() or job.carry):
            self._reads_values[key] = self._any_process_reads(inferencers, state, job, first)
        with_loss = job.carry or not keep_outputs or self._reads_values.get(key, False)
        job = job._replace(with_loss=with_loss, keep_outputs=keep_outputs)
        for inferencer in inferencers:
            inferencer.reset()
        with contextlib.closing(self._results(state, batches, job)) as each:
            for number, results in enumerate(each):
                self._between_batches(number)
                for inferencer in inferencers:
                    inferencer.update(*results)

    def _any_process_reads(
        self, inferencers: Sequence[Inferencer], state: TrainState, job: Job, batch: Batch
    ) -> bool:
        """One process cannot run `loss` alone, so several must know beforehand if it is needed."""

        def refuse() -> NoReturn:
            raise _ValuesRead

        outputs, _ = self._learner.inference(job)(state, batch)
        reads = True
        with contextlib.suppress(_ValuesRead):
            for inferencer in inferencers:
                inferencer.reset()
                inferencer.update(outputs, _Values(refuse), batch)
            reads = False
        return any(processes.gather(reads))

    def _results(self, state: TrainState, batches: Iterable[Batch], job: Job) -> Any:
        """Yields each batch's outputs, values and data. Once values are read, `loss` runs ahead."""
        layout, carried = self._learner.layout, None

        def run(inputs: Batch, index: int) -> Callable[[], Any]:
            nonlocal carried
            fetch, carried = self._learner.inference(job).start(state, inputs, index, carried)
            return fetch

        def start(inputs: Batch, index: int) -> Callable[[], Any]:
            fetch, has_values = run(inputs, index), job.with_loss

            def run_again_with_loss() -> Any:
                nonlocal job
                job = job._replace(with_loss=True)
                return run(inputs, index)()[1]

            def results() -> Any:
                outputs, values = fetch()
                return outputs, _Values((lambda: values) if has_values else run_again_with_loss)

            return results

        batches = batches if job.carry else as_they_divide(layout, batches)
        for results, batch in pipelined(layout, batches, start):
            yield *results(), batch

    def _reader(self, ds: Any, whole_batches: bool) -> Reader:
        """Readers are kept, so that their worker processes live from pass to pass."""
        if (key := (id(ds), whole_batches)) not in self._readers:
            check_ends(ds)
            if ds is self._training_data:
                check_rereadable(ds, "Validating on the training data")
            check_same_classes(self._training_data, ds)
            if len(self._readers) == _MOST_READERS:
                self._readers.pop(next(iter(self._readers)))[1].close()
            share = WHOLE if whole_batches else self._learner.layout.share
            reader = reader_for(ds, self._learner.seed, share)
            check_same_batches(reader, training=False)
            self._readers[key] = ds, reader
        return self._readers[key][1]

    def close(self) -> None:
        while self._readers:
            self._readers.popitem()[1][1].close()


def check_same_batches(reader: Reader, training: bool) -> None:
    """Each process keeps its share of a loader's batch, so all must read the same one."""
    if reader.is_repeatable or processes.is_alone():
        return
    if len(set(processes.gather(digest_of(reader.first_batch(training))))) > 1:
        raise ValueError(
            "The loader gives each process another batch, but it must give all of them the whole, "
            "global one. Seed it alike everywhere, and use no DistributedSampler or other sharding."
        )


def check_inferencers(given: Any) -> list[Inferencer]:
    listed = list(given) if isinstance(given, Sequence) else [given]
    if not listed or not all(isinstance(item, Inferencer) for item in listed):
        raise TypeError(
            "Validation needs instances of Inferencer, such as [ScalarStats('loss')], "
            f"but got {given!r:.80}."
        )
    return listed


def declared_directions(inferencers: Sequence[Inferencer]) -> dict[str, bool]:
    """For each stat that an inferencer has declared it for, whether higher is better."""
    # A class may have an attribute of this name for a purpose of its own.
    declared = [getattr(one, "higher_is_better", None) for one in inferencers]
    pairs = [pair for each in declared if isinstance(each, Mapping) for pair in each.items()]
    return {name: bool(higher) for name, higher in pairs if isinstance(higher, bool | np.bool_)}


def _merged_results(inferencers: Sequence[Inferencer]) -> dict[str, float]:
    stats: dict[str, float] = {}
    for inferencer in inferencers:
        result = inferencer.result()
        try:
            numbers = {name: float(value) for name, value in result.items()}
        except (AttributeError, TypeError, ValueError):
            raise TypeError(
                f"{type(inferencer).__name__}.result() must return a dict of numbers, such as "
                f"{{'accuracy': 0.9}}, but it returned {result!r:.80}."
            ) from None
        if repeated := sorted(numbers.keys() & stats.keys()):
            raise ValueError(f"Two inferencers log a stat named {repeated[0]!r}. Rename one.")
        stats |= numbers
    return stats
