"""Folders of checkpoints: finding the newest good one, and keeping only some."""

import contextlib
import math
from collections.abc import Collection
from typing import Any

from .._util.filenames import file_name
from .._util.log import logger
from ..parallel import processes
from ..rundir.folder import RunFolder, unused
from ..rundir.storage import files
from ..rundir.storage.locations import Location
from .checkpoint import CONTENTS, NAME, Checkpoint, DamagedCheckpoint, Scope
from .formats.format6 import BEST, INTERIM, RUN

CHECKPOINTS = "checkpoints"
_OUTDONE = "outdone-"  # the best before a run's last validation, which an extension needs again


class Store:
    """A folder of checkpoints, each named for its step."""

    def __init__(self, path: Location) -> None:
        self.path = path

    def checkpoints(self) -> list[Checkpoint]:
        """Oldest first."""
        paths = files.whole_entries(self.path)
        found = [Checkpoint(path) for path in paths if NAME.fullmatch(path.name)]
        return sorted(found, key=lambda checkpoint: checkpoint.order)

    def newest_good(
        self,
        up_to: float = math.inf,
        scope: Scope = "all",
        together: bool = True,
        quiet: bool = False,
    ) -> Checkpoint | None:
        """The newest undamaged checkpoint up to a step, or None if there are no checkpoints.

        Damaged ones are reported. If all are damaged, that is an error. With `together`, all
        processes must call this, and all get the same one.
        """
        names = [c.path.name for c in reversed(self.checkpoints()) if c.order[0] <= up_to]
        problems = []
        # The chief's list counts, since another live run may be saving here.
        for name in processes.gather(names)[0] if together else names:
            try:
                checkpoint = Checkpoint(self.path / name).verify(scope, together)
            except DamagedCheckpoint as error:
                problems.append(str(error))
                continue
            for problem in () if quiet else problems:
                logger.warning("%s Using %s instead.", problem, checkpoint.path.name)
            return checkpoint
        if problems:
            raise DamagedCheckpoint(
                f"No checkpoint in {self.path} is whole. {' '.join(problems)} Copy one back from "
                "a backup, or start over with resume=False, which moves these aside."
            )
        return None

    def best_value(self, stat: str, maximize: bool) -> float | None:
        """For a folder of best checkpoints: tidies it, and returns the value of the one kept."""
        found = []
        # There are two if a kill came between saving a new best and removing the old one.
        for checkpoint in self.checkpoints():
            try:
                best = checkpoint.verify("trained").contents[BEST]
            except DamagedCheckpoint as error:
                logger.warning("%s It is kept, but no longer counts as the best.", error)
                self.set_aside_damaged(checkpoint)
                continue
            _check_same_stat(self.path, best["stat"], stat)
            found.append((best["value"], checkpoint))
        self.remove_unfinished()
        if not found:
            return None
        value, kept = (max if maximize else min)(found, key=lambda pair: pair[0])
        self.retain(kept.path, 1, None)
        return float(value)

    def remove_unfinished(self) -> None:
        files.remove_unfinished(self.path)

    def set_aside_damaged(self, checkpoint: Checkpoint) -> None:
        """Keeps it for inspection, under a name that neither a resume nor retention looks at."""
        files.move(checkpoint.path, unused(self.path / f"damaged-{checkpoint.path.name}"))

    def name_for(self, step: int) -> Location:
        saves = [
            checkpoint.order[1] for checkpoint in self.checkpoints() if checkpoint.order[0] == step
        ]
        return self.path / (f"step-{step}.{max(saves) + 1}" if saves else f"step-{step}")

    def retain(self, newest: Location, count: int | None, hours: float | None) -> None:
        """Keeps `newest`, the last `count` steps in all, and one checkpoint every `hours`.

        An interim checkpoint does not count, and lasts only until the next.
        """
        everything = self.checkpoints()
        interim = [c for c in everything[-3:] if _contents(c).get(INTERIM)]
        by_step = {c.order[0]: c for c in everything if c not in interim}
        others = [checkpoint for checkpoint in by_step.values() if checkpoint.path != newest]
        excess = 0 if count is None else max(0, len(by_step) - count)
        kept = others[excess:] + (_spaced(others, hours) if hours is not None else [])
        is_last = any(c.path == newest and _is_last(c) for c in everything)
        for checkpoint in everything:
            if checkpoint.path == newest or checkpoint in kept:
                continue
            if is_last:
                files.move(checkpoint.path, self.path / f"{_OUTDONE}{checkpoint.path.name}")
            else:
                files.discard(checkpoint.path)
        files.remove_marked(self.path)

    def restore_outdone(self) -> None:
        for path in files.whole_entries(self.path):
            if path.name.startswith(_OUTDONE):
                files.move(path, self.path / path.name.removeprefix(_OUTDONE))


def _contents(checkpoint: Checkpoint) -> dict[str, Any]:
    """Nothing, if it is damaged."""
    try:
        return checkpoint.contents
    except (FileNotFoundError, ValueError, KeyError):
        return {}


def _is_last(checkpoint: Checkpoint) -> bool:
    return bool(_contents(checkpoint).get(BEST, {}).get("is_last"))


def _check_same_stat(folder: Location, owner: str, stat: str) -> None:
    if owner != stat:
        raise ValueError(
            f"The best checkpoints of {owner!r} and {stat!r} would share the folder {folder}. "
            "Rename one of the two stats, so that they differ in a letter or a digit."
        )


def _spaced(checkpoints: list[Checkpoint], hours: float) -> list[Checkpoint]:
    kept, due = [], 0.0
    for checkpoint in checkpoints:
        with contextlib.suppress(OSError, ValueError, KeyError):
            if checkpoint.contents["time"] >= due:
                kept.append(checkpoint)
                due = checkpoint.contents["time"] + 3600 * hours
    return kept


class RunCheckpoints:
    """All the checkpoints of one run: the regular ones, and the best for each watched stat."""

    def __init__(self, folder: RunFolder) -> None:
        self.folder, self.regular = folder, Store(folder.path / CHECKPOINTS)
        self._owners: dict[str, str] = {}  # the stat of each folder of best checkpoints
        self.note_newest()

    def best(self, stat: str, maximize: bool) -> Store:
        path = self.folder.path / f"{'max' if maximize else 'min'}-{file_name(stat)}"
        _check_same_stat(path, self._owners.setdefault(path.name, stat), stat)
        return Store(path)

    def undo_last_bests(self) -> None:
        """Puts back the best checkpoints from before the last validation of a run that goes on."""
        stores = self._best_stores()
        self.folder.move_aside([c.path for s in stores for c in s.checkpoints() if _is_last(c)])
        for store in stores:
            store.restore_outdone()

    def move_bests_aside(self, stats: Collection[str]) -> None:
        found = [checkpoint for store in self._best_stores() for checkpoint in store.checkpoints()]
        self.folder.move_aside(
            [c.path for c in found if _contents(c).get(BEST, {}).get("stat") in stats]
        )

    def _best_stores(self) -> list[Store]:
        paths = [path for kind in ("min", "max") for path in self.folder.path.glob(f"{kind}-*")]
        return list(map(Store, paths))

    def _newest(self) -> list[tuple[str, int]]:
        paths = [checkpoint.path for checkpoint in self.regular.checkpoints()[-1:]]
        with contextlib.suppress(FileNotFoundError):  # it is damaged, or has just been removed
            return [(path.name, (path / CONTENTS).stat().st_mtime_ns) for path in paths]
        return [(path.name, 0) for path in paths]

    def note_newest(self) -> None:
        """Remembers the newest checkpoint, for `check_unchanged`."""
        self._noted = self._newest()

    def check_unchanged(self) -> None:
        if self._newest() != self._noted:
            raise RuntimeError(
                f"The checkpoints in {self.folder.path} changed after this trainer had loaded "
                "its state. Make a new trainer."
            )

    def move_run_aside(self, with_commands: bool) -> Location | None:
        """Moves all that flowtrain wrote, and none of the user's files. Returns where to."""
        # The checkpoints go first: should this be cut short, the rest cannot pass for a run.
        stores = [s.path for s in (self.regular, *self._best_stores()) if s.checkpoints()]
        return self.folder.move_aside(self.folder.own_files(with_commands), stores)

    def move_later_aside(self, order: tuple[int, int], with_best: bool) -> Location | None:
        """Moves the checkpoints that came after `order`, when the run goes back to it."""
        later = [c for c in self.regular.checkpoints() if c.order > order]
        for store in self._best_stores() if with_best else ():
            later += [c for c in store.checkpoints() if c.order[0] > order[0]]
        return self.folder.move_aside([checkpoint.path for checkpoint in later])


def open_checkpoint(path: Location, together: bool = False) -> Checkpoint:
    """The verified checkpoint that a user means by a run folder, a store or one checkpoint.

    If no checkpoint's frozen weights are whole, the other arrays can still be read. With
    `together`, all processes must call this, and they share the work.
    """
    try:
        return _open(path, "all", together)
    except DamagedCheckpoint:
        with contextlib.suppress(DamagedCheckpoint):
            return _open(path, "trained", together)
        raise


def holds_whole_run(path: Location) -> bool:
    """False for a checkpoint of weights alone. Its arrays are neither read nor verified."""
    return RUN in _open(path, "contents", together=False).contents


def _open(path: Location, scope: Scope, together: bool) -> Checkpoint:
    if not files.is_whole(path):
        above = next((parent for parent in path.parents if parent.is_dir()), path)
        siblings = sorted(p.name for p in above.glob("m??-*") if p.is_dir())
        hint = f" Beside it are: {', '.join(siblings)}." if siblings else ""
        raise FileNotFoundError(f"There is no run or checkpoint folder at {path}.{hint}")
    stores = Store(path / CHECKPOINTS), Store(path)
    newest = (store.newest_good(scope=scope, together=together) for store in stores)
    found = next(filter(None, newest), None)
    if found is None and not Checkpoint.is_at(path):
        raise FileNotFoundError(
            f"{path} holds no checkpoint. Expected the folder of a run, "
            "its min-<stat> or max-<stat> folder, or one step-<number> folder."
        )
    return found or Checkpoint(path).verify(scope, together)
