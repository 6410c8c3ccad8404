"""Named arrays on disk. This is the only module that imports Orbax.

Arrays on the devices go to Orbax, each process writing its own shards. Those that only the chief
need have, such as the stats, go to one safetensors file.

Orbax only ever sees a local folder. If each process has its own, Orbax cannot merge their shards
into one store, so each shard is a file of its own, and the bucket brings them together.
"""

import ast
import asyncio
import contextlib
import re
import tempfile
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

import jax
import numpy as np
import safetensors
import safetensors.numpy

from .._util.log import root_logger_kept
from .._util.paths import plain_path
from .._util.trees import named, with_named
from ..parallel import processes
from ..rundir.storage.working_copy import WorkingCopy
from . import chunks
from .staging import Staging

with root_logger_kept():
    import orbax.checkpoint as ocp

Index = dict[str, dict[str, Any]]
"""For each name: where the array is, its key there, its shape and its dtype."""

_ORBAX, _HOST = "arrays", "host.safetensors"
_SHARDS = "ocdbt.process_"  # with a process's number, the folder in which Orbax keeps its shards
_LEAST_SECONDS, _SLOWEST_BYTES_A_SECOND = 1200, 10**7
_LEAST_SPLIT_BYTES = 1 << 20  # since each piece of a replicated array is an upload
# Orbax would rename its folder, which a mounted bucket cannot. The checkpoint has its own commit.
_IN_PLACE = ocp.options.AtomicityOptions(
    ocp.options.AtomicityMode.COMMIT_FILE, allow_legacy_atomic_rename=True
)


def timeout(arrays: Iterable[Any]) -> int:
    """The seconds after which a write of these arrays counts as stuck."""
    return _LEAST_SECONDS + int(sum(array.nbytes for array in arrays)) // _SLOWEST_BYTES_A_SECOND


def writer_of(name: str) -> int:
    """The number of the process that wrote a checkpoint's file."""
    match = re.search(rf"/{_SHARDS}(\d+)/", name)
    return int(match[1]) if match else 0


def start_writing(
    checkpoint: WorkingCopy, arrays: Mapping[str, Any], staging: Staging, under: str = ""
) -> tuple[Index, Callable[[], list[Path]]]:
    """Copies the arrays off the devices and returns, so that they may be donated at once.

    An array that has several names is written once. The function returned waits until all are
    written and open again, raises what went wrong, and returns the files of this process's shards.
    `under` names a folder for the arrays in the checkpoint.
    """
    folder, tag = checkpoint.path / under, checkpoint.place.name + under
    own_folders = checkpoint.is_temporary and not processes.is_alone()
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
    groups = enumerate(staging.groups(trees[_ORBAX]), 1)
    stores = {f"{_ORBAX}.{number}" if number > 1 else _ORBAX: group for number, group in groups}
    store_of = {key: store for store, group in stores.items() for key in group}
    for name in first_names.values():
        if index[name]["in"] == _ORBAX:
            index[name]["in"] = store_of[index[name]["key"]]
    waits = {
        store: staging.start(group, partial(_start, folder, store, group, tag, own_folders))
        for store, group in stores.items()
    }
    on_host = trees[_HOST]

    def wait() -> list[Path]:
        for wait_for_store in waits.values():
            wait_for_store()
        if processes.is_chief():
            (folder / _HOST).write_bytes(safetensors.numpy.save(on_host))
            _check_readable(folder, index)
        if own_folders:
            return [path for store in waits for path in chunks.written(folder / store)]
        own = [folder / store / f"{_SHARDS}{jax.process_index()}" for store in waits]
        return [path for shards in own for path in shards.rglob("*") if path.is_file()]

    return index, wait


def _start(
    folder: Path, store: str, tree: Mapping[str, Any], tag: str, own_folders: bool
) -> Callable[[], None]:
    """Begins one Orbax checkpoint, and returns the function that waits for it."""
    options = ocp.options.MultiprocessingOptions(barrier_sync_key_prefix=tag + store)
    layout = {}
    if own_folders:
        options = _alone(tag + store)
        handler = ocp.type_handlers.ArrayHandler(
            primary_host=None, min_slice_bytes_for_replica_parallel=_LEAST_SPLIT_BYTES
        )
        registry = ocp.type_handlers.create_type_handler_registry((jax.Array, handler))
        layout = {"use_ocdbt": False, "type_handler_registry": registry}
    saver = ocp.PyTreeCheckpointHandler(
        use_compression=False, multiprocessing_options=options, **layout
    )
    if own_folders:  # it would warn at each save that it has no OCDBT stores to merge
        saver.finalize = lambda directory: None
    checkpointer = ocp.AsyncCheckpointer(
        saver,
        async_options=ocp.options.AsyncOptions(
            timeout_secs=timeout(tree.values()), create_directories_asynchronously=not own_folders
        ),
        multiprocessing_options=options,
        atomicity_options=_IN_PLACE,
    )
    with contextlib.ExitStack() as writing:
        path = writing.enter_context(plain_path(folder)) / store
        checkpointer.save(path, args=ocp.args.PyTreeSave(tree))
        writing.callback(checkpointer.close)
        return writing.pop_all().close


def _plain(array: Any) -> Any:
    """The array's bytes, since safetensors does not know every type."""
    return (
        np.array(array, order="C").reshape(-1).view(np.uint8)
        if array.size
        else np.zeros(0, np.uint8)
    )


def read(checkpoint: WorkingCopy, index: Index, shardings: Mapping[str, Any]) -> dict[str, Any]:
    """The arrays of `index`: straight into their `shardings`, or else as NumPy arrays."""
    found: dict[str, Any] = {}
    for under in sorted({entry.get("under", "") for entry in index.values()}):
        there = {name: entry for name, entry in index.items() if entry.get("under", "") == under}
        _fetch(checkpoint, f"{under}/" if under else "", there, shardings)
        found |= _read(checkpoint.path / under, there, shardings)
    return {name: found[name] for name in index}


def _fetch(checkpoint: WorkingCopy, under: str, index: Index, shardings: Mapping[str, Any]) -> None:
    checkpoint.fetch([under + _HOST])
    for store, there in _orbax_stores(index).items():
        wanted: dict[str, list[Any]] = {}
        for name, entry in there.items():
            wanted.setdefault(entry["key"], []).append(shardings.get(name))
        chunks.fetch(checkpoint, under + store, wanted)


def _read(folder: Path, index: Index, shardings: Mapping[str, Any]) -> dict[str, Any]:
    found: dict[str, Any] = {}
    for store, there in _orbax_stores(index).items():
        found |= _from_orbax(folder / store, there, shardings)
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


def _orbax_stores(index: Index) -> dict[str, Index]:
    stores: dict[str, Index] = {}
    for name, entry in index.items():
        if entry["in"] != _HOST:
            stores.setdefault(entry["in"], {})[name] = entry
    return stores


def _dtype(text: str) -> Any:
    """A structured dtype is spelt as a list or a dict."""
    return np.dtype(ast.literal_eval(text) if text[0] in "[{" else text)


def _check_readable(folder: Path, index: Index) -> None:
    """Opens each array that was just written. Orbax can finish a save that it cannot read."""
    for store, there in _orbax_stores(index).items():
        with _reader() as reader, plain_path(folder) as path:
            found = reader.metadata(path / store).item_metadata
        for name, entry in there.items():
            shape = getattr(found and found.get(entry["key"]), "shape", None)
            if shape is None or list(shape[: len(entry["shape"])]) != entry["shape"]:
                raise ValueError(f"{name} does not read back")


def _alone(tag: str) -> Any:
    me = jax.process_index()
    return ocp.options.MultiprocessingOptions(me, {me}, barrier_sync_key_prefix=f"{tag}{me}")


def _reader() -> Any:
    options = _alone("read")  # reading waits for no other process, so one may do it alone
    handler = ocp.PyTreeCheckpointHandler(multiprocessing_options=options)
    return ocp.Checkpointer(handler, multiprocessing_options=options, atomicity_options=_IN_PLACE)


@contextlib.contextmanager
def _merged(store: Path) -> Iterator[Path]:
    """The path at which Orbax can read a checkpoint's arrays.

    Given a path with brackets, Orbax left each process's store unmerged. Formats 1 and 2 have such
    checkpoints. They are merged in a temporary folder of links, so that no file of theirs changes.
    """
    if (store / "manifest.ocdbt").exists() or any(store.glob(f"*/{chunks.ZARR}")):
        with plain_path(store.parent) as path:
            yield path / store.name
        return
    with tempfile.TemporaryDirectory(prefix="flowtrain-") as temporary:
        for entry in store.absolute().iterdir():
            Path(temporary, entry.name).symlink_to(entry)
        context = ocp.type_handlers.get_ts_context()
        merge = ocp.type_handlers.merge_ocdbt_per_process_files(Path(temporary), context, False)
        with ThreadPoolExecutor(1) as thread:  # a notebook's own thread has an event loop already
            thread.submit(asyncio.run, merge).result()
        yield Path(temporary)


def _from_orbax(store: Path, index: Index, shardings: Mapping[str, Any]) -> dict[str, Any]:
    as_numpy = ocp.RestoreArgs(restore_type=np.ndarray)
    wanted = {
        entry["key"]: ocp.ArrayRestoreArgs(sharding=shardings[name])
        if name in shardings
        else as_numpy
        for name, entry in index.items()
    }
    arguments = ocp.args.PyTreeRestore(dict.fromkeys(wanted, 0), wanted, partial_restore=True)
    with _reader() as reader, _merged(store) as path:
        tree = reader.restore(path, args=arguments)
    return {name: tree[entry["key"]] for name, entry in index.items()}


def outline(folder: Path) -> Any:
    """The pytree that someone else saved with Orbax, with a description in place of each leaf."""
    with _handler() as handler, plain_path(folder) as path:
        return handler.metadata(path).tree


def read_leaves(folder: Path, tree: Any, names: Collection[str]) -> dict[str, Any]:
    """Some leaves of that `outline` as NumPy arrays, whichever devices they were saved from."""
    wanted = with_named(
        tree, {name: 0 if name in names else ocp.PLACEHOLDER for name in named(tree)}
    )
    as_numpy = jax.tree.map(lambda _: ocp.RestoreArgs(restore_type=np.ndarray), tree)
    with _handler() as handler, plain_path(folder) as path:
        found = named(handler.restore(path, args=ocp.args.PyTreeRestore(wanted, as_numpy)))
    return {name: np.asarray(found[name]) for name in names}


def _handler() -> Any:
    """Unlike a checkpointer, it asks for no commit file, which older versions did not write."""
    return contextlib.closing(ocp.PyTreeCheckpointHandler(multiprocessing_options=_alone("read")))
