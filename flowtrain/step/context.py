"""The `ctx` of `ModelDesc.train_step`, which also records what the rest of the step needs."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax.extend import core

from .._util.trees import named, partition, typed_like, with_named
from ..dataflow.core.batches import size_of
from ..model import losses
from ..model.axis import AXIS
from ..model.context import warn_of_inner_key
from ..model.state import Batch, Params, TrainState
from ..model.unusable import Unusable
from .gradients import Gradients
from .keys import TRAINING, key_for
from .loss_scale import all_finite
from .optimizers import Optimizers
from .train_step import Seen

_MOST_DRAWS = 1 << 12  # the keys that a step's code may draw, not counting repeats in a loop
_NO_OUTPUTS = Unusable(
    "This step has no outputs: train_step calls ctx.gradient only inside a scan or the like, or "
    "not at all. Make its last ctx.gradient call outside."
)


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
        if self._is_inner:
            warn_of_inner_key()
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
        frozen = named(state.params).keys() - self._optimizers.trained_by(None)
        trained = partition(grads, frozen)[0]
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
