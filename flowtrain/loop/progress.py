"""How far a run has come, and why it ends."""

import math
import signal
from dataclasses import dataclass, field

from ..checkpoint.formats.format6 import Journal, SavedProgress
from ..dataflow.core.chunk import Cursor
from ..dataflow.reader import BEGINNING, Position

RAN_OUT = "its data ran out"


@dataclass(slots=True)
class Progress:
    """The run's counters. A rollback winds them back, except for the journal and the limits."""

    max_epoch: int | None
    max_steps: int | None
    steps_per_epoch: int = 1
    epoch_is_a_pass: bool = False  # True unless the config chose `steps_per_epoch`
    epoch_lasts_to_limit: bool = False  # for data with no length, if only `max_steps` is given
    step: int = 0
    epoch: int = 0
    epoch_end: int = 0  # the step with which the current epoch ends
    position: Position = BEGINNING
    pending_hooks: list[tuple[str, str]] = field(default_factory=list)  # a hook and a callback
    stop_reason: str | None = None
    journal: Journal = field(default_factory=lambda: Journal(skips=[], commands={}, held={}))
    goal: int | None = None  # the step at which a rerun ends, for the time left
    # These two end a launch but not the run, so they are not saved.
    pause_reason: str | None = None
    signals: list[signal.Signals] = field(default_factory=list)

    @property
    def epoch_over(self) -> bool:
        return self.step == self.epoch_end

    @property
    def epochs_done(self) -> int:
        return self.epoch - (not self.epoch_over)

    @property
    def last_step(self) -> int | None:
        limits = [] if self.max_steps is None else [self.max_steps]
        if self.max_epoch is not None:
            limits.append(self.epoch_end + (self.max_epoch - self.epoch) * self.steps_per_epoch)
        return min(limits, default=None)

    def seconds_left(self, steps_per_second: float | None) -> float | None:
        steps = (self.goal or self.last_step or 0) - self.step
        return steps / steps_per_second if steps_per_second and steps > 0 else None

    @property
    def finish_reason(self) -> str | None:
        """Why the run is over for good, or None."""
        if self.stop_reason is not None:
            return self.stop_reason
        if self.max_epoch and self.epochs_done >= self.max_epoch:
            return f"it reached max_epoch={self.max_epoch}"
        if self.max_steps and self.step >= self.max_steps:
            return f"it reached max_steps={self.max_steps}"
        return None

    @property
    def end_reason(self) -> str | None:
        """Why this launch ends normally, or None if it has more to do."""
        return None if self.pending_hooks else self.finish_reason or self.pause_reason

    @property
    def ended(self) -> bool:
        return bool(self.signals or self.end_reason)

    def begin_epoch(self) -> None:
        self.epoch += 1
        self.epoch_end = self.step + self.steps_per_epoch

    def advance(self, steps: int, position: Position) -> None:
        self.step, self.position = self.step + steps, position

    @property
    def batches_to_skip(self) -> int:
        return sum([count for step, count in self.journal["skips"] if step == self.step])

    def steps_until(self, step: float) -> int:
        """The steps that one call may take: up to `step`, an epoch's end, a skip or the limit."""
        skips = [at for at, _ in self.journal["skips"] if at > self.step]
        return int(min(step, self.epoch_end, self.max_steps or math.inf, *skips)) - self.step

    def set_limits(self, max_epoch: int | None, max_steps: int | None) -> None:
        """A higher limit, or a first one, lets a run go on that a callback had stopped."""
        limits = (
            (self.max_epoch, max_epoch, self.epochs_done),
            (self.max_steps, max_steps, self.step),
        )
        for old, new, done in limits:
            if new != old and (new is None or new > (old or done)):
                self.stop_reason = None
        self.max_epoch, self.max_steps = max_epoch, max_steps
        if self.epoch_lasts_to_limit and max_steps is not None and max_steps > self.epoch_end:
            self.steps_per_epoch = max_steps - self.epoch_end

    def save(self, position: Position) -> SavedProgress:
        """`position` is the current one, in the form that its reader saves it in."""
        pass_num, cursor, taken = position
        return SavedProgress(
            step=self.step,
            epoch=self.epoch,
            epoch_end=self.epoch_end,
            steps_per_epoch=self.steps_per_epoch,
            epoch_is_a_pass=self.epoch_is_a_pass,
            max_epoch=self.max_epoch,
            max_steps=self.max_steps,
            position=[pass_num, *cursor, taken],
            pending_hooks=self.pending_hooks,
            stop_reason=self.stop_reason,
        )

    def load(self, saved: SavedProgress) -> None:
        self.step, self.epoch, self.epoch_end = saved["step"], saved["epoch"], saved["epoch_end"]
        self.pending_hooks, self.stop_reason = saved["pending_hooks"], saved["stop_reason"]
        pass_num, *cursor, taken = saved["position"]
        self.position = Position(pass_num, Cursor(*cursor), taken)

    def load_limits(self, saved: SavedProgress) -> None:
        """Takes the earlier launch's limits, so that this launch's can be compared with them."""
        self.max_epoch, self.max_steps = saved["max_epoch"], saved["max_steps"]
        self.steps_per_epoch = saved["steps_per_epoch"]
        self.epoch_is_a_pass = saved["epoch_is_a_pass"]
