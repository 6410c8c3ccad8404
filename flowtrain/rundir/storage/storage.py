"""What a disk and a bucket do differently.

Paths of both kinds have the everyday methods of `pathlib.Path`. All else goes through a `Storage`.
"""

import contextlib
from pathlib import Path
from typing import Any, Protocol

Stamp = tuple[int, int]
"""A file's size and the time of its last change."""


class Storage(Protocol):
    """Each method takes paths of the storage's own kind.

    Attributes:
        is_local: True if any library can open its paths, and a look at one is quick.
        pace: By how much to slow polling down, since each request to a bucket is paid for.
    """

    is_local: bool
    pace: int

    def write(self, target: Any, data: bytes, sync: bool = True) -> None:
        """Replaces a file at once. Without `sync`, a power cut may still lose it."""

    def create(self, target: Any, data: bytes) -> None:
        """Writes a new file, or raises FileExistsError. Of several writers, one wins."""

    def sync(self, path: Any) -> None:
        """Returns once a file, or a folder's list of names, would survive a power cut."""

    def copy(self, source: Any, target: Any) -> None: ...

    def link(self, source: Any, target: Any) -> bool:
        """Gives a file a second name, if the storage can."""

    def rename(self, source: Any, target: Any) -> bool:
        """Renames a file or a folder at once, if the storage can."""

    def delete(self, folder: Any) -> None:
        """Deletes a folder, file by file."""

    def is_taken(self, path: Any) -> bool:
        """True if anything has that name, even a broken link."""

    def stamps(self, folder: Any) -> dict[str, Stamp]:
        """The stamp of each file in and below a folder, by its relative path."""

    def identity(self, file: Any) -> tuple[int, int]:
        """What tells a file from a copy that another host has under the same path."""

    def flock(self, file: Any) -> contextlib.AbstractContextManager[object] | None:
        """Takes a lock that ends with this process, if the storage has such locks.

        It raises BlockingIOError if another process has it.
        """

    def relative(self, path: Any, folder: Any) -> str | None:
        """The path from `folder`, which may be of any kind, or None if none leads there."""

    def upload(self, source: Path, target: Any) -> None:
        """Copies a local file in."""

    def download(self, source: Any, target: Path) -> None:
        """Copies a file out, to the local disk."""
