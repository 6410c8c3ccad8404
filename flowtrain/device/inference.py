"""Running the model without updating it, on a batch of any size."""

import contextlib
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ..dataflow.core import datapoints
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

    Nothing is padded. A batch that does not divide among the devices runs whole, as on one device.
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
            outputs, _ = network.apply(forward, state.model_state, batch, ctx)
            values = losses.checked(loss(outputs, batch, ctx), required=None) if loss else {}
            return outputs if keep_outputs else None, values

        def on_all_devices(shared: Any, batch: Any) -> Any:
            whole = as_one_device(on_device)
            divides = datapoints.batch_size(batch) % layout.slices == 0
            if not (isinstance(layout, Replicas) and layout.slices > 1 and divides):
                with layout.tracing():
                    return whole(shared, batch)
            outputs, values = layout.spread(_with_device_axis(on_device), stacked=True)(
                shared, batch
            )
            shapes, _ = jax.eval_shape(whole, shared, batch)
            return jax.tree.map(_joined_output, outputs, shapes), jax.tree.map(_joined, values)

        self._layout = layout
        self._compiled = jax.jit(on_all_devices, out_shardings=layout.whole)

    def _start(self, state: TrainState, batch: Any, index: int) -> Any:
        weights = TrainState(state.step, state.params, state.model_state)
        return self._compiled((weights, np.int32(index)), batch)

    def __call__(self, state: TrainState, batch: Any) -> tuple[Any, dict[str, Any]]:
        outputs, values = jax.device_get(self._start(state, self._layout.put_batch(batch), 0))
        return outputs, values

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
                    yield _fetched(*started.popleft())
        while started:
            yield _fetched(*started.popleft())


def _fetched(result: Any, batch: Any) -> tuple[Any, Any, Any]:
    outputs, values = jax.device_get(result)
    return outputs, values, batch


def _with_device_axis(fn: Callable[..., Any]) -> Callable[..., Any]:
    return lambda *args: jax.tree.map(lambda x: jnp.asarray(x)[None], fn(*args))


def _joined(parts: jax.Array) -> jax.Array:
    """A value of `loss` from each device's: scalars are means, and arrays are per example."""
    return parts.mean(dtype=jnp.float32) if parts.ndim == 1 else jnp.concatenate(parts)


def _joined_output(parts: jax.Array, whole: jax.ShapeDtypeStruct) -> jax.Array:
    """Joins along the axis that grows with the batch, wherever that is."""
    grown = [axis for axis, size in enumerate(whole.shape) if size != parts.shape[axis + 1]]
    if grown:
        return jnp.concatenate(parts, axis=grown[0])
    if jnp.issubdtype(parts.dtype, jnp.inexact):
        return jnp.where((parts == parts[0]).all(), parts[0], parts.mean(axis=0))
    return parts[0]
