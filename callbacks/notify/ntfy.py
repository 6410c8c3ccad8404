"""ntfy: messages with a picture and buttons, and hearing the buttons with no inbound port."""

import contextlib
import json
import secrets
import threading
from collections.abc import Callable
from typing import Any

from .delivery import THREAD, Refused, request
from .message import URGENT, Message, clipped
from .services import HttpTarget

_BUTTONS = ("save", "stop")
_POLL_SECONDS = 15.0  # polls count towards the public server's rate limit


class Ntfy(HttpTarget):
    def __init__(
        self, server: str, topic: str, authorization: str | None, priority: int | None
    ) -> None:
        super().__init__(server)
        self._topic, self._priority = topic, priority
        self._headers = {"Authorization": authorization} if authorization else {}
        self._replies: str | None = None
        self._takes_pictures = True

    def deliver(self, message: Message) -> None:
        fields: dict[str, Any] = {
            "title": clipped(message.title, 250),
            "message": clipped(message.text, 3000),  # the server fails at 4,096 bytes
        }
        if self._priority or message.kind in URGENT:
            fields["priority"] = self._priority or 4
        if self._replies is not None and message.kind in ("stats", "stalled"):
            fields["actions"] = [
                {"action": "http", "label": word.title(), "url": self._replies, "body": word}
                for word in _BUTTONS
            ]
        if not (self._takes_pictures and self._sent_with_picture(message, fields)):
            request(
                "POST",
                f"{self._url}/",
                json={"topic": self._topic, **fields},
                headers=self._headers,
            )

    def _sent_with_picture(self, message: Message, fields: dict[str, Any]) -> bool:
        if message.picture is None:
            return False
        # In the query, since headers break on text that is not ASCII.
        query = {
            key: json.dumps(value) if key == "actions" else value for key, value in fields.items()
        }
        try:
            url, query = f"{self._url}/{self._topic}", {**query, "filename": "curves.png"}
            request("PUT", url, params=query, data=message.picture, headers=self._headers)
        except Refused as failure:
            if failure.status not in (400, 413):
                raise
            self._takes_pictures = False
        return self._takes_pictures

    def listen(self, obey: Callable[[str], object], over: threading.Event) -> None:
        """Adds buttons, which post to a topic that is new at each launch, so that none replays."""
        self._replies = f"{self._url}/flowtrain-{secrets.token_hex(16)}"
        arguments = self._replies, obey, over
        threading.Thread(target=self._poll, args=arguments, name=THREAD, daemon=True).start()

    def _poll(self, url: str, obey: Callable[[str], object], over: threading.Event) -> None:
        heard = set()
        while not over.wait(_POLL_SECONDS):
            with contextlib.suppress(Refused, ValueError, KeyError, OSError):
                answer = request("GET", f"{url}/json", params={"poll": 1}, headers=self._headers)
                for event in map(json.loads, answer.splitlines()):
                    if (
                        event["id"] not in heard
                        and event.get("message") in _BUTTONS
                        and not over.is_set()
                    ):
                        obey(event["message"])
                        heard.add(event["id"])
