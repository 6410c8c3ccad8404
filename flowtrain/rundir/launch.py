"""How a run was launched: launch.json, which has no secret, and replays of its script."""

import contextlib
import json
import os
import re
import sys
from collections.abc import Callable, Collection, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from . import files
from .locations import Location, is_bucket

LAUNCH = "launch.json"
WITHHELD = "<withheld>"
EVAL_VARIABLE, CHECK_VARIABLE = "FLOWTRAIN_EVAL", "FLOWTRAIN_CHECK"
# Both eval and explain rebuild an existing run, so one test in a script serves for both.
REPLAYS = {"eval": EVAL_VARIABLE, "explain": EVAL_VARIABLE, "check": CHECK_VARIABLE}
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


def _working_directory() -> str:
    try:
        return os.getcwd()
    except FileNotFoundError:
        return ""


class _Process:
    """What is known of this process's launch."""

    declared: tuple[list[str], Sequence[str], str, Collection[str]] | None = None
    first_folder: Location | None = None
    cwd = _working_directory()  # at import, since the script may change it before it trains
    replaying_pid: int | None = None
    instead_of_train: Callable[[Any], None] | None = None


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


@contextlib.contextmanager
def replaying(verb: str, value: str, instead_of_train: Callable[[Any], None]) -> Iterator[None]:
    """For `flowtrain eval` and `check`: the first `train` calls this function with its trainer."""
    _Process.replaying_pid, _Process.instead_of_train = os.getpid(), instead_of_train
    os.environ[REPLAYS[verb]] = value
    try:
        yield
    finally:
        _Process.replaying_pid = _Process.instead_of_train = None
        os.environ.pop(REPLAYS[verb], None)


def divert_if_replaying(trainer: Any) -> None:
    """Call it first in `train`. In a replay, the script's call does not return."""
    for variable in REPLAYS.values():
        if variable in os.environ and _Process.replaying_pid != os.getpid():
            verbs = " or ".join(verb for verb in REPLAYS if REPLAYS[verb] == variable)
            raise RuntimeError(
                f"Under flowtrain {verbs}, a process that the script has started must not train. "
                f"When {variable} is in os.environ, call train() in the script's own process."
            )
    instead, _Process.instead_of_train = _Process.instead_of_train, None
    if instead is not None:
        instead(trainer)


def note_folder(folder: Location) -> None:
    """Call it at each `train`, even of a run that is finished."""
    _Process.first_folder = _Process.first_folder or folder


def record(folder: Location) -> None:
    program, arguments, cwd, texts = _Process.declared or (*_of_python(), ())
    command = [*program, *_without_secrets(arguments, texts, cwd)]
    launch = Launch(command, cwd, _Process.first_folder == folder)
    files.write(folder / LAUNCH, json.dumps(launch._asdict(), indent=1).encode(), sync=False)


def read(folder: Location) -> Launch | None:
    """None for a run with no record that can be used."""
    try:
        launch = Launch(**json.loads((folder / LAUNCH).read_bytes()))
    except (FileNotFoundError, ValueError, TypeError):
        return None
    return launch if launch.command else None


def _of_python() -> tuple[list[str], Sequence[str], str]:
    main = sys.modules.get("__main__")
    spec, file = getattr(main, "__spec__", None), getattr(main, "__file__", None) or ""
    if not (os.path.isfile(file) and _Process.cwd):
        return [], [], ""
    target = ["-m", spec.name] if spec and spec.name != "__main__" else [file]
    # The script may have taken its arguments out of sys.argv as it parsed them.
    for place, word in enumerate(sys.orig_argv[1:], 2):
        if target[-1] in (word, f"{word}.__main__") or Path(_Process.cwd, word) == Path(file):
            return ["python", *target], sys.orig_argv[place:], _Process.cwd
    return ["python", *target], sys.argv[1:], _Process.cwd


def _without_secrets(arguments: Sequence[str], texts: Collection[str], cwd: str) -> list[str]:
    """Keeps the names of flags, short numbers, booleans, buckets and the paths that exist."""

    def value(text: str, flag: str) -> str:
        is_plain = _PLAIN.fullmatch(text) and text not in texts and not _SECRET.search(flag)
        is_path = is_bucket(text) or os.path.exists(os.path.join(cwd, text))
        return text if is_plain or is_path else WITHHELD

    kept: list[str] = []
    for before, word in zip(["", *arguments], arguments, strict=False):
        if word in texts:
            kept.append(value(word, before))
        elif _FLAG.fullmatch(word):
            kept.append(word)
        elif setting := _SETTING.fullmatch(word):
            shown = setting[1] + value(setting[2], setting[1])
            # After a flag, name=value may be one text with an equals sign in it.
            may_be_text = _FLAG.fullmatch(before) and not word.startswith("-")
            is_secret = may_be_text and (shown != word or _SECRET.search(before))
            kept.append(WITHHELD if is_secret else shown)
        else:
            kept.append(value(word, before))
    return kept
