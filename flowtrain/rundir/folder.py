"""A run's folder: its lock, its log, its mark of being finished, and moving files aside."""

import json
import time
from collections.abc import Mapping, Sequence

from .._util import samples
from .._util.filenames import (
    ABANDONED_STATS,
    EVAL,
    EVENTS,
    HISTORY,
    PREDICTIONS,
    ROLLBACK,
    SCORED,
    STATS,
)
from .._util.log import FileLog
from . import reruns
from .lock import Lock
from .mailbox import CONTROL
from .mirror import Mirror
from .record import run_file
from .status import STATUS
from .storage import files
from .storage.locations import Location, path_text, storage_of

LOG = "log.log"
_FINISHED, _PREVIOUS = "finished.json", "previous"


def unused(path: Location) -> Location:
    """Returns `path` or, if that is taken, `path` with a number."""
    candidate, number = path, 1
    while storage_of(path).is_taken(candidate):
        number += 1
        candidate = path.with_name(f"{path.name}-{number}")
    return candidate


class RunFolder:
    """The `log_dir` of a run, apart from its checkpoints."""

    def __init__(self, path: Location) -> None:
        self.path, self.lock = path, Lock(path)
        self.mirror, self.log = Mirror(path, self.lock), FileLog()

    def prepare_commit(self) -> None:
        """Call it before a change on which a resume relies: the logs must not lag behind that."""
        self.mirror.flush()
        self.lock.confirm()

    def own_files(self, with_commands: bool) -> list[Location]:
        """The files that flowtrain may have written here, as opposed to the user's."""
        names = _FINISHED, ROLLBACK, HISTORY, LOG, STATS, ABANDONED_STATS, STATUS
        named = [self.path / name for name in names] + run_file.own_files(self.path)
        patterns = [EVENTS.format("*"), f"{PREDICTIONS}/*-step-*.npz", f"{CONTROL}/*.answer"]
        named += [sample.path(self.path) for sample in samples.listed(self.path)]
        if (self.path / EVAL / SCORED).exists():
            named += [sample.path(self.path / EVAL) for sample in samples.listed(self.path / EVAL)]
            patterns += [
                f"{EVAL}/{name}" for name in (SCORED, STATS, f"{PREDICTIONS}/*-step-*.npz")
            ]
        patterns += [f"{CONTROL}/*.command"] if with_commands else []
        named += reruns.folders(self.path)
        return named + [path for pattern in patterns for path in self.path.glob(pattern)]

    def move_aside(
        self, paths: Sequence[Location], stores: Sequence[Location] = ()
    ) -> Location | None:
        """Moves folders of checkpoints, and then the paths that exist, to a new one in `previous`.

        Returns that folder, or None if there was nothing to move.
        """
        present = [path for path in paths if path.exists()]
        if not (present or stores):
            return None
        aside = unused(self.path / _PREVIOUS / time.strftime("%Y%m%d-%H%M%S"))
        for store in stores:
            files.move_entries(store, aside / store.name)
        for path in present:
            files.move(path, aside / path_text(path, self.path))
        return aside

    def mark_finished(self, step: int, reason: str, last_stats: Mapping[str, float]) -> None:
        """`last_stats` are those that were logged after the last checkpoint."""
        self.prepare_commit()
        stats = {name: repr(value) for name, value in last_stats.items()}  # since one may be NaN
        mark = {"step": step, "reason": reason, "last_stats": stats}
        files.write(self.path / _FINISHED, json.dumps(mark).encode())

    def last_stats(self, step: int) -> dict[str, float]:
        """Those of a run that has finished at this step."""
        mark = (
            files.read_json(self.path / _FINISHED, "Delete it.")
            if self.is_marked_finished()
            else {}
        )
        stats = mark.get("last_stats", {}) if mark.get("step") == step else {}
        return {name: float(value) for name, value in stats.items()}

    def unmark_finished(self) -> None:
        (self.path / _FINISHED).unlink(missing_ok=True)

    def is_marked_finished(self) -> bool:
        return (self.path / _FINISHED).exists()
