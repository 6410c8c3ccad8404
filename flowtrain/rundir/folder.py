"""A run's folder: its marks of being finished or rolled back, and moving files aside."""

import json
import os
import time
from pathlib import Path
from typing import Any

from .._util import durable
from .._util.filenames import ABANDONED_STATS, EVAL, EVENTS, HISTORY, PREDICTIONS, SCORED, STATS
from .launch import LAUNCH
from .lock import Lock
from .mailbox import CONTROL
from .status import STATUS

LOG = "log.log"
_FINISHED, _ROLLBACK, _PREVIOUS = "finished.json", "rollback.json", "previous"


def unused(path: Path) -> Path:
    """Returns `path` or, if that is taken, `path` with a number."""
    candidate, number = path, 1
    while os.path.lexists(candidate):
        number += 1
        candidate = path.with_name(f"{path.name}-{number}")
    return candidate


class RunFolder:
    """The `log_dir` of a run, apart from its checkpoints."""

    def __init__(self, path: Path) -> None:
        self.path, self.lock = path, Lock(path)

    def own_files(self, with_commands: bool) -> list[Path]:
        """The files that flowtrain may have written here, as opposed to the user's."""
        names = _FINISHED, _ROLLBACK, HISTORY, LOG, STATS, ABANDONED_STATS, STATUS, LAUNCH
        files = [self.path / name for name in names]
        patterns = [EVENTS.format("*"), f"{PREDICTIONS}/*-step-*.npz", f"{CONTROL}/*.answer"]
        if (self.path / EVAL / SCORED).exists():
            patterns += [
                f"{EVAL}/{name}" for name in (SCORED, STATS, f"{PREDICTIONS}/*-step-*.npz")
            ]
        patterns += [f"{CONTROL}/*.command"] if with_commands else []
        return files + [path for pattern in patterns for path in self.path.glob(pattern)]

    def move_aside(self, paths: list[Path]) -> Path | None:
        """Moves the paths that exist into a new folder under `previous/`, and returns that."""
        if not (present := [path for path in paths if path.exists()]):
            return None
        aside = unused(self.path / _PREVIOUS / time.strftime("%Y%m%d-%H%M%S"))
        for path in present:
            target = aside / path.relative_to(self.path)
            target.parent.mkdir(parents=True, exist_ok=True)
            path.rename(target)
        return aside

    def mark_finished(self, step: int, reason: str) -> None:
        self.lock.check()
        durable.write(self.path / _FINISHED, json.dumps({"step": step, "reason": reason}).encode())

    def unmark_finished(self) -> None:
        (self.path / _FINISHED).unlink(missing_ok=True)

    def is_marked_finished(self) -> bool:
        return (self.path / _FINISHED).exists()

    def record_rollback(self, rollback: Any) -> None:
        self.lock.check()
        durable.write(self.path / _ROLLBACK, json.dumps(rollback).encode())

    def last_rollback(self) -> Any:
        """What `record_rollback` was last given, or None."""
        path = self.path / _ROLLBACK
        return json.loads(path.read_bytes()) if path.exists() else None

    def forget_rollback(self) -> None:
        (self.path / _ROLLBACK).unlink(missing_ok=True)
