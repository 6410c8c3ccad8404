"""What the streams that resume from a saved state, and not by replaying, have in common."""

from collections.abc import Generator, Iterator
from typing import Any

from .chunk import Anchor, Cursor
from .node import Context, Node, Place, Stream


class Anchored(Stream):
    """A stream that labels its states with `tag`, and replays rather than take another's.

    A script may change between two launches, and its saved cursor then belongs to other nodes.

    Attributes:
        tag: Its kind, and the settings that its state depends on. If None, states have no label.
    """

    tag: str | None = None

    def tasks(self, ctx: Context, cursor: Cursor, width: int) -> Iterator[Any]:
        for task in super().tasks(ctx, cursor._replace(anchor=self._own(cursor.anchor)), width):
            if not self.indexed and task.anchor:
                task.anchor = self.labelled(*task.anchor)
            yield task

    def labelled(self, position: int, state: Any) -> Anchor:
        return position, {"tag": self.tag, "state": state} if self.tag else state

    def _own(self, anchor: Anchor | None) -> Anchor | None:
        """The anchor without its label, or None if it has another stream's."""
        if not anchor:
            return None
        position, state = anchor
        tag = state.get("tag") if isinstance(state, dict) else None
        return (position, state["state"] if tag else state) if tag == self.tag else None

    def state_after(self, place: Place) -> Any:
        """The state just after a datapoint, which tells where in the input that came from."""
        anchor, after = place.anchor, place.position + 1
        if not anchor or anchor[0] != after:
            start = Cursor(place.position, anchor if anchor and anchor[0] < after else None)
            anchor = next(filter(len, self.read(place.ctx, start, 1))).anchor
        own = self._own(anchor)
        assert own is not None
        assert own[0] == after
        return own[1]


class LongStream(Anchored):
    """A stream that may be too long to count or to replay, or whose passes vary in length.

    A stage that spreads it over several passes of its own must keep the stream's state.
    """


def has_long_stream(node: Node) -> bool:
    return not node.indexed and (
        isinstance(node, LongStream) or any(map(has_long_stream, node.parents))
    )


def placed_rows(
    node: Node, ctx: Context, cursor: Cursor, width: int | None = None
) -> Generator[tuple[Any, Cursor], None, None]:
    """Yields each datapoint from `cursor` to the end of the pass, with the cursor after it."""
    for chunk in node.read(ctx, cursor, width or node.width):
        inside = [Cursor(at + 1, cursor.anchor) for at in chunk.positions[:-1].tolist()]
        cursor = cursor.after(chunk)
        yield from zip(chunk.rows(), [*inside, cursor], strict=False)
