"""The base of callbacks that act on stats, each value once."""

import math
from collections.abc import Callable, Sequence
from typing import Any

from ..run.callback import Builtin


def stat_names(names: str | Sequence[str]) -> list[str]:
    listed = list(names) if isinstance(names, list | tuple) else [names]
    if not listed or not all(isinstance(name, str) for name in listed):
        raise TypeError(f"Expected the name of a stat, such as 'val-error', but got {names!r}.")
    return [str(name) for name in listed]


class StatWatcher(Builtin):
    def __init__(self, names: str | Sequence[str]) -> None:
        self._needs = stat_names(names)
        self._subject = ", ".join(self._needs)
        self._seen: dict[str, int] = {}

    def _fresh(self, direction: Callable[[str], int]) -> dict[str, float]:
        """The stats that have been logged since this was last called.

        Each has its best value since then or, if it is a step's metric, its newest.
        """
        fresh, stats = {}, self._run.stats
        for name in self._needs:
            latest, seen = stats.latest(name), self._seen.get(name, -1)
            if latest is not None and latest[0] != seen:
                since = stats.history.after(name, seen) if name in stats.put_at else []
                finite, sign = filter(math.isfinite, since), direction(name)
                fresh[name] = (max if sign < 0 else min)(finite, default=latest[1])
                self._seen[name] = latest[0]
        return fresh

    def state_dict(self) -> Any:
        return {"seen": self._seen}

    def load_state_dict(self, state: Any) -> None:
        self._seen = state["seen"]
