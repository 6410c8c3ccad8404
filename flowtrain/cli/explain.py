"""`flowtrain explain`: why a run's loss became NaN, or jumped."""

import sys
from collections.abc import Sequence
from functools import partial
from typing import NoReturn

from .._util.text import printable
from ..explain import report
from ..loop.timeline import NoSuchStep, Timeline
from ..loop.trainer import Trainer
from ..parallel import processes
from ..rundir import status
from ..rundir.locations import Location
from . import relaunch
from .replay import Refusal


def explain(run: Location, step: int | None, command: Sequence[str]) -> NoReturn:
    folder = run.resolve()
    try:
        status.read(run)
        timeline, step, why = report.choose(folder, step)
    except (OSError, ValueError) as error:
        raise Refusal(str(error)) from None
    if why:
        print(why)
    sys.dont_write_bytecode = True
    found = relaunch.command_for("explain", folder, command)
    relaunch.until_train("explain", found, folder, None, partial(_report, timeline, step))


def _report(timeline: Timeline, step: int, trainer: Trainer) -> int:
    if not processes.is_alone():
        raise Refusal("It runs in a single process. Start it as one task.")
    try:
        for line in report.explain(trainer, timeline, step):
            print(printable(line), flush=True)
    except NoSuchStep as error:
        raise Refusal(str(error)) from None
    return 0
