"""Taking a run's state for a checkpoint, and putting it back: at a resume or at a rollback."""

import contextlib
import logging
from collections.abc import Iterable
from typing import Any

from .._util.classes import describes, overrides
from .._util.log import logger
from ..checkpoint import format5, replicas, values
from ..checkpoint.checkpoint import Checkpoint
from ..checkpoint.format5 import SavedRun
from ..checkpoint.resume import check_changes, check_settings, load_state
from ..step import hyperparams
from .callback import Callback
from .events import Event
from .run import Run
from .twins import saved_keys

_CALLBACKS_ADDED = "New callbacks, which start afresh: %s."
_CALLBACKS_GONE = "Callbacks that are gone, with their state: %s."


def is_not_of_callbacks(record: logging.LogRecord) -> bool:
    """False for the warnings on a changed list of callbacks, which matter only to a resume."""
    return record.msg not in (_CALLBACKS_ADDED, _CALLBACKS_GONE)


def has_state_per_run(callback: Callback) -> bool:
    return callback.state_per_run and describes(callback, "state_per_run", "state_dict")


def take(run: Run) -> SavedRun:
    """The stats must have been flushed."""
    states = {key: callback.state_dict() for key, callback in run.hooks.callbacks.items()}
    classes: dict[str, Any] = {}
    callbacks, arrays = format5.encode_callbacks(states, classes)
    _warn_of_new_classes(run, classes)
    return SavedRun(
        experiment=run.experiment,
        origin={**run.start.origin, "has_saver": run.saving.retention is not None},
        progress=run.progress.save(run.reader.savable(run.progress.position)),
        unfreezing=format5.Unfreezing(
            unfrozen=sorted(run.learner.trainable.frozen_at_first - run.learner.frozen),
            late_starts=dict(run.learner.trainable.late_starts),
        ),
        journal=run.progress.journal,
        stats=run.stats.save(),
        callbacks=callbacks,
        arrays=arrays,
    )


def _warn_of_new_classes(run: Run, classes: dict[str, Any]) -> None:
    """A resume rebuilds objects on the pattern of those that the callbacks start with."""
    known = run.saving.classes = classes if run.saving.classes is None else run.saving.classes
    for place, kind in classes.items():
        if (first := known.get(place, object)) is not None and not _is_same(first, kind):
            known[place] = None  # once is enough
            logger.warning(
                "A resume could not rebuild the %.80s at %s, which the callback did not have at "
                "the start. Keep it in plain dicts, lists and arrays, or create it in __init__.",
                kind,
                place,
            )


def _is_same(first: Any, second: Any) -> bool:
    return type(first) is type(second) and bool(first == second)


class Restored:
    """Loads a checkpoint into a run, all but its journal and its limits.

    `announce` then tells the callbacks.
    """

    def __init__(self, run: Run, checkpoint: Checkpoint, is_rollback: bool) -> None:
        self.saved = saved = checkpoint.saved_run()
        learner, unfreezing = run.learner, saved.unfreezing
        check_settings(checkpoint, learner, run.reader, saved.experiment, run.experiment)
        learner.set_frozen(learner.trainable.frozen_at_first.difference(unfreezing["unfrozen"]))
        learner.set_late_starts(unfreezing["late_starts"])
        check_changes(checkpoint, learner, run.reader, saved.experiment, run.experiment)
        run.progress.load(saved.progress)
        run.stats.load(saved.stats, checkpoint.path)
        if saved.experiment["dense"] != run.experiment["dense"]:
            logger.warning("The dataflow's stages have changed. Replaying the current pass.")
            with contextlib.closing(run.reader):
                run.progress.position = run.reader.found_again(run.progress.position)
        load_state(checkpoint, learner)
        replicas.load(checkpoint, learner)
        if is_rollback or run.start.continues_own_run:
            run.saving.reuse_frozen(checkpoint)
        self._replaced = self._take_new_initial_values(run)
        digests = saved.experiment["callbacks"], run.experiment["callbacks"]
        self._keys = saved_keys(*digests, saved.callbacks)
        if added := sorted(run.hooks.callbacks.keys() - self._keys.keys()):
            logger.warning(_CALLBACKS_ADDED, ", ".join(added))
        if removed := sorted(saved.callbacks.keys() - self._keys.values()):
            logger.warning(_CALLBACKS_GONE, ", ".join(removed))
        now = {old: new for new, old in self._keys.items()}
        pending = run.progress.pending_hooks
        run.progress.pending_hooks = [(hook, now[key]) for hook, key in pending if key in now]
        self.load_callbacks(run.hooks.callbacks.items(), is_last_chance=is_rollback)

    def load_callbacks(
        self, callbacks: Iterable[tuple[str, Callback]], is_last_chance: bool
    ) -> None:
        """A state whose classes only `before_train` creates has to wait for the last chance."""
        for key, callback in callbacks:
            data = self.saved.callbacks[self._keys[key]] if key in self._keys else None
            if data is None or not overrides(callback, "load_state_dict", Callback):
                continue
            try:
                like = callback.state_dict() if values.has_custom_tree(data) else None
                state = values.decode(data, self.saved.arrays, like)
            except (AttributeError, values.NothingLike):
                if is_last_chance or has_state_per_run(callback):
                    raise
            else:
                callback.load_state_dict(state)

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
        replaced, self._replaced = self._replaced, {}
        run.emit(Event(kind, run.progress.step, text, replaced=replaced))
        for name, saved in replaced.items():
            old, new = (e["hyperparams"][name] for e in (self.saved.experiment, run.experiment))
            news = f"The initial {name} was {old:g} and is now {new:g}"
            if run.hyperparams[name] != new:
                logger.warning("%s, but its schedule has taken over and still decides.", news)
            else:
                instead = f" in place of {saved:g}" if saved != old else ""
                logger.warning("%s, which takes effect%s.", news, instead)


def resume(run: Run, checkpoint: Checkpoint) -> Restored:
    restored, unsaved = Restored(run, checkpoint, is_rollback=False), run.start.rollback
    run.progress.journal = restored.saved.journal if unsaved is None else unsaved["journal"]
    run.progress.load_limits(restored.saved.progress)
    # A run that only a pause or a request has saved must go on being saved, or it would repeat.
    run.saving.enabled = not restored.saved.origin["has_saver"]
    logger.info("Restored step %d from %s.", run.progress.step, checkpoint.path)
    return restored
