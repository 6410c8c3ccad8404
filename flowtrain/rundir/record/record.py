"""Recording a launch in run.json, and saying how it differs from the one before."""

import io
import os
import platform
import re
import socket
import tokenize
from collections.abc import Iterable, Mapping
from datetime import UTC, datetime
from typing import Any

from ..._util.log import logger
from ..._util.text import printable, some
from ..storage.locations import Location
from . import arguments, launch, run_file, secrets
from .provenance import Repository, packages
from .secrets import Redactor

_VARIABLES = [*os.environ.values()]  # before the script can put a target together in one


def write(
    folder: Location,
    declared_secrets: Iterable[str],
    config: Mapping[str, Any],
    facts: Mapping[str, Any],
) -> None:
    """Adds this process's launch to the run's record.

    Args:
        folder: The run's.
        declared_secrets: What its callbacks hold.
        config: The values of the `TrainConfig` and the optimizer that runs are compared by.
        facts: More to record as it is, such as the devices.
    """
    earlier = run_file.launches_to_extend(folder)
    started = launch.of_this_process()
    script, cwd, repository = started.script, started.cwd, started.repository()
    encoding, source = _decoded(script.source if script else b"")
    diff = (repository and repository.diff) or ""
    settings = arguments.flat(arguments.plain(started.settings))
    known = [*declared_secrets, *secrets.named_in(source), *_named_in_diff(diff)]
    for name, value in [*settings.items(), *os.environ.items()]:
        is_text = isinstance(value, str) and len(value) > 3
        if is_text and secrets.is_secret(name, value) and not os.path.exists(value):
            known.append(value)
    spelled = [source, *started.arguments, *map(str, settings.values()), *_VARIABLES]
    redactor = Redactor(known, "\n".join(spelled))
    shown = arguments.without_secrets(started.arguments, started.texts, redactor, cwd)
    entry = {
        "time": datetime.now(UTC).isoformat(timespec="seconds"),
        "command": [*started.program, *shown],
        "cwd": cwd,
        "settings": {
            redactor.text(name): arguments.kept(name, value, redactor, cwd)
            for name, value in settings.items()
        },
        "config": arguments.plain(config),
        "script": script
        and {
            "path": str(script.path),
            "digest": run_file.digest(script.source),
            "copy": run_file.keep(
                folder, script.path.name, redactor.text(source).encode(encoding, "surrogateescape")
            ),
        },
        "git": repository and _git(folder, repository, redactor),
        "host": socket.gethostname(),
        **facts,
        "packages": {"python": platform.python_version(), **packages()},
    }
    run_file.write(folder, [*earlier, entry])
    if earlier:
        _report_changes(earlier[-1], entry)


def _decoded(source: bytes) -> tuple[str, str]:
    """The script's encoding and text, as Python itself reads it."""
    encoding = tokenize.detect_encoding(io.BytesIO(source).readline)[0]
    return encoding, source.decode(encoding, "surrogateescape")


def _named_in_diff(diff: str) -> list[str]:
    return [
        secret
        for file in re.split(r"^diff --git ", diff, flags=re.M)
        for secret in secrets.named_in(file, is_python=file.partition("\n")[0].endswith(".py"))
    ]


def _git(folder: Location, repository: Repository, redactor: Redactor) -> dict[str, Any]:
    commit, status, diff = repository
    if diff is None:
        logger.warning("The uncommitted changes are too large to record. Commit them to keep them.")
    data = redactor.diff(diff or "").encode(errors="surrogateescape")
    return {
        "commit": commit,
        "status": status and [redactor.text(line) for line in status],
        "diff": run_file.keep(folder, "changes.diff", data) if data else None,
    }


def _differences(old: Mapping[str, Any], new: Mapping[str, Any]) -> list[str]:
    return [f"{x} was {old[x]} and is {new[x]}" for x in new if old.get(x, new[x]) != new[x]]


def changed_values(before: Mapping[str, Any], config: Mapping[str, Any]) -> list[str]:
    """Sentences on the settings, config and packages that differ from those of a launch."""
    settings = arguments.flat(arguments.plain(launch.parsed_settings()))
    was = {name: x for name, x in before["settings"].items() if secrets.WITHHELD not in str(x)}
    # Present text has not been searched for secrets, so it is not shown.
    shown = {
        name: x if x == was.get(name) or isinstance(x, int | float | None) else "different"
        for name, x in settings.items()
    }
    found = _differences(was, shown) + _differences(before["config"], arguments.plain(config))
    found += _differences(before["packages"], packages())
    return [printable(f"These have changed: {some(list(dict.fromkeys(found)))}.")] if found else []


def _report_changes(before: Mapping[str, Any], now: Mapping[str, Any]) -> None:
    changes = []
    old, new = before["script"], now["script"]
    if old and new and old["digest"] != new["digest"]:
        where = f"from {old['copy']} to {new['copy']}"
        is_seen = old["copy"] != new["copy"]
        changes.append(f"the script has changed, {where if is_seen else 'in a withheld text'}")
    old, new = before["git"], now["git"]
    if old and new and old["commit"] != new["commit"]:
        changes.append(f"the git commit was {old['commit'][:10]} and is {new['commit'][:10]}")
    elif old and new and old["diff"] != new["diff"]:
        changes.append("the uncommitted changes are not the same")
    if versions := _differences(before["packages"], now["packages"]):
        changes.append(some(versions))
    if changes:
        logger.warning("Since the run's last launch, %s.", printable("; ".join(changes)))
