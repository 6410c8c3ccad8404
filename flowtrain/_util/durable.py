"""Writing files so that a crash or a power cut leaves either the old state or the new."""

import contextlib
import errno
import os
import uuid
from collections.abc import Iterator
from pathlib import Path

_PARTIAL = ".partial-"


def sync(path: Path) -> None:
    """Forces a file, or a folder's list of names, onto the disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.ENOTSUP):  # some network file systems
            raise
    finally:
        os.close(descriptor)


def partial_name(tag: str = "") -> str:
    """A temporary name. Anything that still has such a name after a crash can be deleted."""
    return f"{_PARTIAL}{tag or uuid.uuid4().hex}"


def is_partial(name: str) -> bool:
    return name.startswith(_PARTIAL)


@contextlib.contextmanager
def replacing(target: Path) -> Iterator[Path]:
    """Gives a temporary file to write, which is renamed to `target` unless there is an error."""
    partial = target.parent / partial_name()
    try:
        yield partial
        partial.replace(target)
    finally:
        partial.unlink(missing_ok=True)


def write(target: Path, data: bytes, synced: bool = True) -> None:
    """Replaces a file atomically. Unless it is `synced`, a power cut may still lose it."""
    with replacing(target) as partial:
        partial.write_bytes(data)
        if synced:
            sync(partial)
    if synced:
        sync(target.parent)
