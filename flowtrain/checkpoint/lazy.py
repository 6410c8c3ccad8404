"""Arrays that are read only when they are needed, so that memory holds one at a time."""

import math
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np


class Lazy(NamedTuple):
    """An array of a known shape.

    Attributes:
        read: Returns the array, and keeps no reference to it.
        announce: Says that it will be read, for a source that reads small arrays together.
    """

    shape: tuple[int, ...]
    read: Callable[[], Any]
    announce: Callable[[], object] = lambda: None

    @staticmethod
    def of(array: Any) -> "Lazy":
        return Lazy(np.shape(array), lambda: array)

    def map(self, fn: Callable[[Any], Any], shape: tuple[int, ...] | None = None) -> "Lazy":
        """`fn` of this array. The result has `shape`, by default the same one."""
        return Lazy(self.shape if shape is None else shape, lambda: fn(self.read()), self.announce)


def joined(parts: list[Lazy], read: Callable[[], Any], shape: tuple[int, ...]) -> Lazy:
    """An array that `read` computes from `parts`."""
    return Lazy(shape, read, lambda: [part.announce() for part in parts])


class LazyDict(Mapping[str, Any]):
    """Reads an array each time that it is looked up. Look them up in its own order.

    That is the largest first. An array is in memory several times over while it is loaded, which
    does not raise the peak as long as most of the model is still to come.
    """

    def __init__(self, arrays: Mapping[str, Lazy]) -> None:
        self._arrays = dict(sorted(arrays.items(), key=lambda item: -math.prod(item[1].shape)))
        for array in self._arrays.values():
            array.announce()

    def __getitem__(self, name: str) -> Any:
        return self._arrays[name].read()

    def __contains__(self, name: object) -> bool:
        return name in self._arrays

    def __iter__(self) -> Iterator[str]:
        return iter(self._arrays)

    def __len__(self) -> int:
        return len(self._arrays)
