"""ArrayRecord files: many small datapoints in one file, with random access.

A record is MessagePack. Extension 1 is an array, `[dtype, shape, bytes]`; 2 is a NumPy scalar in
the same form; 3 is a tuple. Reading runs no pickled code.
"""

import contextlib
import os
import uuid
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any

import msgpack
import numpy as np

from .base import Stage, node_of
from .core.keys import Indices
from .core.node import Context
from .core.pool import Pools
from .core.primitives import Table, shuffled
from .images import StrPath

_ARRAY, _SCALAR, _TUPLE = 1, 2, 3


def _pack(value: Any) -> Any:
    return msgpack.packb(value, default=_extension, strict_types=True)


def _extension(value: Any) -> Any:
    if isinstance(value, tuple):
        return msgpack.ExtType(_TUPLE, _pack(list(value)))
    if isinstance(value, Mapping):
        return dict(value)
    array = np.asarray(value)
    if array.dtype.kind == "O" and isinstance(value, np.ndarray):
        content: Any = array.ravel().tolist()
    elif array.dtype.kind not in "OV":
        content = array.tobytes()
    else:
        raise TypeError(
            f"Cannot store a {type(value).__name__} ({array.dtype}) in a record. Convert it to a "
            "number, string, bytes or an array of a standard NumPy type."
        )
    code = _SCALAR if isinstance(value, np.generic) else _ARRAY
    return msgpack.ExtType(code, _pack([array.dtype.str, list(array.shape), content]))


def _unpack(record: bytes) -> Any:
    return msgpack.unpackb(record, ext_hook=_from_extension, strict_map_key=False)


def _from_extension(code: int, data: bytes) -> Any:
    if code == _TUPLE:
        return tuple(_unpack(data))
    dtype, shape, content = _unpack(data)
    flat = np.array(content, object) if dtype == "|O" else np.frombuffer(content, dtype).copy()
    return flat[0] if code == _SCALAR else flat.reshape(shape)


def write_array_record(ds: Any, path: StrPath) -> int:
    """Packs pass 0 of `ds` into a new file, which appears only when whole. Returns the count."""
    from array_record.python.array_record_module import ArrayRecordWriter

    target, count = Path(path).expanduser(), 0
    if target.exists():
        raise FileExistsError(f"{target} exists already. Remove it, or choose another name.")
    target.parent.mkdir(parents=True, exist_ok=True)
    partial = target.with_name(f".{target.name}.{uuid.uuid4().hex}.partial")
    try:
        writer = ArrayRecordWriter(str(partial), "group_size:1")
        with contextlib.closing(writer), contextlib.closing(Pools()) as pools:
            for point in node_of(ds).rows(Context(pools=pools)):
                writer.write(_pack(point))
                count += 1
        partial.replace(target)
    finally:
        partial.unlink(missing_ok=True)
    return count


class DataFromArrayRecord(Stage):
    """The datapoints of one or more files from `write_array_record`.

    For files from another writer, `decode` turns a record's bytes into a datapoint.
    """

    def __init__(
        self,
        paths: StrPath | Iterable[StrPath],
        shuffle: bool = False,
        *,
        decode: Callable[[bytes], Any] | None = None,
    ) -> None:
        from array_record.python.array_record_data_source import ArrayRecordDataSource

        listed = [paths] if isinstance(paths, str | os.PathLike) else paths
        names = [str(Path(path).expanduser().resolve(strict=True)) for path in listed]
        for name in names:
            _check_readable(name)
        source = ArrayRecordDataSource(names)

        def load(indices: Indices) -> list[Any]:
            return [(decode or _unpack_own)(source[index]) for index in indices.tolist()]

        super().__init__(shuffled(Table(len(source), load), shuffle))


def _check_readable(name: str) -> None:
    from array_record.python.array_record_module import ArrayRecordReader

    reader = ArrayRecordReader(name)
    try:
        reader.close()
    except RuntimeError as error:
        raise ValueError(f"{name} is not a whole ArrayRecord file: {error}") from error


def _unpack_own(record: bytes) -> Any:
    try:
        return _unpack(record)
    except ValueError as error:
        raise ValueError(
            "This record was not written by write_array_record. "
            "Pass decode=, a function from a record's bytes to a datapoint."
        ) from error
