"""Apprise, which reads the URLs that it knows and delivers to the services that we do not."""

import re
import tempfile
from pathlib import Path
from typing import Any

from .delivery import Refused, Target, without_library_logs
from .message import Message, clipped
from .services import without_discord_markup

# These find mentions in plain text too. A zero-width space disarms one.
_MENTIONING, _MENTION = ("Discord", "Guilded", "Fluxer", "Slack", "Mattermost"), r"@|<(?=!)"
_NTFY_BYTES = 3000  # Apprise lets more through than the server takes


def parse(url: str) -> dict[str, Any] | None:
    """The URL's parts, with its query under "qsd", or None if it names no service of Apprise's."""
    from apprise.plugins import url_to_dict

    with without_library_logs():
        try:
            parts: dict[str, Any] | None = url_to_dict(url)  # type: ignore[no-untyped-call]
        except Exception:
            return None  # its text may hold the URL
    return parts


def service_for(parts: dict[str, Any]) -> Any:
    """Apprise's sender for what `parse` returned, or None if some part is missing or wrong."""
    import apprise

    # A redirect would turn a POST into an empty GET that looks like success.
    asset = apprise.AppriseAsset(http_redirects=False)
    with without_library_logs():
        try:
            return apprise.Apprise.instantiate(dict(parts), asset, suppress_exceptions=False)
        except Exception:
            return None  # its text may hold a token


class Apprise(Target):
    def __init__(self, service: Any) -> None:
        import apprise

        self.label = str(service.service_name)
        self._service, self._apprise = service, apprise.Apprise(service)

    def deliver(self, message: Message) -> None:
        if self._service.attachment_support and message.picture is not None:
            with tempfile.TemporaryDirectory() as folder:
                (path := Path(folder, message.picture_name)).write_bytes(message.picture)
                if self._sent(message, str(path)):
                    return
        # Also if the picture was refused, as it is by a server that stores no files.
        if not self._sent(message, None):
            raise Refused("Apprise could not deliver", wait=0)

    def _sent(self, message: Message, attachment: str | None) -> bool:
        text, title = self._as_text(message.text), self._as_text(message.title)
        with without_library_logs():
            return bool(self._apprise.notify(text, title, body_format="text", attach=attachment))

    def _as_text(self, text: str) -> str:
        if self.label in _MENTIONING:
            text = re.sub(_MENTION, "\\g<0>\N{ZERO WIDTH SPACE}", text)
        if self.label == "Discord" and self._service.resolve_format("text") == "text":
            return without_discord_markup(text)
        return clipped(text, _NTFY_BYTES) if self.label == "ntfy" else text
