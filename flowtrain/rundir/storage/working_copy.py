"""Local copies of a bucket's files, for libraries that need a disk."""

import atexit
import contextlib
import functools
import os
import shutil
import tempfile
import uuid
import weakref
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import cast

import filelock

from ..._util import durable
from . import files, outage
from .locations import Location, storage_of

_PREFIX = "flowtrain-copies-"


@functools.cache
def _scratch(pid: int) -> tuple[Path, filelock.BaseFileLock]:
    """This process's folder in TMPDIR. A lock tells it from those that killed processes left."""
    temporary = Path(tempfile.gettempdir())
    for other in temporary.glob(f"{_PREFIX}*/"):
        with contextlib.suppress(OSError), _lock(other).acquire(0):  # a timeout is an OSError
            _remove_scratch(other, pid)
    folder = temporary / f"{_PREFIX}{uuid.uuid4().hex}"
    (lock := _lock(folder)).acquire()
    folder.mkdir(mode=0o700)
    atexit.register(_remove_scratch, folder, pid)
    return folder, lock


def _lock(scratch: Path) -> filelock.BaseFileLock:
    return filelock.FileLock(f"{scratch}.lock", thread_local=False)


def _remove_scratch(folder: Path, pid: int) -> None:
    if os.getpid() == pid:
        shutil.rmtree(folder, ignore_errors=True)
        Path(f"{folder}.lock").unlink(missing_ok=True)


def _remove(folder: Path, pid: int) -> None:
    if os.getpid() == pid:  # a forked worker must leave it alone
        shutil.rmtree(folder, ignore_errors=True)


class WorkingCopy:
    """A folder to work in. On a disk it is `place` itself, and nothing is ever copied.

    Attributes:
        place: Where the files belong.
        is_temporary: True if `path` is not the place, but a folder that only this process sees.
    """

    def __init__(self, place: Location) -> None:
        self.place, self._storage = place, storage_of(place)
        self.is_temporary = not self._storage.is_local

    @functools.cached_property
    def path(self) -> Path:
        if not self.is_temporary:
            return cast(Path, self.place)
        folder = Path(tempfile.mkdtemp(dir=_scratch(os.getpid())[0]))
        weakref.finalize(self, _remove, folder, os.getpid())
        return folder

    def names_in(self, folder: str) -> list[str]:
        """The files in and below one of the place's folders. A disk has none to fetch."""
        found = files.stamps(self.place / folder) if self.is_temporary else ()
        return [f"{folder}/{name}" for name in found]

    def fetch(self, names: Iterable[str]) -> Path:
        """Downloads those of the files that are in the place and not yet here. Returns `path`."""
        path = self.path
        if self.is_temporary:
            outage.each(self._fetch, {name for name in names if not (path / name).exists()})
        return path

    def _fetch(self, name: str) -> None:
        source, target = self.place / name, self.path / name
        if not target.resolve().is_relative_to(self.path.resolve()):
            raise ValueError(f"{name} is outside {self.place}.")
        target.parent.mkdir(parents=True, exist_ok=True)
        with contextlib.suppress(FileNotFoundError), self._partial() as partial:
            self._storage.download(source, partial)
            partial.replace(target)

    @contextlib.contextmanager
    def _partial(self) -> Iterator[Path]:
        partial = self.path / durable.partial_name()
        try:
            yield partial
        finally:
            partial.unlink(missing_ok=True)

    def upload(self, paths: Iterable[Path], may_grow: bool = False) -> None:
        """Puts files of `path` in their place. Of one that `may_grow`, a snapshot is sent."""

        def send(path: Path) -> None:
            target = self.place / path.relative_to(self.path)
            with self._partial() as partial:
                source = Path(shutil.copyfile(path, partial)) if may_grow else path
                self._storage.upload(source, target)

        if self.is_temporary:
            outage.each(send, paths)

    def release(self) -> None:
        """Frees the local disk. Files can be fetched again afterwards."""
        if self.is_temporary and (folder := vars(self).pop("path", None)):
            shutil.rmtree(folder, ignore_errors=True)
