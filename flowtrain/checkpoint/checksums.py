"""Checksums of a checkpoint's files, in blocks that threads and processes can share out."""

import hashlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import NamedTuple

import google_crc32c

from .._util import durable
from ..rundir.storage.working_copy import WorkingCopy
from .formats.format6 import BLOCK_BYTES, Files, FileSums

_READ_BYTES = 1 << 20  # the least for which google_crc32c releases the GIL


def _crc32c(path: Path, offset: int) -> str:
    """The checksum of the block that begins at `offset`."""
    checksum, left = 0, BLOCK_BYTES
    with path.open("rb", buffering=0) as file:
        file.seek(offset)
        while left and (data := file.read(min(left, _READ_BYTES))):
            checksum, left = google_crc32c.extend(checksum, data), left - len(data)
    return f"{checksum:08x}"


def sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _offsets(size: int) -> range:
    return range(0, max(size, 1), BLOCK_BYTES)  # an empty file has one block


def _threads() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(thread_name_prefix="flowtrain-checksum")


def sync_and_sum(folder: Path, paths: Sequence[Path]) -> Files:
    """Forces the files onto the disk, and returns their checksums by their paths in `folder`."""
    sizes = {path: path.stat().st_size for path in paths}
    with _threads() as threads:
        sums = {path: threads.map(partial(_crc32c, path), _offsets(sizes[path])) for path in paths}
        list(threads.map(durable.sync, paths))
    return {
        path.relative_to(folder).as_posix(): FileSums(size=sizes[path], crc32c=list(sums[path]))
        for path in paths
    }


class Block(NamedTuple):
    """A stretch of the file `name`, with the test of its checksum."""

    name: str
    size: int
    matches: Callable[[], bool]


def crc32c_blocks(folder: Path, files: Files) -> Iterator[Block]:
    def matches(path: Path, file_size: int, offset: int, checksum: str) -> bool:
        return path.stat().st_size == file_size and _crc32c(path, offset) == checksum

    for name, file in files.items():
        for offset, checksum in zip(_offsets(file["size"]), file["crc32c"], strict=True):
            test = partial(matches, folder / name, file["size"], offset, checksum)
            yield Block(name, min(BLOCK_BYTES, file["size"] - offset), test)


def sha256_blocks(copy: WorkingCopy, digests: Mapping[str, str]) -> Iterator[Block]:
    """Before format 4, a file has one checksum, and so is one block."""

    def matches(path: Path, digest: str) -> bool:
        return sha256(path) == digest

    for name, digest in digests.items():
        size = file.stat().st_size if (file := copy.place / name).is_file() else 0
        yield Block(name, size, partial(matches, copy.path / name, digest))


def share(blocks: Sequence[Block], number: int, count: int) -> list[Block]:
    """Cuts the blocks into `count` runs of about as many bytes each, and returns one of them."""
    total, before, chosen = sum(block.size for block in blocks), 0, []
    for block in blocks:
        if (before + block.size // 2) * count // (total + 1) == number:
            chosen.append(block)
        before += block.size
    return chosen


def first_damage(copy: WorkingCopy, blocks: Sequence[Block]) -> tuple[str, str] | None:
    """The name of the first file that is damaged, and how."""
    copy.fetch(block.name for block in blocks)
    threads = _threads()
    try:
        return next(filter(None, threads.map(_damage, blocks)), None)
    finally:
        threads.shutdown(cancel_futures=True)


def _damage(block: Block) -> tuple[str, str] | None:
    try:
        return None if block.matches() else (block.name, "does not match its checksum")
    except (FileNotFoundError, NotADirectoryError, IsADirectoryError):
        return block.name, "is missing"
