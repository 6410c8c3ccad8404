"""Named arrays on disk. This is the only module that imports Orbax.

Arrays on the devices go to Orbax, each process writing its own shards. Those that only the chief
need have, such as the stats, go to one safetensors file.
"""

import ast
import asyncio
import contextlib
import tempfile
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import jax
import numpy as np
import safetensors
import safetensors.numpy

from .._util.paths import plain_path
from ..dataflow.core.pool import root_logger_kept
from ..parallel import processes

with root_logger_kept():
    import orbax.checkpoint as ocp

Index = dict[str, dict[str, Any]]
"""For each name: where the array is, its key there, its shape and its dtype."""

_ORBAX, _HOST = "arrays", "host.safetensors"


def start_writing(
    checkpoint: Path, arrays: Mapping[str, Any], under: str = ""
) -> tuple[Index, Callable[[], None]]:
    """Copies the arrays off the devices and returns, so that they may be donated at once.

    An array that has several names is written once. The function returned waits until all are
    written and open again, and raises what went wrong. `under` names a folder for them in the
    checkpoint.
    """
    folder = checkpoint / under
    folder.mkdir(parents=True, exist_ok=True)
    index: Index = {}
    trees: dict[str, dict[str, Any]] = {_ORBAX: {}, _HOST: {}}
    first_names: dict[int, str] = {}
    for name, array in arrays.items():
        if (first := first_names.setdefault(id(array), name)) != name:
            index[name] = index[first]
            continue
        entry = index[name] = {"shape": list(array.shape), "dtype": str(array.dtype)}
        if jax.numpy.issubdtype(array.dtype, jax.dtypes.prng_key):
            entry["prng"], array = str(jax.random.key_impl(array)), jax.random.key_data(array)
        shared = isinstance(array, jax.Array) and (
            processes.is_alone() or not array.is_fully_addressable
        )
        place = _ORBAX if shared and array.size else _HOST  # Orbax refuses empty arrays
        key = str(len(trees[place]))
        entry.update({"in": place, "key": key, **({"under": under} if under else {})})
        trees[place][key] = array if place == _ORBAX else _plain(array)
    options = ocp.options.MultiprocessingOptions(barrier_sync_key_prefix=checkpoint.name + under)
    handler = ocp.PyTreeCheckpointHandler(use_compression=False, multiprocessing_options=options)
    checkpointer = ocp.AsyncCheckpointer(handler, multiprocessing_options=options)
    with contextlib.ExitStack() as starting:
        path = starting.enter_context(plain_path(folder)) / _ORBAX
        checkpointer.save(path, args=ocp.args.PyTreeSave(trees[_ORBAX]))
        link = starting.pop_all()

    def wait() -> None:
        with link:
            checkpointer.close()
        if processes.is_chief():
            (folder / _HOST).write_bytes(safetensors.numpy.save(trees[_HOST]))
            _check_readable(folder, index)

    return index, wait


def _plain(array: Any) -> Any:
    """The array's bytes, since safetensors does not know every type."""
    return (
        np.array(array, order="C").reshape(-1).view(np.uint8)
        if array.size
        else np.zeros(0, np.uint8)
    )


def read(checkpoint: Path, index: Index, shardings: Mapping[str, Any]) -> dict[str, Any]:
    """The arrays of `index`: straight into their `shardings`, or else as NumPy arrays."""
    found: dict[str, Any] = {}
    for under in sorted({entry.get("under", "") for entry in index.values()}):
        there = {name: entry for name, entry in index.items() if entry.get("under", "") == under}
        found |= _read(checkpoint / under, there, shardings)
    return {name: found[name] for name in index}


def _read(folder: Path, index: Index, shardings: Mapping[str, Any]) -> dict[str, Any]:
    found = _from_orbax(folder, {n: e for n, e in index.items() if e["in"] == _ORBAX}, shardings)
    with plain_path(folder) as path, safetensors.safe_open(path / _HOST, "numpy") as file:
        for name, entry in index.items():
            if entry["in"] == _HOST:
                dtype, tail = ("uint32", [-1]) if "prng" in entry else (entry["dtype"], [])
                found[name] = (
                    file.get_tensor(entry["key"]).view(_dtype(dtype)).reshape(entry["shape"] + tail)
                )
                if name in shardings:
                    found[name] = jax.device_put(found[name], shardings[name])
    return {
        name: jax.random.wrap_key_data(found[name], impl=e["prng"]) if "prng" in e else found[name]
        for name, e in index.items()
    }


def _dtype(text: str) -> Any:
    """A structured dtype is spelt as a list or a dict."""
    return np.dtype(ast.literal_eval(text) if text[0] in "[{" else text)


def _check_readable(folder: Path, index: Index) -> None:
    """Opens each array that was just written. Orbax can finish a save that it cannot read."""
    with _reader() as reader, plain_path(folder) as path:
        found = reader.metadata(path / _ORBAX).item_metadata
    for name, entry in index.items():
        if entry["in"] == _ORBAX:
            shape = getattr(found and found.get(entry["key"]), "shape", None)
            if shape is None or list(shape[: len(entry["shape"])]) != entry["shape"]:
                raise ValueError(f"{name} does not read back")


def _reader() -> Any:
    me = jax.process_index()  # reading waits for no other process, so one may do it alone
    options = ocp.options.MultiprocessingOptions(me, {me}, barrier_sync_key_prefix=f"read{me}")
    handler = ocp.PyTreeCheckpointHandler(multiprocessing_options=options)
    return ocp.Checkpointer(handler, multiprocessing_options=options)


@contextlib.contextmanager
def _merged(folder: Path) -> Iterator[Path]:
    """The path at which Orbax can read a checkpoint's arrays.

    Given a path with brackets, Orbax left each process's store unmerged. Formats 1 and 2 have such
    checkpoints. They are merged in a temporary folder of links, so that no file of theirs changes.
    """
    if (folder / _ORBAX / "manifest.ocdbt").exists():
        with plain_path(folder) as path:
            yield path / _ORBAX
        return
    with tempfile.TemporaryDirectory(prefix="flowtrain-") as temporary:
        for entry in (folder / _ORBAX).absolute().iterdir():
            Path(temporary, entry.name).symlink_to(entry)
        context = ocp.type_handlers.get_ts_context()
        merge = ocp.type_handlers.merge_ocdbt_per_process_files(Path(temporary), context, False)
        with ThreadPoolExecutor(1) as thread:  # a notebook's own thread has an event loop already
            thread.submit(asyncio.run, merge).result()
        yield Path(temporary)


def _from_orbax(folder: Path, index: Index, shardings: Mapping[str, Any]) -> dict[str, Any]:
    if not index:
        return {}
    as_numpy = ocp.RestoreArgs(restore_type=np.ndarray)
    wanted = {
        entry["key"]: ocp.ArrayRestoreArgs(sharding=shardings[name])
        if name in shardings
        else as_numpy
        for name, entry in index.items()
    }
    arguments = ocp.args.PyTreeRestore(dict.fromkeys(wanted, 0), wanted, partial_restore=True)
    with _reader() as reader, _merged(folder) as path:
        tree = reader.restore(path, args=arguments)
    return {name: tree[entry["key"]] for name, entry in index.items()}
