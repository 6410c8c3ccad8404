"""Callbacks that ask for checkpoints. Each is taken once all hooks of its step have run."""

import math
from collections.abc import Mapping

from flowtrain._util.checks import whole_number

from ..device import processes
from ..run.callback import Builtin
from ..run.log import logger
from ..run.saving import Request
from ..storage.checkpoint import DamagedCheckpoint
from ..storage.folder import file_name
from ..storage.store import Store
from .watching import stat_names


class ModelSaver(Builtin):
    """Saves the whole run, in the background: after each epoch, on a signal and at the end.

    It keeps the last `max_to_keep` checkpoints (None: all), and one more for every
    `keep_checkpoint_every_n_hours`.
    """

    phase = "save"

    def __init__(
        self, max_to_keep: int | None = 5, keep_checkpoint_every_n_hours: float | None = None
    ) -> None:
        self._keep = None if max_to_keep is None else whole_number("max_to_keep", max_to_keep)
        self._hours = hours = keep_checkpoint_every_n_hours
        if hours is not None and not hours > 0:
            raise ValueError(f"keep_checkpoint_every_n_hours must be above 0, but it is {hours}.")

    def _prepare(self) -> None:
        saving = self._run.saving
        if saving.regular and (saving.regular.keep, saving.regular.hours) != (
            self._keep,
            self._hours,
        ):
            raise ValueError(
                "Two ModelSavers would share one folder but keep different checkpoints. Use one: "
                "PeriodicTrigger(ModelSaver(), every_k_steps=..., every_k_epochs=...)."
            )
        self._request = saving.regular = Request(
            self._run.folder.checkpoints, self._keep, self._hours
        )

    def trigger(self) -> None:
        self._run.saving.request(self._request)


class MinSaver(Builtin):
    """Keeps the checkpoint with the lowest value of a stat, in `<log_dir>/min-<stat>`.

    Its weights are those that the value was measured on. With `weights_only` it is smaller, and
    suits `ParamRestore` alone. The best so far is read from that folder, so it outlasts restarts.
    """

    phase = "save"
    _kind, _sign = "min", 1

    def __init__(self, stat: str, *, weights_only: bool = False) -> None:
        self._needs = stat_names([stat])
        self._stat = self._subject = stat
        self._weights_only = weights_only

    def _prepare(self) -> None:
        self._run.stats.history.directions[self._stat] = self._sign

    def _rewound(self) -> None:
        self.before_train()

    def before_train(self) -> None:
        self._store = Store(self._run.folder.path / f"{self._kind}-{file_name(self._stat)}")
        self._best: float = processes.gather(self._saved_best() if self._run.is_chief else None)[0]

    def _saved_best(self) -> float:
        found = []
        # There are two if a kill came between saving a new best and removing the old one.
        for checkpoint in self._store.checkpoints():
            try:
                found.append((checkpoint.verify().contents["best"]["value"], checkpoint))
            except DamagedCheckpoint as error:
                logger.warning("%s It is kept, but no longer counts as the best.", error)
                self._store.set_aside_damaged(checkpoint)
        self._store.remove_unfinished()
        if not found:
            return self._sign * math.inf
        value, best = min(found, key=lambda pair: self._sign * pair[0])
        self._store.retain(best.path, 1, None)
        return float(value)

    def trigger_step(self, metrics: Mapping[str, float]) -> None:
        # A value logged in mid-epoch cannot wait: the next step consumes its weights.
        run = self._run
        put = run.stats.put_at.get(self._stat) == self.global_step
        if run.hooks.may_disagree:
            put = processes.gather(put)[0]
        if put:
            self.trigger()

    def trigger(self) -> None:
        # The chief's value decides, since all processes must save together.
        stats = self._run.stats
        weights = stats.origins.get(self._stat)
        latest = self._run.is_chief and stats.latest(self._stat)
        latests, known = zip(*processes.gather([latest, weights is not None]), strict=True)
        step, value = latests[0] or (None, math.nan)
        is_better = math.isfinite(value) and self._sign * (self._best - value) > 0
        if step == self.global_step and is_better:
            self._best = value
            best = {"stat": self._stat, "value": value, "averaged": self._stat not in stats.of_raw}
            weights = weights if all(known) else None
            self._run.saving.request(
                Request(self._store, 1, None, best, weights, self._weights_only)
            )


class MaxSaver(MinSaver):
    """As `MinSaver`, for the highest value, in `<log_dir>/max-<stat>`."""

    _kind, _sign = "max", -1
