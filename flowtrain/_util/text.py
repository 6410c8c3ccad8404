"""Parsing settings that users type, and formatting text for them."""

import json
import math
import re
import shlex
import unicodedata
from collections.abc import Mapping

import yaml

_LARGEST_FLOAT32 = 3.4e38


def decode(data: bytes) -> str:
    """A file of settings, as YAML decodes it: UTF-8, or UTF-16 with a byte order mark."""
    try:
        text: str = yaml.reader.Reader(data).prefix(len(data))
    except yaml.reader.ReaderError as error:
        raise ValueError(
            f"it is not plain UTF-8 text at position {error.position}. Save it as UTF-8."
        ) from None
    return text.strip("\ufeff\0")


def parse_setting(line: str) -> tuple[str, float]:
    """`name: value` or `name=value`, where the value is finite, and a rate is not negative."""
    plain = unicodedata.normalize("NFKC", line).replace("\N{MINUS SIGN}", "-")
    name, _, value = (
        part.strip().strip("\"'") for part in plain.replace("=", ":", 1).partition(":")
    )
    try:
        number = float(value)
    except ValueError:
        number = math.nan
    if not name or not abs(number) <= _LARGEST_FLOAT32:
        raise ValueError(
            f"{line.strip()!r} is not a name and a number, such as 'learning_rate: 1e-4'"
        )
    if number < 0 and re.search(r"(learning_rate|(?<![a-z])lr)$", name):
        raise ValueError(f"{name} cannot be {number:g}: a negative rate would raise the loss")
    return name, number


def some(names: list[str], most: int = 10) -> str:
    """The first few names, and how many more there are."""
    rest = f" and {len(names) - most} more" if len(names) > most else ""
    return (", ".join(names[:most]) or "nothing") + rest


def duration(seconds: float) -> str:
    if seconds < 60:
        return f"{seconds:.1f}s"
    minutes, whole = divmod(int(seconds), 60)
    return f"{minutes}m{whole:02d}s" if minutes < 60 else f"{minutes // 60}h{minutes % 60:02d}m"


def json_safe(values: Mapping[str, float]) -> dict[str, float | str]:
    """JSON has no NaN or infinity, so they become strings that `float` and `Number` both read."""
    return {name: x if math.isfinite(x) else json.dumps(x) for name, x in values.items()}


def how_to_explain(run: object, step: int) -> str:
    command = f"flowtrain explain {shlex.quote(str(run))} --step {step}"
    return f"To find the cause, call trainer.explain({step}) or run: {command}"


def printable(text: str) -> str:
    """Without the control characters by which text could steer a terminal."""
    return "".join(c if c.isprintable() or c == "\n" else "?" for c in text)


def without_number(key: str) -> str:
    """The part of a key that callbacks of one kind share."""
    return re.sub(r"#\d+", "", key)
