"""The end of a round: the replicas' mean, and the outer optimizer. It runs on each device."""

from typing import Any, NoReturn

import jax
import jax.numpy as jnp

from .._util.trees import combine, named, typed_like, with_named
from ..model.axis import REPLICA_AXIS
from ..model.precision import at_least_float32
from ..model.state import Params, Tree
from .optimizers import Optimizers


def mean(own: jax.Array, near: jax.Array | None = None) -> jax.Array:
    """The replicas' mean of an array. For integers and keys, it is the first replica's.

    It is summed from the differences to `near`, which all replicas share, and so is exact where
    they all equal that. By default that is the first replica's array, which doubles the traffic.
    """
    if not jnp.issubdtype(own.dtype, jnp.inexact):
        return _first(own)
    near = _first(own) if near is None else near
    base = at_least_float32(jnp.where(jnp.isfinite(near), near, 0))
    return jnp.asarray(base + _mean_change(own, base), own.dtype)


def _mean_change(own: jax.Array, base: jax.Array) -> jax.Array:
    change = at_least_float32(own) - at_least_float32(base)
    total: jax.Array = jax.lax.psum(change / jax.lax.axis_size(REPLICA_AXIS), REPLICA_AXIS)
    return total


def _first(own: jax.Array) -> jax.Array:
    """The first replica's array. It uses a sum, since a gather would need room for all."""
    if jnp.issubdtype(own.dtype, jax.dtypes.prng_key):
        data = _first(jax.random.key_data(own))
        return jax.random.wrap_key_data(data, impl=jax.random.key_impl(own))
    kept = jnp.where(jax.lax.axis_index(REPLICA_AXIS) == 0, own, jnp.zeros_like(own))
    first: jax.Array = jax.lax.psum(kept, REPLICA_AXIS).astype(own.dtype)
    return first


def next_params(
    outer: Optimizers | None, own: Params, anchor: Params, constants: Params, outer_state: Tree
) -> tuple[Params, Tree]:
    """Returns the parameters with which all begin the next round, and the outer optimizer's state.

    `anchor` has those with which they began this one. A frozen parameter that a custom step writes
    to is only averaged.
    """
    means = jax.tree.map(mean, own, anchor)
    if outer is None:
        return means, outer_state
    params, before, after = combine(anchor, constants), named(anchor), named(own)
    trained = [name for name in before if name in outer.trained_by(None)]
    changes = {n: typed_like(before[n], -_mean_change(after[n], before[n])) for n in trained}
    grads = with_named(jax.tree.map(jnp.zeros_like, params), changes)
    params, new_state = outer.update(grads, outer_state, params, None, _no_loss, {})
    stepped = named(params)
    means = with_named(means, {name: stepped[name] for name in trained})
    return means, jax.tree.map(typed_like, outer_state, new_state)


def _no_loss(params: Any) -> NoReturn:
    raise ValueError(
        "The outer optimizer gets only the round's change, but this one needs the loss too. "
        "Use one such as optax.sgd(0.7, momentum=0.9, nesterov=True)."
    )
