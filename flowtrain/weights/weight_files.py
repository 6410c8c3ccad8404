"""Reading .npz and .safetensors files, and folders of shards as Hugging Face lays them out."""

import errno
import math
import os
import re
from functools import partial
from pathlib import Path, PurePosixPath
from typing import Any

import jax.numpy as jnp
import numpy as np
import safetensors

from .._util.filenames import HISTORY
from .._util.nesting import parse_json
from .._util.text import some
from ..rundir.storage.locations import Location
from ..rundir.storage.working_copy import WorkingCopy
from .lazy import Lazy

SUFFIXES, MSGPACK = (".safetensors", ".npz"), ".msgpack"
MODEL, INDEX_SUFFIX = "model.safetensors", ".safetensors.index.json"
INDEX = f"model{INDEX_SUFFIX}"
PICKLES_RUN_CODE = (
    "Pickled formats (.bin, .pt, .pkl, .npy dicts) can run code when loaded, so convert them to "
    ".safetensors first, or pass a dict of arrays."
)
_PICKLED = (".bin", ".pt", ".pth", ".ckpt", ".pkl")
_DTYPES: dict[str, Any] = {
    **{f"{c}{bits}": f"<{c.lower()}{bits // 8}" for c in "IU" for bits in (8, 16, 32, 64)},
    "BOOL": bool,
    "F16": "<f2",
    "F32": "<f4",
    "F64": "<f8",
    "C64": "<c8",
    "BF16": jnp.bfloat16,
    "F8_E4M3": jnp.float8_e4m3fn,
    "F8_E4M3FNUZ": jnp.float8_e4m3fnuz,
    "F8_E5M2": jnp.float8_e5m2,
    "F8_E5M2FNUZ": jnp.float8_e5m2fnuz,
    "F8_E8M0": jnp.float8_e8m0fnu,
}


def suffix_of(path: Location) -> str:
    if path.suffix.lower() not in SUFFIXES:
        raise ValueError(f"{path} is neither .safetensors nor .npz. {PICKLES_RUN_CODE}")
    return path.suffix.lower()


def is_weights_name(name: str) -> bool:
    return name.lower().endswith((*SUFFIXES, MSGPACK, INDEX_SUFFIX))


def holds_weights(folder: Location) -> bool:
    """True if it has weight files, even such as cannot be loaded."""
    return any(p.name.endswith((".safetensors", INDEX_SUFFIX, *_PICKLED)) for p in _files(folder))


def _files(folder: Location) -> list[Location]:
    hidden = (".", HISTORY)  # a run's history is no pickle
    return sorted(path for path in folder.iterdir() if not path.name.startswith(hidden))


def open_weights(path: Location) -> dict[str, Lazy]:
    """The arrays of a file, of the shards that an index lists, or of a folder that has either."""
    if path.is_dir():
        path = _main_file(path)
    if path.name.endswith(INDEX_SUFFIX):
        return _open_shards(path)
    if path.suffix.lower() not in SUFFIXES:
        raise ValueError(
            f"{path} is neither .safetensors nor .npz. If flax.serialization wrote it, end its "
            f"name with {MSGPACK}. {PICKLES_RUN_CODE}"
        )
    return _open_npz(path) if path.suffix.lower() == ".npz" else _open_safetensors(path)


def _main_file(folder: Location) -> Location:
    names = [path.name for path in _files(folder)]
    found = (
        [name for name in names if name in (MODEL, INDEX)]
        or [name for name in names if name.endswith(INDEX_SUFFIX)]
        or [name for name in names if name.endswith(".safetensors")]
    )
    if not found:
        pickled = [name for name in names if name.endswith(_PICKLED)]
        raise ValueError(f"{folder} has {some(pickled, 3)}, but no {MODEL}. {PICKLES_RUN_CODE}")
    if any(re.search(r"-\d+-of-0*([2-9]|[1-9]\d+)\.safetensors$", name) for name in found):
        raise FileNotFoundError(f"{folder} has shards, but not their {INDEX}. Download it too.")
    if len(found) > 1:
        raise ValueError(f"{folder} has {some(found)}. Pass the path of the one to load.")
    return folder / found[0]


def read_index(index: Location) -> dict[str, str]:
    """For each array, the file that holds it, relative to the index."""
    copy = fetched(index)
    text = (copy.path / index.name).read_bytes()
    try:
        files: dict[str, str] = dict(parse_json(text)["weight_map"])
        paths = list(map(PurePosixPath, files.values()))
    except (ValueError, KeyError, TypeError) as error:
        raise ValueError(
            f'Cannot read {index}: it must be JSON with a "weight_map" from the names of arrays '
            f"to those of files ({error!r:.100}). Download it again."
        ) from error
    if outside := [path for path in paths if path.is_absolute() or ".." in path.parts]:
        raise ValueError(f"{index} names {outside[0]}, which is outside its folder.")
    return files


def _open_shards(index: Location) -> dict[str, Lazy]:
    files = read_index(index)
    paths = {file: index.parent / file for file in sorted(set(files.values()))}
    if absent := [file for file, path in paths.items() if not path.is_file()]:
        raise FileNotFoundError(
            f"{index.parent} lacks {len(absent)} of the {len(paths)} shards that {index.name} "
            f"lists: {some(absent)}. Finish the download or the copy."
        )
    shards = {file: _open_safetensors(path) for file, path in paths.items()}
    for name, file in files.items():
        if name not in shards[file]:
            raise ValueError(
                f"{index} says that {name!r} is in {file}, but it is not. The files may come from "
                "different versions of the model: download them again."
            )
    return {name: shards[file][name] for name, file in files.items()}


def fetched(path: Location) -> WorkingCopy:
    """The file's folder, which has it for as long as the result is kept."""
    if not path.exists():
        raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), str(path))
    copy = WorkingCopy(path.parent)
    with (copy.fetch([path.name]) / path.name).open("rb") as file:
        if file.read(64).startswith(b"version https://git-lfs"):
            raise ValueError(
                f"{path} is a Git LFS pointer, and not the file that it stands for. "
                "Run `git lfs pull` in its repository."
            )
    return copy


def _open_safetensors(path: Location) -> dict[str, Lazy]:
    """The library checks the file. It would copy each array, and has no fp8 for NumPy."""
    copy = fetched(path)
    local = copy.path / path.name
    try:
        with safetensors.safe_open(local, "numpy") as checked:
            metadata = checked.metadata() or {}
    except safetensors.SafetensorError as error:
        raise ValueError(
            f"Cannot read {path}: it is damaged or incomplete ({error}). Download or copy it again."
        ) from error
    with local.open("rb") as file:
        header = parse_json(file.read(int.from_bytes(file.read(8), "little")))
        start, version = file.tell(), _version(local)
    header.pop("__metadata__", None)

    def read(name: str) -> Any:
        entry = header[name]
        if entry["dtype"] not in _DTYPES:
            raise ValueError(f"{name!r} in {path} is {entry['dtype']}, which NumPy cannot hold.")
        if _version(copy.path / path.name) != version:
            raise ValueError(f"{path} changed while it was being read. Try again.")
        dtype, shape = np.dtype(_DTYPES[entry["dtype"]]), entry["shape"]
        if not (size := math.prod(shape) * dtype.itemsize):
            return np.zeros(shape, dtype)
        # A map of its own, so that the array's pages are given back when it is dropped.
        data = np.memmap(local, np.uint8, "r", start + entry["data_offsets"][0], size)
        return np.asarray(data).view(dtype).reshape(shape)

    arrays = {name: Lazy(tuple(e["shape"]), partial(read, name)) for name, e in header.items()}
    # `safetensors.torch.save_model` writes a tied weight once, and notes its other names so.
    return {name: arrays[kept] for name, kept in metadata.items() if kept in arrays} | arrays


def _version(path: Path) -> tuple[int, int]:
    status = path.stat()
    return status.st_size, status.st_mtime_ns


def _open_npz(path: Location) -> dict[str, Lazy]:
    copy = fetched(path)
    with (copy.path / path.name).open("rb") as file:
        try:
            with np.load(file, allow_pickle=False) as archive:
                return {name: Lazy.of(array) for name, array in archive.items()}
        except Exception as error:  # zipfile, zlib and NumPy each have their own
            raise ValueError(
                f"Cannot read {path}: it is damaged, or holds pickled objects, which are never "
                "loaded. Save plain arrays: np.savez(path, **{name: array})."
            ) from error
