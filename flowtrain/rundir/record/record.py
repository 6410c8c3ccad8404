"""Recording a launch in run.json, and saying how it differs from the one before."""

import socket
from collections.abc import Collection, Mapping
from datetime import UTC, datetime
from typing import Any

from ..._util.log import logger
from ..._util.text import printable, some
from ..storage.locations import Location
from . import arguments, launch, run_file
from .comparison import CODE, PACKAGES, UNKNOWN, compare, facts_of
from .provenance import Repository, modules, versions

_NO_TEXT = int | float | None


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
        "modules": modules(),
        "git": repository and _git(folder, repository, with_source),
        "host": socket.gethostname(),
        **facts,
        "packages": versions(),
    }
    run_file.write(folder, [*earlier, entry])
    changes = compare(facts_of(earlier[-1]), facts_of(entry)) if earlier else []
    if phrases := [change.phrase for change in changes if change.topic in (CODE, PACKAGES)]:
        logger.info("Since the run's last launch, %s.", printable(some(phrases)))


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


def changed_settings(before: Mapping[str, Any]) -> list[str]:
    """Phrases on the settings that `get_config` now has, and that differ from those of a launch."""
    return _phrases(before, {"settings": _present_settings(before["settings"])})


def changes_since(
    before: Mapping[str, Any], config: Mapping[str, Any], facts: Mapping[str, Any]
) -> list[str]:
    """Phrases on how this process differs from a launch. The arguments are as for `write`."""
    settings = _present_settings(before["settings"])
    now = {"settings": settings, "config": arguments.plain(config), **facts}
    return _phrases(before, now | {"modules": modules(), "packages": versions()})


def _present_settings(recorded: Mapping[str, Any]) -> dict[str, Any]:
    """A callback might hold a setting's new text as a secret, so that is not shown."""
    present = arguments.flat(arguments.plain(launch.parsed_settings()))
    return {
        name: x if (x := present.get(name, old)) == old or isinstance(x, _NO_TEXT) else "different"
        for name, old in recorded.items()
    }


def _phrases(before: Mapping[str, Any], changed: Mapping[str, Any]) -> list[str]:
    changes = compare(facts_of(before), facts_of({**before, **changed}))
    return list(dict.fromkeys(printable(x.phrase) for x in changes if x.topic != UNKNOWN))
