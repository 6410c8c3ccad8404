"""The `Storage` of a file system, which may be a shared one or a mounted bucket."""

import contextlib
import errno
import os
import shutil
from pathlib import Path

import filelock

from ..._util import durable
from .storage import Stamp

# Cloud Storage FUSE says EMFILE of a folder that it will not rename.
_CANNOT_RENAME = (errno.ENOTSUP, errno.ENOSYS, errno.EMFILE, errno.EXDEV, errno.EPERM)
_NO_FLOCK = (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP)


class Disk:
    is_local, pace = True, 1

    def write(self, target: Path, data: bytes, sync: bool = True) -> None:
        durable.write(target, data, sync)

    def create(self, target: Path, data: bytes) -> None:
        with target.open("xb") as file:
            file.write(data)

    def sync(self, path: Path) -> None:
        durable.sync(path)

    def copy(self, source: Path, target: Path) -> None:
        target.parent.mkdir(parents=True, exist_ok=True)
        durable.sync(Path(shutil.copyfile(source, target)))

    upload = download = copy

    def link(self, source: Path, target: Path) -> bool:
        target.parent.mkdir(parents=True, exist_ok=True)
        try:
            os.link(source, target)
        except OSError:
            return False
        durable.sync(target)
        return True

    def rename(self, source: Path, target: Path) -> bool:
        try:
            source.replace(target)
        except OSError as error:
            if error.errno not in _CANNOT_RENAME:
                raise
            return False
        return True

    def delete(self, folder: Path) -> None:
        shutil.rmtree(folder, ignore_errors=True)

    def is_taken(self, path: Path) -> bool:
        return os.path.lexists(path)

    def stamps(self, folder: Path) -> dict[str, Stamp]:
        found = {}
        for path in folder.rglob("*"):
            with contextlib.suppress(FileNotFoundError):
                if path.is_file():
                    status = path.stat()
                    found[path.relative_to(folder).as_posix()] = status.st_size, status.st_mtime_ns
        return found

    def identity(self, file: Path) -> tuple[int, int]:
        status = file.stat()
        return status.st_ino, status.st_ctime_ns

    def flock(self, file: Path) -> contextlib.AbstractContextManager[object] | None:
        try:
            return filelock.FileLock(file, fallback_to_soft=False).acquire(0)
        except filelock.Timeout:
            raise BlockingIOError(errno.EAGAIN, "The file is locked", str(file)) from None
        except OSError as error:
            if error.errno not in _NO_FLOCK:
                raise
            return None

    def relative(self, path: Path, folder: object) -> str | None:
        return os.path.relpath(path, folder) if isinstance(folder, Path) else None
