"""The one way to change a run: a queue of actions, on which all processes agree."""

import math
import time
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from ..parallel import processes

KINDS = (
    "folder_lost",
    "rollback",
    "set",
    "command",
    "stop",
    "pause",
    "signal",
    "save_best",
    "save",
)
"""The actions of one step are applied in this order."""

_SECONDS, _MOST_STEPS = 1.0, 100  # the longest interval between two exchanges of queues
_ROUND_SECONDS = 4.0  # under local steps, an exchange may wait this long for a round's end


class Action(NamedTuple):
    kind: str
    arguments: dict[str, Any]  # JSON, since they may be sent to other processes


class Actions:
    """Signals, commands and callbacks queue actions here, and the loop applies them between steps.

    A single process acts on them at once. Several processes first exchange their queues, so that
    all do the same. That waits for the devices, so it happens only after a hook has run, and
    otherwise about once a second.

    Attributes:
        round_end: Gives the end of the round that follows a step, if replicas take local steps.
    """

    def __init__(self) -> None:
        self._alone = processes.is_alone()
        self._queued: deque[Action] = deque()
        self._agreed: list[Action] = []
        self._shared_time, self._last_time = 0.0, time.monotonic()
        self._last_step = self._next_step = self._rate = 0
        self.round_end: Callable[[int], float] = lambda step: math.inf

    def put(self, kind: str, **arguments: Any) -> None:
        """Queues an action for all processes. Any thread, and a signal handler, may call it."""
        self._queued.append(Action(kind, arguments))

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
        return any(action.kind in ("folder_lost", "rollback", "signal") for action in self._agreed)

    def exchange(self, step: int) -> None:
        """Exchanges the processes' queues now. All must call it."""
        self._exchange_if_due(step, True)

    def waiting(self, kind: str) -> list[dict[str, Any]]:
        """The arguments of the actions that this process knows of and has not fully applied."""
        return [one.arguments for one in (*self._agreed, *self._queued.copy()) if one.kind == kind]

    def discard(self, *kinds: str) -> None:
        self._agreed = [action for action in self._agreed if action.kind not in kinds]
        for action in self._queued.copy():
            if action.kind in kinds:
                self._queued.remove(action)

    def is_exchange_due(self, step: int, exchange: bool) -> bool:
        """True if several processes will wait for one another in `agreed`."""
        return not self._alone and (exchange or step >= self._next_step)

    def _exchange_if_due(self, step: int, exchange: bool) -> None:
        if not (self._queued if self._alone else self.is_exchange_due(step, exchange)):
            return
        queued = [self._queued.popleft() for _ in range(len(self._queued))]
        self._agreed += queued if self._alone else self._gather(step, queued)
        # Of several rollbacks, the one to the earliest step comes first and supersedes the rest.
        self._agreed.sort(key=lambda one: (KINDS.index(one.kind), one.arguments.get("step", 0)))

    def _gather(self, step: int, queued: list[Action]) -> list[Action]:
        now = time.monotonic()
        rate = int(_SECONDS * (step - self._last_step) / (now - self._last_time + 1e-9))
        queues, times, rates = zip(*processes.gather([queued, now, rate]), strict=True)
        self._next_step = self._next_exchange(step, min(rates))
        self._shared_time, self._last_time, self._last_step = times[0], now, step
        # The chief's come last, so its value wins where processes set a hyperparameter differently.
        return [Action(*action) for queue in reversed(queues) for action in queue]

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
