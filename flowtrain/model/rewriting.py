"""Replacing some of the operations in a traced function."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import jax
from jax.extend import core


class Rewrite:
    """A subclass says which equations of a trace to replace, and by what."""

    axis_env: Sequence[tuple[str, int]] = ()

    def is_chosen(self, equation: Any) -> bool:
        raise NotImplementedError

    def replacement(self, equation: Any, *operands: Any) -> Any:
        raise NotImplementedError

    def enters(self, equation: Any) -> bool:
        """Whether to look into the functions that the equation calls."""
        return True

    def effects(self, traced: Any) -> Any:
        """The effects that a jaxpr or an equation still has once it is rewritten."""
        return traced.effects

    def replaced(self, equation: Any) -> Any:
        """The equation that takes a chosen one's place: by default, a call of `replacement`."""
        replacement = jax.jit(partial(self.replacement, equation))
        with jax.disable_jit(False):
            (call,) = jax.make_jaxpr(replacement)(*(v.aval for v in equation.invars)).eqns
        return call.replace(invars=equation.invars, outvars=equation.outvars)

    def __call__(self, fn: Callable[..., Any], *args: Any, also: "Rewrite | None" = None) -> Any:
        """`fn(*args)`, rewritten by this and by `also`. Its results must be arrays."""
        trace = jax.make_jaxpr(lambda: fn(*args), axis_env=self.axis_env, return_shape=True)
        jaxpr, shapes = trace()
        jaxpr = also._jaxprs(jaxpr) if also else jaxpr
        results = core.jaxpr_as_fun(self._jaxprs(jaxpr))()
        return jax.tree.unflatten(jax.tree.structure(shapes), results)

    def _jaxprs(self, value: Any) -> Any:
        """Rewrites a jaxpr, or the jaxprs in one of an equation's parameters."""
        if type(value) is tuple:
            return tuple(map(self._jaxprs, value))
        if isinstance(value, core.Jaxpr):
            equations = [self._equation(e) if self._changes(e) else e for e in value.eqns]
            return value.replace(eqns=equations, effects=self.effects(value))
        if hasattr(value, "consts"):  # before JAX 0.12, a closed jaxpr is a wrapper around one
            return value.replace(jaxpr=self._jaxprs(value.jaxpr))
        return value

    def _changes(self, equation: Any) -> bool:
        inner = core.jaxprs_in_params(equation.params) if self.enters(equation) else ()
        return self.is_chosen(equation) or any(self._changes(e) for x in inner for e in x.eqns)

    def _equation(self, equation: Any) -> Any:
        if self.is_chosen(equation):
            return self.replaced(equation)
        params = {name: self._jaxprs(value) for name, value in equation.params.items()}
        return equation.replace(params=params, effects=self.effects(equation))
