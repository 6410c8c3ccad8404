"""Setting the values of `optax.inject_hyperparams` during a run, with no recompiling."""

import bisect
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from flowtrain._util import checks

from ..device import hyperparams, processes
from ..remote.text import parse_setting, read_text
from ..run.callback import Builtin
from ..run.log import logger
from .watching import StatWatcher


class _Setter(Builtin):
    phase = "decide"
    _param: str

    def _prepare(self) -> None:
        self._run.learner.hyperparam(self._param)
        self._run.stats.declared.add(self._param)

    def _set(self, value: float, quietly: bool = False) -> None:
        if not hasattr(value, "__float__") or not math.isfinite(value):
            raise ValueError(
                f"{type(self).__name__} got {value!r} for {self._param}, not a finite number."
            )
        learner = self._run.learner
        if not quietly and not math.isclose(
            old := learner.hyperparam(self._param), value, rel_tol=1e-7
        ):
            logger.info(
                "After step %d, %s goes from %g to %g.", self.global_step, self._param, old, value
            )
        learner.set_hyperparam(self._param, value)
        if self._param not in learner.metric_names:
            self.trainer.monitors.put_scalar(self._param, value)


class ScheduledHyperParamSetter(_Setter):
    """Follows `[(epoch, value), ...]`: `(30, x)` applies after epoch 30, `(0, x)` from the start.

    With `step_based`, the points are steps. With `interp="linear"`, values between them are
    interpolated.
    """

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
        self._param = self._subject = param
        self._times = [
            checks.whole_number("A schedule's time", at, 0) for at, _ in sorted(schedule)
        ]
        self._values = [float(value) for _, value in sorted(schedule)]
        if not self._times or len(set(self._times)) < len(self._times):
            raise ValueError(
                f"A schedule needs one value for each of its times, but is {schedule}."
            )
        self._linear, self._step_based = interp is not None, step_based
        self._applied: list[float] | None = None  # the last point passed, and the value set

    def before_train(self) -> None:
        self.trigger()

    def _next_step(self) -> float:
        passed = bisect.bisect_right(self._times, self.global_step)
        if not self._step_based or passed == len(self._times):
            return math.inf
        return self.global_step + 1 if self._linear and passed else self._times[passed]

    def trigger_step(self, metrics: Mapping[str, float]) -> None:
        if self._step_based:
            self.trigger()

    def _now(self) -> int:
        return self.global_step if self._step_based else self._run.clock.epochs_done

    def _dictates(self, hyperparam: str) -> bool:
        return hyperparam == self._param and self._now() >= self._times[0]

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
    """After each epoch, sets the hyperparameter to `func(epoch_num, old_value)`."""

    def __init__(self, param: str, func: Callable[[int, float], float]) -> None:
        checks.function("func", func)
        self._param = self._subject = param
        self._func = func

    def trigger(self) -> None:
        self._set(self._func(self.epoch_num, self._run.learner.hyperparam(self._param)))


class StatMonitorParamSetter(_Setter, StatWatcher):
    """Sets the hyperparameter to `value_func(old_value)` when a stat has stopped falling.

    That is when none of its `last_k` values is more than `threshold` below the first of them; the
    count then starts anew. With `reverse`, the stat should rise.
    """

    def __init__(
        self,
        param: str,
        stat_name: str,
        value_func: Callable[[float], float],
        threshold: float,
        last_k: int,
        *,
        reverse: bool = False,
    ) -> None:
        StatWatcher.__init__(self, [stat_name])
        checks.function("value_func", value_func)
        self._param, self._subject, self._func = param, f"{param}, {stat_name}", value_func
        self._threshold, self._last_k = threshold, checks.whole_number("last_k", last_k, 2)
        self._sign = -1 if reverse else 1
        self._recent: list[float] = []

    def trigger(self) -> None:
        for value in self._fresh(lambda _: self._sign).values():
            self._recent = [*self._recent, value][-self._last_k :]
            first, *later = (math.inf if math.isnan(x) else self._sign * x for x in self._recent)
            if len(self._recent) == self._last_k and not min(later) < first - self._threshold:
                self._recent = []
                self._set(self._func(self._run.learner.hyperparam(self._param)))

    def state_dict(self) -> Any:
        return {**super().state_dict(), "recent": self._recent}

    def load_state_dict(self, state: Any) -> None:
        super().load_state_dict(state)
        self._recent = state["recent"]


class HumanHyperParamSetter(_Setter):
    """After each epoch, applies the new `name: value` lines of a file in the run's folder.

    With `param`, only that name is taken. A bad line is reported once, and the run goes on.
    """

    def __init__(self, param: str | None = None, file_name: str = "hyper.txt") -> None:
        self._only, self._file_name, self._subject = param, file_name, param or ""
        self._applied: dict[str, float] = {}
        self._reported: set[str] = set()

    def _prepare(self) -> None:
        names = hyperparams.find(self._run.learner.state.opt_state)
        if self._only is not None or not names:
            self._run.learner.hyperparam(self._only or "learning_rate")

    def trigger(self) -> None:
        wanted = processes.gather(self._read() if self._run.is_chief else None)[0]
        for name, value in wanted.items():
            if self._applied.get(name) != value:
                self._param = name
                self._set(value)
        self._applied = wanted

    def _read(self) -> dict[str, float]:
        path, wanted, problems = self._run.folder.path / self._file_name, {}, []
        try:
            lines = read_text(path).splitlines() if path.exists() else []
        except OSError as error:
            logger.warning("Cannot read %s: %s.", path, error.strerror)
            return self._applied
        for number, line in enumerate(lines, 1):
            try:
                if content := line.partition("#")[0].strip():
                    name, value = parse_setting(content)
                    self._run.learner.hyperparam(name)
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
