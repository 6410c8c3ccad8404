"""Bounding the host memory that holds the arrays on their way from the devices to the disk.

On a GPU, Orbax copies all that it is given to pinned host memory, whose pool XLA caps. Its option
`save_device_host_concurrent_gb` exempts every array that may be donated once the save has begun,
so a large state is given to it in groups instead.
"""

import math
import os
from collections import deque
from collections.abc import Callable, Mapping
from typing import Any

import jax

_POOL_VARIABLE, _GPU_POOL_GIB = "XLA_PJRT_GPU_HOST_MEMORY_LIMIT_GB", 64
_GROUPS_AT_ONCE = 4


def staging_limit() -> float:
    """Half of the pool, in bytes. The rest is for the batches, and for the allocator's gaps."""
    default = _GPU_POOL_GIB if jax.default_backend() == "gpu" else math.inf
    return float(os.environ.get(_POOL_VARIABLE, default)) * 2**30 / 2


def _staged_bytes(array: jax.Array) -> int:
    """The most that one process copies of the array. It is the same number in all of them."""
    shape, devices = array.sharding.shard_shape(array.shape), len(array.sharding.device_set)
    replicas = devices * math.prod(shape) // array.size
    # Orbax splits a shard among its replicas if an axis divides. If not, the first writes it all.
    writers = replicas if any(length % replicas == 0 for length in shape) else 1
    per_device = math.prod(shape) * array.dtype.itemsize // writers
    return int(min(array.nbytes, per_device * math.ceil(devices / jax.process_count())))


class Staging:
    """Keeps the writes that one step starts within `limit` bytes in each process."""

    def __init__(self, limit: float) -> None:
        self._limit = limit
        self._under_way: deque[tuple[int, Callable[[], None]]] = deque()

    def groups(self, arrays: Mapping[str, jax.Array]) -> list[dict[str, jax.Array]]:
        """The arrays in one group or more. An array is never split."""
        groups: list[dict[str, jax.Array]] = [{}]
        filled = 0
        for key, array in arrays.items():
            size = _staged_bytes(array)
            if filled and filled + size > self._limit / _GROUPS_AT_ONCE:
                groups.append({})
                filled = 0
            groups[-1][key] = array
            filled += size
        return groups

    def start(
        self, group: Mapping[str, Any], write: Callable[[], Callable[[], None]]
    ) -> Callable[[], None]:
        """Calls `write` once enough earlier writes have ended to make room for the group.

        `write` returns a function that waits for it, which may be called twice. So does this.
        """
        size = sum(map(_staged_bytes, group.values()))
        while self._under_way and size + sum(held for held, _ in self._under_way) > self._limit:
            _, wait = self._under_way.popleft()
            wait()
        self._under_way.append((size, wait := write()))
        return wait
