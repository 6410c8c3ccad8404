"""Running a config's validation on checkpoints, with no training."""

import copy
import dataclasses
import gc
from pathlib import Path

from .._util.text import some
from .._util.trees import named
from ..checkpoint import format4
from ..checkpoint.checkpoint import Checkpoint
from ..checkpoint.restore import ParamRestore, SaverRestore
from ..checkpoint.resume import load_state
from . import snapshot
from .run import Run
from .trainer import Trainer


class Scorer:
    """Loads checkpoints as a resume does, so that validation sees the step and state that it saw.

    Args:
        trainer: The script's trainer, whose config and devices are used.
        folder: It takes the place of `log_dir`, for what the inferencers write.
    """

    def __init__(self, trainer: Trainer, folder: Path) -> None:
        self._script, self._folder = trainer, folder
        self._trainer: Trainer | None = None

    def load(self, checkpoint: Checkpoint) -> None:
        """The model is built and compiled once, and again only after a load has failed."""
        is_whole = format4.RUN in checkpoint.contents
        trainer, self._trainer = self._trainer, None
        if trainer is None:
            trainer = self._build((SaverRestore if is_whole else ParamRestore)(checkpoint.path))
        elif is_whole:
            snapshot.Restored(trainer._run, checkpoint, is_rollback=False)
        vars(trainer._run.learner).pop("evaluation_params", None)
        if not is_whole:
            _load_weights(trainer._run, checkpoint)
        self._trainer = trainer

    def _build(self, init: SaverRestore | ParamRestore) -> Trainer:
        gc.collect()  # frees the devices of an earlier one
        script, trainer = self._script, copy.copy(self._script)
        changes = {"log_dir": self._folder, "session_init": init, "resume": False}
        config = dataclasses.replace(script.config, **changes)
        Trainer.__init__(trainer, config, script._layout, script._check)
        return trainer

    def score(self) -> dict[str, float]:
        """Validates what was loaded. No callback but the validation is set up or hears anything."""
        assert self._trainer is not None
        hooks = self._trainer._run.hooks
        everyone = hooks.callbacks
        hooks.callbacks = {key: one for key, one in everyone.items() if one.answers_eval}
        try:
            return self._trainer.evaluate()
        finally:
            hooks.callbacks = everyone

    @property
    def has_validation(self) -> bool:
        listed = [*self._script.config.callbacks, *self._script.config.default_callbacks]
        for callback in listed:
            listed += [callback.wrapped_callback] if callback.wrapped_callback else []
        return any(callback.answers_eval for callback in listed)

    @property
    def epoch(self) -> int:
        return self._trainer.epoch_num if self._trainer else 0


def _load_weights(run: Run, checkpoint: Checkpoint) -> None:
    """For a checkpoint that has no optimizer state and no progress."""
    learner, progress = run.learner, run.progress
    if missing := sorted(named(learner.state.params).keys() - checkpoint.specs("params").keys()):
        raise ValueError(f"The model has changed: {checkpoint.path} lacks {some(missing)}.")
    load_state(checkpoint, learner)
    progress.step = checkpoint.contents["step"]
    progress.epoch = -(-progress.step // progress.steps_per_epoch)
    # The model may choose these by the optimizer's state, so it cannot be asked again.
    chosen = learner.with_values(learner.state, checkpoint.read(format4.EVALUATION), "params")
    vars(learner)["evaluation_params"] = lambda state: chosen.params
