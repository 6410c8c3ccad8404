"""What JAX's tracing shows of a model: where its code is running, and what that code reads."""

from collections.abc import Callable
from typing import Any

import jax
from jax.extend import core
from jax.interpreters import partial_eval

# Differentiation runs a function once for each call, as Python does. Not both classes are exported.
_DIFFERENTIATING = "JVPTrace", "LinearizeTrace"


class Trace:
    """Remembers the transformations under which it was made."""

    def __init__(self) -> None:
        self._trace = _current()

    def may_repeat(self) -> bool:
        """Whether the caller is inside a further one, which may run it often and trace it once."""
        trace = _current()
        while trace is not self._trace and type(trace).__name__ in _DIFFERENTIATING:
            trace = trace.parent_trace
        return trace is not self._trace


def _current() -> Any:
    with core.take_current_trace() as trace:
        return trace


def used_arguments(jaxpr: Any) -> list[bool]:
    """For each of a traced function's arrays, whether a result or an effect depends on it."""
    return list(partial_eval.dce_jaxpr(jaxpr, [True] * len(jaxpr.outvars))[1])


def uses_argument(fn: Callable[[jax.Array], Any], argument: jax.Array) -> bool:
    def arrays(argument: jax.Array) -> list[jax.Array]:
        return [leaf for leaf in jax.tree.leaves(fn(argument)) if isinstance(leaf, jax.Array)]

    return used_arguments(jax.make_jaxpr(arrays)(argument).jaxpr)[-1]
