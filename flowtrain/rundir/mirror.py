"""Logs and other files that grow: written on the local disk, and uploaded every few seconds."""

import contextlib
import threading
import time
from collections.abc import Iterator
from pathlib import Path, PurePosixPath

from .._util import durable
from .._util.log import logger
from .lock import Lock
from .storage import files, outage
from .storage.locations import Location
from .storage.storage import Stamp
from .storage.working_copy import WorkingCopy

_PAUSE_SECONDS = 10.0
_BYTES_A_SECOND = 100_000  # an upload is of the whole file, so a large one is sent less often


class Mirror:
    """A run's folder as a local one. For a run on a disk, that is the folder itself."""

    def __init__(self, folder: Location, lock: Lock) -> None:
        self._copy, self._lock = WorkingCopy(folder), lock
        self._is_running = False
        self._asked: set[str] = set()
        self._sent: dict[str, Stamp] = {}
        self._sent_at: dict[str, float] = {}
        self._fetching, self._sending = threading.Lock(), threading.Lock()

    def local_path(self, name: str) -> Path:
        """The local file or folder for `name`, with what the run has under that name."""
        relative = PurePosixPath(name)
        if relative.is_absolute() or ".." in relative.parts or not relative.parts:
            raise ValueError(
                f"Name a file or folder inside log_dir, such as 'a.csv', not {name!r}."
            )
        if self._copy.is_temporary:
            self._fetch(str(relative))
        path = self._copy.path / relative
        if len(relative.parts) > 1:
            path.parent.mkdir(parents=True, exist_ok=True)
        return path

    def _fetch(self, name: str) -> None:
        if not self._is_running:
            raise RuntimeError(
                "A local file is uploaded only while the trainer trains or evaluates. Ask for it "
                f"in a hook, or write to the bucket: (trainer.log_dir / {name!r}).write_bytes(...)"
            )
        path = self._copy.path
        if name in self._asked and (name not in self._sent or (path / name).exists()):
            return
        with self._fetching:
            there = self._copy.names_in(name) or [name] * (self._copy.place / name).is_file()
            new = {found for found in there if not (path / found).exists()}
            self._copy.fetch(new)
            self._sent |= {n: stamp for n, stamp in files.stamps(path).items() if n in new}
            self._asked.add(name)

    def flush(self) -> None:
        """Returns once the bucket has all that has been written."""
        if self._is_running:
            self._send(is_urgent=True)

    def _send(self, is_urgent: bool) -> None:
        with self._sending:
            with self._fetching:
                changed = dict(files.stamps(self._copy.path).items() - self._sent.items())
            now = time.monotonic()
            due = [
                name
                for name, (size, _) in changed.items()
                if is_urgent or now - self._sent_at.get(name, -size) >= size / _BYTES_A_SECOND
                if not any(map(durable.is_partial, name.split("/")))
                and not (self._copy.path / name).is_symlink()
            ]
            if due:
                self._lock.confirm()
                outage.each(self._upload, due)
            self._sent |= {name: changed[name] for name in due}
            self._sent_at |= dict.fromkeys(due, now)

    def _upload(self, name: str) -> None:
        try:
            self._copy.upload([path := self._copy.path / name], may_grow=True)
        except FileNotFoundError:
            if path.exists():  # or else it was only a library's temporary file
                raise

    def _keep_sending(self, over: threading.Event) -> None:
        while not over.wait(_PAUSE_SECONDS) and not self._lock.is_lost():
            with contextlib.suppress(OSError, RuntimeError), outage.impatient():
                self._send(is_urgent=False)

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        """It may be nested. The outermost uploads what is left."""
        if self._is_running or not self._copy.is_temporary:
            yield
            return
        self._is_running, over = True, threading.Event()
        self._asked, self._sent, self._sent_at = set(), {}, {}
        _ = self._copy.path  # before two threads could each make one
        threading.Thread(
            target=self._keep_sending, args=(over,), name="flowtrain-uploads", daemon=True
        ).start()
        try:
            yield
        except BaseException:
            try:
                self.flush()
            except (OSError, RuntimeError) as error:
                logger.error("The newest logs were not uploaded: %s", error)
            raise
        else:
            self.flush()
        finally:
            over.set()
            self._is_running = False
            with self._sending:
                self._copy.release()
