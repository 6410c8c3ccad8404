"""How far a run has come."""

from dataclasses import dataclass, field
from typing import Any

from ..dataflow.core.chunk import Cursor
from ..dataflow.reader import BEGINNING, Position


@dataclass
class Clock:
    max_epoch: int | None
    steps_per_epoch: int = 1
    counted: bool = False  # whether that is the dataflow's length, and not the config's choice
    step: int = 0
    epoch: int = 0
    epoch_end: int = 0  # the step with which the current epoch ends
    position: Position = BEGINNING
    owed: list[tuple[str, str]] = field(default_factory=list)  # hooks that this step has yet to run
    stop_reason: str | None = None
    skips: list[list[int]] = field(default_factory=list)  # a step, and batches left out after it
    paused: str | None = None  # why this launch ends, though the run is not over

    @property
    def batches_to_skip(self) -> int:
        return sum(count for step, count in self.skips if step == self.step) if self.skips else 0

    def steps_until(self, step: int) -> int:
        """The number of steps up to `step`, or up to the next that is followed by a skip."""
        return min([step, *(at for at, _ in self.skips if at > self.step)]) - self.step

    @property
    def epoch_over(self) -> bool:
        return self.step == self.epoch_end

    @property
    def epochs_done(self) -> int:
        return self.epoch - (not self.epoch_over)

    @property
    def last_step(self) -> int | None:
        if self.max_epoch is None:
            return None
        return self.epoch_end + (self.max_epoch - self.epoch) * self.steps_per_epoch

    @property
    def end_reason(self) -> str | None:
        """Why no further step is to be taken, or None."""
        if self.stop_reason is None and self.max_epoch and self.epochs_done >= self.max_epoch:
            return f"it reached max_epoch={self.max_epoch}"
        return self.stop_reason or self.paused

    def begin_epoch(self) -> None:
        self.epoch += 1
        self.epoch_end = self.step + self.steps_per_epoch

    def stop(self, reason: str) -> None:
        self.stop_reason = self.stop_reason or reason

    def set_max_epoch(self, max_epoch: int | None) -> None:
        """A higher limit lets a run go on that a callback had stopped."""
        if self.max_epoch is not None and (max_epoch is None or max_epoch > self.max_epoch):
            self.stop_reason = None
        self.max_epoch = max_epoch

    def state_dict(self) -> dict[str, Any]:
        pass_num, cursor, taken = self.position
        state = {**vars(self), "position": [pass_num, *cursor, taken]}
        return {name: value for name, value in state.items() if name != "paused"}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        pass_num, *cursor, taken = state["position"]
        vars(self).update(state, position=Position(pass_num, Cursor(*cursor), taken))
