"""ArrayRecord files: many small datapoints in one file, with random access.

Each record is one datapoint, encoded as MessagePack, so reading runs no pickled code. Three
MessagePack extension types are used: 1 is an array, stored as `[dtype, shape, bytes]`; 2 is a NumPy
scalar in the same form; 3 is a tuple.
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
from .core import datapoints
from .core.keys import Indices
from .core.node import Context
from .core.origins import Records
from .core.pool import Pools
from .core.primitives import Table, shuffled
from .core.values import Path as FieldPath
from .core.values import unwrapped
from .images import StrPath, repeatable

_ARRAY, _SCALAR, _TUPLE = 1, 2, 3


def _storable(path: FieldPath, value: Any) -> Any:
    """Converts the PIL images and masked arrays in a field, as batching would."""
    if isinstance(value, list) and not set(map(type, value)) <= {int, float, str}:
        return [datapoints.map_fields(_storable, item, path=path) for item in value]
    return unwrapped(path, value)


def _pack(value: Any) -> Any:
    return msgpack.packb(value, default=_extension, strict_types=True)


def _extension(value: Any) -> Any:
    if isinstance(value, tuple):
        return msgpack.ExtType(_TUPLE, _pack(list(value)))
    if isinstance(value, Mapping):
        return dict(value)
    array = np.asarray(value)
    array = array.astype(object) if array.dtype.kind == "T" else array  # its bytes are pointers
    if array.dtype.kind == "O" and (array.ndim or isinstance(value, np.ndarray)):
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
    """Writes one pass of a dataflow to a new ArrayRecord file, for `DataFromArrayRecord` to read.

    Use it to pack many small files into one, or to do costly preprocessing only once. The file gets
    its name only when it is complete, so an interrupted call never leaves a truncated dataset.

    Args:
        ds: The dataflow. Its first pass, with seed 0, is written. Fields may be numbers, strings,
            bytes and NumPy arrays, or lists, tuples and dicts of those. A PIL image is stored as
            the array that `BatchData` would make of it.
        path: The file to create. Missing parent folders are created too.

    Returns:
        The number of datapoints written.

    Raises:
        FileExistsError: If `path` exists already.

    Examples:
        >>> from flowtrain.dataflow import write_array_record
        >>> write_array_record([{"text": "good"}, {"text": "bad"}], "reviews.array_record")
        2
    """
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
                writer.write(_pack(datapoints.map_fields(_storable, point)))
                count += 1
        partial.replace(target)
    finally:
        partial.unlink(missing_ok=True)
    return count


class DataFromArrayRecord(Stage):
    """Reads datapoints from ArrayRecord files, such as those that `write_array_record` makes.

    Records are read from disk as they are needed, so the files may be larger than memory.

    Args:
        paths: One file, or several that are read as one dataset.
        shuffle: Whether to shuffle the records, across all files, anew for each pass.
        decode: For files from another writer: a function from a record's bytes to a datapoint.

    Examples:
        >>> from flowtrain.dataflow import DataFromArrayRecord, write_array_record
        >>> write_array_record([{"ids": [4, 2]}, {"ids": [7]}], "tokens.array_record")
        2
        >>> list(DataFromArrayRecord("tokens.array_record"))
        [{'ids': [4, 2]}, {'ids': [7]}]
    """

    def __init__(
        self,
        paths: StrPath | Iterable[StrPath],
        shuffle: bool = False,
        *,
        decode: Callable[[bytes], Any] | None = None,
    ) -> None:
        from array_record.python.array_record_data_source import ArrayRecordDataSource

        listed = [paths] if isinstance(paths, str | os.PathLike) else repeatable(paths)
        names = [str(Path(path).expanduser().resolve(strict=True)) for path in listed]
        for name in names:
            _check_readable(name)
        source = ArrayRecordDataSource(names)

        def load(indices: Indices) -> list[Any]:
            return [(decode or _unpack_own)(source[index]) for index in indices.tolist()]

        super().__init__(shuffled(Table(len(source), load, Records(source)), shuffle))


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
