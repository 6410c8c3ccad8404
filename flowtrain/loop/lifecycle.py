"""Around the loop: what a launch does before it, and each way in which it can end."""

import contextlib
import os
import signal
import sys
import time
from collections.abc import Iterator, Sequence
from pathlib import Path

import cloudpickle
import jax

from .._util.log import FILE_ONLY, logger
from .._util.text import duration
from ..cluster import failures, slurm, supervised
from ..cluster.exiting import exit_despite_hang
from ..cluster.signals import exception_for
from ..parallel import processes
from ..rundir.folder import LOG, RunFolder
from ..rundir.lock import FolderLost
from . import last_validation
from .actions import SetHyperparam, Signal
from .hooks.callback import listed
from .hooks.events import Reporter
from .loop import Loop
from .recording import record_launch
from .run import Beginning, Run, Stage


def check_stat_names(run: Run) -> None:
    """Checks that no two callbacks log one stat, and that what they read will be logged."""
    owners = dict.fromkeys(run.learner.metric_names, "the model")
    owners |= dict.fromkeys(("global_step", "epoch_num"), "the trainer")
    callbacks = run.hooks.callbacks
    for key, callback in callbacks.items():
        for name in listed(callback.provides):
            if name in owners:
                raise ValueError(
                    f"Both {owners[name]} and {key} log a stat named {name!r}. Rename one; "
                    "a second InferenceRunner needs its own prefix=."
                )
            owners[name] = key
    known = {*owners, *run.hyperparams, *(run.stats.declared or ())}
    run.stats.declared = declared = known - {"global_step", "epoch_num"}
    # A callback that declares nothing might yet log any name: then first use decides.
    if all(callback.provides is not None for callback in callbacks.values()):
        for callback in callbacks.values():
            for name in listed(callback.requires):
                if name not in declared:
                    raise KeyError(f"{type(callback).__name__}: {run.stats.unknown(name)}")


@contextlib.contextmanager
def accounting_for_end(folder: RunFolder, reporters: Sequence[Reporter]) -> Iterator[None]:
    """Tells a supervisor how the launch ends, and sees that the process can then exit."""
    if supervised.is_supervised(folder.path):
        supervised.tell(
            folder.path,
            folder=str(folder.path),
            rank=jax.process_index(),
            reporters=tuple(map(cloudpickle.dumps, reporters)),
            import_path=tuple(sys.path),
        )
    try:
        yield
    except BaseException as error:
        is_wanted = not isinstance(error, Exception)  # a signal, or a callback's sys.exit
        is_final = (
            is_wanted or isinstance(error, FloatingPointError | FolderLost) or folder.lock.is_lost()
        )
        supervised.tell(
            folder.path, is_final=is_final, cause=f"{type(error).__name__}: {error!s:.500}"
        )
        exit_despite_hang(error)
        raise
    supervised.tell(folder.path, is_final=True)
    exit_despite_hang(None)


def claim_folder(run: Run) -> None:
    """Makes the folder, whose lock this launch holds, ready for the run."""
    if processes.is_chief():
        run.stores.check_unchanged()
    if run.stage is Stage.OPENED:
        run.beginning.arrange_folder(run)
        run.stage = Stage.IDLE


def launch(run: Run, max_epoch: int | None, max_steps: int | None) -> None:
    """Trains up to these limits, unless an earlier launch has. The callbacks must be set up."""
    is_chief, folder = processes.is_chief(), run.folder
    folder.log.open(folder.mirror.local_path(LOG) if is_chief else Path(os.devnull))
    run.config.max_epoch, run.config.max_steps = max_epoch, max_steps
    run.progress.set_limits(max_epoch, max_steps)
    if _is_finished(run):
        return
    if is_chief:
        record_launch(run)
        folder.unmark_finished()
        slurm.warn_if_cannot_requeue()
    run.stage, run.stats.monitors_listen = Stage.TRAINING, is_chief
    try:
        with (
            run.hooks.states.training(),
            run.control.serving(),
            _finishing_saves(run),
            run.learner.explaining_out_of_memory(),
        ):
            _train(run)
    except BaseException as error:
        if isinstance(error, Exception):
            if run.stage is Stage.TRAINING or run.stats.is_incomplete:
                run.fail()
            logger.error("Failed at step %d:", run.progress.step, exc_info=error, extra=FILE_ONLY)
        run.hooks.fire_on_error(error)
        raise
    finally:
        run.stats.monitors_listen, run.progress.pause_reason = False, None
        if run.stage is Stage.TRAINING:
            run.stage = Stage.IDLE


def _is_finished(run: Run) -> bool:
    """True if an earlier launch finished the run, which is then logged."""
    progress, marked = run.progress, processes.gather(run.folder.is_marked_finished())[0]
    if not (marked and progress.end_reason):
        return False
    by_steps = progress.max_steps is not None and progress.last_step == progress.max_steps
    how = "Raise max_steps" if by_steps else "Raise max_epoch"
    if progress.last_step is None:
        how = f"Set max_epoch above {progress.epochs_done}"
    logger.info(
        "The run in %s is finished, at step %d: %s. %s to train it further. "
        "To start another, change log_dir or pass resume=False.",
        run.folder.path,
        progress.step,
        progress.end_reason,
        how,
    )
    logger.warning("Nothing was trained: the weights and stats are those of the finished run.")
    return True


def _train(run: Run) -> None:
    began, progress, loop = time.monotonic(), run.progress, Loop(run)
    run.actions.exchange(progress.step)  # which starts the shared clock
    logger.info("Batches of %d on %s.", run.learner.batch_size, run.learner.layout)
    supervised.tell(run.folder.path, first_step=progress.step, step=progress.step)
    _begin(run)
    loop.run_until_ended()
    if not progress.end_reason:
        _end_by_signal(run)
    run.hooks.states.watch_attributes(False)
    if last_validation.is_due(run):
        is_done = last_validation.trigger(run)
        loop.run_until_ended()  # which saves the best checkpoints
        if not is_done:
            _end_by_signal(run)
    run.hooks.fire("after_train")
    loop.run_until_ended()  # it only saves what those hooks have changed
    ending = f"at step {progress.step} after {duration(time.monotonic() - began)}"
    if progress.finish_reason:
        logger.info("Finished %s: %s.", ending, progress.finish_reason)
    else:
        logger.info("Paused %s: %s. %s", ending, progress.pause_reason, _advice(run))


def _begin(run: Run) -> None:
    beginning, run.beginning = run.beginning, Beginning()
    _ = run.experiment  # as a resume sees the data, before a callback has changed it
    is_assigned = not run.saving.is_current or bool(run.actions.waiting(SetHyperparam))
    last_validation.undo(run)
    beginning.begin(run)
    run.hooks.states.watch_attributes(True)
    run.saving.restart_clock()
    run.stats.flush()
    if run.saving.has_saver:
        run.saving.reserve_memory()
        run.learner.is_finite()  # compiles now what each save will need
    # What cannot be saved fails now, and not in an hour.
    run.learner.trainable.evaluation_params(run.learner.state)
    run.describe()
    if beginning.needs_checkpoint:
        run.saving.request()
    elif beginning.has_news or is_assigned:  # or going back would undo what the script did
        run.saving.request(keep=False)


def mark_if_finished(run: Run) -> None:
    """The mark makes later launches do nothing, so it waits until the callbacks have closed."""
    reason = run.progress.finish_reason
    if processes.is_chief() and reason and not run.folder.is_marked_finished():
        run.folder.mark_finished(run.progress.step, reason, last_validation.stats_of(run))
    processes.barrier()


def exit_on_late_signal(run: Run) -> None:
    """The run has ended anyway, but the script must not go on. SIGUSR1 is only a warning."""
    run.actions.exchange(run.progress.step)
    agreed = [signal.Signals(action.number) for action in run.actions.waiting(Signal)]
    signals, run.progress.signals = [*run.progress.signals, *agreed], []
    if late := [number for number in signals if number != signal.SIGUSR1]:
        _exit(run, late)


@contextlib.contextmanager
def _finishing_saves(run: Run) -> Iterator[None]:
    """After a failure, lets the last stats and the save under way reach the disk."""
    try:
        yield
    except Exception as failure:
        if run.folder.lock.is_lost() and not isinstance(failure, FolderLost):
            failure.add_note(str(FolderLost(run.folder.path)))
        failures.report_failure(run.folder.path, failure)
        for finish in (run.stats.flush, run.saving.writer.wait):
            try:
                finish()
            except Exception as error:
                logger.error("While ending the run: %s", error)
        raise


def _advice(run: Run) -> str:
    """Without a `log_dir`, the same code would begin another run."""
    is_new_each_time = run.config.log_dir is None
    return "Call train() again to go on." if is_new_each_time else "Run the same command to resume."


def _end_by_signal(run: Run) -> None:
    signals, run.progress.signals = run.progress.signals, []
    logger.warning("Stopped by %s at step %d. %s", signals[0].name, run.progress.step, _advice(run))
    _exit(run, signals)


def _exit(run: Run, signals: Sequence[signal.Signals]) -> None:
    if processes.is_chief():
        slurm.requeue_if_due(signals)
    raise exception_for(signals[0])
