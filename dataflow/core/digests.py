"""Digests of a source's content, which are cheap and the same in every launch.

A digest's key says what it covers, and only digests with the same key are comparable. So an array
that is hashed whole in memory, but only sampled on disk, is still recognised by its sample.
"""

import contextlib
import dataclasses
import hashlib
import math
import mmap
import os
import random
import time
from collections.abc import Iterator, Mapping, Set
from typing import Any

import numpy as np

from . import datapoints
from .origins import Arrays, Files, Items, Origin, Records

_WHOLE_BYTES = 1 << 27  # of arrays in memory
_SAMPLE_BYTES = 1 << 22  # of each array
_FROM_MEMORY, _FROM_DISK, _FROM_USER = 1024, 32, 12  # positions to sample
_USER_SECONDS = 0.75


def digests(origin: Origin | None, sources: int, load_items: bool) -> dict[str, str]:
    """Digests one of a pipeline's `sources`, which share the budget of bytes and time."""
    match origin:
        case Arrays(columns):
            return _of_arrays(datapoints.fields(columns), _WHOLE_BYTES // sources)
        case Items(items) if type(items) in (list, tuple, range, np.ndarray) and _in_memory(items):
            count = max(_FROM_DISK, _FROM_MEMORY // sources)
            return {f"{count} items": _digest([_plain(x) for x in sample(items, count)])}
        case Items(items) if load_items:
            return _of_user_items(items, _USER_SECONDS / sources)
        case Records(records):
            return {"records": _digest([_plain(x) for x in sample(records, _FROM_DISK)])}
        case Files(paths, labels, _, masks, fields):
            of_masks = _of_files(masks, None) if masks else {}
            columns = {
                name: _digest([_plain(x) for x in sample(column, _FROM_MEMORY)])
                for name, column in (fields or {}).items()
            }
            return {
                **_of_files(paths, labels),
                **{f"mask {key}": digest for key, digest in of_masks.items()},
                **_covering("fields", columns),
            }
    return {}


def _positions(size: int, count: int) -> list[int]:
    """At most `count` evenly spread positions, including the first and the last."""
    count = min(size, count)
    return [number * (size - 1) // max(count - 1, 1) for number in range(count)]


def sample(items: Any, count: int) -> list[Any]:
    """At most `count` evenly spread items."""
    return [items[position] for position in _positions(len(items), count)]


def _digest(plain: Any) -> str:
    return hashlib.sha256(ascii(plain).encode()).hexdigest()[:16]


def _plain(value: Any, depth: int = 6) -> Any:
    """Reduces a value to builtins whose repr is repeatable, sampling it if it is large.

    A path is reduced to its last part, since a folder may be moved. An unknown object gives None.
    """
    if value is None or type(value) in (int, float, bool):
        return value
    if isinstance(value, str | os.PathLike):
        return os.fsdecode(value).rstrip("/").rpartition("/")[2][:4096]
    if isinstance(value, bytes):
        return len(value), hashlib.sha256(value[len(value) // 2 :][:4096]).hexdigest()
    if not depth:
        return None
    if isinstance(value, np.ndarray | np.generic):
        start = max(value.size // 2 - 2048, 0)
        return value.shape, _hash_array(np.asarray(value).flat[start : start + 4096], depth - 1)
    if isinstance(value, list | tuple):
        return len(value), [_plain(item, depth - 1) for item in sample(value, 32)]
    if isinstance(value, Mapping):
        return sorted(ascii(_plain(item, depth - 1)) for item in value.items())
    if isinstance(value, Set):
        return sorted(ascii(_plain(item, depth - 1)) for item in value)
    if dataclasses.is_dataclass(value):
        values = [getattr(value, field.name, None) for field in dataclasses.fields(value)]
        return _plain(values, depth)
    return None


def _hash_array(array: Any, depth: int = 6) -> str:
    if array.dtype.names:  # field by field, because the padding between them is arbitrary
        return _digest([_hash_array(array[name], depth) for name in array.dtype.names])
    if array.dtype.kind in "OSUT":
        return _digest([_plain(x, depth) for x in sample(array.ravel(), _FROM_MEMORY)])
    if array.dtype.char in "gG":  # a long double has padding too
        array = array.astype(np.complex128)
    return hashlib.sha256(np.ascontiguousarray(array).ravel().view(np.uint8).data).hexdigest()[:16]


def _in_memory(value: Any) -> bool:
    while isinstance(value, np.ndarray):
        value = value.base
    return not isinstance(value, mmap.mmap)


def _covering(method: str, fields: Mapping[Any, Any]) -> dict[str, str]:
    """One digest of some fields, under a key that depends on which fields they are."""
    pairs = sorted((ascii(_plain(path)), ascii(value)) for path, value in fields.items())
    return {f"{method} {_digest([path for path, _ in pairs])}": _digest(pairs)} if pairs else {}


def _of_arrays(columns: Mapping[Any, Any], budget: int) -> dict[str, str]:
    """Samples every column, and also hashes those in memory whole, the smallest first."""
    row_bytes = {
        path: math.prod(column.shape[1:]) * column.dtype.itemsize
        for path, column in columns.items()
    }
    samples, whole = {}, {}
    for path in sorted(columns, key=lambda path: (row_bytes[path], ascii(_plain(path)))):
        column, size = columns[path], columns[path].shape[0]
        count = max(1, min(_FROM_DISK, _SAMPLE_BYTES // max(row_bytes[path], 1)))
        samples[path] = _hash_array(column[np.array(_positions(size, count), np.int64)])
        budget -= size * row_bytes[path]
        if budget >= 0 and isinstance(column, np.ndarray) and _in_memory(column):
            whole[path] = _hash_array(column)
    return {"rows": _digest(sorted(samples.values())), **_covering("whole", whole)}


def _of_files(paths: Any, labels: Any) -> dict[str, str]:
    found = {"names": _digest([_plain(path) for path in sample(paths, _FROM_MEMORY)])}
    if labels is not None:
        found["labels"] = _hash_array(labels)
    with contextlib.suppress(OSError):  # the read that needs the file reports it
        found["files"] = _digest([_of_file(path) for path in sample(paths, _FROM_DISK)])
    return found


def _of_file(path: str) -> tuple[int, str]:
    with open(path, "rb") as file:
        return os.path.getsize(path), hashlib.sha256(file.read(1 << 16)).hexdigest()


def _of_user_items(items: Any, seconds: float) -> dict[str, str]:
    """Loads a few items several times, and digests the fields that never vary.

    `__getitem__` may augment at random. If it is slow or raises an error, there is no digest.
    """
    positions = _positions(len(items), _FROM_USER)
    seen: dict[Any, dict[int, set[str]]] = {}
    deadline = time.monotonic() + seconds
    with _random_state_kept(items):
        for position in positions * math.ceil(3 * _FROM_USER / max(len(positions), 1)):
            try:
                fields = datapoints.fields(items[position])
            except Exception:  # the read that needs the item reports it
                return {}
            if time.monotonic() > deadline:
                return {}
            for path, value in fields.items():
                seen.setdefault(path, {}).setdefault(position, set()).add(_digest(_plain(value)))
    steady = {
        path: list(values.values())
        for path, values in seen.items()
        if len(values) == len(positions) and all(len(one) == 1 for one in values.values())
    }
    return _covering("fields", steady)


@contextlib.contextmanager
def _random_state_kept(owner: Any) -> Iterator[None]:
    """Rewinds the global generators and those that `owner` holds, so later draws do not change."""
    with contextlib.ExitStack() as stack:
        stack.callback(random.setstate, random.getstate())
        stack.callback(np.random.set_state, np.random.get_state())
        for value in _held(owner, depth=4):
            if isinstance(value, np.random.Generator):
                stack.callback(setattr, value.bit_generator, "state", value.bit_generator.state)
            elif isinstance(value, np.random.RandomState):
                stack.callback(value.set_state, value.get_state(legacy=False))
            elif type(value) is random.Random:
                stack.callback(value.setstate, value.getstate())
        yield


def _held(owner: Any, depth: int) -> Iterator[Any]:
    """Yields the attributes of `owner` and the items of its short lists, and theirs in turn."""
    listed = isinstance(owner, list | tuple)
    values = owner if listed else getattr(owner, "__dict__", {}).values()
    for value in list(values) if depth and len(values) <= 64 else ():
        yield value
        yield from _held(value, depth - 1)
