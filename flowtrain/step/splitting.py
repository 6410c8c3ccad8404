"""Finding the values of `loss` whose result would depend on how the batch is split."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ..model import losses
from ..model.axis import AXIS, as_one_device
from ..model.state import Batch, TrainState, Tree, merge_rows, split_rows
from .gradients import Gradients


def not_means(gradients: Gradients, state: TrainState, batch: Batch, size: int) -> list[str]:
    """The names of the values that are neither per example nor a mean over the examples.

    A sum, a maximum or a ratio of two sums is another number on slices of `size` examples than on
    the whole batch. This runs `loss` both ways, on two slices and on made-up outputs, so the
    network itself is never compiled.
    """
    network, model = gradients.network, gradients.network.model
    shared, rows = split_rows(state, gradients.per_example)
    found: dict[str, Any] = {}

    def context(shared: TrainState, rows: Tree, seed: int) -> Any:
        extra = merge_rows(shared, rows).extra
        return network.context(shared, jax.random.key(seed), True, lambda: extra)

    def shapes(count: int) -> tuple[list[Any], dict[str, Any]]:
        def run(shared: TrainState, data: tuple[Batch, Tree]) -> Any:
            batch, rows = jax.tree.map(lambda x: x[:count], data)
            ctx = context(shared, rows, 0)
            outputs, _ = network.apply(model.forward, shared.model_state, batch, ctx)
            leaves, found["structure"] = jax.tree.flatten(outputs)
            found["constants"] = [None if isinstance(x, jax.Array) else x for x in leaves]
            values = losses.checked(model.loss(outputs, batch, ctx), None)
            return [x for x in leaves if isinstance(x, jax.Array)], values

        return jax.eval_shape(as_one_device(run), shared, (batch, rows))  # type: ignore[no-any-return]

    def means(shared: TrainState, seed: int, arrays: list[Any], data: tuple[Batch, Tree]) -> Any:
        given = iter(arrays)
        outputs = found["structure"].unflatten(
            [next(given) if x is None else x for x in found["constants"]]
        )
        values = losses.checked(model.loss(outputs, data[0], context(shared, data[1], seed)), None)
        totals = jax.lax.psum(losses.weights(values), AXIS)
        return jax.lax.psum(losses.shares(values, totals, jax.lax.axis_size(AXIS)), AXIS)

    def both_ways(shared: TrainState, data: tuple[Batch, Tree]) -> tuple[Any, ...]:
        data = jax.tree.map(lambda x: x[: 2 * size], data)
        arrays = [_made_up(shape, number) for number, shape in enumerate(shapes(2 * size)[0])]
        whole = [as_one_device(lambda s=seed: means(shared, s, arrays, data))() for seed in (0, 1)]
        pairs = zip(arrays, shapes(size)[0], strict=True)
        halves = [_halves(x, one.shape) for x, one in pairs]
        data = jax.tree.map(lambda x: x.reshape(2, size, *x.shape[1:]), data)
        on_slice: Callable[..., Any] = jax.vmap(lambda *x: means(shared, 0, *x), axis_name=AXIS)
        return *whole, jax.tree.map(lambda x: x[0], on_slice(halves, data))

    try:
        whole, redrawn, split = jax.device_get(jax.jit(both_ways)(shared, (batch, rows)))
    except (TypeError, ValueError, AssertionError, NotImplementedError):
        return []  # the model takes only the size that it is trained on, so nothing can be compared
    return [
        name
        for name, value in whole.items()
        if value == redrawn[name] and abs(value - split[name]) > 1e-3 * abs(value) + 1e-6
    ]


def _made_up(shape: Any, seed: int) -> jax.Array:
    """Numbers that would do as logits and as probabilities."""
    if not jnp.issubdtype(shape.dtype, jnp.inexact):
        return jnp.zeros(shape.shape, shape.dtype)
    numbers = jax.random.uniform(jax.random.key(seed), shape.shape, minval=0.05, maxval=0.95)
    return numbers.astype(shape.dtype)


def _halves(whole: jax.Array, half: tuple[int, ...]) -> jax.Array:
    """The output of each of two slices, along a new first axis."""
    grown = np.flatnonzero(np.not_equal(whole.shape, half))
    return jnp.stack(jnp.split(whole, 2, int(grown.item())) if grown.size else [whole, whole])
