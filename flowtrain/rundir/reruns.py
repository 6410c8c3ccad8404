"""What `trainer.rerun` has added to a run: a numbered folder each time, laid out as a run's."""

import math
from collections.abc import Mapping, Sequence

from .._util.filenames import RERUNS, STATS
from .._util.stats_file import read_stats
from .storage import files
from .storage.locations import Location

_ROUNDING = 1e-4


def is_same_loss(replayed: float, logged: float, exactly: bool = False) -> bool:
    """Other devices, or a GPU's kernels, may round another way."""
    margin = 0 if exactly else _ROUNDING
    is_close = math.isclose(replayed, logged, rel_tol=margin, abs_tol=margin**2)
    return is_close or (math.isnan(replayed) and math.isnan(logged))


def folder_of(run: Location, number: int) -> Location:
    return run / RERUNS / str(number)


def _numbers(run: Location) -> list[int]:
    names = [path.name for path in files.matching(run, f"{RERUNS}/*")]
    return sorted(int(name) for name in names if name.isdecimal())


def count(run: Location) -> int:
    """The highest number that is taken."""
    return max(_numbers(run), default=0)


def folders(run: Location) -> list[Location]:
    """The reruns that have logged something, oldest first."""
    found = [folder_of(run, number) for number in _numbers(run)]
    return [folder for folder in found if (folder / STATS).exists()]


def stats_with_reruns(run: Location) -> Mapping[str, tuple[Sequence[float], Sequence[float]]]:
    """The steps and values of each stat of a run and of its reruns.

    A rerun fills the gaps of a stat, or has a curve of its own if it disagrees with the others.
    It is left out from where the run has since been rolled back.
    """
    stats = dict(read_stats(run))
    for folder in folders(run):
        added, losses = dict(read_stats(folder)), _points(stats, "loss")
        undone = (
            step
            for step, loss in _points(added, "loss").items()
            if not is_same_loss(loss, losses.get(step, loss))
        )
        end = min([*undone, max(losses, default=math.inf) + 1])
        for name in added:
            new = {step: x for step, x in _points(added, name).items() if step < end}
            old = _points(stats, name)
            if not all(is_same_loss(new[step], old[step]) for step in new.keys() & old.keys()):
                name, old = f"{name} (rerun {folder.name})", {}
            if points := new | old:
                stats[name] = sorted(points), [points[step] for step in sorted(points)]
    return stats


def _points(
    stats: Mapping[str, tuple[Sequence[float], Sequence[float]]], name: str
) -> dict[float, float]:
    return dict(zip(*stats.get(name, ((), ())), strict=True))
