"""What is remembered of each stat: a bounded history, and the best value."""

import bisect
import math
from array import array
from collections.abc import Sequence
from typing import Any

import numpy as np

from ..._util.directions import direction_of
from ..._util.filenames import HISTORY
from ..._util.log import logger
from ...checkpoint import archive
from ...checkpoint.formats.format6 import Block, SavedStats, Series
from ...rundir.folder import RunFolder
from ...rundir.storage.locations import Location

_LENGTH = 100_000
_TAIL_POINTS, _SHORTEST_TAIL, _LONGEST_TAIL = 20_000, 10, 1_000


class History:
    """The values that have reached the host. Other threads may read it."""

    def __init__(self) -> None:
        self.directions: dict[str, int] = {}  # 1 where lower is better, -1 where higher is
        self._series: dict[str, tuple[array[int], array[float]]] = {}
        self._newest: dict[str, float] = {}
        self.extremes: dict[str, list[float]] = {}
        self._block: Block | None = None  # the newest in the archive
        self._unarchived: dict[str, int] = {}  # how many points each stat has had since then

    def extend(self, name: str, steps: Sequence[int], values: Sequence[float]) -> None:
        if name not in self._series:
            self._series[name] = array("q"), array("d")
        kept_steps, kept_values = self._series[name]
        kept_steps.extend(steps)
        kept_values.extend(values)
        if len(kept_steps) > 2 * _LENGTH:
            del kept_steps[:-_LENGTH], kept_values[:-_LENGTH]
        self._newest[name] = values[-1]
        self._unarchived[name] = self._unarchived.get(name, 0) + len(steps)

    def drop_last(self, name: str) -> None:
        """Takes back a value that has not been saved yet."""
        steps, values = self._series[name]
        del steps[-1], values[-1]
        self._unarchived[name] -= 1
        if values:
            self._newest[name] = values[-1]
        else:
            del self._series[name], self._newest[name]
        if not self._unarchived[name]:
            del self._unarchived[name]

    def update_best(self, name: str, value: float) -> None:
        """Tracks the extremes of a callback's stat. Step metrics are too noisy to have a best."""
        if math.isfinite(value):
            seen = [value, *self.extremes.get(name, ())]
            self.extremes[name] = [min(seen), max(seen)]

    def forget(self, name: str) -> None:
        for kept in (self._series, self._newest, self.extremes):
            kept.pop(name, None)
        self._block = None  # so the archive begins anew

    def newest(self) -> dict[str, float]:
        return self._newest.copy()

    def last(self, name: str) -> float | None:
        return self._newest.get(name)

    def pairs(self, name: str, after: int) -> list[tuple[int, float]]:
        steps, values = self._series.get(name, ((), ()))
        first = max(bisect.bisect_right(steps, after), len(steps) - _LENGTH)
        return list(zip(steps[first:], values[first:], strict=True))

    def curve(self, name: str) -> tuple[Sequence[float], Sequence[float]]:
        """A copy of up to a few thousand points, evenly spaced."""
        steps, values = self._series[name]
        gap = 1 + len(values) // 2000
        every = slice((len(values) - 1) % gap, len(values), gap)
        return steps[every], values[every]

    def direction(self, name: str) -> int:
        """1 if lower is better and -1 if higher is: as declared, or as the name suggests, or 0."""
        return self.directions.get(name, direction_of(name))

    def best(self, name: str) -> float | None:
        sign, extremes = self.direction(name), self.extremes.get(name)
        return extremes[sign < 0] if sign and extremes else None

    def _last(self, name: str, count: int) -> list[Any]:
        return [np.array(part[-min(count, _LENGTH) :]) for part in self._series[name]]

    def _tail_length(self) -> int:
        return max(_SHORTEST_TAIL, min(_LONGEST_TAIL, _TAIL_POINTS // (len(self._series) or 1)))

    def archive(self, run: RunFolder) -> None:
        """Appends the new points to the run's archive, unless a checkpoint has room for all."""
        file = run.mirror.local_path(HISTORY)
        if self._block is None or not archive.has(file, self._block):
            self._block = None
            self._unarchived = {name: len(steps) for name, (steps, _) in self._series.items()}
            if max(self._unarchived.values(), default=0) <= self._tail_length():
                return
        if new := {name: self._last(name, count) for name, count in self._unarchived.items()}:
            self._block, self._unarchived = archive.append(file, new, self._block), {}

    def save(self) -> tuple[Series, Block | None]:
        """Returns the last points of each stat, and where `archive` has put all of them."""
        length = self._tail_length()
        return {name: self._last(name, length) for name in self._series}, self._block

    def load(self, saved: SavedStats, checkpoint: Location) -> None:
        series, self._block, self._unarchived = saved["series"], saved["archive"], {}
        if self._block is not None:
            longer, is_whole = archive.read(checkpoint, self._block, _LENGTH)
            series = {
                name: max(tail, longer.get(name, tail), key=lambda parts: len(parts[0]))
                for name, tail in series.items()
            }
            if not is_whole:
                self._block = None
                logger.warning(
                    "The %s of the run that wrote %s is missing or damaged, so get_history has "
                    "only the latest points of each stat. Copy it along with the checkpoints.",
                    HISTORY,
                    checkpoint,
                )
        self.extremes = saved["extremes"]
        self._newest = {name: float(values[-1]) for name, (_, values) in series.items()}
        self._series = {
            name: (array("q", steps.tobytes()), array("d", values.tobytes()))
            for name, (steps, values) in series.items()
        }
