"""The run's side of `flowtrain status` and `flowtrain ctl`: its files and its thread."""

import contextlib
import threading
import time
from collections.abc import Iterator

from ..parallel import processes
from ..rundir import status
from ..rundir.folder import RunFolder
from ..rundir.mailbox import Mailbox
from ..rundir.storage import outage
from ..rundir.storage.locations import storage_of
from .actions import Actions, Command, FolderGone
from .progress import Progress
from .stats.stats import Stats
from .timer import Timer

_POLL_SECONDS, _STATUS_SECONDS = 0.5, 3.0


class Control:
    """A thread that publishes the status, and queues an action for each new command.

    Attributes:
        note: A line for the status, which any callback may set.
        diverged_step: The step of a divergence that no rollback has answered.
    """

    def __init__(
        self, folder: RunFolder, progress: Progress, actions: Actions, stats: Stats, timer: Timer
    ) -> None:
        self._folder, self.mailbox, self.note = folder, Mailbox(folder.path), ""
        self.diverged_step: int | None = None
        self._progress, self._actions, self._stats, self._timer = progress, actions, stats, timer

    @contextlib.contextmanager
    def serving(self) -> Iterator[None]:
        if not processes.is_chief():
            yield
            return
        seen = self._handle_old_commands()
        self._publish("alive")
        over = threading.Event()
        thread = threading.Thread(
            target=self._serve, args=(seen, over), name="flowtrain-status", daemon=True
        )
        thread.start()
        state, detail, diverged = "failed", "", False
        try:
            yield
            state = "finished" if self._progress.finish_reason else "stopped"
            detail = self._progress.end_reason or ""
        except BaseException as error:
            state = "failed" if isinstance(error, Exception) else "stopped"
            detail = f"{type(error).__name__}: {error}"[:500]
            diverged = isinstance(error, FloatingPointError)
            raise
        finally:
            over.set()
            thread.join()
            self._publish(state, detail, diverged)

    def _handle_old_commands(self) -> set[str]:
        """Of the commands left from an earlier launch, only an unsaved `set` is still obeyed."""
        waiting = self.mailbox.waiting()
        for name, command in waiting.items():
            if name in self._progress.journal["commands"]:
                self.mailbox.answer(name, command, "done before the last restart")
            elif command.startswith("set "):
                self._actions.put(Command(name, command))
            else:
                self.mailbox.answer(name, command, "the run had ended", done=False)
        return set(waiting)

    @outage.impatient()
    def _serve(self, seen: set[str], over: threading.Event) -> None:
        pace = storage_of(self._folder.path).pace
        due = time.monotonic() + _STATUS_SECONDS
        while not over.wait(pace * _POLL_SECONDS):
            if self._folder.lock.is_lost():  # the commands there are for another run
                self._actions.put(FolderGone())
                return
            with contextlib.suppress(OSError):  # a shared disk's hiccup: try again shortly
                for name, command in self.mailbox.waiting().items():
                    if name not in seen:
                        seen.add(name)
                        self._actions.put(Command(name, command))
            if time.monotonic() > due:
                due = time.monotonic() + _STATUS_SECONDS
                self._publish("alive")

    def _publish(self, state: str, detail: str = "", diverged: bool = False) -> None:
        progress, history = self._progress, self._stats.history
        latest = {n: value for n, value in history.newest().items() if n not in self._stats.quiet}
        seconds_left = progress.seconds_left(self._timer.steps_per_second())
        report = status.Status(
            state=state,
            detail=detail or self.note,
            diverged=diverged,
            diverged_step=self.diverged_step if diverged else None,
            global_step=progress.step,
            last_step=progress.last_step,
            epoch_num=progress.epoch,
            max_epoch=progress.max_epoch,
            seconds_left=seconds_left if state == "alive" else None,
            latest=latest,
            best={name: best for name in latest if (best := history.best(name)) is not None},
        )
        if not self._folder.lock.is_lost():
            with contextlib.suppress(OSError):
                status.write(self._folder.path, report)
