"""Recording a launch in run.json, and saying how it differs from the one before."""

import platform
import socket
from collections.abc import Collection, Mapping
from datetime import UTC, datetime
from typing import Any

from ..._util.log import logger
from ..._util.text import printable, some
from ..storage.locations import Location
from . import arguments, launch, run_file
from .provenance import Repository, packages
from .secrets import WITHHELD


def write(
    folder: Location,
    secrets: Collection[str],
    config: Mapping[str, Any],
    facts: Mapping[str, Any],
    with_source: bool,
) -> None:
    """Adds this process's launch to the run's record.

    Args:
        folder: The run's.
        secrets: What its callbacks hold.
        config: The values of the `TrainConfig` and the optimizer that runs are compared by.
        facts: More to record as it is, such as the devices.
        with_source: Whether to copy the script and the git diff, and not only their digests.
    """
    earlier = run_file.launches_to_extend(folder)
    started = launch.of_this_process()
    script, repository = started.script, started.repository()
    if started.settings is None:
        shown, settings = arguments.of_plain_script(started.arguments, secrets)
    else:
        shown, settings = arguments.of_get_config(started.arguments, started.settings, secrets)
    entry = {
        "time": datetime.now(UTC).isoformat(timespec="seconds"),
        "command": [*started.program, *shown],
        "cwd": started.cwd,
        "settings": settings,
        "config": arguments.plain(config),
        "script": script and _script(folder, script, with_source),
        "git": repository and _git(folder, repository, with_source),
        "host": socket.gethostname(),
        **facts,
        "packages": {"python": platform.python_version(), **packages()},
    }
    run_file.write(folder, [*earlier, entry])
    if earlier:
        _report_changes(earlier[-1], entry)


def _script(folder: Location, script: launch.Script, with_source: bool) -> dict[str, Any]:
    return {
        "path": str(script.path),
        "digest": run_file.digest(script.source),
        "copy": run_file.keep(folder, script.path.name, script.source) if with_source else None,
    }


def _git(folder: Location, repository: Repository, with_source: bool) -> dict[str, Any]:
    commit, status, diff = repository
    if diff is None and with_source:
        logger.warning("git gave no diff in time, so the uncommitted changes are not recorded.")
    return {
        "commit": commit,
        "status": status,
        "digest": run_file.digest(diff) if diff else None,
        "diff": run_file.keep(folder, "changes.diff", diff) if diff and with_source else None,
    }


def _differences(old: Mapping[str, Any], new: Mapping[str, Any]) -> list[str]:
    return [f"{x} was {old[x]} and is {new[x]}" for x in new if old.get(x, new[x]) != new[x]]


def changed_settings(before: Mapping[str, Any]) -> list[str]:
    """Phrases on the settings that `get_config` now has, and that differ from those of a launch."""
    settings = arguments.flat(arguments.plain(launch.parsed_settings()))
    was = {name: x for name, x in before["settings"].items() if WITHHELD not in str(x)}
    # A callback might hold the present text as a secret, so it is not shown.
    shown = {
        name: x if x == was.get(name) or isinstance(x, int | float | None) else "different"
        for name, x in settings.items()
    }
    return _differences(was, shown)


def changed_values(before: Mapping[str, Any], config: Mapping[str, Any]) -> list[str]:
    """Sentences on the settings, config and packages that differ from those of a launch."""
    found = changed_settings(before) + _differences(before["config"], arguments.plain(config))
    found += _differences(before["packages"], packages())
    return [printable(f"These have changed: {some(list(dict.fromkeys(found)))}.")] if found else []


def _report_changes(before: Mapping[str, Any], now: Mapping[str, Any]) -> None:
    changes = []
    old, new = before["script"], now["script"]
    if old and new and old["digest"] != new["digest"]:
        changes.append("the script has changed")
    old, new = before["git"], now["git"]
    if old and new and old["commit"] != new["commit"]:
        changes.append(f"the git commit was {old['commit'][:10]} and is {new['commit'][:10]}")
    elif old and new and old.get("digest", new["digest"]) != new["digest"]:
        changes.append("the uncommitted changes are not the same")
    if versions := _differences(before["packages"], now["packages"]):
        changes.append(some(versions))
    if changes:
        logger.info("Since the run's last launch, %s.", printable("; ".join(changes)))
