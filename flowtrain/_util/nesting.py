"""The limit on how deeply a file's lists and mappings may nest, and JSON that is read under it."""

import json
from typing import Any

MAX_DEPTH = 100  # far above real files, and far below the depth at which Python's recursion fails
TOO_DEEP = f"it nests lists and mappings more than {MAX_DEPTH} deep"
_NESTED = frozenset([list, dict])


def parse_json(text: str | bytes) -> Any:
    """`json.loads`, but a `ValueError` where that, or whatever walks the value, would overflow."""
    try:
        value = json.loads(text)
    except RecursionError:
        raise ValueError(TOO_DEEP) from None
    # Counting brackets spares the walk for nearly all lines of a corpus or of stats.
    if isinstance(text, bytes) or text.count("[") + text.count("{") > MAX_DEPTH:
        _check_depth(value)
    return value


def _check_depth(value: Any) -> None:
    level: list[Any] = [[value]]
    for _ in range(MAX_DEPTH + 1):
        # The quick test spares long lists of numbers the slow one.
        holders = (items for items in level if not _NESTED.isdisjoint(map(type, items)))
        nested = [x for items in holders for x in items if type(x) in _NESTED]
        if not nested:
            return
        level = [x.values() if type(x) is dict else x for x in nested]
    raise ValueError(TOO_DEEP)
