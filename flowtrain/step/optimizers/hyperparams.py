"""The values that `tracked` and `optax.inject_hyperparams` keep in the optimizer's state."""

from collections import Counter
from typing import Any, NamedTuple

import numpy as np

from ..._util.checks import choices
from ..._util.trees import named


class UnknownHyperparam(KeyError, ValueError):
    """A KeyError to a mapping's users, and a ValueError to those who passed a setter the name."""

    __str__ = ValueError.__str__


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


def _example(name: str) -> str:
    if (argument := name.rpartition("/")[2]) == "learning_rate":
        return "flowtrain.tracked(optax.adam, 1e-3)"
    return f"optax.inject_hyperparams(optax.adam)({argument}=1e-3)"


def lookup(opt_state: Any, name: str) -> Hyperparam:
    found = find(opt_state)
    if not found:
        raise UnknownHyperparam(
            f"There is no {name!r} to read or set: the optimizer keeps no hyperparameters in its "
            f"state. Build it like this: {_example(name)}"
        )
    if name not in found:
        raise UnknownHyperparam(
            f"The optimizer has no hyperparameter {name!r}. {choices(name, found)}"
        )
    return found[name]


def settable(opt_state: Any, name: str) -> Hyperparam:
    found = lookup(opt_state, name)
    if found.scheduled:
        raise ValueError(
            f"Cannot set {name!r}: it follows an Optax schedule, which would overwrite the value "
            f"at the next step. Give it a number instead: {_example(name)}"
        )
    if np.issubdtype(found.value.dtype, np.integer):
        raise ValueError(f"Cannot set {name!r}: it was given as an int. Write 1.0 rather than 1.")
    return found


def check_precision(opt_state: Any) -> None:
    for name, hyperparam in find(opt_state).items():
        if hyperparam.value.dtype.itemsize == 2 and name.endswith(("b1", "b2")):
            raise ValueError(
                f"The hyperparameter {name!r} is {hyperparam.value.dtype}, which rounds it and can "
                "give NaN. Use optax.inject_hyperparams(..., hyperparam_dtype=jnp.float32)."
            )
