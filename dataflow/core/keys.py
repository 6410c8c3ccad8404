"""Stateless random numbers: each draw is a hash of the seed and of the place where it is used.

As in JAX, a key is a number from which further keys and draws are derived. With no generator state
to carry along, a draw is the same on any worker, in any chunk and after a resume. Checkpoints rely
on these exact numbers: a change would reorder a resumed run's data.
"""

import itertools
import math
from collections.abc import Iterator
from functools import lru_cache
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import as_strided
from numpy.typing import NDArray

Keys = NDArray[np.uint64]
Indices = NDArray[np.int64]

_MASK = (1 << 64) - 1
_GOLDEN = 0x9E3779B97F4A7C15
_ROUNDS = 12
_LARGEST_STORED_ORDER = 1 << 18
_ORDERS_KEPT = 64  # a mixture reads all of its sources in turn


def _scramble(x: Any) -> Any:
    """SplitMix64's finaliser, for a Python int or a uint64 array."""
    x = ((x ^ (x >> 30)) * 0xBF58476D1CE4E5B9) & _MASK
    x = ((x ^ (x >> 27)) * 0x94D049BB133111EB) & _MASK
    return x ^ (x >> 31)


def fold_in(key: int, *numbers: int) -> int:
    """Derives a new key from `key` and the numbers, in order, like `jax.random.fold_in`."""
    for number in numbers:
        key = _scramble((_scramble((key + _GOLDEN) & _MASK) + number) & _MASK)
    return key


def split_key(key: int | Keys, counters: NDArray[np.integer]) -> Keys:
    """Derives one key for each counter, such as a position. Arrays of both are broadcast."""
    keys: Keys = _scramble((counters.astype(np.uint64) + 1) * _GOLDEN + key)
    return keys


def uniform(keys: Keys, count: int) -> NDArray[np.float64]:
    """`count` numbers in [0, 1) for each key, as an array of shape (count, len(keys))."""
    return (split_key(keys, np.arange(count)[:, None]) >> 11) * 2.0**-53


def generator(key: int | np.uint64) -> np.random.Generator:
    """Returns a NumPy generator seeded with `key`, for code that expects an `rng`."""
    return np.random.Generator(np.random.PCG64(int(key)))


def permute(indices: Indices, size: int, key: int) -> Indices:
    """Returns `order[indices]`, where `order` is a random permutation of `range(size)`.

    A small permutation is computed whole and cached, once it is asked for enough to repay that: a
    mixture may have more sources than the cache holds. A large one is computed only at `indices`,
    so a huge dataset can be shuffled, and resumed at any position, without storing its order.
    """
    if (
        size <= _LARGEST_STORED_ORDER
        and next(_calls(size, key)) * (1024 + 64 * len(indices)) >= size
    ):
        return _whole_order(size, key)[indices].astype(np.int64)
    return _feistel(indices, size, key)


@lru_cache(maxsize=_ORDERS_KEPT)
def _calls(size: int, key: int) -> Iterator[int]:
    """Counts the uses of a permutation, for as long as its order would stay cached."""
    return itertools.count(1)


@lru_cache(maxsize=_ORDERS_KEPT)
def _whole_order(size: int, key: int) -> NDArray[np.int32]:
    """`_feistel` of every index, found more quickly by rotating whole lines of the grid."""
    rows, columns = _grid(size)
    ends = np.arange(rows * columns, dtype=np.int32).reshape(rows, columns)
    for table in reversed(_round_tables(rows, columns, key)):  # where each cell's index will end
        twice, (lines, length) = np.concatenate([ends, ends], axis=1), ends.shape
        rotations = as_strided(twice, (lines, length, length), (*twice.strides, twice.strides[1]))
        ends = rotations[np.arange(lines), table].T
    order = ends.flatten()
    outside = np.flatnonzero(order[:size] >= size)
    while len(outside):
        order[outside] = order[order[outside]]
        outside = outside[order[outside] >= size]
    return order[:size]


def _grid(size: int) -> tuple[int, int]:
    columns = math.isqrt(size - 1) + 1
    return -(-size // columns), columns


@lru_cache(maxsize=_ORDERS_KEPT)
def _round_tables(rows: int, columns: int, key: int) -> list[Indices]:
    """Returns the random shift of each column or row, for each round of `_feistel`."""
    keys = np.array([fold_in(key, number) for number in range(_ROUNDS)], np.uint64)
    draws = split_key(keys[:, None], np.arange(max(rows, columns)))
    shapes = [(columns, rows), (rows, columns)] * (_ROUNDS // 2)
    return [
        (draws[number, :length] % modulus).astype(np.int64)
        for number, (length, modulus) in enumerate(shapes)
    ]


def _feistel(indices: Indices, size: int, key: int) -> Indices:
    """Permutes indices with a Feistel network, which can be evaluated for each index separately.

    The indices are laid out in a nearly square grid. The rounds alternately rotate each column and
    each row by a random amount. The grid has a few more cells than `size`, so an index that lands
    on a spare cell is permuted again (cycle walking).

    Grain's shuffle is not used because it is not a permutation at some sizes, such as 65,537.
    """
    rows, columns = _grid(size)
    moved, other = np.divmod(indices, columns)
    for number, table in enumerate(_round_tables(rows, columns, key)):
        modulus = columns if number % 2 else rows
        moved += table[other]
        moved -= modulus * (moved >= modulus)
        moved, other = other, moved
    result: Indices = moved * columns + other
    outside = result >= size
    if outside.any():
        result[outside] = _feistel(result[outside], size, key)
    return result
