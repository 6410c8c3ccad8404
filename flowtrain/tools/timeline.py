"""What a run did, as its folder tells it: all that a replay needs besides the script."""

import contextlib
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Self

from .._util.checks import Refusal, whole_number
from .._util.filenames import ABANDONED_STATS, STATS
from .._util.stats_file import Row, read_rows
from ..checkpoint.checkpoint import Checkpoint, DamagedCheckpoint
from ..checkpoint.store import CHECKPOINTS, Store
from ..loop.run import Run, Stage
from ..loop.start.rollback import last_rollback
from ..rundir.record import run_file
from ..rundir.storage.locations import Location

Series = dict[int, float]
"""A stat's values by step."""


@dataclass(frozen=True)
class Timeline:
    """One sequence of steps. A rollback abandons the end of one, and begins another.

    Attributes:
        folder: The run's.
        logged: Each stat, as far as the run has logged it.
        skips: Pairs of a step and the number of batches that were left out after it.
        commands: For each hyperparameter, the step and the value of the last `ctl set`.
        last_step: The last that the run is known to have taken.
        last_checkpoint: The last step of which the folder's checkpoint belongs to this timeline.
    """

    folder: Location
    logged: dict[str, Series]
    skips: list[list[int]]
    commands: dict[str, list[float]]
    last_step: int
    last_checkpoint: int

    @classmethod
    def of(cls, folder: Location) -> Self:
        """The timeline that the run kept."""
        logged = _by_stat(_rows(folder / STATS))
        newest = _newest(folder, float("inf"))
        journals = [newest.saved_run().journal] if newest else []
        # It is ahead of the checkpoints if a kill came right after a rollback.
        journals += [last["journal"]] if (last := last_rollback(folder)) else []
        journal = max(journals, key=lambda one: len(one["skips"]), default=None)
        skips, commands = (journal["skips"], journal["held"]) if journal else ([], {})
        saved = newest.order[0] if newest else 0
        return cls(folder, logged, skips, commands, max([saved, *logged["loss"]]), saved)

    @classmethod
    def of_run(cls, run: Run) -> Self:
        """That of an opened run, whose files may lag behind it or be missing."""
        timeline = cls.of(run.folder.path)
        if run.stage is Stage.OPENED:
            return timeline
        run.stats.flush()
        for name in run.stats.history.newest():
            timeline.logged[name].update(run.stats.history.pairs(name, -1))
        journal, step = run.progress.journal, run.progress.step
        return replace(timeline, skips=journal["skips"], commands=journal["held"], last_step=step)

    def before_rollback(self) -> Self | None:
        """The timeline that the last rollback abandoned, up to its bad step."""
        if (rollback := last_rollback(self.folder)) is None:
            return None
        *skips, (start, count) = rollback["journal"]["skips"]
        bad_step, target = start + max(count, 1), rollback["step"]
        # Each rollback and each resume has appended one stretch of rising steps.
        stretches: list[list[Row]] = []
        for row in _rows(self.folder / ABANDONED_STATS):
            if not stretches or row.step <= stretches[-1][-1].step:
                stretches.append([])
            stretches[-1].append(row)
        found = [s for s in stretches if s[0].step <= target + 1 and s[-1].step >= bad_step]
        logged = _by_stat(row for rows in found[-1:] for row in rows if row.step <= bad_step)
        for name, series in self.logged.items():
            logged[name] = {s: x for s, x in series.items() if s <= target} | logged[name]
        return replace(self, logged=logged, skips=skips, last_step=bad_step, last_checkpoint=target)

    def check_has(self, step: int) -> None:
        if whole_number("step", step) > self.last_step:
            raise Refusal(
                f"The run in {self.folder} has taken {self.last_step} steps, so it has no step "
                f"{step} to replay."
            )

    def began_after(self) -> int:
        """The step at which the first launch began, which for a branch is its parent's."""
        return next((int(x.get("step", 0)) for x in run_file.launches(self.folder)), 0)

    def callbacks_at(self, step: int) -> list[str] | None:
        """The keys of the callbacks that saw a step or, failing that, the newest checkpoint's."""
        launch = run_file.launch_that_took(self.folder, step) or {}
        if "callbacks" in launch:
            return list(launch["callbacks"])
        newest = _newest(self.folder, float("inf"))
        return list(newest.saved_run().callbacks) if newest else None

    def checkpoint_before(self, step: int) -> Checkpoint | None:
        return _newest(self.folder, min(step - 1, self.last_checkpoint))


def _newest(folder: Location, up_to: float) -> Checkpoint | None:
    with contextlib.suppress(DamagedCheckpoint):  # a replay can do without
        return Store(folder / CHECKPOINTS).newest_good(up_to)
    return None


def _rows(path: Location) -> Iterable[Row]:
    return read_rows(path, skip_damaged=True) if path.exists() else ()


def _by_stat(rows: Iterable[Row]) -> dict[str, Series]:
    found: dict[str, Series] = defaultdict(dict)
    for step, row in rows:
        for name, value in row.items():
            found[name][step] = value
    return found
