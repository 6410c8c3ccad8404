"""Validating the last weights of a run that ends in mid-epoch.

A longer run would not have validated there. So it comes after the last checkpoint, and all that it
changes is undone if the run is extended.
"""

import contextlib
import copy

import numpy as np

from ..checkpoint.formats.format6 import SavedRun
from ..parallel import processes
from .actions import Pause, RollBack, Save, SetHyperparam, Stop
from .progress import RAN_OUT
from .run import Interrupted, Run

_PHASES = "evaluate", "report", "save"  # the others change the run


def is_due(run: Run) -> bool:
    progress = run.progress
    is_at_limit = progress.stop_reason is None and progress.step == progress.max_steps
    has_steps = progress.step > progress.epoch_end - progress.steps_per_epoch
    return (
        (is_at_limit or progress.stop_reason == RAN_OUT) and has_steps and not progress.epoch_over
    )


def trigger(run: Run) -> bool:
    """Returns False if a signal has cut it short."""
    progress = run.progress
    _remember(run, run.describe())
    progress.pending_hooks = run.hooks.triggers_of(_PHASES)
    with contextlib.suppress(Interrupted):
        run.hooks.run_pending({})
    left, progress.pending_hooks = progress.pending_hooks, []
    run.actions.exchange(progress.step)
    run.actions.discard(Pause, RollBack, Save, SetHyperparam, Stop)
    return not left


def _remember(run: Run, saved: SavedRun) -> None:
    """The live stats share their dicts with `saved`, and are about to change."""
    run.before_last_validation = saved._replace(stats=copy.deepcopy(saved.stats))


def stats_of(run: Run) -> dict[str, float]:
    """What it has logged, for the mark of a finished run to keep."""
    if (before := run.before_last_validation) is None:
        return {}
    put_at, newest = before.stats["put_at"], run.stats.history.newest()
    return {
        name: newest[name] for name, step in run.stats.put_at.items() if put_at.get(name) != step
    }


def recall(run: Run, saved: SavedRun) -> None:
    """Gives a finished run, which has been restored from `saved`, its last stats again."""
    step = run.progress.step
    if stats := processes.gather(run.folder.last_stats(step))[0]:
        _remember(run, saved)
        for name, value in stats.items():
            run.stats.put_scalar(name, np.float64(value), quiet=False)
        run.stats.flush()


def undo(run: Run) -> None:
    """Call it when a launch begins, before `before_train`."""
    before, run.before_last_validation = run.before_last_validation, None
    if before is not None:
        run.stats.load(before.stats, run.stores.regular.path)
        run.hooks.states.load(before, run.hooks.callbacks, is_last_chance=False)
        run.hooks.states.load_attributes(before, run.hooks.callbacks)
    if processes.is_chief() and run.progress.step:
        run.stores.undo_last_bests()
