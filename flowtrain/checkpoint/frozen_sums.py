"""Checksums of the frozen weights' values, by which a script's own can replace damaged files."""

import weakref
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp


class FrozenSums:
    """Sums each array once, on its devices. All processes must call it."""

    def __init__(self) -> None:
        self._known: dict[str, tuple[weakref.ref[Any], int]] = {}

    def __call__(self, arrays: Mapping[str, Any]) -> dict[str, int]:
        for name, array in arrays.items():
            if name not in self._known or self._known[name][0]() is not array:
                self._known[name] = weakref.ref(array), int(_sum(array))
        return {name: self._known[name][1] for name in arrays}


@jax.jit
def _sum(array: jax.Array) -> jax.Array:
    """Integers wrap around, so the result does not depend on how the array is split."""
    if jnp.issubdtype(array.dtype, jnp.inexact):
        array = jax.lax.bitcast_convert_type(array.real.astype(jnp.float32), jnp.uint32)
    bits, place = array.astype(jnp.uint32), jnp.uint32(0)
    for axis, size in enumerate(array.shape):
        place = place * size + jax.lax.broadcasted_iota(jnp.uint32, array.shape, axis)
    return ((bits ^ (bits >> 15)) * (2 * place + 1)).sum(dtype=jnp.uint32)
