"""`flowtrain explain`: why a run's loss became NaN, or jumped."""

import contextlib
import os
import sys
from collections.abc import Sequence
from functools import partial
from typing import NoReturn

import jax

from .._util.text import printable
from ..cluster import gpus
from ..explain import report
from ..loop.timeline import NoSuchStep, Timeline
from ..loop.trainer import Trainer
from ..parallel import processes
from ..rundir import status, trials
from ..rundir.locations import Location
from . import relaunch
from .replay import Refusal


def explain(run: Location, step: int | None, command: Sequence[str]) -> NoReturn:
    folder = run.resolve()
    try:
        status.read(run)
        _use_devices_of_trial(folder)
        timeline, step, why = report.choose(folder, step)
    except (OSError, ValueError) as error:
        raise Refusal(str(error)) from None
    if why:
        print(why)
    sys.dont_write_bytecode = True
    found = relaunch.command_for("explain", folder, command)
    relaunch.until_train("explain", found, folder, None, partial(_report, timeline, step))


def _use_devices_of_trial(folder: Location) -> None:
    """A sweep gave its trial only some of the devices, and the script may take all that it sees."""
    plan = trials.read_plan(folder.parent)
    if plan is None or folder.name not in plan.trials:
        return
    with contextlib.suppress(RuntimeError):  # JAX has started, as in a notebook
        jax.config.update("jax_num_cpu_devices", plan.devices)
        if (gpus.installed() if (seen := gpus.listed()) is None else seen) > plan.devices:
            os.environ.update(gpus.only(range(plan.devices)))


def _report(timeline: Timeline, step: int, trainer: Trainer) -> int:
    if not processes.is_alone():
        raise Refusal("It runs in a single process. Start it as one task.")
    try:
        for line in report.explain(trainer, timeline, step):
            print(printable(line), flush=True)
    except (NoSuchStep, report.NotReproduced) as error:
        raise Refusal(str(error)) from None
    return 0
