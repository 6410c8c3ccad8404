"""Writing logged pictures and texts as plain files."""

from collections import deque
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

from flowtrain._util.samples import SampleFolder

from ..base import Event, Monitor

_BACKLOG = 32


class SampleWriter(Monitor):
    """Writes what `put_image`, `put_figure` and `put_text` log, as files in the run's `samples`.

    It keeps 50 of each name, spread over the whole run and with the newest among them, and 1,000
    in all. A resume or a rollback removes those of the steps that it undoes. It never touches a
    file of yours in that folder. Another thread writes, so that a bucket does not hold training up.
    """

    not_saved = "_thread", "_jobs", "_folder"

    def __init__(self) -> None:
        self._thread: ThreadPoolExecutor | None = None
        self._jobs: deque[Future[None]] = deque()

    def before_train(self) -> None:
        if self._thread is None and self.trainer.is_chief:
            self._folder = SampleFolder(self.trainer.log_dir)
            self._folder.remove_after(self.global_step)
            self._thread = ThreadPoolExecutor(1, "flowtrain-samples")

    def process_image(self, name: str, step: int, image: Any) -> None:
        self._queue(lambda: self._folder.add(name, step, image))

    def process_text(self, name: str, step: int, text: str) -> None:
        self._queue(lambda: self._folder.add(name, step, text))

    def on_event(self, event: Event) -> None:
        if event.kind == "rollback" and self.trainer.is_chief:
            self._queue(lambda: self._folder.remove_after(event.step))
            self._wait(leaving=0)

    def _queue(self, job: Callable[[], None]) -> None:
        self.before_train()  # another callback may have logged before it
        assert self._thread is not None
        self._jobs.append(self._thread.submit(job))
        self._wait(leaving=_BACKLOG)

    def _wait(self, leaving: int) -> None:
        """Raises what a finished job has raised."""
        while self._jobs and (len(self._jobs) > leaving or self._jobs[0].done()):
            self._jobs.popleft().result()

    def on_close(self) -> None:
        thread, self._thread = self._thread, None
        if thread is not None:
            try:
                self._wait(leaving=0)
            finally:
                self._jobs.clear()
                thread.shutdown(wait=False, cancel_futures=True)
