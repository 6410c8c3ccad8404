"""Counting a step's floating-point operations, as figures of FLOP/s count them."""

import math
from typing import Any

from jax.extend import core
from jax.interpreters import partial_eval


def count_flops(jaxpr: Any) -> float:
    """The multiplications and additions in matrix products and convolutions, on all devices.

    What no output depends on is left out, as the compiler leaves it out. A `cond` counts as its
    largest branch, and a `while` loop as one iteration.
    """
    return _of_jaxpr(partial_eval.dce_jaxpr(jaxpr, [True] * len(jaxpr.outvars))[0])


def _of_jaxpr(jaxpr: Any) -> float:
    return sum(map(_of_equation, jaxpr.eqns))


def _of_equation(equation: Any) -> float:
    name, params = equation.primitive.name, equation.params
    if name in ("dot_general", "conv_general_dilated"):
        return 2 * math.prod(equation.outvars[0].aval.shape) * _products_per_entry(equation)
    if name == "pallas_call":  # its jaxpr is that of one block
        return float(getattr(params["cost_estimate"], "flops", 0))
    inner = [_of_jaxpr(jaxpr) for jaxpr in core.jaxprs_in_params(params)]
    if name == "cond":
        return max(inner)
    repeats: int = params["length"] if name == "scan" else 1
    if name == "shard_map":  # JAX has had two names for its axes
        axes = params.get("newly_manual_axes", params.get("manual_axes"))
        repeats = math.prod(params["mesh"].shape[axis] for axis in axes)
    return repeats * sum(inner)


def _products_per_entry(equation: Any) -> float:
    params, (left, right) = equation.params, (x.aval.shape for x in equation.invars)
    if equation.primitive.name == "dot_general":
        return float(math.prod(left[axis] for axis in params["dimension_numbers"][0][0]))
    # The gradient of a strided convolution has zeros between its inputs, which cost nothing.
    features = right[params["dimension_numbers"].rhs_spec[0]]
    return float(math.prod(right) / features / math.prod(params["lhs_dilation"]))
