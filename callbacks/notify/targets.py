"""From what a user gives as a target to what delivers there."""

import base64
import os
import re
import signal
import subprocess
import tempfile
from collections.abc import Sequence
from pathlib import Path
from urllib.parse import SplitResult, parse_qs, unquote, urlsplit

from flowtrain._util.checks import choices, optional_import

from .delivery import Refused, Target, keep_urls_out_of
from .message import Message
from .ntfy import Ntfy
from .services import Discord, Pushbullet, Slack, Webhook

_COMMAND_SECONDS = 60
_PLACEHOLDER = re.compile(r"(?<!\$)\{([^\W\d][\w./@ -]*)(?::(\.\d+[eEfFgG%]?))?\}|\{\{|\}\}")
_BAD_TARGET = (
    "The target must be a URL, such as ntfy://topic or https://host/path; a shell command; or "
    "$NAME, for an environment variable that holds one. It is not shown, since it may be a secret."
)


def from_environment(value: str) -> str:
    if not (match := re.fullmatch(r"\$(\w+)|\$\{(\w+)\}", value)):
        return value
    if not (found := os.environ.get(match[1] or match[2], "").strip()):
        raise ValueError(f"The environment variable {match[1] or match[2]} is not set.")
    return found


def placeholders(command: str) -> list[str]:
    return [
        match[1] for match in _PLACEHOLDER.finditer(command) if match[1] and " " not in match[1]
    ]


def target_for(given: str, stats: Sequence[str], secret: str | None) -> Target:
    text = from_environment(given.strip()) if isinstance(given, str) else ""
    if re.match(r"[\w+]+://", text):
        target = _for_url(text, secret and from_environment(secret))
    elif re.search(r"\s", text):
        target = Command(text, stats)
    else:
        raise ValueError(_BAD_TARGET)
    if secret is not None and not isinstance(target, Webhook):
        raise ValueError("Only a JSON webhook can be signed. Remove secret=.")
    return target


def _for_url(url: str, secret: str | None) -> Target:
    """Where Apprise knows a scheme too, it means the same here."""
    if match := re.fullmatch(r"discord://(\d+)/([\w-]+)/?", url):
        return Discord(f"https://discord.com/api/webhooks/{match[1]}/{match[2]}")
    if match := re.fullmatch(r"slack://(T\w+/B\w+/\w+)/?", url):
        return Slack(f"https://hooks.slack.com/services/{match[1]}")
    if match := re.fullmatch(r"pbul://([\w.-]+)/?", url):
        return Pushbullet("https://api.pushbullet.com", match[1])
    if match := re.fullmatch(r"ntfys?://([\w-]+)/?", url):
        return Ntfy("https://ntfy.sh", match[1], None)
    if not (
        match := re.match(r"(?:(slack|discord|pushbullet)\+)?(?=https?://)|(?=ntfys?://)", url)
    ):
        return Apprise(url)
    service, parts = match[1], _split(url[match.end() :])
    if parts.scheme.startswith("ntfy"):
        return _ntfy(parts) or Apprise(url)
    if service == "pushbullet":
        return Pushbullet(
            f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}", parts.username or ""
        )
    if service == "slack" or parts.hostname == "hooks.slack.com":
        return Slack(parts.geturl())
    if service == "discord" or re.fullmatch(r"(\w+\.)?discord(app)?\.com", parts.hostname or ""):
        return Discord(parts.geturl())
    return Webhook(parts.geturl(), secret)


def _split(url: str) -> SplitResult:
    try:
        if (parts := urlsplit(url)).hostname and parts.port != 0:
            return parts
    except ValueError:
        pass  # its text may hold part of the URL
    raise ValueError(_BAD_TARGET)


def _ntfy(parts: SplitResult) -> Ntfy | None:
    """None for the forms that only Apprise knows, such as several topics."""
    topic, query = parts.path.strip("/"), parse_qs(parts.query)
    if not topic:
        raise ValueError(_BAD_TARGET)
    if query.keys() - {"token"} or not re.fullmatch(r"[\w-]+", topic):
        return None
    token = query["token"][0] if query else parts.username
    authorization = token and f"Bearer {token}"
    if parts.password is not None:
        pair = unquote(f"{parts.username}:{parts.password}").encode()
        authorization = f"Basic {base64.b64encode(pair).decode()}"
    scheme = "https" if parts.scheme == "ntfys" else "http"
    return Ntfy(f"{scheme}://{parts.netloc.rpartition('@')[2]}", topic, authorization)


class Apprise(Target):
    def __init__(self, url: str) -> None:
        self.label = f"{url.partition(':')[0]}://"
        apprise = optional_import("apprise", "apprise")
        keep_urls_out_of("apprise", "urllib3.connectionpool")
        # Apprise logs a URL that it cannot parse.
        apprise.logger.addFilter(silence := lambda _: False)
        try:
            self._service = apprise.Apprise.instantiate(url)
        finally:
            apprise.logger.removeFilter(silence)
        if self._service is None:
            raise ValueError(f"Apprise does not understand this {self.label} URL. {_BAD_TARGET}")
        self._apprise = apprise.Apprise(self._service)

    def deliver(self, message: Message) -> None:
        with tempfile.TemporaryDirectory() as folder:
            path = None
            if self._service.attachment_support and message.picture is not None:
                (path := Path(folder, "curves.png")).write_bytes(message.picture)
            attach = path and str(path)
            if not self._apprise.notify(
                message.text, message.title, body_format="text", attach=attach
            ):
                raise Refused("Apprise could not deliver", wait=0)


class Command(Target):
    """A shell command. Placeholders become plain numbers; text comes only in the environment."""

    label = "the command"

    def __init__(self, command: str, stats: Sequence[str]) -> None:
        self._command = command
        for name in placeholders(command):
            if name not in stats:
                raise ValueError(
                    f"The command's placeholder {{{name}}} is not among SendStat's names. "
                    + choices(name, stats)
                )

    def deliver(self, message: Message) -> None:
        if message.kind not in ("stats", "test") and "FLOWTRAIN_MESSAGE" not in self._command:
            return  # it has no way to show an alert
        latest = message.data.get("latest", {})

        def fill(match: re.Match[str]) -> str:
            if match[1] in latest:
                return format(float(latest[match[1]]), match[2] or "")
            return match[0][0] if not match[1] and "{{" in self._command else match[0]

        texts = {"FLOWTRAIN_TITLE": message.title, "FLOWTRAIN_MESSAGE": message.text}
        with subprocess.Popen(
            _PLACEHOLDER.sub(fill, self._command),
            shell=True,
            env={**os.environ, **{name: text.replace("\0", "") for name, text in texts.items()}},
            stdin=subprocess.DEVNULL,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,  # it may echo a secret
            start_new_session=True,
        ) as process:
            try:
                process.wait(_COMMAND_SECONDS)
            except subprocess.TimeoutExpired:
                os.killpg(process.pid, signal.SIGKILL)
        if process.returncode:
            raise Refused(f"it ended with status {process.returncode}")
