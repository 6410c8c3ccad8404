"""Going back to an earlier checkpoint inside the running process."""

from .._util.log import logger
from ..checkpoint import format5
from ..checkpoint.checkpoint import Checkpoint
from ..parallel import processes
from .run import Run
from .snapshot import Restored


def roll_back(run: Run, step: int, skip: int, reason: str) -> None:
    """Resumes, in this process, from before the last `skip` batches up to the bad `step`."""
    run.stats.flush()
    run.saving.cancel_requests()
    run.saving.writer.wait()
    processes.barrier()
    last_good = max(0, step - max(skip, 1))
    checkpoint = _checkpoint_before(run, step, last_good, reason)
    journal, target = run.progress.journal, checkpoint.order[0]
    start = max(last_good, target)
    count = max(1, step - start) if skip else 0
    journal["skips"].append([start, count])
    text = (
        f"{reason} Went back to step {target}, and will skip {count} batch(es) after "
        f"step {start} (rollback {len(journal['skips'])})."
    ).strip()
    processes.barrier()
    if processes.is_chief():
        # First, since the checkpoints about to be moved may be all that holds the journal.
        run.folder.record_rollback(format5.Rollback(step=target, text=text, journal=journal))
        run.stores.move_later_aside(checkpoint.order, with_best=False)
    # These were decided on steps that are now undone.
    run.actions.exchange(run.progress.step)
    run.actions.discard("rollback", "set", "stop", "save_best")
    complete(run, Restored(run, checkpoint, is_rollback=True), text)


def complete(run: Run, restored: Restored, text: str) -> None:
    """Finishes a rollback after its restore. A resume calls it if a kill interrupted one."""
    logger.warning("%s", text)
    journal = run.progress.journal
    for name, settings in journal["commands"].items():
        if name not in restored.saved.journal["commands"]:  # what was set since then still holds
            for hyperparam, value in settings.items():
                run.learner.set_hyperparam(hyperparam, value)
    restored.announce(run, "rollback", text)
    run.actions.exchange(run.progress.step)
    for name, held in journal["held"].items():  # a callback may have answered with a lower rate
        held[1] = run.hyperparams.get(name, held[1])
    run.saving.request()


def _checkpoint_before(run: Run, bad_step: int, last_good: int, reason: str) -> Checkpoint:
    """The newest up to `last_good` or, where retention has left none so old, the oldest."""
    store = run.stores.regular
    oldest = next((checkpoint.order[0] for checkpoint in store.checkpoints()), bad_step)
    if oldest >= bad_step or (found := store.newest_good(up_to=max(last_good, oldest))) is None:
        raise RuntimeError(
            f"{reason} There is no checkpoint from before step {bad_step} to roll back to. Add a "
            "ModelSaver that keeps more, and call trainer.request_save() in before_train to have "
            "one from the start.".strip()
        )
    return found
