"""The exponential moving average of the parameters."""

import jax
import jax.numpy as jnp

from ..model.precision import at_least_float32
from ..model.state import Params


def init(params: Params) -> Params:
    return jax.tree.map(lambda x: jnp.copy(at_least_float32(x)), params)


def update(average: Params, params: Params, decay: float, step: jax.Array) -> Params:
    """The rate is bias-corrected, so that the initial weights have no share in the average."""
    rate = (1 - decay) / -jnp.expm1(step * jnp.log1p(decay - 1))
    return jax.tree.map(lambda old, new: old + rate * (new - old), average, params)
