"""What a token cache is named after: all that is known of the pipeline that it was made from."""

import hashlib
import os
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from flowtrain._util import durable

from ..core import datapoints
from ..core.checksums import checksum
from ..core.combinators import Concat, Repeat, Window
from ..core.files import FileStream
from ..core.flow import UserStream
from ..core.foreign import is_library_instance
from ..core.node import Arrays, Files, Items, Node
from ..core.pool import Prefetch
from ..core.primitives import Shuffle, Table
from ..identity import sources_of
from ..tables.splits import Subset
from .token_cache import locked

_SETTLED_SECONDS = 2  # two writes within one tick of a file system's clock get the same time
# Their output follows from their inputs and their settings. Any other node may run the user's code.
_DESCRIBED_IN_FULL = FileStream, Prefetch, Shuffle, Concat, Repeat, Window, Subset


def is_known(node: Node) -> bool:
    """Whether `description` covers everything that decides the node's datapoints."""
    if isinstance(node, Table):
        items = _in_memory(node)  # any other object could compute its text
        return items is not None and all(isinstance(x, str | dict | list | tuple) for x in items)
    return isinstance(node, _DESCRIBED_IN_FULL) and all(map(is_known, node.parents))


def description(node: Node, root: Path) -> list[Any]:
    """Its sources' contents and its stages' settings. Files' checksums are noted in `root`."""
    return [[_source_checksum(source, root) for source in sources_of(node)], _stages(node)]


def _stages(node: Node) -> Any:
    if isinstance(node, Prefetch):
        return _stages(node.parent)
    settings = [getattr(node, name, None) for name in ("size", "times", "settings")]
    return type(node).__name__, settings, [_stages(parent) for parent in node.parents]


def _in_memory(source: Node) -> Any:
    """All that a source holds, or None if it would have to be asked for each datapoint."""
    match source.origin:
        case Items(items) if type(items) in (list, tuple, np.ndarray):
            return items
        case Items(items) if is_library_instance(items, "pandas.api.extensions", "ExtensionArray"):
            return items
        case Arrays(columns) if {*map(type, datapoints.fields(columns).values())} == {np.ndarray}:
            return [columns]
    return None


def _source_checksum(source: Node, root: Path) -> str:
    if isinstance(source.origin, Files):
        return checksum([_files_checksum(source.origin.paths, root), source.origin.labels])
    if (items := _in_memory(source)) is not None:
        are_files = all(isinstance(x, Path) and x.is_file() for x in items)
        return checksum([_files_checksum([*items], root)] if are_files else items)
    own = source.flow if isinstance(source, UserStream) else getattr(source.origin, "items", None)
    return checksum([getattr(own, "data_version", None)])


def _files_checksum(paths: Sequence[Any], root: Path) -> str:
    """The checksum of all their bytes, which is noted down until a file's size or times change."""
    stats = [(x.st_size, x.st_mtime_ns, x.st_ctime_ns, x.st_ino) for x in map(os.stat, paths)]
    note = root / "files" / checksum([[os.fspath(path) for path in paths], stats])
    if note.exists():
        return note.read_text()
    changed = max((stat[2] for stat in stats), default=0) / 1e9
    if time.time() < changed + _SETTLED_SECONDS or not os.access(root, os.W_OK):
        return checksum(map(_file_checksum, paths))
    with locked(note):
        if not note.exists():
            durable.write(note, checksum(map(_file_checksum, paths)).encode())
    return note.read_text()


def _file_checksum(path: Any) -> bytes:
    with open(path, "rb") as file:
        return hashlib.file_digest(file, "sha256").digest()
