"""The values that `optax.inject_hyperparams` keeps in the optimizer's state."""

from collections import Counter
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.extend import core

from flowtrain._util.checks import choices

from .gradients import equations
from .optimizers import Optimizers
from .state import named


class Hyperparam(NamedTuple):
    path: str  # of the leaf in the optimizer's state
    value: Any
    scheduled: bool


def find(opt_state: Any) -> dict[str, Hyperparam]:
    """Each scalar hyperparameter by name. Where names repeat, the group's label goes in front."""
    leaves = named(opt_state)
    found = []
    for path, value in leaves.items():
        owner, marker, name = f"/{path}".rpartition("/hyperparams/")
        if marker and not np.ndim(value):
            schedule = f"{owner}/hyperparams_states/{name}/"
            scheduled = any(f"/{other}/".startswith(schedule) for other in leaves)
            group = [part for part in owner.split("/") if part and not part.startswith("inner_")]
            found.append((group, name, Hyperparam(path, value, scheduled)))
    counts = Counter(name for _, name, _ in found)
    return {
        "/".join([*group, name]) if counts[name] > 1 else name: hyperparam
        for group, name, hyperparam in found
    }


def logged_each_step(opt_state: Any) -> dict[str, Any]:
    return {
        name: hyperparam.value
        for name, hyperparam in find(opt_state).items()
        if hyperparam.scheduled or name.endswith("learning_rate")
    }


def settable(opt_state: Any, name: str) -> Hyperparam:
    found = find(opt_state)
    example = f"optax.inject_hyperparams(optax.adam)({name.rpartition('/')[2]}=1e-3)"
    if not found:
        raise ValueError(
            f"Cannot set {name!r}: the optimizer keeps no hyperparameters in its state. "
            f"Build it like this: {example}"
        )
    if name not in found:
        raise ValueError(f"The optimizer has no hyperparameter {name!r}. {choices(name, found)}")
    if found[name].scheduled:
        raise ValueError(
            f"Cannot set {name!r}: it follows an Optax schedule, which would overwrite the value "
            f"at the next step. Give it a number instead: {example}"
        )
    if np.issubdtype(found[name].value.dtype, np.integer):
        raise ValueError(f"Cannot set {name!r}: it was given as an int. Write 1.0 rather than 1.")
    return found[name]


def check_precision(opt_state: Any) -> None:
    for name, hyperparam in find(opt_state).items():
        if hyperparam.value.dtype.itemsize == 2 and name.endswith(("b1", "b2")):
            raise ValueError(
                f"The hyperparameter {name!r} is {hyperparam.value.dtype}, which rounds it and can "
                "give NaN. Use optax.inject_hyperparams(..., hyperparam_dtype=jnp.float32)."
            )


def constants(optimizers: Optimizers, opt_state: Any, params: Any) -> list[float]:
    """The numbers built into the optimizer, by which a resume notices changed settings."""
    traced = jax.make_jaxpr(optimizers.update)(params, opt_state, params, value=np.float32(0))
    numbers = {
        abs(float(f"{float(np.real(operand.val)):.6g}"))
        for equation in equations(traced.jaxpr)
        for operand in equation.invars
        if isinstance(operand, core.Literal) and not np.ndim(operand.val)
    }
    return sorted(filter(np.isfinite, numbers))
