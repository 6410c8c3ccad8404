"""Setting the optimizer's hyperparameters during a run, with no recompiling."""

import bisect
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from flowtrain._util import checks
from flowtrain._util.log import logger
from flowtrain._util.text import decode, parse_setting

from .base import Callback, Event
from .watching import StatWatcher


class _Setter(Callback):
    phase = "decide"
    provides: Sequence[str] | None = ()
    _param: str

    def on_setup(self) -> None:
        self.trainer.hyperparams.check(self._param)

    def _set(self, value: float, quietly: bool = False) -> None:
        name, hyperparams = self._param, self.trainer.hyperparams
        old = value if quietly else hyperparams[name]  # reading it waits for the device
        hyperparams[name] = value
        if not math.isclose(old, value, rel_tol=1e-7):
            logger.info("After step %d, %s goes from %g to %g.", self.global_step, name, old, value)


class ScheduledHyperParamSetter(_Setter):
    """Sets a hyperparameter according to a schedule.

    Args:
        param: "learning_rate" with `tracked`, or any name in `optax.inject_hyperparams`.
        schedule: Pairs of an epoch and a value. `(30, x)` applies after epoch 30, and `(0, x)`
            from the start.
        interp: With "linear", the values between the points are interpolated.
        step_based: The points are steps, and not epochs.
    """

    state_per_run = True

    def __init__(
        self,
        param: str,
        schedule: Sequence[tuple[int, float]],
        interp: str | None = None,
        *,
        step_based: bool = False,
    ) -> None:
        if interp not in (None, "linear"):
            raise ValueError(f"interp must be None or 'linear', but it is {interp!r}.")
        self._param, self.state_key = param, f"{self.state_key}({param})"
        schedule = sorted(schedule)
        self._times = [checks.whole_number("A schedule's time", at, 0) for at, _ in schedule]
        self._values = [float(value) for _, value in schedule]
        if not self._times or len(set(self._times)) < len(self._times):
            raise ValueError(
                f"A schedule needs one value for each of its times, but is {schedule}."
            )
        self._linear, self._step_based = interp is not None, step_based
        self._applied: list[float] | None = None  # the last point passed, and the value set

    def before_train(self) -> None:
        self.trigger()

    def next_trigger_step(self) -> float:
        passed = bisect.bisect_right(self._times, self.global_step)
        if not self._step_based or passed == len(self._times):
            return math.inf
        return self.global_step + 1 if self._linear and passed else self._times[passed]

    def trigger_step(self, metrics: Mapping[str, float]) -> None:
        if self._step_based:
            self.trigger()

    def _now(self) -> int:
        return self.global_step if self._step_based else self.trainer.progress.epochs_done

    def on_event(self, event: Event) -> None:
        # Once the schedule has begun, a new initial value in the script must not undo it.
        if self._param in event.replaced and self._now() >= self._times[0]:
            self.trainer.hyperparams[self._param] = event.replaced[self._param]

    def trigger(self) -> None:
        now = self._now()
        if passed := bisect.bisect_right(self._times, now):
            value = self._values[passed - 1]
            if self._linear:
                value = float(np.interp(now, self._times, self._values))
            # Only a change is applied, which leaves room for other setters between the points.
            if (point := [self._times[passed - 1], value]) != self._applied:
                self._set(value, quietly=self._linear and self._step_based)
                self._applied = point

    def state_dict(self) -> Any:
        return {"applied": self._applied}

    def load_state_dict(self, state: Any) -> None:
        self._applied = state["applied"]


class HyperParamSetterWithFunc(_Setter):
    """After each epoch, sets a hyperparameter to what a function returns.

    Args:
        param: "learning_rate" with `tracked`, or any name in `optax.inject_hyperparams`.
        func: `func(epoch_num, old_value)` returns the new value.
    """

    def __init__(self, param: str, func: Callable[[int, float], float]) -> None:
        checks.function("func", func)
        self._param, self.state_key = param, f"{self.state_key}({param})"
        self._func = func

    def trigger(self) -> None:
        self._set(self._func(self.epoch_num, self.trainer.hyperparams[self._param]))


class StatMonitorParamSetter(_Setter, StatWatcher):
    """Changes a hyperparameter whenever a stat has stopped improving.

    That is when none of the stat's last `last_k` values is more than `threshold` below the first
    of them. The count then starts anew.

    If an epoch has several validations, its best one counts.

    Args:
        param: "learning_rate" with `tracked`, or any name in `optax.inject_hyperparams`.
        stat_name: The stat to watch.
        value_func: Maps the old value to the new one.
        threshold: The least fall that counts as an improvement.
        last_k: How many values to look at.
        reverse: True if the stat should rise, and not fall. It is needed unless the stat's metric,
            a saver, an `EarlyStopping` or its name tells.
    """

    state_per_run = True

    def __init__(
        self,
        param: str,
        stat_name: str,
        value_func: Callable[[float], float],
        threshold: float,
        last_k: int,
        *,
        reverse: bool | None = None,
    ) -> None:
        StatWatcher.__init__(self, [stat_name])
        checks.function("value_func", value_func)
        self.state_key = f"{type(self).__name__}({param}, {stat_name})"
        self._param, self._func = param, value_func
        self._threshold, self._last_k = threshold, checks.whole_number("last_k", last_k, 2)
        self._reverse, self._sign = reverse, -1 if reverse else 1
        self._recent: list[float] = []

    def on_setup(self) -> None:
        super().on_setup()
        (stat,), monitors = self.requires, self.trainer.monitors
        if self._reverse is not None and not monitors.direction(stat):
            monitors.set_direction(stat, maximize=self._reverse)

    def before_train(self) -> None:
        if self._reverse is None:
            fix = "Pass reverse=True if higher is, or reverse=False."
            self._sign = self._known_direction(self.requires[0], fix)

    def trigger(self) -> None:
        for value in self._new_values(lambda _: self._sign).values():
            self._recent = [*self._recent, value][-self._last_k :]
            first, *later = (math.inf if math.isnan(x) else self._sign * x for x in self._recent)
            if len(self._recent) == self._last_k and not min(later) < first - self._threshold:
                self._recent = []
                self._set(self._func(self.trainer.hyperparams[self._param]))

    def state_dict(self) -> Any:
        return {**super().state_dict(), "recent": self._recent}

    def load_state_dict(self, state: Any) -> None:
        super().load_state_dict(state)
        self._recent = state["recent"]


class HumanHyperParamSetter(_Setter):
    """After each epoch, applies the `name: value` lines that have changed in a file.

    A bad line is reported once, and the run goes on.

    Args:
        param: Takes only this name. By default, any hyperparameter.
        file_name: The file, in the run's folder.
    """

    state_per_run = True

    def __init__(self, param: str | None = None, file_name: str = "hyper.txt") -> None:
        self.state_key = f"{self.state_key}({param})" if param else self.state_key
        self._only, self._file_name = param, file_name
        self._applied: dict[str, float] = {}
        self._reported: set[str] = set()

    def on_setup(self) -> None:
        if self._only is not None or not self.trainer.hyperparams:
            self.trainer.hyperparams.check(self._only or "learning_rate")

    def trigger(self) -> None:
        if not self.trainer.is_chief:  # what the chief sets reaches the other processes
            return
        wanted = self._read()
        for name, value in wanted.items():
            if self._applied.get(name) != value:
                self._param = name
                self._set(value)
        self._applied = wanted

    def _read(self) -> dict[str, float]:
        path, wanted, problems = self.trainer.log_dir / self._file_name, {}, []
        try:
            lines = decode(path.read_bytes()).splitlines() if path.exists() else []
        except (OSError, ValueError) as error:
            logger.warning("Cannot read %s: %s", path, error)
            return self._applied
        for number, line in enumerate(lines, 1):
            try:
                if content := line.partition("#")[0].strip():
                    name, value = parse_setting(content)
                    self.trainer.hyperparams.check(name)
                    if self._only in (None, name):
                        wanted[name] = value
            except ValueError as error:
                problems.append(f"Ignored line {number} of {path}: {error}")
        for problem in problems:
            if problem not in self._reported:
                logger.warning("%s", problem)
        self._reported = set(problems)
        return wanted

    def state_dict(self) -> Any:
        return {"applied": self._applied}

    def load_state_dict(self, state: Any) -> None:
        self._applied = state["applied"]
