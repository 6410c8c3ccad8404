"""What a callback can do with its trainer."""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import jax
import numpy as np

from ..._util.checks import whole_number
from ..._util.log import logger
from ...learner.freezing import Freezing
from ...learner.learner import Learner
from ...model.context import Forward
from ...model.state import Batch, Params, TrainState
from ...parallel import processes
from ...parallel.live_state import LiveState
from ...rundir.folder import RunFolder
from ...step.optimizers import hyperparams
from ...weights.restore import ParamRestore
from ..actions import Actions, RollBack, Save, SetHyperparam
from ..control import Control, check_stall_seconds
from ..progress import Progress
from ..saving import Checkpoints
from ..stats.monitors import Monitors
from ..stats.stats import Stats
from ..timer import Timer, Timings
from .events import Event


class RunStatus(NamedTuple):
    """How far a run has come, at one moment. A trainer has it as `progress`.

    Attributes:
        steps_per_epoch: The length of an epoch.
        steps_left_in_epoch: It is 0 in the hooks that follow an epoch's last step.
        epochs_done: The number of finished epochs.
        max_epoch: The last epoch, or None.
        last_step: The step at which `max_epoch` or `max_steps` will end the run, or None.
        rollbacks: How often the run has been rolled back, in all its launches.
        end_reason: Once this launch is ending normally, why.
        finished: True if the run is over, and not only paused.
        clock: Seconds since an arbitrary moment. Decide by it, and not by `time.time()`, since it
            is the same in every process.
        steps_per_second: The speed of this launch, or None at its very start.
        seconds_left: An estimate of the time to `last_step`, or None.
        heartbeats: A count that grows with every call, hook and validation batch.
    """

    steps_per_epoch: int
    steps_left_in_epoch: int
    epochs_done: int
    max_epoch: int | None
    last_step: int | None
    rollbacks: int
    end_reason: str | None
    finished: bool
    clock: float
    steps_per_second: float | None
    seconds_left: float | None
    heartbeats: int


class Hyperparams(Mapping[str, float]):
    """The values of `tracked` and `optax.inject_hyperparams`. A trainer has it as `hyperparams`.

    Assigning to one takes effect at the next step, with no recompiling. With several processes, an
    assignment in one takes effect in all when they next compare their actions, which is at once
    after a step's or an epoch's hooks. Reading a value waits for the devices.
    """

    def __init__(self, live: LiveState, actions: Actions) -> None:
        self._live, self._actions = live, actions

    def __getitem__(self, name: str) -> float:
        live = hyperparams.lookup(self._live.local_opt_state, name).value
        queued = [one.value for one in self._actions.waiting(SetHyperparam) if one.name == name]
        return float(np.asarray(queued[-1], live.dtype) if queued else live)

    def __setitem__(self, name: str, value: float) -> None:
        if not hasattr(value, "__float__") or not math.isfinite(value):
            raise ValueError(f"{name} cannot be set to {value!r}, which is not a finite number.")
        self.check(name)
        self._actions.put(SetHyperparam(name, float(value)))

    def __iter__(self) -> Iterator[str]:
        return iter(hyperparams.find(self._live.local_opt_state))

    def __len__(self) -> int:
        return len(hyperparams.find(self._live.local_opt_state))

    def check(self, name: str) -> None:
        """Raises a ValueError that names the fix if a value cannot be set. Use it in `on_setup`.

        Args:
            name: The hyperparameter's name.
        """
        hyperparams.settable(self._live.local_opt_state, name)


class Parts(Protocol):
    """What callbacks reach of a `Run`."""

    folder: RunFolder
    learner: Learner
    freezing: Freezing
    progress: Progress
    actions: Actions
    timer: Timer
    stats: Stats
    monitors: Monitors
    hyperparams: Hyperparams
    checkpoints: Checkpoints
    control: Control

    def emit(self, event: Event) -> None: ...

    def report_divergence(self, step: int, problem: str) -> None: ...


class TrainerHandle(ABC):
    """The members of a trainer that callbacks use to read and change the run."""

    config: Any

    @property
    @abstractmethod
    def _run(self) -> Parts: ...

    @abstractmethod
    def _evaluate(
        self, ds: Any, inferencers: Any, weights: Any, **options: Any
    ) -> dict[str, float]: ...

    @abstractmethod
    def _predict(
        self, batch: Batch, fn: Forward | None, averaged: bool, seed: int | None
    ) -> Any: ...

    @abstractmethod
    def _module(self, averaged: bool) -> Any: ...

    def evaluate(
        self,
        ds: Any = None,
        inferencers: Any = None,
        weights: ParamRestore | None = None,
        *,
        fn: Forward | None = None,
        averaged: bool = True,
        prefix: str = "validation",
        trial: bool = False,
        carry: bool = False,
    ) -> dict[str, float]:
        """Scores the model on every example of a dataflow. Returns the stats without logging them.

        With no `ds`, it triggers the config's own validation callbacks.

        Args:
            ds: Batches, of which pass 0 is used.
            inferencers: They compute the stats.
            weights: Weights to score in place of the live ones. They are not kept. Their own
                `averaged` applies, and `ctx.step` and `ctx.frozen` stay as they are.
            fn: `fn(net, batch, ctx)` replaces the model's `forward`. For a `StepModel`, it has
                the arguments of `eval_step` and replaces that.
            averaged: Uses the evaluation weights, such as the moving average. If False, uses the
                trained weights themselves.
            prefix: What the stock inferencers put in front of their stats' names.
            trial: Runs only the first batch, to find mistakes and learn the stats' names. If a stat
                is undefined on so little, it runs them all.
            carry: Has `update_extra` carry `PerExample` state from each batch to the next, in
                place of starting it afresh for each.
        """
        return self._evaluate(
            ds,
            inferencers,
            weights,
            fn=fn,
            averaged=averaged,
            prefix=prefix,
            trial=trial,
            carry=carry,
        )

    def predict(
        self,
        batch: Batch,
        fn: Forward | None = None,
        averaged: bool = False,
        *,
        seed: int | None = None,
    ) -> Any:
        """Runs the model on a batch of any size, in evaluation mode. Returns NumPy outputs.

        Without a seed, each call draws afresh: from the run's seed, the step, the calling hook and
        the call's number in that hook. So neither a resume nor another callback changes the draws.
        `on_setup` and `before_train` draw the same in every launch. Two callbacks of one class draw
        alike, unless you give each its own `state_key`.

        Args:
            batch: It needs no labels.
            fn: `fn(net, batch, ctx)` replaces the model's `forward`. For a `StepModel`, it has
                the arguments of `eval_step` and replaces that.
            averaged: Uses the evaluation weights, such as the moving average, not the live ones.
            seed: Decides the random draws alone. They are a `Predictor`'s with that seed too.
        """
        return self._predict(batch, fn, averaged, seed)

    def module(self, averaged: bool = True) -> Any:
        """A copy of the trained network in its library's own form, and in evaluation mode.

        That is a PyTorch module on the CPU and in float32, an NNX module, or a Linen module that is
        bound to its variables. Of a `FunctionalModel` it is the `params`, such as an Equinox
        module, or `(params, state)` if it has state. Every process of a job must call this.

        Args:
            averaged: Uses the weights that validation does, such as the moving average. If False,
                uses the trained weights themselves.
        """
        return self._module(averaged)

    @property
    def global_step(self) -> int:
        """The number of finished updates."""
        return self._run.progress.step

    @property
    def epoch_num(self) -> int:
        """The current epoch, from 1. Before the first it is 0."""
        return self._run.progress.epoch

    @property
    def progress(self) -> RunStatus:
        """The run's limits, speed and time left. Any thread may read it."""
        run = self._run
        progress, rate = run.progress, run.timer.steps_per_second()
        return RunStatus(
            steps_per_epoch=progress.steps_per_epoch,
            steps_left_in_epoch=progress.epoch_end - progress.step,
            epochs_done=progress.epochs_done,
            max_epoch=progress.max_epoch,
            last_step=progress.last_step,
            rollbacks=len(progress.journal["skips"]),
            end_reason=progress.end_reason,
            finished=progress.finish_reason is not None,
            clock=run.actions.now(),
            steps_per_second=rate,
            seconds_left=progress.seconds_left(rate),
            heartbeats=run.timer.heartbeats,
        )

    @property
    def timings(self) -> Timings:
        """Where the time has gone in this launch."""
        return self._run.timer.timings()

    @property
    def flops(self) -> float:
        """The floating-point operations of the steps in `timings`, on all devices together.

        They are those of matrix products and convolutions, with any that `remat` repeats.
        """
        return self._run.timer.flops()

    @property
    def state(self) -> Any:
        """The live `TrainState`, or a `StepModel`'s state in its own type.

        The next step reuses the memory of its arrays, so copy what you want to keep.
        """
        return self._run.learner.trainable.users_state(self.arrays)

    @property
    def arrays(self) -> TrainState:
        """The same live arrays as a `TrainState`, for a callback that must suit any model.

        Of a `StepModel`, `params` has the weights, `model_state` its other floating-point arrays,
        and `opt_state` its optimizer's arrays, counters and keys.
        """
        return self._run.learner.state

    @property
    def params(self) -> Params:
        """A NumPy copy of the parameters, safe to keep and change. Assign it to use it."""
        self._run.timer.wait_for(self.arrays.step)
        return jax.tree.map(processes.to_host, self.arrays.params)

    @params.setter
    def params(self, params: Params) -> None:
        self._run.learner.live.assign_params(params)

    @property
    def frozen(self) -> frozenset[str]:
        """The paths of the parameters that are not being trained."""
        return self._run.freezing.frozen

    def unfreeze(self, patterns: str | Sequence[str], *, trial: bool = False) -> frozenset[str]:
        """Trains some frozen parameters from the next step on, for which the step compiles again.

        Checkpoints record it, and a rollback to an earlier step undoes it. With several processes,
        all must call it in the same hook.

        Args:
            patterns: Regular expressions, each found in some path that the config's `freeze` has.
            trial: Only checks the patterns, and changes nothing. Use it in `on_setup`.

        Returns:
            The paths that they match and that were still frozen.
        """
        freezing = self._run.freezing
        names = freezing.matching(patterns)
        if names and not trial:
            self._run.stats.flush()  # a StepCallback's results are of the step as it was
            freezing.set_frozen(freezing.frozen - names)
        return names

    @property
    def batch_size(self) -> int:
        """The number of examples in the first training batch, over all devices.

        Where a batch's fields differ in length, it is the length of the largest.
        """
        return self._run.learner.batch_size

    @property
    def monitors(self) -> Monitors:
        """Where to log stats and read them."""
        return self._run.monitors

    @property
    def hyperparams(self) -> Hyperparams:
        """The optimizer's values, by name: `trainer.hyperparams["learning_rate"] *= 0.5`."""
        return self._run.hyperparams

    @property
    def checkpoints(self) -> Checkpoints:
        """Retention, and best checkpoints."""
        return self._run.checkpoints

    @property
    @abstractmethod
    def log_dir(self) -> Path:
        """The run's folder, as an absolute path.

        For a run in a bucket it only resembles a `Path`: it has `/`, `name`, `exists`, `glob`,
        `read_text`, `write_bytes` and the like, but no library can open it. See `local_path`.
        """

    @abstractmethod
    def local_path(self, name: str) -> Path:
        """A path on the local disk for a file or folder of the run. Its parent exists.

        It is `log_dir / name`, unless the run is in a bucket. Then it is a copy of that, which is
        uploaded every few seconds, before each checkpoint and at the end. Ask for it again in each
        `train`, and write to one name from one process only.

        Deleting the local file does not delete it from the bucket.

        Args:
            name: A path relative to `log_dir`, such as "samples/step-100.png".
        """

    @property
    def is_chief(self) -> bool:
        """True in the one process that should write files."""
        return processes.is_chief()

    @property
    @abstractmethod
    def may_send(self) -> bool:
        """Like `is_chief`, but false in a rerun and under `flowtrain check --run`."""

    def request_save(self) -> None:
        """Asks for a checkpoint, which is taken once all hooks of this step have run."""
        self._run.actions.put(Save())

    def request_rollback(self, step: int, skip_batches: int = 0, reason: str = "") -> None:
        """Asks to go back to a checkpoint from before a bad step, and to train on from there.

        Hyperparameters go back too, so assign new ones when the "rollback" event arrives.

        Args:
            step: The bad step.
            skip_batches: How many batches to leave out this time, up to and including its batch.
            reason: A sentence for the log and the alert.
        """
        whole_number("skip_batches", skip_batches, minimum=0)
        self._run.actions.put(RollBack(int(step), int(skip_batches), reason))

    def report_divergence(self, step: int, problem: str) -> None:
        """Sends a "divergence" event, and raises `FloatingPointError` if nobody asks to roll back.

        Args:
            step: The step at which training went wrong.
            problem: A sentence that says what is wrong.
        """
        self._run.report_divergence(step, problem)

    def alert(self, text: str) -> None:
        """Logs a warning and sends an "alert" event, which a `SendStat` passes on to your phone.

        Args:
            text: The message.
        """
        logger.warning("%s", text)
        self._run.emit(Event("alert", self.global_step, text))

    def set_status(self, text: str) -> None:
        """Sets the line that `flowtrain status` shows under a live run's headline.

        Args:
            text: The line.
        """
        self._run.control.note = text

    def set_stall_seconds(self, seconds: float | None) -> None:
        """Replaces the config's `stall_seconds`.

        Args:
            seconds: How long with no progress is a stall, or None for never.
        """
        check_stall_seconds(seconds)
        self._run.control.stall_seconds = seconds

    def send_command(self, command: str) -> None:
        """Sends the run a command, as `flowtrain ctl` does. Any thread may call it.

        Args:
            command: "save", "eval", "stop" or "set name=value".
        """
        self._run.control.mailbox.post(command)
