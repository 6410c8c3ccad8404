"""Finding the values of `loss` whose result would depend on how the batch is split."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ..model import losses
from ..model.axis import AXIS, as_one_device
from ..model.networks import Network
from ..model.state import Batch, TrainState, Tree, merge_rows

_TRIALS = 12
Data = tuple[Batch, Tree]
"""Some examples, and their rows of the `PerExample` state."""


def not_means(network: Network, state: TrainState, data: Data, size: int) -> set[str]:
    """The names of the values that are not means over the examples, such as a sum or a ratio.

    It runs `loss` on two slices of `size` examples, apart and together. Each slice repeats one
    example, so that the two differ as much as they can. Their outputs are made up, so the network
    itself is never compiled.
    """

    def trials(state: TrainState, data: Data) -> Any:
        one, two = (_output_shapes(network, state, data, count) for count in (size, 2 * size))
        count = len(jax.tree.leaves(data)[0])
        pairs = np.linspace(0, count - 1, 2 * _TRIALS).round().astype(int).reshape(2, -1).T

        def trial(arguments: tuple[jax.Array, jax.Array]) -> Any:
            pair, key = arguments
            together = jax.tree.map(lambda x: x[jnp.repeat(pair, size)], data)
            apart = jax.tree.map(lambda x: x.reshape(2, size, *x.shape[1:]), together)
            keys = jax.random.split(key, len(jax.tree.leaves(one)))
            keys = jax.tree.unflatten(jax.tree.structure(one), list(keys))
            outputs = jax.tree.map(_made_up, keys, one, two)
            joined = jax.tree.map(_joined, outputs, one, two)
            means = partial(_means, network, state)
            whole = [as_one_device(partial(means, seed))(joined, together) for seed in (0, 1)]
            return *whole, jax.vmap(partial(means, 0), axis_name=AXIS)(outputs, apart)

        return jax.lax.map(trial, (pairs, jax.random.split(jax.random.key(0), _TRIALS)))

    try:
        (whole, precision), (redrawn, _), (split, _) = jax.device_get(jax.jit(trials)(state, data))
    except (TypeError, ValueError, AssertionError, NotImplementedError):
        return set()  # the model takes no other size, or its outputs are not all arrays
    found = set()
    for name, values in whole.items():
        is_close = np.isclose(split[name][:, 0], values, 1e-4 + 4 * precision[name], 1e-6)
        if np.array_equal(values, redrawn[name], True) and (np.isfinite(values) > is_close).any():
            found.add(name)
    return found


def _context(network: Network, state: TrainState, rows: Tree, seed: int) -> Any:
    return network.context(state, jax.random.key(seed), True, lambda: merge_rows(state, rows).extra)


def _output_shapes(network: Network, state: TrainState, data: Data, count: int) -> Tree:
    def outputs() -> Tree:
        batch, rows = jax.tree.map(lambda x: x[:count], data)
        ctx = _context(network, state, rows, 0)
        return network.apply(network.model.forward, state.model_state, batch, ctx)[0]

    return jax.eval_shape(as_one_device(outputs))


def _means(network: Network, state: TrainState, seed: int, outputs: Tree, data: Data) -> Any:
    """Each value's mean over the slices, and the precision of the numbers that it is made of."""
    ctx = _context(network, state, data[1], seed)
    values = losses.checked(network.model.loss(outputs, data[0], ctx), None)
    totals = jax.lax.psum(losses.weights(values), AXIS)
    shares = losses.shares(values, totals, jax.lax.axis_size(AXIS))
    precision = {
        name: max(float(jnp.finfo(jnp.result_type(x, 1.0)).eps) for x in jax.tree.leaves(value))
        for name, value in values.items()
    }
    return jax.lax.psum(shares, AXIS), precision


def _batch_axes(one: Any, two: Any) -> list[int]:
    return [axis for axis, (a, b) in enumerate(zip(one.shape, two.shape, strict=True)) if a != b]


def _made_up(key: jax.Array, one: Any, two: Any) -> jax.Array:
    """One output of each slice, along a new first axis. It would do as logits or probabilities."""
    if not jnp.issubdtype(one.dtype, jnp.inexact):
        return jnp.zeros((2, *one.shape), one.dtype)
    axes = _batch_axes(one, two)
    drawn = [1 if axis in axes else size for axis, size in enumerate(one.shape)]
    numbers = jax.random.uniform(key, (1 + bool(axes), *drawn), minval=0.05, maxval=0.95)
    return jnp.broadcast_to(numbers, (2, *one.shape)).astype(one.dtype)


def _joined(slices: jax.Array, one: Any, two: Any) -> jax.Array:
    axes = _batch_axes(one, two)
    return jnp.concatenate(slices, axes[0]).reshape(two.shape) if axes else slices[0]
