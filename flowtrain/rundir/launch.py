"""launch.json: the command that started a run, without anything that might be a secret."""

import contextlib
import json
import os
import re
import sys
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from .._util import durable

LAUNCH = "launch.json"
WITHHELD = "<withheld>"
_FLAG = re.compile(r"-[A-Za-z]|--([A-Za-z][\w.+-]*)?")
_SETTING = re.compile(r"(-{0,2}[A-Za-z][\w.+-]*=)(?!=|$)(.*)", re.DOTALL)
_PLAIN = re.compile(r"[-+]?(\d{1,9}(\.\d*)?|\.\d+)(e[-+]?\d{1,3})?|true|false|none|null", re.I)
_SECRET = re.compile(r"(token|key|secret|pass(word|wd)?|auth|(?<![a-z])pin)=?$", re.I)


class Launch(NamedTuple):
    """How a run was last launched.

    Attributes:
        command: It begins with "python" or "flowtrain run". It is empty for a notebook.
        cwd: The working directory.
        is_first: False if the script had trained in another folder before.
    """

    command: list[str]
    cwd: str
    is_first: bool


class _Process:
    """What is known of this process's launch."""

    declared: tuple[list[str], Sequence[str], str, Collection[str]] | None = None
    first_folder: Path | None = None


@contextlib.contextmanager
def declared(
    script: Path, arguments: Sequence[str], cwd: str, texts: Collection[str]
) -> Iterator[None]:
    """For `flowtrain run`, which knows that `texts` are strings even if they look like numbers."""
    _Process.declared = ["flowtrain", "run", str(script)], arguments, cwd, texts
    _Process.first_folder = None
    try:
        yield
    finally:
        _Process.declared = None


def note_folder(folder: Path) -> None:
    """Call it at each `train`, even of a run that is finished."""
    _Process.first_folder = _Process.first_folder or folder


def record(folder: Path) -> None:
    program, arguments, cwd, texts = _Process.declared or (*_of_python(), ())
    command = [*program, *_without_secrets(arguments, texts)]
    launch = Launch(command, cwd, _Process.first_folder == folder)
    durable.write(folder / LAUNCH, json.dumps(launch._asdict(), indent=1).encode(), sync=False)


def read(folder: Path) -> Launch | None:
    """None for a run with no record that can be used."""
    try:
        launch = Launch(**json.loads((folder / LAUNCH).read_bytes()))
    except (FileNotFoundError, ValueError, TypeError):
        return None
    return launch if launch.command else None


def _of_python() -> tuple[list[str], Sequence[str], str]:
    main = sys.modules.get("__main__")
    spec, file = getattr(main, "__spec__", None), getattr(main, "__file__", None) or ""
    if not os.path.isfile(file):
        return [], [], ""
    target = ["-m", spec.name] if spec and spec.name != "__main__" else [file]
    try:
        return ["python", *target], sys.argv[1:], os.getcwd()
    except FileNotFoundError:  # the working directory is gone
        return [], [], ""


def _without_secrets(arguments: Sequence[str], texts: Collection[str]) -> list[str]:
    """Keeps the names of flags, short numbers, booleans and the paths of files that exist."""

    def value(text: str, flag: str) -> str:
        is_plain = _PLAIN.fullmatch(text) and text not in texts and not _SECRET.search(flag)
        return text if is_plain or not text or os.path.exists(text) else WITHHELD

    kept: list[str] = []
    for before, word in zip(["", *arguments], arguments, strict=False):
        if word in texts:
            kept.append(value(word, before))
        elif _FLAG.fullmatch(word):
            kept.append(word)
        elif setting := _SETTING.fullmatch(word):
            kept.append(setting[1] + value(setting[2], setting[1]))
        else:
            kept.append(value(word, before))
    return kept
