"""Logged values: queued in order, fetched from the devices in bulk and handed to the monitors."""

import math
import re
import time
from array import array
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cached_property
from typing import Any, NamedTuple

import jax
import numpy as np

from ..dataflow.core.checks import choices
from ..device.learner import IN_FLIGHT, Learner
from ..device.state import TrainState
from ..device.step import Packed
from .callback import Monitor, Record
from .hooks import Hooks
from .timer import Timer

HISTORY = 100_000
_SECONDS, _ENTRIES = 0.2, 512  # the longest and the most that finished values wait
_LOWER = re.compile(r"loss|err|wrong|perplexity|(?<![a-z])(r?mse|mae|ppl|wer)(?![a-z])", re.I)
_HIGHER = re.compile(
    r"accura|precision|recall|reward|(?<![a-z])(acc|auc|f1|mcc|m?iou|bleu)(?![a-z])", re.I
)


class StepMetrics(Mapping[str, float]):
    """One step's metrics, fetched from the device when the first of them is read."""

    def __init__(self, packed: Packed, timer: Timer) -> None:
        self._packed, self._timer = packed, timer

    @cached_property
    def _values(self) -> dict[str, float]:
        self._timer.wait_for(self._packed.vector)
        return dict(
            zip(self._packed.names, jax.device_get(self._packed.vector).tolist(), strict=True)
        )

    def __getitem__(self, name: str) -> float:
        if name not in self:
            raise KeyError(f"The step has no metric {name!r}. {choices(name, self)}")
        return self._values[name]

    def __contains__(self, name: object) -> bool:
        return name in self._packed.names

    def __iter__(self) -> Iterator[str]:
        return iter(self._packed.names)

    def __len__(self) -> int:
        return len(self._packed.names)


class _Entry(NamedTuple):
    step: int
    epoch: int
    names: tuple[str, ...]
    values: Any  # an array; or, with no names, a function to call at this point of the queue


class Stats:
    """`origins` holds the state as it was when each stat of the current step was put.

    While `capture` is a dict, stats go there and nowhere else.
    """

    def __init__(self, hooks: Hooks, learner: Learner) -> None:
        self._hooks, self._clock, self._learner = hooks, hooks.clock, learner
        self._monitors = {n: c for n, c in hooks.everyone.items() if isinstance(c, Monitor)}
        self._queue: deque[_Entry] = deque()
        self._history: dict[str, tuple[array[int], array[float]]] = {}
        self._newest: dict[str, float] = {}
        self._extremes: dict[str, list[float]] = {}  # of the stats that callbacks put
        self.directions: dict[str, int] = {}  # 1 where lower is better, -1 where higher is
        self.put_at: dict[str, int] = {}
        self.origins: dict[str, TrainState] = {}
        self.declared: set[str] = set(learner.metric_names)
        self.capture: dict[str, float] | None = None
        self._settled, self._due, self.is_open = 0, 0.0, False

    def put_scalar(self, name: str, number: Any) -> None:
        if self.capture is not None:
            self.capture[name] = float(number.item())
            return
        self.put_at[name], self.origins[name] = self._clock.step, self._learner.state
        self._queue.append(_Entry(self._clock.step, self._clock.epoch, (name,), number))

    def put_image(self, name: str, pixels: Any) -> None:
        step = self._clock.step
        if self.capture is None:
            self.then(lambda: self._tell("process_image", name, step, pixels))

    def history(self, name: str) -> list[tuple[int, float]]:
        if self.latest(name) is None:
            return []
        steps, values = self._history[name]
        return list(zip(steps[-HISTORY:], values[-HISTORY:], strict=True))

    def latest(self, name: str) -> tuple[int, float] | None:
        self.flush()
        if name in self._history:
            steps, values = self._history[name]
            return steps[-1], values[-1]
        if name not in self.declared:
            raise KeyError(self.unknown(name))
        return None

    def newest_known(self) -> dict[str, float]:
        """The latest values that have left the devices. Any thread may ask."""
        return self._newest.copy()

    def curve(self, name: str) -> tuple[Sequence[float], Sequence[float]]:
        """A copy of up to a few thousand points of the known history, evenly spaced."""
        steps, values = self._history[name]
        every = slice((len(values) - 1) % (gap := 1 + len(values) // 2000), len(values), gap)
        return steps[every], values[every]

    def direction(self, name: str) -> int:
        """As a saver or stopper declares it or else as the name suggests; 0 if neither does."""
        guess = bool(_LOWER.search(name)) - bool(_HIGHER.search(name))
        return self.directions.get(name, guess)

    def best(self, name: str) -> float | None:
        sign, extremes = self.direction(name), self._extremes.get(name)
        return extremes[sign < 0] if sign and extremes else None

    def unknown(self, name: str) -> str:
        return (
            f"No stat is named {name!r}. {choices(name, {*self.declared, *self._history})} "
            "If a callback logs it only later, name it in that callback's `provides`."
        )

    def then(self, fn: Callable[[], None]) -> None:
        """Has `fn` called once the monitors have seen all that was logged so far."""
        self._queue.append(_Entry(self._clock.step, self._clock.epoch, (), fn))

    def put_step(self, packed: Packed) -> StepMetrics:
        self.origins.clear()
        self._queue.append(_Entry(self._clock.step, self._clock.epoch, packed.names, packed.vector))
        return StepMetrics(packed, self._hooks.timer)

    def deliver_finished(self) -> None:
        """Now and then, hands over what the devices are known to have finished."""
        if self._settled == self._clock.step:
            self._deliver(self._settled)
        elif len(self._queue) > _ENTRIES or time.monotonic() > self._due:
            self._deliver(self._clock.step - IN_FLIGHT)

    def flush(self) -> None:
        self._deliver(self._clock.step)

    def _deliver(self, last_step: int) -> None:
        self._settled, self._due = max(self._settled, last_step), time.monotonic() + _SECONDS
        queue = self._queue
        while queue and queue[0].step <= last_step:
            if not queue[0].names:
                queue.popleft().values()
                continue
            entries = []
            while queue and queue[0].step <= last_step and queue[0].names:
                entries.append(queue.popleft())
            self._hooks.timer.wait_for([entry.values for entry in entries[-2:]])
            fetched = jax.device_get([entry.values for entry in entries])
            records = [self._record(*pair) for pair in zip(entries, fetched, strict=True)]
            self._tell("process_scalars", records)

    def _record(self, entry: _Entry, numbers: Any) -> Record:
        scalars = dict(zip(entry.names, map(float, numbers.ravel().tolist()), strict=True))
        for name, value in scalars.items():
            if name in self.put_at and math.isfinite(value):
                seen = [value, *self._extremes.get(name, ())]
                self._extremes[name] = [min(seen), max(seen)]
            if name not in self._history:
                self._history[name] = array("q"), array("d")
            steps, values = self._history[name]
            steps.append(entry.step)
            values.append(value)
            if len(steps) > 2 * HISTORY:
                del steps[:-HISTORY], values[:-HISTORY]
        self._newest.update(scalars)
        return Record(entry.step, entry.epoch, scalars)

    def _tell(self, hook: str, *args: Any) -> None:
        """Every monitor hears, even if one raises: the NaN that ends a run belongs in its stats."""
        errors, timer = [], self._hooks.timer
        for name, monitor in self._monitors.items() if self.is_open else ():
            outer = timer.switch(name)
            try:
                self._hooks.guarded(getattr(monitor, hook), *args)
            except Exception as error:
                errors.append(error)
            timer.switch(outer)
        if errors:
            raise errors[0]

    def state_dict(self) -> dict[str, Any]:
        history = {
            name: [np.array(steps[-HISTORY:]), np.array(values[-HISTORY:])]
            for name, (steps, values) in self._history.items()
        }
        return {"history": history, "put_at": self.put_at, "extremes": self._extremes}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.put_at, self._extremes = state["put_at"], state["extremes"]
        self._newest = {name: float(values[-1]) for name, (_, values) in state["history"].items()}
        self._settled = self._clock.step
        self._history = {
            name: (array("q", steps.tobytes()), array("d", values.tobytes()))
            for name, (steps, values) in state["history"].items()
        }
