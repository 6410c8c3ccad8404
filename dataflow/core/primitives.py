"""The nodes with at most one input. Most public sources and stages are thin wrappers of these."""

import itertools
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np

from . import datapoints, turns
from .chunk import START, Chunk, Cursor, join
from .keys import Indices, Keys, generator, permute, split_key
from .node import Context, InPlace, Node, Origin, Place, Stream, in_chunks


class Table(Node):
    """A source of `size` datapoints with random access.

    `load(indices)` returns a list of datapoints or, if `stacked`, their fields already stacked.
    """

    indexed = True

    def __init__(
        self,
        size: int,
        load: Callable[[Indices], Any],
        origin: Origin | None,
        stacked: bool = False,
    ) -> None:
        super().__init__()
        self.size, self.origin, self.vectorised = size, origin, stacked
        self.work = lambda ctx, indices: Chunk(indices, load(indices), stacked)

    def count(self, ctx: Context) -> int:
        return self.size


class Shuffle(Node):
    """Reads an indexed node in a different random order for each pass."""

    indexed = True

    def __init__(self, parent: Node) -> None:
        super().__init__(parent)
        self.parent, self.reshuffled = parent, True
        self.salt += 1
        self.work = self._work

    def count(self, ctx: Context) -> int:
        return self.parent.count(ctx)

    def _work(self, ctx: Context, positions: Indices) -> Chunk:
        return self.parent.fetch(ctx, self._indices(ctx, positions)).at(positions)

    def _indices(self, ctx: Context, positions: Indices) -> Indices:
        return permute(positions, self.count(ctx), ctx.key(self.salt))

    def made_from(self, place: Place) -> list[Place]:
        (index,) = self._indices(place.ctx, np.array([place.position])).tolist()
        return [place._replace(node=self.parent, position=index)]


def shuffled(node: Node, shuffle: bool) -> Node:
    return Shuffle(node) if shuffle else node


class Transform(InPlace):
    """Maps `fn(chunk, keys)` over its parent's chunks.

    `fn` must treat each datapoint independently, since the size of chunks varies. If `random`,
    `keys` has one random key for each datapoint, and otherwise it is None. If `drops`, `fn` may
    replace datapoints with None to remove them. `vectorised` says that `fn` has no Python loop over
    the examples, and `runs_user_code` that it runs a user's function, which may change any field.
    """

    def __init__(
        self,
        parent: Node,
        fn: Callable[[Chunk, Any], Chunk],
        *,
        random: bool = False,
        drops: bool = False,
        vectorised: bool = False,
        runs_user_code: bool = False,
    ) -> None:
        super().__init__(parent)
        self.parent, self.drops, self.runs_user_code = parent, drops, runs_user_code
        self.indexed = parent.indexed and not drops
        self.dense = parent.dense and not drops
        self.counted |= drops
        self.vectorised &= vectorised
        if random:
            self.salt += 1
        upstream, salt = parent.work, self.salt

        # A closure and not a method: pickling it for a worker process then sends only these
        # functions, and not an earlier stream, which may be impossible to pickle.
        def work(ctx: Context, task: Any) -> Chunk:
            chunk: Chunk = upstream(ctx, task) if upstream else task
            if not len(chunk):
                return chunk
            keys: Keys | None = split_key(ctx.key(salt), chunk.positions) if random else None
            return fn(chunk, keys).without_none() if drops else fn(chunk, keys)

        self.work = work

    def count(self, ctx: Context) -> int:
        return super().count(ctx) if self.drops else self.parent.count(ctx)

    def tasks(self, ctx: Context, cursor: Cursor, width: int) -> Iterator[Any]:
        source = self.parent.tasks if self.parent.work else self.parent.read
        return source(ctx, cursor, width)


class Batch(Node):
    """Groups consecutive datapoints into batches.

    Batches are normally numbered 0, 1, 2, ... After a filter, a batch's number does not tell where
    its examples are in the source. A batch then takes the position of its last example, so that a
    resumed run can still jump straight to the next one.
    """

    def __init__(
        self, parent: Node, size: int, remainder: bool, collate: Callable[[list[Any]], Any] | None
    ) -> None:
        super().__init__(parent)
        self.parent, self.size, self.remainder, self.collate = parent, size, remainder, collate
        self.batched, self.indexed, self.dense = True, parent.indexed, parent.dense
        self.shareable = parent.indexed and collate is None
        self.vectorised &= collate is None
        self.nbytes *= size
        self.work = self._work if self.indexed else None

    def _keeps_tail(self, ctx: Context) -> bool:
        """Whether the short last batch of a pass is yielded."""
        return self.remainder and not ctx.full_batches

    def _takes_turns(self, ctx: Context) -> bool:
        """Whether the last full batch may differ from pass 0's, for the sake of the tail."""
        return ctx.full_batches and ctx.pass_num > 0 and not self.parent.reshuffled

    def _in_turn(self, ctx: Context, tail: int) -> Indices:
        """Which of the last batch's and the tail's examples a pass takes."""
        if 2 * tail <= self.parent.buffered:  # that shuffle gives each as good a chance already
            return np.arange(self.size)
        return turns.in_turn(self.size, self.size + tail, ctx.pass_num)

    def count(self, ctx: Context) -> int:
        full, rest = divmod(self.parent.count(ctx.for_examples()), self.size)
        return full + 1 if rest and self._keeps_tail(ctx) else full

    def _collated(self, chunk: Chunk) -> Any:
        if self.collate is not None:
            return self.collate(chunk.rows())
        return chunk.data if chunk.stacked else datapoints.stack(chunk.data)

    def _work(self, ctx: Context, positions: Indices) -> Chunk:
        """Loads the batches at `positions`, or only this process's part of each."""
        inner, share = ctx.for_examples(), ctx.share
        end = self.parent.count(inner) if self.finite else 1 << 62
        grid = self._examples_of(ctx, positions, end)
        at_once = len(positions) > 1 and self.vectorised and share.parts == 1 and grid.max() < end
        if at_once and (rows := self.parent.fetch(inner, grid.ravel())).stacked:
            data = datapoints.map_fields(
                lambda _, x: x.reshape(grid.shape + x.shape[1:]), rows.data
            )
            return Chunk(positions, data, stacked=True)
        batches = []
        for position, row in zip(positions.tolist(), grid, strict=True):
            size = min(self.size, end - position * self.size)
            indices = row[:size]
            is_shared = share.parts > 1 and size % share.multiple == 0
            if is_shared:
                indices = indices.reshape(share.parts, -1)[share.number]
            batch = self._collated(self.parent.fetch(inner, indices))
            batches.append(datapoints.Part(batch, size) if is_shared else batch)
        return Chunk(positions, batches)

    def _examples_of(self, ctx: Context, positions: Indices, end: int) -> Indices:
        """A row of examples for each batch. A short batch's goes past the `end` of the input."""
        grid = positions[:, None] * self.size + np.arange(self.size)
        full, rest = divmod(end, self.size)
        if rest and self._takes_turns(ctx):
            grid[positions == full - 1] = (full - 1) * self.size + self._in_turn(ctx, rest)
        return grid

    def tasks(self, ctx: Context, cursor: Cursor, width: int) -> Iterator[Any]:
        if self.indexed:
            yield from super().tasks(ctx, cursor, width)
            return
        scale = self.size if self.dense else 1
        start = Cursor(cursor.position * scale, cursor.anchor)
        groups = _regroup(self.parent.read(ctx.for_examples(), start, self.size), self.size)
        pairs = turns.with_next(groups) if self._takes_turns(ctx) else ((x, None) for x in groups)
        for group, following in pairs:
            if len(group) == self.size or self._keeps_tail(ctx):
                batch = self._collated(self._with_tail(ctx, group, following))
                yield Chunk(group.positions[-1:] // scale, [batch], anchor=group.anchor)

    def _with_tail(self, ctx: Context, group: Chunk, following: Chunk | None) -> Chunk:
        """The group or, if the pass's tail follows it, those of both whose turn it is."""
        if following is None or len(following) == self.size:
            return group
        both = join([group, following])
        chosen = self._in_turn(ctx, len(following))
        return Chunk(both.positions[chosen], [both.data[index] for index in chosen])

    def made_from(self, place: Place) -> list[Place]:
        ctx, last = place.ctx.for_examples(), place.position
        if place.row is None:
            return []
        if self.indexed:
            end = self.parent.count(ctx) if self.finite else 1 << 62
            (examples,) = self._examples_of(place.ctx, np.array([last]), end).tolist()
            return [Place(self.parent, ctx, examples[place.row], None, place.anchor)]
        examples = self._positions_up_to(place)
        if self._takes_turns(place.ctx):
            after = self._positions_from(place, examples[-1] + 1)
            if len(tail := list(itertools.islice(after, self.size))) < self.size:
                chosen = self._in_turn(place.ctx, len(tail))
                examples = np.array(examples + tail)[chosen].tolist()
        return [Place(self.parent, ctx, examples[place.row], None, place.anchor)]

    def _positions_from(self, place: Place, start: int) -> Iterator[int]:
        anchor = place.anchor
        cursor = Cursor(start, anchor if anchor and anchor[0] <= start else None)
        chunks = self.parent.read(place.ctx.for_examples(), cursor, self.size)
        return (at for chunk in chunks for at in chunk.positions.tolist())

    def _positions_up_to(self, place: Place) -> list[int]:
        """The input's positions that were grouped into a batch."""
        last = place.position
        if self.dense:
            return list(range(last * self.size, (last + 1) * self.size))
        # They are the last few that a filter has kept, however far back they begin.
        kept: list[int] = []
        start, span = last + 1, self.size
        while len(kept) < self.size and start > 0:
            start, span = max(0, last + 1 - span), span * 4
            kept = list(
                itertools.takewhile(lambda at: at <= last, self._positions_from(place, start))
            )
        return kept[-self.size :]


def _regroup(chunks: Iterable[Chunk], size: int) -> Iterator[Chunk]:
    """Cuts chunks of any size into chunks of exactly `size`. The last one may be shorter."""
    held: list[Chunk] = []
    missing = size
    for chunk in chunks:
        while len(chunk) >= missing:
            head, chunk = chunk.split(missing)
            yield join([*held, head])
            held, missing = [], size
        if len(chunk):
            held.append(chunk)
            missing -= len(chunk)
    if held:
        yield join(held)


class Rearrange(Stream):
    """Runs a generator over a whole pass, for stages that buffer or reorder datapoints.

    The generator is called as `fn(datapoints, rng, ctx)`. It must yield each datapoint that it
    reads or, with `collate`, lists of them, of which that makes batches. Its buffers are not saved
    in checkpoints, so a resumed run replays the pass.
    """

    def __init__(
        self,
        parent: Node,
        fn: Callable[[Iterator[Any], np.random.Generator, Context], Iterator[Any]],
        *,
        collate: Callable[[list[Any]], Any] | None = None,
    ) -> None:
        super().__init__(parent)
        self.parent, self.fn, self.collate = parent, fn, collate
        self.batched |= collate is not None
        self.vectorised = False
        self.counted |= collate is not None
        self.salt += 1

    def count(self, ctx: Context) -> int:
        return super().count(ctx) if self.collate else self.parent.count(ctx)

    def produce(self, ctx: Context, state: Any, width: int) -> Iterator[tuple[Chunk, Any]]:
        items = self._arranged(ctx, self.parent.rows(self._inner(ctx)))
        return in_chunks(map(self.collate, items) if self.collate else items, width)

    def _inner(self, ctx: Context) -> Context:
        return ctx.for_examples() if self.collate else ctx

    def _arranged(self, ctx: Context, rows: Iterator[Any]) -> Iterator[Any]:
        return self.fn(rows, generator(ctx.key(self.salt)), ctx)

    def made_from(self, place: Place) -> list[Place]:
        """Replays the pass, and knows each datapoint again by its identity."""
        ctx, positions = self._inner(place.ctx), dict[int, int]()

        def noted() -> Iterator[Any]:
            for chunk in self.parent.read(ctx, START, self.parent.width):
                for position, row in zip(chunk.positions.tolist(), chunk.rows(), strict=True):
                    positions[id(row)] = position
                    yield row

        item = next(itertools.islice(self._arranged(place.ctx, noted()), place.position, None))
        if self.collate is None:
            return [Place(self.parent, ctx, positions[id(item)], place.row)]
        if place.row is None:
            return []
        return [Place(self.parent, ctx, positions[id(item[place.row])])]
