"""Running the model without updating it, on a batch of any size."""

import contextlib
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ..dataflow.core import datapoints
from ..dataflow.core.node import logger
from ..dataflow.core.pool import map_ahead
from ..model import losses
from ..model.desc import AXIS, Context, Forward
from ..model.networks import Network, as_one_device
from .layout import Layout, Replicas
from .state import TrainState
from .step import EVALUATION, key_for

_IN_FLIGHT = 2


class Inference:
    """A compiled `forward`, and optionally `loss`, that gives NumPy results for the whole batch.

    Nothing is padded. A batch runs whole, as on one device, if it does not divide among the
    devices or if their outputs cannot be joined.
    """

    def __init__(
        self,
        network: Network,
        layout: Layout,
        seed: int,
        forward: Forward,
        loss: Callable[[Any, Any, Context], Any] | None = None,
        keep_outputs: bool = True,
    ) -> None:
        def on_device(shared: tuple[TrainState, Any], batch: Any) -> Any:
            state, index = shared
            key = key_for(seed, EVALUATION, index, jax.lax.axis_index(AXIS))
            ctx = Context(False, state.step, state.params, key, network.dtype)
            outputs, after = network.apply(forward, state.model_state, batch, ctx)
            _warn_of_training_mode(state.model_state, after)
            values = losses.checked(loss(outputs, batch, ctx), required=None) if loss else {}
            return outputs if keep_outputs else None, values

        def whole(shared: Any, batch: Any) -> Any:
            with layout.tracing():
                return *as_one_device(on_device)(shared, batch), True

        def on_all_devices(shared: Any, batch: Any) -> Any:
            divides = datapoints.batch_size(batch) % layout.slices == 0
            if not (isinstance(layout, Replicas) and layout.slices > 1 and divides):
                return whole(shared, batch)
            spread = layout.spread(_with_device_axis(on_device), stacked=True)
            outputs, values = spread(shared, batch)
            shapes = jax.tree.leaves(jax.eval_shape(whole, shared, batch)[0])
            pairs = list(zip(jax.tree.leaves(outputs), shapes, strict=True))
            if any(parts.ndim != shape.ndim + 1 for parts, shape in pairs):  # as after `squeeze`
                return whole(shared, batch)
            joined = [_joined_output(*pair) for pair in pairs]
            sound = jnp.array([sound for _, sound in joined], bool).all()
            outputs = jax.tree.unflatten(jax.tree.structure(outputs), [x for x, _ in joined])
            return outputs, jax.tree.map(_joined, values), sound

        self._layout = layout
        self._spread = jax.jit(on_all_devices, out_shardings=layout.whole)
        self._whole = jax.jit(whole, out_shardings=layout.whole)

    def _start(self, state: TrainState, batch: Any, index: int) -> Callable[[], tuple[Any, Any]]:
        """Sets the devices to work. The function returned waits for the outputs and values."""
        shared = TrainState(state.step, state.params, state.model_state), np.int32(index)
        result = self._spread(shared, batch)

        def fetch() -> tuple[Any, Any]:
            outputs, values, sound = jax.device_get(result)
            if not sound:
                outputs, values, _ = jax.device_get(self._whole(shared, batch))
            return outputs, values

        return fetch

    def __call__(self, state: TrainState, batch: Any) -> tuple[Any, dict[str, Any]]:
        return self._start(state, self._layout.put_batch(batch), 0)()

    def each(self, state: TrainState, batches: Iterable[Any]) -> Iterator[tuple[Any, Any, Any]]:
        """Outputs, values and batch for each batch, in order. Loading and the devices run ahead."""
        started: deque[tuple[Any, Any]] = deque()
        sent = map_ahead(
            lambda batch: (self._layout.put_batch(batch), batch), iter(batches), threads=1
        )
        with contextlib.closing(sent):
            for index, (inputs, batch) in enumerate(sent):
                started.append((self._start(state, inputs, index), batch))
                if len(started) > _IN_FLIGHT:
                    fetch, oldest = started.popleft()
                    yield *fetch(), oldest
        for fetch, batch in started:
            yield *fetch(), batch


def _warn_of_training_mode(before: Any, after: Any) -> None:
    pairs = zip(*(jax.tree.leaves(s.get("batch_stats")) for s in (before, after)), strict=True)
    if any(old is not new for old, new in pairs):
        logger.warning(
            "BatchNorm is in training mode during evaluation, so results depend on the batch. "
            "Pass ctx.training on to your module: use_running_average=not training."
        )


def _with_device_axis(fn: Callable[..., Any]) -> Callable[..., Any]:
    return lambda *args: jax.tree.map(lambda x: jnp.asarray(x)[None], fn(*args))


def _joined(parts: jax.Array) -> jax.Array:
    """A value of `loss` from each device's: scalars are means, and arrays are per example."""
    return parts.mean(dtype=jnp.float32) if parts.ndim == 1 else jnp.concatenate(parts)


def _joined_output(parts: jax.Array, whole: jax.ShapeDtypeStruct) -> tuple[jax.Array, Any]:
    """Joins along the axis that grows with the batch, and says whether the result is sound.

    With no such axis it is sound only if the devices agree: it may be a sum, a mean or neither.
    """
    grown = [axis for axis, size in enumerate(whole.shape) if size != parts.shape[axis + 1]]
    if grown:
        return jnp.concatenate(parts, axis=grown[0]), len(grown) == 1
    return parts[0], (parts == parts[0]).all()
