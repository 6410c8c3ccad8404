"""Has JAX lower and compile each program once, however many tests trace it.

JAX knows a program by the identity of its function, and every trainer makes new ones. Here a
program is known by its trace. Each test still traces its own step, so none can get another's.
"""

from collections import OrderedDict

import jax
import numpy as np
from jax._src import config, core, pjit

_MOST_PROGRAMS = 400  # each takes some 60 memory maps, and Linux allows a process 65,530
_LARGEST_CONSTANT = 1 << 16
# Their other parameters are functions that only differentiation would call.
_ONLY_CALLS = {"custom_jvp_call": "call_jaxpr", "custom_vjp_call": "call_jaxpr"}

lower_afresh = pjit._pjit_lower
_programs = OrderedDict()


def _key(value):
    """Equal only for values that give the same program. Raises TypeError if it cannot tell."""
    if isinstance(value, core.Jaxpr):
        return _jaxpr_key(value), _key(tuple(getattr(value, "consts", ())))
    if type(value).__name__ == "ClosedJaxpr":  # before JAX 0.12, a wrapper has the constants
        return _jaxpr_key(value.jaxpr), _key(tuple(value.consts))
    if type(value) in (tuple, list):
        return tuple(map(_key, value))
    if isinstance(value, np.ndarray | np.generic | jax.Array | float | complex):
        if np.size(value) > _LARGEST_CONSTANT or isinstance(value, core.Tracer):
            raise TypeError
        array = np.asarray(value)
        return array.dtype, array.shape, array.tobytes()
    return type(value), value


def _jaxpr_key(jaxpr):
    numbers = {}

    def variable(one):
        if isinstance(one, core.Literal):
            return one.aval, _key(np.asarray(one.val))
        return one.aval, numbers.setdefault(one, len(numbers))

    def equation(one):
        only = _ONLY_CALLS.get(one.primitive.name)
        params = tuple((name, _key(x)) for name, x in one.params.items() if only in (None, name))
        return one.primitive, params, tuple(map(variable, (*one.invars, *one.outvars))), one.ctx

    inputs = tuple(map(variable, (*jaxpr.constvars, *jaxpr.invars)))
    return inputs, tuple(map(equation, jaxpr.eqns)), tuple(map(variable, jaxpr.outvars))


def lower_once(jaxpr, *arguments, **options):
    try:
        key = (
            _key(jaxpr),
            jaxpr.jaxpr.debug_info,
            arguments,
            *options.items(),
            config.trace_context(),
        )
        program = _programs.pop(key, None)
    except TypeError:
        return lower_afresh(jaxpr, *arguments, **options)
    _programs[key] = program = program or lower_afresh(jaxpr, *arguments, **options)
    if len(_programs) > _MOST_PROGRAMS:
        _programs.popitem(last=False)
    return program
