"""A run's folder: its lock, its mark of being finished, and moving files aside."""

import contextlib
import json
import os
import socket
import time
from collections.abc import Iterator
from pathlib import Path

import filelock

from .._util import durable
from .._util.filenames import ABANDONED_STATS, EVENTS, PREDICTIONS, STATS
from .mailbox import CONTROL
from .status import STATUS

LOG = "log.log"
_FINISHED, _LOCK, _OWNER, _PREVIOUS = "finished.json", ".lock", ".owner", "previous"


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
        self.path = path

    @contextlib.contextmanager
    def locked(self) -> Iterator[None]:
        """Claims the folder. The system drops the lock when its process dies, however it dies."""
        lock = filelock.FileLock(self.path / _LOCK, timeout=0)
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            lock.acquire()
            durable.write(self.path / _OWNER, f"{os.getpid()} on {socket.gethostname()}".encode())
        except filelock.Timeout:
            raise RuntimeError(
                f"Another live process{self._owner()} is training in {self.path}. Wait for it or "
                "stop it, or choose another log_dir."
            ) from None
        except OSError as error:
            lock.release()
            raise type(error)(
                f"Cannot write to log_dir {self.path}: {error.strerror}. "
                "Set log_dir to a folder that you can write to."
            ) from error
        try:
            yield
        finally:
            lock.release()

    def _owner(self) -> str:
        try:
            return f" ({(self.path / _OWNER).read_text()})"
        except OSError:
            return ""

    def own_files(self, with_commands: bool) -> list[Path]:
        """The files that flowtrain may have written here, as opposed to the user's."""
        files = [self.path / name for name in (_FINISHED, LOG, STATS, ABANDONED_STATS, STATUS)]
        patterns = [EVENTS.format("*"), f"{PREDICTIONS}/*-step-*.npz", f"{CONTROL}/*.answer"]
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
        durable.write(self.path / _FINISHED, json.dumps({"step": step, "reason": reason}).encode())

    def unmark_finished(self) -> None:
        (self.path / _FINISHED).unlink(missing_ok=True)

    def is_marked_finished(self) -> bool:
        return (self.path / _FINISHED).exists()
