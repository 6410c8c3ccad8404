"""status.json: a run's state and latest stats, rewritten every few seconds."""

import json
import os
import socket
import time
from pathlib import Path
from typing import Any

from .._util.log import logger
from .._util.text import some
from . import files
from .locations import Location
from .trials import SWEEP

STATUS = "status.json"
_SILENT_SECONDS, _WATCH_SECONDS = 90, 30


def write(folder: Location, status: dict[str, Any]) -> None:
    whole = {**status, "host": socket.gethostname(), "pid": os.getpid(), "time": time.time()}
    files.write(folder / STATUS, json.dumps(whole, indent=1).encode(), sync=False)


def read(folder: Location) -> dict[str, Any]:
    """The status, in which a run that died without updating it has the state "dead"."""
    try:
        status: dict[str, Any] = json.loads((folder / STATUS).read_bytes())
    except FileNotFoundError:
        raise FileNotFoundError(
            f"{folder} is not the folder of a run that has started: it has no {STATUS}."
            + _runs_below(folder)
        ) from None
    except ValueError:
        raise ValueError(
            f"{folder / STATUS} is damaged. The run's next launch rewrites it."
        ) from None
    if status["state"] == "alive" and _is_dead(folder / STATUS, status):
        status["state"] = "dead"
    return status


def holds_runs(folder: Location) -> bool:
    """True for a sweep or any other folder of runs, unless it is a run itself."""
    if not folder.is_dir() or (folder / STATUS).exists():
        return False
    return (folder / SWEEP).exists() or bool(files.matching(folder, f"*/{STATUS}"))


def _runs_below(folder: Location) -> str:
    """A hint, if there are any. A shell expands a star only on a disk."""
    if not (runs := [str(path.parent) for path in files.matching(folder, f"*/{STATUS}")]):
        return ""
    return f" Its runs are {folder / '*' if isinstance(folder, Path) else some(runs)}."


def _is_dead(path: Location, status: dict[str, Any]) -> bool:
    """No time is ever compared with another host's clock, which may be hours off."""
    if status["host"] == socket.gethostname():
        return bool(time.time() - status["time"] > _SILENT_SECONDS) or _is_gone(status["pid"])
    try:
        return files.age(path) > _SILENT_SECONDS
    except OSError:  # with no write access, we cannot read the storage's clock
        return not files.changes(path, _WATCH_SECONDS)


def _is_gone(pid: int) -> bool:
    try:
        os.kill(pid, 0)
    except ProcessLookupError:
        return True
    except PermissionError:
        pass
    return False


def is_alive_elsewhere(folder: Location) -> bool:
    """Whether a run on another host is still rewriting its status. It may take a while to tell."""
    try:
        status = read(folder)
    except (OSError, ValueError, KeyError, TypeError):
        return False
    if status["state"] != "alive" or status["host"] == socket.gethostname():
        return False
    logger.info(
        "Waiting up to %d s to see if the run on %s is alive.", _WATCH_SECONDS, status["host"]
    )
    return files.changes(folder / STATUS, _WATCH_SECONDS) and read(folder)["state"] == "alive"
