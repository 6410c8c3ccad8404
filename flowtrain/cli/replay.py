"""Running a script again as far as its `train()`, to get hold of its trainer."""

import contextlib
import os
import runpy
import shlex
import sys
import traceback
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NoReturn
from unittest import mock

from .._util.text import printable
from ..loop.trainer import Trainer
from ..rundir import launch as record
from . import launch


class Refusal(Exception):
    """A mistake in the use of the command, which needs no traceback."""


def command_for(run: Path, given: Sequence[str]) -> record.Launch:
    """The command that was given by hand, or else the one that the run recorded."""
    if given:
        return record.Launch(list(given), os.getcwd(), is_first=True)
    by_hand = f"flowtrain eval {shlex.quote(str(run))} --"
    if (found := record.read(run)) is None:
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


def until_train(command: record.Launch, run: Path, then: Callable[[Trainer], int]) -> NoReturn:
    """Runs the script with `then` in place of its `train()`, and exits with that one's status.

    The process ends there and then. An exception would run the script's `finally` and `except`
    clauses and its exit handlers, which expect a trained model.
    """

    def instead(trainer: Trainer) -> NoReturn:
        status = 1
        try:
            if not command.is_first and trainer.log_dir.resolve() != run:
                raise Refusal(
                    f"The script trains {trainer.log_dir} first, and nothing after a train() is "
                    "run again. Have it go straight to the run in os.environ['FLOWTRAIN_EVAL']."
                )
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

    def keep_the_run(event: str, arguments: tuple[Any, ...]) -> None:
        """Many scripts clear their log_dir before they train."""
        if event == "shutil.rmtree" and Trainer.train is instead:
            path = Path(os.fsdecode(arguments[0])).resolve()
            if path in (run, run / "checkpoints", *run.parents):
                raise Refusal(
                    f"The script was about to delete {path}. Have it skip that when "
                    "FLOWTRAIN_EVAL is in os.environ, or use resume=False in its place."
                )

    print(f"Building the model and its validation with: {printable(shlex.join(command.command))}")
    sys.addaudithook(keep_the_run)
    with (
        contextlib.chdir(command.cwd),
        mock.patch.dict(os.environ, FLOWTRAIN_EVAL=str(run)),
        mock.patch.object(Trainer, "train", instead),
    ):
        _execute(command.command)
    raise Refusal("The script ended without calling train(), so there is no validation to run.")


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
