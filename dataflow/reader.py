"""How a trainer reads a dataflow: with its own seed and position, untouched by bare loops."""

import itertools
from collections.abc import Generator, Iterator
from typing import Any, NamedTuple

from .base import node_of
from .core import datapoints
from .core.chunk import START, Cursor
from .core.node import WHOLE, Context
from .core.pool import Pools


class Position(NamedTuple):
    """What has been consumed: whole passes, and a cursor into the next."""

    pass_num: int = 0
    cursor: Cursor = START
    taken: int = 0  # the batches before the cursor


BEGINNING = Position()


class Reader:
    """Reads a flow of batches. Worker processes live from first use until `close`.

    Where the flow allows, only this process's `share` of a batch is loaded, and comes as a `Part`.
    """

    def __init__(self, ds: Any, seed: int, share: datapoints.Share = WHOLE) -> None:
        self._node, self._seed = node_of(ds), seed
        self._share = share if self._node.shareable else WHOLE
        self._pools = Pools()
        self._first: dict[bool, Any] = {}

    @property
    def must_count(self) -> bool:
        """Whether `steps_per_pass` reads a whole pass."""
        return self._node.counted

    @property
    def is_dense(self) -> bool:
        """A cursor counts the batches of a dense flow, and for another the examples under them."""
        return self._node.dense

    def found_again(self, position: Position) -> Position:
        """The place after as many batches of that pass, by replay, for a cursor of other units."""
        start = Position(position.pass_num)
        places = itertools.chain([start], (place for _, place in self.training_batches(start)))
        return next(itertools.islice(places, position.taken, None))

    def close(self) -> None:
        self._pools.close()
        self._pools = Pools()

    def _context(self, pass_num: int, training: bool) -> Context:
        return Context(self._seed, pass_num, training, self._share, self._pools)

    def first_batch(self, training: bool) -> Any:
        """The first batch of pass 0, read on this thread alone."""
        if training not in self._first:
            ctx = self._context(0, training)._replace(pools=None)
            chunk = next(filter(len, self._node.read(ctx, START, 1)), None)
            if chunk is None:
                raise _empty(training)
            self._first[training] = chunk.rows()[0]
        return self._first[training]

    def steps_per_pass(self) -> int | None:
        """The number of full batches in a pass, or None if the flow cannot tell."""
        if not self._node.finite:
            return None
        ctx = self._context(0, training=True)
        count = self._node.count(ctx)
        if self._node.indexed and not self._node.batched and count:
            count -= self._is_short(next(self._node.rows(ctx, Cursor(count - 1))))
        return count

    def evaluation_batches(self) -> Generator[Any, None, None]:
        """Every batch of pass 0."""
        for batch, _ in self._one_pass(self._context(0, training=False), START, 1):
            yield batch

    def training_batches(
        self, start: Position = BEGINNING, width: int = 1
    ) -> Generator[tuple[Any, Position], None, None]:
        """Full batches without end, each with the position that follows it.

        Where that is cheap, `width` of them are made at a time.
        """
        width = width if self._node.vectorised else 1
        for pass_num in itertools.count(start.pass_num):
            _, begin, taken = start if pass_num == start.pass_num else BEGINNING
            batches = self._one_pass(self._context(pass_num, True), begin, width)
            cursor = START
            for batch, cursor in batches if self._node.batched else self._without_tail(batches):
                taken += 1
                yield batch, Position(pass_num, cursor, taken)
            if cursor is START and not begin.position:
                raise _empty(training=True, pass_num=pass_num)

    def _one_pass(self, ctx: Context, cursor: Cursor, width: int) -> Iterator[tuple[Any, Cursor]]:
        for chunk in self._node.read(ctx, cursor, width):
            inside = [Cursor(at + 1, cursor.anchor) for at in chunk.positions[:-1].tolist()]
            cursor = cursor.after(chunk)
            yield from zip(chunk.rows(), [*inside, cursor], strict=False)

    def _without_tail(self, batches: Iterator[tuple[Any, Cursor]]) -> Iterator[tuple[Any, Cursor]]:
        """For batches that a user made: drops the last one of the pass if it is short."""
        held = None
        for item in batches:
            if held is not None:
                yield held
            held = item if self._is_short(item[0]) else None
            if held is None:
                yield item

    def _is_short(self, batch: Any) -> bool:
        return datapoints.batch_size(batch) < datapoints.batch_size(self.first_batch(True))


def _empty(training: bool, pass_num: int = 0) -> ValueError:
    what = "full batch, and training skips a short one" if training else "batch"
    return ValueError(
        f"The dataflow is empty: pass {pass_num} gave no {what}. Check that the source has at "
        "least batch_size examples, that no MapData function returns None for all of them, and "
        "that a generator starts anew for each pass."
    )
