"""The average of several sets of weights, one array at a time."""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import jax.numpy as jnp
import numpy as np

from .._util.log import logger
from .lazy import Lazy, joined


def average(sources: Sequence[tuple[str, Mapping[str, Lazy]]]) -> dict[str, Lazy]:
    """`sources` has each one's description and its arrays, which must be alike."""
    first, arrays = sources[0]
    for other, others in sources[1:]:
        for name in {**arrays, **others}:
            here, there = (list(x[name].shape) if name in x else "absent" for x in (arrays, others))
            if here != there:
                raise ValueError(
                    f"Cannot average {name!r}: it is {here} in {first}, but {there} in {other}. "
                    "Only weights of the same model can be averaged."
                )
    parts = {name: [found[name] for _, found in sources] for name in arrays}
    return {n: joined(p, partial(_mean, n, p), p[0].shape) for n, p in parts.items()}


def _mean(name: str, parts: list[Lazy]) -> Any:
    last = parts[-1].read()
    if not isinstance(last, np.ndarray):  # a random key
        return last
    wide = complex if np.iscomplexobj(last) else float
    mean, same = last.astype(wide) / len(parts), np.ones(last.shape, bool)
    for part in parts[:-1]:
        if (array := part.read()).dtype != last.dtype:
            raise ValueError(
                f"Cannot average {name!r}: it is {array.dtype} in one source and {last.dtype} in "
                "another. Export them with the same dtype first."
            )
        mean += array.astype(wide) / len(parts)
        same &= array == last
    if jnp.issubdtype(last.dtype, jnp.inexact):
        return np.where(same, last, mean.astype(last.dtype))
    if last.ndim and not same.all():  # a scalar is a counter, which is expected to differ
        logger.warning("%s holds integers that differ, so it comes from the last source.", name)
    return last
