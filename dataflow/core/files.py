"""Finding files, and the node that reads a corpus's files one after another."""

import itertools
import os
import unicodedata
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from flowtrain._util.text import some

from .chunk import Chunk
from .keys import permute
from .node import Context, Files, LongStream, Place
from .warn import warn_once

StrPath = str | os.PathLike[str]
Paths = StrPath | Iterable[StrPath]
ReadFile = Callable[[str, int], Iterator[tuple[Any, int]]]
"""`read(path, skip)` skips lines or rows, then yields each datapoint with the next `skip`."""


def cache_folder(name: str) -> Path:
    if root := os.environ.get("FLOWTRAIN_CACHE"):
        return Path(root).expanduser() / name
    return Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache").expanduser() / "flowtrain" / name


def sorted_if_set(paths: Iterable[StrPath]) -> Iterable[StrPath]:
    """Sorts a set of paths, whose own order changes from one launch to the next."""
    return sorted(paths, key=os.fspath) if isinstance(paths, set | frozenset) else paths


def list_files(paths: Paths, suffixes: tuple[str, ...], skip_scratch: bool = False) -> list[str]:
    """The given files, and those with one of `suffixes` in the given folders, sorted by path.

    `skip_scratch` leaves out what writers of tables keep for themselves, such as `_temporary/`.
    """
    found: list[str] = []
    for given in [paths] if isinstance(paths, str | os.PathLike) else paths:
        path = os.path.abspath(os.path.expanduser(given))
        if not os.path.exists(path):
            hint = " For a pattern, pass glob.glob(pattern)." if set(path) & set("*?") else ""
            raise FileNotFoundError(f"There is no file or folder {path}.{hint}")
        found += _in_folder(path, suffixes, skip_scratch) if os.path.isdir(path) else [path]
    if not found:
        raise ValueError("The list of files is empty. Check the pattern that made it.")
    # Some file systems store an accented letter as two characters.
    return sorted(found, key=lambda path: unicodedata.normalize("NFC", path).split(os.sep))


def _in_folder(folder: str, suffixes: tuple[str, ...], skip_scratch: bool) -> list[str]:
    wanted: list[str] = []
    others: list[str] = []
    for path in visible_files(folder):
        *above, name = path[len(folder) :].lower().split(os.sep)
        if skip_scratch and any(x.startswith("_") and "=" not in x for x in above):
            continue
        if name.endswith(suffixes):
            wanted.append(path)
        elif not name.startswith("_"):  # such as Spark's _SUCCESS
            others.append(os.path.relpath(path, folder))
    names, endings = some(sorted(others)), ", ".join(x for x in suffixes if x.count(".") == 1)
    fix = f"To read other files, list them, as in Path({folder!r}).rglob('*.md')."
    if not wanted:
        instead = f" It has {names}. {fix}" if others else ""
        raise FileNotFoundError(f"{folder} has no file that ends in {endings}.{instead}")
    if others:
        warn_once(f"Only the {endings} files of {folder} are read, and not {names}. {fix}")
    return wanted


def is_visible(name: str) -> bool:
    return not name.startswith(".") and name not in ("__MACOSX", "@eaDir")


def visible_files(folder: StrPath) -> Iterator[str]:
    """The files under `folder`, at any depth, in sorted order."""
    for entry in sorted(os.scandir(folder), key=lambda entry: entry.name):
        if is_visible(entry.name):
            yield from visible_files(entry.path) if entry.is_dir() else [entry.path]


class FileStream(LongStream):
    """Reads files one after another. A resume opens only the file that it stopped in.

    Attributes:
        settings: The arguments that decide what `read` makes of a file.
        unit: What a datapoint is called, before the `skip` that follows it, such as "line". If that
            depends on the file, a function of its path.
        size: The number of datapoints, if it is known without reading them.
    """

    def __init__(
        self,
        paths: list[str],
        read: ReadFile,
        shuffle: bool,
        settings: Any,
        unit: str | Callable[[str], str] | None,
        size: int | None = None,
    ) -> None:
        super().__init__()
        self.paths, self.read_file, self.shuffle, self.size = paths, read, shuffle, size
        self.origin, self.settings = Files(paths, None, None), (settings, shuffle)
        self.unit, self.counted, self.salt = unit, size is None, 1
        self.tag = f"files, {self.settings}"

    def count(self, ctx: Context) -> int:
        return super().count(ctx) if self.size is None else self.size

    def produce(self, ctx: Context, state: Any, width: int) -> Iterator[tuple[Chunk, Any]]:
        placed = self._read_files(ctx, *(state or (0, 0)))
        while group := list(itertools.islice(placed, width)):
            yield Chunk(np.arange(len(group)), [point for point, _ in group]), group[-1][1]

    def _read_files(
        self, ctx: Context, first: int, skip: int
    ) -> Iterator[tuple[Any, tuple[int, int]]]:
        for number, path in enumerate(self._paths_for_pass(ctx)[first:], first):
            for point, after in self.read_file(path, skip if number == first else 0):
                yield point, (number, after)

    def _paths_for_pass(self, ctx: Context) -> list[str]:
        order = np.arange(len(self.paths))
        if self.shuffle:
            order = permute(order, len(self.paths), ctx.key(self.salt))
        return [self.paths[index] for index in order]

    def describe(self, place: Place) -> tuple[str, Any]:
        """Where a datapoint is in its file, and the datapoint. Of a paragraph, only its end."""
        number, after = self.state_after(place)
        path = self._paths_for_pass(place.ctx)[number]
        point, _ = next(self.read_file(path, after - 1))
        unit = self.unit(path) if callable(self.unit) else self.unit
        return (f"{unit} {after} of {path}" if unit else path), point
