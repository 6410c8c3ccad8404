"""One training step: the model's `train_step`, then loss scaling, averaging and extra state."""

import dataclasses
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from .._util.classes import overrides
from .._util.trees import check_fits, combine, describe, named, typed_like
from ..model import losses
from ..model.axis import as_one_device
from ..model.context import Step
from ..model.desc import ModelDesc
from ..model.state import Batch, Params, TrainState, Tree, merge_rows, split_rows, unwrap_extra
from . import ema, hyperparams, loss_scale
from .context import ForwardArguments, ForwardSlices, Scratch, TrainStepContext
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


class Update(NamedTuple):
    """What `train_step` has made, as far as all devices that share the weights agree on it."""

    state: TrainState
    means: dict[str, Any]  # None for those that must be computed from the whole batch
    fractions: dict[str, Any]  # under local steps, the `losses.fractions` of some of the means
    settings: dict[str, Any]  # the hyperparameters and the loss scale, to log
    scratch: Scratch
    arguments: Any  # the `ForwardArguments` of the last gradient, if the step is observed


@dataclass(frozen=True, eq=False)
class TrainStep:
    """The function that is compiled. `spread` runs a function on each device's slice.

    `whole_values` are those of `loss` that must be computed from the whole batch, such as a sum.
    """

    model: ModelDesc
    gradients: Gradients
    optimizers: Optimizers
    spread: Callable[[PerDevice], PerDevice]
    seed: int
    ema_decay: float | None
    log_grad_norm: bool
    whole_values: frozenset[str] = frozenset()

    def __call__(
        self, state: TrainState, frozen: Params, batch: Batch, observers: Mapping[str, Observer]
    ) -> tuple[TrainState, StepResults]:
        update, observed = self.run(state, frozen, batch, observers)
        return update.state, step_results(update, observed)

    def run(
        self, state: TrainState, frozen: Params, batch: Batch, observers: Mapping[str, Observer]
    ) -> tuple[Update, dict[str, Tree]]:
        """Returns the step's update, and what each observer has made of it."""
        old, observed = merge_frozen(state, frozen), self._is_observed(observers)
        update, (rows, slices) = self._on_each_device(self._update, old, batch, observed)
        update = update._replace(state=merge_rows(update.state, rows))
        if not observed:
            return update, {}
        update, step = self._finished(update, old.params, frozen, batch, slices)
        return update._replace(state=self._with_new_extra(update, step)), observe(step, observers)

    def _is_observed(self, observers: Mapping[str, Observer]) -> bool:
        has_update_extra = overrides(self.model, "update_extra", ModelDesc)
        return bool(observers or self.whole_values) or has_update_extra

    def _finished(
        self,
        update: Update,
        old_params: Params,
        frozen: Params,
        batch: Batch,
        slices: ForwardSlices | None,
    ) -> tuple[Update, FinishedStep]:
        """Joins the slices, and fills in the means that only the whole batch gives."""
        means, arguments = dict(update.means), update.arguments
        missing = [name for name, mean in means.items() if mean is None]
        step = FinishedStep(
            global_step=update.state.step,
            batch=batch,
            grads=update.scratch.grads,
            params=combine(update.state.params, frozen),
            _old_params=old_params,
            _means=means,
            _whole_values=missing,
            _slices=slices,
            _run_whole=slices and as_one_device(partial(self._run_model, arguments, slices)),
        )
        if missing:
            whole = as_one_device(self._means_of_whole)(arguments, slices, step.outputs)
            means.update({name: whole[name] for name in missing})
        return update._replace(means=means), step

    def _with_new_extra(self, update: Update, step: FinishedStep) -> TrainState:
        state = update.state
        extra = _checked_extra(state.extra, self.model.update_extra(state.extra, step))
        if state.loss_scale is not None:
            extra = loss_scale.unless_overflow(update.scratch.finite, extra, state.extra)
        return state._replace(extra=extra)

    def _on_each_device(
        self, fn: Callable[..., tuple[Tree, Tree]], state: TrainState, batch: Batch, *more: Any
    ) -> tuple[Tree, Tree]:
        """Runs `fn` with each device's slice of the batch and of the `PerExample` state."""

        def on_device(shared: TrainState, sliced: tuple[Batch, Tree]) -> tuple[Tree, Tree]:
            batch, rows = sliced
            return fn(merge_rows(shared, rows), batch, *more)

        shared, rows = split_rows(state, self.gradients.per_example)
        return self.spread(on_device)(shared, (batch, rows))

    def _update(self, old: TrainState, batch: Batch, observed: bool) -> tuple[Update, Tree]:
        """Returns what is the same on every device, and what belongs to this one's slice."""
        ctx = self._context(old, batch, observed)
        new, means, scratch = ctx.run(self.model.train_step, old, batch)
        means |= dict.fromkeys(self.whole_values & ctx.from_last_call)
        new, settings = self._finish(old, new, scratch.finite)
        new, rows = split_rows(new, self.gradients.per_example)
        fractions = {name: x for name, x in ctx.fractions.items() if means[name] is not None}
        update = Update(new, means, fractions, settings, scratch, ctx.last_arguments)
        return update, (rows, ctx.last_slices)

    def _run_model(self, arguments: ForwardArguments, whole: ForwardSlices) -> tuple[Tree, Any]:
        part = Slice(whole.batch, whole.rows, arguments.key)
        outputs, values, _ = self.gradients.run_model(arguments.state, part, arguments.of)
        return only_arrays(outputs), values

    def _means_of_whole(
        self, arguments: ForwardArguments, whole: ForwardSlices, outputs: Tree
    ) -> dict[str, Any]:
        state, network = merge_rows(arguments.state, whole.rows), self.gradients.network
        ctx = network.context(state, arguments.key, True, lambda: state.extra)
        return losses.means(losses.checked(self.model.loss(outputs, whole.batch, ctx), None))

    def _context(self, state: TrainState, batch: Batch, observed: bool) -> TrainStepContext:
        return TrainStepContext(
            self.gradients, self.optimizers, self.seed, state, batch, self.log_grad_norm, observed
        )

    def _finish(
        self, old: TrainState, new: TrainState, finite: jax.Array
    ) -> tuple[TrainState, dict[str, Any]]:
        """Returns the next state, without the frozen parameters, and the settings to log."""
        old, new = (split_frozen(state, self.gradients.frozen)[0] for state in (old, new))
        check_fits("state", old._asdict(), new._asdict())
        new = jax.tree.map(typed_like, old, new)
        settings = hyperparams.logged_each_step(new.opt_state)
        if old.loss_scale is not None:
            settings["loss_scale"] = old.loss_scale["scale"]
            new = loss_scale.unless_overflow(finite, new, old)
            new = new._replace(loss_scale=loss_scale.adjusted(old.loss_scale, finite))
        new = new._replace(step=old.step + 1)
        if self.ema_decay is not None:
            new = new._replace(
                average=ema.update(old.average, new.params, self.ema_decay, new.step)
            )
        return new, settings

    def written_params(self, state: TrainState, batch: Batch) -> set[str]:
        """The parameters that `train_step` replaces. A custom step may write to frozen ones."""
        written: set[str] = set()

        def note_written(old: TrainState, batch: Batch) -> tuple[None, None]:
            new = self._context(old, batch, False).run(self.model.train_step, old, batch)[0]
            before = named(old.params)
            written.update(name for name, x in named(new.params).items() if x is not before[name])
            return None, None

        jax.eval_shape(partial(self._on_each_device, note_written), state, batch)
        return written


def step_results(update: Update, observed: dict[str, Tree]) -> StepResults:
    """One step's row of results."""
    means, metrics = update.means, {**update.settings, **update.means}
    names = tuple(sorted(metrics, key=lambda name: (name != "loss", name not in means, name)))
    row = jnp.stack([jnp.float32(metrics[name]) for name in names])
    results: StepResults = jax.tree.map(lambda x: x[None], StepResults(row, observed, names))
    return results


def observe(step: FinishedStep, observers: Mapping[str, Observer]) -> dict[str, Tree]:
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
    numeric = [
        x for x in jax.tree.leaves(arrays) if not jnp.issubdtype(x.dtype, jax.dtypes.prng_key)
    ]
    if len(numeric) != len(jax.tree.leaves(result)):
        raise TypeError(
            f"{key}.inside_step must return arrays of numbers, or dicts and tuples of them, but "
            f"it returned {result!r:.80}. Make text and other objects in after_step."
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
    check_fits("extra state", old, new)
    leaves = [typed_like(array, after[name]) for name, array in before.items()]
    return jax.tree.unflatten(jax.tree.structure(old), leaves)
