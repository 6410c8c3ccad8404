"""Packing documents of any length into rows of one length."""

import bisect
import itertools
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from flowtrain._util import checks

from ..core import datapoints
from ..core.chunk import START, Chunk, Cursor
from ..core.flow import Stage, node_of
from ..core.keys import Indices
from ..core.node import Context, LongStream, Node, Place, rows_with_cursors
from ..core.primitives import Shuffle
from ..core.values import checked_fill
from ..core.warn import warn_once
from ..identity import sources_of
from .chat import TokenizedChats

# Checkpoints rely on it: another number would pack a resumed run's documents differently.
_GROUP_ROWS = 128
_READ_WIDTH = 256
_ADDED = ("segment_ids", "positions")

Columns = dict[str, list[Any]]


class PackSequences(Stage):
    """Packs several documents into each row of `length` tokens, so that little is padding.

    A document that fits in a row stays whole, and a longer one is split. No token is lost. Each row
    has the int32 fields `ids`, `segment_ids` and `positions`. The segments of a row are numbered
    from 1, and its padding is 0. Positions count from 0 in each segment.

    Any other field must have one entry for each token, as a loss mask does, and is packed alike.
    Documents move only among neighbours, within about 128 rows, so shuffle them first.

    Conversations from a `ChatTemplate` are never split, since a reply would lose its prompt. One
    that is longer than a row is an error.

    Args:
        ds: The input dataflow, of dicts with one document each.
        length: The number of tokens in a row.
        key: The field with the token ids. It keeps its name.
        fill: Whether to lay the documents end to end, and cut any of them where a row ends. Only
            the last row of a pass then has padding.
        pad: The padding of the fields for which it is not 0, such as `{"labels": -100}`.

    Examples:
        >>> from flowtrain.dataflow import PackSequences
        >>> documents = [{"ids": [1, 2, 3, 4, 5, 6]}, {"ids": [7, 8, 9]}, {"ids": [10, 11]}]
        >>> for row in PackSequences(documents, 4):
        ...     print(*(row[name].tolist() for name in ("ids", "segment_ids", "positions")))
        [1, 2, 3, 4] [1, 1, 1, 1] [0, 1, 2, 3]
        [5, 6, 10, 11] [1, 1, 2, 2] [0, 1, 0, 1]
        [7, 8, 9, 0] [1, 1, 1, 0] [0, 1, 2, 0]
    """

    def __init__(
        self,
        ds: Any,
        length: int,
        key: str = "ids",
        *,
        fill: bool = False,
        pad: Mapping[str, Any] | None = None,
    ) -> None:
        if not isinstance(pad, Mapping | None):
            raise TypeError(f"pad names each field and its padding: pad={{{key!r}: {pad!r}}}.")
        node, length = node_of(ds), checks.whole_number("length", length)
        if node.batched:
            raise ValueError("PackSequences takes single documents. Put BatchData after it.")
        super().__init__(_Pack(node, length, key, fill, dict(pad or {})))


class _RowPlan(NamedTuple):
    """The pieces of some documents, in order, and where each goes.

    Attributes:
        sizes: The number of tokens in each piece.
        rows: The row of each piece. In a row, the pieces keep their order.
    """

    sizes: Indices
    rows: Indices


def _end_to_end(lengths: Indices, length: int) -> _RowPlan:
    """Lays the documents end to end, and cuts them wherever a row is full."""
    ends = np.cumsum(lengths)
    ends = np.union1d(ends, np.arange(length, ends[-1], length))
    return _RowPlan(np.diff(ends, prepend=0), (ends - 1) // length)


def _best_fit(lengths: Indices, length: int) -> _RowPlan:
    """Cuts only the documents that are longer than a row, and packs by best-fit decreasing.

    The rows are ordered as their longest pieces were, so they are as well shuffled as the input.
    """
    pieces = -(-lengths // length)
    sizes = np.full(pieces.sum(), length)
    sizes[np.cumsum(pieces) - 1] = lengths - (pieces - 1) * length
    order, count = np.argsort(-sizes, kind="stable"), len(sizes)
    # A row is named by its first piece. One integer for its room and its name sorts quickest.
    open_rows: list[int] = []
    names = []
    for piece, needed in zip(order.tolist(), (sizes[order] * count).tolist(), strict=True):
        at = bisect.bisect_left(open_rows, needed)
        row = (open_rows.pop(at) if at < len(open_rows) else length * count + piece) - needed
        names.append(row)
        if row >= count:
            bisect.insort(open_rows, row)
    rows = np.empty(count, np.int64)
    rows[order] = np.unique(np.array(names) % count, return_inverse=True)[1]
    return _RowPlan(sizes, rows)


def _piece_starts(plan: _RowPlan, length: int) -> tuple[Indices, Indices]:
    """Returns where each piece starts in the rows laid end to end, and its number in its row."""
    order = np.argsort(plan.rows, kind="stable")
    rows, sizes = plan.rows[order], plan.sizes[order]
    before, first = np.cumsum(sizes) - sizes, np.searchsorted(rows, rows)
    found = np.empty((2, len(order)), np.int64)
    found[:, order] = rows * length + before - before[first], np.arange(len(order)) - first + 1
    return found[0], found[1]


class _Pack(LongStream):
    """Takes about `_GROUP_ROWS` rows' worth of tokens at a time, and packs each group by itself.

    Nothing is carried between groups, so the state is small: a cursor to the group's first
    document, how many of its tokens earlier groups took, and how many rows this group has given.
    """

    def __init__(self, parent: Node, length: int, key: str, fill: bool, pad: Mapping[str, Any]):
        super().__init__(parent)
        self.parent, self.length, self.key, self.fill, self.pad = parent, length, key, fill, pad
        self.settings = length, key, fill, pad
        self.tag = "packing"
        self.counted, self.vectorised = True, False
        self.has_chats = any(isinstance(x, TokenizedChats) for x in sources_of(parent))
        if self.has_chats and fill:
            raise ValueError("fill=True would cut replies off from their prompts. Leave it out.")
        source = parent.parent if isinstance(parent, Shuffle) else parent
        if isinstance(source, TokenizedChats):  # no stage in between can have dropped any
            self._check_fits(source.longest)

    def _check_fits(self, longest: int) -> None:
        if self.has_chats and longest > self.length:
            raise ValueError(
                f"A conversation has {longest} tokens, and cutting it into rows of {self.length} "
                "would train a reply without its prompt. Make the rows longer, or first drop such "
                f'ones: MapData(ds, lambda x: x if len(x["ids"]) <= {self.length} else None).'
            )

    def produce(self, ctx: Context, state: Any, width: int) -> Iterator[tuple[Chunk, Any]]:
        cursor, used, given = state or (START, 0, 0)
        for columns, lengths, start in self._groups(ctx.for_examples(), Cursor(*cursor), used):
            packed = self._packed(columns, lengths)
            count = len(packed[self.key])
            if _GROUP_ROWS <= lengths.sum() / self.length < 0.9 * count:
                warn_once(
                    "Over a tenth of PackSequences' rows is padding, as the documents fit badly "
                    f"in {self.length} tokens. Choose another length, or pass fill=True."
                )
            for first in range(given, count, width):
                end = min(first + width, count)
                data = {name: array[first:end] for name, array in packed.items()}
                yield Chunk(np.arange(end - first), data, stacked=True), (*start, end)
            given = 0

    def made_from(self, place: Place) -> list[Place]:
        """The documents of a row's segments, in their order."""
        start, used, given = self.state_after(place)
        ctx, cursor = place.ctx.for_examples(), Cursor(*start)
        _, lengths, _ = next(self._groups(ctx, cursor, used))
        plan = self._plan_rows(lengths)
        documents = np.searchsorted(np.cumsum(lengths), np.cumsum(plan.sizes))
        placed = enumerate(rows_with_cursors(self.parent, ctx, cursor))
        nonempty = (at for n, (point, at) in placed if len(point[self.key]) > (0 if n else used))
        ends = list(itertools.islice(nonempty, len(lengths)))
        in_row = (ends[number] for number in documents[plan.rows == given - 1])
        return [Place(self.parent, ctx, end.position - 1, None, end.anchor) for end in in_row]

    def _plan_rows(self, lengths: Indices) -> _RowPlan:
        return (_end_to_end if self.fill else _best_fit)(lengths, self.length)

    def _groups(
        self, ctx: Context, cursor: Cursor, used: int
    ) -> Iterator[tuple[Columns, Indices, Any]]:
        """Yields each group's documents by field, their lengths, and where it starts."""
        room = capacity = _GROUP_ROWS * self.length
        held: Columns = {}
        start = None
        for chunk in self.parent.read(ctx, cursor, _READ_WIDTH):
            if len(chunk):
                columns, lengths = self._columns(chunk.rows(), held)
                self._check_fits(int(lengths.max()))
                start = start or (tuple(cursor), used)
                held = held or {name: [] for name in columns}
                ends = np.cumsum(lengths)
                first, used = 0, min(used, int(lengths[0]))
                while True:
                    taken = int(ends[first] - lengths[first]) + used
                    last = min(int(np.searchsorted(ends, taken + room)), len(chunk) - 1)
                    spare = int(ends[last]) - taken - room
                    cut = int(lengths[last]) - max(spare, 0)
                    if not self.fill:  # finish the piece, since only long documents may be cut
                        cut = min(cut + -cut % self.length, int(lengths[last]))
                    for name, column in columns.items():
                        held[name].append(column[first][used : cut if first == last else None])
                        if first < last:
                            held[name] += [*column[first + 1 : last], column[last][:cut]]
                    if spare < 0:
                        room, used = -spare, 0
                        break
                    yield *_without_empty(held, self.key), start
                    start = (int(chunk.positions[last]), cursor.anchor), cut
                    held, room, first, used = {name: [] for name in held}, capacity, last, cut
            cursor = cursor.after(chunk)
        if room < capacity:
            yield *_without_empty(held, self.key), start

    def _columns(self, points: list[Any], like: Columns) -> tuple[Columns, Indices]:
        """Returns the documents by field, and their lengths, if every field is per token."""
        names = list(like) or self._checked_names(points[0])
        try:
            columns = {name: [point[name] for point in points] for name in names}
            lengths = [list(map(len, column)) for column in columns.values()]
            aligned = all(x == lengths[0] for x in lengths) and {*map(len, points)} == {len(names)}
        except (LookupError, TypeError):
            aligned = False
        if not aligned:
            for point in points:
                if set(own := self._checked_names(point)) != set(names):
                    raise ValueError(
                        f"Cannot pack documents with the fields {names} together with one that has "
                        f"{own}. Give all the same fields."
                    )
        return columns, np.array(lengths[0])

    def _checked_names(self, point: Any) -> list[str]:
        """Checks one document, and returns the names of its fields."""
        if not isinstance(point, Mapping):
            raise TypeError(
                f"PackSequences takes dicts, but got a {type(point).__name__}. Name the tokens: "
                f"MapData(ds, lambda ids: {{{self.key!r}: ids}}, drops=False)."
            )
        size = _tokens_in(datapoints.get_field(point, self.key))
        if size is None:
            raise TypeError(_not_ids_message(self.key, f"a {type(point[self.key]).__name__}"))
        for name, value in point.items():
            if name in _ADDED:
                raise ValueError(f"PackSequences adds the field {name!r}, but it is there already.")
            if (own := _tokens_in(value)) != size:
                what = f"is a {type(value).__name__}" if own is None else f"has {own} entries"
                raise ValueError(
                    f"Cannot pack field {name!r}: it {what}, in a document of {size} tokens. Give "
                    "it one entry for each token, or leave it out with SelectComponent."
                )
        if missing := [name for name in self.pad if name not in point]:
            name = missing[0]
            raise ValueError(f"There is no field {name!r} to pad. {checks.choices(name, point)}")
        return list(point)

    def _packed(self, columns: Columns, lengths: Indices) -> dict[str, Any]:
        plan = self._plan_rows(lengths)
        starts, segments = _piece_starts(plan, self.length)
        sizes, count = plan.sizes, int(plan.rows.max()) + 1
        positions = np.arange(sizes.sum()) - np.repeat(np.cumsum(sizes) - sizes, sizes)
        targets = np.repeat(starts, sizes) + positions
        fields = {name: self._joined(name, column) for name, column in columns.items()}
        fields["segment_ids"] = np.repeat(segments.astype(np.int32), sizes)
        fields["positions"] = positions.astype(np.int32)
        packed = {}
        for name, values in fields.items():
            each = values.shape[1:]
            fill = checked_fill(self.pad.get(name, 0), values.dtype, f"field {name!r}")
            array = np.full((count * self.length, *each), fill, values.dtype)
            array[targets] = values
            packed[name] = array.reshape(count, self.length, *each)
        return packed

    def _joined(self, name: str, column: list[Any]) -> Any:
        try:
            values = np.concatenate(column)
        except (TypeError, ValueError) as error:
            raise ValueError(f"Cannot pack field {name!r}: {error}.") from None
        if name != self.key:
            if values.dtype.kind in "OSUT":
                raise TypeError(
                    f"Cannot pack field {name!r}: it holds text or objects. Make it numbers, or "
                    "leave it out with SelectComponent."
                )
            return values
        if values.dtype.kind not in "iu" or values.ndim != 1:
            raise TypeError(
                _not_ids_message(name, f"a {values.ndim}-dimensional array of {values.dtype}")
            )
        ids = values.astype(np.int32, copy=False)
        if ids is not values and not np.array_equal(ids, values):
            raise ValueError(f"Field {name!r} has token ids that do not fit in int32.")
        return ids


def _tokens_in(value: Any) -> int | None:
    is_sequence = isinstance(value, list | tuple | range) or getattr(value, "ndim", 0) > 0
    return len(value) if is_sequence else None


def _not_ids_message(key: str, what: str) -> str:
    return (
        f"Field {key!r} must be the token ids of one document, but it is {what}. Put PackSequences "
        "after TokenizeData and before BatchData."
    )


def _without_empty(columns: Columns, key: str) -> tuple[Columns, Indices]:
    """NumPy takes an empty list for floats, which would change the type of its neighbours."""
    lengths = np.array(list(map(len, columns[key])))
    if not lengths.all():
        columns = {name: list(filter(len, column)) for name, column in columns.items()}
    return columns, lengths[lengths > 0]
