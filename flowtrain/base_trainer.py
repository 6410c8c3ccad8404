"""What all trainers share: opening the run of a config, and training or evaluating it."""

import contextlib
import dataclasses
import enum
import time
import uuid
from collections.abc import Iterator
from functools import cached_property
from pathlib import Path
from typing import Any, Literal, NamedTuple, cast

from ._util import log
from ._util.log import logger
from .cluster.failures import failing_together
from .cluster.signals import Signals
from .cluster.unjoined import refuse_unjoined
from .config import TrainConfig, check_config
from .evaluation.evaluator import Evaluator, PassOptions
from .evaluation.memory import validation_sizes
from .learner.compiled import CACHE_FOLDER, cache_kept_in
from .loop import lifecycle
from .loop.actions import Actions, Signal
from .loop.hooks.callback import Callback
from .loop.hooks.callback_api import TrainerHandle
from .loop.hooks.events import Event, Reporter
from .loop.hooks.hooks import with_wrapped
from .loop.hooks.states import CallbackStates, is_taken
from .loop.loop import Loop
from .loop.run import Run, Stage
from .loop.start.accumulate import settle_accumulate
from .loop.start.open_run import open_run
from .loop.watchdog import Watchdog
from .model.context import Forward
from .model.state import Batch
from .parallel import processes
from .parallel.layout import Layout
from .rundir.folder import RunFolder
from .rundir.record import launch
from .rundir.storage.locations import Location, locate

_MAY_CHANGE = ("max_epoch", "max_steps", "callbacks", "default_callbacks")


class Purpose(enum.Enum):
    TRAINING = "a real run"
    REPLAY = "a run's past steps"
    TRIAL = "a run in small, with short validations"


class BaseTrainer(TrainerHandle):
    """Runs a config on a layout of devices. The config is read when the trainer is first used."""

    config: TrainConfig
    _purpose = Purpose.TRAINING

    def __init__(self, config: TrainConfig, layout: Layout) -> None:
        if not isinstance(config, TrainConfig):
            raise TypeError(f"A trainer takes a TrainConfig, but got {config!r:.80}.")
        self._layout = layout
        self._switch_to(config)
        log.to_console(processes.is_chief())

    def _switch_to(self, config: TrainConfig) -> None:
        """Forgets the run, if one was opened."""
        self.config, self._actions = config, Actions()
        self._last_folder: RunFolder | None = None
        self._opened: _Opened | None = None
        self._resume: bool | Literal["anyway"] | None = None  # in place of the config's

    def train(self) -> None:
        """Starts or resumes the run in `log_dir`.

        Call it again to go on: after an interrupt, with a higher `max_epoch` or `max_steps`, or
        once you have mended or replaced a callback that raised. A hook that raised is run again.
        Where an error has left the run in mid-change, it goes back to its last checkpoint.

        A process that `multiprocessing` forks meanwhile ignores SIGINT, SIGTERM, SIGUSR1 and SIGHUP
        from anyone but its parent, and ends with its parent.
        """
        launch.check_may_train()
        if self._opened and self._run.stage is Stage.TRAINING:
            raise RuntimeError("This trainer is training already.")
        self._check_config()
        refuse_unjoined(self.log_dir)  # before the lock: a first exchange will not wait long
        folder, signals = self._folder, Signals(lambda number: self._actions.put(Signal(number)))
        reporters = self._reporters()
        watchdog = Watchdog(
            folder,
            self._actions,
            lambda: self._opened and self._opened.run,
            self.config.stall_seconds,
            reporters,
        )
        with (
            signals.caught(),
            folder.lock.held() if self.is_chief else contextlib.nullcontext(),
            lifecycle.accounting_for_end(folder, reporters),
            folder.mirror.running(),
            folder.log.collecting(),
            failing_together(folder.path),
            watchdog.watching(),
            cache_kept_in(folder.mirror.local_path(CACHE_FOLDER)),
        ):
            try:
                self._launch()
                lifecycle.mark_if_finished(self._run)
                lifecycle.exit_on_late_signal(self._run)
            finally:
                self._actions.end_launch()
                if signals.aborted and self._opened:
                    self._run.fail()

    def _callbacks(self) -> list[Callback]:
        return with_wrapped([*self.config.callbacks, *self.config.default_callbacks])

    def _reporters(self) -> list[Reporter]:
        unique = {id(one): one for one in self._callbacks() if self.may_send}.values()
        return [*filter(None, (one.make_reporter(self.log_dir) for one in unique))]

    def _launch(self) -> None:
        with contextlib.ExitStack() as ending:
            try:
                if self._opened and (self._run.stage is Stage.FAILED or self._has_new_callbacks()):
                    self._close()
                run = self._open(to_train=True).run
                run.beginning.check_experiment()
                self._set_up_callbacks(ending)
                run.learner.observe(run.hooks.observers())
                settle_accumulate(run, validation_sizes)
                lifecycle.claim_folder(run)
            except Exception as error:
                self._report_failed_start(error)
                raise
            try:
                lifecycle.launch(run, self.config.max_epoch, self.config.max_steps)
            finally:
                if run.stage is not Stage.FAILED:  # its storage may be what failed
                    run.stores.note_newest()

    def _close(self) -> None:
        """Leaves the run to its folder, from which it is then resumed like any other."""
        run = self._run
        is_unsaved = run.has_unsavable_change
        if is_unsaved or isinstance(self.config.dataflow, Iterator):
            lost = "its new weights would be lost" if is_unsaved else "its data is an iterator"
            raise RuntimeError(
                f"This trainer must go on from a checkpoint, but cannot, since {lost}. "
                "Make a new one, which resumes from the last checkpoint if there is one."
            )
        if run.stage is Stage.FAILED:
            logger.info("The run goes back to its last checkpoint, or else to its start.")
            self._resume = self.config.resume or True
        elif run.stage is Stage.IDLE:
            lifecycle.claim_folder(run)
            run.hooks.states.attach(self)
            Loop(run).save_if_unsaved()
            self._resume = "anyway"  # as if it had stayed in memory
        self._opened = None
        run.hooks.states.detach(() if run.stage is Stage.OPENED else self._callbacks())
        run.release()

    def _has_new_callbacks(self) -> bool:
        now, read = self.config, self._run.config
        lists = "callbacks", "default_callbacks"
        return any(_identity(getattr(now, x)) != _identity(getattr(read, x)) for x in lists)

    def _report_failed_start(self, error: Exception) -> None:
        """A job that waited for days in a queue must not fail unheard."""
        free = [one for one in with_wrapped(self.config.callbacks) if not is_taken(one, self)]
        CallbackStates({str(number): one for number, one in enumerate(free)}).attach(self)
        for callback in free:
            callback.on_event(Event("failed_start", 0, str(error), error))

    def _set_up_callbacks(self, ending: contextlib.ExitStack) -> None:
        """They stay set up, and the data's workers alive, until `ending` is closed."""
        run, evaluator = self._open()
        ending.callback(run.reader.close)
        ending.callback(evaluator.close)
        with run.learner.explaining_out_of_memory():
            run.hooks.set_up(self, ending)
        lifecycle.check_stat_names(run)

    def _evaluate(self, ds: Any, inferencers: Any, weights: Any, **given: Any) -> dict[str, float]:
        options = PassOptions(**given)
        if ds is None and (
            inferencers is not None or options._replace(trial=False) != PassOptions()
        ):
            raise TypeError("Give evaluate a dataflow too: evaluate(ds, inferencers, ...).")
        (run, evaluator), name = self._open(), options.prefix
        with contextlib.ExitStack() as ending:
            if not run.hooks.are_set_up:  # the script calls it, and not a callback
                self._check_config()
                if ds is None and self._has_new_callbacks():
                    raise RuntimeError(
                        "config.callbacks has changed, which only train() takes up. Give evaluate "
                        "the dataflow and the inferencers, or make a new trainer from the config."
                    )
                ending.enter_context(run.folder.mirror.running())
                self._set_up_callbacks(ending)
                name = "validation-other" if name == "validation" else name
                has_weights = run.beginning.has_weights or run.learner.trainable.origins
                if weights is None and not has_weights:
                    logger.warning(
                        "These weights were neither trained nor restored from %s. To score saved "
                        "ones, pass weights=ParamRestore(path).",
                        self.log_dir,
                    )
            if weights is not None:
                ending.enter_context(evaluator.using(weights))
            if ds is None:
                return run.trigger_validation(lambda callback: True)
            evaluator.is_brief = self._purpose is Purpose.TRIAL
            return evaluator.evaluate(self, ds, inferencers, options, name)

    def _predict(self, batch: Batch, fn: Forward | None, averaged: bool, seed: int | None) -> Any:
        return self._open().evaluator.predict(batch, fn, averaged, seed)

    def _module(self, averaged: bool) -> Any:
        run, evaluator = self._open()
        return run.learner.trainable.module(evaluator.state(averaged))

    @property
    def log_dir(self) -> Path:
        """The run's folder, as an absolute path."""
        if self._opened:
            return cast(Path, self._run.folder.path)
        given = self.config.log_dir
        return cast(Path, locate(given if given is not None else self._own_folder))

    @cached_property
    def _own_folder(self) -> Path:
        """For a config with no `log_dir`. No other trainer has it, and the processes agree."""
        name = f"interactive-{time.strftime('%Y%m%d-%H%M%S')}-{uuid.uuid4().hex[:4]}"
        return Path("train_log", processes.gather(name)[0]).absolute()

    @property
    def may_send(self) -> bool:
        """Like `is_chief`, but false in a rerun and under `flowtrain check --run`."""
        return self.is_chief and self._purpose is Purpose.TRAINING

    def local_path(self, name: str) -> Path:
        """A path on the local disk for a file or folder of the run, even of one in a bucket."""
        return self._folder.mirror.local_path(name)

    @property
    def _folder(self) -> RunFolder:
        """It is needed before the run is opened, while the config's `log_dir` may still change."""
        if self._last_folder is None or self._last_folder.path != self.log_dir:
            self._last_folder = RunFolder(self.log_dir)
        return self._last_folder

    @property
    def _run(self) -> Run:
        return (self._opened or self._open()).run

    def _open(self, to_train: bool = False) -> "_Opened":
        if self._opened is not None:
            return self._opened
        self._check_config()
        with self._folder.log.collecting():
            config = dataclasses.replace(self.config, resume=self._resume or self.config.resume)
            run = open_run(config, self._layout, self._folder, self._actions, to_train)
            run.config.resume = self.config.resume
            # Before the callbacks' states are loaded, since they may ask their trainer about it.
            self._opened = opened = _Opened(run, Evaluator(run))
            try:
                run.hooks.states.attach(self)
                run.beginning.load_callbacks(run)
                run.hooks.states.keep()
            except BaseException:
                self._opened = None
                raise
        return opened

    def _check_config(self) -> None:
        check_config(self.config)
        for field in dataclasses.fields(self.config) if self._opened else ():
            read, now = (getattr(config, field.name) for config in (self._run.config, self.config))
            if field.name not in _MAY_CHANGE and _identity(now) != _identity(read):
                raise RuntimeError(
                    f"config.{field.name} has changed since this trainer was first used, and only "
                    "the limits and the callbacks may. Make a new trainer from the config."
                )


class _Opened(NamedTuple):
    run: Run
    evaluator: Evaluator


def _identity(setting: Any) -> Any:
    """What tells one value of a config's field from another."""
    if isinstance(setting, list | tuple):
        return [_identity(item) for item in setting]
    return setting if isinstance(setting, str | int | float | Location) else id(setting)
