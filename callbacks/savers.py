"""Callbacks that ask for checkpoints. Each is taken once all hooks of its step have run."""

import math
from collections.abc import Mapping

from flowtrain._util.checks import whole_number

from .base import Callback, Event
from .watching import stat_names


class ModelSaver(Callback):
    """Saves the whole run in the background: after each epoch, on a signal and at the end.

    It also saves by the clock and after an error. Such a checkpoint lasts only until the next one.

    On a CPU, a run that saves keeps a spare copy of a large state in memory. A write counts as
    stuck, and fails the save, after 20 minutes plus 100 seconds for each GB.

    Args:
        max_to_keep: How many of the newest checkpoints to keep, or None for all.
        keep_checkpoint_every_n_hours: Also keeps one older checkpoint for every so many hours.
        every_minutes: The longest time without a checkpoint, or None for no limit.
    """

    phase, provides = "save", ()

    def __init__(
        self,
        max_to_keep: int | None = 5,
        keep_checkpoint_every_n_hours: float | None = None,
        *,
        every_minutes: float | None = 15,
    ) -> None:
        self._keep = None if max_to_keep is None else whole_number("max_to_keep", max_to_keep)
        self._hours = hours = keep_checkpoint_every_n_hours
        if hours is not None and not hours > 0:
            raise ValueError(f"keep_checkpoint_every_n_hours must be above 0, but it is {hours}.")
        if every_minutes is not None and not every_minutes > 0:
            raise ValueError(f"every_minutes must be above 0, or None, but it is {every_minutes}.")
        self._minutes = every_minutes

    def on_setup(self) -> None:
        self.trainer.checkpoints.keep(self._keep, self._hours, save_every_minutes=self._minutes)

    def trigger(self) -> None:
        self.trainer.request_save()


class MinSaver(Callback):
    """Keeps the checkpoint with the lowest value of a stat, in `<log_dir>/min-<stat>`.

    Its weights are those that the value was measured on. The best value so far is read from that
    folder, so it outlasts restarts.

    NaN is never the best. A slash or a space in the stat's name becomes "_" in the folder's.

    Args:
        stat: The stat's name, such as "val-error".
        weights_only: Saves only the model. That is smaller, but suits `ParamRestore` alone.
    """

    phase, provides, not_saved = "save", (), ("_best",)
    _maximize = False

    def __init__(self, stat: str, *, weights_only: bool = False) -> None:
        self.requires = stat_names([stat])
        self.state_key = f"{self.state_key}({stat})"
        self._stat, self._weights_only = stat, weights_only
        self._best: float | None = None

    def on_setup(self) -> None:
        self.trainer.monitors.set_direction(self._stat, maximize=self._maximize)

    def before_train(self) -> None:
        self._read_best()

    def on_event(self, event: Event) -> None:
        if event.kind == "rollback":
            self._read_best()

    def _read_best(self) -> None:
        if self.trainer.is_chief:
            self._best = self.trainer.checkpoints.best_value(self._stat, maximize=self._maximize)

    def next_trigger_step(self) -> float:
        return math.inf  # through `requires`, it sees the steps at which validation runs

    def trigger_step(self, metrics: Mapping[str, float]) -> None:
        # A value logged in mid-epoch cannot wait: the next step overwrites its weights.
        if self.trainer.monitors.put_at(self._stat) == self.global_step:
            self.trigger()

    def trigger(self) -> None:
        if not self.trainer.is_chief:  # its request reaches the other processes
            return
        for _, value in self.trainer.monitors.get_history(self._stat, self.global_step - 1)[-1:]:
            if math.isfinite(value) and self._beats_best(value):
                self._best = value
                self.trainer.checkpoints.request_best(
                    self._stat, value, maximize=self._maximize, weights_only=self._weights_only
                )

    def _beats_best(self, value: float) -> bool:
        return self._best is None or (value > self._best if self._maximize else value < self._best)


class MaxSaver(MinSaver):
    """Keeps the checkpoint with the highest value of a stat, in `<log_dir>/max-<stat>`.

    Args:
        stat: The stat's name, such as "val-accuracy".
        weights_only: Saves only the model. That is smaller, but suits `ParamRestore` alone.
    """

    _maximize = True
