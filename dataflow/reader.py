"""The interface through which trainers, validation and predictors read a dataflow.

A `Reader` has its own seed, and is told where to start. A user's `for` loop over the same dataflow
therefore cannot affect a run, and a checkpoint only has to store a `Position`.
"""

import contextlib
import itertools
from collections.abc import Generator, Iterator
from functools import cached_property
from typing import Any, NamedTuple

from .core import batches, datapoints, turns
from .core.chunk import START, Cursor
from .core.combinators import check_joins
from .core.flow import DataFlow, UserStream, is_loader, node_of
from .core.foreign import ForeignStream
from .core.node import WHOLE, Context, Place, rows_with_cursors
from .core.pool import Pools
from .identity import gives_examples, sources_of
from .sources import is_live


class Position(NamedTuple):
    """How far training has read. A checkpoint stores it, so that a run resumes at the next batch.

    Attributes:
        pass_num: The current pass, counted from 0.
        cursor: Where to continue within that pass.
        taken: How many batches of that pass have been consumed.
    """

    pass_num: int = 0
    cursor: Cursor = START
    taken: int = 0


BEGINNING = Position()
Placed = tuple[Any, Cursor]
"""A batch, and the cursor after it."""


class Reader:
    """Reads batches from a dataflow, for training or evaluation.

    Worker processes start at first use and are kept between passes, so call `close` when done.

    Args:
        ds: A dataflow of batches.
        seed: The seed of its shuffles and random augmentations.
        share: The part of each batch that this process needs, in a run on several hosts. If the
            dataflow can load just that part, batches arrive as `Part` objects. Otherwise they
            arrive whole.

    Attributes:
        is_repeatable: Whether the batches are a function of the seed and the position.
    """

    is_repeatable = True

    def __init__(self, ds: Any, seed: int, share: datapoints.Share = WHOLE) -> None:
        self._node, self._seed = node_of(ds), seed
        self._share = share if self._node.shareable else WHOLE
        # A dataflow that makes its own batches is held to the rule of `BatchData`.
        self._skips_tail = isinstance(ds, DataFlow) and not self._node.batched
        self._pools = Pools()
        self._first: dict[bool, Any] = {}

    @cached_property
    def is_live(self) -> bool:
        """Whether each training batch must be read only just before its step."""
        return is_live(self._node)

    @property
    def reads_users_stream(self) -> bool:
        """Whether a source is a stream from outside, which may differ from host to host."""
        return any(isinstance(x, UserStream | ForeignStream) for x in sources_of(self._node))

    @property
    def is_fixed(self) -> bool:
        """Whether the first batch is meant to be the same in every launch."""
        return self.is_repeatable and not any(map(is_live, sources_of(self._node)))

    @property
    def must_count(self) -> bool:
        """Whether `steps_per_pass` has to read a whole pass, as it does after a filter."""
        return self._node.counted

    @property
    def is_dense(self) -> bool:
        """Whether a cursor's position is a number of batches.

        If not, as after a filter, it is a position among the examples that the batches are made of.
        A saved cursor is therefore only valid while this stays the same. See `relocate_position`.
        """
        return self._node.dense

    def relocate_position(self, position: Position) -> Position:
        """Converts a saved position after the pipeline has changed, so that `is_dense` differs.

        The saved cursor is then in the wrong unit. This rereads the pass for `position.taken`
        batches, and returns the position that follows them.

        Args:
            position: The position from the checkpoint.
        """
        if self.is_live:
            return position._replace(cursor=Cursor(position.taken))
        start = Position(position.pass_num)
        places = itertools.chain([start], (place for _, place in self.training_batches(start)))
        return next(itertools.islice(places, position.taken, None))

    def after(self, pass_num: int, batches: int) -> Position:
        """Returns the position that follows some batches, rereading them only if it must.

        Args:
            pass_num: Their pass.
            batches: How many they are.
        """
        if self._node.indexed and self._node.dense:
            return Position(pass_num, Cursor(batches), batches)
        return self.relocate_position(Position(pass_num, START, batches))

    def rewound(self) -> contextlib.AbstractContextManager[None]:
        """In this context, another reader of the same data begins as this one did."""
        return contextlib.nullcontext()

    def stopped_at(self, position: Position) -> None:
        """Notes the position after the last batch that was used, when reading ahead ends.

        Args:
            position: One that `training_batches` has yielded.
        """

    def savable(self, position: Position) -> Position:
        """Returns a position in the form that a checkpoint keeps.

        Args:
            position: One that `training_batches` has yielded.
        """
        return position

    def close(self) -> None:
        """Stops the worker processes. They start again if the reader is used later."""
        self._pools.close()
        self._pools = Pools()

    def _context(self, pass_num: int, training: bool) -> Context:
        return Context(self._seed, pass_num, training, self._share, self._pools)

    def first_batch(self, training: bool) -> Any:
        """Returns the first batch of pass 0. It is read once, without starting any workers.

        Args:
            training: Whether to skip short batches, as `training_batches` does.
        """
        if training not in self._first:
            ctx = self._context(0, training)._replace(pools=None, only_for_shapes=training)
            if training:
                check_joins(self._node, ctx)
            chunk = next(filter(len, self._node.read(ctx, START, 1)), None)
            if chunk is None:
                raise _empty_error(training)
            if gives_examples(self._node):
                datapoints.batch_size(chunk.rows()[0])  # which asks for BatchData
            self._first[training] = chunk.rows()[0]
        return self._first[training]

    def steps_per_pass(self) -> int | None:
        """Returns the number of full batches in a pass, or None if the dataflow has no length."""
        if not self._node.finite:
            return None
        ctx = self._context(0, training=True)
        count = self._node.count(ctx)
        if self._node.indexed and self._skips_tail and count:
            last = next(self._node.rows(ctx, Cursor(count - 1)))
            if self._is_short(last):
                return count - 1
        return count

    def evaluation_batches(self) -> Generator[Any, None, None]:
        """Yields every batch of pass 0, including short ones."""
        for batch, _ in rows_with_cursors(self._node, self._context(0, training=False), START, 1):
            yield batch

    def training_batches(
        self, start: Position = BEGINNING, width: int = 1
    ) -> Generator[tuple[Any, Position], None, None]:
        """Yields full batches for ever, pass after pass, each with the position that follows it.

        Args:
            start: Where to begin. Give a position that was yielded earlier to resume from there.
            width: How many batches to load in one go, if the pipeline is vectorised. This only
                affects the speed.
        """
        width = max(width, self._node.width) if self._node.vectorised else 1
        for pass_num in itertools.count(start.pass_num):
            _, begin, taken = start if pass_num == start.pass_num else BEGINNING
            rows = rows_with_cursors(self._node, self._context(pass_num, True), begin, width)
            cursor = START
            for batch, cursor in self._full(rows, pass_num) if self._skips_tail else rows:
                taken += 1
                yield batch, Position(pass_num, cursor, taken)
            if cursor is START and not begin.position:
                raise _empty_error(training=True, pass_num=pass_num)

    def _full(self, rows: Iterator[Placed], pass_num: int) -> Iterator[Placed]:
        """Does for a dataflow that makes its own batches what `BatchData` does with its tail."""
        for last, cursor in self._with_tails(rows, pass_num):
            yield (turns.batch_in_turn(last, pass_num) if last[1:] else last[0]), cursor

    def _with_tails(self, rows: Iterator[Placed], pass_num: int) -> Iterator[Placed]:
        """Yields each batch in a list, which also has the short last batch if that follows it."""
        marked = self._marking_tail(rows)
        pairs = turns.with_next(marked) if pass_num else ((item, None) for item in marked)
        for (batch, cursor, is_tail), following in pairs:
            if not is_tail:
                yield [batch, following[0]] if following and following[2] else [batch], cursor

    def _marking_tail(self, rows: Iterator[Placed]) -> Iterator[tuple[Any, Cursor, bool]]:
        """A short batch is held back until another follows, which shows that it is not the last."""
        held = None
        for item in rows:
            if held is not None:
                yield *held, False
            held = item if self._is_short(item[0]) else None
            if held is None:
                yield *item, False
        if held is not None:
            yield *held, True

    def place_of(self, before: Position, after: Position, row: int) -> Place:
        """Returns the place of one example of a training batch.

        Args:
            before: The position before that batch.
            after: The position after it.
            row: The example's row in it.
        """
        ctx = Context(self._seed, after.pass_num, full_batches=True)
        start, number = before.cursor if before.pass_num == after.pass_num else START, 0
        if self._skips_tail and after.pass_num:
            rows = rows_with_cursors(self._node, ctx, start, 1)
            last, _ = next(self._with_tails(rows, after.pass_num))
            number, row = turns.rows_in_turn(last, after.pass_num)[row] if last[1:] else (0, row)
        cursor = after.cursor
        if number:
            _, cursor = next(rows_with_cursors(self._node, ctx, cursor, 1))
        return Place(self._node, ctx, cursor.position - 1, row, start.anchor)

    def _is_short(self, batch: Any) -> bool:
        is_smaller = batches.size_of(batch) < self._first_size
        return is_smaller and batches.has_rows(batch)

    @cached_property
    def _first_size(self) -> int:
        return batches.size_of(self.first_batch(training=True))


def check_ends(ds: Any) -> None:
    """Refuses validation data that is known to be endless, whichever stage makes it so."""
    if not is_loader(ds) and node_of(ds).endless:
        raise ValueError(
            "The validation data repeats for ever. Remove RepeatedData(ds, -1), or limit it with "
            "FixedSizeData."
        )


def _empty_error(training: bool, pass_num: int = 0) -> ValueError:
    what = "full batch, and training skips a short one" if training else "batch"
    return ValueError(
        f"The dataflow is empty: pass {pass_num} gave no {what}. Check that the source has at "
        "least batch_size examples, that no MapData function returns None for all of them, and "
        "that a generator starts anew for each pass."
    )
