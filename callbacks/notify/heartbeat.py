"""`Heartbeat`: telling a monitoring service that the run's machine lives."""

import math
import threading
from collections.abc import Sequence
from urllib.parse import urlsplit

from flowtrain._util.log import logger

from ..base import Callback
from .delivery import THREAD, Courier, Refused, Target, request
from .message import Message
from .targets import web_address

_END_SECONDS = 10.0


class Heartbeat(Callback):
    """Fetches a URL at a steady pace while the run lives, so that a service notices its death.

    Healthchecks, Uptime Kuma and the like raise an alarm when the requests stop. Another thread
    sends them, so a slow step delays none, and a failure is only a warning.

    Args:
        url: The check's URL, or "$NAME" to read it from the environment.
        end_url: Fetched once when the run finishes, pauses or is stopped by a signal, to tell the
            service that no more is to come. It may be "$NAME".
        seconds: The time between two requests.

    Examples:
        >>> check = "https://hc-ping.com/my-uuid"
        >>> heartbeat = Heartbeat(f"{check}/start", end_url=check)
    """

    phase, provides, shares_state_key = "report", (), True
    not_saved = ("_has_failed",)

    def __init__(self, url: str, *, end_url: str | None = None, seconds: float = 30) -> None:
        if not 0 < seconds < math.inf:
            raise ValueError(f"seconds must be above 0, but it is {seconds}.")
        self._beat, self._end = _Ping(url), None if end_url is None else _Ping(end_url)
        self._seconds = seconds
        self._thread: threading.Thread | None = None

    def secrets_to_withhold(self) -> Sequence[str]:
        return self._beat.secrets + (self._end.secrets if self._end else ())

    def before_train(self) -> None:
        self._over, self._has_failed = threading.Event(), False
        if self.trainer.may_send:
            self._thread = threading.Thread(
                target=self._keep_beating, args=[self._over], name=THREAD, daemon=True
            )
            self._thread.start()

    def _keep_beating(self, over: threading.Event) -> None:
        was_heard = True
        while not over.is_set():
            try:
                self._beat.deliver()
                was_heard = True
            except Refused as failure:
                if was_heard:
                    logger.warning("A heartbeat has not reached %s: %s.", self._beat.label, failure)
                was_heard = False
            over.wait(self._seconds)

    def on_error(self, error: BaseException) -> None:
        self._has_failed = isinstance(error, Exception)  # a signal is no failure

    def on_close(self) -> None:
        if (thread := self._thread) is None:
            return
        self._thread = None
        self._over.set()
        if self._end and not self._has_failed:
            thread.join(_END_SECONDS)  # a beat that came after the end would start the timer again
            courier = Courier(self._end)
            courier.send(Message("finished", "", {}))
            courier.flush(_END_SECONDS)


class _Ping(Target):
    def __init__(self, given: str) -> None:
        self._url = web_address(given)
        self.label, self.secrets = urlsplit(self._url).hostname or "", (self._url,)

    def deliver(self, message: Message | None = None) -> None:
        request("GET", self._url)
