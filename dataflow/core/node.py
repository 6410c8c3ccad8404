"""The protocol that every source and stage is built on."""

import itertools
import logging
import math
import time
from collections.abc import Callable, Generator, Iterable, Iterator
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from .chunk import START, Chunk, Cursor
from .datapoints import Share
from .keys import Indices, fold

if TYPE_CHECKING:
    from .pool import Pool, Pools

logger = logging.getLogger("flowtrain.dataflow")
WHOLE = Share()


class Context(NamedTuple):
    """Which pass is read, and how. The fields before `pools` alone decide the data."""

    seed: int = 0
    pass_num: int = 0
    full_batches: bool = False
    share: Share = WHOLE
    pools: "Pools | None" = None
    pool: "Pool | None" = None

    def key(self, salt: int) -> int:
        return fold(self.seed, self.pass_num, salt)

    def branch(self, number: int) -> "Context":
        """The context for one of several inputs, so that no two of them draw alike."""
        return self._replace(seed=fold(self.seed, -1, number))

    def of_examples(self) -> "Context":
        """The context for what feeds a batching stage."""
        return self._replace(full_batches=False, share=WHOLE)


Work = Callable[[Context, Any], Chunk]
Chunks = Generator[Chunk, None, None]


class Node:
    """One pass of data as a pure function of the context.

    Reading has a serial half, `tasks`, and a half that any worker may do in any order, `work`.
    An indexed node's tasks are just positions. A node without `work` yields finished chunks.
    """

    work: Work | None = None
    indexed = False  # `work` takes any positions
    dense = True  # positions are 0, 1, 2, ... with no gaps
    finite = True  # `count` can tell the length of a pass
    counted = False  # ... but only by reading one
    endless = False  # a pass is known never to end
    batched = False  # datapoints are batches, and the node obeys `Context.full_batches`
    shareable = False  # the node can give a `Part` of each batch, as `Context.share` asks
    vectorised = False  # it runs no Python for each example, so wide chunks are cheap
    salt = 0  # the number of random stages so far, which keeps their draws apart

    def __init__(self, *parents: "Node") -> None:
        self._counts: dict[bool, int] = {}
        if parents:
            self.finite = all(parent.finite for parent in parents)
            self.endless = all(parent.endless for parent in parents)
            self.counted = any(parent.counted for parent in parents)
            self.batched = all(parent.batched for parent in parents)
            self.vectorised = all(parent.vectorised for parent in parents)
            self.salt = max(parent.salt for parent in parents)

    def count(self, ctx: Context) -> int:
        """The number of datapoints in a pass of a finite node; by default, pass 0 is read once."""
        if ctx.full_batches not in self._counts:
            total, slow = 0, time.monotonic() + 2
            for chunk in self.read(ctx._replace(seed=0, pass_num=0), START, self.width):
                total += len(chunk)
                if time.monotonic() > slow:
                    slow = math.inf
                    logger.warning(
                        "Reading all the data once to count it. To skip this, set steps_per_epoch, "
                        "or pass drops=False to each MapData whose function never returns None."
                    )
            self._counts[ctx.full_batches] = total
        return self._counts[ctx.full_batches]

    @property
    def width(self) -> int:
        """How many datapoints to handle at a time when the consumer has no preference."""
        return 1 if self.batched else 32

    def tasks(self, ctx: Context, cursor: Cursor, width: int) -> Iterator[Any]:
        end = self.count(ctx) if self.finite else 1 << 62
        for start in range(cursor.position, end, width):
            yield np.arange(start, min(start + width, end))

    def fetch(self, ctx: Context, positions: Indices) -> Chunk:
        """The datapoints of an indexed node at `positions`."""
        assert self.work is not None
        return self.work(ctx, positions)

    def read(self, ctx: Context, cursor: Cursor, width: int) -> Chunks:
        """The pass from `cursor` on, in chunks of at most `width` datapoints."""
        tasks = self.tasks(ctx, cursor, width)
        if ctx.pool is not None:
            yield from ctx.pool.map(self.work, ctx, tasks)
        elif self.work is None:
            yield from tasks
        else:
            for task in tasks:
                yield self.work(ctx, task)

    def rows(self, ctx: Context, cursor: Cursor = START) -> Generator[Any, None, None]:
        for chunk in self.read(ctx, cursor, self.width):
            yield from chunk.rows()


class Stream(Node):
    """A node that is read in order. It seeks by replay, from its last anchor if it offers any."""

    def produce(self, ctx: Context, state: Any, width: int) -> Iterator[tuple[Chunk, Any]]:
        """Yields chunks, each with the state to go on from after it, or with None."""
        raise NotImplementedError

    def tasks(self, ctx: Context, cursor: Cursor, width: int) -> Iterator[Any]:
        if self.indexed:
            yield from super().tasks(ctx, cursor, width)
            return
        position, state = cursor.anchor or (0, None)
        for chunk, after in self.produce(ctx, state, width):
            start, position = position, position + len(chunk)
            if position > cursor.position:
                anchor = None if after is None else (position, after)
                chunk = chunk.at(np.arange(start, position), anchor)
                yield chunk.split(cursor.position - start)[1] if start < cursor.position else chunk


def in_chunks(rows: Iterable[Any], width: int) -> Iterator[tuple[Chunk, None]]:
    """What `Stream.produce` yields for plain datapoints with no state."""
    rows = iter(rows)
    while group := list(itertools.islice(rows, width)):
        yield Chunk(np.arange(len(group)), group), None
