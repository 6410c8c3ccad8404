"""The one way to change a run: a queue of actions, on which all processes agree."""

import math
import time
import typing
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, TypeVar

from ..parallel import processes

_SECONDS, _MOST_STEPS = 1.0, 100  # the longest interval between two exchanges of queues
_ROUND_SECONDS = 4.0  # an exchange may wait this long for the layout's `round_end`


class FolderGone(NamedTuple):
    """The run's folder has been removed, or taken by another launch."""


class RollBack(NamedTuple):
    step: int
    skip_batches: int
    reason: str


class SetHyperparam(NamedTuple):
    name: str
    value: float


class Command(NamedTuple):
    """One from the mailbox, where it has this `name`."""

    name: str
    text: str


class Stop(NamedTuple):
    reason: str


class Pause(NamedTuple):
    reason: str


class Signal(NamedTuple):
    number: int


class SaveBest(NamedTuple):
    stat: str
    value: float
    maximize: bool
    averaged: bool
    weights_only: bool


class Save(NamedTuple):
    """A regular checkpoint."""


Action = FolderGone | RollBack | SetHyperparam | Command | Stop | Pause | Signal | SaveBest | Save
"""The actions of one step are applied in this order. Their fields must be JSON's values."""

_KINDS: tuple[Any, ...] = typing.get_args(Action)
A = TypeVar("A", bound=Action)


def _turn(action: Action) -> tuple[int, int]:
    """Of several rollbacks, the one to the earliest step comes first and supersedes the rest."""
    return _KINDS.index(type(action)), action.step if isinstance(action, RollBack) else 0


class Actions:
    """Signals, commands and callbacks queue actions here, and the loop applies them between steps.

    A single process acts on them at once. Several processes first exchange their queues, so that
    all do the same. That waits for the devices, so it happens only after a hook has run, and
    otherwise about once a second.

    Attributes:
        round_end: The layout's. An exchange costs least where the devices wait for one another.
    """

    def __init__(self) -> None:
        self._alone = processes.is_alone()
        self._queued: deque[Action] = deque()
        self._agreed: list[Action] = []
        self._shared_time, self._last_time = 0.0, time.monotonic()
        self._last_step = self._next_step = self._rate = 0
        self.round_end: Callable[[int], float] = lambda step: math.inf

    def put(self, action: Action) -> None:
        """Queues an action for all processes. Any thread, and a signal handler, may call it."""
        self._queued.append(action)

    def now(self) -> float:
        """Monotonic seconds. With several processes, it is the chief's at the last exchange."""
        return time.monotonic() if self._alone else self._shared_time

    def agreed(self, step: int, exchange: bool) -> Iterator[Action]:
        """Yields what to do now. `exchange` must be the same in every process."""
        self._exchange_if_due(step, exchange)
        while self._agreed:
            action = self._agreed[0]
            yield action
            self._agreed = [other for other in self._agreed if other is not action]

    def must_interrupt(self, step: int, exchange: bool) -> bool:
        """True if there is an action that should not wait for a long validation."""
        self._exchange_if_due(step, exchange)
        return any(isinstance(action, FolderGone | RollBack | Signal) for action in self._agreed)

    def exchange(self, step: int) -> None:
        """Exchanges the processes' queues now. All must call it."""
        self._exchange_if_due(step, True)

    def waiting(self, kind: type[A]) -> list[A]:
        """The actions that this process knows of and has not fully applied."""
        return [one for one in (*self._agreed, *self._queued.copy()) if isinstance(one, kind)]

    def discard(self, *kinds: type[Action]) -> None:
        self._agreed = [action for action in self._agreed if not isinstance(action, kinds)]
        # In place and one by one, since a signal handler may append meanwhile.
        for _ in range(len(self._queued)):
            if not isinstance(action := self._queued.popleft(), kinds):
                self._queued.append(action)

    def end_launch(self) -> None:
        """Only a hyperparameter's new value is still wanted by the next launch."""
        self.discard(*(kind for kind in _KINDS if kind is not SetHyperparam))

    def is_exchange_due(self, step: int, exchange: bool) -> bool:
        """True if several processes will wait for one another in `agreed`."""
        return not self._alone and (exchange or step >= self._next_step)

    def _exchange_if_due(self, step: int, exchange: bool) -> None:
        if not (self._queued if self._alone else self.is_exchange_due(step, exchange)):
            return
        queued = [self._queued.popleft() for _ in range(len(self._queued))]
        self._agreed += queued if self._alone else self._gather(step, queued)
        self._agreed.sort(key=_turn)

    def _gather(self, step: int, queued: list[Action]) -> list[Action]:
        now = time.monotonic()
        rate = int(_SECONDS * (step - self._last_step) / (now - self._last_time + 1e-9))
        message = [[_KINDS.index(type(action)), *action] for action in queued]
        queues, times, rates = zip(*processes.gather([message, now, rate]), strict=True)
        self._next_step = self._next_exchange(step, min(rates))
        self._shared_time, self._last_time, self._last_step = times[0], now, step
        # The chief's come last, so its value wins where processes set a hyperparameter differently.
        return [_KINDS[kind](*fields) for queue in reversed(queues) for kind, *fields in queue]

    def _next_exchange(self, step: int, rate: int) -> int:
        """`rate` is the number of steps in `_SECONDS`, since the last exchange."""
        soon = step + max(1, min(rate, _MOST_STEPS))
        if self.round_end(step) == math.inf:
            return soon
        if step != self._last_step:
            self._rate = rate
        latest = step + max(1, int(self._rate * _ROUND_SECONDS / _SECONDS))
        ends = self.round_end(soon - 1), self.round_end(step)
        return int(next((end for end in ends if end <= latest), latest))
