"""Checksums of values that are the same in every launch. Checkpoints and caches store them."""

import dataclasses
import hashlib
import os
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np


def checksum(values: Iterable[Any]) -> str:
    """The same in every launch. An object of an unknown type counts only by its type."""
    digest = hashlib.sha256()
    for value in values:
        for part in _parts(value):
            digest.update(b"%d:" % len(part))
            digest.update(part)
    return digest.hexdigest()[:32]


def _parts(value: Any) -> Iterator[bytes]:
    if isinstance(value, str | os.PathLike):
        yield os.fsdecode(value).encode(errors="surrogatepass")
    elif isinstance(value, bytes):
        yield value
    elif value is None or isinstance(value, int | float):
        yield repr(value).encode()
    elif isinstance(value, Mapping):
        yield from _parts(sorted(value.items(), key=lambda item: str(item[0])))
    elif isinstance(value, list | tuple):
        yield b"[%d" % len(value)
        if set(map(type, value)) <= {int, float}:
            yield repr(list(value)).encode()
        else:
            for item in value:
                yield from _parts(item)
    elif hasattr(value, "__array__") or hasattr(value, "__array_interface__"):
        array = np.asarray(value)
        yield repr(array.shape).encode()
        yield from _parts(array.tobytes() if array.dtype.kind in "biuf" else array.ravel().tolist())
    elif dataclasses.is_dataclass(value):
        yield from _parts([getattr(value, field.name) for field in dataclasses.fields(value)])
    else:
        yield type(value).__name__.encode()


def evenly_spaced(items: Any, count: int) -> list[Any]:
    """At most `count` items, including the first and the last."""
    size, count = len(items), min(len(items), count)
    return [items[number * (size - 1) // max(count - 1, 1)] for number in range(count)]
