"""What the processes of a job tell one another, through JAX's collectives."""

import json
from typing import Any

import jax
import numpy as np
from jax.experimental import multihost_utils

_MESSAGE_BYTES = 256


def is_alone() -> bool:
    return bool(jax.process_count() == 1)


def is_chief() -> bool:
    """Whether this is the one process that writes and notifies."""
    return jax.process_index() == 0


def gather(value: Any = None) -> list[Any]:
    """Every process's JSON value, in order. All must call it at the same point."""
    if is_alone():
        return [value]
    text = json.dumps(value).encode()
    rows = _exchange(b"%12d%b" % (len(text), text), _MESSAGE_BYTES)
    if (longest := max(int(row[:12]) for row in rows)) > _MESSAGE_BYTES - 12:
        return [json.loads(row) for row in _exchange(text, longest)]
    return [json.loads(row[12:]) for row in rows]


def _exchange(data: bytes, size: int) -> list[bytes]:
    message = np.frombuffer(data[:size].ljust(size), np.uint8)
    return [row.tobytes() for row in multihost_utils.process_allgather(message)]


def barrier() -> None:
    gather()


def to_host(array: Any) -> Any:
    """A NumPy copy of the whole array. If it spans processes, all must call this."""
    if isinstance(array, jax.Array) and not (
        array.is_fully_addressable or array.is_fully_replicated
    ):
        array = multihost_utils.process_allgather(array, tiled=True)
    return np.array(array)
