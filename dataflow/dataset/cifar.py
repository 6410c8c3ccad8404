"""CIFAR-10 and CIFAR-100, from the official binary or Python archives, packed or unpacked."""

import io
import pickle
import tarfile
import zlib
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, ClassVar

import numpy as np

from ..core.files import StrPath
from ..sources import DataFromArrays
from .download import download, find, search_path, split_name

_URL = "https://www.cs.toronto.edu/~kriz"
_PIXELS = 3 * 32 * 32


class Cifar10(DataFromArrays):
    """CIFAR-10, Krizhevsky's small colour photographs in 10 classes.

    Datapoints are `{"image": uint8[32, 32, 3], "label": int32}`. For training, use for example
    `BatchData(Cifar10("train"), 128)`. Both the binary and the Python version of the dataset can be
    read, and no pickled code is run.

    Args:
        split: "train" (50,000 images) or "test" (10,000).
        shuffle: Whether to shuffle anew for each pass. By default, only "train" is shuffled.
        dir: A folder with the official archive, packed or unpacked. The cache and the system's data
            folders are searched next. If it is in none of them, it is downloaded to `dir`, or to
            the cache if that is None.
    """

    _name = "cifar-10"
    _checksum = "c4a38c50a1bc5f3a1c5537f2155ab9d68f9f25eb1ed8d9ddda3db29a59bca1dd"
    _folders: ClassVar[Sequence[str]] = ("cifar-10-batches-bin", "cifar-10-batches-py")
    _labels: ClassVar[Mapping[str, bytes]] = {"label": b"labels"}  # in a binary record's order
    _parts: ClassVar[Mapping[str, Sequence[str]]] = {
        "train": [f"data_batch_{number}" for number in range(1, 6)],
        "test": ["test_batch"],
    }

    def __init__(self, split: str, shuffle: bool | None = None, dir: StrPath | None = None) -> None:
        parts = self._parts[split_name(split, ("train", "test"))]
        source = self._source(dir, parts[0])
        try:
            contents = _read(source, parts)
            table = np.concatenate([self._records(*contents[part]) for part in parts])
        except (
            KeyError,
            ValueError,
            EOFError,
            pickle.PickleError,
            tarfile.TarError,
            zlib.error,
        ) as error:
            raise ValueError(
                f"{source} is incomplete or damaged ({error!r}). Remove or replace it."
            ) from error
        images = table[:, -_PIXELS:].reshape(-1, 3, 32, 32).transpose(0, 2, 3, 1)
        labels = {name: table[:, i].astype(np.int32) for i, name in enumerate(self._labels)}
        arrays = {"image": np.ascontiguousarray(images), **labels}
        super().__init__(arrays, split == "train" if shuffle is None else shuffle)

    def _source(self, given: StrPath | None, part: str) -> Path:
        folders, archive = search_path(self._name, given), f"{self._name}-binary.tar.gz"
        names = [*self._folders, archive, f"{self._name}-python.tar.gz", f"{part}.bin", part]
        if (found := find(folders, names)) is not None:
            return found.parent if found.stem == part else found
        download(_URL, {archive: self._checksum}, folders[0])
        return folders[0] / archive

    def _records(self, name: str, data: bytes) -> Any:
        """Parses one file into rows of label bytes followed by pixels, the binary format."""
        if not data:
            raise ValueError(f"{name} is empty")
        if name.endswith(".bin"):
            return np.frombuffer(data, np.uint8).reshape(-1, len(self._labels) + _PIXELS)
        batch = _InertUnpickler(io.BytesIO(data), encoding="bytes").load()
        pixels = np.frombuffer(batch[b"data"].state[-1], np.uint8).reshape(-1, _PIXELS)
        return np.column_stack([*(np.uint8(batch[key]) for key in self._labels.values()), pixels])


class Cifar100(Cifar10):
    """CIFAR-100, Krizhevsky's small colour photographs in 100 classes.

    Datapoints are `{"image": uint8[32, 32, 3], "label": int32, "coarse_label": int32}`. "label" is
    one of the 100 classes, and "coarse_label" is one of the 20 superclasses. It is used like
    `Cifar10`, for example as `BatchData(Cifar100("train"), 128)`.

    Args:
        split: "train" (50,000 images) or "test" (10,000).
        shuffle: Whether to shuffle anew for each pass. By default, only "train" is shuffled.
        dir: A folder with the official archive, packed or unpacked. The cache and the system's data
            folders are searched next. If it is in none of them, it is downloaded to `dir`, or to
            the cache if that is None.
    """

    _name = "cifar-100"
    _checksum = "58a81ae192c23a4be8b1804d68e518ed807d710a4eb253b1f2a199162a40d8ec"
    _folders: ClassVar[Sequence[str]] = ("cifar-100-binary", "cifar-100-python")
    _labels: ClassVar[Mapping[str, bytes]] = {
        "coarse_label": b"coarse_labels",
        "label": b"fine_labels",
    }
    _parts: ClassVar[Mapping[str, Sequence[str]]] = {"train": ["train"], "test": ["test"]}


def _read(source: Path, parts: Sequence[str]) -> dict[str, tuple[str, bytes]]:
    """The file name and content of each part. Nothing is unpacked to disk."""
    wanted = {name: part for part in parts for name in (part, f"{part}.bin")}
    if source.is_dir():
        paths = [source / name for name in wanted if (source / name).is_file()]
        return {wanted[path.name]: (path.name, path.read_bytes()) for path in paths}
    found = {}
    with tarfile.open(source) as archive:
        for member in archive:
            name = member.name.rpartition("/")[2]
            if name in wanted and member.isfile() and (file := archive.extractfile(member)):
                found[wanted[name]] = name, file.read()
    return found


class _Inert:
    """Stands in for NumPy's classes in a pickle, and only keeps the bytes that it is given."""

    def __init__(self, *args: Any) -> None:
        self.state: Any = None

    def __setstate__(self, state: Any) -> None:
        self.state = state


class _InertUnpickler(pickle.Unpickler):
    """Reads a pickle as data: nothing that the file names is imported or called."""

    def find_class(self, module: str, name: str) -> type:
        if module.partition(".")[0] == "numpy" and name in ("_reconstruct", "ndarray", "dtype"):
            return _Inert
        raise pickle.UnpicklingError(f"it asks to run {module}.{name}, which CIFAR never does")
