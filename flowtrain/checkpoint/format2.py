"""Format 2, which is only read: what it lacks of format 3."""

from typing import Any

VERSION = 2
_ADDED: dict[str, list[Any]] = {
    "experiment": ["data", None, "callbacks", {"dict": []}],
    "journal": ["held", {"dict": []}],
    "stats": ["archive", None],
}


def upgrade(contents: dict[str, Any]) -> dict[str, Any]:
    """Returns the contents of checkpoint.json as format 3 would have them. No file changes."""
    if (run := contents.get("run")) is None:
        return contents
    added = {part: {"dict": [*run[part]["dict"], *items]} for part, items in _ADDED.items()}
    return {**contents, "run": run | added}
