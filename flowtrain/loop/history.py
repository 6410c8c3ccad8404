"""What is remembered of each stat: a bounded history, and the best value."""

import bisect
import math
import re
from array import array
from collections.abc import Sequence
from typing import Any

import numpy as np

_LENGTH = 100_000
_LOWER = re.compile(r"loss|err|wrong|perplexity|(?<![a-z])(r?mse|mae|ppl|wer)(?![a-z])", re.I)
_HIGHER = re.compile(
    r"accura|precision|recall|reward|(?<![a-z])(acc|auc|f1|mcc|m?iou|bleu)(?![a-z])", re.I
)


class History:
    """The values that have reached the host. Other threads may read it."""

    def __init__(self) -> None:
        self.directions: dict[str, int] = {}  # 1 where lower is better, -1 where higher is
        self._series: dict[str, tuple[array[int], array[float]]] = {}
        self._newest: dict[str, float] = {}
        self._extremes: dict[str, list[float]] = {}

    def extend(self, name: str, steps: Sequence[int], values: Sequence[float]) -> None:
        if name not in self._series:
            self._series[name] = array("q"), array("d")
        kept_steps, kept_values = self._series[name]
        kept_steps.extend(steps)
        kept_values.extend(values)
        if len(kept_steps) > 2 * _LENGTH:
            del kept_steps[:-_LENGTH], kept_values[:-_LENGTH]
        self._newest[name] = values[-1]

    def update_best(self, name: str, value: float) -> None:
        """Only the stats that callbacks put have a best: one batch's loss would mean little."""
        if math.isfinite(value):
            seen = [value, *self._extremes.get(name, ())]
            self._extremes[name] = [min(seen), max(seen)]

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
        return self.directions.get(name, bool(_LOWER.search(name)) - bool(_HIGHER.search(name)))

    def best(self, name: str) -> float | None:
        sign, extremes = self.direction(name), self._extremes.get(name)
        return extremes[sign < 0] if sign and extremes else None

    def save(self) -> tuple[dict[str, list[Any]], dict[str, list[float]]]:
        series = {
            name: [np.array(part[-_LENGTH:]) for part in pair]
            for name, pair in self._series.items()
        }
        return series, self._extremes

    def load(self, series: dict[str, list[Any]], extremes: dict[str, list[float]]) -> None:
        self._extremes = extremes
        self._newest = {name: float(values[-1]) for name, (_, values) in series.items()}
        self._series = {
            name: (array("q", steps.tobytes()), array("d", values.tobytes()))
            for name, (steps, values) in series.items()
        }
