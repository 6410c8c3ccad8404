"""Refusing a change of dtype that would lose more than rounding does."""

import warnings
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

_CHUNK = 2**20


def check_cast(name: str, value: Any, dtype: Any, fix: str) -> None:
    """An integer type must hold each value exactly, and a floating-point type its size."""
    if jnp.issubdtype(dtype, jax.dtypes.extended) or getattr(value, "dtype", None) == dtype:
        return
    if isinstance(value, jax.Array) and not value.is_fully_addressable:
        return  # other processes hold some of it
    array, dtype = np.asarray(value), np.dtype(dtype)
    if not (jnp.issubdtype(array.dtype, jnp.number) or array.dtype == bool):
        raise ValueError(f"{name!r} holds {array.dtype} values, which are no numbers.")
    is_float = jnp.issubdtype(dtype, jnp.inexact)
    if np.iscomplexobj(array) and dtype.kind != "c":
        raise ValueError(f"{name!r} is complex, which {dtype} cannot hold. {fix}")
    if dtype.kind in "fc" and np.can_cast(array.dtype, dtype):
        return
    flags: Any = ["external_loop", "buffered", "zerosize_ok"]
    with warnings.catch_warnings(action="ignore"), np.errstate(all="ignore"):
        for chunk in map(np.asarray, np.nditer(array, flags, buffersize=_CHUNK)):
            cast = chunk.astype(dtype)
            if is_float:
                lost = np.isfinite(chunk) & ~np.isfinite(cast)
            else:
                lost = (cast.astype(chunk.dtype) != chunk) | ((cast < 0) != (chunk < 0))
            if lost.any():
                what = f"overflows {dtype}" if is_float else f"does not fit in {dtype}"
                raise ValueError(f"{name!r} {what}: it holds {chunk[lost][0]}. {fix}")
