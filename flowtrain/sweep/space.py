"""From the settings on a command line to the values that a sweep tries, and their trials' names."""

import contextlib
import itertools
import json
import re
import zlib
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from .._util.checks import Refusal
from .._util.filenames import file_name
from ..rundir.trials import Settings, as_text, label

_NUMBER = r"[-+]?(?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d+)?"
_RANGE = re.compile(rf"({_NUMBER}):({_NUMBER})(?::(\w+))?")
_LONGEST_NAME = 100


def read_settings(words: Sequence[str]) -> tuple[list[str], dict[str, str]]:
    """Returns the files given with --config, and the text of each other setting."""
    files, texts, rest = [], {}, iter(words)
    for word in rest:
        if not word.startswith("--"):
            raise Refusal(
                f"{word!r} is not a setting. Write --NAME VALUE, with no spaces in a list of "
                "values: --lr 1e-4,1e-3"
            )
        name, equals, text = word[2:].partition("=")
        if not equals and (text := next(rest, "--")).startswith("--"):
            raise Refusal(f"{word} has no value. Write {word} VALUE, or {word} VALUE,VALUE.")
        if name in texts:
            raise Refusal(f"--{name} is given twice. List its values once: --{name} A,B")
        if name == "config":
            files.append(text)
        else:
            texts[name] = text
    return files, texts


def split_values(name: str, text: str) -> list[str]:
    """Splits at the commas that are outside brackets and double quotes."""
    parts, depth = [""], 0
    for token in re.findall(r'"(?:\\.|[^"\\])*"|.', text, re.DOTALL):
        depth += (token in "[{(") - (token in ")}]")
        if token == "," and not depth:
            parts.append("")
        else:
            parts[-1] += token
    if len(parts) > 1 and not all(parts := [part.strip() for part in parts]):
        raise Refusal(
            f"The list of --{name} has an empty value. Write it with no spaces and no comma at "
            f"its end: --{name} A,B"
        )
    if "None" in parts:
        raise Refusal(
            f"For Python's None, write null in --{name}. For the text, put None in double quotes."
        )
    return list(map(_unquoted, parts))


def _unquoted(text: str) -> str:
    with contextlib.suppress(ValueError):
        if text.startswith('"'):
            return str(json.loads(text))
    return text


def split_range(text: str) -> tuple[str, str, str | None] | None:
    """The parts of LOW:HIGH or LOW:HIGH:SCALE."""
    match = _RANGE.fullmatch(text)
    return (match[1], match[2], match[3]) if match else None


def as_flags(settings: Mapping[str, Any]) -> list[str]:
    return [f"--{name}={as_text(value)}" for name, value in settings.items()]


def combinations(axes: Mapping[str, Sequence[Any]]) -> Iterator[Settings]:
    for values in itertools.product(*axes.values()):
        yield dict(zip(axes, values, strict=True))


def folder_name(settings: Mapping[str, Any]) -> str:
    """Such as "lr=0.001,seed=0". Where text had to be changed or cut, a digest tells them apart."""
    exact = label(settings)
    name = ",".join(f"{file_name(name)}={file_name(as_text(x))}" for name, x in settings.items())
    name = name.encode()[:_LONGEST_NAME].decode(errors="ignore")
    digest = zlib.crc32(exact.encode(errors="surrogateescape"))
    return name if name == exact else f"{name}-{digest:08x}"
