"""What a cache of tokens is named after, so that a change of its input leads to another cache."""

import hashlib
import os
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from flowtrain._util import durable

from .core import datapoints
from .core.chunk import START
from .core.contents import checksum
from .core.digests import sample
from .core.node import Context, Node
from .core.origins import Arrays, Files, Items
from .core.pool import Prefetch
from .core.token_store import locked
from .identity import sources_of

_SAMPLED = 1024  # documents
_MOST_SAMPLED = 1 << 18  # tokens or characters
_SETTLED_SECONDS = 2  # two writes within one tick of a file system's clock get the same time


def pipeline_key(node: Node, root: Path) -> list[Any]:
    """Describes the sources and the stages of `node`, and samples what comes out of it."""
    sampled = [_bounded(row for chunk in node.read(Context(), START, 1) for row in chunk.rows())]
    if node.indexed:
        sampled.append(_bounded(_spread(node)))
    return [[_of_source(source, root) for source in sources_of(node)], _stages(node), sampled]


def _stages(node: Node) -> Any:
    if isinstance(node, Prefetch):
        return _stages(node.parent)
    settings = [getattr(node, name, None) for name in ("size", "times", "settings")]
    return type(node).__name__, settings, [_stages(parent) for parent in node.parents]


def _spread(node: Node) -> Iterator[Any]:
    """Yields datapoints from all over an indexed node, even if only the first few are taken."""
    positions = sample(range(node.count(Context())), _SAMPLED)
    for number in sorted(range(len(positions)), key=lambda number: f"{number:010b}"[::-1]):
        yield node.fetch(Context(), np.array([positions[-1 - number]])).rows()[0]


def _bounded(points: Iterator[Any]) -> str:
    """The checksum of the first points, up to a limit on their number and on their size."""
    taken, size = [], 0
    for point in points:
        taken.append(point)
        size += sum(len(x) for x in datapoints.fields(point).values() if _is_long(x))
        if len(taken) == _SAMPLED or size >= _MOST_SAMPLED:
            break
    return checksum(taken)


def _is_long(value: Any) -> bool:
    return isinstance(value, str | bytes | list) or bool(getattr(value, "ndim", 0))


def _of_source(source: Node, root: Path) -> str | None:
    match source.origin:
        case Files(paths, labels, _):
            return checksum([_of_files(paths, root), labels])
        case Items(items) if isinstance(items, list | tuple | np.ndarray):
            are_files = all(isinstance(x, Path) and x.is_file() for x in items)
            return checksum([_of_files([*items], root)] if are_files else items)
        case Arrays(columns) if {*map(type, datapoints.fields(columns).values())} == {np.ndarray}:
            return checksum([columns])
    return _bounded(_spread(source)) if source.indexed and not source.endless else None


def _of_files(paths: Sequence[Any], root: Path) -> str:
    """The checksum of all their bytes, which is noted down until a file's size or times change."""
    stats = [(x.st_size, x.st_mtime_ns, x.st_ctime_ns, x.st_ino) for x in map(os.stat, paths)]
    note = root / "files" / checksum([[os.fspath(path) for path in paths], stats])
    if note.exists():
        return note.read_text()
    changed = max((stat[2] for stat in stats), default=0) / 1e9
    if time.time() < changed + _SETTLED_SECONDS or not os.access(root, os.W_OK):
        return checksum(map(_of_file, paths))
    with locked(note):
        if not note.exists():
            durable.write(note, checksum(map(_of_file, paths)).encode())
    return note.read_text()


def _of_file(path: Any) -> bytes:
    with open(path, "rb") as file:
        return hashlib.file_digest(file, "sha256").digest()
