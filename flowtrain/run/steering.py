"""The run's side of `flowtrain status` and `flowtrain ctl`."""

import contextlib
import threading
import time
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from ..remote import status
from ..remote.mailbox import VERBS, Mailbox
from ..remote.text import json_safe, parse_setting
from .callback import Builtin
from .log import logger

if TYPE_CHECKING:
    from .loop import Run

_POLL_SECONDS, _STATUS_SECONDS = 0.5, 3.0
_REMEMBERED = 200


class Steering:
    """A thread publishes the status and fetches commands, which the loop obeys between steps."""

    def __init__(self, run: "Run") -> None:
        self._run, self.mailbox = run, Mailbox(run.folder.path)
        self.obeyed: list[str] = []  # saved with the run, so that no command is obeyed twice
        self.settings: dict[str, dict[str, float]] = {}  # what each command of this launch set
        self.verdict = ""
        self._answers: list[tuple[str, str, str, bool]] = []

    @contextlib.contextmanager
    def serving(self) -> Iterator[None]:
        if not self._run.is_chief:
            yield
            return
        seen = self._settle_old_commands()
        self._publish("alive")
        over = threading.Event()
        thread = threading.Thread(
            target=self._serve, args=(seen, over), name="flowtrain-status", daemon=True
        )
        thread.start()
        state, detail = "failed", ""
        try:
            yield
            state, detail = (
                "stopped" if self._run.clock.paused else "finished",
                self._run.clock.end_reason or "",
            )
        except BaseException as error:
            state = "failed" if isinstance(error, Exception) else "stopped"
            detail = f"{type(error).__name__}: {error}"[:500]
            raise
        finally:
            over.set()
            thread.join()
            self._publish(state, detail)

    def _settle_old_commands(self) -> set[str]:
        """Of the commands left by an earlier launch, only a `set` that it did not save holds."""
        waiting = self.mailbox.waiting()
        for name, command in waiting.items():
            if name in self.obeyed:
                self.mailbox.answer(name, command, "done before the last restart")
            elif command.startswith("set "):
                self._run.consensus.post("command", name, command)
            else:
                self.mailbox.answer(name, command, "the run had ended", done=False)
        return set(waiting)

    def _serve(self, seen: set[str], over: threading.Event) -> None:
        due = time.monotonic() + _STATUS_SECONDS
        while not over.wait(_POLL_SECONDS):
            with contextlib.suppress(OSError):  # a shared disk's hiccup: try again shortly
                for name, command in self.mailbox.waiting().items():
                    if name not in seen:
                        seen.add(name)
                        self._run.consensus.post("command", name, command)
            if time.monotonic() > due:
                due = time.monotonic() + _STATUS_SECONDS
                self._publish("alive")

    def _publish(self, state: str, detail: str = "") -> None:
        run, clock = self._run, self._run.clock
        latest = run.stats.history.newest()
        best = {
            name: value for name in latest if (value := run.stats.history.best(name)) is not None
        }
        report: dict[str, Any] = {
            "state": state,
            "detail": detail or self.verdict,
            "global_step": clock.step,
            "last_step": clock.last_step,
            "epoch_num": clock.epoch,
            "max_epoch": clock.max_epoch,
            "seconds_left": run.timer.seconds_left() if state == "alive" else None,
            "latest": json_safe(latest),
            "best": best,
        }
        with contextlib.suppress(OSError):
            status.write(run.folder.path, report)

    def obey(self, name: str, command: str) -> None:
        try:
            answer, done = self._do(name, *command.split() or [""]), True
        except ValueError as error:
            answer, done = str(error), False
        logger.info("Command %r at step %d: %s", command, self._run.clock.step, answer)
        self.obeyed = [*self.obeyed, name][-_REMEMBERED:]
        self._answers.append((name, command, answer, done))

    def _do(self, command_name: str, verb: str, *arguments: str) -> str:
        run = self._run
        if verb not in VERBS or bool(arguments) != (verb == "set"):
            raise ValueError(
                "not understood. The commands are stop, save, eval and set name=value."
            )
        if verb == "eval":
            stats = run.evaluate(Builtin)  # not users' callbacks, which might change the run
            return ", ".join(f"{name} {value:.6g}" for name, value in stats.items())
        if verb == "save" and run.saving.regular is None:
            raise ValueError("the run has no ModelSaver.")
        settings = dict(map(parse_setting, arguments))
        old = {name: run.learner.hyperparam(name) for name in settings}  # checks them all first
        for name, value in settings.items():
            run.learner.set_hyperparam(name, value)
        if settings:
            self.settings[command_name], run.saving.unsaved = settings, True
        if verb == "stop":
            run.clock.paused = "it was told to stop"
        # The answer waits for a checkpoint, so that what was acknowledged survives a kill.
        run.saving.request_if_unsaved()
        changes = ", ".join(
            f"{name} went from {old[name]:g} to {x:g}" for name, x in settings.items()
        )
        return f"{changes or {'save': 'saved', 'stop': 'stopped'}[verb]} at step {run.clock.step}"

    def send_answers(self) -> None:
        """Called once any checkpoint that they asked for has been started."""
        answers, self._answers = self._answers, []

        def send() -> None:
            for name, command, answer, done in answers:
                self.mailbox.answer(name, command, answer, done)

        if answers and self._run.is_chief:
            self._run.saving.then(send)
