"""history.bin: the stats' history, which a run's checkpoints share so that they stay small.

Each save appends a block with the new points and a pointer to the block before it. Nothing is ever
overwritten, so a rollback only starts a second chain, and every checkpoint keeps its own.

It is a sequence of MessagePack maps. In each, `series` has the new steps and values of each stat as
little-endian int64 and float64 bytes, and `before` points to the previous block.
"""

import contextlib
import hashlib
import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import msgpack
import numpy as np

from .._util.filenames import HISTORY
from ..rundir.storage.locations import Location
from ..rundir.storage.working_copy import WorkingCopy
from .formats.format6 import Block, Series

_DTYPES = "<i8", "<f8"  # of the steps and of the values
_DEEPEST = 4  # previous/<time>/checkpoints/step-N lies so far below its run


def append(history: Path, series: Series, before: Block | None) -> Block:
    """Writes a block, which is not yet synced to the disk."""
    points = {
        name: [np.asarray(*pair).tobytes() for pair in zip(parts, _DTYPES, strict=True)]
        for name, parts in series.items()
    }
    data = msgpack.packb({"before": before, "series": points}, unicode_errors="surrogatepass")
    with history.open("ab") as file:
        offset = file.seek(0, os.SEEK_END)
        file.write(data)
    return Block(offset=offset, size=len(data), sha256=hashlib.sha256(data).hexdigest())


def has(history: Path, block: Block) -> bool:
    return _read(history, block) is not None


def _read(history: Path, block: Block) -> bytes | None:
    try:
        with history.open("rb") as file:
            file.seek(block["offset"])
            data = file.read(block["size"])
    except FileNotFoundError:
        return None
    return data if hashlib.sha256(data).hexdigest() == block["sha256"] else None


def read(checkpoint: Location, newest: Block, most: int) -> tuple[Series, bool]:
    """Returns the last `most` points of each stat, and whether all blocks could be read.

    If one is missing or damaged, the points are those after it.
    """
    above = [*checkpoint.absolute().parents[:_DEEPEST], *checkpoint.resolve().parents[:_DEEPEST]]
    copies = map(WorkingCopy, above)
    if (copy := next((c for c in copies if _is_in(c, newest)), None)) is None:
        return {}, False
    pieces: dict[str, list[list[bytes]]] = {}
    counts: dict[str, int] = {}
    is_whole = False
    for block in _chain(copy.path / HISTORY, newest):
        is_whole = block["before"] is None
        for name, parts in block["series"].items():
            if counts.get(name, 0) < most:
                pieces.setdefault(name, []).append(parts)
                counts[name] = counts.get(name, 0) + len(parts[0]) // 8
    series = {
        name: [
            np.frombuffer(b"".join(parts[index] for parts in reversed(found)), dtype)[-most:]
            for index, dtype in enumerate(_DTYPES)
        ]
        for name, found in pieces.items()
    }
    return series, is_whole


def _is_in(folder: WorkingCopy, block: Block) -> bool:
    with contextlib.suppress(PermissionError):  # as for a folder above the run's
        folder.fetch([HISTORY])
    return has(folder.path / HISTORY, block)


def _chain(history: Path, block: Block | None) -> Iterator[Mapping[str, Any]]:
    """Yields the blocks from the newest back, as far as they can be read."""
    while block is not None and (data := _read(history, block)) is not None:
        yield (contents := msgpack.unpackb(data, unicode_errors="surrogatepass"))
        block = contents["before"]
