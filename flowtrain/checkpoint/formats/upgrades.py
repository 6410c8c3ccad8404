"""Reading the formats before the current one. No file changes.

Format 4 only lacks the arrays of local steps, and so needs no upgrade.

The code that wrote formats 1 and 2 turned on an NNX `Dropout` that `build` had left deterministic.
To keep that in a resumed run, build it with `deterministic=False`.
"""

import re
from typing import Any

from . import values

_RENAMED_AFTER_1 = {
    "batch size": "batch_size",
    "list of frozen parameters": "frozen",
    "counted": "epoch_is_a_pass",
    "owed": "pending_hooks",
}


def upgraded(contents: dict[str, Any]) -> dict[str, Any]:
    """The contents of checkpoint.json, as the current format would have them."""
    for version, upgrade in {1: _from_1, 2: _from_2, 3: _from_3, 5: _from_5}.items():
        if contents["format"] <= version:
            contents = upgrade(contents)
    return contents


def _from_5(contents: dict[str, Any]) -> dict[str, Any]:
    """Its digest of the first batch is of another kind, and each run that it saved was resumed."""
    if "run" not in contents:
        return contents
    data = values.decode(_fields(contents["run"]["experiment"])["data"], {})
    data = data and {"sources": data.get("sources", []), "fields": {}, "size": 0, "share": []}
    added = {"update": None, "packages": {}, "data": data, "validation": {}}
    contents = {**contents, "run": {**contents["run"], "attributes": {}}}
    return _with_fields(
        contents, experiment=values.encode(added, {}, "")["dict"], origin=["has_saver", True]
    )


def _from_3(contents: dict[str, Any]) -> dict[str, Any]:
    return _with_fields(
        contents,
        experiment=["freeze_batch_norm", False],
        origin=["parent", None],
        unfreezing=["unfrozen", [], "late_starts", {"dict": []}],
    )


def _from_2(contents: dict[str, Any]) -> dict[str, Any]:
    return _with_fields(
        contents,
        experiment=["data", None],
        journal=["held", {"dict": []}],
        stats=["archive", None],
    )


def _with_fields(contents: dict[str, Any], **added: list[Any]) -> dict[str, Any]:
    """Adds encoded keys and values to parts of the saved run."""
    if (run := contents.get("run")) is None:
        return contents
    run = dict(run)
    for part, items in added.items():
        run[part] = {"dict": [*run[part]["dict"], *items] if part in run else items}
    return {**contents, "run": run}


def _from_1(contents: dict[str, Any]) -> dict[str, Any]:
    index = contents["arrays"]
    part = "average" if any(name.split("/")[0] == "average" for name in index) else "params"
    evaluation = {
        "evaluation" + name.removeprefix(part): entry
        for name, entry in index.items()
        if name.split("/")[0] == part
    }
    run = {"run": _run_from_1(contents["run"])} if "run" in contents else {}
    return {**contents, "arrays": index | evaluation, **run}


def _run_from_1(run: dict[str, Any]) -> dict[str, Any]:
    experiment, progress = _fields(run["experiment"]), _fields(run["clock"])
    pending = values.decode(progress["pending_hooks"], {})
    progress["pending_hooks"] = values.encode([h for old in pending for h in _hooks(*old)], {}, "")
    commands = _encoded({name: _encoded({}) for name in run["commands"]})
    return {
        "experiment": _encoded(experiment),
        "origin": _encoded(_fields(run["origin"])),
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
    pairs = zip(encoded["dict"][::2], encoded["dict"][1::2], strict=True)
    return {_RENAMED_AFTER_1.get(key, key): value for key, value in pairs}


def _encoded(fields: dict[str, Any]) -> dict[str, list[Any]]:
    return {"dict": [item for pair in fields.items() for item in pair]}
