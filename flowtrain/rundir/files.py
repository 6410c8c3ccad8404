"""Changing a run's files, on a disk or in a bucket, so that a kill leaves nothing half done.

Where a folder cannot be renamed, it is copied or deleted file by file. For that long a mark stands
beside it, `.unfinished-<name>`, and a folder that has a mark counts as absent.
"""

import contextlib
import errno
import functools
import os
import shutil
import time
from collections.abc import Iterable
from pathlib import Path

from .._util import durable
from . import outage
from .bucket import BucketPath
from .locations import Location

Stamp = tuple[int, int]
"""A file's size and the time of its last change."""

_MARK = ".unfinished-"
# Cloud Storage FUSE says EMFILE of a folder that it will not rename.
_CANNOT_RENAME = (errno.ENOTSUP, errno.ENOSYS, errno.EMFILE, errno.EXDEV, errno.EPERM)
_BUCKET_PACE, _LOOKS = 4, 30


def pace(place: Location) -> int:
    """By how much to slow polling down, since each request to a bucket is paid for."""
    return _BUCKET_PACE if isinstance(place, BucketPath) else 1


def write(target: Location, data: bytes, sync: bool = True) -> None:
    """Replaces a file at once. Without `sync`, a power cut may still lose it."""
    if isinstance(target, BucketPath):
        target.write_bytes(data)
    else:
        durable.write(target, data, sync)


def create(target: Location, data: bytes) -> None:
    """Writes a new file, or raises FileExistsError. Of several writers, one wins."""
    if isinstance(target, Path):
        with target.open("xb") as file:
            file.write(data)
        return
    try:
        target._create(data)
    except FileExistsError:
        if target.read_bytes() != data:  # or it was ours, and only the answer got lost
            raise


def is_taken(path: Location) -> bool:
    return os.path.lexists(path) if isinstance(path, Path) else path.exists()


def matching(folder: Location, pattern: str) -> list[Location]:
    """The paths that match a glob pattern, sorted."""
    found: Iterable[Location] = folder.glob(pattern)
    return sorted(found, key=str)


def stamps(folder: Location) -> dict[str, Stamp]:
    """The stamp of each file in and below a folder, by its relative path."""
    if isinstance(folder, BucketPath):
        return dict(folder._files())
    found = {}
    for path in folder.rglob("*"):
        with contextlib.suppress(FileNotFoundError):
            if path.is_file():
                status = path.stat()
                found[path.relative_to(folder).as_posix()] = status.st_size, status.st_mtime_ns
    return found


def identity(file: Location) -> tuple[int, int]:
    """What tells a file from a copy that another host has under the same path."""
    if isinstance(file, BucketPath):
        return 0, 0
    status = file.stat()
    return status.st_ino, status.st_ctime_ns


def age(file: Location) -> float:
    """The seconds since a file was written, by its storage's clock alone. It needs write access."""
    return _clock_offset(file.parent) + time.monotonic() - file.stat().st_mtime_ns / 1e9


def changes(file: Location, seconds: float) -> bool:
    """Watches a file until it is rewritten, or has been seen unchanged for so long.

    Only the pauses between two answers count, so that an outage does not pass for silence.
    """
    first, pause, unchanged = file.read_bytes(), seconds / _LOOKS, 0
    while unchanged < _LOOKS:
        time.sleep(pause)
        asked = time.monotonic()
        if file.read_bytes() != first:
            return True
        unchanged = unchanged + 1 if time.monotonic() - asked < seconds / 3 else 0
    return False


@functools.cache
def _clock_offset(folder: Location) -> float:
    (probe := folder / durable.partial_name()).write_bytes(b"")
    try:
        return probe.stat().st_mtime_ns / 1e9 - time.monotonic()
    finally:
        probe.unlink()


def link(source: Location, target: Location) -> bool:
    """Gives a file a second name. Returns False if that took a copy."""
    if isinstance(source, Path) and isinstance(target, Path):
        target.parent.mkdir(parents=True, exist_ok=True)
        with contextlib.suppress(OSError):
            os.link(source, target)
            durable.sync(target)
            return True
    _copy(source, target)
    return False


def _copy(source: Location, target: Location) -> None:
    if isinstance(source, BucketPath) and isinstance(target, BucketPath):
        target._copy_from(source)
    else:
        target.parent.mkdir(parents=True, exist_ok=True)
        durable.sync(Path(shutil.copyfile(source, target)))


def sync(path: Location) -> None:
    """Forces a file, or a folder's list of names, onto the disk. A bucket needs no such call."""
    if isinstance(path, Path):
        durable.sync(path)


def _mark(folder: Location) -> Location:
    return folder.parent / f"{_MARK}{folder.name}"


def is_whole(folder: Location) -> bool:
    """True if the folder is there, and is not being copied or deleted."""
    return folder.is_dir() and not _mark(folder).exists()


def whole_entries(folder: Location) -> list[Location]:
    """A folder's entries, without the marks and the unfinished folders that they name."""
    # Not `glob`, which takes a folder that it may not read for an empty one.
    found = {path.name: path for path in folder.iterdir()} if folder.is_dir() else {}
    return [p for n, p in found.items() if not n.startswith(_MARK) and _MARK + n not in found]


def _renamed(source: Location, target: Location) -> bool:
    if not (isinstance(source, Path) and isinstance(target, Path)):
        return False
    try:
        source.replace(target)
    except OSError as error:
        if error.errno not in _CANNOT_RENAME:
            raise
        return False
    return True


def move(source: Location, target: Location) -> None:
    """Moves a file or a folder. At every moment, one of the two is whole."""
    target.parent.mkdir(parents=True, exist_ok=True)
    if _mark(target).exists():
        _delete_marked(target)
    if _renamed(source, target):
        return
    if not source.is_dir():
        _copy(source, target)
        source.unlink()
        return
    write(_mark(target), b"")
    is_spare = durable.is_partial(source.name)  # so it need not stay whole meanwhile

    def bring(name: str) -> None:
        (target / name).parent.mkdir(parents=True, exist_ok=True)
        if not (is_spare and _renamed(source / name, target / name)):
            _copy(source / name, target / name)

    outage.each(bring, stamps(source))
    _mark(target).unlink()
    discard(source)


def move_entries(source: Location, target: Location) -> None:
    """Like `move`, for a folder that will be filled again and so must never get a mark."""
    target.parent.mkdir(parents=True, exist_ok=True)
    if not _renamed(source, target):
        remove_unfinished(source)
        # By their numbers, so that the newest checkpoint is the last to go.
        for path in sorted(whole_entries(source), key=lambda path: (len(path.name), path.name)):
            move(path, target / path.name)


def discard(folder: Location) -> None:
    """Deletes a folder so that nobody sees a part of it."""
    if durable.is_partial(folder.name):
        _delete(folder)
    elif _renamed(folder, partial := folder.parent / durable.partial_name()):
        _delete(partial)
    else:
        write(_mark(folder), b"")
        _delete_marked(folder)


def _delete(folder: Location) -> None:
    if isinstance(folder, Path):
        shutil.rmtree(folder, ignore_errors=True)
    else:
        outage.each(lambda name: (folder / name).unlink(), folder._files())


def _delete_marked(folder: Location) -> None:
    _delete(folder)
    # Some servers go on listing an empty folder for a while.
    if folder not in folder.parent.iterdir():
        _mark(folder).unlink(missing_ok=True)


def remove_marked(folder: Location) -> None:
    for mark in matching(folder, f"{_MARK}*"):
        _delete_marked(folder / mark.name.removeprefix(_MARK))


def remove_unfinished(folder: Location) -> None:
    """Deletes what killed saves, moves and deletions have left in a folder."""
    for path in matching(folder, durable.partial_name("*")):
        _delete(path)
    remove_marked(folder)
