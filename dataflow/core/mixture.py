"""The node that mixes its inputs by a schedule, each going on where it was."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from .anchors import placed_rows
from .chunk import Anchor, Chunk, Cursor
from .combinators import BLOCK, Combined, Repeat, interleaved, nothing_to_draw
from .keys import Indices, fold
from .node import Context, Node, Place
from .schedule import FixedShares, Schedule

_PASSES_REMEMBERED = 8


class Mixture(Combined):
    """One endless mixture of the inputs, each repeated for ever, cut into passes of `size`.

    The schedule says which input gives each datapoint, and how many it has given before. That count
    is the datapoint's position in the repeated input, so indexed inputs need no state at all.

    An input that is a stream gets back to its count quickly only from an anchor. The anchors are
    this node's state, and are remembered from the end of one pass for the start of the next.
    """

    def __init__(
        self, parents: Sequence[Node], schedule: Schedule | FixedShares, size: int
    ) -> None:
        super().__init__(*(Repeat(parent, None) for parent in parents))
        self.schedule, self.size = schedule, size
        self.tag = f"mixture of {len(parents)}"
        self.finite, self.counted, self.endless = True, False, False
        self.indexed = all(parent.indexed for parent in self.parents)
        self.work = self._gather if self.indexed else None
        self.salt += 1
        self._pass_starts: dict[tuple[int, int, bool], list[Anchor | None]] = {}

    def count(self, ctx: Context) -> int:
        return self.size

    def segment(self, ctx: Context, number: int) -> tuple[Node, Context]:
        return self.parents[number], ctx.branch(number)._replace(pass_num=0)

    def _streamed(self, place: Place) -> tuple[int, Cursor]:
        number, cursor = self._located(place)
        return number, cursor._replace(anchor=self.state_after(place)[1][number])

    def _block(self, ctx: Context, drawn: int) -> tuple[int, Indices, Indices]:
        """Returns the start of the block that holds `drawn`, and its inputs and their positions."""
        before, after = self.schedule.span(drawn)
        offset = (drawn - sum(before)) // BLOCK * BLOCK
        start, sizes = sum(before) + offset, [b - a for a, b in zip(before, after, strict=True)]
        key = fold(ctx._replace(pass_num=0).key(self.salt), start)
        segments, places = interleaved(sizes, offset, key)
        return start, segments, places + np.array(before)[segments]

    def locate(self, ctx: Context, positions: Indices) -> tuple[Indices, Indices]:
        order = np.argsort(positions)
        drawn = positions[order] + ctx.pass_num * self.size
        found, done = np.empty((2, len(drawn)), np.int64), 0
        while done < len(drawn):
            start, segments, places = self._block(ctx, int(drawn[done]))
            end = int(np.searchsorted(drawn, start + len(segments)))
            found[:, order[done:end]] = np.stack([segments, places])[:, drawn[done:end] - start]
            done = end
        return found[0], found[1]

    def tasks(self, ctx: Context, cursor: Cursor, width: int) -> Iterator[Any]:
        known = self._pass_starts.get((ctx.seed, ctx.pass_num, ctx.full_batches))
        if known and cursor.anchor is None:
            # No datapoints, only the anchors: a resume near the pass's start must have them too.
            cursor = Cursor(cursor.position, self.labelled(0, (0, known)))
            yield Chunk(np.arange(0), [], anchor=cursor.anchor)
        yield from super().tasks(ctx, cursor, width)

    def produce(self, ctx: Context, state: Any, width: int) -> Iterator[tuple[Chunk, Any]]:
        position, known = state or (0, [None] * len(self.parents))
        anchors, inputs = list(known), {}
        self._remember(ctx, position, anchors)
        while position < self.size:
            positions = np.arange(position, min(position + width, self.size))
            rows = []
            for number, count in np.transpose(self.locate(ctx, positions)).tolist():
                if number not in inputs:
                    anchor = anchors[number]
                    cursor = Cursor(count, anchor if anchor and anchor[0] <= count else None)
                    inputs[number] = placed_rows(*self.segment(ctx, number), cursor)
                if (placed := next(inputs[number], None)) is None:
                    raise nothing_to_draw()
                rows.append(placed[0])
                anchors[number] = placed[1].anchor
            position += len(rows)
            self._remember(ctx, position, anchors)
            yield Chunk(positions, rows), (position, list(anchors))

    def _remember(self, ctx: Context, position: int, anchors: list[Anchor | None]) -> None:
        if position == self.size:
            recent = dict(list(self._pass_starts.items())[-_PASSES_REMEMBERED:])
            self._pass_starts = recent | {(ctx.seed, ctx.pass_num + 1, ctx.full_batches): anchors}
