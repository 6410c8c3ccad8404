"""Parsing settings that users type, and formatting text for them."""

import codecs
import json
import math
import re
import unicodedata
from collections.abc import Mapping
from pathlib import Path


def read_text(path: Path) -> str:
    """A file as any editor saves it: UTF-8 or UTF-16, with or without a BOM, or Windows-1252."""
    data = path.read_bytes()
    if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        text = data.decode("utf-16", "replace")
    else:
        try:
            text = data.decode("utf-8-sig")
        except UnicodeDecodeError:
            text = data.decode("cp1252", "replace")
    return re.sub(r"\r\n?", "\n", text).rstrip("\x1a")


def parse_setting(line: str) -> tuple[str, float]:
    """`name: value` or `name=value`, where the value is a finite number."""
    plain = unicodedata.normalize("NFKC", line).replace("\N{MINUS SIGN}", "-")
    name, _, value = (
        part.strip().strip("\"'") for part in plain.replace("=", ":", 1).partition(":")
    )
    try:
        if name and math.isfinite(number := float(value)):
            return name, number
    except ValueError:
        pass
    raise ValueError(f"{line.strip()!r} is not a name and a number, such as 'learning_rate: 1e-4'")


def duration(seconds: float) -> str:
    if seconds < 60:
        return f"{seconds:.1f}s"
    minutes, whole = divmod(int(seconds), 60)
    return f"{minutes}m{whole:02d}s" if minutes < 60 else f"{minutes // 60}h{minutes % 60:02d}m"


def json_safe(values: Mapping[str, float]) -> dict[str, float | str]:
    """JSON has no NaN or infinity, so they become strings that `float` and `Number` both read."""
    return {name: x if math.isfinite(x) else json.dumps(x) for name, x in values.items()}


def printable(text: str) -> str:
    """Without the control characters by which text could steer a terminal."""
    return "".join(c if c.isprintable() or c == "\n" else "?" for c in text)
