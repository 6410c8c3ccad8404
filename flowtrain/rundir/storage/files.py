"""Changing a run's files, on a disk or in a bucket, so that a kill leaves nothing half done.

Where a folder cannot be renamed, it is copied or deleted file by file. For that long a mark stands
beside it, `.unfinished-<name>`, and a folder that has a mark counts as absent.
"""

import functools
import time
from collections.abc import Iterable
from typing import Any

from ..._util import durable
from ..._util.checks import Refusal
from ..._util.nesting import parse_json
from . import outage
from .locations import Location, storage_of
from .storage import Stamp

_MARK = ".unfinished-"
_LOOKS = 30


def write(target: Location, data: bytes, sync: bool = True) -> None:
    """Replaces a file at once. Without `sync`, a power cut may still lose it."""
    storage_of(target).write(target, data, sync)


def read_json(file: Location, fix: str) -> Any:
    """Raises a `Refusal` that ends with `fix` if the file is no JSON, or nests too deeply."""
    try:
        return parse_json(file.read_bytes())
    except ValueError as error:
        raise Refusal(f"{file} is damaged: {error}. {fix}") from None


def stamps(folder: Location) -> dict[str, Stamp]:
    return storage_of(folder).stamps(folder)


def poll_pause(folder: Location, seconds: float) -> float:
    """How long to wait between two looks at a folder, if `seconds` would do on a disk."""
    return seconds * storage_of(folder).pace


def matching(folder: Location, pattern: str) -> list[Location]:
    """The paths that match a glob pattern, sorted."""
    found: Iterable[Location] = folder.glob(pattern)
    return sorted(found, key=str)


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


def _mark(folder: Location) -> Location:
    return folder.parent / f"{_MARK}{folder.name}"


def is_whole(folder: Location) -> bool:
    """True if the folder is there, and is not being copied or deleted."""
    return folder.is_dir() and not _mark(folder).exists()


def whole_entries(folder: Location) -> list[Location]:
    """A folder's entries, without temporary ones, marks and the folders that those name."""
    # Not `glob`, which takes a folder that it may not read for an empty one.
    found = {path.name: path for path in folder.iterdir()} if folder.is_dir() else {}
    return [
        path
        for name, path in found.items()
        if not (durable.is_partial(name) or name.startswith(_MARK) or _MARK + name in found)
    ]


def move(source: Location, target: Location) -> None:
    """Moves a file or a folder. At every moment, one of the two is whole."""
    target.parent.mkdir(parents=True, exist_ok=True)
    storage = storage_of(source)
    _delete_if_marked(target)
    if storage.rename(source, target):
        return
    if not source.is_dir():
        storage.copy(source, target)
        source.unlink()
        return
    begin_filling(target)
    is_spare = durable.is_partial(source.name)  # so it need not stay whole meanwhile

    def bring(name: str) -> None:
        (target / name).parent.mkdir(parents=True, exist_ok=True)
        if not (is_spare and storage.rename(source / name, target / name)):
            storage.copy(source / name, target / name)

    outage.each(bring, stamps(source))
    finish_filling(target)
    discard(source)


def begin_filling(folder: Location) -> None:
    """Makes a new folder count as absent until `finish_filling`."""
    _delete_if_marked(folder)
    write(_mark(folder), b"")


def finish_filling(folder: Location) -> None:
    _mark(folder).unlink()


def move_entries(source: Location, target: Location) -> None:
    """Like `move`, for a folder that will be filled again and so must never get a mark."""
    target.parent.mkdir(parents=True, exist_ok=True)
    if not storage_of(source).rename(source, target):
        remove_unfinished(source)
        # By their numbers, so that the newest checkpoint is the last to go.
        for path in sorted(whole_entries(source), key=lambda path: (len(path.name), path.name)):
            move(path, target / path.name)


def discard(folder: Location) -> None:
    """Deletes a folder so that nobody sees a part of it."""
    storage = storage_of(folder)
    if durable.is_partial(folder.name):
        storage.delete(folder)
    elif storage.rename(folder, partial := folder.parent / durable.partial_name()):
        storage.delete(partial)
    else:
        write(_mark(folder), b"")
        _delete_marked(folder)


def _delete_if_marked(folder: Location) -> None:
    if _mark(folder).exists():
        _delete_marked(folder)


def _delete_marked(folder: Location) -> None:
    storage_of(folder).delete(folder)
    # Some servers go on listing an empty folder for a while.
    if folder not in folder.parent.iterdir():
        _mark(folder).unlink(missing_ok=True)


def remove_marked(folder: Location) -> None:
    for mark in matching(folder, f"{_MARK}*"):
        _delete_marked(folder / mark.name.removeprefix(_MARK))


def remove_unfinished(folder: Location) -> None:
    """Deletes what killed saves, moves and deletions have left in a folder."""
    for path in matching(folder, durable.partial_name("*")):
        storage_of(path).delete(path)
    remove_marked(folder)
