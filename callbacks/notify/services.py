"""The services that are spoken to directly, each in its own form."""

import base64
import contextlib
import hashlib
import hmac
import json
import re
import time
from datetime import UTC, datetime
from typing import Any
from urllib.parse import urlsplit

from flowtrain._util import png

from .delivery import Refused, Target, request
from .message import Message, clipped


class HttpTarget(Target):
    def __init__(self, url: str) -> None:
        self._url, self.label = url, urlsplit(url).hostname or ""


class Webhook(HttpTarget):
    """JSON as Standard Webhooks describes it, signed if there is a secret."""

    gone = (410,)

    def __init__(self, url: str, secret: str | None) -> None:
        super().__init__(url)
        self._key = None
        if secret is not None:
            with contextlib.suppress(ValueError):
                self._key = base64.b64decode(secret.removeprefix("whsec_"), validate=True)
            if not self._key:
                raise ValueError("The secret must be 'whsec_' followed by base64.")

    def deliver(self, message: Message) -> None:
        timestamp = datetime.fromtimestamp(message.time, UTC).isoformat()
        data = {**message.data, "title": message.title, "text": message.text}
        if message.texts:
            data["texts"] = message.texts
        if message.images:
            data["pictures"] = {
                name: base64.b64encode(png.encode(image)).decode()
                for name, image in message.images.items()
            }
        body = json.dumps(
            {"type": f"flowtrain.{message.kind}", "timestamp": timestamp, "data": data}
        )
        now = str(int(time.time()))
        headers = {
            "Content-Type": "application/json",
            "webhook-id": message.id,
            "webhook-timestamp": now,
        }
        if self._key:
            digest = hmac.digest(self._key, f"{message.id}.{now}.{body}".encode(), hashlib.sha256)
            headers["webhook-signature"] = f"v1,{base64.b64encode(digest).decode()}"
        request("POST", self._url, data=body.encode(), headers=headers)


class Slack(HttpTarget):
    gone = (404, 410)

    def deliver(self, message: Message) -> None:
        text = clipped(f"{message.title}\n{message.text}", 3000)
        text = text.replace("&", "&amp;").replace("<", "&lt;").replace(">", "&gt;")
        request("POST", self._url, json={"text": text, "mrkdwn": False, "unfurl_links": False})


def without_discord_markup(text: str) -> str:
    markup = r"[\\*_~`|<>\[\]]|^\s*[#+-]"
    return re.sub(markup, lambda m: f"{m[0][:-1]}\\{m[0][-1]}", text, flags=re.M)


class Discord(HttpTarget):
    gone = (404,)

    def deliver(self, message: Message) -> None:
        text = without_discord_markup(f"{message.title}\n{message.text}")
        payload = {"content": clipped(text, 2000), "allowed_mentions": {"parse": []}}
        options: dict[str, Any] = {"json": payload}
        if message.picture is not None:
            files = {"files[0]": (message.picture_name, message.picture, "image/png")}
            options = {"data": {"payload_json": json.dumps(payload)}, "files": files}
        request("POST", self._url, params={"wait": "true"}, **options)


class Pushbullet(HttpTarget):
    gone = (401,)

    def __init__(self, url: str, token: str) -> None:
        super().__init__(url)
        self._headers = {"Access-Token": token}

    def deliver(self, message: Message) -> None:
        push = {"type": "note", "title": message.title, "body": clipped(message.text, 4000)}
        if message.picture is not None:
            with contextlib.suppress(Refused, KeyError, ValueError):  # the note still goes
                push |= self._uploaded(message.picture_name, message.picture)
        request("POST", f"{self._url}/v2/pushes", json=push, headers=self._headers)

    def _uploaded(self, name: str, picture: bytes) -> dict[str, str]:
        file = {"file_name": name, "file_type": "image/png"}
        place = json.loads(
            request("POST", f"{self._url}/v2/upload-request", json=file, headers=self._headers)
        )
        request("POST", place["upload_url"], files={"file": (name, picture, "image/png")})
        return {"type": "file", **file, "file_url": place["file_url"]}
