"""Format 1, which is only read: its names, and their translation to format 2."""

import re
from typing import Any

from . import values

VERSION = 1
_RENAMED = {
    "batch size": "batch_size",
    "list of frozen parameters": "frozen",
    "counted": "epoch_is_a_pass",
    "owed": "pending_hooks",
}


def upgrade(contents: dict[str, Any]) -> dict[str, Any]:
    """Returns the contents of checkpoint.json as format 2 would have them. No file changes."""
    index = contents["arrays"]
    part = "average" if any(name.split("/")[0] == "average" for name in index) else "params"
    evaluation = {
        "evaluation" + name.removeprefix(part): entry
        for name, entry in index.items()
        if name.split("/")[0] == part
    }
    run = {"run": _upgrade_run(contents["run"])} if "run" in contents else {}
    return {**contents, "arrays": index | evaluation, **run}


def _upgrade_run(run: dict[str, Any]) -> dict[str, Any]:
    experiment, progress = _fields(run["experiment"]), _fields(run["clock"])
    pending = values.decode(progress["pending_hooks"], {})
    progress["pending_hooks"] = values.encode([h for old in pending for h in _hooks(*old)], {}, "")
    commands = _encoded({name: _encoded({}) for name in run["commands"]})
    return {
        "experiment": _encoded(experiment),
        "origin": _encoded({**_fields(run["origin"]), "has_saver": True}),
        "journal": _encoded({"skips": progress.pop("skips"), "commands": commands}),
        "progress": _encoded({**progress, "max_steps": None}),
        "stats": _encoded({**_fields(run["stats"]), "quiet": []}),
        "callbacks": run["callbacks"],
    }


def _hooks(hook: str, key: str) -> list[tuple[str, str]]:
    """In format 1, a PeriodicTrigger's pending hook stood for that of the wrapped callback too."""
    wrapped = re.fullmatch(r"PeriodicTrigger\((.*)\)(#\d+)?", key)
    return [*(_hooks(hook, wrapped[1]) if wrapped and hook != "trigger_epoch" else []), (hook, key)]


def _fields(encoded: dict[str, list[Any]]) -> dict[str, Any]:
    """The entries of an encoded dict under their new names, with their values still encoded."""
    items = encoded["dict"]
    return {_RENAMED.get(key, key): x for key, x in zip(items[::2], items[1::2], strict=True)}


def _encoded(fields: dict[str, Any]) -> dict[str, list[Any]]:
    return {"dict": [item for pair in fields.items() for item in pair]}
