"""What the processes of a job tell one another, through JAX's collectives."""

import json
from typing import Any

import jax
import numpy as np
from jax.experimental import multihost_utils

_MESSAGE_BYTES = 4096


def is_alone() -> bool:
    return bool(jax.process_count() == 1)


def is_chief() -> bool:
    """Whether this is the one process that writes and notifies."""
    return jax.process_index() == 0


def gather(value: Any = None) -> list[Any]:
    """Every process's small JSON value, in order. All must call it at the same point."""
    if is_alone():
        return [value]
    message = np.frombuffer(json.dumps(value).encode().ljust(_MESSAGE_BYTES), np.uint8)
    return [json.loads(row.tobytes()) for row in multihost_utils.process_allgather(message)]


def barrier() -> None:
    gather()


def to_host(array: Any) -> Any:
    """A NumPy copy of the whole array. If it spans processes, all must call this."""
    if isinstance(array, jax.Array) and not (
        array.is_fully_addressable or array.is_fully_replicated
    ):
        array = multihost_utils.process_allgather(array, tiled=True)
    return np.array(array)
