"""Calling the callbacks: who runs when, and in what order."""

import contextlib
import math
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from ..._util.classes import describes, overrides
from ..._util.log import logger
from ...step.train_step import Observer
from ..actions import Actions, Pause, Stop
from ..progress import Progress
from ..timer import Timer
from .callback import PHASES, Callback, Monitor, PauseTraining, StepCallback, StopTraining
from .callback_api import TrainerHandle
from .check_hooks import check_callback
from .states import CallbackStates, has_state


@dataclass(slots=True)
class _Turn:
    """Whose code is running: one call of a callback's hook, or else the loop or the script."""

    who: str
    hook: str = ""
    args: tuple[Any, ...] = ()
    predictions: int = 0


def with_wrapped(callbacks: Iterable[Any]) -> list[Callback]:
    """The callbacks, each after the one that it wraps."""
    found: list[Callback] = []
    for callback in callbacks:
        if isinstance(callback, Callback):
            found += [*with_wrapped([callback.wrapped_callback]), callback]
    return found


class Hooks:
    """A run's callbacks, wrapped ones included, in the order of their phases.

    Attributes:
        callbacks: Each callback by its key, under which it is saved and timed.
        states: Their state.
        current: The callback whose step or epoch hook is running.
        are_set_up: True from `on_setup` to `on_close`.
    """

    def __init__(
        self, given: Sequence[Callback], progress: Progress, actions: Actions, timer: Timer
    ) -> None:
        self._progress, self._actions, self._timer = progress, actions, timer
        self.callbacks: dict[str, Callback] = {}
        self._counts: Counter[str] = Counter()
        triggered = {self._add(callback) for callback in given}
        ordered = sorted(self.callbacks.items(), key=lambda item: PHASES.index(item[1].phase))
        self.callbacks = dict(ordered)
        self.states = CallbackStates(self.callbacks)
        self.current: Callback | None = None
        self.are_set_up = False
        self._monitors = [key for key, callback in ordered if isinstance(callback, Monitor)]
        self._stepping = {key: c for key, c in ordered if overrides(c, "trigger_step", Callback)}
        self._scheduled = {
            key: callback
            for key, callback in self._stepping.items()
            if describes(callback, "next_trigger_step", "trigger_step")
        }
        self._due: dict[str, float] = {}
        keys = {id(callback): key for key, callback in ordered}
        self._with_wrapped = {key: [keys[id(x)] for x in with_wrapped([c])] for key, c in ordered}
        # Unlike a key, this does not depend on the other callbacks.
        self._names = {k: " ".join(x.state_key for x in with_wrapped([c])) for k, c in ordered}
        self._turn = _Turn("the script")
        self._at_epoch = [("after_epoch", key) for key in self.callbacks]
        self._at_epoch += [("trigger_epoch", key) for key in self.callbacks if key in triggered]

    @property
    def may_repeat(self) -> bool:
        """True in a hook of the phase "evaluate", which may be cut short and run again."""
        return (current := self.current) is not None and current.phase == "evaluate"

    def next_prediction(self) -> tuple[str, str, int, int]:
        """What tells a prediction from the run's others, in whichever launch it is made."""
        turn, step = self._turn, self._progress.step
        if turn.hook in ("on_setup", "before_train"):  # which each launch repeats
            step = 0
        elif turn.hook == "after_step":  # which may run some steps late
            step = int(turn.args[0])
        turn.predictions += 1
        return turn.who, turn.hook, step, turn.predictions

    def _add(self, callback: Callback) -> str:
        for key, known in self.callbacks.items():
            if known is callback:
                return key
        check_callback(callback)
        key = callback.state_key
        if callback.wrapped_callback is not None:
            key += f"({self._add(callback.wrapped_callback)})"
        self._counts[key] += 1
        if (count := self._counts[key]) > 1:
            if has_state(callback) and not callback.shares_state_key:
                raise ValueError(
                    f"Two callbacks would save their states under the key {key!r}. If one is "
                    "among the config's default_callbacks, remove the other. Otherwise give each a "
                    f'key of its own, as in callback.state_key = "{callback.state_key}#{count}".'
                )
            key += f"#{count}"
        self.callbacks[key] = callback
        return key

    def set_up(self, trainer: TrainerHandle, ending: contextlib.ExitStack) -> None:
        """Runs `on_setup` now, and `on_close` when `ending` is closed."""
        self.states.attach(trainer)
        self.are_set_up = True
        ending.callback(setattr, self, "are_set_up", False)
        ending.callback(setattr, self, "_turn", self._turn)
        self._turn = _Turn("the loop")
        ending.callback(self.states.keep)
        for key, callback in self.callbacks.items():
            ending.callback(callback.on_close)
            self.call(key, "on_setup")

    @contextlib.contextmanager
    def only(self, chosen: Callable[[Callback], bool]) -> Iterator[None]:
        """In this context, the other callbacks are not set up and hear of nothing."""
        everyone = self.callbacks
        self.callbacks = {key: one for key, one in everyone.items() if chosen(one)}
        try:
            yield
        finally:
            self.callbacks = everyone

    def observers(self) -> dict[str, Observer]:
        return {
            key: Observer(int(callback.every), callback.inside_step)
            for key, callback in self.callbacks.items()
            if isinstance(callback, StepCallback)
        }

    def call(self, key: str, hook: str, *args: Any) -> None:
        """Runs one hook. A stop or a pause that it raises is queued, so other hooks still run."""
        callback, outer = self.callbacks[key], self._timer.switch(key)
        turn, self._turn = self._turn, _Turn(self._names[key], hook, args)
        try:
            getattr(callback, hook)(*args)
        except (StopTraining, PauseTraining) as wish:
            reason = str(wish) or f"{type(callback).__name__} raised {type(wish).__name__}"
            if isinstance(wish, StopTraining):
                self._actions.put(Stop(reason))
            else:
                self._actions.put(Pause(reason))
        finally:
            self._turn = turn
            self._timer.switch(outer)

    def fire(self, hook: str, *args: Any) -> None:
        for key in self.callbacks:
            self.call(key, hook, *args)

    def trigger_aside(self, key: str) -> None:
        """Triggers a callback outside its schedule. It cannot stop or pause the run."""
        turn, self._turn = self._turn, _Turn(self._names[key], "trigger_epoch")
        try:
            with contextlib.suppress(StopTraining, PauseTraining):
                self.callbacks[key].trigger_epoch()
        finally:
            self._turn = turn

    def tell_monitors(self, hook: str, *args: Any) -> None:
        """Calls every monitor even if one raises, so that the NaN that ends a run is logged."""
        errors = []
        for key in self._monitors:
            try:
                self.call(key, hook, *args)
            except Exception as error:
                errors.append(error)
        if errors:
            raise errors[0]

    def fire_on_error(self, error: BaseException) -> None:
        for key, callback in self.callbacks.items():
            try:
                callback.on_error(error)
            except Exception:
                logger.exception("%s.on_error failed too:", key)

    def next_step(self) -> float:
        """The next step after which some `trigger_step` must run."""
        following = self._progress.step + 1
        self._due = dict.fromkeys(self._stepping, following)
        for key, callback in self._scheduled.items():
            wanted = callback.next_trigger_step()
            self._due[key] = math.inf if wanted is None else max(following, wanted)
        return min(self._due.values(), default=math.inf)

    def schedule(self) -> None:
        """Makes the hooks that follow the step just taken pending."""
        progress, self._turn = self._progress, _Turn("the loop")  # in which `LiveData` may predict
        due = [key for key, step in self._due.items() if step < progress.step + 1]
        if due or progress.epoch_over:
            stepping = [key for key, c in self._stepping.items() if key in due or c.requires]
            progress.pending_hooks = [("trigger_step", key) for key in stepping]
            progress.pending_hooks += self._at_epoch if progress.epoch_over else []

    def schedule_before_epoch(self) -> None:
        self._progress.pending_hooks = [("before_epoch", key) for key in self.callbacks]

    def triggers_of(self, phases: Sequence[str]) -> list[tuple[str, str]]:
        """The pending hooks that trigger some phases as an epoch's end does."""
        triggers = [(hook, key) for hook, key in self._at_epoch if hook == "trigger_epoch"]
        return [(hook, key) for hook, key in triggers if self.callbacks[key].phase in phases]

    def undo_failed_hook(self) -> bool:
        """Returns True if the pending hook that has raised can run again. A validation can."""
        keys = self._with_wrapped[self._progress.pending_hooks[0][1]]
        exact = [self.states.undo_hook(x) or self.callbacks[x].phase == "evaluate" for x in keys]
        return all(exact)

    def run_pending(self, metrics: Mapping[str, float]) -> None:
        """A hook stays pending until it returns, so a checkpoint knows where to go on."""
        pending = self._progress.pending_hooks
        try:
            while pending:
                hook, key = pending[0]
                if (callback := self.callbacks.get(key)) is not None:  # or it has been removed
                    self.current = callback
                    is_rare = hook != "trigger_step" or key in self._scheduled
                    self.states.before_hook(self._with_wrapped[key], with_copies=is_rare)
                    self.call(key, hook, *([metrics] if hook == "trigger_step" else []))
                del pending[0]
        finally:
            self.current = None
