"""The base of callbacks that act on stats, each value once."""

from collections.abc import Sequence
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

    def _fresh(self) -> dict[str, float]:
        """The stats that have been logged since this was last called, with their newest values."""
        fresh = {}
        for name in self._needs:
            latest = self._run.stats.latest(name)
            if latest is not None and latest[0] != self._seen.get(name):
                self._seen[name], fresh[name] = latest
        return fresh

    def state_dict(self) -> Any:
        return {"seen": self._seen}

    def load_state_dict(self, state: Any) -> None:
        self._seen = state["seen"]
