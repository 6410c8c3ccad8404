"""The limit on how deeply a file's lists and mappings may nest, and JSON that is read under it."""

import json
from typing import Any

MAX_DEPTH = 100  # far above real files, and far below the depth at which Python's recursion fails
TOO_DEEP = f"it nests lists and mappings more than {MAX_DEPTH} deep"
_NESTED = frozenset([list, dict])


class TooDeep(ValueError):
    def __init__(self) -> None:
        super().__init__(TOO_DEEP)


def parse_json(text: str) -> Any:
    """`json.loads`, but raises `TooDeep` where that, or whatever walks the value, would fail."""
    try:
        value = json.loads(text)
    except RecursionError:
        raise TooDeep from None
    if text.count("[") + text.count("{") > MAX_DEPTH:
        check_depth(value)
    return value


def check_depth(value: Any) -> None:
    level: list[Any] = [[value]]
    for _ in range(MAX_DEPTH + 1):
        # The quick test spares long lists of numbers the slow one.
        holders = (items for items in level if not _NESTED.isdisjoint(map(type, items)))
        nested = [x for items in holders for x in items if type(x) in _NESTED]
        if not nested:
            return
        level = [x.values() if type(x) is dict else x for x in nested]
    raise TooDeep
