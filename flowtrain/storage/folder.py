"""A run's folder: its lock, what in it is ours, and moving an old run aside."""

import contextlib
import json
import os
import re
import socket
import time
from collections.abc import Iterator
from pathlib import Path

import filelock

from ..remote import durable
from ..remote.mailbox import CONTROL
from ..remote.status import STATUS
from .store import CHECKPOINTS, Store, unused

LOG, STATS, ABANDONED_STATS = "log.log", "stats.jsonl", "stats.abandoned.jsonl"
PREDICTIONS = "predictions"
_FINISHED, _LOCK, _OWNER, _PREVIOUS = "finished.json", ".lock", ".owner", "previous"


def file_name(text: str) -> str:
    """A user's name for something, made safe as part of a file's name."""
    return re.sub(r"[^\w.@+-]", "_", text)


class RunFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.checkpoints = Store(path / CHECKPOINTS)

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

    def best_stores(self) -> list[Store]:
        stores = [Store(path) for kind in ("min", "max") for path in self.path.glob(f"{kind}-*")]
        return [store for store in stores if store.checkpoints()]

    def _newest(self) -> list[tuple[str, int]]:
        paths = [checkpoint.path for checkpoint in self.checkpoints.checkpoints()[-1:]]
        with contextlib.suppress(FileNotFoundError):  # another process is at work there
            return [(path.name, path.stat().st_mtime_ns) for path in paths]
        return []

    def note_newest(self) -> None:
        self._noted = self._newest()

    def check_unchanged(self) -> None:
        if self._newest() != self._noted:
            raise RuntimeError(
                f"The checkpoints in {self.path} changed after this trainer had loaded its "
                "state. Make a new trainer."
            )

    def move_run_aside(self, keep_commands: bool) -> Path | None:
        """Moves all that flowtrain wrote, and none of the user's files. Returns where to."""
        # The checkpoints go first: should this be cut short, the rest cannot pass for a run.
        stores = [
            store.path for store in (self.checkpoints, *self.best_stores()) if store.checkpoints()
        ]
        files = [self.path / name for name in (_FINISHED, LOG, STATS, ABANDONED_STATS, STATUS)]
        for pattern in (
            "events.out.tfevents.*.flowtrain",
            f"{PREDICTIONS}/*-step-*.npz",
            f"{CONTROL}/*.answer",
        ):
            files += self.path.glob(pattern)
        files += [] if keep_commands else self.path.glob(f"{CONTROL}/*.command")
        return self._move_aside([*stores, *files])

    def move_later_aside(self, order: tuple[int, int]) -> Path | None:
        """Moves the checkpoints that came after `order`, when the run is wound back to it."""
        later = [c for c in self.checkpoints.checkpoints() if c.order > order]
        for store in self.best_stores():
            later += [c for c in store.checkpoints() if c.order[0] > order[0]]
        return self._move_aside([checkpoint.path for checkpoint in later])

    def _move_aside(self, paths: list[Path]) -> Path | None:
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
