"""The names of stats, and the base of callbacks that act on each value of a stat once."""

import math
from collections.abc import Callable, Sequence
from typing import Any

from .base import Callback


def stat_names(names: str | Sequence[str]) -> list[str]:
    listed = list(names) if isinstance(names, list | tuple) else [names]
    if not listed or not all(isinstance(name, str) for name in listed):
        raise TypeError(f"Expected the name of a stat, such as 'val-error', but got {names!r}.")
    return [str(name) for name in listed]


def prefixed(prefix: str, name: str) -> str:
    return f"{prefix}_{name}" if prefix else name


class StatWatcher(Callback):
    """Remembers, across restarts, up to which step it has seen each of the stats it requires."""

    provides: Sequence[str] | None = ()
    state_per_run = True

    def __init__(self, names: str | Sequence[str]) -> None:
        self.requires = stat_names(names)
        self.state_key = f"{self.state_key}({', '.join(self.requires)})"
        self._seen: dict[str, int] = {}

    def _new_values(self, direction: Callable[[str], int]) -> dict[str, float]:
        """The stats that have been logged since this was last called.

        Each has its best value since then or, if it is a step's metric, its newest.
        """
        found, monitors = {}, self.trainer.monitors
        for name in self.requires:
            is_metric, seen = name in monitors.step_metrics, self._seen.get(name, -1)
            after = max(seen, self.global_step - 1) if is_metric else seen
            if pairs := monitors.get_history(name, after):
                self._seen[name], newest = pairs[-1]
                finite = [value for _, value in pairs if math.isfinite(value)]
                found[name] = (max if direction(name) < 0 else min)(finite, default=newest)
        return found

    def _known_direction(self, name: str, fix: str) -> int:
        """Call it from `before_train` on, when metrics and savers have declared theirs."""
        if not (direction := self.trainer.monitors.direction(name)):
            raise ValueError(
                f"{type(self).__name__} cannot tell whether a higher or a lower {name} is better: "
                f"no metric or saver declares it, and its name does not say. {fix}"
            )
        return direction

    def state_dict(self) -> Any:
        return {"seen": self._seen}

    def load_state_dict(self, state: Any) -> None:
        self._seen = state["seen"]
