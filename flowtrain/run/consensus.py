"""How the processes of a job come to the same decisions: to stop, to save, and what time it is."""

import itertools
import signal
import time
from collections import deque
from typing import Any

from ..device import processes
from .clock import Clock
from .signals import Interrupted, Signals

_SECONDS, _MOST_STEPS = 1.0, 100


class Consensus:
    """A process that is alone decides at once. Several act only on what they have shared.

    Sharing waits for the devices, so it happens about once a second, and wherever a callback ran
    that might have decided something.
    """

    def __init__(self, clock: Clock, signals: Signals) -> None:
        self._clock, self._signals, self._alone = clock, signals, processes.is_alone()
        self._agreed: list[signal.Signals] = []
        self._posted: deque[tuple[str, Any]] = deque()
        self._orders: dict[str, list[Any]] = {}
        self._now, self._step, self._next = 0.0, 0, 0
        self._then = time.monotonic()

    @property
    def signals(self) -> list[signal.Signals]:
        return self._signals.received if self._alone else self._agreed

    def now(self) -> float:
        return time.monotonic() if self._alone else self._now

    def post(self, kind: str, *content: Any) -> None:
        """Has something reach every process's `take`. Any thread may call it."""
        self._posted.append((kind, content))

    def take(self, kind: str) -> list[Any]:
        if self._alone and self._posted:
            self.settle()
        return self._orders.pop(kind, [])

    def stop(self, reason: str) -> None:
        self.post("stop", reason)
        if self._alone:
            self.settle()

    def check_signals(self) -> None:
        if self.signals:
            raise Interrupted

    def settle_soon(self) -> None:
        """Has this step's boundary end with `settle`. Every process must call it alike."""
        self._next = 0

    @property
    def is_due_soon(self) -> bool:
        return not self._next

    def settle_if_due(self) -> None:
        if not self._alone and (self._clock.step >= self._next or self._clock.epoch_over):
            self.settle()

    def settle(self) -> None:
        step, now = self._clock.step, time.monotonic()
        steps_a_second = int(_SECONDS * (step - self._step) / (now - self._then + 1e-9))
        posted = [self._posted.popleft() for _ in range(len(self._posted))]
        mine = [self._signals.received, posted, now, steps_a_second]
        received, orders, times, rates = zip(*processes.gather(mine), strict=True)
        self._agreed = [signal.Signals(number) for numbers in received for number in numbers]
        for kind, content in itertools.chain(*orders):
            self._orders.setdefault(kind, []).append(content)
        for (reason,) in self._orders.pop("stop", []):
            self._clock.stop(reason)
        self._now, self._step, self._then = times[0], step, now
        self._next = step + max(1, min(*rates, _MOST_STEPS))
