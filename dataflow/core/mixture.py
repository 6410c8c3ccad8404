"""The nodes that mix several inputs at random, by weights that are fixed or that change."""

import bisect
import heapq
import math
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from .chunk import START, Anchor, Chunk, Cursor
from .combinators import PASSES_REMEMBERED, Combined, Repeat, Window, empty_input_error
from .keys import Indices, fold_in, split_key
from .node import Context, Node, Place, rows_with_cursors

BLOCK = 1024  # positions of a mixture that are planned together

Weight = float | Callable[[int], float]
Counts = tuple[int, ...]
Block = tuple[int, Indices, Indices]
"""Where a block starts, and for each of its datapoints the input and the position in there."""

_SHORTEST, _PER_DOUBLING = 64, 1024
_BLOCKS_KEPT = 16  # for the threads that read ahead


def plan_interleaving(sizes: Sequence[int], start: int, key: int) -> tuple[Indices, Indices]:
    """Plans the block from `start` on of a random merge of inputs that have the given sizes.

    Returns, for each position of the block, its input and its position in that input.
    """
    end = min(start + BLOCK, sum(sizes))
    before, after = _counts_at(sizes, start), _counts_at(sizes, end)
    order = np.argsort(split_key(key, np.arange(end - start)))
    grouped = np.repeat(np.arange(len(sizes)), after - before)
    segments, places = grouped[order], np.empty_like(grouped)
    ranks = np.arange(len(grouped)) - np.searchsorted(grouped, grouped)  # within each input
    places[np.argsort(segments, kind="stable")] = before[grouped] + ranks
    return segments, places


def _counts_at(sizes: Sequence[int], position: int) -> Indices:
    """How many datapoints each input has given by `position`, the start of a block."""
    taken, rest = [], sum(sizes)
    for size in sizes:
        taken.append(share := position * size // rest if size else 0)
        position, rest = position - share, rest - size
    return np.array(taken)


class _Planned(Combined):
    """Finds positions in blocks. A block's plan takes a step for each input, so it is kept."""

    _recent: Sequence[tuple[int, Block]] = ()  # each with its pass's key

    def _plan(self, ctx: Context, position: int) -> Block:
        """Plans the block that holds `position`."""
        raise NotImplementedError

    def _block(self, ctx: Context, position: int) -> Block:
        key = ctx.key(self.salt)
        for known, block in self._recent:
            if known == key and 0 <= position - block[0] < len(block[1]):
                return block
        block = self._plan(ctx, position)
        self._recent = [(key, block), *self._recent][:_BLOCKS_KEPT]
        return block

    def locate(self, ctx: Context, positions: Indices) -> tuple[Indices, Indices]:
        order = np.argsort(positions)
        rising = positions[order]
        found, done = np.empty((2, len(rising)), np.int64), 0
        while done < len(rising):
            start, segments, places = self._block(ctx, int(rising[done]))
            end = int(np.searchsorted(rising, start + len(segments)))
            offsets = rising[done:end] - start
            found[:, order[done:end]] = segments[offsets], places[offsets]
            done = end
        return found[0], found[1]


class Interleave(_Planned):
    """Merges one pass of each input in a random order, keeping the order within each input.

    The output is planned in blocks of `BLOCK` positions, and each input gets its proportional share
    of each block. Finding a position therefore takes the plan of one block, not of the whole pass.
    """

    def __init__(self, windows: Sequence[Window]) -> None:
        super().__init__(*windows)
        self.sizes = [window.size for window in windows]
        self._total = sum(self.sizes)
        self.tag = f"interleave of {self.sizes}"
        self.salt += 1

    def count(self, ctx: Context) -> int:
        return self._total

    def segment(self, ctx: Context, number: int) -> tuple[Node, Context]:
        return self.parents[number], ctx.branch(number)

    def _plan(self, ctx: Context, position: int) -> Block:
        number = position // BLOCK
        key = fold_in(ctx.key(self.salt), number)
        return number * BLOCK, *plan_interleaving(self.sizes, number * BLOCK, key)

    def produce(self, ctx: Context, state: Any, width: int) -> Iterator[tuple[Chunk, Any]]:
        """The saved state is the position, and a cursor into each input."""
        first, saved = state or (0, [START] * len(self.parents))
        cursors, inputs = list(map(tuple, saved)), {}
        for start in range(first, self._total, width):
            positions = np.arange(start, min(start + width, self._total))
            rows = []
            for number in self.locate(ctx, positions)[0].tolist():
                if number not in inputs:
                    cursor = Cursor(*cursors[number])
                    inputs[number] = rows_with_cursors(*self.segment(ctx, number), cursor)
                row, cursor = next(inputs[number])
                rows.append(row)
                cursors[number] = tuple(cursor)
            yield Chunk(positions, rows), (start + len(rows), list(cursors))

    def _segment_by_state(self, place: Place) -> tuple[int, Cursor]:
        number, _ = self._segment_by_index(place)
        return number, Cursor(*self.state_after(place)[1][number])


class FixedShares:
    """A schedule whose spans are all alike: each input gives its share of each."""

    def __init__(self, shares: Sequence[int]) -> None:
        self._shares = shares

    def span(self, drawn: int) -> tuple[Counts, Counts]:
        done = drawn // sum(self._shares)
        return tuple(done * x for x in self._shares), tuple((done + 1) * x for x in self._shares)


class Schedule:
    """Cuts the endless output into spans, over each of which the weights are held still.

    A span is 64 datapoints long, or a thousandth of those before it if that is more. Finding the
    span of the billionth datapoint thus takes some 22,000 calls of each function, not a billion. A
    span ends early at the very datapoint where a weight becomes 0 or stops being 0.

    Each span is divided in whole numbers. The error of rounding is carried into the next, so
    even a tiny weight gets its share in the end. The spans are cached, and depend on nothing but
    the weights.
    """

    def __init__(self, weights: Sequence[Weight]) -> None:
        self._weights = weights
        self._starts, self._counts = [0], [(0,) * len(weights)]
        self._carried = [0.0] * len(weights)
        self._lock = threading.Lock()
        self.span(0)  # so that a wrong weight fails at once

    def __reduce__(self) -> tuple[Any, ...]:
        return Schedule, (self._weights,)

    def span(self, drawn: int) -> tuple[Counts, Counts]:
        """The inputs' counts at the start and at the end of the span that holds `drawn`."""
        with self._lock:
            while self._starts[-1] <= drawn:
                self._extend()
            number = bisect.bisect_right(self._starts, drawn)
            return self._counts[number - 1], self._counts[number]

    def _weights_at(self, drawn: int) -> list[float]:
        values = [weight(drawn) if callable(weight) else weight for weight in self._weights]
        try:
            return [float(value) for value in values]
        except (TypeError, ValueError):
            raise TypeError(
                f"Each weight must be one number, but after {drawn:,} datapoints they are {values}."
            ) from None

    def _extend(self) -> None:
        start = self._starts[-1]
        weights = self._weights_at(start)
        if not all(math.isfinite(weight) and weight >= 0 for weight in weights) or not any(weights):
            raise ValueError(
                f"Weights must be finite, at least 0 and not all 0, but after {start:,} datapoints "
                f"they are {weights}. np.interp holds a ramp still beyond its ends."
            )
        used = [weight > 0 for weight in weights]

        def has_switched(offset: int) -> bool:
            return [weight > 0 for weight in self._weights_at(start + offset)] != used

        size = max(_SHORTEST, start // _PER_DOUBLING)
        if has_switched(size - 1):
            size = bisect.bisect_left(range(size - 1), True, 1, key=has_switched)

        total = sum(weights)
        due = [
            carried + size * w / total for carried, w in zip(self._carried, weights, strict=True)
        ]
        shares = _rounded(due, used, size)
        self._carried = [x - share for x, share in zip(due, shares, strict=True)]
        self._counts.append(tuple(map(sum, zip(self._counts[-1], shares, strict=True))))
        self._starts.append(start + size)


def _rounded(due: Sequence[float], used: Sequence[bool], total: int) -> list[int]:
    """Whole numbers near `due` that add up to `total`. Those that are not `used` are 0."""
    shares = [max(0, math.floor(x)) if is_used else 0 for x, is_used in zip(due, used, strict=True)]
    missing = total - sum(shares)
    step = 1 if missing > 0 else -1
    # Each unit goes to the input that is owed the most, or comes from the one owed the least.
    queue = [(step * (shares[i] - due[i]), i) for i, is_used in enumerate(used) if is_used]
    heapq.heapify(queue)
    while missing:
        _, i = heapq.heappop(queue)
        if shares[i] + step >= 0:
            shares[i], missing = shares[i] + step, missing - step
            heapq.heappush(queue, (step * (shares[i] - due[i]), i))
    return shares


class Mixture(_Planned):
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

    def _segment_by_state(self, place: Place) -> tuple[int, Cursor]:
        number, cursor = self._segment_by_index(place)
        return number, cursor._replace(anchor=self.state_after(place)[1][number])

    def _plan(self, ctx: Context, position: int) -> Block:
        earlier = ctx.pass_num * self.size  # blocks take no notice of passes
        before, after = self.schedule.span(earlier + position)
        offset = (earlier + position - sum(before)) // BLOCK * BLOCK
        start, sizes = sum(before) + offset, [b - a for a, b in zip(before, after, strict=True)]
        key = fold_in(ctx._replace(pass_num=0).key(self.salt), start)
        segments, places = plan_interleaving(sizes, offset, key)
        return start - earlier, segments, places + np.array(before)[segments]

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
                    inputs[number] = rows_with_cursors(*self.segment(ctx, number), cursor)
                if (placed := next(inputs[number], None)) is None:
                    raise empty_input_error()
                rows.append(placed[0])
                anchors[number] = placed[1].anchor
            position += len(rows)
            self._remember(ctx, position, anchors)
            yield Chunk(positions, rows), (position, list(anchors))

    def _remember(self, ctx: Context, position: int, anchors: list[Anchor | None]) -> None:
        if position == self.size:
            recent = dict(list(self._pass_starts.items())[-PASSES_REMEMBERED:])
            self._pass_starts = recent | {(ctx.seed, ctx.pass_num + 1, ctx.full_batches): anchors}
