"""Sending from a background thread, with retries. This is the only module that imports requests."""

import contextlib
import logging
import re
import threading
import time
from collections import deque
from collections.abc import Iterator
from contextvars import ContextVar
from functools import reduce
from typing import Any

import requests

from flowtrain._util.log import logger

from .message import URGENT, Message

_TIMEOUT, _PAUSES, _LONGEST_PAUSE = 10.0, (0.5, 2.0, 8.0), 300.0
_BACKLOG = 16
THREAD = "flowtrain-notify"
# A context variable, since it follows a message into Apprise's own threads.
_handling_secrets = ContextVar("handling_secrets", default=False)


class Refused(Exception):
    """A failure, in words that hold no secret. `wait` is None if a retry cannot help."""

    def __init__(self, problem: str, wait: float | None = None, status: int = 0) -> None:
        super().__init__(problem)
        self.wait, self.status = wait, status


class Target:
    """One destination. `label` names it without its secret, and so does its repr."""

    label = ""
    gone: tuple[int, ...] = ()  # the statuses that mean "never again"
    secrets: tuple[str, ...] = ()  # what the user gave for it
    stats: tuple[str, ...] = ()  # those that it needs a number for

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self.label}>"

    def deliver(self, message: Message) -> None:
        raise NotImplementedError


def _not_ours(record: logging.LogRecord) -> bool:
    return not _handling_secrets.get()


@contextlib.contextmanager
def without_library_logs() -> Iterator[None]:
    """These libraries log whole URLs, which are secrets here. Others' use of them still logs."""
    for name in ("apprise", "urllib3.connectionpool", "urllib3.connection"):
        logging.getLogger(name).addFilter(_not_ours)
    token = _handling_secrets.set(True)
    try:
        yield
    finally:
        _handling_secrets.reset(token)


def request(method: str, url: str, **options: Any) -> bytes:
    """The start of the answer's body. No redirect is followed: a POST would become an empty GET."""
    try:
        with (
            without_library_logs(),
            requests.request(
                method, url, timeout=_TIMEOUT, allow_redirects=False, stream=True, **options
            ) as response,
        ):
            status, wait = response.status_code, response.headers.get("Retry-After", "")
            if 200 <= status < 300:
                return bytes(response.raw.read(1 << 20, decode_content=True))
    except Exception as error:
        raise Refused(type(error).__name__, wait=0) from None  # its text holds the URL
    seconds = float(wait) if re.fullmatch(r"\d+(\.\d+)?", wait) else 0
    transient = status in (408, 429) or status >= 500
    raise Refused(f"it answered HTTP {status}", seconds if transient else None, status)


class Courier:
    """Sends messages in order. When it falls behind, the waiting stats merge into one message."""

    def __init__(self, target: Target) -> None:
        self._target = target
        self._queue: deque[Message] = deque(maxlen=2 * _BACKLOG)
        self._lock = threading.Lock()
        self._thread: threading.Thread | None = None
        self._failing = self._gone = False
        self.last_problem: str | None = None

    def send(self, message: Message) -> None:
        with self._lock:
            if self._gone:
                return
            self._queue.append(message)
            if self._failing or len(self._queue) > _BACKLOG or message.kind in URGENT:
                self._coalesce()
            if self._thread is None:
                self._thread = threading.Thread(target=self._drain, name=THREAD, daemon=True)
                self._thread.start()

    def _coalesce(self) -> None:
        """Alerts move to the front."""
        stats = [message for message in self._queue if message.kind == "stats"]
        alerts = [message for message in self._queue if message.kind != "stats"]
        self._queue.clear()
        self._queue += alerts
        if stats:
            self._queue.append(reduce(lambda old, new: new.absorbing(old), stats))

    def flush(self, seconds: float) -> None:
        """Waits for the queue to empty, and gives up on it after `seconds`."""
        if (thread := self._thread) is not None:
            thread.join(seconds)
            with self._lock:
                if self._thread is thread:
                    self._report(f"gave up on {len(self._queue) + 1} message(s)")
                    self._queue.clear()
                    self._thread = None

    def _report(self, problem: str) -> None:
        self.last_problem = f"Could not notify {self._target.label}: {problem}."
        logger.warning("%s", self.last_problem)

    def _is_current(self) -> bool:
        return self._thread is threading.current_thread()

    def _drain(self) -> None:
        while True:
            with self._lock:
                if not self._is_current():
                    return
                if not self._queue or self._gone:
                    self._thread = None
                    return
                message = self._queue.popleft()
            self._deliver(message)

    def _deliver(self, message: Message) -> None:
        for pause in (*_PAUSES, None):
            try:
                self._target.deliver(message)
                self._failing = False
                return
            except Exception as error:
                failure = error if isinstance(error, Refused) else Refused(type(error).__name__)
            self._gone = failure.status in self._target.gone
            if self._is_current() and (pause is None or failure.wait is None):
                self._report(f"{failure}{', so nothing more is sent' * self._gone}")
            if pause is None or failure.wait is None:
                return
            self._failing = True
            time.sleep(min(max(pause, failure.wait), _LONGEST_PAUSE))
            if not self._is_current():
                return
