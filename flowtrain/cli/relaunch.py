"""Rebuilding a run's trainer from the command that trained it."""

import contextlib
import os
import shlex
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NoReturn

from .._util import durable
from .._util.text import printable
from ..loop.trainer import Trainer
from ..rundir import launch as record
from ..rundir.locations import Location
from ..rundir.status import STATUS
from . import replay
from .replay import Refusal


def command_for(verb: str, run: Location, given: Sequence[str]) -> record.Launch:
    """The command that was given by hand, or else the one that the run recorded."""
    found = record.read(run)
    if given:
        return record.Launch(list(given), os.getcwd(), found is None or found.is_first)
    by_hand = f"flowtrain {verb} {shlex.quote(str(run))} --"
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
    if record.script_has_changed(run):
        print(f"The script has been edited since {run} last ran it. That folder has a copy of it.")
    return found


def until_train(
    verb: str,
    command: record.Launch,
    run: Location,
    output: Location | None,
    then: Callable[[Trainer], int],
) -> NoReturn:
    """Runs the script with `then` in place of its `train()`. Of the run, `output` may change."""

    def checked(trainer: Trainer) -> int:
        _check_same_run(trainer.log_dir.resolve(), run, command.is_first)
        return then(trainer)

    def is_protected(path: Path) -> bool:
        if not isinstance(run, Path) or durable.is_partial(path.name):
            return False
        is_output = output in (path, *path.parents) and output not in (run, *run.parents)
        return path in run.parents or (path.is_relative_to(run) and not is_output)

    shown = f"Running the script again, as far as its train(): {shlex.join(command.command)}"
    print(printable(f"{shown}\n  in {command.cwd}"), flush=True)
    with contextlib.chdir(command.cwd), replay.diverting(verb, str(run), is_protected, checked):
        replay.execute(command.command)
    raise Refusal("The script ended without calling train(), so there is no trainer to use.")


def _check_same_run(log_dir: Location, run: Location, is_first: bool) -> None:
    """Another fold's validation data would give wrong scores, and no error."""
    if log_dir != run and not is_first:
        raise Refusal(
            f"The script trains {log_dir} first, and nothing after a train() is run again. Have it "
            f"go straight to the run in os.environ[{record.EVAL_VARIABLE!r}]."
        )
    if log_dir != run and (log_dir / STATUS).exists():
        warning = (
            f"WARNING: This command trains the run in {log_dir}. Unless {run} is a copy of that, "
            "it is being rebuilt with another run's settings and data."
        )
        print(printable(warning), file=sys.stderr, flush=True)
