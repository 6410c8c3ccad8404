"""Finding the image files that a table's cells stand for."""

import functools
import os
import re
from collections import defaultdict
from collections.abc import Callable

from ..core.checksums import evenly_spaced
from ..core.frames import folded
from ..vision.sources import EXTENSIONS

_MOST_LOOKUPS = 1024  # of files or folders, since millions would take long on a network's disk
_ON_WINDOWS = re.compile(r"[A-Za-z]:/|//")


class NoSingleFile(Exception):
    """The name at `index` stands for no file, or for several."""

    def __init__(self, index: int, matches: list[str]) -> None:
        self.index, self.matches = index, matches


def find_files(names: list[str], root: str) -> list[str]:
    """The file of each name, which may lack its extension or be written as on Windows."""
    names = [name.replace("\\", "/") for name in names]
    root = os.path.join(root, "")  # a join for each name would take longer than reading the table
    paths = [name if name.startswith("/") else root + name for name in names]
    if _exist(paths):
        return paths
    finder, start = _Finder(), 0
    if _ON_WINDOWS.match(shared := os.path.commonprefix(names)):  # noqa: RUF071
        # The folders that all names share are dropped one by one, until the rest is under the root.
        starts = [slash.end() for slash in re.finditer("/+", shared)]
        start = next((x for x in starts if finder.files(os.path.join(root, names[0][x:]))), 0)
    for index, name in enumerate(names):
        if len(matches := finder.files(os.path.join(root, name[start:]))) != 1:
            raise NoSingleFile(index, matches)
        paths[index] = matches[0]
    return paths


def _exist(paths: list[str]) -> bool:
    """Whether each is a file. Only paths in very many folders are spot-checked."""
    folders = {path.rpartition("/")[0] + "/" for path in paths}
    if len(paths) <= _MOST_LOOKUPS or len(folders) > _MOST_LOOKUPS:
        return all(map(os.path.isfile, evenly_spaced(paths, _MOST_LOOKUPS)))
    missing = set(paths)
    for folder in filter(os.path.isdir, folders):
        entries = os.scandir(folder)
        missing.difference_update(x.path for x in entries if not x.is_dir(follow_symlinks=False))
    return not missing


class _Finder:
    """Looks a path up by its exact name first, and then as Windows and macOS would."""

    def __init__(self) -> None:
        self._folder = functools.cache(self._find_folder)
        self._entries = functools.cache(_entries)

    def files(self, path: str, are_folders: bool = False) -> list[str]:
        folder, name = os.path.split(path)
        folder = self._folder(folder)
        found = self._entries(folder, str, are_folders).get(name)
        found = found or self._entries(folder, folded, are_folders).get(folded(name), [])
        return [os.path.join(folder, x) for x in ([name] if name in found else found)]

    def _find_folder(self, path: str) -> str:
        matches = [] if os.path.isdir(path) else self.files(path, are_folders=True)
        return matches[0] if len(matches) == 1 else path


def _entries(folder: str, key: Callable[[str], str], are_folders: bool) -> dict[str, list[str]]:
    """A folder's files or subfolders by name. An image is also known without its extension."""
    found = defaultdict(list)
    for entry in list(os.scandir(folder)) if os.path.isdir(folder) else ():
        if entry.is_dir() == are_folders:
            found[key(entry.name)].append(entry.name)
            if entry.name.lower().endswith(EXTENSIONS):
                found[key(entry.name.rpartition(".")[0])].append(entry.name)
    return found
