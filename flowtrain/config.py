"""The declaration of a run."""

import math
import numbers
import os
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from flowtrain._util.checks import check_seed, choices, whole_number

from .callbacks import (
    Callback,
    JSONWriter,
    NaNCheck,
    ParamTable,
    ProgressBar,
    SampleWriter,
    TFEventWriter,
    Verdict,
)
from .loop.control import check_stall_seconds
from .model.precision import PRECISIONS
from .model.step_model import Model, StepModel, check_model
from .rundir.storage.locations import AnyPath, locate
from .weights.restore import Branch, ParamRestore, SaverRestore, check_session_init

# The fields that change a step from the inside, each with its default and with what to do instead.
_INSIDE_THE_STEP = {
    "accumulate": (1, "Wrap your optimizer in optax.MultiSteps"),
    "precision": ("fp32", "Set your layers' dtype"),
    "remat": (False, "Use jax.checkpoint in your model"),
    "freeze": ((), "Use optax.selective_transform"),
    "freeze_batch_norm": (False, "Set those layers' mode yourself"),
    "ema_decay": (None, "Keep the average in your state"),
    "log_grad_norm": (False, "Return the norm among your metrics"),
}


def _default_callbacks() -> list[Callback]:
    files = [JSONWriter(), SampleWriter(), TFEventWriter()]
    return [ParamTable(), ProgressBar(), Verdict(), *files, NaNCheck()]


def _default_log_dir() -> Path | None:
    """None where there is no script, as in a notebook."""
    script = Path(sys.argv[0] if sys.argv else "")
    # IPython and Colab are started by a script too, but one that is not their `__main__`.
    is_shell = hasattr(sys, "ps1") and not hasattr(sys.modules["__main__"], "__file__")
    is_script = script.is_file() and script.stem != "ipykernel_launcher" and not is_shell
    return Path("train_log", script.stem) if is_script else None


@dataclass(kw_only=True, slots=True)
class TrainConfig:
    """What to train, on what, and what to do along the way.

    With a 16-bit `precision`, Flax's layers compute in that type unless you gave them a `dtype`,
    and `loss` gets float32 outputs. A recurrent cell keeps its carry's dtype. The fp16 loss scale
    starts at 2^15, doubles after 2,000 good steps, and is halved when a gradient overflows.

    With `ema_decay`, BatchNorm's statistics stay those of the trained weights, and assigning
    `trainer.params` does not change the average.

    Steps are not fused by default on a GPU, or if they have a `while` loop, a host callback or, on
    a CPU, a convolution. The last bits of fused steps may differ from those of `steps_per_call=1`.

    `deterministic` covers the programs that the trainer compiles: for the first weights, the step,
    validation and `predict`. It does not cover a `Predictor`, or what a callback computes itself.

    A bucket's server must support conditional writes, or two launches that start at the same moment
    may both begin. A mounted bucket must be able to append to a file and to rename one; if it
    cannot, use the URL. In a bucket, frozen weights are copied into each checkpoint. If you copy a
    live run from a bucket, copy its `.unfinished-*` marks too.

    Args:
        model: A `ModelDesc`, or a `StepModel` for a step of your own.
        dataflow: The training batches: a dataflow, a PyTorch DataLoader or any other iterable.
        callbacks: Savers, validation, notifications and your own.
        default_callbacks: The parameter table, progress, the verdict, stats.jsonl, samples,
            TensorBoard and the NaN check, unless replaced.
        max_epoch: The last epoch. With no limit, the run goes on until it is stopped.
        max_steps: The last step. Whichever of the two limits comes first ends the run.
        steps_per_epoch: By default, the training batches in one pass of the dataflow.
        log_dir: The run's folder, on a disk, s3:// or gs://; by default `train_log/<script>`. In a
            notebook the default is None, and each trainer gets a new folder: `trainer.log_dir`.
        seed: Decides the initial weights, the data's order and every random draw.
        session_init: A `SaverRestore`, `Branch` or `ParamRestore` to begin from.
        resume: Whether to go on from a checkpoint in `log_dir`. If not, the old run is moved aside.
            With "anyway", it goes on although the experiment has changed.
        freeze: Regular expressions. Parameters in whose path one is found are not trained.
        freeze_batch_norm: If True, a BatchNorm layer whose parameters are frozen also uses its
            running statistics in training, and leaves them as they are. Regular expressions hold
            the layers in whose path one is found, frozen or not.
        ema_decay: If set, a moving average of the weights is kept, validated and exported.
        accumulate: Splits each batch into this many micro-batches, inside one step. "auto" takes
            the fewest that fit the device's memory, and a resume on the same devices keeps them.
        device_memory: The gigabytes of one device, for "auto" and `check`. Of a GPU's, JAX takes
            75% by default. If None, the device is asked.
        precision: "fp32", "bf16", or "fp16" with dynamic loss scaling. Weights stay float32.
        remat: Whether to recompute activations for the gradient, block by block. A `jax.checkpoint`
            policy says what each block keeps.
        log_grad_norm: Whether to log the gradient's norm at each step.
        steps_per_call: The most steps in one call to the devices. By default it suits the model.
        record_source: Whether to copy the script and the git diff into the run, as they are.
        deterministic: Whether a GPU must use kernels that give the same bits in every run.
        stall_seconds: A run in which nothing has moved for so long is saved, and ends with an
            error. None lets it wait for ever.

    Examples:
        >>> from flowtrain import ModelDesc
        >>> from flowtrain.callbacks import ModelSaver
        >>> from flowtrain.dataflow import BatchData, DataFromArrays
        >>> data = BatchData(DataFromArrays({"x": [0.0, 1.0, 2.0, 3.0]}), 2)
        >>> config = TrainConfig(
        ...     model=ModelDesc(), dataflow=data, callbacks=[ModelSaver()], max_steps=1000
        ... )
        >>> config.max_steps, config.resume
        (1000, True)
    """

    model: Model
    dataflow: Any
    callbacks: list[Callback] = field(default_factory=list)
    default_callbacks: list[Callback] = field(default_factory=_default_callbacks)
    max_epoch: int | None = None
    steps_per_epoch: int | None = None
    log_dir: AnyPath | None = field(default_factory=_default_log_dir)
    seed: int = 0
    session_init: SaverRestore | Branch | ParamRestore | None = None
    resume: bool | Literal["anyway"] = True
    freeze: str | Sequence[str] = ()
    ema_decay: float | None = None
    accumulate: int | Literal["auto"] = 1
    precision: str = "fp32"
    remat: bool | Callable[..., Any] = False
    log_grad_norm: bool = False
    steps_per_call: int | None = None
    max_steps: int | None = None
    freeze_batch_norm: bool | str | Sequence[str] = False
    record_source: bool = False
    deterministic: bool = False
    stall_seconds: float | None = 1800
    device_memory: float | None = None

    def __post_init__(self) -> None:
        check_config(self)


def check_config(config: TrainConfig) -> None:
    check_model(config.model)
    check_session_init(config.session_init)
    for name in ("max_epoch", "max_steps", "steps_per_epoch", "steps_per_call"):
        if getattr(config, name) is not None:
            whole_number(name, getattr(config, name))
    check_seed(config.seed)
    for name in ("callbacks", "default_callbacks"):
        if not isinstance(getattr(config, name), list | tuple):
            raise TypeError(f"{name} must be a list, such as [ModelSaver()], or [] for none.")
    if isinstance(config.log_dir, str | os.PathLike):
        locate(config.log_dir, "Set log_dir to a folder on a disk, or to one on s3:// or gs://.")
    elif config.log_dir is not None or _default_log_dir():  # a script must find its run again
        raise TypeError(f"log_dir must be a path or a bucket's URL, but it is {config.log_dir!r}.")
    if not isinstance(config.resume, bool) and config.resume != "anyway":
        raise TypeError(
            f'resume must be True, False or "anyway", but it is {config.resume!r}. To go on from '
            "another folder, use session_init=SaverRestore(path)."
        )
    if config.ema_decay is not None and not 0 < config.ema_decay < 1:
        raise ValueError(f"ema_decay must lie between 0 and 1, but it is {config.ema_decay}.")
    if config.accumulate != "auto":
        whole_number('accumulate, unless it is "auto",', config.accumulate)
    if (gigabytes := config.device_memory) is not None and (
        isinstance(gigabytes, bool)
        or not (isinstance(gigabytes, numbers.Real) and 0 < gigabytes < math.inf)
    ):
        raise ValueError(f"device_memory must be in gigabytes, such as 80, not {gigabytes!r}.")
    if not isinstance(config.deterministic, bool):
        raise TypeError(f"deterministic must be True or False, not {config.deterministic!r}.")
    check_stall_seconds(config.stall_seconds)
    if config.precision not in PRECISIONS:
        raise ValueError(
            f"There is no precision {config.precision!r}. {choices(config.precision, PRECISIONS)}"
        )
    if not (isinstance(config.remat, bool) or callable(config.remat)):
        raise TypeError(f"remat must be True, False or a checkpoint policy, not {config.remat!r}.")
    for name, (default, fix) in _INSIDE_THE_STEP.items():
        if isinstance(config.model, StepModel) and (getattr(config, name) or default) != default:
            raise ValueError(
                f"A StepModel cannot have {name}={getattr(config, name)!r}, since flowtrain does "
                f"not look inside its train_step. {fix}, or describe the model with a ModelDesc."
            )
