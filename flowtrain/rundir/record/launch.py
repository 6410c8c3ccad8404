"""How this process was launched, and how a run was."""

import contextlib
import functools
import os
import re
import sys
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from ..._util.checks import Refusal
from ..storage.locations import Location
from . import provenance, run_file

# Set while `flowtrain check`, or `eval` and `explain`, use a script in a single process.
CHECK_VARIABLE, EVAL_VARIABLE = "FLOWTRAIN_CHECK", "FLOWTRAIN_EVAL"


class Launch(NamedTuple):
    """How a run was last launched.

    Attributes:
        command: It begins with "python" or "flowtrain run". It is empty for a notebook.
        cwd: The working directory.
    """

    command: list[str]
    cwd: str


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
    """How this process was started, secrets and all. A notebook has no program and no script.

    `settings` are the arguments of `get_config`, if `flowtrain` has called it.
    """

    program: list[str]
    arguments: Sequence[str]
    cwd: str
    script: Script | None
    settings: Mapping[str, Any] | None = None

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
    cwd = _working_directory()  # at import, since the script may change it before it trains
    is_importing = False


def _note_script(path: Path) -> None:
    """Call it as a script is loaded."""
    with contextlib.suppress(OSError):
        _Process.scripts[path] = Script(path)


def _script(path: Path) -> Script | None:
    if path not in _Process.scripts:
        _note_script(path)
    return _Process.scripts.get(path)


_note_script(Path(_Process.cwd, _main_file()))


@contextlib.contextmanager
def importing(script: Path) -> Iterator[None]:
    """For a command that imports a script to call its `get_config`."""
    _note_script(script)
    _Process.is_importing = True
    try:
        yield
    finally:
        _Process.is_importing = False


def check_may_train() -> None:
    if _Process.is_importing:
        raise Refusal(
            "The script trains as soon as it is imported. Put its call of train() under "
            '`if __name__ == "__main__":`.'
        )


def note_settings(settings: Mapping[str, Any]) -> None:
    """Call it with the arguments of `get_config`, before `declared`."""
    _Process.settings = settings


def parsed_settings() -> Mapping[str, Any]:
    """The arguments of `get_config`, if `flowtrain` has called it in this process."""
    return _Process.settings


@contextlib.contextmanager
def declared(script: Path, arguments: Sequence[str], cwd: str) -> Iterator[None]:
    """For `flowtrain run`, whose arguments are the settings of a `get_config`."""
    program, loaded = ["flowtrain", "run", str(script)], _script(Path(cwd, script))
    _Process.declared = Started(program, arguments, cwd, loaded, _Process.settings)
    try:
        yield
    finally:
        _Process.declared = None


def of_this_process() -> Started:
    if _Process.declared is not None:
        return _Process.declared
    spec, file = getattr(sys.modules.get("__main__"), "__spec__", None), _main_file()
    if not (_Process.cwd and (script := _script(Path(_Process.cwd, file)))):
        return Started([], [], _Process.cwd, None)
    target = ["-m", spec.name] if spec and spec.name != "__main__" else [file]
    arguments = sys.argv[1:]
    # The script may have taken its arguments out of sys.argv as it parsed them.
    for place, word in enumerate(sys.orig_argv[1:], 2):
        if target[-1] in (word, f"{word}.__main__") or Path(_Process.cwd, word) == Path(file):
            arguments = sys.orig_argv[place:]
            break
    return Started(["python", *target], arguments, _Process.cwd, script)


def read(folder: Location) -> Launch | None:
    """None for a run with no record that can be used."""
    last = run_file.last_launch(folder)
    if last is None or not last["command"]:
        return None
    return Launch(last["command"], last["cwd"])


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
