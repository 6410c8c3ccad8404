"""The named axis "batch", and running code that uses it as if there were one device.

Collectives over "batch" must work wherever the model runs, also where the batch is not split by
`shard_map`. Neither of JAX's own ways to bind an axis of size 1 will do. A `vmap` fails on
operations that have no batching rule, and runs both branches of a `cond`. A manual mesh axis among
automatic ones fails on collectives and host callbacks. So the code is traced with the axis bound,
and each collective in the trace is replaced by what it gives on one device.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
from jax.extend import core

AXIS = "batch"


def as_one_device(fn: Callable[..., Any]) -> Callable[..., Any]:
    """Wraps `fn` so that the axis "batch" has size 1 in it. Its results must be arrays."""

    def bound(*args: Any) -> Any:
        trace = jax.make_jaxpr(lambda: fn(*args), axis_env=[(AXIS, 1)], return_shape=True)
        jaxpr, shapes = trace()
        results = core.jaxpr_as_fun(_without_collectives(jaxpr))()
        return jax.tree.unflatten(jax.tree.structure(shapes), results)

    return bound


def _without_collectives(value: Any) -> Any:
    """Rewrites a jaxpr, or the jaxprs in one of an equation's parameters."""
    if type(value) is tuple:
        return tuple(map(_without_collectives, value))
    if isinstance(value, core.Jaxpr):
        equations = [_rewritten(e) if _uses_axis(e) else e for e in value.eqns]
        return value.replace(eqns=equations, effects=_other_effects(value))
    if hasattr(value, "consts"):  # before JAX 0.12, a closed jaxpr is a wrapper around one
        return value.replace(jaxpr=_without_collectives(value.jaxpr))
    return value


def _is_collective(equation: Any) -> bool:
    axes = equation.params.get("axis_name", equation.params.get("axes"))
    return any(isinstance(axis, str) and axis == AXIS for axis in jax.tree.leaves(axes))


def _uses_axis(equation: Any) -> bool:
    inner = core.jaxprs_in_params(equation.params)
    return _is_collective(equation) or any(_uses_axis(e) for jaxpr in inner for e in jaxpr.eqns)


def _other_effects(traced: Any) -> set[Any]:
    return {effect for effect in traced.effects if getattr(effect, "name", None) != AXIS}


def _rewritten(equation: Any) -> Any:
    if not _is_collective(equation):
        params = {name: _without_collectives(value) for name, value in equation.params.items()}
        return equation.replace(params=params, effects=_other_effects(equation))

    def on_one_device(*operands: Any) -> Any:
        # The collective's own batching rule knows its result for a single participant.
        collective = partial(equation.primitive.bind, **equation.params)
        results = jax.vmap(collective, axis_name=AXIS, axis_size=1)(*(x[None] for x in operands))
        return jax.tree.map(lambda x: x[0], results)

    with jax.disable_jit(False):
        (call,) = jax.make_jaxpr(jax.jit(on_one_device))(*(v.aval for v in equation.invars)).eqns
    return call.replace(invars=equation.invars, outvars=equation.outvars)
