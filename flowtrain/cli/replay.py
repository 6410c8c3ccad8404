"""Running a script again as far as its `train()`, to get hold of its trainer."""

import contextlib
import os
import runpy
import shlex
import sys
import traceback
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, NoReturn

from .._util.text import printable
from ..loop.trainer import Trainer
from ..rundir import launch as record
from ..rundir.status import STATUS
from . import launch


class Refusal(Exception):
    """A mistake in the use of the command, which needs no traceback."""


def command_for(run: Path, given: Sequence[str]) -> record.Launch:
    """The command that was given by hand, or else the one that the run recorded."""
    found = record.read(run)
    if given:
        return record.Launch(list(given), os.getcwd(), found is None or found.is_first)
    by_hand = f"flowtrain eval {shlex.quote(str(run))} --"
    if found is None:
        raise Refusal(
            f"{run} has no record of a script that trained it. Name the script and its settings: "
            f"{by_hand} python train.py --width 64, or {by_hand} flowtrain run train.py --width 64"
        )
    again = f"{by_hand} {shlex.join(found.command)}"
    if any(record.WITHHELD in word for word in found.command):
        raise Refusal(
            "The run's command had text in it, which is not recorded, since it might be a secret. "
            f"Fill that in, and in {found.cwd} run: {again}"
        )
    if not os.path.isdir(found.cwd):
        raise Refusal(f"The run was started in {found.cwd}, which is gone. Adapt this: {again}")
    return found


def until_train(
    command: record.Launch, run: Path, output: Path, then: Callable[[Trainer], int]
) -> NoReturn:
    """Runs the script with `then` in place of its `train()`, and exits with that one's status.

    The process ends at once. An exception would run the script's `finally` and `except`
    clauses and its exit handlers, which expect a trained model.
    """

    def instead(trainer: Trainer) -> NoReturn:
        status = 1
        try:
            _check_same_run(trainer.log_dir.resolve(), run, command.is_first)
            status = then(trainer)
        except Refusal as error:
            print(f"flowtrain eval: {printable(str(error))}", file=sys.stderr)
        except KeyboardInterrupt:
            status = 130
        except BaseException:
            traceback.print_exc()
        for stream in (sys.stdout, sys.stderr):
            with contextlib.suppress(OSError, ValueError):
                stream.flush()
        os._exit(status)

    print(f"Building the model and its validation with: {printable(shlex.join(command.command))}")
    with contextlib.chdir(command.cwd), record.replaying(run, instead), _protecting(run, output):
        _execute(command.command)
    raise Refusal("The script ended without calling train(), so there is no validation to run.")


def _check_same_run(log_dir: Path, run: Path, is_first: bool) -> None:
    """Another fold's validation data would give wrong scores, and no error."""
    if log_dir != run and not is_first:
        raise Refusal(
            f"The script trains {log_dir} first, and nothing after a train() is run again. Have it "
            f"go straight to the run in os.environ[{record.EVAL_VARIABLE!r}]."
        )
    if log_dir != run and (log_dir / STATUS).exists():
        warning = (
            f"WARNING: This command trains the run in {log_dir}. Unless {run} is a copy of that, "
            "it is being scored with another run's settings and validation data."
        )
        print(printable(warning), file=sys.stderr, flush=True)


@contextlib.contextmanager
def _protecting(run: Path, output: Path) -> Iterator[None]:
    """Refuses to delete or overwrite the run's files, as scripts do with their log_dir and logs."""
    is_active = True

    def check(event: str, arguments: tuple[Any, ...]) -> None:
        for name in _destroyed(event, arguments) if is_active else ():
            path = Path(os.fsdecode(name)).resolve()
            is_inside = path.is_relative_to(run) and "__pycache__" not in path.parts
            is_output = path.is_relative_to(output) and not run.is_relative_to(output)
            if path in run.parents or (is_inside and not is_output and path.exists()):
                raise Refusal(
                    f"The script was about to delete or overwrite {path}. Have it skip that when "
                    f"{record.EVAL_VARIABLE} is in os.environ."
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


def _execute(command: list[str]) -> None:
    match [Path(command[0]).name.rstrip("0123456789."), *command[1:]]:
        case ["flowtrain", "run", script, *arguments]:
            launch.trainer_of(_existing(script), arguments)[0].train()
        case ["python", "-m", module, *arguments]:
            sys.argv[:], sys.path[:0] = [module, *arguments], [os.getcwd()]
            runpy.run_module(module, run_name="__main__", alter_sys=True)
        case ["python", script, *arguments] if not script.startswith("-"):
            path = _existing(script)
            sys.argv[:], sys.path[:0] = [script, *arguments], [str(path.resolve().parent)]
            runpy.run_path(str(path.absolute()), run_name="__main__")
        case _:
            raise Refusal(
                "After --, give the command that trains: python SCRIPT ..., python -m MODULE ... "
                "or flowtrain run SCRIPT ..."
            )


def _existing(script: str) -> Path:
    if not os.path.isfile(script):
        raise Refusal(
            f"There is no script {script}. If it has moved, give the run's command with its new "
            "place: flowtrain eval RUN -- COMMAND"
        )
    return Path(script)
