"""Writing a run's frozen weights once.

The first checkpoint has them in its folder `frozen`, and each later one gets hard links to those
files. So every checkpoint is whole by itself: none can be orphaned by deleting or moving another.
"""

import weakref
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from ..dataflow.core.warn import warn_once
from ..parallel import processes
from ..rundir.storage import outage
from ..rundir.storage.files import stamps
from ..rundir.storage.locations import Location, storage_of
from ..rundir.storage.storage import Stamp
from ..rundir.storage.working_copy import WorkingCopy
from . import arrays
from .formats.format6 import FROZEN, Files, FileSums
from .staging import Staging


class _File(NamedTuple):
    sums: FileSums
    stamp: Stamp | None


def _stamps(checkpoint: Location) -> dict[str, Stamp]:
    return {f"{FROZEN}/{name}": stamp for name, stamp in stamps(checkpoint / FROZEN).items()}


class ConstantFiles:
    """Knows which of the live arrays are on the disk already, and in which checkpoint."""

    def __init__(self) -> None:
        self._entries: dict[int, tuple[weakref.ref[Any], dict[str, Any]]] = {}
        self._home: Location = Path()
        self._files: dict[str, _File] = {}

    def entry(self, array: Any) -> dict[str, Any] | None:
        """The array's entry for a checkpoint's index, if it is one of the frozen ones."""
        known = self._entries.get(id(array))
        return known[1] if known and known[0]() is array else None

    def remember(self, live: Mapping[str, Any], index: arrays.Index) -> None:
        """Notes the arrays that `index` says are in a `frozen` folder, and forgets all others."""
        self._entries = {
            id(array): (weakref.ref(array), index[name])
            for name, array in live.items()
            if index.get(name, {}).get("under") == FROZEN
        }

    def found_in(self, checkpoint: Location, files: Files) -> None:
        """Makes a finished checkpoint the one to link to, if it has frozen weights."""
        if names := [name for name in files if name.startswith(f"{FROZEN}/")]:
            self._home, found = checkpoint, _stamps(checkpoint)
            self._files = {name: _File(files[name], found.get(name)) for name in names}

    def are_untouched(self) -> bool:
        """False if somebody has changed or removed one of the files. Ask in the chief."""
        found = _stamps(self._home) if self._files else {}
        return bool(found) and all(found.get(n) == file.stamp for n, file in self._files.items())

    def start_writing(
        self, partial: WorkingCopy, live: Mapping[str, Any], staging: Staging
    ) -> Callable[[], tuple[list[Path], Files]]:
        """Begins to give a new checkpoint the `live` frozen arrays.

        The function returned finishes that. It returns the files of the shards that this process
        wrote, and the checksums of the files that were linked instead.
        """
        if not live:
            self.remember({}, {})
            return lambda: ([], {})
        if all(map(self.entry, live.values())):
            return lambda: ([], self._link(partial.place))
        index, wait = arrays.start_writing(partial, live, staging, under=FROZEN)
        self.remember(live, index)
        return lambda: (wait(), {})

    def _link(self, partial: Location) -> Files:
        names = self._files if processes.is_chief() else {}
        storage = storage_of(partial)

        def share(name: str) -> bool:
            if not (is_linked := storage.link(self._home / name, partial / name)):
                storage.copy(self._home / name, partial / name)
            return is_linked

        if not all(outage.each(share, names)):
            warn_once(
                "The file system of log_dir refuses hard links, so each checkpoint has its own "
                "copy of the frozen weights."
            )
        return {name: file.sums for name, file in self._files.items()}
