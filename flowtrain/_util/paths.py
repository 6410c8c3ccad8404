"""Handing a folder to libraries that read a meaning into some characters of its path."""

import contextlib
import re
import tempfile
from collections.abc import Iterator
from pathlib import Path

# Orbax takes brackets and stars for a glob, a backslash for a slash and "gs:" for a bucket.
# TensorStore reserves ".__lock", and XLA takes only UTF-8.
_SPECIAL = re.compile(r"[^\w/.,=+@ -]|__lock")


@contextlib.contextmanager
def plain_path(folder: Path) -> Iterator[Path]:
    """An absolute path to `folder` with no special characters: its own, or a temporary link."""
    folder = folder.absolute()
    if not _SPECIAL.search(str(folder)):
        yield folder
        return
    with tempfile.TemporaryDirectory(prefix="flowtrain-") as temporary:
        (link := Path(temporary, "link")).symlink_to(folder)
        yield link
