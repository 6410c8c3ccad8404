"""The callback protocol. Stock callbacks and users' callbacks have the same one."""

from collections.abc import Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

from ...model.context import Step
from ...model.state import Tree
from ..stats.stats import Record
from .callback_api import TrainerHandle
from .events import Event, Reporter

PHASES = ("evaluate", "act", "decide", "report", "save")


def listed(names: Sequence[str] | None) -> Sequence[str]:
    """The names in an attribute such as `provides`, where one may stand alone."""
    return [names] if isinstance(names, str) else names or ()


def secrets_of(callback: "Callback") -> list[str]:
    return [str(secret) for secret in listed(callback.secrets_to_withhold()) if secret]


class StopTraining(Exception):
    """Raise it in any hook to finish the run. The step's other hooks and saves still run.

    Its message is logged as the reason. The same command will not train the run further.

    Examples:
        >>> from flowtrain.callbacks import Callback
        >>> class StopWhenGood(Callback):
        ...     def trigger(self):
        ...         if self.trainer.monitors.get_latest("val-error") < 0.01:
        ...             raise StopTraining("the error is below 1%")
    """


class PauseTraining(Exception):
    """Raise it in any hook to save the run and return from `train`. The same command resumes.

    Its message is logged as the reason. The step's other hooks still run.

    Examples:
        >>> from flowtrain.callbacks import Callback
        >>> class PauseOnRequest(Callback):
        ...     def trigger(self):
        ...         if (self.trainer.log_dir / "please-pause").exists():
        ...             raise PauseTraining("a colleague needs the GPUs")
    """


class Callback:
    """Code that runs at points of the training loop. Subclass it and override any of the hooks.

    Attributes:
        trainer: The trainer, through which a callback reads and changes the run.
        phase: Each hook runs for the phases "evaluate", "act", "decide", "report" and "save" in
            turn, and in list order within one. A signal may cut `trainer.evaluate` short in the
            phase "evaluate", and the hook is then run again after the resume.
        provides: The stats and samples that it logs. Once every callback declares them, a misspelt
            name in another's `requires` is an error before step 1.
        requires: The stats that it reads.
        wrapped_callback: A callback that this one triggers in place of the epoch's end. The
            trainer runs all its other hooks.
        answers_eval: True if `flowtrain ctl eval` may trigger it. It must then only log stats.
        state_per_run: True if its `state_dict` is complete from `__init__` on. The state is then
            not loaded again after `before_train`, and each trainer that uses it has its own.
        shares_state_key: True if several instances may have one `state_key`, since it does no
            harm if they get one another's state. They take the saved ones in the list's order.
        runs_in_replay: True if a replay or a rerun must run it too, since it changes the weights or
            the data. It must then heed `trainer.may_send`, and write only in `trainer.log_dir`.
        not_saved: If it has no `state_dict`, checkpoints keep its attributes of plain data that
            have changed since `before_train`. Name here those that belong to one launch.
        validates_on: The dataflow that it scores the model on, for a resume to compare.

    Examples:
        >>> import optax
        >>> class WeightNorm(Callback):
        ...     provides = ["weight-norm"]
        ...
        ...     def trigger(self):
        ...         norm = optax.tree.norm(self.trainer.state.params)
        ...         self.trainer.monitors.put_scalar("weight-norm", norm)
        >>> WeightNorm().state_key
        'WeightNorm'
    """

    trainer: TrainerHandle
    phase: str = "act"
    provides: Sequence[str] | None = None
    requires: Sequence[str] = ()
    wrapped_callback: "Callback | None" = None
    answers_eval: bool = False
    state_per_run: bool = False
    shares_state_key: bool = False
    runs_in_replay: bool = False
    not_saved: Sequence[str] = ()
    validates_on: Any = None

    @cached_property
    def state_key(self) -> str:
        """Its key in checkpoints: by default its class's name.

        Set it to survive a rename, and to tell apart two callbacks of one class that have a state.
        """
        return type(self).__name__

    @property
    def global_step(self) -> int:
        """The number of finished updates."""
        return self.trainer.global_step

    @property
    def epoch_num(self) -> int:
        """The current epoch, from 1."""
        return self.trainer.epoch_num

    def on_setup(self) -> None:
        """Runs first in `train` and `evaluate`, before anything is written. Check things here."""

    def before_train(self) -> None:
        """Runs at each launch, a resume too, once the run's folder is ready."""

    def before_epoch(self) -> None:
        """Runs before an epoch's first step. A resume in mid-epoch does not repeat it."""

    def trigger_step(self, metrics: Mapping[str, float]) -> None:
        """Runs after each step, or after those that `next_trigger_step` asks for.

        Args:
            metrics: The step's logged values. Reading one waits for the device.
        """

    def next_trigger_step(self) -> float:
        """Returns the next step after which `trigger_step` must run, or `math.inf` for none.

        The steps in between can then be fused. It is asked again before each call to the devices.
        A callback with `requires` also sees any step at which another callback runs, since that
        one may log what it reads.

        A subclass that overrides `trigger_step` must define this again, or it gets every step.
        """
        return self.global_step + 1

    def after_epoch(self) -> None:
        """Runs after an epoch's last step, before any `trigger_epoch`."""

    def trigger_epoch(self) -> None:
        """Runs at the end of each epoch. By default it calls `trigger`."""
        self.trigger()

    def trigger(self) -> None:
        """Does the callback's work: after each epoch, or when a `PeriodicTrigger` says."""

    def after_train(self) -> None:
        """Runs when the run has finished or paused."""

    def on_error(self, error: BaseException) -> None:
        """Runs instead of `after_train` when an exception or a signal ends the run.

        Args:
            error: What `train` is about to raise.
        """

    def on_event(self, event: Event) -> None:
        """Hears of a restore, a divergence, an alert or a failed start.

        Args:
            event: What happened.
        """

    def on_close(self) -> None:
        """Runs last after each `on_setup`, however things ended. Release files and threads here."""

    def make_reporter(self, log_dir: Path) -> Reporter | None:
        """Returns a function that hears of what no hook can: that the run has hung or was killed.

        The function takes an `Event`. Another thread calls it, or the process of `flowtrain run
        --restarts`, so it must be picklable and cannot use the trainer. Only the chief is asked,
        and before `on_setup`.

        Args:
            log_dir: The run's folder.
        """
        return None

    def secrets_to_withhold(self) -> Sequence[str]:
        """Returns the addresses and tokens that it holds, which the run's record then leaves out.

        A setting that has one of them in it, or is a part of one, is not recorded in run.json.
        It is asked after `on_setup`.
        """
        return ()

    def planned_evaluations(self) -> Sequence[Mapping[str, Any]]:
        """Returns the arguments, by name, of each `trainer.evaluate(ds, ...)` that it will call.

        `accumulate="auto"` and `trainer.check` count their memory. The latter sets no callback up.
        """
        return ()

    def state_dict(self) -> Any:
        """Returns what must survive a restart: plain values, or trees of arrays.

        Without it, the attributes of plain data that have changed since `before_train` survive.
        """
        return None

    def load_state_dict(self, state: Any) -> None:
        """Takes the state back, at a resume or a rollback.

        At a resume it is called before `on_setup`, and again after `before_train`, so that
        starting values that you set in those do not overwrite it. `state_per_run` spares the
        second call.

        Args:
            state: What `state_dict` returned.
        """


class StepCallback(Callback):
    """A callback that looks inside the compiled step: at its batch, outputs and gradients.

    It cannot change the update. It does not make the loop wait, and steps stay fused.

    Attributes:
        every: It sees the steps that are multiples of this. Other steps pay nothing.

    Examples:
        >>> class HardestExample(StepCallback):
        ...     every = 10
        ...
        ...     def inside_step(self, step):
        ...         return step.batch["id"][step.values["loss"].argmax()]
        ...
        ...     def after_step(self, global_step, result):
        ...         print(f"At step {global_step}, example {result} was the hardest.")
        >>> HardestExample().after_step(10, 7)
        At step 10, example 7 was the hardest.
    """

    every: int = 1

    def inside_step(self, step: Step) -> Tree:
        """Returns arrays for `after_step`. It is traced: write it in JAX, as for one device.

        Args:
            step: The step's batch, outputs, values, gradients, updates and new parameters.
        """
        raise NotImplementedError(f"{type(self).__name__} must define inside_step(self, step).")

    def after_step(self, global_step: int, result: Tree) -> None:
        """Gets each result in order, a moment after its step.

        Training may be some steps ahead, but all results arrive before any trigger or checkpoint
        of a later step. Stats that you put here are logged at `global_step`.

        With several processes, it runs at different moments in each, so it must not use
        `trainer.params` or `trainer.predict`. `StopTraining` raised here takes effect some steps
        late. After a rollback, it sees the repeated steps again.

        Args:
            global_step: The step that the result is from.
            result: What `inside_step` returned, as NumPy arrays.
        """


class Monitor(Callback):
    """A callback that receives everything that is logged, in order and a moment after the fact.

    Subclass it to send stats somewhere of your own. With several processes, only the chief's
    monitors receive anything.

    Examples:
        >>> class PrintLoss(Monitor):
        ...     def process_scalars(self, records):
        ...         for record in records:
        ...             if "loss" in record.scalars:
        ...                 print(record.step, record.scalars["loss"])
        >>> PrintLoss().process_scalars([Record(1, 1, {"loss": 0.9}), Record(1, 1, {"acc": 0.4})])
        1 0.9
    """

    phase = "report"
    provides: Sequence[str] | None = ()

    def process_scalars(self, records: Sequence[Record]) -> None:
        """Receives logged numbers in bulk.

        Args:
            records: Those logged since the last call.
        """

    def process_image(self, name: str, step: int, image: Any) -> None:
        """Receives an image or a rendered figure.

        Args:
            name: Its name.
            step: The step that it was logged at.
            image: A uint8 array of shape (H, W, C).
        """

    def process_histogram(self, name: str, step: int, counts: Any, edges: Any) -> None:
        """Receives a histogram, in the form that `np.histogram` returns.

        Args:
            name: Its name.
            step: The step that it was logged at.
            counts: The number of values in each bin.
            edges: The bins' edges, one more than there are bins.
        """

    def process_text(self, name: str, step: int, text: str) -> None:
        """Receives a text.

        Args:
            name: Its name.
            step: The step that it was logged at.
            text: Plain text, with no markup.
        """
