"""Logged values: queued in order, fetched from the devices in bulk and handed to callbacks."""

import contextlib
import time
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple, Protocol

import jax

from ..._util.checks import choices
from ...checkpoint.formats.format6 import SavedStats
from ...learner.learner import IN_FLIGHT, Learner
from ...model.state import TrainState
from ...rundir.storage.locations import Location
from ...step.train_step import StepResults
from ..progress import Progress
from ..timer import Timer
from .history import History

_SECONDS, _STEPS = 0.2, 1024  # finished values are delivered at least this often


class Record(NamedTuple):
    """Scalars that were logged together. A step may have several records, one after another.

    Args:
        step: The `global_step` that they belong to.
        epoch: The epoch of that step.
        scalars: The values by name.

    Examples:
        >>> Record(step=40, epoch=1, scalars={"loss": 0.5}).scalars["loss"]
        0.5
    """

    step: int
    epoch: int
    scalars: dict[str, float]


class Listeners(Protocol):
    def call(self, key: str, hook: str, *args: Any) -> None: ...

    def tell_monitors(self, hook: str, *args: Any) -> None: ...


class StepMetrics(Mapping[str, float]):
    """One step's metrics, fetched from the device when the first of them is read."""

    def __init__(self, results: StepResults, row: int, timer: Timer) -> None:
        self._results, self._row, self._timer = results, row, timer
        self._values: list[float] | None = None

    def __getitem__(self, name: str) -> float:
        if name not in self:
            raise KeyError(f"The step has no metric {name!r}. {choices(name, self)}")
        if self._values is None:
            self._values = self._timer.fetch(self._results.metrics)[self._row].tolist()
        return self._values[self._results.names.index(name)]

    def __contains__(self, name: object) -> bool:
        return name in self._results.names

    def __iter__(self) -> Iterator[str]:
        return iter(self._results.names)

    def __len__(self) -> int:
        return len(self._results.names)


class _Entry(NamedTuple):
    step: int
    deliver: Callable[[], None]
    array: Any = None  # what `deliver` will fetch

    @property
    def is_running(self) -> bool:
        # JAX's type stubs leave `is_ready` out.
        return isinstance(self.array, jax.Array) and not self.array.is_ready()  # type: ignore[attr-defined]


class Stats:
    """Queues logged values for the history and the callbacks, so that the loop need not wait.

    Attributes:
        put_at: The step at which a callback last put each stat.
        origins: For each stat that was put at the current step, the state as it was then.
        declared: The names that are known to be logged, sooner or later. It is None until the
            callbacks have been set up.
        quiet: The stats to keep off the console and out of the status.
        averaged: For each stat that `evaluate` has returned, whether it last came from the
            evaluation weights.
        stats_without_ema: The stats whose latest value was measured on the trained weights.
        listeners: The run's callbacks.
        check_losses: Gets a call's first step and its losses, before any listener does.
        monitors_listen: False outside `train`, and in every process but the chief.
        is_incomplete: True once a listener has raised, so that some results never arrived.
    """

    def __init__(
        self, learner: Learner, progress: Progress, timer: Timer, listeners: Listeners
    ) -> None:
        self._learner, self._progress, self._timer = learner, progress, timer
        self.listeners, self.monitors_listen = listeners, False
        self.check_losses: Callable[[int, Sequence[float]], None] | None = None
        self.history, self.is_incomplete = History(), False
        self.put_at: dict[str, int] = {}
        self.origins: dict[str, TrainState] = {}
        self.declared: set[str] | None = None
        self.quiet: set[str] = set()
        self.averaged: dict[str, bool] = {}
        self.stats_without_ema: set[str] = set()
        self._put_by_hooks: list[tuple[Any, str]] = []  # at this step: the hook, and the stat
        self._queue: deque[_Entry] = deque()
        self._records: list[Record] = []  # fetched, and not yet handed to the monitors
        self._call_ends: deque[int] = deque(maxlen=IN_FLIGHT + 1)
        self._delivered_step = self._observed_step = 0
        self._due, self._delivering = 0.0, False
        self._backdated: tuple[int, int] | None = None  # the step and epoch of an `after_step`
        self._captured: dict[str, float] | None = None

    @contextlib.contextmanager
    def capturing(self) -> Iterator[dict[str, float]]:
        """In this context, the scalars that are put go to a dict, and nothing is logged."""
        self.flush()
        outer, self._captured = self._captured, {}
        try:
            yield self._captured
        finally:
            self._captured = outer

    def put_scalar(self, name: str, number: Any, quiet: bool) -> None:
        if self._captured is not None:
            self._captured[name] = float(number.item())
            return
        step, epoch = self._backdated or (self._progress.step, self._progress.epoch)
        self.put_at[name] = step
        if self._progress.pending_hooks and not self._delivering:
            self._put_by_hooks.append((self._progress.pending_hooks[0], name))
        if self._backdated is None:
            self.origins[name] = self._learner.state
        if self.averaged.get(name, True):
            self.stats_without_ema.discard(name)
        else:
            self.stats_without_ema.add(name)
        if quiet:
            self.quiet.add(name)

        def deliver() -> None:
            value = float(self._timer.fetch(number).item())
            self._record((name,), step, epoch, [[value]])
            self.history.update_best(name, value)

        self._enqueue(_Entry(step, deliver, number))

    def take_back_failed_hook(self) -> None:
        """Removes from the history what the pending hook has put, since it will do so again."""
        self.flush()
        hook = self._progress.pending_hooks[0]
        while self._put_by_hooks and self._put_by_hooks[-1][0] == hook:
            self.history.drop_last(self._put_by_hooks.pop()[1])

    def put_media(self, hook: str, name: str, *content: Any) -> None:
        """Queues an image, a histogram or a text for the monitors' `hook`."""
        if self._captured is None:
            step = self._backdated[0] if self._backdated else self._progress.step
            self.then(partial(self._tell_monitors, hook, name, step, *content))

    def put_steps(self, results: StepResults, start: int, stop: int) -> StepMetrics:
        """Queues the results of the call just made. Returns the metrics of its last step."""
        step, epoch = self._progress.step, self._progress.epoch
        self.origins.clear()
        self._put_by_hooks.clear()
        self._call_ends.append(step)
        if any(step % every < stop - start for every in self._learner.compiled.every.values()):
            self._observed_step = step
        deliver = partial(self._deliver_steps, results, start, stop, step, epoch)
        self._queue.append(_Entry(step, deliver, results.metrics))
        return StepMetrics(results, stop - 1, self._timer)

    def then(self, fn: Callable[[], None]) -> None:
        """Has `fn` called once the monitors have seen all that was logged so far."""

        def deliver() -> None:
            self._send_records()
            fn()

        self._enqueue(_Entry(self._progress.step, deliver))

    def _enqueue(self, entry: _Entry) -> None:
        if self._backdated is None:
            self._queue.append(entry)
        else:  # delivery has reached the step that it belongs to
            entry.deliver()

    def unknown(self, name: str) -> str:
        known = {*(self.declared or ()), *self.history.newest()}
        return (
            f"No stat is named {name!r}. {choices(name, known)} "
            "If a callback logs it only later, name it in that callback's `provides`."
        )

    def deliver_finished(self) -> None:
        """Periodically delivers the results of the calls that have finished. It does not wait."""
        waiting = self._progress.step - self._delivered_step
        if not waiting:
            self.flush()
        elif len(self._call_ends) > IN_FLIGHT and (
            waiting > _STEPS or time.monotonic() > self._due
        ):
            self._deliver(self._call_ends[0])

    def flush_observed(self) -> None:
        """Makes every outstanding `after_step` call. It waits only if there is one."""
        if self._observed_step > self._delivered_step:
            self._deliver(self._observed_step)

    def flush(self) -> None:
        """Delivers everything in the queue, waiting for the devices."""
        self._deliver(self._progress.step)

    def _deliver(self, last_step: int) -> None:
        if self._delivering:  # a listener is reading a stat, and sees the history up to its step
            return
        last_step = int(min(last_step, self._learner.live.readable_step))
        self._delivered_step = max(self._delivered_step, last_step)
        self._due, self._delivering = time.monotonic() + _SECONDS, True
        try:
            for entry in self._queue:
                if entry.step <= last_step and isinstance(entry.array, jax.Array):
                    entry.array.copy_to_host_async()
            while self._queue and self._queue[0].step <= last_step:
                self._queue.popleft().deliver()
                is_last = not (self._queue and self._queue[0].step <= last_step)
                if is_last or self._queue[0].is_running:  # the monitors work while the devices do
                    self._send_records()  # one may log more, which the loop then delivers
            self._send_records()
        except Exception:
            self.is_incomplete = True
            raise
        finally:
            self._delivering, self._backdated = False, None

    def _deliver_steps(
        self, results: StepResults, start: int, stop: int, last_step: int, epoch: int
    ) -> None:
        """Records a call's metrics, with each `after_step` right after those of its own step."""
        rows = self._timer.fetch(results.metrics)[start:stop].astype(float).tolist()
        first_step, done = last_step + 1 - len(rows), 0
        if self.check_losses:
            self.check_losses(first_step, [row[results.names.index("loss")] for row in rows])
        for step, key, result in self._observed(results, first_step, start, stop):
            if (count := step + 1 - first_step) > done:
                self._record(results.names, first_step + done, epoch, rows[done:count])
                done = count
            self._backdated = step, epoch
            self.listeners.call(key, "after_step", step, result)
            self._backdated = None
        if rows[done:]:
            self._record(results.names, first_step + done, epoch, rows[done:])

    def _observed(
        self, results: StepResults, first_step: int, start: int, stop: int
    ) -> list[tuple[int, str, Any]]:
        """The step, callback's key and NumPy result of each `inside_step` in a call, in order."""
        found = []
        for key, every in self._learner.compiled.every.items():
            if indices := range(start + -first_step % every, stop, every):
                structure: Any
                leaves, structure = jax.tree.flatten(results.observed[key])
                arrays = [self._timer.fetch(leaf) for leaf in leaves]
                for index in indices:
                    result = structure.unflatten([x[index // every].copy() for x in arrays])
                    found.append((first_step + index - start, key, result))
        return sorted(found, key=lambda item: item[0])

    def _record(
        self, names: Sequence[str], first_step: int, epoch: int, rows: list[list[float]]
    ) -> None:
        steps = range(first_step, first_step + len(rows))
        for name, column in zip(names, zip(*rows, strict=True), strict=True):
            self.history.extend(name, steps, column)
        for step, row in zip(steps, rows, strict=True):
            self._records.append(Record(step, epoch, dict(zip(names, row, strict=False))))

    def _send_records(self) -> None:
        records, self._records = self._records, []
        if records:
            self._tell_monitors("process_scalars", records)

    def _tell_monitors(self, hook: str, *args: Any) -> None:
        backdated, self._backdated = self._backdated, None
        if self.monitors_listen:
            self.listeners.tell_monitors(hook, *args)
        self._backdated = backdated

    def save(self) -> SavedStats:
        series, block = self.history.save()
        return SavedStats(
            series=series,
            archive=block,
            extremes=self.history.extremes,
            put_at=self.put_at,
            quiet=sorted(self.quiet),
        )

    def load(self, saved: SavedStats, checkpoint: Location) -> None:
        self.history.load(saved, checkpoint)
        self.put_at, self.quiet = saved["put_at"], set(saved["quiet"])
        self._delivered_step = self._observed_step = self._progress.step
        self._call_ends.clear()
        self.origins.clear()
