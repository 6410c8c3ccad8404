"""Reading an input one datapoint at a time, with the cursor from which to go on after each."""

from collections.abc import Generator
from typing import Any

from .chunk import Cursor
from .node import Context, Node

Placed = Generator[tuple[Any, Cursor], None, None]


def placed_rows(node: Node, ctx: Context, cursor: Cursor) -> Placed:
    """Yields each datapoint from `cursor` to the end of the pass, with the cursor after it."""
    for chunk in node.read(ctx, cursor, node.width):
        inside = [Cursor(at + 1, cursor.anchor) for at in chunk.positions[:-1].tolist()]
        cursor = cursor.after(chunk)
        yield from zip(chunk.rows(), [*inside, cursor], strict=False)
