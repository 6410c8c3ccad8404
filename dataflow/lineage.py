"""Finding the example of a source that a row of a training batch was made from."""

from typing import Any, NamedTuple

import numpy as np

from .core import datapoints
from .core.files import FileStream
from .core.flow import is_loader, node_of
from .core.node import Files, Node, Place
from .core.primitives import Table, Transform
from .reader import Position, Reader
from .tables.splits import Subset


class Source(NamedTuple):
    """Where an example came from, as far back as its stages can tell.

    Attributes:
        name: Such as "example 12", with its file if it has one.
        point: The datapoint before any stage, or None if the source cannot give it again.
    """

    name: str
    point: Any


def trace(ds: Any, seed: int, before: Position, after: Position, row: int) -> list[Source]:
    """The sources of one row of the batch between two positions. A join or a pack has several."""
    if is_loader(ds):
        return []
    place = Reader(ds, seed).place_of(before, after, row)
    sources = _source_nodes(place.node)
    return [_describe(end, sources) for end in _source_places(place)]


def _source_nodes(node: Node) -> list[Node]:
    """The sources, each once. A split's list of rows is one of its `parents`, but no source."""
    parents = node.parents[:1] if isinstance(node, Subset) else node.parents
    return list(dict.fromkeys(root for parent in parents for root in _source_nodes(parent))) or [
        node
    ]


def _source_places(place: Place) -> list[Place]:
    return [end for one in place.node.made_from(place) for end in _source_places(one)] or [place]


def _describe(place: Place, sources: list[Node]) -> Source:
    node, ctx, position, row, _ = place
    if isinstance(node, FileStream):
        return Source(*node.describe(place))
    inside = "" if row is None else f"row {row} of "
    numbers = [str(sources.index(one) + 1) for one in _source_nodes(node) if one in sources]
    of = f" of source {' or '.join(numbers)}" if 0 < len(numbers) < len(sources) else ""
    if not isinstance(node, Table):
        what = "datapoint" if row is None else "batch"
        return Source(f"{inside}{what} {position} in pass {ctx.pass_num}{of}", None)
    name = f"{inside}{'example' if row is None else 'batch'} {position}{of}"
    if isinstance(node.origin, Files):
        name += f" ({node.origin.paths[position]})"
    point = node.fetch(ctx, np.array([position])).rows()[0]
    return Source(name, point if row is None else datapoints.take(point, row))


def may_move_rows(ds: Any) -> bool:
    """True if a user's function gets whole batches, whose rows `trace` takes it to leave alone."""

    def check(node: Node) -> bool:
        is_users = isinstance(node, Transform) and node.runs_user_code and node.batched
        return is_users or any(map(check, node.parents))

    return not is_loader(ds) and check(node_of(ds))
