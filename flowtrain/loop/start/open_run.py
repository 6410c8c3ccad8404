"""The one way to open a run, whether to train, evaluate, score or replay it."""

import contextlib
import copy
import dataclasses
from typing import Any

from ..._util.checks import whole_number
from ..._util.log import logger
from ..._util.text import some
from ...checkpoint.checkpoint import Checkpoint
from ...checkpoint.formats.format6 import SavedRun
from ...checkpoint.store import RunCheckpoints
from ...dataflow.iterables import reader_for
from ...dataflow.reader import Reader
from ...learner.learner import create_learner
from ...parallel import processes
from ...parallel.layout import Layout
from ...rundir.folder import RunFolder
from .. import last_validation
from ..actions import Actions
from ..experiment import describe_experiment
from ..feed import check_same_batches
from ..hooks.callback import listed
from ..hooks.hooks import Hooks
from ..progress import Progress
from ..run import Beginning, Run, RunSettings
from ..timer import Timer
from . import rollback
from .branch import Branching
from .changes import ChangedExperiment, changes_since
from .origin import Origin
from .resume import Restored


def open_run(
    config: RunSettings, layout: Layout, folder: RunFolder, actions: Actions, to_train: bool
) -> Run:
    """Builds and checks every part, and loads the state. It writes nothing and runs no hook."""
    reader = reader_for(config.dataflow, int(config.seed), layout.share)
    if reader.is_live and (config.steps_per_call or 1) > 1:
        raise ValueError(
            "LiveData makes each batch after the step before it, so steps cannot be fused. "
            "Leave steps_per_call out."
        )
    stores, actions.round_end = RunCheckpoints(folder), layout.round_end
    origin = Origin(stores, config.session_init, config.resume)
    try:
        return _open_from(origin, config, layout, stores, actions, reader, to_train)
    except ChangedExperiment as error:
        if not origin.is_replaceable:
            raise
        changes = "; ".join(error.changes)
    logger.info("Starting afresh, since the earlier run had no saver and %s.", changes)
    origin.release()
    origin = Origin(stores, config.session_init, config.resume, afresh=True)
    return _open_from(origin, config, layout, stores, actions, reader, to_train)


def _open_from(
    origin: Origin,
    config: RunSettings,
    layout: Layout,
    stores: RunCheckpoints,
    actions: Actions,
    reader: Reader,
    to_train: bool,
) -> Run:
    progress, timer = Progress(config.max_epoch, config.max_steps), Timer()
    hooks = Hooks([*config.callbacks, *config.default_callbacks], progress, actions, timer)
    batch, checkpoint = reader.first_batch(training=True), origin.checkpoint
    check_same_batches(reader, training=True)
    saved = checkpoint.saved_run() if checkpoint else None
    settings, is_auto = copy.copy(config), config.accumulate == "auto"
    if is_auto:  # until `settle_accumulate`, which only training needs
        settings.accumulate = saved.experiment["accumulate"] if saved else 1
    if reader.is_live:
        settings.steps_per_call = 1
    # Any of these may yet change the step, which would waste the compiling.
    has_unfrozen = saved is not None and any(saved.unfreezing.values())
    is_final = not (is_auto or has_unfrozen or origin.parent or hooks.observers())
    learner = create_learner(settings, layout, batch, origin.pretrained, to_train and is_final)
    run = Run(
        _copied(config),
        stores.folder,
        stores,
        actions,
        progress,
        timer,
        hooks,
        reader,
        learner,
        origin.record,
        describe_experiment(learner, reader, saved.experiment if saved else None),
    )
    run.beginning = _Resume(run, origin, checkpoint) if checkpoint else _FirstLaunch(origin)
    _set_epoch_length(run)
    if origin.parent is not None:
        run.beginning = _Branch(origin, Branching(run, origin.parent))
    return run


def _copied(config: Any) -> Any:
    copied = copy.copy(config)
    for field in dataclasses.fields(config):
        if isinstance(value := getattr(config, field.name), list):
            setattr(copied, field.name, [*value])
    return copied


class _FirstLaunch(Beginning):
    """The first launch of a run that was just opened. A new run needs no more than this."""

    def __init__(self, origin: Origin) -> None:
        self._origin, self.has_weights = origin, origin.uses_init

    def arrange_folder(self, run: Run) -> None:
        self._origin.arrange_folder()

    def begin(self, run: Run) -> None:
        self._tell_callbacks(run)
        self._origin.release()

    def _tell_callbacks(self, run: Run) -> None:
        run.hooks.fire("before_train")


class _Branch(_FirstLaunch):
    """A new run, which takes what fits of another's checkpoint."""

    needs_checkpoint = True  # which records that the branch was made, so that no restart repeats it

    def __init__(self, origin: Origin, branching: Branching) -> None:
        super().__init__(origin)
        self._branching = branching

    def _tell_callbacks(self, run: Run) -> None:
        """They are new, so they have no state to keep and have not seen the epoch begin."""
        self._branching.announce(run)
        run.hooks.fire("before_train")
        if not run.progress.epoch_over:
            run.hooks.fire("before_epoch")


class _Resume(_FirstLaunch):
    """A whole run from a checkpoint: its own newest, or the one that `SaverRestore` names."""

    saved: SavedRun

    def __init__(self, run: Run, origin: Origin, checkpoint: Checkpoint) -> None:
        super().__init__(origin)
        self._restored = Restored(run, checkpoint, origin.damage)
        self.saved = saved = self._restored.saved
        changes, self._validations = changes_since(saved.experiment, run)
        self.changes, self._refusal = [*origin.changes, *changes], None
        if self.changes and origin.continues_own_run and run.config.resume != "anyway":
            self._refusal = ChangedExperiment(checkpoint, self.changes)
            if origin.is_replaceable:
                raise self._refusal
        self.has_weights, self.needs_checkpoint = True, origin.uses_init
        self.has_news = bool(self.changes or origin.damage)
        if origin.continues_own_run and not origin.damage:
            run.saving.reuse_constants(checkpoint)
        run.progress.journal = origin.rollback["journal"] if origin.rollback else saved.journal
        run.progress.load_limits(saved.progress)
        run.saving.mark_saved()
        if self._validations or not origin.continues_own_run:
            run.progress.stop_reason = None  # it was decided on other scores, or for another run
        else:
            last_validation.recall(run, saved)
        logger.info("Restored step %d from %s.", run.progress.step, checkpoint.path)

    def check_experiment(self) -> None:
        """Only training is refused. A trainer may still evaluate the folder's weights."""
        if self._refusal is not None:
            raise self._refusal

    def load_callbacks(self, run: Run) -> None:
        """Which stats come from other validation data is known only after `on_setup`."""
        callbacks = run.hooks.callbacks
        keys = [key for key in callbacks if not (self._validations and callbacks[key].requires)]
        run.hooks.states.load(self.saved, keys, is_last_chance=False)
        run.hooks.states.load_attributes(self.saved, keys)

    def arrange_folder(self, run: Run) -> None:
        super().arrange_folder(run)
        present, saved = run.hooks.callbacks.keys(), self.saved.callbacks.keys()
        if added := sorted(present - saved):
            logger.info("New callbacks, which start afresh: %s.", ", ".join(added))
        if gone := sorted(saved - present):
            logger.warning("Callbacks that are gone, with their state: %s.", ", ".join(gone))

    def _tell_callbacks(self, run: Run) -> None:
        origin, states = self._origin, run.hooks.states
        if self.changes:
            logger.warning("The run goes on, although %s.", "; ".join(self.changes))
        keys = self._forget_old_scores(run) if self._validations else list(run.hooks.callbacks)
        self._restored.announce(run, "resume" if origin.continues_own_run else "branch")
        run.hooks.fire("before_train")
        resetting = [key for key in states.reset_by_before_train() if key in keys]
        states.load(self.saved, resetting, is_last_chance=True)
        states.load_attributes(self.saved, keys)
        if origin.rollback is not None:
            rollback.complete(run, self._restored, origin.rollback["text"])

    def _forget_old_scores(self, run: Run) -> list[str]:
        """Those of other validation data. Returns the callbacks that keep their state."""
        callbacks = run.hooks.callbacks
        stats = {name for key in self._validations for name in listed(callbacks[key].provides)}
        for name in stats:
            run.stats.history.forget(name)
            run.stats.put_at.pop(name, None)
        if processes.is_chief():
            run.stores.move_bests_aside(stats)
        logger.info("The history and the best of %s start afresh.", some(sorted(stats)))
        keys = [key for key, one in callbacks.items() if stats.isdisjoint(listed(one.requires))]
        waiting = [key for key in keys if callbacks[key].requires]
        run.hooks.states.load(self.saved, waiting, is_last_chance=False)
        return keys


def _set_epoch_length(run: Run) -> None:
    given = run.config.steps_per_epoch
    progress, before = run.progress, run.progress.steps_per_epoch
    if given is None and progress.epoch_is_a_pass and run.reader.must_count:
        return  # it was counted when the run began
    with contextlib.closing(run.reader):
        steps = given or run.reader.steps_per_pass()
    if steps is None and run.config.max_steps is not None:
        progress.epoch_lasts_to_limit = True
        return
    if steps is None:
        raise ValueError(
            "The dataflow has no length, so an epoch has none. Set steps_per_epoch in the "
            "TrainConfig, or declare the length: DataFromGenerator(fn, size=n), or __len__."
        )
    progress.steps_per_epoch = whole_number("The dataflow's number of full batches", steps)
    progress.epoch_is_a_pass = given is None
    if run.beginning.saved is not None and steps != before:
        logger.info("An epoch had %d steps, and from the next one on has %d.", before, steps)
