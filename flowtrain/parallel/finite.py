"""Checking a state for NaN before it is saved."""

import jax
import jax.numpy as jnp
import numpy as np

from ..model.state import TrainState

_IN_FLIGHT = 16  # with 64, JAX 0.10 deadlocks in CPU collectives


def is_finite(state: TrainState) -> bool:
    """True if no array has NaN, and no parameter infinity.

    Outside the parameters, infinity may be meant: the best loss so far starts as that.

    A model has few distinct shapes, so a call for each array compiles far less than one for all.
    """
    others = state.model_state, state.opt_state, state.extra
    # Times zero, infinity is NaN, and no finite weight can overflow the sum.
    scaled = [(x, 0.0) for x in jax.tree.leaves(state.params)]
    scaled += [(x, 1.0) for x in jax.tree.leaves(others)]
    floats = [(x, scale) for x, scale in scaled if jnp.issubdtype(x.dtype, jnp.inexact)]
    for start in range(0, len(floats), _IN_FLIGHT):
        totals = [_total(*pair) for pair in floats[start : start + _IN_FLIGHT]]
        if np.isnan(jax.device_get(totals)).any():
            return False
    return True


@jax.jit
def _total(array: jax.Array, scale: float) -> jax.Array:
    """A sum carries NaN, and is several times quicker than testing each entry."""
    return jnp.abs(array * scale).sum(dtype=jnp.float32)
