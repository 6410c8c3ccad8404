"""Checks a sweep's settings against the script, and counts the devices.

It runs in a process of its own, which ends before the first trial, so as to hold no GPU's memory.
"""

import dataclasses
import hashlib
import inspect
import json
import math
import re
import sys
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import jax

from .. import scripts
from .._util.checks import Refusal, choices
from .._util.text import printable
from ..rundir.record.secrets import is_secret
from ..rundir.trials import Settings, is_repeat
from . import space


class _Script:
    """Parses settings as `flowtrain run` would."""

    def __init__(self, path: Path, files: list[str]) -> None:
        self._path, self.files = path, [f"--config={file}" for file in files]
        self.yaml_files: dict[str, str] = {}
        self._get_config = scripts.import_get_config(path)
        self.parameters = inspect.signature(self._get_config).parameters
        self.base = {"log_dir": "."} if "log_dir" in self.parameters else {}

    def check_name(self, name: str) -> None:
        if name == "log_dir":
            raise Refusal("Each trial gets its own log_dir. Use --dir for the sweep's folder.")
        is_open = any(one.kind is one.VAR_KEYWORD for one in self.parameters.values())
        if name.partition(".")[0] not in self.parameters and not is_open:
            known = [x for n, one in self.parameters.items() for x in _names(n, one.annotation)]
            raise Refusal(
                f"The get_config of {self._path} has no setting {name!r}. {choices(name, known)}"
            )

    def settings(self, **changes: str) -> Settings:
        flags = [*self.files, *space.as_flags(self.base | changes)]
        return dict(
            _flat(scripts.parse_settings(self._get_config, self._path, flags, self.yaml_files))
        )

    def default(self, name: str) -> Any:
        return self.parameters[name].default if name in self.parameters else None

    def value(self, name: str, text: str) -> Any:
        """The typed value if JSON has it, and otherwise the text."""
        value = self.settings(**{name: text}).get(name, text)
        if name in self.parameters and self.parameters[name].annotation is inspect.Parameter.empty:
            if _is_number(self.default(name)) and not (_is_number(value) or value is None):
                raise Refusal(
                    f"--{name} takes numbers, such as {self.default(name)}, not {text!r}."
                )
            if isinstance(self.default(name), float) and _is_number(value):
                value = float(value)
        if isinstance(value, float) and not math.isfinite(value):
            return text
        return value if type(value) in (bool, int, float, type(None)) else text


def _is_number(value: Any) -> bool:
    return type(value) in (int, float)


def _names(name: str, kind: Any) -> list[str]:
    """The fields of a dataclass are settings with dotted names."""
    if not dataclasses.is_dataclass(kind):
        return [name]
    return [x for one in dataclasses.fields(kind) for x in _names(f"{name}.{one.name}", one.type)]


def _flat(settings: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for name, value in settings.items():
        if dataclasses.is_dataclass(value) and not isinstance(value, type):
            fields = {one.name: getattr(value, one.name) for one in dataclasses.fields(value)}
            yield from _flat(fields, f"{prefix}{name}.")
        else:
            yield prefix + name, value


def _fingerprint(name: str, value: Any) -> Any:
    """Text may be a secret, so only a slow digest of it is kept."""
    is_plain = _is_number(value) and abs(value) < 1e9 and not is_secret(name, value)
    if value is None or isinstance(value, bool) or is_plain:
        return value

    def described(part: Any) -> Any:
        if isinstance(part, set | frozenset):
            return sorted(map(repr, part))
        if " object at 0x" in repr(part):
            return [type(part).__qualname__, getattr(part, "__dict__", None)]
        return re.sub(r" at 0x[0-9a-f]+", "", repr(part))

    text = json.dumps(value, default=described)
    return "digest:" + hashlib.pbkdf2_hmac("sha256", text.encode(), name.encode(), 10**5, 8).hex()


def _range(script: _Script, name: str, parts: tuple[str, str, str | None]) -> Any:
    """None if the setting takes text, as a time of day might be."""
    low, high = script.value(name, parts[0]), script.value(name, parts[1])
    if not (_is_number(low) and _is_number(high)):
        return None
    if is_repeat(name):
        raise Refusal(f"Results are averaged over --{name}, so list its values: --{name} 0,1,2")
    if parts[2] not in (None, "log") or not low < high:
        raise Refusal(f"Write the range of --{name} as LOW:HIGH or LOW:HIGH:log, with LOW < HIGH.")
    if parts[2] and low <= 0:
        raise Refusal(f"On a log scale, the range of --{name} must begin above 0.")
    return {"low": low, "high": high, "log": bool(parts[2])}


def _examine(script: _Script, texts: Mapping[str, str]) -> dict[str, Any]:
    listed = {name: space.split_values(name, text) for name, text in texts.items()}
    ranges = {name: parts for name, text in texts.items() if (parts := space.split_range(text))}
    for name, values in listed.items():
        script.check_name(name)
        script.base[name] = ranges[name][0] if name in ranges else values[0]
    axes: dict[str, Any] = {}
    for name, values in listed.items():
        if name in ranges and (span := _range(script, name, ranges[name])):
            axes[name] = span
        elif len(typed := [script.value(name, text) for text in values]) > 1:
            if repeated := [x for x in typed if typed.count(x) > 1]:
                raise Refusal(f"--{name} lists {repeated[0]} twice. Remove one of them.")
            if any(is_secret(name, script.settings(**{name: x}).get(name, x)) for x in values):
                raise Refusal(
                    f"--{name} seems to be a secret, by its name or type, and listed values go "
                    "into folders' names. If it is none, rename it. If it is one text with a "
                    f"comma, put it in double quotes: --{name} '\"A,B\"'"
                )
            axes[name] = typed
        else:
            script.base[name] = values[0]
    fixed = {name: values[0] for name, values in listed.items() if name not in axes}
    return {
        "axes": axes,
        "fixed": {
            name: _fingerprint(name, value)
            for name, value in script.settings().items()
            if name != "log_dir" and not any(f"{name}.".startswith(f"{axis}.") for axis in axes)
        },
        "flags": [*script.files, *space.as_flags(fixed)],
        "yaml_files": script.yaml_files,  # so that an edit cannot reach the later trials
        "takes_log_dir": "log_dir" in script.parameters,
        "platform": jax.default_backend(),
        "devices": jax.local_device_count(),
    }


def _main() -> None:
    request = json.load(sys.stdin)
    try:
        found = _examine(_Script(Path(request["script"]), request["files"]), request["texts"])
    except Refusal as error:  # any other may be the script's, and keeps its traceback
        raise SystemExit(f"flowtrain sweep: {printable(str(error))}") from None
    Path(request["answer"]).write_text(json.dumps(found))


if __name__ == "__main__":
    _main()
