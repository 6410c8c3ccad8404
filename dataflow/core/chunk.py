"""What moves between stages: a few datapoints at a time, and where they stand in the pass."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from . import datapoints
from .keys import Indices

Anchor = tuple[int, Any]
"""A stream's position and the state from which it can go on there without replay."""


@dataclass(slots=True)
class Chunk:
    """Datapoints, as a list or, where the source had them so, already stacked."""

    positions: Indices
    data: Any
    stacked: bool = False
    anchor: Anchor | None = None

    def __len__(self) -> int:
        return len(self.positions)

    def rows(self) -> list[Any]:
        return datapoints.unstack(self.data, len(self)) if self.stacked else list(self.data)

    def at(self, positions: Indices, anchor: Anchor | None = None) -> "Chunk":
        return Chunk(positions, self.data, self.stacked, anchor)

    def holding(self, data: Any, stacked: bool = False) -> "Chunk":
        return Chunk(self.positions, data, stacked, self.anchor)

    def without_none(self) -> "Chunk":
        kept = [i for i, row in enumerate(self.data) if row is not None]
        return Chunk(self.positions[kept], [self.data[i] for i in kept], False, self.anchor)

    def split(self, count: int) -> tuple["Chunk", "Chunk"]:
        """The first `count` datapoints and the rest. The anchor stays with the chunk's end."""
        head, tail = self._part(slice(count)), self._part(slice(count, None))
        (tail if len(tail) else head).anchor = self.anchor
        return head, tail

    def _part(self, part: slice) -> "Chunk":
        data = datapoints.take(self.data, part) if self.stacked else self.data[part]
        return Chunk(self.positions[part], data, self.stacked)


def join(chunks: Sequence[Chunk]) -> Chunk:
    if len(chunks) == 1:
        return chunks[0]
    anchors = [chunk.anchor for chunk in chunks if chunk.anchor]
    positions = np.concatenate([chunk.positions for chunk in chunks])
    rows = [row for chunk in chunks for row in chunk.rows()]
    return Chunk(positions, rows, False, anchors[-1] if anchors else None)


class Cursor(NamedTuple):
    """A place in a pass: reading from it gives the datapoints at `position` and beyond."""

    position: int = 0
    anchor: Anchor | None = None

    def after(self, chunk: Chunk) -> "Cursor":
        position = int(chunk.positions[-1]) + 1 if len(chunk) else self.position
        return Cursor(position, chunk.anchor or self.anchor)


START = Cursor()
