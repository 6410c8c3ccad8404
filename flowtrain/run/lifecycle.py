"""Around the loop: the checks before it, and each way in which it can end."""

import contextlib
import copy
import signal
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from flowtrain._util.checks import whole_number

from ..device import processes
from ..remote.text import duration
from . import distributed, slurm, snapshot
from .callback import Builtin, is_users, overrides
from .log import FILE_ONLY, logger
from .loop import Run
from .rollback import Diverged, roll_back
from .signals import Interrupted, exception_for


def set_epoch_length(run: Run, given: int | None, resumed: bool) -> None:
    before = run.clock.steps_per_epoch
    if given is None and run.clock.counted and run.reader.must_count:
        return  # it was counted when the run began
    if (steps := given or run.reader.steps_per_pass()) is None:
        raise ValueError(
            "The dataflow has no length, so an epoch has none. Set steps_per_epoch in the "
            "TrainConfig, or declare the length: DataFromGenerator(fn, size=n), or __len__."
        )
    run.clock.steps_per_epoch = whole_number("The dataflow's number of full batches", steps)
    run.clock.counted = given is None
    if resumed and steps != before:
        logger.warning(
            "An epoch had %d steps, and from the next one on has %d. If the data has changed, so "
            "has its order.",
            before,
            steps,
        )


def prepare_callbacks(run: Run) -> None:
    """Lets the stock callbacks try their work, then checks the names of the stats."""
    for callback in run.hooks.of_type(Builtin):
        callback._prepare()
    owners = dict.fromkeys(run.learner.metric_names, "the model")
    owners |= dict.fromkeys(("global_step", "epoch_num"), "the trainer")
    for owner, callback in run.hooks.everyone.items():
        provided = callback.provides or ()
        for name in [provided] if isinstance(provided, str) else provided:
            if name in owners:
                raise ValueError(
                    f"Both {owners[name]} and {owner} log a stat named {name!r}. Rename one; "
                    "a second InferenceRunner needs its own prefix=."
                )
            owners[name] = owner
            run.stats.declared.add(name)
    # A user's callback that declares nothing might yet log any name: then first use decides.
    if all(callback.provides is not None for callback in run.hooks.everyone.values()):
        for callback in run.hooks.of_type(Builtin):
            for name in callback._needs:
                if name not in run.stats.declared:
                    raise KeyError(f"{type(callback).__name__}: {run.stats.unknown(name)}")


def says_finished(run: Run) -> bool:
    marked = processes.gather(run.folder.is_marked_finished())[0]
    if run.clock.end_reason is None or run.clock.owed or not marked:
        return False
    logger.info(
        "The run in %s is finished, at step %d: %s. Raise max_epoch to train it further. "
        "To start another, change log_dir or pass resume=False.",
        run.folder.path,
        run.clock.step,
        run.clock.end_reason,
    )
    return True


def train(run: Run, restored: snapshot.Restored | None) -> None:
    if run.is_chief:
        run.folder.unmark_finished()
    run.stats.is_open, run.clock.paused = run.is_chief, None
    try:
        with run.steering.serving():
            _train(run, restored)
    except BaseException as error:
        if isinstance(error, Exception):
            logger.error("Failed at step %d:", run.clock.step, exc_info=error, extra=FILE_ONLY)
        run.hooks.fire_on_error(error)
        raise
    finally:
        run.stats.is_open, run.clock.paused = False, None
        close(run)
    # The run is finished, but the script must not go on to its next one. SIGUSR1 is only a warning.
    if late := [number for number in run.consensus.signals if number != signal.SIGUSR1]:
        _leave(run, late)


def report_failed_start(callbacks: Sequence[Any], folder: Path, error: Exception) -> None:
    """A job that waited for days in a queue must not fail unheard."""
    for callback in callbacks if processes.is_chief() else ():
        if isinstance(callback, Builtin):
            report_failed_start([callback._wrapped], folder, error)
            callback._failed_to_start(folder, error)


def close(run: Run) -> None:
    with contextlib.ExitStack() as stack:
        stack.callback(run.reader.close)
        for callback in run.hooks.of_type(Builtin):
            stack.callback(callback._close)


def _train(run: Run, restored: snapshot.Restored | None) -> None:
    began, clock = time.monotonic(), run.clock
    with _finishing_saves(run):
        run.consensus.settle()
        run.saving.reserve_memory(run.learner.state)
        _fire_before_train(run, restored)
        if run.saving.regular is not None:
            run.stats.flush()
            run.learner.is_finite()  # compiles now what each save will need
            snapshot.take(run)  # a state_dict that cannot be saved fails now, not in an hour
        run.save_and_wait()
        if _loop_until_saved(run):
            _end_by_signal(run)
        saved = run.learner.state
        run.hooks.fire("after_train")
        run.saving.unsaved = run.learner.state is not saved
        run.save_and_wait()
    if run.is_chief and clock.end_reason != clock.paused:
        run.folder.mark_finished(clock.step, clock.end_reason or "")
    processes.barrier()
    elapsed = duration(time.monotonic() - began)
    logger.info("Finished at step %d after %s: %s.", clock.step, elapsed, clock.end_reason)


def _fire_before_train(run: Run, restored: snapshot.Restored | None) -> None:
    """Users' callbacks may set their starting values there, which must not undo their state."""
    going_on = restored is None and run.clock.epoch > 0
    users = [c for c in run.hooks.everyone.values() if going_on and is_users(c)]
    states = [(c, copy.deepcopy(c.state_dict())) for c in users if overrides(c, "state_dict")]
    run.hooks.fire("before_train")
    for callback, state in states:
        callback.load_state_dict(state)
    if restored is not None:
        restored.load_callbacks(only_users=True)


def _loop_until_saved(run: Run) -> bool:
    """Returns whether a signal cut it short."""
    while True:
        try:
            interrupted = True
            with contextlib.suppress(Interrupted):
                run.loop()
                interrupted = False
            run.save_and_wait()
            return interrupted
        except Diverged as diverged:
            roll_back(run, diverged)


@contextlib.contextmanager
def _finishing_saves(run: Run) -> Iterator[None]:
    """After a failure, lets the last stats and the save under way reach the disk."""
    try:
        yield
    except Exception as failure:
        distributed.report_failure(run.folder.path, failure)
        for finish in (run.stats.flush, run.saving.wait):
            try:
                finish()
            except Exception as error:
                logger.error("While ending the run: %s", error)
        raise


def _end_by_signal(run: Run) -> None:
    name, step = run.consensus.signals[0].name, run.clock.step
    if run.saving.regular is None:
        logger.warning(
            "Stopped by %s at step %d. With no ModelSaver, nothing is saved.", name, step
        )
    else:
        logger.warning("Stopped by %s at step %d. Run the same command to resume.", name, step)
    _leave(run, run.consensus.signals)


def _leave(run: Run, signals: Sequence[signal.Signals]) -> None:
    if run.is_chief and run.saving.regular is not None:
        slurm.requeue_if_due(signals)
    raise exception_for(signals[0])
