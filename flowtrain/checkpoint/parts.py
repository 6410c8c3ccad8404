"""Reading one part of a checkpoint a few arrays at a time, so that the host never holds it all."""

import math
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

from .checkpoint import Checkpoint
from .lazy import Lazy

Shapes = Mapping[str, tuple[int, ...]]
Read = Callable[[list[str]], dict[str, Any]]

_NUMBERS_READ_TOGETHER = 2**23


def lazy_arrays(checkpoint: Checkpoint, part: str) -> dict[str, Lazy]:
    shapes = {name: tuple(entry["shape"]) for name, entry in checkpoint.specs(part).items()}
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
