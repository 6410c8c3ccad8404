"""A script's arguments and settings, in the form in which a run records them."""

import dataclasses
import enum
import json
import math
import os
import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from ..storage.locations import is_bucket
from .secrets import WITHHELD, Redactor, is_secret

_FLAG = re.compile(r"-[A-Za-z]([a-z_-]*|\d{1,4})|--([A-Za-z][\w.+-]*)?")
_SETTING = re.compile(r"([-+]{0,2}[A-Za-z][\w.+-]*=)(?!=|$)(.*)", re.DOTALL)
_NUMBER = re.compile(r"[-+]?((0|[1-9]\d{0,10})(\.\d*)?|\.\d+)(e[-+]?\d{1,2})?", re.I)
# A long number, base64, a long jumble of letters and digits, or a password attached to -p.
_OPAQUE = re.compile(r"^\d{12,}$|^[\w+/]{6,}=+$|(?![a-z]{24}|\d{24})[a-z\d]{24,}|^-p\S", re.I)


class Argument(NamedTuple):
    """One word of a command line: `prefix + value`. A bare flag has no value."""

    name: str
    prefix: str
    value: str | None


def parse(words: Sequence[str]) -> Iterator[Argument]:
    """Reads `--name value ...`, `--name=value` and `name=value`, without the script's parser."""
    flag, has_value = "", True
    for word in words:
        setting = _SETTING.fullmatch(word)
        if _FLAG.fullmatch(word):
            flag, has_value = word, False
            yield Argument(flag, word, None)
        elif setting and (word.startswith("-") or has_value or not is_secret(flag, word)):
            flag, has_value = "", True
            yield Argument(setting[1], setting[1], setting[2])
        else:
            has_value = True
            yield Argument(flag, "", word)


def flags(words: Sequence[str]) -> dict[str, Any]:
    """The settings that a plain script's arguments give. A bare flag is True."""
    found: dict[str, list[Any]] = {}
    for argument in parse(words):
        if name := argument.name.strip("-+=").replace("-", "_"):
            if argument.prefix:
                found[name] = []
            found[name] += [] if argument.value is None else [_typed(argument.value)]
    return {name: x if len(x) > 1 else x[0] if x else True for name, x in found.items()}


def _typed(text: str) -> Any:
    if _NUMBER.fullmatch(text):
        return int(text) if text.lstrip("+-").isdigit() else float(text)
    return {"true": True, "false": False}.get(text.lower(), text)


def plain(value: Any) -> Any:
    """A JSON value. Any other object is only named, since its repr differs at each launch."""
    if isinstance(value, enum.Enum):
        return value.name
    if isinstance(value, np.generic):
        value = value.item()
    if isinstance(value, float) and not math.isfinite(value):
        return json.dumps(value)
    if isinstance(value, str | int | float | None):
        return value
    if isinstance(value, os.PathLike):
        return str(value)
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        value = {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    if isinstance(value, Mapping):
        return {str(key): plain(item) for key, item in value.items()}
    if isinstance(value, set | frozenset):
        return sorted(map(plain, value), key=str)
    if isinstance(value, list | tuple):
        return [plain(item) for item in value]
    return str(getattr(value, "__name__", type(value).__name__))


def flat(settings: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """Nested settings get dotted names."""
    found: dict[str, Any] = {}
    for name, value in settings.items():
        is_nested = isinstance(value, dict) and value
        found |= flat(value, f"{prefix}{name}.") if is_nested else {prefix + name: value}
    return found


def kept(name: str, value: Any, redactor: Redactor, cwd: str) -> Any:
    """A setting's value, or `WITHHELD`. A path that exists is judged by known secrets alone."""
    if not isinstance(value, str):
        return redactor.value(name, value)
    is_file = os.sep in value or "." in value
    if is_bucket(value) or (is_file and os.path.exists(os.path.join(cwd, value))):
        return WITHHELD if redactor.holds_secret(value) else value
    return WITHHELD if _OPAQUE.search(value) else redactor.value(name, value)


def without_secrets(
    words: Sequence[str], texts: Collection[str], redactor: Redactor, cwd: str
) -> list[str]:
    """The arguments as they were typed. `texts` are strings, even if they look like numbers."""
    shown = []
    for name, prefix, text in parse(words):
        if text is None:
            shown.append(WITHHELD if redactor.holds_secret(prefix) else prefix)
            continue
        value = text if text in texts else _typed(text)
        is_hidden = kept(name, value, redactor, cwd) != value
        shown.append(redactor.text(prefix) + (WITHHELD if is_hidden else text))
    return shown
