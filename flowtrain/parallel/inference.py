"""Running the model without updating it, on a batch of any size."""

import contextlib
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from functools import partial
from typing import Any, TypeVar

import jax
import numpy as np

from ..dataflow.core import batches
from ..dataflow.core.pool import map_ahead
from ..model.axis import as_one_device
from ..model.state import Batch, TrainState, Tree
from ..step import parts
from ..step.evaluation import EvalStep, Evaluated
from . import transfer
from .layout import Layout

_IN_FLIGHT = 2
Results = tuple[Tree, dict[str, Any]]
"""The outputs of `forward` and the values of `loss`, as NumPy arrays for the whole batch."""
T = TypeVar("T")


class Inference:
    """A compiled `EvalStep`, which never sees padding.

    It is traced as for one device, and the compiler splits the work. With `by_device`, each device
    runs it on its slice instead or, if the batch does not divide, on all of it.
    """

    def __init__(self, step: EvalStep, layout: Layout, by_device: bool) -> None:
        def run(shared: tuple[TrainState, Any, Tree], batch: Batch) -> Evaluated:
            state, index, carried = shared
            return step(state, index, batch, carried)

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

        self._layout = layout
        self.program = jax.jit(transfer.receiving(layout, on_all_devices))

    def start(
        self, state: TrainState, inputs: Batch, index: int, carried: Tree = None
    ) -> tuple[Callable[[], Results], Tree]:
        """Starts on a batch from `transfer.send`.

        Returns:
            A function that waits for the results, and what is carried on to the next batch.
        """
        results, carried = self.program((state, np.int32(index), carried), inputs)
        return partial(transfer.fetch, results), carried

    def __call__(self, state: TrainState, batch: Batch) -> Results:
        return self.start(state, transfer.send(self._layout, batch), 0)[0]()


def as_they_divide(layout: Layout, loaded: Iterable[Batch]) -> Iterator[Batch]:
    """Under `per_device`, makes a batch of its own of the examples that are left over."""
    for batch in loaded:
        size = batches.size_of(batch) if layout.per_device and batches.has_rows(batch) else 0
        if 0 < (even := size - size % layout.slices) < size:
            yield batches.rows_of(batch, slice(even))
            batch = batches.rows_of(batch, slice(even, None))
        yield batch


def pipelined(
    layout: Layout, loaded: Iterable[Batch], start: Callable[[Batch, int], T]
) -> Generator[tuple[T, Batch], None, None]:
    """Yields `start(inputs, index)` and each batch, with loading and the devices running ahead."""
    started: deque[tuple[T, Batch]] = deque()
    sent = map_ahead(lambda batch: (transfer.send(layout, batch), batch), iter(loaded), threads=1)
    with contextlib.closing(sent):
        for index, (inputs, batch) in enumerate(sent):
            started.append((start(inputs, index), batch))
            if len(started) > _IN_FLIGHT:
                yield started.popleft()
    yield from started


def _batch_axis(x: Any, size: int) -> int | None:
    """The axis that looks like the batch's. A wrong guess costs traffic and changes no number."""
    if size < 2:
        return None
    axes = [axis for axis, length in enumerate(np.shape(x)) if length and length % size == 0]
    return min(axes, key=lambda axis: x.shape[axis] != size, default=None)
