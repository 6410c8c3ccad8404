"""Running a config's validation on checkpoints, with no training."""

import dataclasses
import gc

from .._util import log
from .._util.text import some
from .._util.trees import named
from ..checkpoint import format5
from ..checkpoint.checkpoint import Checkpoint
from ..checkpoint.restore import ParamRestore, SaverRestore
from ..checkpoint.resume import load_state
from ..rundir.locations import Location
from . import snapshot
from .run import Run
from .trainer import Trainer


class Scorer:
    """Loads checkpoints as a resume does, so that validation sees the step and state that it saw.

    Args:
        trainer: The script's trainer. It gets each checkpoint, since an inferencer may refer to it.
        folder: It takes the place of `log_dir`, for what the inferencers write.
    """

    def __init__(self, trainer: Trainer, folder: Location) -> None:
        self._trainer, self._folder = trainer, folder
        self._is_built = False

    @log.filtered(snapshot.is_not_of_callbacks)
    def load(self, checkpoint: Checkpoint) -> None:
        """The model is built and compiled once, and again only after a load has failed."""
        trainer, is_whole = self._trainer, format5.RUN in checkpoint.contents
        was_built, self._is_built = self._is_built, False
        if not was_built:
            init = (SaverRestore if is_whole else ParamRestore)(checkpoint.path)
            changes = {"log_dir": self._folder, "session_init": init, "resume": False}
            trainer._start_with_config(dataclasses.replace(trainer.config, **changes))
            gc.collect()  # frees the earlier model's memory
        trainer._run.learner.saved_evaluation_params = None
        if not is_whole:
            _load_weights(trainer._run, checkpoint)
        elif was_built:
            snapshot.Restored(trainer._run, checkpoint, is_rollback=False)
        self._is_built = True

    def score(self) -> dict[str, float]:
        """Validates what was loaded. No other callback is set up or gets any event."""
        hooks = self._trainer._run.hooks
        everyone = hooks.callbacks
        hooks.callbacks = {key: one for key, one in everyone.items() if one.answers_eval}
        try:
            return self._trainer.evaluate()
        finally:
            hooks.callbacks = everyone

    @property
    def has_validation(self) -> bool:
        listed = [*self._trainer.config.callbacks, *self._trainer.config.default_callbacks]
        for callback in listed:
            listed += [callback.wrapped_callback] if callback.wrapped_callback else []
        return any(callback.answers_eval for callback in listed)

    @property
    def epoch(self) -> int:
        return self._trainer.epoch_num


def _load_weights(run: Run, checkpoint: Checkpoint) -> None:
    """For a checkpoint that has no optimizer state and no progress."""
    learner, progress = run.learner, run.progress
    if missing := sorted(named(learner.state.params).keys() - checkpoint.specs("params").keys()):
        raise ValueError(f"The model has changed: {checkpoint.path} lacks {some(missing)}.")
    if checkpoint.contents["format"] >= 4:  # before it, nothing could be unfrozen
        # The arrays in the frozen folder were frozen, and so were any that `train_step` writes to.
        specs, written = checkpoint.specs("params"), learner.frozen - learner.trainable.constant
        apart = {name for name, spec in specs.items() if spec.get("under") == format5.FROZEN}
        learner.set_frozen(learner.trainable.frozen_at_first & (apart | written))
    load_state(checkpoint, learner)
    progress.step = checkpoint.contents["step"]
    progress.epoch = -(-progress.step // progress.steps_per_epoch)
    # The model may choose these by the optimizer's state, so it cannot be asked again.
    chosen = learner.with_values(learner.state, checkpoint.read(format5.EVALUATION), "params")
    learner.saved_evaluation_params = chosen.params
