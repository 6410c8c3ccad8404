"""Named arrays in an Orbax checkpoint. This is the only module that imports Orbax."""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import jax
import numpy as np

from ..dataflow.core.pool import root_logger_kept

with root_logger_kept():
    import orbax.checkpoint as ocp

Index = dict[str, dict[str, Any]]
"""For each name: the array's key in Orbax's tree, its shape and its dtype."""


def start_writing(path: Path, arrays: Mapping[str, Any]) -> tuple[Index, Callable[[], None]]:
    """Copies the arrays off the devices and returns, so that they may be donated at once.

    The function returned waits until they are written, and raises what went wrong.
    """
    index: Index = {}
    tree: dict[str, Any] = {"present": np.ones(1, np.uint8)}  # Orbax refuses anything empty
    for number, (name, array) in enumerate(arrays.items()):
        entry = index[name] = {"key": None, "shape": list(array.shape), "dtype": str(array.dtype)}
        if jax.numpy.issubdtype(array.dtype, jax.dtypes.prng_key):
            entry["prng"], array = str(jax.random.key_impl(array)), jax.random.key_data(array)
        if array.size:
            entry["key"] = str(number)
            tree[str(number)] = array if isinstance(array, jax.Array) else np.array(array)
    checkpointer = ocp.AsyncCheckpointer(ocp.PyTreeCheckpointHandler())
    with root_logger_kept():
        checkpointer.save(path.absolute(), args=ocp.args.PyTreeSave(tree))
    return index, checkpointer.close


def read(path: Path, index: Index) -> dict[str, Any]:
    """The arrays of `index`, as NumPy arrays in the types that they were written in."""
    keys = ["present", *(entry["key"] for entry in index.values() if entry["key"] is not None)]
    arguments = ocp.args.PyTreeRestore(
        item=dict.fromkeys(keys, 0),
        restore_args={key: ocp.RestoreArgs(restore_type=np.ndarray) for key in keys},
        partial_restore=True,
    )
    with root_logger_kept(), ocp.Checkpointer(ocp.PyTreeCheckpointHandler()) as checkpointer:
        tree = checkpointer.restore(path.absolute(), args=arguments)
    return {name: _array(entry, tree) for name, entry in index.items()}


def _array(entry: Mapping[str, Any], tree: Mapping[str, Any]) -> Any:
    if entry["key"] is None:
        return np.zeros(entry["shape"], entry["dtype"])
    if "prng" in entry:
        return jax.random.wrap_key_data(tree[entry["key"]], impl=entry["prng"])
    return np.asarray(tree[entry["key"]])
