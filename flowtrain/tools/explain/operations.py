"""Running a traced function an operation at a time, to see where each NaN or infinity began.

`jax_debug_nans` stops at the first NaN of all, even one that a mask is about to discard, and it
ignores infinity. Here every array carries the cause of its own bad entries, so a result leads back
to the operation that is to blame for it.

The arrays stay on the host, and each operation runs on one device. So the devices need room for
only one operation, however the model is sharded in training.
"""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import core

from ..._util.trees import named

_closed = core.ClosedJaxpr  # type: ignore[attr-defined]
_CALLS = {"jit", "closed_call", "custom_jvp_call", "custom_vjp_call", "remat2", "checkpoint"}
_ELEMENTWISE = {
    *("add", "add_any", "sub", "mul", "div", "rem", "pow", "integer_pow", "square", "sqrt"),
    *("rsqrt", "exp", "exp2", "expm1", "log", "log1p", "acos", "asin", "acosh", "atanh"),
    *("erf_inv", "lgamma", "convert_element_type"),
}


class Site(NamedTuple):
    """Where an operation was written: its Python frames, innermost first, and its scopes."""

    frames: tuple[Any, ...] = ()
    scope: str = ""

    def enter(self, equation: Any) -> "Site":
        """A traceback ends at the `jit` or loop around it, which has the rest."""
        traceback, scope = equation.source_info.traceback, str(equation.source_info.name_stack)
        frames = tuple(traceback.frames) if traceback else ()
        return Site(frames + self.frames, f"{self.scope}/{scope}".strip("/"))


class Operation(NamedTuple):
    """One that has given NaN or infinity.

    Attributes:
        name: JAX's name for it, such as "log".
        site: Where it was written.
        operands: The entries that gave `result` if it is elementwise, and else the whole arrays.
        result: One of its bad entries, in its own dtype.
    """

    name: str
    site: Site
    operands: list[Any]
    result: Any


class Cause(NamedTuple):
    """Why an array has NaN or infinity.

    Attributes:
        order: Causes count up from 0 as the function runs.
        argument: The path of the argument that had it already, if one did.
        operation: The one that made it or, for an argument, the first that passed it on.
    """

    order: int
    argument: str | None = None
    operation: Operation | None = None


@dataclass(frozen=True)
class Value:
    """An array. It has a cause only if it has bad entries that are no constant, such as a mask."""

    array: Any
    cause: Cause | None = None


def evaluate(fn: Callable[[Any], Any], arguments: Any, is_users: Callable[[Site], bool]) -> Any:
    """Returns `fn(arguments)` with a `Value` for each array.

    `is_users` chooses the operations that may count as the first to pass an argument on.
    """
    traced, shapes = jax.make_jaxpr(fn, return_shape=True)(arguments)
    interpreter = _Interpreter(is_users)
    inputs = [interpreter.argument(*item) for item in named(arguments).items()]
    return jax.tree.unflatten(jax.tree.structure(shapes), interpreter.call(traced, inputs, Site()))


def _is_float(array: Any) -> bool:
    return hasattr(array, "dtype") and jnp.issubdtype(array.dtype, jnp.inexact)


def _is_bad(array: Any) -> bool:
    return _is_float(array) and not np.isfinite(array).all()


def _off_devices(array: Any) -> Any:
    """NumPy has no type for a random key, nor for the token that orders side effects."""
    if not hasattr(array, "dtype"):
        return array
    if jnp.issubdtype(array.dtype, jax.dtypes.prng_key):
        data = jnp.asarray(np.asarray(jax.random.key_data(array)))
        return jax.random.wrap_key_data(data, impl=jax.random.key_impl(array))
    return np.asarray(array)


class _Interpreter:
    def __init__(self, is_users: Callable[[Site], bool]) -> None:
        self._is_users, self._order = is_users, itertools.count()

    def argument(self, path: str, array: Any) -> Value:
        array = _off_devices(array)
        return Value(array, Cause(next(self._order), path) if _is_bad(array) else None)

    def call(self, function: Any, inputs: Sequence[Value], site: Site) -> list[Value]:
        jaxpr = getattr(function, "jaxpr", function)  # before JAX 0.12, a wrapper has the consts
        consts = [Value(_off_devices(x)) for x in getattr(function, "consts", ())]
        values = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*consts, *inputs], strict=True))

        def read(variable: Any) -> Value:
            if hasattr(variable, "val"):  # a literal
                return Value(np.asarray(variable.val, variable.aval.dtype))
            return values[variable]

        uses = [*(equation.invars for equation in jaxpr.eqns), jaxpr.outvars]
        last_use = {id(variable): index for index, used in enumerate(uses) for variable in used}
        for index, equation in enumerate(jaxpr.eqns):
            results = self._equation(jaxpr, equation, list(map(read, equation.invars)), site)
            values.update(zip(equation.outvars, results, strict=True))
            for variable in (*equation.invars, *equation.outvars):
                if isinstance(variable, core.Var) and last_use.get(id(variable), 0) <= index:
                    values.pop(variable, None)  # or every activation would stay in memory
        return list(map(read, jaxpr.outvars))

    def _equation(self, jaxpr: Any, equation: Any, inputs: list[Value], outer: Site) -> list[Value]:
        name, params = equation.primitive.name, equation.params
        if name in _CALLS:
            function = params["jaxpr"] if "jaxpr" in params else params["call_jaxpr"]
            return self.call(function, inputs, outer.enter(equation))
        if name == "cond":
            branch = params["branches"][int(inputs[0].array)]
            return self.call(branch, inputs[1:], outer.enter(equation))
        if name == "while":
            return self._while(params, inputs, outer.enter(equation))
        if name == "scan" and params["length"]:
            return self._scan(equation, inputs, outer.enter(equation))
        if name == "sharding_constraint":
            return inputs
        variables = [variable for variable in equation.invars if isinstance(variable, core.Var)]
        alone = core.Jaxpr(
            [], variables, equation.outvars, [equation], equation.effects, jaxpr.debug_info
        )
        pairs = zip(equation.invars, inputs, strict=True)
        arrays = [value.array for variable, value in pairs if isinstance(variable, core.Var)]
        return [
            Value(x, self._cause(name, outer.enter(equation), inputs, x) if _is_bad(x) else None)
            for x in map(_off_devices, core.jaxpr_as_fun(_closed(alone, []))(*arrays))
        ]

    def _while(self, params: Any, inputs: list[Value], site: Site) -> list[Value]:
        first, second = params["cond_nconsts"], params["cond_nconsts"] + params["body_nconsts"]
        carry = inputs[second:]
        while self.call(params["cond_jaxpr"], inputs[:first] + carry, site)[0].array:
            carry = self.call(params["body_jaxpr"], inputs[first:second] + carry, site)
        return carry

    def _scan(self, equation: Any, inputs: list[Value], site: Site) -> list[Value]:
        params = equation.params
        body = getattr(params["jaxpr"], "jaxpr", params["jaxpr"])

        def same_shape(outer: Sequence[Any], inner: Sequence[Any]) -> int:
            return sum(a.aval.shape == b.aval.shape for a, b in zip(outer, inner, strict=True))

        # The sliced inputs and the stacked outputs come last, and have one more axis outside.
        whole = same_shape(equation.invars, body.invars)
        carried = same_shape(equation.outvars, body.outvars)
        fixed, carry, rows = inputs[: whole - carried], inputs[whole - carried : whole], {}
        for index in range(params["length"])[:: -1 if params["reverse"] else 1]:
            sliced = [_part(value, index) for value in inputs[whole:]]
            results = self.call(params["jaxpr"], fixed + carry + sliced, site)
            carry, rows[index] = results[:carried], results[carried:]
        columns = zip(*(rows[index] for index in sorted(rows)), strict=True)
        return carry + [Value(_stacked([x.array for x in one]), _first(one)) for one in columns]

    def _cause(self, name: str, site: Site, inputs: list[Value], result: Any) -> Cause | None:
        """NaN comes from NaN if an input has any, else from infinity, and else it begins here."""
        has_nan = bool(np.isnan(result).any())
        bad = np.isnan(result) if has_nan else np.isinf(result)
        floats = [value for value in inputs if _is_float(value.array)]
        if has_nan and (with_nan := _having(np.isnan, floats, bad)):
            cause = _first(with_nan)
        else:
            with_infinity = _having(np.isinf, floats, bad)
            cause = _first(with_infinity)
            if cause is None and with_infinity and not has_nan:
                return None  # a constant infinity is meant, as long as it gives no NaN
        if cause is not None and (cause.operation or not self._is_users(site)):
            return cause
        at = np.unravel_index(bad.argmax(), bad.shape)
        operands = [value.array for value in floats]
        if name in _ELEMENTWISE:
            operands = [np.broadcast_to(array, bad.shape)[at] for array in operands]
        operation = Operation(name, site, operands, result[at])
        return (cause or Cause(next(self._order)))._replace(operation=operation)


def _stacked(arrays: list[Any]) -> Any:
    return np.stack(arrays) if isinstance(arrays[0], np.ndarray) else jnp.stack(arrays)


def _part(value: Value, index: int) -> Value:
    array = value.array[index, ...]
    return Value(array, value.cause if value.cause and _is_bad(array) else None)


def _first(values: Sequence[Value]) -> Cause | None:
    """What an operation has made comes before an argument's infinity, which may be a mask."""
    causes = [value.cause for value in values if value.cause]
    return min(causes, key=lambda cause: (bool(cause.argument), cause.order), default=None)


def _having(test: Any, values: list[Value], bad: Any) -> list[Value]:
    """The values with such entries. If some have them where the result is bad, only those."""
    found = [value for value in values if test(value.array).any()]
    aligned = [x for x in found if x.array.shape != bad.shape or (test(x.array) & bad).any()]
    return aligned or found
