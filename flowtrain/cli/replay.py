"""Running a script again as far as its `train()`, to get hold of its trainer."""

import contextlib
import os
import runpy
import sys
import traceback
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NoReturn

from .._util.text import printable
from ..loop.trainer import Trainer
from ..rundir import launch as record
from . import launch


class Refusal(Exception):
    """A mistake in the use of the command, which needs no traceback."""


@contextlib.contextmanager
def diverting(
    verb: str, value: str, is_protected: Callable[[Path], bool], then: Callable[[Trainer], int]
) -> Iterator[None]:
    """A script that runs in here calls `then` in place of its `train()`, and exits with its status.

    The process ends at once. An exception would run the script's `finally` and `except`
    clauses and its exit handlers, which expect a trained model.

    Args:
        verb: "eval", "explain" or "check".
        value: That of the verb's environment variable, by which a script can tell a replay.
        is_protected: Says which paths the script may not delete or overwrite.
        then: What to do with the trainer.
    """

    def instead(trainer: Trainer) -> NoReturn:
        status = 1
        try:
            status = then(trainer)
        except Refusal as error:
            print(f"flowtrain {verb}: {printable(str(error))}", file=sys.stderr)
        except KeyboardInterrupt:
            status = 130
        except BaseException:
            traceback.print_exc()
        for stream in (sys.stdout, sys.stderr):
            with contextlib.suppress(OSError, ValueError):
                stream.flush()
        os._exit(status)

    with record.replaying(verb, value, instead), _protecting(is_protected, record.REPLAYS[verb]):
        yield


@contextlib.contextmanager
def _protecting(is_protected: Callable[[Path], bool], variable: str) -> Iterator[None]:
    """Refuses to delete or overwrite a run's files, as scripts do with their log_dir and logs."""
    is_active = True

    def check(event: str, arguments: tuple[Any, ...]) -> None:
        for name in _destroyed(event, arguments) if is_active else ():
            path = Path(os.fsdecode(name)).resolve()
            if "__pycache__" not in path.parts and path.exists() and is_protected(path):
                raise Refusal(
                    f"The script was about to delete or overwrite {path}. Have it skip that when "
                    f"{variable} is in os.environ."
                )

    sys.addaudithook(check)  # which cannot be removed
    try:
        yield
    finally:
        is_active = False


def _destroyed(event: str, arguments: tuple[Any, ...]) -> list[Any]:
    """The paths whose contents an audited call would lose. -1 stands for no `dir_fd`."""
    match event, arguments:
        case "open", (path, _, flags) if flags & os.O_TRUNC and not isinstance(path, int):
            return [path]
        case ("shutil.rmtree", (path, _)) | ("os.remove", (path, -1)):
            paths = [path]
        case "os.rename", (source, target, -1, -1):
            paths = [source, target]
        case _:
            return []
    return [path for path in paths if not os.path.islink(path)]  # such as a link to the latest run


def execute(command: list[str]) -> dict[str, Any]:
    """Runs a command that trains, in this process. Returns the globals of a Python script."""
    match [Path(command[0]).name.rstrip("0123456789."), *command[1:]]:
        case ["flowtrain", "run", script, *arguments]:
            launch.trainer_of(existing(script), arguments)[0].train()
            return {}
        case ["python", "-m", module, *arguments]:
            sys.argv[:], sys.path[:0] = [module, *arguments], [os.getcwd()]
            return runpy.run_module(module, run_name="__main__", alter_sys=True)
        case ["python", script, *arguments] if not script.startswith("-"):
            path = existing(script)
            sys.argv[:], sys.path[:0] = [script, *arguments], [str(path.resolve().parent)]
            return runpy.run_path(str(path.absolute()), run_name="__main__")
        case _:
            raise Refusal(
                "After --, give the command that trains: python SCRIPT ..., python -m MODULE ... "
                "or flowtrain run SCRIPT ..."
            )


def existing(script: str) -> Path:
    if not os.path.isfile(script):
        raise Refusal(
            f"There is no script {script}. If it has moved, give the command that trains after --, "
            "with the script's new place."
        )
    return Path(script)
