"""Finding the values of `loss` whose result would depend on how the batch is split."""

from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from .._util.log import logger
from ..model import losses
from ..model.axis import AXIS, as_one_device
from ..model.networks import Network
from ..model.state import Batch, TrainState, Tree, merge_rows
from .gradients import Gradients

_TRIALS, _MOST_BYTES = 12, 1 << 24
_UNSURE = (
    "loss() returns %s in a form that is a mean over the examples only if each counts equally. "
    "If they do not, as with a mask of varying size, return Weighted(values, mask)."
)
_TOO_LARGE = (
    "loss() returns %s as neither per example nor a mean over the examples. The whole batch's "
    "outputs are too large to keep, so training logs the mean of the micro-batches' results. For "
    "an exact figure, return an entry for each example, or Weighted(values, mask)."
)
Data = tuple[Batch, Tree]
"""Some examples, and their rows of the `PerExample` state."""


class Findings(NamedTuple):
    """Names of the values of `loss`.

    Attributes:
        not_means: Those that the mean of the slices' results would get wrong.
        recomputed: Those of them that are only logged, and are computed from the whole batch.
        losses: Those of them that are minimised, and so get a wrong gradient.
    """

    not_means: frozenset[str] = frozenset()
    recomputed: frozenset[str] = frozenset()
    losses: frozenset[str] = frozenset()


def examine(gradients: Gradients, state: TrainState, data: Data, parts: int) -> Findings:
    """Checks a step that has been traced, and that splits the batch into `parts` slices."""
    if parts == 1 or not gradients.without_batch_axis:
        return Findings()
    arguments = gradients.network, state, data, len(jax.tree.leaves(data)[0]) // parts
    found = gradients.without_batch_axis & _not_means(*arguments, made_up=True)
    suspects, logged = found & gradients.minimised, found - gradients.minimised
    wrong = suspects and suspects & _not_means(*arguments, made_up=False)
    if unsure := suspects - wrong:
        logger.warning(_UNSURE, sorted(unsure))
    # Micro-batches are there to save memory, which keeping all their outputs would undo.
    if logged and gradients.accumulate > 1 and parts * _output_bytes(*arguments) > _MOST_BYTES:
        logger.warning(_TOO_LARGE, sorted(logged))
        logged = set()
    return Findings(frozenset(found), frozenset(logged), frozenset(wrong))


def _not_means(
    network: Network, state: TrainState, data: Data, size: int, made_up: bool
) -> set[str]:
    """The names of the values that are not means over the examples, such as a sum or a ratio.

    It runs `loss` on two slices of `size` examples, apart and together. Each slice repeats one
    example, so that the two differ as much as they can. With `made_up` outputs, they differ more
    than an untrained network's would, and the network is never compiled.
    """

    def trials(state: TrainState, data: Data) -> Any:
        one, two = (_output_shapes(network, state, data, count) for count in (size, 2 * size))
        count = len(jax.tree.leaves(data)[0])
        pairs = np.linspace(0, count - 1, 2 * _TRIALS).round().astype(int).reshape(2, -1).T

        def trial(arguments: tuple[jax.Array, jax.Array]) -> Any:
            pair, key = arguments
            together = jax.tree.map(lambda x: x[jnp.repeat(pair, size)], data)
            apart = jax.tree.map(lambda x: x.reshape(2, size, *x.shape[1:]), together)
            if made_up:
                keys = jax.random.split(key, len(jax.tree.leaves(one)))
                keys = jax.tree.unflatten(jax.tree.structure(one), list(keys))
                outputs = jax.tree.map(_made_up, keys, one, two)
            else:
                outputs = jax.lax.map(as_one_device(partial(_outputs, network, state)), apart)
            joined = jax.tree.map(partial(_joined, size), outputs, one, two)
            means = partial(_means, network, state)
            whole = [as_one_device(partial(means, seed))(joined, together) for seed in (0, 1)]
            return *whole, jax.vmap(partial(means, 0), axis_name=AXIS)(outputs, apart)

        return jax.lax.map(trial, (pairs, jax.random.split(jax.random.key(0), _TRIALS)))

    try:
        (whole, precision), (redrawn, _), (split, _) = jax.device_get(jax.jit(trials)(state, data))
    except (TypeError, ValueError, AssertionError, NotImplementedError):
        return set()  # the model takes no other size, or its outputs cannot be joined
    found = set()
    for name, values in whole.items():
        is_close = np.isclose(split[name][:, 0], values, 1e-4 + 4 * precision[name], 1e-6)
        if np.array_equal(values, redrawn[name], True) and (np.isfinite(values) > is_close).any():
            found.add(name)
    return found


def _context(network: Network, state: TrainState, rows: Tree, seed: int) -> Any:
    return network.context(state, jax.random.key(seed), True, lambda: merge_rows(state, rows).extra)


def _outputs(network: Network, state: TrainState, data: Data) -> Tree:
    ctx = _context(network, state, data[1], 0)
    return network.apply(network.model.forward, state.model_state, data[0], ctx)[0]


def _output_shapes(network: Network, state: TrainState, data: Data, count: int) -> Tree:
    def outputs(state: TrainState, data: Data) -> Tree:
        return _outputs(network, state, jax.tree.map(lambda x: x[:count], data))

    return jax.eval_shape(as_one_device(outputs), state, data)


def _output_bytes(network: Network, state: TrainState, data: Data, size: int) -> int:
    """The memory that the outputs of `size` examples take."""
    shapes = jax.tree.leaves(_output_shapes(network, state, data, size))
    return sum(x.size * x.dtype.itemsize for x in shapes)


def _means(network: Network, state: TrainState, seed: int, outputs: Tree, data: Data) -> Any:
    """Each value's mean over the slices, and the precision of the numbers that it is made of."""
    ctx = _context(network, state, data[1], seed)
    values = losses.checked(network.model.loss(outputs, data[0], ctx), None)
    totals = jax.lax.psum(losses.weights(values), AXIS)
    shares = losses.shares(values, totals, jax.lax.axis_size(AXIS))
    precision = {name: max(map(_epsilon, jax.tree.leaves(x))) for name, x in values.items()}
    return jax.lax.psum(shares, AXIS), precision


def _epsilon(array: jax.Array) -> float:
    return float(jnp.finfo(jnp.result_type(array, 1.0)).eps)  # type: ignore[no-untyped-call]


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


def _joined(size: int, slices: jax.Array, one: Any, two: Any) -> jax.Array:
    if not (axes := _batch_axes(one, two)):
        return slices.mean(0).astype(one.dtype)
    if [one.shape[axis] for axis in axes] != [size]:
        raise ValueError("With several rows for each example, their order is not known.")
    return jnp.concatenate(slices, axes[0])
