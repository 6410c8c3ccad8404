"""Digests of numbers that stay the same from one machine to another."""

import hashlib
from typing import Any

import numpy as np

_BLOCK = 1 << 20


def digest_of_repr(value: Any) -> str:
    """The value must be made of builtins whose repr is the same in every process."""
    return hashlib.sha256(ascii(value).encode()).hexdigest()[:16]


def digest(*parts: Any) -> str:
    return digest_of_repr(parts)


def digest_of_numbers(array: Any) -> str:
    """Exact for integers. Of floats it ignores the last bits, which depend on the processor.

    Those are reduced to their norm and two fixed random projections, with four or five digits each.
    """
    flat = np.ravel(array)
    if flat.dtype.kind in "biu":
        return hashlib.sha256(flat.tobytes()).hexdigest()[:16]
    if flat.dtype.kind == "c":
        return digest(digest_of_numbers(flat.real), digest_of_numbers(flat.imag))
    if flat.size == 1:
        return f"{float(flat[0]):.6g}"
    weights, squares, projections = np.random.RandomState(0), 0.0, np.zeros(2)
    for start in range(0, flat.size, _BLOCK):
        # A mask's -1e9 or infinity must not drown the other entries.
        x = np.arcsinh(np.nan_to_num(flat[start : start + _BLOCK].astype(float), nan=np.pi))
        squares += np.square(x).sum()
        projections += (weights.uniform(-1, 1, (2, len(x))) * x).sum(1)
    norm = np.sqrt(squares)
    return digest(flat.size, f"{norm:.5g}", *map(round, 1e4 * projections / (norm or 1)))
