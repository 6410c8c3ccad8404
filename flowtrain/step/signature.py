"""A digest of what a traced program computes, whatever the text that it was traced from.

Each value's digest comes from its operation and its operands' digests. So the order of the
equations does not count, nor do names, calls, the places of arrays, or whatever no result uses.
"""

import enum
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import numpy as np
from jax.extend import core
from jax.interpreters import partial_eval

from .._util.digests import digest, digest_of_numbers

_CALLS = {"jit", "closed_call", "remat2", "checkpoint", "custom_jvp_call", "custom_vjp_call"}
_SAME_VALUES = {"sharding_constraint", "reshard", "device_put", "copy", "name"}
_FOR_THE_COMPILER = "sharding", "layout", "unroll", "debug_info"


class Signature:
    """Digests the first `count` results of a closed jaxpr, whose arguments have these `names`.

    Attributes:
        digest: One for all of them.
        ingredients: The operations, the jitted functions and the floating-point scalars in it.
    """

    def __init__(self, closed: Any, names: Sequence[str], count: int) -> None:
        self.ingredients: set[str] = set()
        self._constants: dict[int, tuple[Any, str]] = {}
        inputs = [*map(self._constant, closed.consts), *names]
        variables = [*closed.jaxpr.constvars, *closed.jaxpr.invars]
        known = {v: digest(x, _type(v)) for v, x in zip(variables, inputs, strict=True)}
        wanted = [i < count for i in range(len(closed.jaxpr.outvars))]
        # This also takes out of a loop what it computes only to be logged.
        used = partial_eval.dce_jaxpr(closed.jaxpr, wanted, instantiate=True)[0]
        self.digest = digest(self._evaluate(used, known))

    def _constant(self, value: Any) -> str:
        if id(value) not in self._constants:
            aval = jax.typeof(value)
            is_key = jax.numpy.issubdtype(aval.dtype, jax.dtypes.prng_key)
            array = np.asarray(jax.random.key_data(value) if is_key else value)
            found = digest_of_numbers(array)
            if array.size == 1 and array.dtype.kind == "f":
                self.ingredients.add(found.removeprefix("-"))
            self._constants[id(value)] = value, found
        return self._constants[id(value)][1]

    def _evaluate(self, jaxpr: Any, known: dict[Any, str]) -> list[str]:
        def read(atom: Any) -> str:
            is_literal = isinstance(atom, core.Literal)
            return digest(self._constant(atom.val), _type(atom)) if is_literal else known[atom]

        for equation in jaxpr.eqns:
            operands = list(map(read, equation.invars))
            known.update(zip(equation.outvars, self._results(equation, operands), strict=True))
            for written in filter(_is_reference, equation.invars):
                known[written] = self._operation(equation, operands)
        return list(map(read, jaxpr.outvars))

    def _results(self, equation: Any, operands: list[str]) -> list[str]:
        name = equation.primitive.name
        if name in _SAME_VALUES:
            return operands
        if name in _CALLS:
            if not (called := equation.params.get("name", "_")).startswith(("_", "<")):
                self.ingredients.add(called)
            (body,) = (x for x in equation.params.values() if _is_jaxpr(x))
            return self._call(body, operands)[: len(equation.outvars)]
        operation = self._operation(equation, operands)
        return [digest(operation, i, _type(v)) for i, v in enumerate(equation.outvars)]

    def _call(self, body: Any, operands: Sequence[str]) -> list[str]:
        """Returns the results, and then what was written to each reference, as a kernel does."""
        jaxpr = getattr(body, "jaxpr", body)
        known = dict(zip(jaxpr.invars, operands, strict=True))
        for variable, value in zip(jaxpr.constvars, getattr(body, "consts", ()), strict=True):
            known[variable] = digest(self._constant(value), _type(variable))
        results = self._evaluate(jaxpr, known)
        return [*results, *(known[v] for v in filter(_is_reference, jaxpr.invars))]

    def _operation(self, equation: Any, operands: Sequence[str]) -> str:
        name = equation.primitive.name
        self.ingredients.add(name)
        settings = {
            key: self._setting(value)
            for key, value in sorted(equation.params.items())
            if key != "name" and not any(word in key for word in _FOR_THE_COMPILER)
        }
        return digest(name, settings, operands)

    def _setting(self, value: Any) -> Any:
        """Of any other object, such as a function, only the type is the same in each process."""
        if value is None or isinstance(value, int | float | str | enum.Enum | np.dtype | np.number):
            return str(value)
        if isinstance(value, tuple | list):
            return list(map(self._setting, value))
        if isinstance(value, Mapping):
            return sorted(ascii(self._setting(item)) for item in value.items())
        if isinstance(value, np.ndarray):
            return digest_of_numbers(value)
        if _is_jaxpr(value):
            count = len(getattr(value, "jaxpr", value).invars)
            return self._call(value, [f"argument {i}" for i in range(count)])
        return type(value).__name__


def _is_jaxpr(value: Any) -> bool:
    return isinstance(value, core.Jaxpr) or hasattr(value, "consts")


def _is_reference(atom: Any) -> bool:
    return isinstance(atom.aval, jax.ref.AbstractRef)


def _type(atom: Any) -> tuple[Any, str]:
    return getattr(atom.aval, "shape", None), str(getattr(atom.aval, "dtype", None))
