"""YAML as a tree of texts, read within limits. A text's meaning is left to its reader."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import yaml

from .checks import Refusal
from .nesting import MAX_DEPTH, TOO_DEEP

MAX_VALUES = 200_000  # names count too, and an alias counts as all that it stands for
_PARSER = getattr(yaml, "CBaseLoader", yaml.BaseLoader)
_STANDARD = "tag:yaml.org,2002:"
_TAGS = ("str", "int", "float", "bool", "null", "seq", "map", "python/tuple")


@dataclass(frozen=True)
class Node:
    """A text, a list or a mapping.

    Attributes:
        value: A mapping is a dict from each name's text to that name's node and its value's.
        where: Its place, for an error, such as "Line 3 of base.yaml".
        is_quoted: Whether it is marked as text, by quotes or otherwise.
        height: How many lists and mappings deep it is.
    """

    value: "str | list[Node] | dict[str, tuple[Node, Node]]"
    where: str
    is_quoted: bool = False
    height: int = 0

    def refusal(self, problem: str) -> Refusal:
        return Refusal(f"{self.where}: {problem}")


def read_tree(text: str, name: str) -> Node | None:
    """None if the text holds nothing. `name` is that of its file or its flag."""
    try:
        documents = _Reader(text, name).documents()
    except yaml.MarkedYAMLError as error:
        end, start = error.problem_mark, error.context_mark
        assert end is not None
        began = (
            f", in what begins at line {start.line + 1}" if start and start.line < end.line else ""
        )
        raise Refusal(
            f"Line {end.line + 1} of {name}: {error.problem} at {text[end.index :][:3]!r}{began}. "
            "Check the brackets, indent with spaces and not tabs, and put text with special "
            "characters in single quotes."
        ) from None
    except yaml.YAMLError as error:
        raise Refusal(f"Cannot read {name}: {error}") from None
    if len(documents) > 1:
        raise documents[1].refusal("a second document begins. Remove the '---' above it.")
    return documents[0] if documents else None


class _Reader:
    """Works on the parser's events, so that it stops at a limit before the rest is even read."""

    def __init__(self, text: str, name: str) -> None:
        self._events: Iterator[Any] = yaml.parse(text, _PARSER)
        self._name, self._count = name, 0
        self._anchors: dict[str, tuple[Node, int]] = {}  # with its number of values

    def documents(self) -> list[Node]:
        roots = [self._node(x, 0) for x in self._events if isinstance(x, yaml.NodeEvent)]
        return [root for root in roots if root.value != "" or root.is_quoted]

    def _node(self, event: Any, depth: int) -> Node:
        where, before = f"Line {event.start_mark.line + 1} of {self._name}", self._count
        if isinstance(event, yaml.AliasEvent):
            if event.anchor not in self._anchors:
                raise Refusal(
                    f"{where}: *{event.anchor} names no finished value above it. If it is text, "
                    "put it in quotes."
                )
            node, size = self._anchors[event.anchor]
            self._check_limits(where, size, depth + node.height)
            return node
        if event.tag and event.tag.removeprefix(_STANDARD) not in _TAGS:
            raise Refusal(f"{where}: the tag {event.tag} is not supported. Write a plain value.")
        is_scalar = isinstance(event, yaml.ScalarEvent)
        self._check_limits(where, 1, depth + (not is_scalar))
        if is_scalar:
            is_quoted = event.tag == f"{_STANDARD}str" if event.tag else bool(event.style)
            node = Node(event.value, where, is_quoted)
        else:
            items = []
            while not isinstance(inner := next(self._events), yaml.CollectionEndEvent):
                items.append(self._node(inner, depth + 1))
            value = items if isinstance(event, yaml.SequenceStartEvent) else _mapping(items)
            node = Node(value, where, height=1 + max((x.height for x in items), default=0))
        if event.anchor:
            self._anchors[event.anchor] = node, self._count - before
        return node

    def _check_limits(self, where: str, added: int, depth: int) -> None:
        self._count += added
        if depth > MAX_DEPTH:
            raise Refusal(f"{where}: {TOO_DEEP}. Check its brackets and its indentation.")
        if self._count > MAX_VALUES:
            raise Refusal(
                f"{where}: there are over {MAX_VALUES:,} names and values, with the aliases "
                "written out. Keep such data in a file of its own, and make its path a setting."
            )


def _mapping(items: list[Node]) -> dict[str, tuple[Node, Node]]:
    entries: dict[str, tuple[Node, Node]] = {}
    for key, value in zip(items[::2], items[1::2], strict=True):
        if not isinstance(key.value, str):
            raise key.refusal("a name cannot be a list or a mapping. If it is text, quote it.")
        if key.value in entries:
            raise key.refusal(f"{key.value!r} is set twice. Remove one of the two.")
        entries[key.value] = key, value
    if "<<" not in entries:
        return entries
    key, merged = entries.pop("<<")
    for base in merged.value if isinstance(merged.value, list) else [merged]:
        if not isinstance(base.value, dict):
            raise key.refusal("<< takes mappings to merge, as in '<<: *defaults'.")
        entries = base.value | entries
    return entries
