"""Taking a run's state for a checkpoint, and putting it back: at a resume or at a rollback."""

import contextlib
from collections.abc import Iterable

from .._util.classes import overrides
from .._util.log import logger
from ..checkpoint import format2, values
from ..checkpoint.checkpoint import Checkpoint
from ..checkpoint.format2 import SavedRun
from ..checkpoint.resume import check_changes, load_state
from ..parallel import processes
from ..step import hyperparams
from .callback import Callback
from .events import Event
from .run import Run


def take(run: Run) -> SavedRun:
    """The stats must have been flushed."""
    states = {key: callback.state_dict() for key, callback in run.hooks.callbacks.items()}
    callbacks, arrays = format2.encode_callbacks(states)
    return SavedRun(
        experiment=run.experiment,
        origin={**run.start.origin, "has_saver": run.saving.retention is not None},
        progress=run.progress.save(),
        journal=run.progress.journal,
        stats=run.stats.save(),
        callbacks=callbacks,
        arrays=arrays,
    )


class Restored:
    """Loads a checkpoint into a run, all but its journal and its limits.

    `announce` then tells the callbacks.
    """

    def __init__(self, run: Run, checkpoint: Checkpoint) -> None:
        self.saved = saved = checkpoint.saved_run()
        check_changes(checkpoint, run.learner, saved.experiment, run.experiment)
        run.progress.load(saved.progress)
        run.stats.load(saved.stats)
        if saved.experiment["dense"] != run.experiment["dense"]:
            logger.warning("The dataflow's stages have changed. Replaying the current pass.")
            with contextlib.closing(run.reader):
                run.progress.position = run.reader.found_again(run.progress.position)
        load_state(checkpoint, run.learner)
        self._replaced = self._take_new_initial_values(run)
        known, present = saved.callbacks.keys(), run.hooks.callbacks.keys()
        if added := sorted(present - known):
            logger.warning("New callbacks, which start afresh: %s.", ", ".join(added))
        if removed := sorted(known - present):
            logger.warning("Callbacks that are gone, with their state: %s.", ", ".join(removed))
        self.load_callbacks(run.hooks.callbacks.items())

    def load_callbacks(self, callbacks: Iterable[tuple[str, Callback]]) -> None:
        for key, callback in callbacks:
            data = self.saved.callbacks.get(key)
            if data is not None and overrides(callback, "load_state_dict", Callback):
                like = callback.state_dict() if values.has_custom_tree(data) else None
                callback.load_state_dict(values.decode(data, self.saved.arrays, like))

    def _take_new_initial_values(self, run: Run) -> dict[str, float]:
        """Applies the hyperparameters that the script has changed. Returns their saved values."""
        replaced = {}
        for name, new in run.experiment["hyperparams"].items():
            if self.saved.experiment["hyperparams"].get(name, new) != new:
                live = hyperparams.lookup(run.learner.state.opt_state, name)
                replaced[name] = float(live.value)
                run.learner.load({live.path: new}, "opt_state")
        return replaced

    def announce(self, run: Run, kind: str, text: str = "") -> None:
        run.emit(Event(kind, run.progress.step, text, replaced=self._replaced))
        for name, saved in self._replaced.items():
            old, new = (e["hyperparams"][name] for e in (self.saved.experiment, run.experiment))
            news = f"The initial {name} was {old:g} and is now {new:g}"
            if run.hyperparams[name] != new:
                logger.warning("%s, but its schedule has taken over and still decides.", news)
            else:
                instead = f" in place of {saved:g}" if saved != old else ""
                logger.warning("%s, which takes effect%s.", news, instead)


def resume(run: Run, checkpoint: Checkpoint) -> Restored:
    restored = Restored(run, checkpoint)
    run.progress.journal = restored.saved.journal
    run.progress.load_limits(restored.saved.progress)
    # A run that only a pause or a request has saved must go on being saved, or it would repeat.
    run.saving.enabled = not restored.saved.origin["has_saver"]
    logger.info("Restored step %d from %s.", run.progress.step, checkpoint.path)
    return restored


def roll_back(run: Run, step: int, skip: int, reason: str) -> None:
    """Resumes, in this process, from before the last `skip` batches up to the bad `step`."""
    run.stats.flush()
    run.saving.cancel_requests()
    run.saving.writer.wait()
    processes.barrier()
    last_good = max(0, step - max(skip, 1))
    checkpoint = _checkpoint_before(run, step, last_good, reason)
    processes.barrier()
    if processes.is_chief():
        run.stores.move_later_aside(checkpoint.order)
    # These were decided on steps that are now undone.
    run.actions.exchange(run.progress.step)
    run.actions.discard("rollback", "set", "stop", "save_best")
    restored, journal = Restored(run, checkpoint), run.progress.journal
    start = max(last_good, run.progress.step)
    count = max(1, step - start) if skip else 0
    journal["skips"].append([start, count])
    text = (
        f"{reason} Went back to step {run.progress.step}, and will skip {count} batch(es) after "
        f"step {start} (rollback {len(journal['skips'])})."
    ).strip()
    logger.warning("%s", text)
    for name, settings in journal["commands"].items():
        if name not in restored.saved.journal["commands"]:  # what was set since then still holds
            for hyperparam, value in settings.items():
                run.learner.set_hyperparam(hyperparam, value)
    restored.announce(run, "rollback", text)
    run.actions.exchange(run.progress.step)
    run.saving.request()  # so that the journal outlives a kill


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
