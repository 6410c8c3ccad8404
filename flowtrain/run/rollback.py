"""Winding a diverged run back to a healthy checkpoint, within one launch."""

from typing import TYPE_CHECKING

from ..device import processes
from ..storage.checkpoint import Checkpoint
from . import snapshot
from .callback import Builtin
from .log import logger

if TYPE_CHECKING:
    from .loop import Run


class Diverged(FloatingPointError):
    """Unwinds from the loop, to be rolled back."""

    def __init__(self, problem: str, step: int) -> None:
        super().__init__(problem)
        self.problem, self.step = problem, step


def roll_back(run: "Run", diverged: Diverged) -> None:
    assert run.guard is not None
    clock, (skip, max_tries) = run.clock, run.guard
    run.saving.requests.clear()
    run.stats.flush()
    run.saving.wait()
    processes.barrier()
    if len(clock.skips) >= max_tries:
        raise FloatingPointError(
            f"{diverged.problem} Giving up after {len(clock.skips)} rollback(s). Try a lower "
            "learning rate or gradient clipping, then run the same command to resume."
        ) from None
    first_bad = max(0, diverged.step - skip)
    healthy = _healthy(run, first_bad)
    processes.barrier()
    if run.is_chief:
        run.folder.move_later_aside(healthy.order)
    kept = {name: getattr(clock, name) for name in ("max_epoch", "steps_per_epoch", "skips")}
    obeyed = run.steering.obeyed
    snapshot.Restored(run, healthy)
    vars(clock).update(kept)
    for command in obeyed:  # what was set since the checkpoint still holds
        if command not in run.steering.obeyed:
            for name, value in run.steering.settings.get(command, {}).items():
                run.learner.set_hyperparam(name, value)
    run.steering.obeyed = obeyed
    start = max(first_bad, clock.step)
    clock.skips.append([start, max(1, diverged.step - start)])
    run.consensus.settle()
    run.consensus.take("diverged")
    for callback in run.hooks.of_type(Builtin):
        callback._rewound()
    text = (
        f"{diverged.problem} Went back to step {clock.step}, and will skip {clock.skips[-1][1]} "
        f"batch(es) after step {start} (try {len(clock.skips)} of {max_tries})."
    )
    logger.warning("%s", text)
    for callback in run.hooks.of_type(Builtin):
        callback._alert("diverged", text)


def _healthy(run: "Run", step: int) -> Checkpoint:
    """The newest checkpoint up to `step` or, where retention has left none so old, the oldest."""
    store = run.folder.checkpoints
    found = store.newest_good(up_to=max(step, store.checkpoints()[0].order[0]))
    assert found is not None
    return found
