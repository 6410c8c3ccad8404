"""Loading what still fits of a checkpoint's state into a new run, for `Branch`."""

from collections import Counter
from collections.abc import Mapping
from typing import Any

import jax.numpy as jnp
import numpy as np

from .._util.trees import named, typed_like, with_named
from ..model.wanted import Wanted
from ..parallel.learner import Learner
from ..step import hyperparams, late_starts
from ..step.state_paths import counterparts, roles
from .checkpoint import Checkpoint
from .lazy import LazyDict
from .parts import lazy_arrays

_FLOATS = "float", "bfloat"
_IN_MULTI_STEPS = "inner_opt_state/"


def _fits(saved: Mapping[str, Any] | None, array: Any) -> bool:
    """Floats may change their precision. Any other type must stay as it is."""
    if saved is None or saved["shape"] != list(array.shape):
        return False
    both_float = saved["dtype"].startswith(_FLOATS) and jnp.issubdtype(array.dtype, jnp.floating)
    return bool(both_float or saved["dtype"] == str(array.dtype))


def fitting(checkpoint: Checkpoint, part: str, arrays: Mapping[str, Any]) -> list[str]:
    """The names of the arrays that the checkpoint has under `part`, in the same shape."""
    saved = checkpoint.specs(part)
    return [name for name, array in arrays.items() if _fits(saved.get(name), array)]


def weights(checkpoint: Checkpoint, wanted: Wanted) -> Mapping[str, Any]:
    """The trained parameters and the model's state, as far as they fit."""
    found = {part: fitting(checkpoint, part, wanted.arrays) for part in ("params", "model_state")}
    if not found["params"]:
        raise ValueError(
            f"No parameter of {checkpoint.path} has the name and shape of one in this model. To "
            "map the names, start from its weights alone: ParamRestore(path, rename={...})."
        )
    saved = {part: lazy_arrays(checkpoint, part) for part in found}
    return LazyDict({name: saved[part][name] for part, names in found.items() for name in names})


def load(checkpoint: Checkpoint, learner: Learner, part: str, sources: Mapping[str, str]) -> None:
    """Replaces arrays of one part of the state. `sources` maps their names to the saved ones."""
    tree = getattr(learner.state, part)
    arrays = named(tree)
    shardings = {old: arrays[new].sharding for new, old in sources.items()}
    for name in sources:
        arrays[name].delete()  # or the devices would need room for both
    read = checkpoint.read(part, shardings)
    loaded, uses = {}, Counter(sources.values())
    for new, old in sources.items():
        uses[old] -= 1  # a step cannot donate one array twice
        loaded[new] = typed_like(arrays[new], jnp.copy(read[old]) if uses[old] else read.pop(old))
    learner.state = learner.state._replace(**{part: with_named(tree, loaded)})


def load_optimizer(checkpoint: Checkpoint, learner: Learner, starts: Mapping[str, int]) -> set[str]:
    """Loads all but the settable hyperparameters. Returns the paths of the arrays it has set."""
    saved, arrays = checkpoint.specs("opt_state"), named(learner.state.opt_state)
    params = named(learner.state.params)
    new_roles, old_roles = roles(arrays, params), roles(saved, checkpoint.specs("params"))
    new_params = params.keys() - fitting(checkpoint, "params", params)
    settings = [
        h.path for h in hyperparams.find(learner.state.opt_state).values() if not h.scheduled
    ]
    # A count with no moments beside it is a schedule's.
    schedules = [path for path, role in new_roles.items() if role.fields == {"count"}]

    def carries_over(path: str, old: str) -> bool:
        if path in schedules:  # inside MultiSteps it counts updates, and outside it steps
            return (_IN_MULTI_STEPS in path) == (_IN_MULTI_STEPS in old)
        is_new = path in settings or new_roles[path].param in new_params
        return not is_new and _fits(saved[old], arrays[path])

    pairs = counterparts(new_roles, old_roles).items()
    sources = {path: old for path, old in pairs if carries_over(path, old)}
    load(checkpoint, learner, "opt_state", sources)
    counts = [path for path in schedules if path not in sources]  # which must not start from 0
    learner.load({path: _updates_so_far(checkpoint, path) for path in counts}, "opt_state")
    opt_state, starts = late_starts.settle(learner.state.opt_state, sources, starts)
    learner.set_late_starts(starts)
    learner.state = learner.state._replace(opt_state=opt_state)
    return {*sources, *counts}


def _updates_so_far(checkpoint: Checkpoint, path: str) -> Any:
    """The step or, inside `optax.MultiSteps`, the updates that the saved one had made."""
    outer = [name for name in checkpoint.specs("opt_state") if name.endswith("gradient_step")]
    if outer and _IN_MULTI_STEPS in path:
        return checkpoint.read("opt_state", only=outer[:1])[outer[0]]
    return np.int32(checkpoint.contents["step"])


def load_hyperparams(
    checkpoint: Checkpoint, learner: Learner, before: Mapping[str, float], now: Mapping[str, float]
) -> dict[str, float]:
    """Loads and returns each injected value whose initial value is the same `before` and `now`."""
    paths = [path for path in checkpoint.specs("opt_state") if "hyperparams" in path]
    saved = hyperparams.find(checkpoint.read("opt_state", only=paths))
    kept = {name: float(saved[name].value) for name in now if before.get(name) == now[name]}
    live = hyperparams.find(learner.state.opt_state)
    learner.load({live[name].path: value for name, value in kept.items()}, "opt_state")
    return kept
