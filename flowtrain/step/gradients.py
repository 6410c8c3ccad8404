"""The gradient of the global batch's mean loss, over devices and micro-batches."""

from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from .._util.trees import check_fits, combine, partition
from ..model import losses
from ..model.axis import AXIS, as_one_device
from ..model.networks import Network
from ..model.state import Batch, Params, TrainState, Tree, split_rows
from .jaxprs import has_convolution

_PER_EXAMPLE = " State with a row for each example belongs in init_extra, as a PerExample."


class Slice(NamedTuple):
    """Some examples: their data, their rows of the `PerExample` state, and a key for them."""

    batch: Batch
    rows: Tree
    key: Any


class Gradient(NamedTuple):
    grads: Params
    means: dict[str, Any]
    model_state: Tree
    results: Tree  # if asked for, the outputs and values of each micro-batch, along a first axis
    fractions: dict[str, Any]  # under local steps, what pools the `Weighted` means exactly


@dataclass(frozen=True, eq=False)
class Gradients:
    """Differentiates the model's loss. It runs on each device, with the axis "batch" bound."""

    network: Network
    accumulate: int
    remat: Any
    on_cpu: bool
    frozen: Collection[str]
    per_example: Collection[str]  # the paths of the `PerExample` arrays in the extra state
    replica_axes: tuple[str, ...] = ()  # under local steps, the mesh's axes across replicas
    # What tracing has shown of the values of `loss`, by their names.
    minimised: set[str] = field(default_factory=set)
    without_batch_axis: set[str] = field(default_factory=set)

    def __call__(
        self,
        state: TrainState,
        batch: Batch,
        key: jax.Array,
        of: str,
        per_example: Callable[[Params], Any] | None,
        keep_results: bool,
    ) -> Gradient:
        count = self.accumulate
        device = jax.lax.axis_index((*self.replica_axes, AXIS))
        keys = jax.random.split(jax.random.fold_in(key, device), count)
        state, rows = split_rows(state, self.per_example)

        def to_micro_batches(x: jax.Array) -> jax.Array:
            # Each takes every count-th example, so a batch split over devices stays where it is.
            return x.reshape(-1, count, *x.shape[1:]).swapaxes(0, 1)

        slices = jax.tree.map(to_micro_batches, Slice(batch, rows, None))._replace(key=keys)
        totals = None if per_example or count == 1 else self._total_weights(state, slices, of)

        def of_micro_batch(model_state: Tree, micro: Slice) -> Gradient:
            now = state._replace(model_state=model_state)
            if per_example is not None:
                return self._by_example(now, micro, of, per_example)
            return self._of_slice(now, micro, of, totals, count, keep_results)

        summed = self._summed(of_micro_batch, state.model_state, slices)
        grads, means, fractions = jax.lax.psum(_addends(summed), AXIS)
        grads = grads if per_example else self._with_zeros(grads, state.params)
        return summed._replace(grads=grads, means=means, fractions=fractions)

    def fractions(self, values: dict[str, Any]) -> dict[str, Any]:
        """The `losses.fractions` under local steps, where the host pools the replicas' means."""
        return losses.fractions(values) if self.replica_axes else {}

    def run_model(self, state: TrainState, part: Slice, of: str) -> tuple[Any, Any, Tree]:
        """Returns the outputs of `forward`, the values of `loss`, and the new model state."""
        model = self.network.model
        ctx = self.network.context(state, part.key, True, lambda: combine(state.extra, part.rows))
        outputs, after = self.network.apply(model.forward, state.model_state, part.batch, ctx)
        return outputs, losses.checked(model.loss(outputs, part.batch, ctx), required=of), after

    def _of_slice(
        self, state: TrainState, part: Slice, of: str, totals: Any, parts: int, keep_results: bool
    ) -> Gradient:
        """One slice's contribution to the means, and to the gradient of the trained parameters."""
        trained, frozen = partition(state.params, self.frozen)
        scale = None if state.loss_scale is None else state.loss_scale["scale"]

        def objective(trained: Params) -> tuple[Any, Any]:
            now = state._replace(params=combine(trained, frozen))
            outputs, values, after = self.run_model(now, part, of)
            self.minimised.add(of)
            size = len(jax.tree.leaves(part.batch)[0])
            self.without_batch_axis.update(losses.without_batch_axis(values, size))
            weights = jax.lax.psum(losses.weights(values), AXIS) if totals is None else totals
            shares = losses.shares(values, weights, parts * jax.lax.axis_size(AXIS))
            check_fits("model's state", state.model_state, after, _PER_EXAMPLE)
            after = jax.tree.map(_sync_across_replicas, state.model_state, after)
            results = (only_arrays(outputs), values) if keep_results else None
            rest = shares, after, results, self.fractions(values)
            return shares[of] if scale is None else shares[of] * scale, rest

        if self.remat:
            policy = jax.checkpoint_policies.dots_saveable if self.remat is True else self.remat
            objective = jax.checkpoint(objective, policy=policy)
        grads, rest = jax.grad(objective, has_aux=True)(trained)
        grads = jax.tree.map(lambda g: g.conj(), grads)  # the descent direction, if complex
        return Gradient(grads if scale is None else jax.tree.map(lambda g: g / scale, grads), *rest)

    def _with_zeros(self, grads: Params, params: Params) -> Params:
        """Gives optimizers the whole tree. The compiler drops the zeros, which nothing uses."""
        return combine(grads, jax.tree.map(jnp.zeros_like, partition(params, self.frozen)[1]))

    def _by_example(
        self, state: TrainState, part: Slice, of: str, fn: Callable[[Params], Any]
    ) -> Gradient:
        """Runs each example as a batch of its own, which no collective can join to another."""

        def of_example(example: Slice) -> Any:
            batch, rows = jax.tree.map(lambda x: x[None], (example.batch, example.rows))
            own = self._of_slice(state, Slice(batch, rows, example.key), of, None, 1, False)
            return fn(self._with_zeros(own.grads, state.params)), own.means

        keys = jax.random.split(part.key, len(jax.tree.leaves(part.batch)[0]))
        each = jax.vmap(as_one_device(of_example))(part._replace(key=keys))
        parts = self.accumulate * jax.lax.axis_size(AXIS)
        grads, means = jax.tree.map(lambda x: x.mean(0) / parts, each)
        return Gradient(grads, means, state.model_state, None, {})

    def _total_weights(self, state: TrainState, slices: Slice, of: str) -> Any:
        """Sums the `Weighted` weights. They depend on no parameter, so XLA drops the network."""
        each = jax.lax.map(lambda part: losses.weights(self.run_model(state, part, of)[1]), slices)
        return jax.lax.psum(jax.tree.map(lambda x: x.sum(0), each), AXIS)

    def _summed(
        self, fn: Callable[[Tree, Slice], Gradient], model_state: Tree, slices: Slice
    ) -> Gradient:
        """Sums `fn` over the micro-batches, passing the model's state from each to the next."""
        first = jax.tree.map(lambda x: x[0], slices)
        if self.accumulate == 1:
            only = fn(model_state, first)
            return only._replace(results=jax.tree.map(lambda x: x[None], only.results))

        def add(carry: tuple[Any, Tree], micro: Slice) -> tuple[Any, Tree]:
            own = fn(carry[1], micro)
            sums = jax.tree.map(jnp.add, carry[0], _addends(own))
            return (sums, own.model_state), own.results

        traced, shapes = jax.make_jaxpr(fn, return_shape=True)(model_state, first)
        zeros = jax.tree.map(lambda s: jnp.zeros(s.shape, s.dtype), _addends(shapes))
        unroll = self.on_cpu and has_convolution(traced.jaxpr)
        (sums, after), results = jax.lax.scan(add, (zeros, model_state), slices, unroll=unroll)
        return Gradient(sums[0], sums[1], after, results, sums[2])


def _addends(gradient: Gradient) -> tuple[Params, dict[str, Any], dict[str, Any]]:
    """What is summed over micro-batches and devices."""
    return gradient.grads, gradient.means, gradient.fractions


def only_arrays(outputs: Any) -> Tree:
    """Replaces each leaf that is not numeric by None, since it cannot leave a traced function."""
    numeric = jax.Array | np.ndarray | np.generic | int | float
    return jax.tree.map(lambda x: jnp.asarray(x) if isinstance(x, numeric) else None, outputs)


def _sync_across_replicas(before: Any, after: Any) -> Any:
    """Averages one array of the model's state. One that the model left alone stays exact."""
    if after is before:
        return before
    after = jax.lax.stop_gradient(jnp.asarray(after))
    if jnp.issubdtype(after.dtype, jnp.inexact):
        # Dividing first, since the sum of large finite numbers may not be finite.
        return jax.lax.psum(after / jax.lax.axis_size(AXIS), AXIS).astype(before.dtype)
    return jax.lax.all_gather(after, AXIS)[0]
