"""A trainer in a few lines, as a notebook shows it."""

import copy

from .._util.text import printable, some
from ..config import TrainConfig
from ..loop.run import Run, Stage
from ..parallel.layout import Layout
from ..rundir.storage.locations import Location

_MOST_STATS = 12


def summary(
    kind: str, config: TrainConfig, layout: Layout, folder: Location, run: Run | None
) -> str:
    """Without a `run`, the trainer has not been used. This builds nothing and waits for nothing."""
    model = type(config.model).__name__
    if run is not None:
        model += f", {run.learner.parameter_count:,} parameters"
    rows = {
        "folder": str(folder),
        "model": model,
        "callbacks": some([one.state_key for one in config.callbacks]) or "none",
        "progress": _progress(run, config) if run else "not started",
    }
    stats = _stats(run) if run else {}
    width = max(map(len, [*rows, *stats]))
    lines = [f"  {name:<{width}}  {text}" for name, text in (*rows.items(), *stats.items())]
    return printable("\n".join([f"{kind} on {layout}", *lines]))


def _progress(run: Run, config: TrainConfig) -> str:
    progress = copy.copy(run.progress)
    progress.set_limits(config.max_epoch, config.max_steps)  # they may have been raised
    limit = f" of {progress.last_step:,}" if progress.last_step else ""
    place = f"step {progress.step:,}{limit}, epoch {progress.epoch:,}"
    if run.stage is Stage.TRAINING:
        return f"training, {place}"
    if run.stage is Stage.FAILED:
        return f"failed at {place}; train() goes back to the last checkpoint, or to the start"
    if progress.finish_reason and not progress.pending_hooks:
        return f"finished at {place}: {progress.finish_reason}"
    return f"{place}; train() goes on"


def _stats(run: Run) -> dict[str, str]:
    monitors, found = run.monitors, dict[str, str]()
    for name, value in monitors.peek().items():
        if len(found) < _MOST_STATS and not monitors.is_quiet(name):
            best = monitors.peek_best(name)
            found[name] = f"{value:.4g}" + ("" if best is None else f" (best {best:.4g})")
    return found
