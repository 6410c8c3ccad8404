"""Signals only set a flag, so that the run can save before it ends."""

import contextlib
import os
import signal
import threading
from collections.abc import Iterator
from typing import Any

_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1)


class Interrupted(BaseException):
    """Unwinds to the loop, from a point at which the run can be saved."""


class Terminated(SystemExit):
    """Ends the process with the status that a shell gives to death by this signal."""

    def __init__(self, number: signal.Signals) -> None:
        super().__init__(128 + number)
        self.signal = number

    def __str__(self) -> str:
        return f"stopped by {self.signal.name}"


class Signals:
    def __init__(self) -> None:
        self.received: list[signal.Signals] = []
        self.aborted = False  # by a second Ctrl-C, which may have come in the middle of a step

    @contextlib.contextmanager
    def caught(self) -> Iterator[None]:
        self.received = []
        numbers = _SIGNALS if threading.current_thread() is threading.main_thread() else ()
        previous = {number: signal.signal(number, self._handle) for number in numbers}
        try:
            yield
        finally:
            for number, handler in previous.items():
                signal.signal(number, signal.SIG_DFL if handler is None else handler)

    def _handle(self, number: int, frame: Any) -> None:
        if number == signal.SIGINT and number in self.received:
            self.aborted = True
            raise KeyboardInterrupt
        self.received.append(signal.Signals(number))
        if number == signal.SIGINT:
            with contextlib.suppress(OSError):  # not `print`, which the signal may have interrupted
                os.write(2, b"\nStopping after this step. Press Ctrl-C again to abort at once.\n")


def exception_for(number: signal.Signals) -> BaseException:
    """What `train` raises once the run is saved."""
    return KeyboardInterrupt() if number == signal.SIGINT else Terminated(number)
