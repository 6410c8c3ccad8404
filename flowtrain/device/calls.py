"""Several steps in one call to the devices, for steps so small that calling is a real cost."""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend import core

from .gradients import has_convolution
from .state import TrainState
from .step import Packed

_MOST_STEPS, _FEWEST_STEPS, _MOST_BYTES = 128, 4, 1 << 22
_OPERATIONS = {"cpu": 2e10}  # in one call: some tens of milliseconds, which a signal may wait
_ACCELERATOR_OPERATIONS = 2e11


def automatic_steps(jaxpr: Any, batch: Any, platform: str) -> int:
    """It depends on the program alone, never on timing or callbacks, so a resume chooses alike."""
    if platform == "cpu" and has_convolution(jaxpr):
        return 1
    budget = _OPERATIONS.get(platform, _ACCELERATOR_OPERATIONS)
    batch_bytes = sum(array.nbytes for array in jax.tree.leaves(batch))
    steps = int(min(_MOST_STEPS, budget / _operations(jaxpr), _MOST_BYTES / batch_bytes))
    return steps if steps >= _FEWEST_STEPS else 1


def _operations(jaxpr: Any) -> float:
    """A rough count. A loop of unknown length, or a call to the host, counts as endless."""
    total = 1.0
    for equation in jaxpr.eqns:
        name, params = equation.primitive.name, equation.params
        size = sum(math.prod(getattr(result.aval, "shape", ())) for result in equation.outvars)
        if name == "while" or name.endswith("callback"):
            return math.inf
        if name == "dot_general":
            summed = params["dimension_numbers"][0][0]
            total += 2 * size * math.prod(equation.invars[0].aval.shape[axis] for axis in summed)
        elif name == "conv_general_dilated":
            kernel = equation.invars[1].aval.shape
            total += 2 * size * math.prod(kernel) / kernel[params["dimension_numbers"].rhs_spec[0]]
        elif inner := list(core.jaxprs_in_params(params)):
            total += params.get("length", 1) * sum(map(_operations, inner))
        else:
            total += 10 * size  # bound by memory rather than arithmetic
    return total


def looped(step: Callable[[TrainState, Any], Any], names: tuple[str, ...]) -> Callable[..., Any]:
    """`step` on the batches from `span[0]` up to `span[1]` of a stack, with a row of metrics each.

    The bounds are traced, so this compiles once and gives the same bits however a run's steps are
    cut into calls. A `scan` would do neither.
    """

    def train_steps(state: TrainState, batches: Any, span: jax.Array) -> tuple[TrainState, Packed]:
        def one(index: Any, carry: tuple[TrainState, jax.Array]) -> tuple[TrainState, jax.Array]:
            batch = jax.tree.map(
                lambda x: jax.lax.dynamic_index_in_dim(x, index, 0, False), batches
            )
            state, metrics = step(carry[0], batch)
            return state, jax.lax.dynamic_update_index_in_dim(carry[1], metrics.vector, index, 0)

        rows = jnp.zeros((len(jax.tree.leaves(batches)[0]), len(names)), jnp.float32)
        state, rows = jax.lax.fori_loop(span[0], span[1], one, (state, rows))
        return state, Packed(rows, names)

    return train_steps
