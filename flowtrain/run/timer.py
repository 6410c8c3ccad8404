"""Where the training thread's time goes, and how fast the run moves."""

import time
from collections import defaultdict
from typing import Any

import jax
import numpy as np

from .clock import Clock

DATA, DEVICE, COMPILING, SAVING = "data", "device", "compiling", "saving"


class Timer:
    """`seconds` has the four kinds above and the callbacks' names. `beats` grows with progress."""

    def __init__(self, clock: Clock) -> None:
        self.seconds: dict[str, float] = defaultdict(float)
        self.from_step = self.beats = 0
        self._clock, self._kind, self._since = clock, DEVICE, time.perf_counter()
        self._first: tuple[int, float] | None = None

    def switch(self, kind: str) -> str:
        """From now on, time is booked to `kind`. Returns the kind to switch back to."""
        now, before = time.perf_counter(), self._kind
        self.seconds[before] += now - self._since
        self._kind, self._since = kind, now
        self.beats += 1
        return before

    def wait_for(self, arrays: Any) -> None:
        """A callback that waits for the device is not to blame for that time."""
        outer = self.switch(DEVICE)
        jax.block_until_ready(arrays)
        self.switch(outer)

    def fetch(self, array: Any) -> Any:
        outer = self.switch(DEVICE)
        fetched = np.asarray(array)
        self.switch(outer)
        return fetched

    def start(self) -> None:
        """Called after the first call, whose compiling would skew all figures."""
        self.restart()
        self._first = self._clock.step, self._since

    def restart(self) -> None:
        self.switch(DEVICE)
        self.seconds.clear()
        self.from_step = self._clock.step

    def steps_per_second(self) -> float | None:
        """Since this launch's first step, validation and saving included."""
        if self._first is None or self._clock.step <= self._first[0]:
            return None
        return (self._clock.step - self._first[0]) / (time.perf_counter() - self._first[1])

    def seconds_left(self) -> float | None:
        rate, last = self.steps_per_second(), self._clock.last_step
        return (
            (last - self._clock.step) / rate if rate and last and last > self._clock.step else None
        )
