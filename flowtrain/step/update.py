"""One training step: the model's `train_step`, then loss scaling, averaging and extra state."""

import dataclasses
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from .._util.classes import overrides
from .._util.trees import combine, describe, named, partition, typed_like
from ..model.axis import as_one_device
from ..model.context import Step
from ..model.desc import ModelDesc
from ..model.state import Batch, Params, TrainState, Tree, unwrap_extra
from . import ema, hyperparams, loss_scale
from .context import TrainStepContext
from .finished import FinishedStep
from .frozen import merge_frozen, split_frozen
from .gradients import Gradients, Slice, only_arrays
from .optimizers import Optimizers

PerDevice = Callable[[Tree, Tree], tuple[Tree, Tree]]
"""Maps what all devices share and one device's slice to a shared result and a sliced one."""


class Observer(NamedTuple):
    """The traced half of a `StepCallback`."""

    every: int
    inside_step: Callable[[Step], Tree]


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class StepResults:
    """What a call to the devices hands back besides the state. Each array has a row per step.

    The metrics share one array, so that they cost one buffer and one transfer.
    """

    metrics: jax.Array
    observed: dict[str, Tree]  # what each `inside_step` returned, by its callback's key
    names: tuple[str, ...] = field(metadata={"static": True})


@dataclass(frozen=True, eq=False)
class TrainStep:
    """The function that is compiled. `spread` runs a function on each device's slice."""

    model: ModelDesc
    gradients: Gradients
    optimizers: Optimizers
    spread: Callable[[PerDevice], PerDevice]
    seed: int
    ema_decay: float | None
    log_grad_norm: bool

    def __call__(
        self, state: TrainState, frozen: Params, batch: Batch, observers: Mapping[str, Observer]
    ) -> tuple[TrainState, StepResults]:
        observed = bool(observers) or overrides(self.model, "update_extra", ModelDesc)
        new, metrics, finite, step = self._update(merge_frozen(state, frozen), batch, observed)
        names = tuple(metrics)
        results = {}
        if step is not None:
            step.params = combine(new.params, frozen)
            extra = _checked_extra(new.extra, self.model.update_extra(new.extra, step))
            if state.loss_scale is not None:
                extra = loss_scale.unless_overflow(finite, extra, new.extra)
            new, results = new._replace(extra=extra), _observe(step, observers)
        row = jnp.stack([jnp.float32(metrics[name]) for name in names])
        return new, jax.tree.map(lambda x: x[None], StepResults(row, results, names))

    def _update(
        self, state: TrainState, batch: Batch, observed: bool
    ) -> tuple[TrainState, dict[str, Any], jax.Array, FinishedStep | None]:
        per_example = self.gradients.per_example
        differentiated: list[str] = []  # a string cannot be among a traced function's results

        def on_device(shared: TrainState, sliced: tuple[Batch, Tree]) -> tuple[Tree, Tree]:
            old, batch = shared._replace(extra=combine(shared.extra, sliced[1])), sliced[0]
            new, means, scratch, last = self._context(old, batch, observed).run(
                self.model.train_step, old, batch
            )
            new, settings = self._finish(old, new, scratch.finite)
            extra, rows = partition(new.extra, per_example)
            whole_inputs = sliced_inputs = results = None
            if observed and last is not None:
                differentiated.append(last.of)
                last_extra, last_rows = partition(last.state.extra, per_example)
                whole_inputs = last.state._replace(extra=last_extra), last.key
                sliced_inputs = last.batch, last_rows
                results = jax.tree.map(lambda x: x[None], last.results)
            whole = new._replace(extra=extra), means, settings, scratch, whole_inputs
            return whole, (rows, sliced_inputs, results)

        extra, rows = partition(state.extra, per_example)
        whole, sliced = self.spread(on_device)(state._replace(extra=extra), (batch, rows))
        (new, means, settings, scratch, whole_inputs), (rows, sliced_inputs, results) = (
            whole,
            sliced,
        )

        @as_one_device
        def run_whole() -> tuple[Tree, Any]:
            part = Slice(sliced_inputs[0], sliced_inputs[1], whole_inputs[1])
            outputs, values, _ = self.gradients.run_model(whole_inputs[0], part, differentiated[0])
            return only_arrays(outputs), values

        step = FinishedStep(
            *(new.step, batch, scratch.grads, new.params, state.params, means, results),
            run_whole if differentiated else None,
        )
        metrics = {"loss": means["loss"], **means} | {
            name: value for name, value in settings.items() if name not in means
        }
        new = new._replace(extra=combine(new.extra, rows))
        return new, metrics, scratch.finite, step if observed else None

    def _context(self, state: TrainState, batch: Batch, observed: bool) -> TrainStepContext:
        return TrainStepContext(
            self.gradients, self.optimizers, self.seed, state, batch, self.log_grad_norm, observed
        )

    def _finish(
        self, old: TrainState, new: TrainState, finite: jax.Array
    ) -> tuple[TrainState, dict[str, Any]]:
        """Returns the next state, without the frozen parameters, and the settings to log."""
        old, new = (split_frozen(state, self.gradients.frozen)[0] for state in (old, new))
        new = jax.tree.map(typed_like, old, new)
        settings = hyperparams.logged_each_step(new.opt_state)
        if old.loss_scale is not None:
            settings["loss_scale"] = old.loss_scale["scale"]
            new = loss_scale.unless_overflow(finite, new, old)
            new = new._replace(loss_scale=loss_scale.adjusted(old.loss_scale, finite))
        average = self.ema_decay and ema.update(
            old.average, new.params, self.ema_decay, old.step + 1
        )
        return new._replace(step=old.step + 1, average=average), settings

    def written_params(self, state: TrainState, batch: Batch) -> set[str]:
        """The parameters that `train_step` replaces. A custom step may write to frozen ones."""
        written: set[str] = set()

        def on_device(shared: TrainState, sliced: tuple[Batch, Tree]) -> tuple[None, None]:
            old, batch = shared._replace(extra=combine(shared.extra, sliced[1])), sliced[0]
            new = self._context(old, batch, False).run(self.model.train_step, old, batch)[0]
            before = named(old.params)
            written.update(name for name, x in named(new.params).items() if x is not before[name])
            return None, None

        extra, rows = partition(state.extra, self.gradients.per_example)
        jax.eval_shape(self.spread(on_device), state._replace(extra=extra), (batch, rows))
        return written


def _observe(step: FinishedStep, observers: Mapping[str, Observer]) -> dict[str, Tree]:
    """Runs each `inside_step`. The caller has chosen a step at which at least one is due."""
    several_periods = len({observer.every for observer in observers.values()} - {1}) > 1

    def result_of(key: str, observer: Observer) -> Tree:
        def run() -> Tree:
            # A copy, since what it caches inside one `cond` is of no use outside.
            return _checked_result(key, observer.inside_step(dataclasses.replace(step)))

        if observer.every == 1 or not several_periods:
            return run()
        shapes = jax.eval_shape(run)
        due = step.global_step % observer.every == 0
        return jax.lax.cond(due, run, lambda: jax.tree.map(jnp.zeros_like, shapes))

    return {key: result_of(key, observer) for key, observer in observers.items()}


def _checked_result(key: str, result: Any) -> Tree:
    arrays = only_arrays(result)
    if len(jax.tree.leaves(arrays)) != len(jax.tree.leaves(result)):
        raise TypeError(
            f"{key}.inside_step must return arrays, or dicts and tuples of them, but it returned "
            f"{result!r:.80}. Make text and other objects in after_step."
        )
    return arrays


def _checked_extra(old: Tree, returned: Tree) -> Tree:
    new = unwrap_extra(returned)[0]
    before, after = named(old), named(new)
    for name in {**before, **after}:
        if name not in before or name not in after or before[name].shape != after[name].shape:
            was, now = (describe(x[name]) if name in x else "absent" for x in (before, after))
            raise ValueError(
                f"update_extra must return the whole extra state, shaped as init_extra made it, "
                f"but {name!r} was {was} and is now {now}."
            )
    leaves = [typed_like(array, after[name]) for name, array in before.items()]
    return jax.tree.unflatten(jax.tree.structure(old), leaves)
