"""How this process was launched, how a run was, and replays of a run's script."""

import contextlib
import functools
import os
import re
import sys
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from . import provenance, run_file
from .arguments import flags
from .locations import Location
from .secrets import WITHHELD as WITHHELD

EVAL_VARIABLE, CHECK_VARIABLE = "FLOWTRAIN_EVAL", "FLOWTRAIN_CHECK"
# Both eval and explain rebuild an existing run, so one test in a script serves for both.
REPLAYS = {"eval": EVAL_VARIABLE, "explain": EVAL_VARIABLE, "check": CHECK_VARIABLE}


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


class Script:
    """A script as it was when it was loaded: it may be edited while the process lives."""

    def __init__(self, path: Path) -> None:
        self.path, self.source = path, path.read_bytes()

    @functools.cached_property
    def repository(self) -> provenance.Repository | None:
        return provenance.repository(self.path.resolve().parent)


class Started(NamedTuple):
    """How this process was started, secrets and all. A notebook has no program and no script."""

    program: list[str]
    arguments: Sequence[str]
    cwd: str
    script: Script | None
    settings: Mapping[str, Any]
    texts: Collection[str] = ()

    def repository(self) -> provenance.Repository | None:
        """The script's, or the working directory's if there is none or it is an installed one."""
        if self.script is None or provenance.is_installed(self.script.path):
            return provenance.repository(Path(_working_directory() or os.sep))
        return self.script.repository


def _main_file() -> str:
    return getattr(sys.modules.get("__main__"), "__file__", None) or ""


class _Process:
    """What is known of this process's launch."""

    declared: Started | None = None
    settings: Mapping[str, Any] = {}
    scripts: dict[Path, Script] = {}  # noqa: RUF012
    first_folder: Location | None = None
    cwd = _working_directory()  # at import, since the script may change it before it trains
    is_aside = False
    replaying_pid: int | None = None
    instead_of_train: Callable[[Any], None] | None = None


def note_script(path: Path) -> None:
    """Call it as a script is loaded."""
    with contextlib.suppress(OSError):
        _Process.scripts[path] = Script(path)


def _script(path: Path) -> Script | None:
    if path not in _Process.scripts:
        note_script(path)
    return _Process.scripts.get(path)


note_script(Path(_Process.cwd, _main_file()))


def note_settings(settings: Mapping[str, Any]) -> None:
    """Call it with the arguments of `get_config`, before `declared`."""
    _Process.settings = settings


def parsed_settings() -> Mapping[str, Any]:
    """The arguments of `get_config`, if `flowtrain` has called it in this process."""
    return _Process.settings


@contextlib.contextmanager
def declared(
    script: Path, arguments: Sequence[str], cwd: str, texts: Collection[str]
) -> Iterator[None]:
    """For `flowtrain run`, which knows that `texts` are strings even if they look like numbers."""
    program, loaded = ["flowtrain", "run", str(script)], _script(Path(cwd, script))
    _Process.declared = Started(program, arguments, cwd, loaded, _Process.settings, texts)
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


@contextlib.contextmanager
def aside() -> Iterator[None]:
    """A `train` in here is not the script's run: a replay lets it be, and it has no record."""
    before, _Process.is_aside = _Process.is_aside, True
    try:
        yield
    finally:
        _Process.is_aside = before


def is_aside() -> bool:
    return _Process.is_aside


def divert_if_replaying(trainer: Any) -> None:
    """Call it first in `train`. In a replay, the script's call does not return."""
    if _Process.is_aside:
        return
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
    if not _Process.is_aside:
        _Process.first_folder = _Process.first_folder or folder


def is_first(folder: Location) -> bool:
    return _Process.first_folder == folder


def of_this_process() -> Started:
    if _Process.declared is not None:
        return _Process.declared
    spec, file = getattr(sys.modules.get("__main__"), "__spec__", None), _main_file()
    if not (_Process.cwd and (script := _script(Path(_Process.cwd, file)))):
        return Started([], [], _Process.cwd, None, {})
    target = ["-m", spec.name] if spec and spec.name != "__main__" else [file]
    arguments = sys.argv[1:]
    # The script may have taken its arguments out of sys.argv as it parsed them.
    for place, word in enumerate(sys.orig_argv[1:], 2):
        if target[-1] in (word, f"{word}.__main__") or Path(_Process.cwd, word) == Path(file):
            arguments = sys.orig_argv[place:]
            break
    return Started(["python", *target], arguments, _Process.cwd, script, flags(arguments))


def read(folder: Location) -> Launch | None:
    """None for a run with no record that can be used."""
    last = run_file.last_launch(folder)
    if last is None or not last["command"]:
        return None
    return Launch(last["command"], last["cwd"], last["is_first"])


def settings(folder: Location) -> dict[str, Any]:
    """The last launch's settings, and then the values of its config that none of them repeats."""
    if (last := run_file.last_launch(folder)) is None:
        return {}
    given: dict[str, Any] = last["settings"]
    return given | {
        name: value
        for name, value in last["config"].items()
        if name not in given
        and not any(_is_short_for(short, name) and given[short] == value for short in given)
    }


def _is_short_for(short: str, name: str) -> bool:
    """As "lr" is for "learning_rate", and "epochs" for "max_epoch"."""
    word = re.split(r"[_.]", short)[-1].removesuffix("s")
    letters = "|".join([re.escape(word), "[a-z]*_".join(map(re.escape, word))])
    return bool(word and re.search(rf"(?<![a-z])({letters})", name))


def script_has_changed(folder: Location) -> bool:
    """True if the script is not what the last launch ran, or is gone. False with no record."""
    last = run_file.last_launch(folder)
    if last is None or last["script"] is None:
        return False
    try:
        source = Path(last["script"]["path"]).read_bytes()
    except OSError:
        return True
    return bool(run_file.digest(source) != last["script"]["digest"])
