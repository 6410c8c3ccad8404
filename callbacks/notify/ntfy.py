"""ntfy: messages with a picture, buttons or a delay, and hearing buttons with no inbound port."""

import contextlib
import json
import math
import secrets
import threading
from collections.abc import Callable
from typing import Any

from .delivery import THREAD, Refused, request
from .message import URGENT, Message, clipped
from .services import HttpTarget

_BUTTONS = ("save", "stop")
_OF_A_PICTURE = ("title", "priority")
_POLL_SECONDS = 15.0  # polls count towards the public server's rate limit


class Ntfy(HttpTarget):
    def __init__(
        self, server: str, topic: str, authorization: str | None, priority: int | None
    ) -> None:
        super().__init__(server)
        self._topic, self._priority = topic, priority
        self.address = f"{server}/{topic}"
        self._headers = {"Authorization": authorization} if authorization else {}
        self._replies: str | None = None
        self._takes_pictures = True
        self._posted = ""  # the id of the last text that went before its picture

    def deliver(self, message: Message) -> None:
        fields = self._fields(message)
        if not self._takes_pictures:
            self._post(fields)
        elif "\\n" in fields["message"]:  # beside a picture, the server would make it a line break
            if self._posted != message.id:  # a retry sends only the picture
                self._post(fields)
                self._posted = message.id
            self._sent_with_picture(
                message, {key: fields[key] for key in _OF_A_PICTURE if key in fields}
            )
        elif not self._sent_with_picture(message, fields):
            self._post(fields)

    def schedule(self, sequence_id: str, message: Message, seconds: float) -> None:
        """Has the server deliver it later, in place of any with this id that is still waiting."""
        delay = f"{math.ceil(seconds)}s"
        self._post({**self._fields(message), "sequence_id": sequence_id, "delay": delay})

    def cancel(self, sequence_id: str) -> None:
        """Raises `Refused` unless the server shows that it can keep a message and take it back."""
        answer = request("DELETE", f"{self.address}/{sequence_id}", headers=self._headers)
        with contextlib.suppress(ValueError, KeyError, TypeError):
            event = json.loads(answer)
            if event["event"] == "message_delete" and event["expires"] > event["time"]:
                return
        raise Refused("it keeps no delayed messages")

    def has_half_its_allowance(self) -> bool:
        """Whether this address or account may send as many messages again today, if it can tell."""
        with contextlib.suppress(Refused, ValueError, KeyError, TypeError):
            account = json.loads(request("GET", f"{self._url}/v1/account", headers=self._headers))
            return bool(2 * account["stats"]["messages_remaining"] >= account["limits"]["messages"])
        return True

    def _post(self, fields: dict[str, Any]) -> None:
        request(
            "POST", f"{self._url}/", json={"topic": self._topic, **fields}, headers=self._headers
        )

    def _fields(self, message: Message) -> dict[str, Any]:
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
        return fields

    def _sent_with_picture(self, message: Message, fields: dict[str, Any]) -> bool:
        if message.picture is None:
            return False
        # In the query, since headers break on text that is not ASCII.
        query = {
            key: json.dumps(value) if key == "actions" else value for key, value in fields.items()
        }
        try:
            query["filename"] = message.picture_name
            request("PUT", self.address, params=query, data=message.picture, headers=self._headers)
        except Refused as failure:
            if failure.status not in (400, 413):
                raise
            self._takes_pictures = failure.status == 413  # only this one is too large
            return False
        return True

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
