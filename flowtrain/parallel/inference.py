"""Running the model without updating it, on a batch of any size."""

import contextlib
from collections import deque
from collections.abc import Callable, Generator, Iterable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from ..dataflow.core import datapoints
from ..dataflow.core.pool import map_ahead
from ..model.axis import as_one_device
from ..model.state import Batch, TrainState, Tree
from ..step.evaluation import EvaluationStep
from . import transfer
from .layout import Layout, Replicas

_IN_FLIGHT = 2
Results = tuple[Tree, dict[str, Any]]
"""The outputs of `forward` and the values of `loss`, as NumPy arrays for the whole batch."""
T = TypeVar("T")


class Inference:
    """A compiled `EvaluationStep` whose results do not depend on the number of devices.

    The model sees no padding. If a batch does not divide among the devices, or their results cannot
    be joined, it is traced whole, as for one device, and the compiler splits the work.
    """

    def __init__(self, step: EvaluationStep, layout: Layout, may_split: bool) -> None:
        def as_one(shared: tuple[TrainState, Any], batch: Batch) -> Any:
            with layout.tracing():
                return as_one_device(step)(*shared, batch)

        def whole(shared: tuple[TrainState, Any], inputs: Batch) -> Any:
            batch = transfer.received(layout, inputs)
            size = datapoints.batch_size(batch)
            if size > 1 and size % layout.slices:
                results = transfer.UnevenBatch(layout, size)(as_one, shared, batch)
            else:
                results = as_one(shared, batch)
            return *jax.tree.map(
                lambda x: transfer.returned(layout, x, _batch_axis(x, size)), results
            ), True

        def on_device(shared: tuple[TrainState, Any], batch: Batch) -> tuple[None, Tree]:
            return None, jax.tree.map(lambda x: jnp.asarray(x)[None], step(*shared, batch))

        def on_all_devices(shared: tuple[TrainState, Any], inputs: Batch) -> Any:
            batch = transfer.received(layout, inputs)
            divides = datapoints.batch_size(batch) % layout.slices == 0
            if not (isinstance(layout, Replicas) and layout.slices > 1 and divides and may_split):
                return whole(shared, inputs)
            parts, structure = jax.tree.flatten(layout.spread(on_device)(shared, batch)[1])
            outputs, values = jax.eval_shape(as_one, shared, batch)
            shapes, first_value = jax.tree.leaves((outputs, values)), len(jax.tree.leaves(outputs))
            if any(x.ndim != shape.ndim + 1 for x, shape in zip(parts, shapes, strict=True)):
                return whole(shared, inputs)  # as after `squeeze`
            joined = [
                # By the rule of `loss`, a scalar is its slice's mean.
                (x.mean(dtype=jnp.float32), True)
                if i >= first_value and x.ndim == 1
                else _joined(layout, x, shapes[i])
                for i, x in enumerate(parts)
            ]
            valid = jnp.array([valid for _, valid in joined], bool).all()
            return *jax.tree.unflatten(structure, [x for x, _ in joined]), valid

        self._layout = layout
        self._spread = jax.jit(on_all_devices)
        self._whole = jax.jit(whole)

    def start(self, state: TrainState, inputs: Batch, index: int) -> Callable[[], Results]:
        """Starts on a batch from `transfer.send`. The function returned waits for the results."""
        shared = state, np.int32(index)
        result = self._spread(shared, inputs)

        def fetch() -> Results:
            outputs, values, valid = transfer.fetch(result)
            if not valid:
                outputs, values, _ = transfer.fetch(self._whole(shared, inputs))
            return outputs, values

        return fetch

    def __call__(self, state: TrainState, batch: Batch) -> Results:
        return self.start(state, transfer.send(self._layout, batch), 0)()


def pipelined(
    layout: Layout, batches: Iterable[Batch], start: Callable[[Batch, int], T]
) -> Generator[tuple[T, Batch], None, None]:
    """Yields `start(inputs, index)` and each batch, with loading and the devices running ahead."""
    started: deque[tuple[T, Batch]] = deque()
    sent = map_ahead(lambda batch: (transfer.send(layout, batch), batch), iter(batches), threads=1)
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


def _joined(layout: Layout, parts: jax.Array, whole: jax.ShapeDtypeStruct) -> tuple[Any, Any]:
    """Joins along the axis that grows with the batch, and says whether the result is valid.

    An array with no batch axis may be a sum, a mean or neither, so it is valid only if the
    devices agree on it. If not, it is recomputed on the whole batch.
    """
    grown = [axis for axis, size in enumerate(whole.shape) if size != parts.shape[axis + 1]]
    if grown:
        axis, shape = grown[0], list(parts.shape[1:])
        shape[axis] *= len(parts)
        joined = jnp.moveaxis(parts, 0, axis).reshape(shape)
        return transfer.returned(layout, joined, axis), len(grown) == 1
    return parts[0], (parts == parts[0]).all()
