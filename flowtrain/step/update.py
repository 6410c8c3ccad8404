"""The update of a `ModelDesc`.

Its `train_step` runs with a `TrainStepContext`. Then come fp16's loss scale, which keeps small
gradients from rounding to zero, the moving average and the extra state.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.extend import core

from .._util.classes import overrides
from .._util.trees import check_fits, diff, named, partition, typed_like, with_named
from ..dataflow.core.batches import size_of
from ..model import losses
from ..model.axis import AXIS
from ..model.context import Step, check_fresh_key
from ..model.desc import ModelDesc
from ..model.precision import at_least_float32
from ..model.state import (
    Batch,
    Params,
    TrainState,
    Tree,
    merge_rows,
    split_constants,
    split_rows,
    unwrap_extra,
)
from ..model.tracing import Trace
from ..model.unusable import Unusable
from .gradients import Gradients
from .optimizers import hyperparams
from .optimizers.optimizers import Optimizers
from .parts import Spread
from .train_step import TRAINING, Seen, Update, Updater, key_for

_MOST_DRAWS = 1 << 12  # the keys that a step's code may draw, not counting repeats in a loop
_NO_OUTPUTS = Unusable(
    "This step has no outputs: train_step calls ctx.gradient only inside a scan or the like, or "
    "not at all. Make its last ctx.gradient call outside."
)
FIRST_LOSS_SCALE = {"scale": np.float32(2**15), "good_steps": np.int32(0)}
_STEPS_BEFORE_GROWTH = 2000


class Scratch(NamedTuple):
    """Bookkeeping that travels in the state, because that is what a user's `scan` carries."""

    inner_calls: jax.Array  # calls from inside a loop so far, which make each iteration's key new
    finite: jax.Array  # with fp16, whether every gradient that was applied was finite
    grads: Params  # the latest gradient of each parameter, if anything looks at this step


class TrainStepContext:
    """Implements `StepContext`, which documents the methods that users call.

    `observed` says whether `update_extra` or a `StepCallback` will look at this step. If so,
    `seen` has the outputs and values of the last `gradient` call outside any loop.
    """

    def __init__(
        self,
        gradients: Gradients,
        optimizers: Optimizers,
        seed: int,
        state: TrainState,
        batch: Batch,
        log_grad_norm: bool,
        observed: bool,
    ) -> None:
        self.step = state.step
        self.batch_size: int = size_of(batch) * jax.lax.axis_size(AXIS)
        self._gradients, self._optimizers, self._seed = gradients, optimizers, seed
        self._log_grad_norm, self._observed = log_grad_norm, observed
        self._trace, self._draws = core.get_opaque_trace_state(), 0
        self._outermost = Trace()
        self._applied: set[str] = set()
        self._latest_call: tuple[TrainState, Batch, jax.Array, str] | None = None
        self._means: list[tuple[Any, Any]] = []  # each with its `losses.fractions`, if any
        self.fractions: dict[str, Any] = {}  # of the values that `train_step` returned
        self._norms: dict[str, Any] = {}
        self._finite: list[jax.Array] = []
        self._with_gradient: set[str] = set()
        self.seen = Seen(_NO_OUTPUTS)

    def run(
        self, train_step: Callable[..., Any], state: TrainState, batch: Batch
    ) -> tuple[TrainState, dict[str, Any], Scratch]:
        """Calls the model's `train_step`. Returns its state, its means and the bookkeeping."""
        grads = jax.tree.map(jnp.zeros_like, state.params) if self._observed else None
        self._first_scratch = Scratch(jnp.uint32(0), jnp.bool_(True), grads)
        result = train_step(state._replace(scratch=self._first_scratch), batch, self)
        if not (
            isinstance(result, tuple) and len(result) == 2 and isinstance(result[0], TrainState)
        ):
            raise TypeError('train_step must end with: return state, {"loss": value}')
        if state.loss_scale is not None and self._applied and self._latest_call is None:
            raise ValueError(
                "fp16 scales the loss only inside ctx.gradient, which train_step never calls, so "
                'small gradients would round to zero. Use ctx.gradient, or precision="bf16".'
            )
        new, scratch = result[0]._replace(scratch=None), self._scratch(result[0])
        finite = jnp.array([scratch.finite, *self._finite]).all()
        means = {**self._global_means(result[1]), **self._norms}
        if unseen := sorted(self._optimizers.trained_by(None) - self._with_gradient):
            problem = (
                f"The gradient of {unseen[0]!r} is not known, since train_step neither gets it "
                "from ctx.gradient nor passes it to ctx.apply. Do either, or leave out what reads "
                "step.grads, such as LayerStats."
            )
            scratch = scratch._replace(grads=Unusable(problem))
        return new, means, scratch._replace(finite=finite)

    def _scratch(self, state: TrainState) -> Scratch:
        """A state that was built anew, and not with `_replace`, has lost its scratch."""
        return state.scratch or self._first_scratch

    @property
    def _is_inner(self) -> bool:
        """True inside `scan`, `cond` and their kin, whose arrays must not be kept on `self`."""
        return bool(core.get_opaque_trace_state() != self._trace)

    def rng(self) -> jax.Array:
        check_fresh_key(self._outermost)
        key = self._next_key(0)
        for axis in self._gradients.replica_axes:
            key = jax.random.fold_in(key, jax.lax.axis_index(axis))
        return key

    def _next_key(self, inner_calls: Any) -> jax.Array:
        self._draws += 1
        return key_for(self._seed, TRAINING, self.step, self._draws + _MOST_DRAWS * inner_calls)

    def gradient(
        self,
        state: TrainState,
        batch: Batch,
        of: str = "loss",
        per_example: Callable[[Params], Any] | None = None,
    ) -> tuple[Params, dict[str, Any], TrainState]:
        inner, plain = self._is_inner, state._replace(scratch=None)
        key = self._next_key(self._scratch(state).inner_calls if inner else 0)
        grads, means, model_state, seen, fractions = self._gradients(
            plain, batch, key, of, per_example, is_seen=self._observed and not inner
        )
        self._latest_call = plain, batch, key, of
        trained = partition(grads, self._optimizers.trained_by(None))[1]
        if not inner:
            self._means += [(mean, fractions.get(name)) for name, mean in means.items()]
            if state.loss_scale is not None:
                self._finite.append(all_finite(trained))
            if self._log_grad_norm:
                name = "grad_norm" if of == "loss" else f"{of}_grad_norm"
                self._norms[name] = optax.tree.norm(trained)
        if seen is not None:
            self.seen = seen
        unapplied = {name: g for name, g in named(trained).items() if name not in self._applied}
        return grads, means, self._noting(state._replace(model_state=model_state), unapplied)

    def _objective(self, params: Params) -> tuple[jax.Array, Params]:
        """Repeats the latest `gradient` call at other parameters, with the same random numbers."""
        if self._latest_call is None:
            raise ValueError(
                "This optimizer reruns the loss, so call ctx.gradient before ctx.apply."
            )
        state, batch, key, of = self._latest_call
        again = self._gradients(state._replace(params=params), batch, key, of, None, False)
        return again.means[of], again.grads

    def apply(
        self, state: TrainState, grads: Params, only: str | None = None, **extra: Any
    ) -> TrainState:
        params, opt_state = self._optimizers.update(
            grads, state.opt_state, state.params, only, self._objective, extra
        )
        names = self._optimizers.trained_by(only)
        used = {name: grad for name, grad in named(grads).items() if name in names}
        self._applied |= names
        if state.loss_scale is not None:
            calls, finite, grads = self._scratch(state)
            state = state._replace(scratch=Scratch(calls, finite & all_finite(used), grads))
        return self._noting(state._replace(params=params, opt_state=opt_state), used)

    def _noting(self, state: TrainState, grads: Mapping[str, Any]) -> TrainState:
        """Records a call, and the gradients that it computed or applied, in the scratch."""
        calls, finite, old = self._scratch(state)
        self._with_gradient.update(grads)
        new = jax.tree.map(typed_like, old, with_named(old, grads))
        return state._replace(scratch=Scratch(calls + self._is_inner, finite, new))

    def _global_means(self, returned: Mapping[str, Any]) -> dict[str, Any]:
        """The means from `gradient` are global already. Any other value is still this device's."""
        values = losses.checked(returned, "loss", "train_step")
        found = {n: rows for n, v in returned.items() for mean, rows in self._means if v is mean}
        known = {name: returned[name] for name in found}
        rest = {name: value for name, value in values.items() if name not in known}
        self.fractions = {name: rows for name, rows in found.items() if rows is not None}
        self.fractions |= jax.lax.psum(self._gradients.fractions(rest), AXIS)
        return {**known, **losses.means_over_devices(rest)}


@dataclass(eq=False)
class ModelUpdater(Updater):
    model: ModelDesc
    gradients: Gradients
    optimizers: Optimizers
    seed: int
    ema_decay: float | None
    log_grad_norm: bool

    def __post_init__(self) -> None:
        self.per_example = self.gradients.per_example
        self.reads_step = overrides(self.model, "update_extra", ModelDesc)

    def __call__(self, state: TrainState, batch: Batch, observed: bool) -> tuple[Update, Seen]:
        ctx = self._context(state, batch, observed)
        new, means, scratch = ctx.run(self.model.train_step, state, batch)
        new, settings = self._next_state(state, new, scratch.finite)
        return Update(new, means, settings, scratch.grads, ctx.fractions, scratch.finite), ctx.seen

    def finish(self, update: Update, step: Step) -> TrainState:
        state = update.state
        extra = checked_extra(state.extra, self.model.update_extra(state.extra, step))
        if state.loss_scale is not None:
            extra = unless_overflow(update.is_kept, extra, state.extra)
        return state._replace(extra=extra)

    def _context(self, state: TrainState, batch: Batch, observed: bool) -> TrainStepContext:
        return TrainStepContext(
            self.gradients, self.optimizers, self.seed, state, batch, self.log_grad_norm, observed
        )

    def _next_state(
        self, old: TrainState, new: TrainState, finite: jax.Array
    ) -> tuple[TrainState, dict[str, Any]]:
        """Returns the next state, without the constant parameters, and the settings to log."""
        old, new = (split_constants(state, self.gradients.constant)[0] for state in (old, new))
        check_fits("state", old._asdict(), new._asdict())
        new = jax.tree.map(typed_like, old, new)
        settings = hyperparams.logged_each_step(new.opt_state)
        if old.loss_scale is not None:
            settings["loss_scale"] = old.loss_scale["scale"]
            new = unless_overflow(finite, new, old)
            new = new._replace(loss_scale=next_loss_scale(old.loss_scale, finite))
        new = new._replace(step=old.step + 1)
        if self.ema_decay is not None:
            new = new._replace(
                average=next_average(old.average, new.params, self.ema_decay, new.step)
            )
        return new, settings

    def written_params(self, spread: Spread, state: TrainState, batch: Batch) -> set[str]:
        """The parameters that `train_step` replaces. A custom step may write to frozen ones."""
        written: set[str] = set()

        def note_written(shared: TrainState, sliced: tuple[Batch, Tree]) -> tuple[None, None]:
            batch, old = sliced[0], merge_rows(shared, sliced[1])
            new = self._context(old, batch, False).run(self.model.train_step, old, batch)[0]
            before = named(old.params)
            written.update(name for name, x in named(new.params).items() if x is not before[name])
            return None, None

        shared, rows = split_rows(state, self.per_example)
        jax.eval_shape(spread(note_written), shared, (batch, rows))
        return written


def checked_extra(old: Tree, returned: Tree) -> Tree:
    new = unwrap_extra(returned)[0]
    before, after = named(old), named(new)
    for name, was, now in diff(before, after):
        raise ValueError(
            "update_extra must return the whole extra state, shaped as init_extra made it, "
            f"but {name!r} was {was} and is now {now}."
        )
    check_fits("extra state", old, new)
    leaves = [typed_like(array, after[name]) for name, array in before.items()]
    return jax.tree.unflatten(jax.tree.structure(old), leaves)


def first_average(params: Params) -> Params:
    return jax.tree.map(lambda x: jnp.copy(at_least_float32(x)), params)


def next_average(average: Params, params: Params, decay: float, step: jax.Array) -> Params:
    """The rate is bias-corrected, so that the initial weights have no share in the average."""
    rate = (1 - decay) / -jnp.expm1(step * jnp.log1p(decay - 1))
    return jax.tree.map(lambda old, new: old + rate * (new - old), average, params)


def all_finite(tree: Tree) -> jax.Array:
    return jnp.array([jnp.isfinite(leaf).all() for leaf in jax.tree.leaves(tree)], bool).all()


def unless_overflow(finite: jax.Array, new: Tree, old: Tree) -> Tree:
    return jax.tree.map(lambda a, b: jnp.where(finite, a, b), new, old)


def next_loss_scale(state: dict[str, Any], finite: jax.Array) -> dict[str, Any]:
    """An overflow halves the scale, and many steps without one double it."""
    scale, good = state["scale"], jnp.where(finite, state["good_steps"] + 1, 0)
    grown = jnp.where(good == _STEPS_BEFORE_GROWTH, jnp.minimum(scale * 2, 2.0**24), scale)
    return {
        "scale": jnp.where(finite, grown, jnp.maximum(scale / 2, 1)),
        "good_steps": good % _STEPS_BEFORE_GROWTH,
    }
