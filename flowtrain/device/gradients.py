"""The gradient of the global batch's mean loss, over devices and micro-batches."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend import core

from ..model import losses
from ..model.desc import AXIS, Context, ModelDesc
from ..model.networks import Network, as_one_device
from .state import TrainState


@dataclass(frozen=True, eq=False)
class Gradients:
    model: ModelDesc
    network: Network
    accumulate: int
    remat: Any
    on_cpu: bool

    def __call__(
        self,
        state: TrainState,
        batch: Any,
        key: jax.Array,
        of: str,
        scale: Any,
        per_example: Callable[[Any], Any] | None,
    ) -> tuple[Any, dict[str, Any], Any]:
        """The gradient, the mean of each value, and the model's state after the batch."""
        count = self.accumulate
        key = jax.random.fold_in(key, jax.lax.axis_index(AXIS))
        # Every count-th example, so that a batch split over devices stays where it is.
        micro = jax.tree.map(lambda x: x.reshape(-1, count, *x.shape[1:]).swapaxes(0, 1), batch)
        inputs = micro, jax.random.split(key, count)
        totals = None if per_example or count == 1 else self._total_weights(state, inputs, of)

        def part(model_state: Any, one: tuple[Any, jax.Array]) -> tuple[Any, Any]:
            now = state._replace(model_state=model_state)
            if per_example is not None:
                return self._by_example(now, *one, of, scale, per_example), model_state
            grads, shares, after = self._of_batch(now, *one, of, scale, totals, count)
            return (grads, shares), after

        sums, after = self._summed(part, state.model_state, inputs)
        grads, means = jax.lax.psum(sums, AXIS)
        return grads, means, after

    def _values(self, state: TrainState, batch: Any, key: jax.Array, of: str) -> tuple[Any, Any]:
        ctx = Context(True, state.step, state.params, key, self.network.dtype)
        outputs, after = self.network.apply(self.model.forward, state.model_state, batch, ctx)
        return losses.checked(self.model.loss(outputs, batch, ctx), required=of), after

    def _of_batch(
        self,
        state: TrainState,
        batch: Any,
        key: jax.Array,
        of: str,
        scale: Any,
        totals: Any,
        parts: int,
    ) -> tuple[Any, Any, Any]:
        def objective(params: Any) -> tuple[Any, Any]:
            values, after = self._values(state._replace(params=params), batch, key, of)
            weights = jax.lax.psum(losses.weights(values), AXIS) if totals is None else totals
            shares = losses.shares(values, weights, parts * jax.lax.axis_size(AXIS))
            after = jax.tree.map(_agreed, state.model_state, after)
            return shares[of] if scale is None else shares[of] * scale, (shares, after)

        if self.remat:
            policy = jax.checkpoint_policies.dots_saveable if self.remat is True else self.remat
            objective = jax.checkpoint(objective, policy=policy)
        grads, (shares, after) = jax.grad(objective, has_aux=True)(state.params)
        return grads if scale is None else jax.tree.map(lambda g: g / scale, grads), shares, after

    def _by_example(
        self,
        state: TrainState,
        batch: Any,
        key: jax.Array,
        of: str,
        scale: Any,
        fn: Callable[[Any], Any],
    ) -> Any:
        """Each example as a batch of its own, which no collective can join to another."""

        def one(example: Any, key: jax.Array) -> Any:
            alone = jax.tree.map(lambda x: x[None], example)
            grads, means, _ = self._of_batch(state, alone, key, of, scale, None, 1)
            return fn(grads), means

        keys = jax.random.split(key, len(jax.tree.leaves(batch)[0]))
        each = jax.vmap(as_one_device(one))(batch, keys)
        return jax.tree.map(lambda x: x.mean(0) / (self.accumulate * jax.lax.axis_size(AXIS)), each)

    def _total_weights(self, state: TrainState, inputs: Any, of: str) -> Any:
        """Weights do not depend on parameters, so the compiler drops the network from this pass."""
        each = jax.lax.map(lambda x: losses.weights(self._values(state, x[0], x[1], of)[0]), inputs)
        return jax.lax.psum(jax.tree.map(lambda x: x.sum(0), each), AXIS)

    def _summed(self, part: Callable[[Any, Any], Any], model_state: Any, inputs: Any) -> Any:
        """The sum of `part` over the micro-batches, through which it threads the model's state."""
        first = jax.tree.map(lambda x: x[0], inputs)
        if self.accumulate == 1:
            return part(model_state, first)

        def add(carry: Any, one: Any) -> tuple[Any, None]:
            result, after = part(carry[1], one)
            return (jax.tree.map(jnp.add, carry[0], result), after), None

        traced, (shapes, _) = jax.make_jaxpr(part, return_shape=True)(model_state, first)
        zeros = jax.tree.map(lambda shape: jnp.zeros(shape.shape, shape.dtype), shapes)
        unroll = self.on_cpu and has_convolution(traced.jaxpr)
        return jax.lax.scan(add, (zeros, model_state), inputs, unroll=unroll)[0]


def _agreed(before: Any, after: Any) -> Any:
    """One value for all replicas. State that the model left alone keeps its exact bits."""
    if after is before:
        return after
    after = jax.lax.stop_gradient(after)
    if jnp.issubdtype(after.dtype, jnp.inexact):
        return jax.lax.pmean(after, AXIS).astype(before.dtype)
    return jax.lax.all_gather(after, AXIS)[0]


def equations(jaxpr: Any) -> Iterator[Any]:
    """Every operation of a traced program, at any depth."""
    for equation in jaxpr.eqns:
        yield equation
        for inner in core.jaxprs_in_params(equation.params):
            yield from equations(inner)


def has_convolution(jaxpr: Any) -> bool:
    """On a CPU, a convolution inside a loop is some ten times slower than outside one."""
    return any(equation.primitive.name == "conv_general_dilated" for equation in equations(jaxpr))
