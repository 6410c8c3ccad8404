"""`flowtrain check --run`: a run in small, so that a mistake in any hook shows at once."""

import dataclasses
import logging
import tempfile
from collections.abc import Callable

from .._util.log import filtered
from .._util.text import printable, some
from ..base_trainer import BaseTrainer, Purpose
from ..callbacks import Callback, PauseTraining, StepCallback, StopTraining
from ..loop.hooks.hooks import with_wrapped

_STEPS = 3


class _EndLaunch(Callback):
    phase, provides = "save", ()

    def __init__(self, ending: type[Exception]) -> None:
        self._ending = ending

    def trigger(self) -> None:
        self.trainer.request_save()
        raise self._ending("the trial is over")


def try_run(make_trainer: Callable[[], BaseTrainer]) -> None:
    """The resume gets a trainer of its own, as that of a requeued job does."""
    with (
        tempfile.TemporaryDirectory(prefix="flowtrain-trial-") as folder,
        filtered(lambda record: record.levelno > logging.INFO),
    ):
        _launch(make_trainer(), folder, PauseTraining, "Trained, validated and saved")
        _launch(make_trainer(), folder, StopTraining, "Resumed and finished")
    print("The trial has passed. Nothing was sent, and nothing is kept.")


def _launch(trainer: BaseTrainer, folder: str, ending: type[Exception], news: str) -> None:
    """One short epoch, in which every callback has its turn whatever its period."""
    config = trainer.config
    callbacks = with_wrapped(config.callbacks)
    for callback in callbacks:
        vars(callback)["next_trigger_step"] = lambda: 0
        if isinstance(callback, StepCallback):
            vars(callback)["every"] = 1
    changed = dataclasses.replace(
        config,
        callbacks=[*config.callbacks, *callbacks],
        default_callbacks=[*config.default_callbacks, _EndLaunch(ending)],
        log_dir=folder,
        steps_per_epoch=_STEPS,
        max_epoch=config.max_epoch and config.max_epoch + 2,
        max_steps=config.max_steps and config.max_steps + 2 * _STEPS,
        resume=config.resume or True,
    )
    trainer._switch_to(changed)
    trainer._purpose = Purpose.TRIAL
    progress = trainer._open(to_train=True).run.progress
    progress.epoch_end = min(progress.epoch_end, progress.step + _STEPS)  # a branch's may be long
    trainer.train()
    monitors = trainer.monitors
    stats = [f"{k} {x:.4g}" for k, x in monitors.peek().items() if not monitors.is_quiet(k)]
    print(printable(f"{news} at step {trainer.global_step}: {some(stats)}"), flush=True)
    trainer._run.release()
