"""A shell command as a target."""

import os
import re
import signal
import subprocess
from collections.abc import Sequence

from flowtrain._util.checks import choices

from .delivery import Refused, Target
from .message import Message

_COMMAND_SECONDS = 60
_PLACEHOLDER = re.compile(r"(?<!\$)\{([^\W\d][\w./@ -]*)(?::(\.\d+[eEfFgG%]?))?\}|\{\{|\}\}")


def placeholders(command: str) -> list[str]:
    return [
        match[1] for match in _PLACEHOLDER.finditer(command) if match[1] and " " not in match[1]
    ]


class Command(Target):
    """A shell command. Placeholders become plain numbers; text comes only in the environment."""

    label = "the command"

    def __init__(self, command: str, stats: Sequence[str]) -> None:
        self._command, self.stats = command, tuple(placeholders(command))
        for name in self.stats:
            if name not in stats:
                raise ValueError(
                    f"The command's placeholder {{{name}}} is not among SendStat's names. "
                    + choices(name, stats)
                )

    def deliver(self, message: Message) -> None:
        if message.kind not in ("stats", "test") and "FLOWTRAIN_MESSAGE" not in self._command:
            return  # it has no way to show an alert
        latest = message.data.get("latest", {})
        for name in self.stats:
            if name in message.texts or name in message.images:
                raise Refused(f"{{{name}}} is not a number. A text is in $FLOWTRAIN_MESSAGE")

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
