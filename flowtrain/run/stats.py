"""Logged values: queued in order, fetched from the devices in bulk and handed to the monitors."""

import time
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import jax

from flowtrain._util.checks import choices

from ..device.learner import IN_FLIGHT, Learner
from ..device.state import TrainState
from ..device.step import Packed
from .callback import Monitor, Record
from .history import History
from .hooks import Hooks
from .timer import Timer

_SECONDS, _STEPS = 0.2, 1024  # the longest and the most that finished values wait


class StepMetrics(Mapping[str, float]):
    """One step's metrics, fetched from the device when the first of them is read."""

    def __init__(self, packed: Packed, row: int, timer: Timer) -> None:
        self._packed, self._row, self._timer = packed, row, timer
        self._values: list[float] | None = None

    def __getitem__(self, name: str) -> float:
        if name not in self:
            raise KeyError(f"The step has no metric {name!r}. {choices(name, self)}")
        if self._values is None:
            rows = self._timer.fetch(self._packed.vector).reshape(-1, len(self))
            self._values = rows[self._row].tolist()
        return self._values[self._packed.names.index(name)]

    def __contains__(self, name: object) -> bool:
        return name in self._packed.names

    def __iter__(self) -> Iterator[str]:
        return iter(self._packed.names)

    def __len__(self) -> int:
        return len(self._packed.names)


class _Entry(NamedTuple):
    """An array with a column for each name, whose `rows` belong to the steps up to `step`.

    With no names, `values` is a function to call at this point of the queue.
    """

    step: int
    epoch: int
    names: tuple[str, ...]
    values: Any
    rows: slice | None = None  # None for a value that a callback put


class Stats:
    """`origins` holds the state as it was when each stat of the current step was put.

    While `capture` is a dict, stats go there and nowhere else.
    """

    def __init__(self, hooks: Hooks, learner: Learner) -> None:
        self.history = History()
        self.put_at: dict[str, int] = {}
        self.origins: dict[str, TrainState] = {}
        self.declared: set[str] = set(learner.metric_names)
        self.of_raw: set[str] = set()  # those measured without the weights' moving average
        self.capture: dict[str, float] | None = None
        self.is_open = False  # whether the monitors are told
        self._hooks, self._clock, self._timer, self._learner = (
            hooks,
            hooks.clock,
            hooks.timer,
            learner,
        )
        self._monitors = {n: c for n, c in hooks.everyone.items() if isinstance(c, Monitor)}
        self._queue: deque[_Entry] = deque()
        self._call_ends: deque[int] = deque(maxlen=IN_FLIGHT + 1)
        self._settled, self._due = 0, 0.0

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

    def put_steps(self, packed: Packed, start: int, stop: int) -> StepMetrics:
        """Queues the metrics of the call just made. Returns those of its last step."""
        clock = self._clock
        self.origins.clear()
        self._call_ends.append(clock.step)
        self._queue.append(
            _Entry(clock.step, clock.epoch, packed.names, packed.vector, slice(start, stop))
        )
        return StepMetrics(packed, stop - 1, self._timer)

    def then(self, fn: Callable[[], None]) -> None:
        """Has `fn` called once the monitors have seen all that was logged so far."""
        self._queue.append(_Entry(self._clock.step, self._clock.epoch, (), fn))

    def latest(self, name: str) -> tuple[int, float] | None:
        """The step and value; None if it is declared but has none yet. It waits for the device."""
        self.flush()
        if (last := self.history.last(name)) is None and name not in self.declared:
            raise KeyError(self.unknown(name))
        return last

    def unknown(self, name: str) -> str:
        return (
            f"No stat is named {name!r}. {choices(name, {*self.declared, *self.history.newest()})} "
            "If a callback logs it only later, name it in that callback's `provides`."
        )

    def deliver_finished(self) -> None:
        """Now and then, hands over what the devices are known to have finished."""
        waiting = self._clock.step - self._settled
        if not waiting:
            self.flush()
        elif len(self._call_ends) > IN_FLIGHT and (
            waiting > _STEPS or time.monotonic() > self._due
        ):
            self._deliver(self._call_ends[0])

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
            for entry in entries:
                if isinstance(entry.values, jax.Array):
                    entry.values.copy_to_host_async()
            self._tell("process_scalars", [r for entry in entries for r in self._records(entry)])

    def _records(self, entry: _Entry) -> list[Record]:
        names, epoch = entry.names, entry.epoch
        table = self._timer.fetch(entry.values).reshape(-1, len(names))
        rows = table[entry.rows or slice(None)].astype(float).tolist()
        steps = range(entry.step + 1 - len(rows), entry.step + 1)
        for name, column in zip(names, zip(*rows, strict=True), strict=True):
            self.history.extend(name, steps, column)
        if entry.rows is None:
            self.history.compete(names[0], rows[0][0])
        return [
            Record(s, epoch, dict(zip(names, row, strict=False)))
            for s, row in zip(steps, rows, strict=True)
        ]

    def _tell(self, hook: str, *args: Any) -> None:
        """Every monitor hears, even if one raises: the NaN that ends a run belongs in its stats."""
        errors = []
        for name, monitor in self._monitors.items() if self.is_open else ():
            outer = self._timer.switch(name)
            try:
                self._hooks.guarded(getattr(monitor, hook), *args)
            except Exception as error:
                errors.append(error)
            self._timer.switch(outer)
        if errors:
            raise errors[0]

    def state_dict(self) -> dict[str, Any]:
        return {**self.history.state_dict(), "put_at": self.put_at}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.history.load_state_dict(state)
        self.put_at, self._settled = state["put_at"], self._clock.step
        self._call_ends.clear()
