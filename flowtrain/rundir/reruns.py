"""What `trainer.rerun` has added to a run: a numbered folder each time, laid out as a run's."""

from collections.abc import Mapping, Sequence

from .._util.filenames import RERUNS, STATS
from .._util.stats_file import read_stats
from .storage import files
from .storage.locations import Location


def folders(run: Location) -> list[Location]:
    """The run's reruns, oldest first."""
    found = [path.parent for path in files.matching(run, f"{RERUNS}/*/{STATS}")]
    return sorted((path for path in found if path.name.isdecimal()), key=lambda x: int(x.name))


def stats_with_reruns(run: Location) -> Mapping[str, tuple[Sequence[float], Sequence[float]]]:
    """The steps and values of each stat. The run's own value wins, and then the newest rerun's."""
    stats = dict(read_stats(run))
    for folder in reversed(folders(run)):
        for name, curve in read_stats(folder).items():
            points = dict(zip(*curve, strict=True)) | dict(zip(*stats.get(name, ()), strict=True))
            stats[name] = sorted(points), [points[step] for step in sorted(points)]
    return stats
