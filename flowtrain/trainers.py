"""Trainers: they assemble a run from a config, and are what callbacks see of it."""

import contextlib
import dataclasses
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import jax

from .config import TrainConfig, check_config
from .dataflow.reader import Reader
from .device import processes
from .device.layout import Devices, Layout, Replicas
from .device.learner import Learner
from .device.sharding import Rules, Sharded
from .device.state import TrainState
from .model.desc import Forward
from .run import compile_cache, lifecycle, log
from .run.callback import Builtin
from .run.clock import Clock
from .run.consensus import Consensus
from .run.distributed import failing_together
from .run.hooks import Hooks
from .run.loop import Run
from .run.monitors import Monitors
from .run.signals import Signals
from .run.start import Start
from .storage.folder import LOG, RunFolder


class Trainer:
    """What all trainers offer. The config is read when the trainer is first used."""

    def __init__(self, config: TrainConfig, layout: Layout) -> None:
        if not isinstance(config, TrainConfig):
            raise TypeError(f"A trainer takes a TrainConfig, but got {config!r:.80}.")
        self.config = config
        self._layout = layout
        self._signals, self._log = Signals(), log.FileLog()
        self._assembled: Run | None = None
        self._start: Start | None = None  # until the first `train` has arranged the folder
        self._training = self._broken = False
        log.to_console(processes.is_chief())

    def train(self) -> None:
        """Starts or resumes the run in `log_dir`. Call it again after raising `max_epoch`."""
        if self._training or self._broken or self._signals.aborted:
            raise RuntimeError(
                "This trainer is training, or failed or was aborted while it did. Make a new "
                "one, which resumes from the last checkpoint if there is one."
            )
        check_config(self.config)
        self._refuse_edits()
        folder = self._assembled.folder if self._assembled else self._folder()
        lock = folder.locked() if processes.is_chief() else contextlib.nullcontext()
        with (
            self._signals.caught(),
            lock,
            self._log.collecting(),
            failing_together(folder.path),
            compile_cache.kept_in(folder.path),
            contextlib.ExitStack() as ending,
        ):
            try:
                run, start = self._with_callbacks(), self._start
                if run.is_chief:
                    run.folder.check_unchanged()
                if start is not None:
                    start.arrange_folder()
            except Exception as error:
                lifecycle.report_failed_start(self.config.callbacks, folder.path, error)
                raise
            self._start = None
            ending.callback(run.folder.note_newest)
            self._log.open(folder.path / LOG if run.is_chief else Path(os.devnull))
            run.clock.set_max_epoch(self.config.max_epoch)
            if lifecycle.says_finished(run):
                lifecycle.close(run)
                return
            self._training = True
            try:
                lifecycle.train(run, start.restored if start else None)
            except Exception:
                self._broken = True
                raise
            finally:
                self._training = False

    def evaluate(self) -> dict[str, float]:
        """Runs the validation callbacks on the current weights. Returns their stats, unlogged."""
        self._refuse_edits()
        run = self._with_callbacks()
        if self._start and not (self._start.restored or self.config.session_init):
            log.logger.warning(
                "These weights were neither trained nor restored from %s.", run.folder.path
            )
        try:
            return run.evaluate()
        finally:
            if not self._training:
                lifecycle.close(run)

    def predict(self, batch: Any, fn: Forward | None = None) -> Any:
        """NumPy outputs of `forward`, or of `fn(net, batch, ctx)`, with the live weights."""
        learner = self._run.learner
        self._run.timer.wait_for(learner.state.step)
        return learner.inference(fn)(learner.state, batch)[0]

    @property
    def global_step(self) -> int:
        """The number of finished updates."""
        return self._run.clock.step

    @property
    def epoch_num(self) -> int:
        """The current epoch, from 1; before the first, 0."""
        return self._run.clock.epoch

    @property
    def state(self) -> TrainState:
        """The live `params`, `model_state` and `opt_state`, which the next step consumes."""
        return self._run.learner.state

    @property
    def params(self) -> Any:
        """A NumPy copy of the parameters, safe to keep and change. Assign it to use it."""
        self._run.timer.wait_for(self.state.step)
        return jax.tree.map(processes.to_host, self.state.params)

    @params.setter
    def params(self, params: Any) -> None:
        self._run.learner.assign_params(params)

    @property
    def monitors(self) -> Monitors:
        """Where to log stats and read them."""
        return self._run.monitors

    def _folder(self) -> RunFolder:
        return RunFolder(Path(self.config.log_dir).expanduser().absolute())

    def _refuse_edits(self) -> None:
        for name, read in self._read.items() if self._assembled else ():
            if name != "max_epoch" and _marks(getattr(self.config, name)) != _marks(read):
                raise RuntimeError(
                    f"config.{name} has changed since this trainer was first used, and only "
                    "max_epoch may. Make a new trainer from the config."
                )

    def _with_callbacks(self) -> Run:
        """The run, with its callbacks taken back from any other trainer that has used them."""
        run = self._run
        if any(callback.trainer is not self for callback in run.hooks.everyone.values()):
            self._attach_callbacks(run)
            for callback in run.hooks.of_type(Builtin):
                callback._prepare()
        return run

    def _attach_callbacks(self, run: Run) -> None:
        for name, callback in run.hooks.everyone.items():
            if (other := getattr(callback, "trainer", self)) is not self and other._training:
                raise RuntimeError(f"Another trainer is training with this {name}. Make a new one.")
            if isinstance(callback, Builtin):
                callback._attach(run)
            callback.trainer = self

    @property
    def _run(self) -> Run:
        if self._assembled is None:
            try:
                with self._log.collecting():
                    return self._assemble()
            except BaseException:
                self._assembled = None
                raise
        return self._assembled

    def _assemble(self) -> Run:
        """Builds and checks everything, and loads the state. It writes nothing."""
        config = self.config
        check_config(config)
        read = {field.name: getattr(config, field.name) for field in dataclasses.fields(config)}
        self._read = {name: [*x] if isinstance(x, list) else x for name, x in read.items()}
        clock = Clock(config.max_epoch)
        callbacks = [*config.callbacks, *config.default_callbacks]
        hooks = Hooks(callbacks, clock, Consensus(clock, self._signals))
        reader = Reader(config.dataflow, int(config.seed), self._layout.share)
        learner = Learner(config, self._layout, reader.first_batch(training=True))
        run = self._assembled = Run(learner, reader, hooks, self._folder())
        self._attach_callbacks(run)
        self._start = Start(run, config.session_init, config.resume)
        with contextlib.closing(reader):
            lifecycle.set_epoch_length(
                run, config.steps_per_epoch, self._start.restored is not None
            )
        lifecycle.prepare_callbacks(run)
        return run


def _marks(setting: Any) -> Any:
    """What tells one value of a config's field from another."""
    if isinstance(setting, list | tuple):
        return [_marks(item) for item in setting]
    return setting if isinstance(setting, str | int | float | Path) else id(setting)


class SyncMultiDeviceTrainer(Trainer):
    """Synchronous data parallelism: a replica on each device, and gradients averaged.

    `devices` is a count or a list, by default all. BatchNorm and dropout are per device, and
    collectives over the axis "batch" work in `forward` and `loss`.
    """

    def __init__(self, config: TrainConfig, devices: Devices = None) -> None:
        super().__init__(config, Replicas(devices))


class ShardedTrainer(Trainer):
    """Runs the model as if on one device, split over a mesh with axes "data", "fsdp" and "tensor".

    The devices that `fsdp` and `tensor` leave over are data parallel. A parameter is split by the
    first of the `rules`, (pattern, PartitionSpec) pairs, that is found in its path; else by its
    Flax annotation; else by its shape. `axis_names` maps other names to the mesh's, or to None.
    """

    def __init__(
        self,
        config: TrainConfig,
        devices: Devices = None,
        *,
        fsdp: int = 1,
        tensor: int = 1,
        rules: Rules = (),
        axis_names: Mapping[str, str | None] | None = None,
    ) -> None:
        super().__init__(config, Sharded(devices, fsdp, tensor, rules, axis_names or {}))
