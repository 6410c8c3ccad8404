"""Several steps in one call to the devices, for steps so small that calling is a real cost."""

import math
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp

from ..model.state import Batch, Params, TrainState, Tree
from .jaxprs import count_operations, has_convolution
from .train_step import StepResults

_MOST_STEPS, _FEWEST_STEPS = 128, 4
_MOST_BATCH_BYTES, _MOST_RESULT_BYTES = 1 << 22, 1 << 26
_OPERATIONS = {"cpu": 2e10}  # in one call: some tens of milliseconds, which a signal may wait
_TPU_OPERATIONS = 2e11


def automatic_steps(jaxpr: Any, batch: Batch, platform: str) -> int:
    """Chooses the steps in a call from the model's own step, never from timing or callbacks.

    Fused and single steps may differ in their last bits, so a resume must choose alike.
    """
    if platform == "gpu":  # XLA makes it wait for the host at each turn of a loop like `fuse`'s
        return 1
    if platform == "cpu" and has_convolution(jaxpr):
        return 1
    budget = _OPERATIONS.get(platform, _TPU_OPERATIONS)
    steps = int(
        min(_MOST_STEPS, budget / count_operations(jaxpr), _MOST_BATCH_BYTES / (_bytes(batch) or 1))
    )
    return steps if steps >= _FEWEST_STEPS else 1


def steps_within_memory(steps: int, observed: Mapping[str, Tree], every: Mapping[str, int]) -> int:
    """Shortens a fused call whose `inside_step` results would be large. It stays fused."""
    each_step = sum(_bytes(result) / every[key] for key, result in observed.items())
    return min(steps, max(2, int(_MOST_RESULT_BYTES / (each_step + 1))))


def _bytes(tree: Tree) -> int:
    return sum(math.prod(x.shape) * x.dtype.itemsize for x in jax.tree.leaves(tree))


def fuse(step: Any, every: Mapping[str, int]) -> Callable[..., tuple[TrainState, StepResults]]:
    """Runs `step` on the batches from `span[0]` up to `span[1]` of a stack.

    The bounds are traced, so this compiles once and gives the same bits however a run's steps are
    cut into calls. A `scan` would do neither.

    Args:
        step: A jitted `step(state, constants, batch, periodic)`. With `periodic`, it also runs the
            observers that skip steps. The other steps use a program without them, and so pay
            nothing for the arrays that they read.
        every: Each observer's period. Its result for batch `i` goes to row `i // every`.
    """
    periods = set(every.values()) - {1}

    def train_steps(
        state: TrainState, constants: Params, batches: Batch, span: jax.Array
    ) -> tuple[TrainState, StepResults]:
        def batch_at(index: Any) -> Batch:
            return jax.tree.map(lambda x: jax.lax.dynamic_index_in_dim(x, index, 0, False), batches)

        def run(start: Any, stop: Any, carry: Any, periodic: bool) -> Any:
            def one(index: Any, carry: Any) -> tuple[TrainState, StepResults]:
                state, results = step(carry[0], constants, batch_at(index), periodic)
                return state, _stored(carry[1], results, index, state.step, every)

            return jax.lax.fori_loop(start, stop, one, carry)

        def up_to_due_step(position: tuple[Any, Any]) -> tuple[Any, Any]:
            index, carry = position
            gaps = jnp.array([period - 1 - carry[0].step % period for period in periods])
            due = jnp.minimum(index + gaps.min(), span[1])
            stop = jnp.minimum(due + 1, span[1])
            return stop, run(due, stop, run(index, due, carry, False), True)

        one_row = step.eval_shape(state, constants, batch_at(0), bool(periods))[1]
        carry = state, _empty(one_row, len(jax.tree.leaves(batches)[0]), every)
        if periods:
            _, carry = jax.lax.while_loop(
                lambda p: p[0] < span[1], up_to_due_step, (span[0], carry)
            )
        else:
            carry = run(span[0], span[1], carry, False)
        return carry

    return train_steps


def _empty(one_row: StepResults, steps: int, every: Mapping[str, int]) -> StepResults:
    def zeros(tree: Tree, rows: int) -> Tree:
        return jax.tree.map(lambda x: jnp.zeros((rows, *x.shape[1:]), x.dtype), tree)

    observed = {key: zeros(x, math.ceil(steps / every[key])) for key, x in one_row.observed.items()}
    return StepResults(zeros(one_row.metrics, steps), observed, one_row.names)


def _stored(
    rows: StepResults, new: StepResults, index: Any, step: Any, every: Mapping[str, int]
) -> StepResults:
    def store(buffers: Tree, values: Tree, period: int) -> Tree:
        def store_one(buffer: jax.Array, value: jax.Array) -> jax.Array:
            if period > 1:
                value = jnp.where(step % period == 0, value, buffer[index // period])
            return jax.lax.dynamic_update_slice_in_dim(buffer, value, index // period, 0)

        return jax.tree.map(store_one, buffers, values)

    observed = {key: store(rows.observed[key], x, every[key]) for key, x in new.observed.items()}
    return StepResults(store(rows.metrics, new.metrics, 1), rows.observed | observed, rows.names)
