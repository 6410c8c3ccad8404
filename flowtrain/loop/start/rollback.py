"""Going back to an earlier checkpoint inside the running process.

It is a resume that keeps the run's journal: the batches to skip, and the commands obeyed. The
rollback is written to rollback.json first, so that the next launch completes it after a kill.
"""

import json

from ..._util.filenames import ROLLBACK
from ..._util.log import logger
from ...checkpoint.checkpoint import Checkpoint
from ...checkpoint.formats import format6
from ...checkpoint.formats.format6 import SavedRun
from ...checkpoint.store import RunCheckpoints
from ...parallel import processes
from ...rundir.storage import files
from ...rundir.storage.locations import Location
from ..actions import RollBack, SaveBest, SetHyperparam, Stop
from ..run import Run
from .resume import Restored


def roll_back(run: Run, request: RollBack) -> None:
    """Resumes from before the batches to skip, which end with that of the bad step."""
    step, skip, reason = request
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
        record = format6.Rollback(step=target, text=text, journal=journal)
        run.folder.prepare_commit()
        files.write(run.folder.path / ROLLBACK, json.dumps(record).encode())
        run.stores.move_later_aside(checkpoint.order, with_best=False)
    # These were decided on steps that are now undone.
    run.actions.exchange(run.progress.step)
    run.actions.discard(RollBack, SetHyperparam, Stop, SaveBest)
    restored = Restored(run, checkpoint)
    run.saving.reuse_constants(checkpoint)
    run.hooks.states.load(restored.saved, run.hooks.callbacks, is_last_chance=True)
    complete(run, restored, text)


def complete(run: Run, restored: Restored, text: str) -> None:
    """Finishes a rollback after its restore."""
    logger.warning("%s", text)
    journal = run.progress.journal
    for name, settings in journal["commands"].items():
        if name not in restored.saved.journal["commands"]:  # what was set since then still holds
            for hyperparam, value in settings.items():
                run.set_hyperparam(hyperparam, value)
    restored.announce(run, "rollback", text)
    run.actions.exchange(run.progress.step)
    for name, held in journal["held"].items():  # a callback may have answered with a lower rate
        held[1] = run.hyperparams.get(name, held[1])
    run.saving.request()


def hold_settings(run: Run, step: int) -> None:
    """Keeps callbacks from undoing a `ctl set` while the steps that led up to it are repeated."""
    for name, (set_at, value) in run.progress.journal["held"].items():
        if step <= set_at and name in run.hyperparams and run.hyperparams[name] != value:
            run.hyperparams[name] = value


def last_rollback(folder: Location) -> format6.Rollback | None:
    path = folder / ROLLBACK
    return files.read_json(path, "Restore it, or delete it.") if path.exists() else None


def interrupted(stores: RunCheckpoints, newest: SavedRun) -> format6.Rollback | None:
    """The last rollback, if a kill came before its checkpoint."""
    if (last := last_rollback(stores.folder.path)) is None:
        return None
    is_saved = len(newest.journal["skips"]) >= len(last["journal"]["skips"])
    can_go_back = stores.regular.checkpoints()[0].order[0] <= last["step"]
    return last if can_go_back and not is_saved else None


def forget(folder: Location) -> None:
    (folder / ROLLBACK).unlink(missing_ok=True)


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
