"""Deciding which pieces of which documents go in each row of packed sequences."""

import bisect
from typing import NamedTuple

import numpy as np

from .keys import Indices


class Layout(NamedTuple):
    """The pieces of some documents, in order, and where each goes.

    Attributes:
        sizes: The number of tokens in each piece.
        rows: The row of each piece. In a row, the pieces keep their order.
    """

    sizes: Indices
    rows: Indices


def end_to_end(lengths: Indices, length: int) -> Layout:
    """Lays the documents end to end, and cuts them wherever a row is full."""
    ends = np.cumsum(lengths)
    ends = np.union1d(ends, np.arange(length, ends[-1], length))
    return Layout(np.diff(ends, prepend=0), (ends - 1) // length)


def best_fit(lengths: Indices, length: int) -> Layout:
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
    return Layout(sizes, rows)


def places(layout: Layout, length: int) -> tuple[Indices, Indices]:
    """Returns where each piece starts in the rows laid end to end, and its number in its row."""
    order = np.argsort(layout.rows, kind="stable")
    rows, sizes = layout.rows[order], layout.sizes[order]
    before, first = np.cumsum(sizes) - sizes, np.searchsorted(rows, rows)
    found = np.empty((2, len(order)), np.int64)
    found[:, order] = rows * length + before - before[first], np.arange(len(order)) - first + 1
    return found[0], found[1]
