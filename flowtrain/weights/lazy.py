"""Arrays that are read only when they are needed, so that memory holds one at a time."""

import math
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from ..checkpoint.checkpoint import Checkpoint

Shapes = Mapping[str, tuple[int, ...]]
Read = Callable[[list[str]], dict[str, Any]]
_NUMBERS_READ_TOGETHER = 2**23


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


def lazy_arrays(checkpoint: Checkpoint, part: str) -> dict[str, Lazy]:
    shapes = {name: saved.shape for name, saved in checkpoint.shapes(part).items()}
    return read_in_groups(shapes, lambda names: checkpoint.read(part, only=names))


def read_in_groups(shapes: Shapes, read: Read) -> dict[str, Lazy]:
    """Arrays of these shapes, of which `read(names)` returns some."""
    return _Part(shapes, read).arrays()


class _Part:
    """Each call to Orbax is slow, so small arrays are read several a call."""

    def __init__(self, shapes: Shapes, read: Read) -> None:
        self._shapes, self._read = shapes, read
        self._announced: dict[str, None] = {}
        self._ahead: dict[str, Any] = {}

    def arrays(self) -> dict[str, Lazy]:
        return {
            name: Lazy(shape, partial(self._take, name), partial(self._announced.setdefault, name))
            for name, shape in self._shapes.items()
        }

    def _take(self, name: str) -> Any:
        self._announced.pop(name, None)
        if name not in self._ahead:
            names, room = [name], _NUMBERS_READ_TOGETHER - math.prod(self._shapes[name])
            for other in self._announced:
                if (room := room - math.prod(self._shapes[other])) < 0:
                    break
                names.append(other)
            self._ahead = self._read(names)
        return self._ahead.pop(name)
