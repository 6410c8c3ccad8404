"""The callback protocol."""

import copy
import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

if TYPE_CHECKING:
    from ..trainers import Trainer
    from .loop import Run

PHASES = ("evaluate", "act", "decide", "report", "save")


class StopTraining(Exception):
    """Raise it in any hook to end the run normally, after this boundary's reports and saves."""


class Callback:
    """Code that runs at points of the training loop. Override any of the hooks.

    Each hook runs for all callbacks by `phase` ("evaluate", "act", "decide", "report", "save"),
    and in list order within a phase. `provides` names the stats that the callback logs.
    """

    phase: str = "act"
    provides: Sequence[str] | None = None
    trainer: "Trainer"

    @property
    def global_step(self) -> int:
        """The number of finished updates."""
        return self.trainer.global_step

    @property
    def epoch_num(self) -> int:
        """The current epoch, from 1."""
        return self.trainer.epoch_num

    def before_train(self) -> None:
        """At each launch, a resume too, with the weights in place."""

    def before_epoch(self) -> None:
        """Before an epoch's first step. A resume in mid-epoch does not repeat it."""

    def trigger_step(self, metrics: Mapping[str, float]) -> None:
        """After each step. Reading a value of `metrics` waits for the device."""

    def after_epoch(self) -> None:
        """After an epoch's last step, before any `trigger_epoch`."""

    def trigger_epoch(self) -> None:
        """At the end of each epoch. By default it calls `trigger`."""
        self.trigger()

    def trigger(self) -> None:
        """What to do. It is done after each epoch, or when a `PeriodicTrigger` says."""

    def after_train(self) -> None:
        """When the run has ended normally."""

    def on_error(self, error: BaseException) -> None:
        """Instead of `after_train`, when an exception or a signal ends the run."""

    def state_dict(self) -> Any:
        """What must survive a restart: plain values or trees of arrays."""
        return None

    def load_state_dict(self, state: Any) -> None:
        """Takes back what `state_dict` returned."""


class Record(NamedTuple):
    """Scalars logged together. A step may have several records, one after another."""

    step: int
    epoch: int
    scalars: dict[str, float]


class Monitor(Callback):
    """A callback that is handed logged values in bulk, a moment after the fact."""

    phase = "report"
    provides: Sequence[str] | None = ()

    def process_scalars(self, records: Sequence[Record]) -> None:
        """Receives every record once, in order."""

    def process_image(self, name: str, step: int, image: Any) -> None:
        """Receives a uint8 array of shape (H, W, C)."""


class Builtin(Callback):
    """A callback of the library's own, which may reach the run behind the trainer."""

    provides: Sequence[str] | None = ()
    _run: "Run"
    _needs: Sequence[str] = ()  # the stats that it reads
    _wrapped: Callback | None = None
    _subject = ""  # tells it from others of its class, in checkpoints and messages

    def _attach(self, run: "Run") -> None:
        """It may serve several runs in turn, and has a state of its own for each."""
        previous = getattr(self, "_run", None)
        if previous is None:
            self._pristine = None if is_users(self) else copy.deepcopy(self.state_dict())
        elif previous is not run and self._pristine is not None:
            previous.parked[id(self)] = self.state_dict()
            self.load_state_dict(run.parked.pop(id(self), copy.deepcopy(self._pristine)))
        self._run = run

    def _prepare(self) -> None:
        """Finds mistakes before the first step. It may not write to the run's folder."""

    def _next_step(self) -> float:
        """The next step that its `trigger_step` must see. It also sees the last of each call."""
        return math.inf

    def _failed_to_start(self, folder: Path, error: Exception) -> None:
        """Instead of all hooks, if the run could not even be assembled."""

    def _dictates(self, hyperparam: str) -> bool:
        """Whether it says what this value is at the current step, whatever it was at first."""
        return False

    def _forked(self) -> None:
        """After its state was loaded from another run's checkpoint."""

    def _rewound(self) -> None:
        """After a rollback has loaded an earlier checkpoint."""

    def _alert(self, kind: str, text: str) -> None:
        """Something that the user should hear of at once."""

    def _close(self) -> None:
        """Releases what it holds, however the run ends."""


def overrides(callback: Callback, hook: str) -> bool:
    return hook in vars(callback) or getattr(type(callback), hook) is not getattr(Callback, hook)


def is_users(callback: Callback) -> bool:
    return not type(callback).__module__.startswith("flowtrain.")
