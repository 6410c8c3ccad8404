"""Calling the callbacks: in phases, and so that an interrupted boundary can be finished later."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from .callback import PHASES, Builtin, Callback, StopTraining, is_users, overrides
from .clock import Clock
from .consensus import Consensus
from .log import logger
from .spelling import check_callback
from .timer import DEVICE, Timer


class Hooks:
    def __init__(self, callbacks: Sequence[Callback], clock: Clock, consensus: Consensus) -> None:
        self.clock, self.consensus, self.timer = clock, consensus, Timer(clock)
        self.everyone: dict[str, Callback] = {}  # wrapped callbacks too, under lasting names
        self._counts: Counter[str] = Counter()
        listed = [(self._add(callback), callback) for callback in callbacks]
        self._listed = dict(sorted(listed, key=lambda item: PHASES.index(item[1].phase)))
        names = list(self._listed)
        stepping = [name for name in names if overrides(self._listed[name], "trigger_step")]
        self._at_step = [("trigger_step", name) for name in stepping]
        at_epoch = [(hook, name) for hook in ("after_epoch", "trigger_epoch") for name in names]
        self._at_epoch = self._at_step + at_epoch
        self._current: Callback | None = None
        self._stock_at_step = [c for c in self.of_type(Builtin) if overrides(c, "trigger_step")]
        self._users_at_step = any(
            is_users(callback) and overrides(callback, "trigger_step")
            for callback in self.everyone.values()
        )

    def _add(self, callback: Callback) -> str:
        check_callback(callback)
        for name, known in self.everyone.items():
            if known is callback:
                return name
        name = type(callback).__name__
        if isinstance(callback, Builtin):
            subject = self._add(callback._wrapped) if callback._wrapped else callback._subject
            name += f"({subject})" if subject else ""
        self._counts[name] += 1
        name += f"#{self._counts[name]}" if self._counts[name] > 1 else ""
        self.everyone[name] = callback
        return name

    def of_type(self, kind: Any) -> list[Any]:
        return [callback for callback in self.everyone.values() if isinstance(callback, kind)]

    def guarded(self, hook: Callable[..., None], *args: Any) -> None:
        try:
            hook(*args)
        except StopTraining as stop:
            who = type(getattr(hook, "__self__", hook)).__name__
            self.consensus.stop(str(stop) or f"{who} raised StopTraining")

    def fire(self, hook: str) -> None:
        self._current = None
        for name, callback in self._listed.items():
            self.timer.switch(name)
            self.guarded(getattr(callback, hook))
        self.timer.switch(DEVICE)
        self.consensus.settle()

    def next_step(self) -> int:
        """The next step after which some hook must run."""
        if self._users_at_step:
            return self.clock.step + 1
        return int(min([self.clock.epoch_end, *(c._next_step() for c in self._stock_at_step)]))

    def boundary(self, metrics: Mapping[str, float]) -> None:
        """All that follows a step. `clock.owed` holds what is left, should it be cut short."""
        clock = self.clock
        if not clock.owed:
            clock.owed = list(self._at_epoch if clock.epoch_over else self._at_step)
        while clock.owed:
            hook, name = clock.owed[0]
            if (callback := self._listed.get(name)) is not None:
                self._current = callback
                self.timer.switch(name)
                self.guarded(
                    getattr(callback, hook), *([metrics] if hook == "trigger_step" else [])
                )
            del clock.owed[0]
        self._current = None
        self.timer.switch(DEVICE)
        if self._users_at_step:
            self.consensus.settle_soon()
        self.consensus.settle_if_due()

    @property
    def may_disagree(self) -> bool:
        """Whether a hook has run at this step that may have acted in one process only."""
        return self._users_at_step or self.consensus.is_due_soon

    @property
    def can_repeat_current(self) -> bool:
        """Whether the running hook is a stock validation, which may be dropped and done again."""
        callback = self._current
        while isinstance(callback, Builtin) and callback._wrapped:
            callback = callback._wrapped
        return callback is not None and callback.phase == "evaluate" and not is_users(callback)

    def fire_on_error(self, error: BaseException) -> None:
        self._current = None
        for name, callback in self._listed.items():
            try:
                callback.on_error(error)
            except Exception:
                logger.exception("%s.on_error failed too:", name)
