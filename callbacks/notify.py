"""Sending stats to a phone or a server."""

import uuid
from collections.abc import Sequence
from datetime import UTC, datetime
from typing import Any
from urllib.parse import urlsplit

from .delivery import Courier, Post
from .watching import StatWatcher
from .writers import json_safe

_FLUSH_SECONDS = 10.0
_NTFY_BYTES = 4000  # the server fails at 4,096


class SendStat(StatWatcher):
    """After each epoch, sends the named stats that have new values. It never holds training up.

    `target` is `https://...` for a JSON webhook, `ntfy://topic` for the public ntfy server, or
    `ntfy://host/topic` (`ntfys://` for HTTPS) for your own.
    """

    phase = "report"

    def __init__(self, target: str, names: str | Sequence[str]) -> None:
        super().__init__(names)
        self._url, self._topic = _parse(target)
        self._courier = Courier(urlsplit(self._url).hostname or "")

    def trigger(self) -> None:
        if (stats := self._fresh()) and self._run.is_chief:
            body = self._webhook(stats) if self._topic is None else self._ntfy(stats)
            self._courier.send(Post(self._url, body, {"webhook-id": f"msg_{uuid.uuid4().hex}"}))

    def _webhook(self, stats: dict[str, float]) -> dict[str, Any]:
        data = {
            "run": self._run.folder.path.name,
            "epoch_num": self.epoch_num,
            "global_step": self.global_step,
            "stats": json_safe(stats),
        }
        return {"type": "flowtrain.stats", "timestamp": datetime.now(UTC).isoformat(), "data": data}

    def _ntfy(self, stats: dict[str, float]) -> dict[str, Any]:
        text = "\n".join(f"{name}: {value:.4g}" for name, value in stats.items())
        return {
            "topic": self._topic,
            "title": f"{self._run.folder.path.name}, epoch {self.epoch_num}",
            "message": text.encode()[:_NTFY_BYTES].decode(errors="ignore"),
        }

    def _close(self) -> None:
        self._courier.flush(_FLUSH_SECONDS)


def _parse(target: str) -> tuple[str, str | None]:
    """The URL to post to, and the ntfy topic if there is one."""
    try:
        parts = urlsplit(target.strip())
        if parts.scheme in ("http", "https") and parts.hostname and parts.port != 0:
            return parts.geturl(), None
        if (
            parts.scheme in ("ntfy", "ntfys")
            and parts.hostname
            and parts.port != 0
            and not parts.query
        ):
            prefix, _, topic = parts.path.rstrip("/").rpartition("/")
            if topic:
                scheme = "https" if parts.scheme == "ntfys" else "http"
                return f"{scheme}://{parts.netloc}{prefix}/", topic
            if parts.netloc.replace("-", "").replace("_", "").isalnum():
                return "https://ntfy.sh/", parts.netloc
    except (AttributeError, TypeError, ValueError):
        pass
    raise ValueError(
        "SendStat's target must be a URL: https://host/path for a webhook, ntfy://topic, or "
        "ntfys://host/topic. The one given is not shown, since it may hold a secret."
    )
