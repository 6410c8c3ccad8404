"""A folder of checkpoints: finding the newest good one, and keeping only some."""

import contextlib
import math
import os
import shutil
from pathlib import Path

from ..dataflow.core.node import logger
from ..remote import durable
from .checkpoint import NAME, Checkpoint, DamagedCheckpoint

CHECKPOINTS = "checkpoints"


class Store:
    def __init__(self, path: Path) -> None:
        self.path = path

    def checkpoints(self) -> list[Checkpoint]:
        """Oldest first."""
        found = [Checkpoint(p) for p in self.path.glob("step-*") if NAME.fullmatch(p.name)]
        return sorted(found, key=lambda checkpoint: checkpoint.order)

    def newest_good(self, up_to: float = math.inf) -> Checkpoint | None:
        """None if there are no checkpoints. Damaged ones are reported; only those is an error."""
        problems = []
        for checkpoint in [c for c in reversed(self.checkpoints()) if c.order[0] <= up_to]:
            try:
                checkpoint.verify()
            except DamagedCheckpoint as error:
                problems.append(str(error))
                continue
            for problem in problems:
                logger.warning("%s Using %s instead.", problem, checkpoint.path.name)
            return checkpoint
        if problems:
            raise DamagedCheckpoint(
                f"No checkpoint in {self.path} is whole. {' '.join(problems)} Copy one back from "
                "a backup, or start over with resume=False, which moves these aside."
            )
        return None

    def remove_unfinished(self) -> None:
        for path in self.path.glob(".partial-*"):
            shutil.rmtree(path, ignore_errors=True)

    def set_aside_damaged(self, checkpoint: Checkpoint) -> None:
        """Keeps it for inspection, under a name that neither a resume nor retention looks at."""
        checkpoint.path.rename(unused(self.path / f"damaged-{checkpoint.path.name}"))

    def name_for(self, step: int) -> Path:
        saves = [
            checkpoint.order[1] for checkpoint in self.checkpoints() if checkpoint.order[0] == step
        ]
        return self.path / (f"step-{step}.{max(saves) + 1}" if saves else f"step-{step}")

    def retain(self, newest: Path, count: int | None, hours: float | None) -> None:
        """Keeps `newest`, the last `count` steps in all, and one checkpoint every `hours`."""
        everything = self.checkpoints()
        by_step = {checkpoint.order[0]: checkpoint for checkpoint in everything}
        others = [checkpoint for checkpoint in by_step.values() if checkpoint.path != newest]
        kept = others if count is None else others[max(0, len(others) - count + 1) :]
        kept = kept + (_spaced(others, hours) if hours is not None else [])
        for checkpoint in everything:
            if checkpoint.path != newest and checkpoint not in kept:
                # Renamed first, so that a half-deleted checkpoint is never taken for a damaged one.
                shutil.rmtree(
                    checkpoint.path.rename(durable.partial_name(self.path)), ignore_errors=True
                )


def _spaced(checkpoints: list[Checkpoint], hours: float) -> list[Checkpoint]:
    kept, due = [], 0.0
    for checkpoint in checkpoints:
        with contextlib.suppress(OSError, ValueError, KeyError):
            if checkpoint.contents["time"] >= due:
                kept.append(checkpoint)
                due = checkpoint.contents["time"] + 3600 * hours
    return kept


def unused(path: Path) -> Path:
    """`path` or, if that is taken, `path` with a number."""
    candidate, number = path, 1
    while os.path.lexists(candidate):
        number += 1
        candidate = path.with_name(f"{path.name}-{number}")
    return candidate


def open_checkpoint(path: Path) -> Checkpoint:
    """The verified checkpoint that a user means by a run folder, a store or one checkpoint."""
    if not path.is_dir():
        above = next((parent for parent in path.parents if parent.is_dir()), path)
        siblings = sorted(p.name for p in above.glob("m??-*") if p.is_dir())
        hint = f" Beside it are: {', '.join(siblings)}." if siblings else ""
        raise FileNotFoundError(f"There is no run or checkpoint folder at {path}.{hint}")
    found = Store(path / CHECKPOINTS).newest_good() or Store(path).newest_good()
    if found is None and not Checkpoint.is_at(path):
        raise FileNotFoundError(
            f"{path} holds no checkpoint. Expected the folder of a run that had a ModelSaver, "
            "its min-<stat> or max-<stat> folder, or one step-<number> folder."
        )
    return found or Checkpoint(path).verify()
