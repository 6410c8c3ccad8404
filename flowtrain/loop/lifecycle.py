"""Around the loop: the checks before it, and each way in which it can end."""

import contextlib
import copy
import signal
import time
from collections.abc import Iterator, Sequence

from .._util.checks import whole_number
from .._util.classes import overrides
from .._util.log import FILE_ONLY, logger
from .._util.text import duration
from ..checkpoint.resume import data_changes
from ..cluster import failures, slurm
from ..cluster.signals import exception_for
from ..parallel import processes
from ..rundir.lock import FolderLost
from . import rollback, snapshot
from .branching import Branching
from .callback import Callback
from .loop import Loop
from .run import Run


def set_epoch_length(run: Run, given: int | None, has_max_steps: bool) -> None:
    progress, before = run.progress, run.progress.steps_per_epoch
    if given is None and progress.epoch_is_a_pass and run.reader.must_count:
        return  # it was counted when the run began
    with contextlib.closing(run.reader):
        steps = given or run.reader.steps_per_pass()
    if steps is None and has_max_steps:
        progress.epoch_lasts_to_limit = True
        return
    if steps is None:
        raise ValueError(
            "The dataflow has no length, so an epoch has none. Set steps_per_epoch in the "
            "TrainConfig, or declare the length: DataFromGenerator(fn, size=n), or __len__."
        )
    progress.steps_per_epoch = whole_number("The dataflow's number of full batches", steps)
    progress.epoch_is_a_pass = given is None
    if run.start.checkpoint is not None and steps != before:
        logger.warning(
            "An epoch had %d steps, and from the next one on has %d. If the data has changed, so "
            "has its order.",
            before,
            steps,
        )


def check_stat_names(run: Run) -> None:
    """Checks that no two callbacks log one stat, and that what they read will be logged."""
    owners = dict.fromkeys(run.learner.metric_names, "the model")
    owners |= dict.fromkeys(("global_step", "epoch_num"), "the trainer")
    callbacks = run.hooks.callbacks
    for key, callback in callbacks.items():
        for name in _listed(callback.provides):
            if name in owners:
                raise ValueError(
                    f"Both {owners[name]} and {key} log a stat named {name!r}. Rename one; "
                    "a second InferenceRunner needs its own prefix=."
                )
            owners[name] = key
    run.stats.declared = declared = {*owners, *run.hyperparams} - {"global_step", "epoch_num"}
    # A callback that declares nothing might yet log any name: then first use decides.
    if all(callback.provides is not None for callback in callbacks.values()):
        for callback in callbacks.values():
            for name in _listed(callback.requires):
                if name not in declared:
                    raise KeyError(f"{type(callback).__name__}: {run.stats.unknown(name)}")


def _listed(names: Sequence[str] | None) -> Sequence[str]:
    return [names] if isinstance(names, str) else names or ()


def is_finished(run: Run, restored: snapshot.Restored | None) -> bool:
    """True if an earlier launch finished the run, which is then logged."""
    progress, marked = run.progress, processes.gather(run.folder.is_marked_finished())[0]
    if not (marked and progress.end_reason):
        return False
    changes = data_changes(restored.saved.experiment, run.experiment) if restored else ""
    # A run that went on beyond this launch's limit is a later stage of the same script.
    if processes.gather(changes)[0] and progress.step <= (progress.last_step or progress.step):
        raise ValueError(
            f"{run.folder.path} holds a run that finished on other data: {changes}. Give this "
            "experiment its own log_dir, or pass resume=False to start over. To train the finished "
            "run further on the new data, raise max_epoch."
        )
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
    # Not every change to an experiment can be seen, so this is said even where none was.
    logger.warning(
        "Nothing was trained: the weights and stats are those of the finished run in this log_dir."
    )
    return True


def train(run: Run, restored: snapshot.Restored | None, branching: Branching | None) -> None:
    """One launch. If a checkpoint was loaded for it, it was either `restored` or `branching`."""
    progress = run.progress
    if processes.is_chief():
        run.folder.unmark_finished()
    run.stats.monitors_listen = processes.is_chief()
    try:
        with run.steering.serving(), _finishing_saves(run), run.learner.explaining_out_of_memory():
            _train(run, restored, branching)
    except BaseException as error:
        if isinstance(error, Exception):
            logger.error("Failed at step %d:", progress.step, exc_info=error, extra=FILE_ONLY)
        run.hooks.fire_on_error(error)
        raise
    finally:
        run.stats.monitors_listen, progress.pause_reason = False, None


def exit_on_late_signal(run: Run) -> None:
    """The run has ended anyway, but the script must not go on. SIGUSR1 is only a warning."""
    actions = run.actions.agreed(run.progress.step, exchange=True)
    numbers = [action.arguments["number"] for action in actions if action.kind == "signal"]
    signals, run.progress.signals = [*run.progress.signals, *map(signal.Signals, numbers)], []
    if late := [number for number in signals if number != signal.SIGUSR1]:
        _exit(run, late)


def _train(run: Run, restored: snapshot.Restored | None, branching: Branching | None) -> None:
    began, progress, loop = time.monotonic(), run.progress, Loop(run)
    run.actions.exchange(progress.step)  # which starts the shared clock
    logger.info("Batches of %d on %s.", run.learner.batch_size, run.learner.layout)
    begin(run, restored, branching)
    if run.saving.enabled:
        _prepare_saving(run)
        if (restored or branching) and run.start.uses_init:
            run.saving.request()  # it records that session_init was used, so no restart uses it
    loop.run_until_ended()
    if not progress.end_reason:
        _end_by_signal(run)
    run.hooks.fire("after_train")
    loop.run_until_ended()  # it only saves what those hooks have changed
    if processes.is_chief() and progress.finish_reason:
        run.folder.mark_finished(progress.step, progress.finish_reason)
    processes.barrier()
    ending = f"at step {progress.step} after {duration(time.monotonic() - began)}"
    if progress.finish_reason:
        logger.info("Finished %s: %s.", ending, progress.finish_reason)
    else:
        logger.info("Paused %s: %s. %s", ending, progress.pause_reason, _advice(run))


def begin(run: Run, restored: snapshot.Restored | None, branching: Branching | None) -> None:
    """Tells the callbacks where the launch begins."""
    if branching is not None:
        _begin_branch(run, branching)
    else:
        _begin(run, restored)
    run.start.release()


def _begin(run: Run, restored: snapshot.Restored | None) -> None:
    if restored is not None:
        restored.announce(run, "resume" if run.start.continues_own_run else "branch")
    if run.saving.enabled:
        _ = run.experiment  # as a resume sees the data, before a callback has changed it
    _fire_before_train(run, restored)
    if restored is not None and run.start.rollback is not None:
        rollback.complete(run, restored, run.start.rollback["text"])


def _begin_branch(run: Run, branching: Branching) -> None:
    """The callbacks are new, so they have no state to keep and have not seen the epoch begin."""
    branching.announce(run)
    run.hooks.fire("before_train")
    if not run.progress.epoch_over:
        run.hooks.fire("before_epoch")


def _prepare_saving(run: Run) -> None:
    run.saving.reserve_memory()
    run.stats.flush()
    run.learner.is_finite()  # compiles now what each save will need
    # What cannot be saved fails now, and not in an hour.
    run.learner.evaluation_params(run.learner.state)
    snapshot.take(run)


def _fire_before_train(run: Run, restored: snapshot.Restored | None) -> None:
    """Callbacks may set their starting values there, which must not undo their state."""
    stateful = {
        key: callback
        for key, callback in run.hooks.callbacks.items()
        if overrides(callback, "state_dict", Callback) and not snapshot.has_state_per_run(callback)
    }
    going_on = restored is None and run.progress.epoch > 0
    states = {key: copy.deepcopy(c.state_dict()) for key, c in stateful.items() if going_on}
    run.hooks.fire("before_train")
    for key, state in states.items():
        stateful[key].load_state_dict(state)
    if restored is not None:
        restored.load_callbacks(stateful.items(), is_last_chance=True)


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


def _end_by_signal(run: Run) -> None:
    signals, run.progress.signals = run.progress.signals, []
    logger.warning("Stopped by %s at step %d. %s", signals[0].name, run.progress.step, _advice(run))
    _exit(run, signals)


def _advice(run: Run) -> str:
    if run.saving.enabled:
        return "Run the same command to resume."
    return "With no ModelSaver, nothing is saved."


def _exit(run: Run, signals: Sequence[signal.Signals]) -> None:
    if processes.is_chief() and run.saving.enabled:
        slurm.requeue_if_due(signals)
    raise exception_for(signals[0])
