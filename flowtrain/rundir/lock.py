"""One live process to a run's folder.

Where the storage has `flock`, that is the claim, and the system drops it when its process dies.
Elsewhere it is a lease: a numbered file that its holder keeps rewriting. To take over, a process
creates the next number, which only one can. A holder counts as dead once another has watched its
file stand still, so no two clocks are compared.
"""

import contextlib
import os
import socket
import threading
import uuid
from collections.abc import Callable, Iterator

from .._util.log import logger
from . import status
from .storage import files, outage
from .storage.locations import Location, storage_of

_LOCK, _LEASE, _OWNER = ".lock", ".lease-", ".owner"
_LEASE_SECONDS = 30.0
_BEATS = 3  # in the time that the lease takes to run out
_RELEASED = b"released"


class _Taken(Exception):
    """A live process has the folder."""


class FolderLost(RuntimeError):
    """The folder of a live run has been deleted, moved or taken over."""

    def __init__(self, path: Location) -> None:
        super().__init__(
            f"The folder {path} was deleted, moved or taken over by another run while this run "
            "was training in it, so this run has stopped without saving there. If you moved it, "
            "set log_dir to its new place to resume."
        )


class Lock:
    """The claim on a run's folder. Only the chief holds it."""

    def __init__(self, folder: Location) -> None:
        self._folder, self._storage = folder, storage_of(folder)
        self._token: bytes | None = None
        self._seen_lost = False

    @contextlib.contextmanager
    def held(self) -> Iterator[None]:
        """Claims the folder. The claim of a dead process, however it died, is no obstacle."""
        with contextlib.ExitStack() as stack:
            try:
                self._folder.mkdir(parents=True, exist_ok=True)
                stack.enter_context(self._claim())
                token = f"{os.getpid()} on {socket.gethostname()}\n{uuid.uuid4().hex}".encode()
                files.write(self._folder / _OWNER, token)
            except (BlockingIOError, _Taken):
                raise RuntimeError(
                    f"Another live process{self._owner()} is training in {self._folder}. Wait for "
                    "it or stop it, or choose another log_dir."
                ) from None
            except OSError as error:
                raise type(error)(
                    f"Cannot write to log_dir {self._folder}: {error.strerror}. "
                    "Set log_dir to a folder that you can write to."
                ) from error
            self._token, self._seen_lost = token, False
            try:
                with stack.pop_all():
                    yield
            finally:
                self._token = None

    @contextlib.contextmanager
    def _claim(self) -> Iterator[None]:
        if (flock := self._storage.flock(self._folder / _LOCK)) is None:
            with _leased(self._folder, _LEASE_SECONDS, self._look):
                yield
            return
        with flock:
            # A mounted bucket grants a flock on each host by itself.
            if status.is_alive_elsewhere(self._folder):
                raise _Taken
            yield

    def _owner(self) -> str:
        try:
            return f" ({(self._folder / _OWNER).read_text().splitlines()[0]})"
        except (OSError, IndexError):
            return ""

    def _look(self) -> bool:
        token = self._token
        try:
            self._seen_lost = token is not None and (self._folder / _OWNER).read_bytes() != token
        except (FileNotFoundError, NotADirectoryError):
            self._seen_lost = True
        return self._seen_lost

    def is_lost(self) -> bool:
        """True if this process claimed the folder, and the path now leads to another or to none.

        Of a bucket it tells what the lease last saw, so that it never waits.
        """
        if not self._storage.is_local:
            return self._token is not None and self._seen_lost
        try:
            return self._look()
        except OSError:  # a shared disk's hiccup proves nothing
            return False

    def check(self) -> None:
        if self.is_lost():
            raise FolderLost(self._folder)

    def confirm(self) -> None:
        """Like `check`, but as of now, however long a bucket takes to answer."""
        if not self._storage.is_local:
            self._look()
        self.check()


def _lease_numbers(folder: Location) -> list[int]:
    found = (path.name.removeprefix(_LEASE) for path in folder.glob(f"{_LEASE}*"))
    return sorted(int(number) for number in found if number.isdecimal())


def _take_lease(folder: Location, seconds: float) -> Location:
    last = max(_lease_numbers(folder), default=0)
    old, new = folder / f"{_LEASE}{last}", folder / f"{_LEASE}{last + 1}"
    try:
        if last and old.read_bytes() != _RELEASED:
            logger.info("Waiting up to %.0f s to see if the last process is alive.", seconds)
            if files.changes(old, seconds) and old.read_bytes() != _RELEASED:
                raise _Taken
    except FileNotFoundError:  # its successor has deleted it
        raise _Taken from None
    try:
        storage_of(new).create(new, uuid.uuid4().hex.encode())
    except FileExistsError:
        raise _Taken from None
    # A process that was held up may have created a number that others had passed and deleted.
    *earlier, newest = _lease_numbers(folder)
    if newest != last + 1:
        raise _Taken
    for number in earlier:
        (folder / f"{_LEASE}{number}").unlink()
    return new


@contextlib.contextmanager
def _leased(folder: Location, seconds: float, is_lost: Callable[[], bool]) -> Iterator[None]:
    """Holds the lease, or raises `_Taken`. It is no longer renewed once `is_lost` says so."""
    file, over = _take_lease(folder, seconds), threading.Event()

    def renew(content: bytes) -> None:
        with contextlib.suppress(OSError), outage.impatient():
            if not is_lost():
                files.write(file, content, sync=False)

    def beat() -> None:
        while not over.wait(seconds / _BEATS):
            renew(uuid.uuid4().hex.encode())
        renew(_RELEASED)

    thread = threading.Thread(target=beat, name="flowtrain-lease", daemon=True)
    thread.start()
    try:
        yield
    finally:
        over.set()
        thread.join(seconds)
