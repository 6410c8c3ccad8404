"""Posting messages from a background thread. This is the only module that imports requests."""

import threading
import time
from collections import deque
from collections.abc import Mapping
from typing import Any, NamedTuple

import requests

from ..run.log import logger

_TIMEOUT, _PAUSES, _LONGEST_PAUSE = 10.0, (0.5, 2.0, 8.0), 60.0
_BACKLOG = 100


class Post(NamedTuple):
    url: str
    body: Any
    headers: Mapping[str, str]

    def __repr__(self) -> str:
        return "Post(...)"  # the URL is a secret


class Courier:
    """Sends posts in order and with retries. A failure is a warning, which never shows the URL."""

    def __init__(self, label: str) -> None:
        self._label = label
        self._queue: deque[Post] = deque()
        self._lock = threading.Lock()
        self._thread: threading.Thread | None = None

    def send(self, post: Post) -> None:
        with self._lock:
            if len(self._queue) >= _BACKLOG:
                self._queue.popleft()
                logger.warning(
                    "Dropped the oldest message to %s, which is far behind.", self._label
                )
            self._queue.append(post)
            if self._thread is None:
                self._thread = threading.Thread(
                    target=self._drain, name="flowtrain-post", daemon=True
                )
                self._thread.start()

    def flush(self, seconds: float) -> None:
        """Waits for the queue to empty, and gives up on it after `seconds`."""
        if (thread := self._thread) is not None:
            thread.join(seconds)
            with self._lock:
                if self._thread is thread:
                    logger.warning(
                        "Gave up on %d message(s) to %s.", len(self._queue) + 1, self._label
                    )
                    self._queue.clear()
                    self._thread = None

    def _is_current(self) -> bool:
        return self._thread is threading.current_thread()

    def _drain(self) -> None:
        while True:
            with self._lock:
                if not self._is_current():
                    return
                if not self._queue:
                    self._thread = None
                    return
                post = self._queue.popleft()
            self._deliver(post)

    def _deliver(self, post: Post) -> None:
        for pause in (*_PAUSES, None):
            problem, retry_after = _attempt(post)
            if problem is None or not self._is_current():
                return
            if pause is None or retry_after is None:
                logger.warning("Could not notify %s: %s.", self._label, problem)
                return
            time.sleep(min(max(pause, retry_after), _LONGEST_PAUSE))
            if not self._is_current():
                return


def _attempt(post: Post) -> tuple[str | None, float | None]:
    """What went wrong, if anything, and the least wait before a retry, if one could help."""
    try:
        # A redirect would turn the POST into a GET that looks like success.
        with requests.post(
            post.url,
            json=post.body,
            headers=dict(post.headers),
            timeout=_TIMEOUT,
            allow_redirects=False,
            stream=True,
        ) as response:
            status, wait = response.status_code, response.headers.get("Retry-After", "")
    except Exception as error:
        return type(error).__name__, 0.0  # its text holds the URL
    if 200 <= status < 300:
        return None, None
    transient = status in (408, 429) or status >= 500
    return f"it answered HTTP {status}", (
        float(wait) if wait.isdecimal() else 0.0
    ) if transient else None
