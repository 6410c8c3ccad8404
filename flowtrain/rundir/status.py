"""status.json: a run's state and latest stats, rewritten every few seconds."""

import json
import os
import socket
import time
from pathlib import Path
from typing import Any

from .._util import durable

STATUS = "status.json"
_SILENT_SECONDS = 90


def write(folder: Path, status: dict[str, Any]) -> None:
    whole = {**status, "host": socket.gethostname(), "pid": os.getpid(), "time": time.time()}
    durable.write(folder / STATUS, json.dumps(whole, indent=1).encode(), sync=False)


def read(folder: Path) -> dict[str, Any]:
    """The status, in which a run that died without updating it has the state "dead"."""
    try:
        status: dict[str, Any] = json.loads((folder / STATUS).read_bytes())
    except FileNotFoundError:
        hint = f" Its runs are {folder / '*'}." * any(folder.glob(f"*/{STATUS}"))
        raise FileNotFoundError(
            f"{folder} is not the folder of a run that has started: it has no {STATUS}.{hint}"
        ) from None
    except ValueError:
        raise ValueError(
            f"{folder / STATUS} is damaged. The run's next launch rewrites it."
        ) from None
    if status["state"] == "alive" and (
        time.time() - status["time"] > _SILENT_SECONDS or _is_gone(status)
    ):
        status["state"] = "dead"
    return status


def _is_gone(status: dict[str, Any]) -> bool:
    """On the run's own host there is no need to wait for its silence."""
    if status["host"] == socket.gethostname():
        try:
            os.kill(status["pid"], 0)
        except ProcessLookupError:
            return True
        except PermissionError:
            pass
    return False
