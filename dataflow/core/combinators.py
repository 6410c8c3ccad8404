"""The nodes that combine several inputs, or several passes of one input.

Each has random access if all its inputs have it and are finite. Otherwise it reads them in order,
as a stream. Both ways give the same data.
"""

import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from .chunk import START, Chunk, Cursor
from .keys import Indices
from .node import Anchored, Context, Node, Place, Stream, in_chunks, rows_with_cursors

PASSES_REMEMBERED = 8


class Combined(Anchored):
    """The base of nodes that take each datapoint, unchanged, from one of several segments.

    A segment is one pass of one input. For example, `Concat` has a segment for each input, and
    `Repeat` has one for each repetition. Subclasses define `segment` and `locate` for random
    access, and `produce` for reading in order.
    """

    repeats_for_ever = False  # whether the segments never run out

    def __init__(self, *parents: Node) -> None:
        super().__init__(*parents)
        self.indexed = all(parent.indexed and parent.finite for parent in parents)
        self.work = self._gather if self.indexed else None

    def locate(self, ctx: Context, positions: Indices) -> tuple[Indices, Indices]:
        """Returns, for each position, the number of its segment and its position in there."""
        raise NotImplementedError

    def segment(self, ctx: Context, number: int) -> tuple[Node, Context]:
        """Returns the input node of segment `number`, and the context to read it with."""
        raise NotImplementedError

    def _gather(self, ctx: Context, positions: Indices) -> Chunk:
        """Fetches each position from its segment, and returns the datapoints in the order asked."""
        segments, places = self.locate(ctx, positions)
        numbers = sorted(set(segments.tolist()))
        if len(numbers) == 1:
            node, inner = self.segment(ctx, numbers[0])
            return node.fetch(inner, places).at(positions)
        rows: list[Any] = [None] * len(positions)
        for number in numbers:
            (where,) = np.nonzero(segments == number)
            node, inner = self.segment(ctx, number)
            for index, row in zip(where, node.fetch(inner, places[where]).rows(), strict=True):
                rows[index] = row
        return Chunk(positions, rows)

    def made_from(self, place: Place) -> list[Place]:
        number, (after, anchor) = (
            self._segment_by_index(place) if self.indexed else self._segment_by_state(place)
        )
        return [Place(*self.segment(place.ctx, number), after - 1, place.row, anchor)]

    def _segment_by_index(self, place: Place) -> tuple[int, Cursor]:
        """A datapoint's segment, and the cursor after it in there."""
        number, index = (int(x[0]) for x in self.locate(place.ctx, np.array([place.position])))
        return number, Cursor(index + 1)

    def _segment_by_state(self, place: Place) -> tuple[int, Cursor]:
        """The same from the stream's state, which by default ends with those two."""
        *_, number, cursor = self.state_after(place)
        return number, Cursor(*cursor)

    def _read_in_turn(
        self, ctx: Context, numbers: Callable[[int], Iterable[int]], state: Any, width: int
    ) -> Iterator[tuple[Chunk, Any]]:
        """Reads the segments `numbers(first)` one after another, as `produce` does.

        The saved state is the number of the current segment and a cursor into it.
        """
        first, cursor = (state[0], Cursor(*state[1])) if state else (0, START)
        for number in numbers(first):
            node, inner = self.segment(ctx, number)
            for chunk in node.read(inner, cursor, width):
                cursor = cursor.after(chunk)
                yield chunk, (number, tuple(cursor))
            if not cursor.position and self.repeats_for_ever:
                return  # the input is empty, so repeating it would loop for ever
            cursor = START


class Concat(Combined):
    """One pass of each input, one after another."""

    def __init__(self, *parents: Node) -> None:
        super().__init__(*parents)
        self.shareable = all(parent.shareable for parent in parents)
        self.endless = any(parent.endless for parent in parents)
        self.reshuffled = False
        self._starts: dict[bool, Indices] = {}

    def _starts_and_end(self, ctx: Context) -> Indices:
        """They are kept for random access. A user's stream may change its length."""
        if ctx.full_batches not in self._starts or not self.indexed:
            counts = [parent.count(ctx) for parent in self.parents]
            self._starts[ctx.full_batches] = np.cumsum([0, *counts])
        return self._starts[ctx.full_batches]

    def count(self, ctx: Context) -> int:
        return int(self._starts_and_end(ctx)[-1])

    def segment(self, ctx: Context, number: int) -> tuple[Node, Context]:
        return self.parents[number], ctx.branch(number)

    def locate(self, ctx: Context, positions: Indices) -> tuple[Indices, Indices]:
        starts = self._starts_and_end(ctx)
        segments = np.searchsorted(starts, positions, side="right") - 1
        return segments, positions - starts[segments]

    def produce(self, ctx: Context, state: Any, width: int) -> Iterator[tuple[Chunk, Any]]:
        return self._read_in_turn(ctx, lambda first: range(first, len(self.parents)), state, width)


class Repeat(Combined):
    """Joins `times` passes of the input into one pass, which is endless if `times` is None."""

    def __init__(self, parent: Node, times: int | None) -> None:
        super().__init__(parent)
        self.times, self.shareable = times, parent.shareable
        self.finite &= times is not None
        self.repeats_for_ever = times is None
        self.endless |= self.repeats_for_ever

    def count(self, ctx: Context) -> int:
        return (self.times or 0) * self.parents[0].count(ctx)

    def tasks(self, ctx: Context, cursor: Cursor, width: int) -> Iterator[Any]:
        empty = self.indexed and not self.parents[0].count(ctx)
        return iter(()) if empty else super().tasks(ctx, cursor, width)

    def segment(self, ctx: Context, number: int) -> tuple[Node, Context]:
        return self.parents[0], ctx._replace(pass_num=ctx.pass_num * (self.times or 1) + number)

    def locate(self, ctx: Context, positions: Indices) -> tuple[Indices, Indices]:
        if not (length := self.parents[0].count(ctx)):
            raise empty_input_error()
        return np.divmod(positions, length)

    def produce(self, ctx: Context, state: Any, width: int) -> Iterator[tuple[Chunk, Any]]:
        return self._read_in_turn(
            ctx, lambda first: range(first, self.times or 1 << 62), state, width
        )


class Window(Combined):
    """Cuts the input, repeated for ever, into consecutive passes of `size` datapoints.

    If the input's length is unknown, so is the place where a later pass begins. That is found by
    reading from the start, unless the pass before has noted it.
    """

    def __init__(self, parent: Node, size: int) -> None:
        super().__init__(parent)
        self.size, self.shareable = size, parent.shareable
        self.finite, self.counted, self.endless = True, False, False
        self.tag = f"window of {size}"
        self._starts: dict[tuple[int, int, bool], list[Any]] = {}  # of the latest few passes
        self._open: dict[Context, Iterator[tuple[Any, int, Cursor]]] = {}  # for the next pass

    def count(self, ctx: Context) -> int:
        return self.size

    def segment(self, ctx: Context, number: int) -> tuple[Node, Context]:
        return self.parents[0], ctx._replace(pass_num=number)

    def locate(self, ctx: Context, positions: Indices) -> tuple[Indices, Indices]:
        if not (length := self.parents[0].count(ctx)):
            raise empty_input_error()
        return np.divmod(positions + ctx.pass_num * self.size, length)

    def produce(self, ctx: Context, state: Any, width: int) -> Iterator[tuple[Chunk, Any]]:
        """The saved state is how many datapoints were given, and the place in the input."""
        given, *place = state or (0,)
        rest = (None if state else self._open.pop(ctx, None)) or self._read_for_ever(ctx, place)
        placed = itertools.islice(rest, self.size - given)
        if given == self.size:
            self._note_end(ctx, place, None)
        while group := list(itertools.islice(placed, width)):
            given += len(group)
            _, number, cursor = group[-1]
            if given == self.size:
                self._note_end(ctx, [number, cursor], rest)
            rows = [row for row, _, _ in group]
            yield Chunk(np.arange(len(rows)), rows), (given, number, tuple(cursor))

    def _note_end(self, ctx: Context, place: list[Any], rest: Iterator[Any] | None) -> None:
        """Lets the next pass go on from here, where it would otherwise replay all before it."""
        if not self.parents[0].finite:
            recent = dict(list(self._starts.items())[-PASSES_REMEMBERED:])
            self._starts = recent | {(ctx.seed, ctx.pass_num + 1, ctx.full_batches): place}
            self._open = {ctx._replace(pass_num=ctx.pass_num + 1): rest} if rest else {}

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_open": {}}

    def _read_for_ever(self, ctx: Context, place: list[Any]) -> Iterator[tuple[Any, int, Cursor]]:
        """Yields the input's datapoints for ever, each with its pass and the cursor after it."""
        parent, before = self.parents[0], ctx.pass_num * self.size
        if place := place or self._starts.get((ctx.seed, ctx.pass_num, ctx.full_batches), []):
            return self._read_from(ctx, place[0], Cursor(*place[1]))
        first = 0
        if parent.finite and before:
            first, before = (int(x[0]) for x in self.locate(ctx, np.zeros(1, np.int64)))
        if parent.dense and (parent.finite or parent.endless):
            return self._read_from(ctx, first, Cursor(before))
        return itertools.islice(self._read_from(ctx, first, START), before, None)

    def _read_from(
        self, ctx: Context, first: int, cursor: Cursor
    ) -> Iterator[tuple[Any, int, Cursor]]:
        for number in itertools.count(first):
            empty = not cursor.position
            for row, after in rows_with_cursors(*self.segment(ctx, number), cursor):
                empty = False
                yield row, number, after
            if empty:
                raise empty_input_error()
            cursor = START


def empty_input_error() -> ValueError:
    return ValueError("Cannot draw a fixed number of datapoints from an empty dataflow.")


class Zip(Stream):
    """Reads its inputs side by side until the shortest ends, and calls `merge` on each group."""

    def __init__(self, parents: Sequence[Node], merge: Callable[[Sequence[Any]], Any]) -> None:
        super().__init__(*parents)
        self.merge = merge
        self.indexed = all(parent.indexed and parent.finite for parent in parents)
        self.work = self._work if self.indexed else None

    def count(self, ctx: Context) -> int:
        return min(parent.count(ctx) for parent in self.parents)

    def _work(self, ctx: Context, positions: Indices) -> Chunk:
        inputs = [p.fetch(ctx.branch(i), positions).rows() for i, p in enumerate(self.parents)]
        return Chunk(positions, [self.merge(rows) for rows in zip(*inputs, strict=True)])

    def produce(self, ctx: Context, state: Any, width: int) -> Iterator[tuple[Chunk, Any]]:
        inputs = [parent.rows(ctx.branch(i)) for i, parent in enumerate(self.parents)]
        return in_chunks(map(self.merge, zip(*inputs, strict=False)), width)

    def made_from(self, place: Place) -> list[Place]:
        _, ctx, position, row, _ = place
        return [parent.nth(ctx.branch(i), position, row) for i, parent in enumerate(self.parents)]


def check_joins(node: Node, ctx: Context) -> None:
    """Refuses training data in which a `Zip` would cut off the same datapoints in every pass."""
    for parent in node.parents:
        check_joins(parent, ctx)
    if not isinstance(node, Zip):
        return
    sized = [parent for parent in node.parents if parent.finite and not parent.counted]
    shortest = min((parent.count(ctx) for parent in sized), default=0)
    for parent in sized:
        while isinstance(parent, Repeat):
            parent = parent.parents[0]
        if not parent.reshuffled and parent.count(ctx) > shortest:
            raise ValueError(
                f"JoinData ends after {shortest:,} datapoints, so the rest of an unshuffled input "
                f"of {parent.count(ctx):,} would never be trained on. Shuffle that input, or have "
                f"each pass go on in it with FixedSizeData(ds, {shortest})."
            )
