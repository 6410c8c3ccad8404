"""Running the model without updating it, on a batch of any size."""

import contextlib
from collections import deque
from collections.abc import Generator, Iterable, Iterator
from functools import lru_cache
from typing import Any

import jax
import numpy as np

from ..dataflow.core import batches
from ..dataflow.core.pool import map_ahead
from ..learner.trainable import Trainable
from ..model.axis import as_one_device
from ..model.inputs import check_widths
from ..model.state import Batch, TrainState, Treatment, Tree
from ..parallel import transfer
from ..parallel.layout import Layout
from ..step import parts
from ..step.draws import Draws
from ..step.evaluation import EvalStep, Evaluated, Job

IN_FLIGHT = 2
Results = tuple[Tree, dict[str, Any]]
"""The outputs of `forward` and the values of `loss`, as NumPy arrays for the whole batch."""


class Inference:
    """A compiled `EvalStep`, which never sees padding.

    It is traced as for one device, and the compiler splits the work. With `by_device`, each device
    runs it on its slice instead or, if the batch does not divide, on all of it.
    """

    def __init__(self, step: EvalStep, layout: Layout, by_device: bool) -> None:
        def run(shared: tuple[TrainState, Any, Tree], batch: Batch) -> Evaluated:
            state, draws, carried = shared
            return step(state, draws, batch, carried)

        def on_slice(shared: Tree, batch: Batch) -> tuple[None, Evaluated]:
            found = run(shared, batch)
            outputs = parts.joinable(found.outputs, batches.size_of(batch), with_scalars=True)
            return None, found._replace(outputs=outputs)

        def on_all_devices(shared: Tree, batch: Batch) -> Any:
            size = batches.size_of(batch)
            with layout.tracing():
                if not by_device or layout.slices == 1:
                    found = as_one_device(run)(shared, batch)
                elif batches.has_rows(batch) and size % layout.slices == 0:
                    found = parts.joining(layout.spread, on_slice)(shared, batch)[1]
                else:
                    on_each = layout.spread(lambda whole, _: (as_one_device(run)(*whole), None))
                    found = on_each((shared, batch), None)[0]
            results = found.outputs, found.values
            sent = jax.tree.map(
                lambda x: transfer.returned(layout, x, _batch_axis(x, size)), results
            )
            return sent, found.carried

        self._layout, self._by_device = layout, by_device
        self.program = layout.jit(transfer.receiving(layout, on_all_devices))
        self._fields_read: dict[Any, frozenset[str]] = {}  # by the batch's structure

    def trace(self, state: TrainState, inputs: Batch) -> Any:
        """The program for a pass's first batch, from placeholders."""
        return self.program.trace((state, Draws.seeded(0).of_batch(0), None), inputs)

    def _start(
        self, state: TrainState, batch: Batch, inputs: Batch, draws: Any, carried: Tree = None
    ) -> tuple[Tree, Tree]:
        """Returns the results, still on the devices, and what is carried on to the next batch."""
        shared = state, draws, carried

        def fields_read() -> frozenset[str]:
            if (form := jax.tree.structure(inputs)) not in self._fields_read:
                traced = self.program.trace(shared, inputs)
                self._fields_read[form] = transfer.fields_read(traced, inputs)
            return self._fields_read[form]

        check_widths(batch, fields_read)
        started: tuple[Tree, Tree] = self.program(shared, inputs)
        return started

    def __call__(self, state: TrainState, batch: Batch, draws: Draws) -> Results:
        inputs = transfer.send(self._layout, batch)
        results: Results = transfer.fetch(self._start(state, batch, inputs, draws.of_batch(0))[0])
        return results

    def map(
        self, state: TrainState, loaded: Iterable[Batch], draws: Draws
    ) -> Generator[tuple[Results, Batch], None, None]:
        """Yields each batch after its results, with loading and the devices running ahead."""
        layout, carried = self._layout, None
        divided = _as_they_divide(layout, loaded) if self._by_device else iter(loaded)
        sent = map_ahead(
            lambda batch: (transfer.send(layout, batch), batch),
            divided,
            threads=1,
            weight=transfer.weight,
        )
        started: deque[tuple[Tree, Batch]] = deque()

        def oldest() -> tuple[Results, Batch]:
            results, batch = started.popleft()
            return transfer.fetch(results), batch

        with contextlib.closing(sent):
            for index, (inputs, batch) in enumerate(sent):
                results, carried = self._start(state, batch, inputs, draws.of_batch(index), carried)
                started.append((results, batch))
                if len(started) > IN_FLIGHT:
                    yield oldest()
        while started:
            yield oldest()


class Programs:
    """A model's `Inference` for each `Job`. The last few stay compiled."""

    def __init__(self, trainable: Trainable) -> None:
        self._trainable = trainable
        self._cached = lru_cache(maxsize=16)(self._build)

    def __getitem__(self, job: Job) -> Inference:
        return self._cached(job, self._trainable.treatment)  # which `forward` may go by

    def _build(self, job: Job, treatment: Treatment) -> Inference:
        if job.carry and not treatment.per_example:
            raise ValueError(
                "carry=True carries PerExample state from batch to batch, but the model has none. "
                "Mark it in the init_extra of a ModelDesc."
            )
        layout = self._trainable.layout
        return Inference(
            self._trainable.eval_step(job), layout, layout.per_device and not job.carry
        )


def _as_they_divide(layout: Layout, loaded: Iterable[Batch]) -> Iterator[Batch]:
    """Makes a batch of its own of the examples that are left over by the devices."""
    for batch in loaded:
        size = batches.size_of(batch) if batches.has_rows(batch) else 0
        if 0 < (even := size - size % layout.slices) < size:
            yield batches.rows_of(batch, slice(even))
            batch = batches.rows_of(batch, slice(even, None))
        yield batch


def _batch_axis(x: Any, size: int) -> int | None:
    """The axis that looks like the batch's. A wrong guess costs traffic and changes no number."""
    if size < 2:
        return None
    axes = [axis for axis, length in enumerate(np.shape(x)) if length and length % size == 0]
    return min(axes, key=lambda axis: x.shape[axis] != size, default=None)
