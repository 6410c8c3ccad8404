"""Format 3, which is only read: what it lacks of format 4."""

from typing import Any

VERSION = 3
_ADDED: dict[str, list[Any]] = {
    "experiment": ["freeze_batch_norm", False],
    "origin": ["parent", None],
}


def upgrade(contents: dict[str, Any]) -> dict[str, Any]:
    """Returns the contents of checkpoint.json as format 4 would have them. No file changes."""
    if (run := contents.get("run")) is None:
        return contents
    added = {part: {"dict": [*run[part]["dict"], *items]} for part, items in _ADDED.items()}
    unfreezing = {"dict": ["unfrozen", [], "late_starts", {"dict": []}]}
    return {**contents, "run": run | added | {"unfreezing": unfreezing}}
