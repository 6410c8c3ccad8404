"""Chunks, the groups of datapoints that nodes exchange, and cursors, which mark where to resume."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from . import datapoints
from .keys import Indices

Anchor = tuple[int, Any]
"""A position in a stream and its saved state there, from which it can resume without replay."""


@dataclass(slots=True)
class Chunk:
    """A few datapoints that travel through the pipeline together, to save Python overhead.

    A chunk is not a batch: how datapoints are grouped into chunks never changes the data.

    Attributes:
        positions: Each datapoint's position in the pass.
        data: A list of datapoints or, if `stacked`, one datapoint whose fields have a leading axis.
        stacked: Whether `data` is stacked. Arrays stay stacked from the source to the batch where
            possible, which avoids splitting and joining them.
        anchor: The latest state that a stream saved within this chunk, if any.
    """

    positions: Indices
    data: Any
    stacked: bool = False
    anchor: Anchor | None = None

    def __len__(self) -> int:
        return len(self.positions)

    def rows(self) -> list[Any]:
        """Returns the datapoints as a list, whether or not they are stacked."""
        return datapoints.unstack(self.data, len(self)) if self.stacked else list(self.data)

    def at(self, positions: Indices, anchor: Anchor | None = None) -> "Chunk":
        """Returns a chunk with the same data at other positions."""
        return Chunk(positions, self.data, self.stacked, anchor)

    def with_data(self, data: Any, stacked: bool = False) -> "Chunk":
        """Returns a chunk with other data at the same positions."""
        return Chunk(self.positions, data, stacked, self.anchor)

    def without_none(self) -> "Chunk":
        """Drops the datapoints that are None. The others keep their positions."""
        kept = [i for i, row in enumerate(self.data) if row is not None]
        return Chunk(self.positions[kept], [self.data[i] for i in kept], False, self.anchor)

    def split(self, count: int) -> tuple["Chunk", "Chunk"]:
        """Returns the first `count` datapoints and the rest. The last nonempty part is anchored."""
        head, tail = self._part(slice(count)), self._part(slice(count, None))
        last = tail if len(tail) else head
        last.anchor = self.anchor
        return head, tail

    def _part(self, part: slice) -> "Chunk":
        data = datapoints.take(self.data, part) if self.stacked else self.data[part]
        return Chunk(self.positions[part], data, self.stacked)


def join(chunks: Sequence[Chunk]) -> Chunk:
    """Concatenates chunks, keeping the last anchor among them."""
    if len(chunks) == 1:
        return chunks[0]
    anchors = [chunk.anchor for chunk in chunks if chunk.anchor]
    positions = np.concatenate([chunk.positions for chunk in chunks])
    rows = [row for chunk in chunks for row in chunk.rows()]
    return Chunk(positions, rows, False, anchors[-1] if anchors else None)


class Cursor(NamedTuple):
    """Where to continue reading in a pass. Checkpoints store it.

    Attributes:
        position: Reading gives the datapoints at this position and later.
        anchor: The latest saved state of a stream, at or before `position`, if there is one.
    """

    position: int = 0
    anchor: Anchor | None = None

    def after(self, chunk: Chunk) -> "Cursor":
        """Returns the cursor from which to continue once `chunk` has been consumed."""
        position = int(chunk.positions[-1]) + 1 if len(chunk) else self.position
        return Cursor(position, chunk.anchor or self.anchor)


START = Cursor()
