"""What all trainers share: assembling a run from a config, and training or evaluating it."""

import contextlib
import copy
import dataclasses
import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, cast

from .._util import log
from ..checkpoint.restore import ParamRestore
from ..cluster.failures import failing_together
from ..cluster.signals import Signals
from ..cluster.slurm import warn_if_cannot_requeue
from ..cluster.unjoined import refusing_unjoined
from ..parallel import compile_cache, processes
from ..parallel.layout import Layout
from ..rundir import launch
from ..rundir.folder import LOG, RunFolder
from ..rundir.locations import Location, locate
from ..step.evaluation import Job
from . import lifecycle, snapshot
from .actions import KINDS, Actions
from .branching import Branching
from .callback import Callback
from .evaluator import check_inferencers, declared_directions
from .events import Event
from .handle import TrainerHandle
from .inferencer import during_pass
from .recording import record_launch
from .run import Run

_MAY_CHANGE = ("max_epoch", "max_steps")


class Trainer(TrainerHandle):
    """Runs a config on a layout of devices. The config is read when the trainer is first used."""

    def __init__(self, config: Any, layout: Layout, check: Callable[[Any], None]) -> None:
        self._layout, self._check = layout, check
        self._start_with_config(config)

    def _start_with_config(self, config: Any) -> None:
        self.config = config
        self._actions, self._log = Actions(), log.FileLog()
        self._signals = Signals(lambda number: self._actions.put("signal", number=number))
        self._assembled: Run | None = None
        self._run_folder: RunFolder | None = None
        self._restored: snapshot.Restored | None = None  # until the first `train` has used it
        self._branching: Branching | None = None  # likewise
        self._has_begun = self._is_set_up = self._training = self._broken = False
        self._on_live_weights = True
        self._parked: dict[int, Any] = {}  # its callbacks' states while another trainer has them
        log.to_console(processes.is_chief())

    def train(self) -> None:
        """Starts or resumes the run in `log_dir`.

        To go on after it has returned, raise the config's `max_epoch` or `max_steps` and call it
        again.
        """
        launch.divert_if_replaying(self)
        if self._training or self._broken or self._signals.aborted:
            raise RuntimeError(
                "This trainer is training, or failed or was aborted while it did. Make a new "
                "one, which resumes from the last checkpoint if there is one."
            )
        self._check_config()
        folder = self._folder()
        with (
            refusing_unjoined(self.log_dir),  # before the lock: a first exchange will not wait long
            self._signals.caught(),
            folder.lock.held() if self.is_chief else contextlib.nullcontext(),
            folder.mirror.running(),
            self._log.collecting(),
            failing_together(folder.path),
            compile_cache.kept_in(folder.mirror.local_path(compile_cache.FOLDER)),
        ):
            try:
                with contextlib.ExitStack() as ending:
                    self._launch(self._begin(ending))
                lifecycle.exit_on_late_signal(self._run)
            finally:
                self._actions.discard(*KINDS)

    def _launch(self, run: Run) -> None:
        self._log.open(self.local_path(LOG) if self.is_chief else Path(os.devnull))
        run.progress.set_limits(self.config.max_epoch, self.config.max_steps)
        launch.note_folder(run.folder.path)
        if lifecycle.is_finished(run, self._restored):
            return
        if self.is_chief:
            record_launch(run, self.config)
            if run.saving.enabled:
                warn_if_cannot_requeue()
        restored, self._restored = self._restored, None
        branching, self._branching = self._branching, None
        self._training = True
        try:
            lifecycle.train(run, restored, branching)
        except Exception:
            self._broken = True
            raise
        finally:
            self._training = False

    def _begin(self, ending: contextlib.ExitStack) -> Run:
        """Sets the callbacks up and makes the folder ready. A failure here is a "failed_start"."""
        try:
            run = self._built(to_train=True)
            self._set_up(ending)
            run.learner.observe(run.hooks.observers())
            if self.is_chief:
                run.stores.check_unchanged()
            if not self._has_begun:
                run.start.arrange_folder()
        except Exception as error:
            # A job that waited for days in a queue must not fail unheard.
            self._report_failed_start([*self.config.callbacks], error)
            raise
        self._has_begun = True
        # A failed trainer cannot train again, and its storage may be what failed.
        ending.callback(lambda: None if self._broken else run.stores.note_newest())
        return run

    def _report_failed_start(self, callbacks: Sequence[Any], error: Exception) -> None:
        for callback in callbacks:
            if isinstance(callback, Callback) and not self._is_busy(callback):
                self._report_failed_start([callback.wrapped_callback], error)
                self._attach(callback)
                callback.on_event(Event("failed_start", 0, str(error), error))

    def _evaluate(
        self,
        ds: Any,
        inferencers: Any,
        weights: ParamRestore | None,
        job: Job,
        averaged: bool,
        prefix: str,
        trial: bool,
    ) -> dict[str, float]:
        if ds is None and (inferencers, job, averaged, prefix) != (None, Job(), True, "validation"):
            raise TypeError("Give evaluate a dataflow too: evaluate(ds, inferencers, ...).")
        with contextlib.ExitStack() as ending:
            if from_script := not self._is_set_up:  # and not from a callback
                self._check_config()
                ending.enter_context(self._folder().mirror.running())
                start = self._set_up(ending).start
                if not (self._has_begun or weights or start.checkpoint or start.uses_init):
                    log.logger.warning(
                        "These weights were neither trained nor restored from %s.", self.log_dir
                    )
            run = self._run
            if weights is not None:
                ending.enter_context(self._using(weights))
                ending.callback(setattr, self, "_on_live_weights", self._on_live_weights)
                self._on_live_weights = False
            if ds is None:
                return run.run_evaluators(lambda callback: True)
            listed = check_inferencers(inferencers)
            name = "validation-other" if from_script and prefix == "validation" else prefix
            name = name if self._on_live_weights else f"{name}-restored"
            ending.enter_context(
                during_pass(trainer=self, runner_prefix=prefix, in_trial=trial, pass_name=name)
            )
            run.stats.flush()  # a NaN ends the run before a long validation, not after it
            with run.stats.capturing() if trial else contextlib.nullcontext():
                state = run.learner.inference_state(averaged)
                stats = run.evaluator.run(ds, listed, state, job, trial)
            names = [*stats, *(f"{prefix}_{name}" for name in stats)]  # as a runner may log them
            run.stats.averaged.update(dict.fromkeys(names, averaged))
            for name, higher in declared_directions(listed).items():
                for logged in (name, f"{prefix}_{name}"):
                    run.monitors.set_direction(logged, maximize=higher, final=True)
            return stats

    def _using(self, weights: ParamRestore) -> contextlib.AbstractContextManager[None]:
        if not isinstance(weights, ParamRestore):
            raise TypeError(f"weights must be a ParamRestore(path), but it is {weights!r:.80}.")
        learner = self._run.learner
        return learner.evaluating(weights._select_all(learner.weights()), weights._extra())

    @property
    def log_dir(self) -> Path:
        """The run's folder, as an absolute path."""
        if self._assembled is not None:
            return cast(Path, self._assembled.folder.path)
        return cast(Path, locate(self.config.log_dir))

    def local_path(self, name: str) -> Path:
        """A path on the local disk for a file or folder of the run, even of one in a bucket."""
        return self._folder().mirror.local_path(name)

    def _folder(self) -> RunFolder:
        if self._run_folder is None or self._run_folder.path != self.log_dir:
            self._run_folder = RunFolder(self.log_dir)
        return self._run_folder

    def _set_up(self, ending: contextlib.ExitStack) -> Run:
        """Sets the callbacks up, until `ending` is closed."""
        run = self._run
        for callback in run.hooks.callbacks.values():
            self._attach(callback)
        self._is_set_up = True
        ending.callback(setattr, self, "_is_set_up", False)
        ending.callback(run.reader.close)
        ending.callback(run.evaluator.close)
        for key, callback in run.hooks.callbacks.items():
            ending.callback(callback.on_close)
            with run.learner.explaining_out_of_memory():
                run.hooks.call(key, "on_setup")
        lifecycle.check_stat_names(run)
        return run

    def _is_busy(self, callback: Callback) -> bool:
        other = getattr(callback, "trainer", self)
        return other is not self and isinstance(other, Trainer) and other._training

    def _attach(self, callback: Callback) -> None:
        """Takes a callback, perhaps from another trainer that has used it."""
        if (other := getattr(callback, "trainer", None)) is self:
            return
        if self._is_busy(callback):
            raise RuntimeError(
                f"Another trainer is training with this {callback.state_key}. Make a new one."
            )
        if snapshot.has_state_per_run(callback):
            state = callback.state_dict()
            initial = vars(callback).setdefault("_initial_state", copy.deepcopy(state))
            if isinstance(other, Trainer):
                other._parked[id(callback)] = state
                callback.load_state_dict(self._parked.pop(id(callback), copy.deepcopy(initial)))
        callback.trainer = self

    def _check_config(self) -> None:
        self._check(self.config)
        for name, read in self._read.items() if self._assembled else ():
            if name not in _MAY_CHANGE and _identity(getattr(self.config, name)) != _identity(read):
                raise RuntimeError(
                    f"config.{name} has changed since this trainer was first used, and only "
                    "max_epoch and max_steps may. Make a new trainer from the config."
                )

    @property
    def _run(self) -> Run:
        return self._built(to_train=False)

    def _built(self, to_train: bool) -> Run:
        if self._assembled is None:
            try:
                with self._log.collecting():
                    return self._assemble(to_train)
            except BaseException:
                self._assembled = None
                raise
        return self._assembled

    def _assemble(self, to_train: bool) -> Run:
        """Builds and checks everything, and loads the state. It writes nothing."""
        config = self.config
        self._check_config()
        read = {field.name: getattr(config, field.name) for field in dataclasses.fields(config)}
        self._read = {name: [*x] if isinstance(x, list) else x for name, x in read.items()}
        run = self._assembled = Run(config, self._layout, self._folder(), self._actions, to_train)
        for callback in run.hooks.callbacks.values():
            self._attach(callback)
        if run.start.checkpoint is not None:
            self._restored = snapshot.resume(run, run.start.checkpoint)
            run.saving.mark_saved()
        lifecycle.set_epoch_length(run, config.steps_per_epoch, config.max_steps is not None)
        if run.start.parent is not None:
            self._branching = Branching(run, run.start.parent)
        return run


def _identity(setting: Any) -> Any:
    """What tells one value of a config's field from another."""
    if isinstance(setting, list | tuple):
        return [_identity(item) for item in setting]
    return setting if isinstance(setting, str | int | float | Location) else id(setting)
