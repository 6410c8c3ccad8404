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

from .secrets import WITHHELD, is_held, is_secret

_FLAG = re.compile(r"-[A-Za-z]|--([A-Za-z][\w.+-]*)?")
_JOINED = re.compile(r"((--|\+{0,2})[A-Za-z][\w.+-]*=)(.*)", re.DOTALL)
_NUMBER = re.compile(r"[-+]?((0|[1-9]\d{0,10})(\.\d*)?|\.\d+)(e[-+]?\d{1,2})?", re.I)
_UNNAMED = "arguments"


class _Word(NamedTuple):
    """One word of a command line, which is `prefix + value`. A bare flag has no value."""

    name: str
    prefix: str
    value: str | None


def _parse(words: Sequence[str]) -> Iterator[_Word]:
    """Reads `--name value ...`, `--name=value` and `name=number`, without the script's parser."""
    name, has_value = "", True
    for word in words:
        joined = _JOINED.fullmatch(word)
        if _FLAG.fullmatch(word):
            name, has_value = word.strip("-+").replace("-", "_"), False
            yield _Word(name, word, None)
        elif joined and (joined[2] == "--" or (has_value and _NUMBER.fullmatch(joined[3]))):
            name, has_value = "", True
            yield _Word(joined[1].strip("-+=").replace("-", "_"), joined[1], joined[3])
        else:
            has_value = True
            yield _Word(name, "", word)


def of_plain_script(
    words: Sequence[str], held: Collection[str]
) -> tuple[list[str], dict[str, Any]]:
    """The words and the settings to record. Nothing is known of them, so no text is kept."""
    shown: list[str] = []
    found: dict[str, list[Any]] = {}
    for name, prefix, text in _parse(words):
        if prefix and name:
            found[name] = []
        if text is None:
            shown.append(prefix)
            continue
        is_number = name and not isinstance(_typed(text), str)
        value = _kept(name, _typed(text), held) if is_number else WITHHELD
        shown.append(prefix + (WITHHELD if value == WITHHELD else text))
        found.setdefault(name or _UNNAMED, []).append(value)
    return shown, {name: x if len(x) > 1 else x[0] if x else True for name, x in found.items()}


def of_get_config(
    words: Sequence[str], given: Mapping[str, Any], held: Collection[str]
) -> tuple[list[str], dict[str, Any]]:
    """The words and the settings to record. A flag's value is kept if all that it sets is."""
    settings = flat(_kept("", plain(given), held))
    shown = []
    for name, prefix, text in _parse(words):
        # A flag may stand for a group of settings, or be the start of a name.
        meant = [x for x in settings if f"{x}.".startswith(f"{name}.")]
        meant = meant or [x for x in settings if x.startswith(name)]
        is_hidden = any(WITHHELD in str(settings[x]) for x in meant) or is_held(text, held)
        shown.append(prefix if text is None else prefix + (WITHHELD if is_hidden else text))
    return shown, settings


def _kept(name: str, value: Any, held: Collection[str]) -> Any:
    """A JSON value, with `WITHHELD` in the place of each secret."""
    if isinstance(value, list):
        return [_kept(name, item, held) for item in value]
    if isinstance(value, dict) and not is_secret(name, value):
        return {key: _kept(key, item, held) for key, item in value.items()}
    return WITHHELD if is_secret(name, value) or is_held(value, held) else value


def _typed(text: str) -> Any:
    if _NUMBER.fullmatch(text):
        return int(text) if text.lstrip("+-").isdigit() else float(text)
    return {"true": True, "false": False}.get(text.lower(), text)


def plain(value: Any) -> Any:
    """A JSON value. Any other object is only named, since its repr differs at each launch."""
    if is_secret("", value):
        return WITHHELD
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
