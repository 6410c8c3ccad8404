"""Dynamic loss scaling, which keeps small fp16 gradients from rounding to zero."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ..model.state import Tree

INITIAL = {"scale": np.float32(2**15), "good_steps": np.int32(0)}
_STEPS_BEFORE_GROWTH = 2000


def all_finite(tree: Tree) -> jax.Array:
    return jnp.array([jnp.isfinite(leaf).all() for leaf in jax.tree.leaves(tree)], bool).all()


def unless_overflow(finite: jax.Array, new: Tree, old: Tree) -> Tree:
    return jax.tree.map(lambda a, b: jnp.where(finite, a, b), new, old)


def adjusted(state: dict[str, Any], finite: jax.Array) -> dict[str, Any]:
    """An overflow halves the scale, and many steps without one double it."""
    scale, good = state["scale"], jnp.where(finite, state["good_steps"] + 1, 0)
    grown = jnp.where(good == _STEPS_BEFORE_GROWTH, jnp.minimum(scale * 2, 2.0**24), scale)
    return {
        "scale": jnp.where(finite, grown, jnp.maximum(scale / 2, 1)),
        "good_steps": good % _STEPS_BEFORE_GROWTH,
    }
