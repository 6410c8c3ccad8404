"""Sending what `flowtrain eval --watch` finds. It says nothing of the run's life or death."""

import math
import time
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from flowtrain._util.curves import Curve
from flowtrain._util.log import logger
from flowtrain._util.text import json_safe, some

from .delivery import Courier, Target
from .message import Message, stat_lines

_FLUSH_SECONDS = 60.0


class Scores(NamedTuple):
    """What validation has given for one checkpoint."""

    step: int
    epoch: int
    stats: dict[str, float]
    directions: dict[str, int]  # of each stat: 1 if lower is better, -1 if higher is, or 0
    texts: dict[str, str]
    images: dict[str, Any]


class ScoreSender:
    """The arguments are those of a `SendStat`."""

    def __init__(
        self, target: Target, names: Sequence[str], only_improved: bool, min_seconds: float
    ) -> None:
        self._courier, self._names, self._needed = Courier(target), names, target.stats
        self._only_improved, self._min_seconds = only_improved, min_seconds
        self._held: Message | None = None
        self._due = -math.inf

    def add(self, run: str, scores: Scores, curves: Mapping[str, Curve]) -> None:
        """`curves` has all scores so far, with these."""
        stats = self._named(scores.stats)
        texts, images = self._named(scores.texts), self._named(scores.images)
        if not (stats or texts or images):
            logger.warning("Nothing is sent, since SendStat names only %s.", some([*self._names]))
            return
        bests, has_improved = {}, False
        for name, value in stats.items():
            sign, points = scores.directions[name], zip(*curves[name], strict=True)
            others = [sign * x for step, x in points if step != scores.step and math.isfinite(x)]
            if sign and math.isfinite(value) and sign * value < min(others, default=math.inf):
                bests[name], has_improved = value, True
            elif sign and others:
                bests[name] = sign * min(others)
        if self._only_improved and not any(scores.directions[name] for name in stats):
            logger.warning("Nothing is sent, since only_improved cannot tell which way is better.")
        if self._only_improved and not has_improved:
            return
        data = {
            "run": run,
            "source": "eval",
            "epoch_num": scores.epoch,
            "global_step": scores.step,
            "stats": json_safe(stats),
            "latest": json_safe(dict.fromkeys(self._needed, math.nan) | stats),
            "best": bests,
        }
        title = f"{run}: eval of step {scores.step}"
        history = {name: curves[name] for name in stats}
        self._held = Message("stats", title, stat_lines(stats, bests), data, history, texts, images)
        self.send_if_due()

    def _named(self, found: Mapping[str, Any]) -> dict[str, Any]:
        return {name: found[name] for name in self._names if name in found}

    def send_if_due(self) -> None:
        if self._held is not None and time.monotonic() >= self._due:
            self._courier.send(self._held)
            self._held, self._due = None, time.monotonic() + self._min_seconds

    def close(self) -> None:
        if self._held is not None:
            self._courier.send(self._held)
        self._courier.flush(_FLUSH_SECONDS)
