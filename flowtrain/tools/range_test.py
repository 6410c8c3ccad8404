"""The learning-rate range test: a short run whose rate grows until the loss diverges."""

import copy
import dataclasses
import math
import os
import statistics
import tempfile
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import optax

from .._util.checks import optional_import, whole_number
from .._util.log import logger
from .._util.trees import named, nodes_of
from ..base_trainer import BaseTrainer
from ..callbacks import Callback
from ..config import TrainConfig
from ..dataflow.iterables import check_rereadable
from ..loop.hooks.callback import StopTraining
from ..model.desc import ModelDesc
from ..model.step_model import Model
from ..parallel import processes
from ..parallel.layout import Replicas
from ..weights.restore import Branch, ParamRestore, SaverRestore

_BASELINE_STEPS = 10
_SCHEDULES = optax.ScaleByScheduleState, optax.contrib.ReduceLROnPlateauState
_FIX = """Pass a function from a constant rate to your optimizer, with nothing injected:

    find_learning_rate(config, optax.adam)
    find_learning_rate(config, lambda rate: optax.sgd(rate, momentum=0.9))
    find_learning_rate(config, lambda rate: {"head": optax.adam(rate), "": optax.adam(rate / 10)})

With a schedule, use the suggestion as its peak."""


class RangeTest(NamedTuple):
    """What `find_learning_rate` returns.

    Attributes:
        suggestion: A tenth of the rate at which the smoothed loss begins to climb again, and at
            most the rate at which it is lowest. It is None if the loss never clearly fell.
        rates: The rates that were tried, one for each step.
        losses: The training loss after the step at each rate, on the next batch.
    """

    suggestion: float | None
    rates: list[float]
    losses: list[float]

    def __repr__(self) -> str:
        return f"RangeTest(suggestion={self.suggestion}, from {len(self.rates)} rates)"

    def plot(self, path: str | os.PathLike[str] | None = None) -> Any:
        """Draws the loss against the rate, and returns the figure. It needs the "plot" extra.

        Args:
            path: A file to save it to, such as "rates.png".
        """
        figure = optional_import("matplotlib.figure", "plot").Figure((6, 3.8), layout="constrained")
        axes, smooth = figure.add_subplot(), _smoothed(self.losses)
        axes.plot(self.rates, self.losses, color="C0", alpha=0.3, linewidth=1, label="each step")
        axes.plot(self.rates, smooth, color="C0", linewidth=1.8, label="smoothed")
        if self.suggestion is not None:
            label = f"suggestion: {self.suggestion:g}"
            axes.axvline(self.suggestion, color="C1", linestyle="--", label=label)
            # The loss of a diverging run would flatten all the rest.
            high, low = max(self.losses[:_BASELINE_STEPS]), min(self.losses)
            axes.set_ylim(low - (high - low) / 10, high + (high - low) / 2)
        axes.set(xscale="log", xlabel="learning rate", ylabel="training loss")
        axes.grid(alpha=0.25)
        axes.spines[["top", "right"]].set_visible(False)
        axes.legend(loc="lower left")
        if path is not None:
            Path(path).parent.mkdir(parents=True, exist_ok=True)
            figure.savefig(path, dpi=120)
        return figure


def find_learning_rate(
    config: TrainConfig,
    optimizer: Callable[[Any], Any] | None = None,
    *,
    lowest: float = 1e-7,
    highest: float = 100.0,
    steps: int = 200,
    trainer: Callable[[TrainConfig], Any] | None = None,
) -> RangeTest:
    """Trains for a few steps at a growing rate, until the loss diverges, and suggests a rate.

    It starts from the initial weights or from those of `session_init`. It runs none of the
    config's callbacks, and neither reads nor writes its `log_dir`.

    Args:
        config: What you are going to train.
        optimizer: A function from a rate to an optimizer, such as `optax.adam`. It is needed unless
            the model's optimizer has one constant rate, as in `tracked(optax.adam, 1e-3)`.
        lowest: The first rate.
        highest: The last rate, if the loss has not diverged before.
        steps: How many rates lie in that range, evenly spaced on a log scale.
        trainer: Makes the trainer, as `lambda config: ShardedTrainer(config, fsdp=8)` does. By
            default, all devices train as under `SyncMultiDeviceTrainer`.

    Examples:
        >>> from flowtrain import FunctionalModel
        >>> model = FunctionalModel(
        ...     {"w": 1.0},
        ...     lambda params, batch, ctx: params["w"] * batch,
        ...     lambda outputs, batch, ctx: {"loss": outputs**2},
        ...     optax.sgd(1e-3),
        ... )
        >>> config = TrainConfig(model=model, dataflow=[np.ones(8)])
        >>> result = find_learning_rate(config, optax.sgd)  # doctest: +ELLIPSIS
        Batches of 8 on ...
        >>> 0.2 < result.suggestion < 0.6  # here 0.5 is best, and a rate above 1 diverges
        True
    """
    if not isinstance(config, TrainConfig):
        raise TypeError(f"find_learning_rate takes a TrainConfig, but got {config!r:.80}.")
    if not 0 < lowest < highest < math.inf:
        raise ValueError(f"It needs 0 < lowest < highest, but they are {lowest} and {highest}.")
    check_rereadable(config.dataflow, "Training after a range test")
    rates = np.geomspace(lowest, highest, whole_number("steps", steps, minimum=30)).tolist()
    model = config.model if optimizer is None else _with(config.model, optimizer)
    groups = optimizer and isinstance(model, ModelDesc) and model.optimizer()
    ramp, start = _Ramp(rates, len(groups) if isinstance(groups, dict) else 1), config.session_init
    if isinstance(start, SaverRestore | Branch):  # their steps and rates would come along
        start = ParamRestore(start.path, averaged=False)
    with tempfile.TemporaryDirectory() as folder:
        ramped = dataclasses.replace(
            config,
            model=model,
            callbacks=[ramp],
            default_callbacks=[],
            session_init=start,
            log_dir=processes.gather(folder)[0],  # only the chief writes there
            max_epoch=None,
            max_steps=steps + 1,
            steps_per_epoch=steps + 1,
        )
        (trainer(ramped) if trainer else BaseTrainer(ramped, Replicas(None))).train()
    losses = ramp.losses[1:]  # a step's loss is from before its update
    return RangeTest(_suggestion(rates, losses, ramp.has_diverged), rates[: len(losses)], losses)


def _with(model: Model, make: Callable[[Any], Any]) -> ModelDesc:
    """A copy of the model whose optimizer is `make`'s, with the rate injected."""
    if not isinstance(model, ModelDesc):
        raise TypeError(
            "A StepModel's optimizer is in its state, and cannot be replaced. Build it with "
            "a constant rate, as in tracked(optax.adam, 1e-3), and leave optimizer out here."
        )
    if not callable(make):
        raise TypeError(f"optimizer is {type(make).__name__}, not a function from a rate. {_FIX}")

    def injected(part: Callable[[Any], Any]) -> Any:
        factory = optax.inject_hyperparams(
            lambda learning_rate: part(learning_rate), hyperparam_dtype=np.float32
        )
        return factory(learning_rate=1.0)

    if isinstance(made := make(1.0), Mapping):
        optimizer = {key: injected(lambda rate, key=key: make(rate)[key]) for key in made}  # type: ignore[misc]
    else:
        optimizer = injected(make)
    model = copy.copy(model)
    object.__setattr__(model, "optimizer", lambda: optimizer)  # it may be a frozen dataclass
    return model


class _Ramp(Callback):
    """Sets the next rate after each step, and ends the run once the loss has diverged."""

    provides = ()

    def __init__(self, rates: list[float], groups: int) -> None:
        self._rates, self._groups = rates, groups
        self.losses: list[float] = []
        self.has_diverged = False

    def on_setup(self) -> None:
        names = [name for name in self.trainer.hyperparams if name.endswith("learning_rate")]
        state = self.trainer.arrays.opt_state
        paths = list(named(state))
        if nodes_of(state, _SCHEDULES) or any("hyperparams_states/" in path for path in paths):
            raise ValueError(f"The optimizer has a schedule, which would change the rate. {_FIX}")
        if not names:
            raise ValueError(f"The optimizer has no injected learning_rate to set. {_FIX}")
        if sum(path.endswith("learning_rate") for path in paths) > self._groups:
            raise ValueError(f"The optimizer has several injected rates, and not one. {_FIX}")
        self._names = names

    def before_train(self) -> None:
        self._set(self._rates[0])

    def _set(self, rate: float) -> None:
        for name in self._names:
            self.trainer.hyperparams[name] = rate

    def trigger_step(self, metrics: Mapping[str, float]) -> None:
        step, loss = self.global_step, float(metrics["loss"])
        if step == 1 and not math.isfinite(loss):
            raise FloatingPointError(
                f"The loss is {loss} before any update, so the rate is not to blame. Look for NaN "
                "in the data, or train for a step and run the flowtrain explain that it suggests."
            )
        self.losses += [loss] * math.isfinite(loss)
        # In terms of the loss's own range, since it may be negative or have any scale.
        high = max(self.losses[:_BASELINE_STEPS])
        limit = high + 2 * (high - min(self.losses))
        if not math.isfinite(loss) or statistics.median(self.losses[-5:]) > limit:
            self.has_diverged = True
            raise StopTraining(f"the loss diverged, by a rate of {self._rates[step - 2]:.2g}")
        if step < len(self._rates):
            self._set(self._rates[step])


def _reach(losses: list[float]) -> int:
    return max(2, len(losses) // 30)


def _smoothed(losses: list[float]) -> list[float]:
    """A centred mean. A trailing one would lag, and so move the minimum to a higher rate."""
    reach = _reach(losses)
    return [statistics.fmean(losses[max(0, i - reach) : i + reach + 1]) for i in range(len(losses))]


def _suggestion(rates: list[float], losses: list[float], has_diverged: bool) -> float | None:
    smooth, width = _smoothed(losses), 2 * _reach(losses) + 1
    best = int(np.argmin(smooth)) if smooth else 0
    # The median step between neighbours is about one standard deviation of the batches' noise.
    noise = np.median(abs(np.diff(losses[: 3 * width]))) if len(losses) > width else math.inf
    fall = statistics.fmean(losses[:width]) - smooth[best] if best >= width else 0
    if fall <= 5 * noise / width**0.5:
        logger.warning(
            "The loss never clearly fell, so there is no suggestion. If the plot is noisy, raise "
            "steps or the batch size. If it is flat, raise highest. If it only rises, lower lowest."
        )
        return None
    # Noise decides where in a wide valley the minimum lies, but hardly where the valley ends.
    end = best
    while end + 1 < len(smooth) and smooth[end + 1] <= smooth[best] + fall / 4:
        end += 1
    if not has_diverged and end + 1 == len(smooth):
        logger.warning("The loss was still low at the last rate. Raise highest, and try again.")
    suggestion = float(f"{min(rates[end] / 10, rates[best]):.2g}")
    logger.info("The loss stayed low up to a rate of %.2g. Try %g.", rates[end], suggestion)
    return suggestion
