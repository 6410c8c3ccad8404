"""Loading what still fits of a checkpoint's state into a new run, for `Branch`."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from ..._util.text import some
from ..._util.trees import fitting, named, same_but_for_precision
from ...checkpoint.checkpoint import Checkpoint
from ...model.networks.network import Wanted
from ...parallel.live_state import LiveState
from ...step.optimizers import hyperparams, late_starts
from ...step.optimizers.state_paths import counterparts, roles
from ...weights.lazy import LazyDict, lazy_arrays
from ..run import Run

_IN_MULTI_STEPS = "inner_opt_state/"


def weights(checkpoint: Checkpoint, wanted: Wanted) -> Mapping[str, Any]:
    """The trained parameters and the model's state, as far as they fit."""
    found = {part: checkpoint.fitting(part, wanted.arrays) for part in ("params", "model_state")}
    if not found["params"]:
        raise ValueError(
            f"No parameter of {checkpoint.path} has the name and shape of one in this model. To "
            "map the names, start from its weights alone: ParamRestore(path, rename={...})."
        )
    if unloaded := sorted(wanted.frozen - wanted.optional - {*found["params"]}):
        raise ValueError(
            f"{checkpoint.path} lacks the frozen {some(unloaded)}, which would stay as they are "
            "initialised. Leave them out of freeze, or start with ParamRestore(path, ignore=...)."
        )
    saved = {part: lazy_arrays(checkpoint, part) for part in found}
    return LazyDict({name: saved[part][name] for part, names in found.items() for name in names})


def load_optimizer(checkpoint: Checkpoint, run: Run, starts: Mapping[str, int]) -> set[str]:
    """Loads all but the settable hyperparameters. Returns the paths of the arrays it has set."""
    live = run.learner.live
    saved, arrays = checkpoint.shapes("opt_state"), named(live.state.opt_state)
    params = named(live.state.params)
    new_roles, old_roles = roles(arrays, params), roles(saved, checkpoint.specs("params"))
    new_params = params.keys() - checkpoint.fitting("params", params)
    settings = [h.path for h in hyperparams.find(live.state.opt_state).values() if not h.scheduled]
    # A count with no moments beside it is a schedule's.
    schedules = [path for path, role in new_roles.items() if role.fields == {"count"}]

    pairs = counterparts(new_roles, old_roles)
    fit = set(
        fitting(arrays, {new: saved[old] for new, old in pairs.items()}, same_but_for_precision)
    )

    def carries_over(path: str, old: str) -> bool:
        if path in schedules:  # inside MultiSteps it counts updates, and outside it steps
            return (_IN_MULTI_STEPS in path) == (_IN_MULTI_STEPS in old)
        return path in fit and path not in settings and new_roles[path].param not in new_params

    sources = {path: old for path, old in pairs.items() if carries_over(path, old)}
    live.load(checkpoint, "opt_state", sources)
    counts = [path for path in schedules if path not in sources]  # which must not start from 0
    live.assign("opt_state", {path: _updates_so_far(checkpoint, path) for path in counts})
    opt_state, starts = late_starts.settle(live.state.opt_state, sources, starts)
    run.freezing.set_late_starts(starts)
    live.state = live.state._replace(opt_state=opt_state)
    return {*sources, *counts}


def _updates_so_far(checkpoint: Checkpoint, path: str) -> Any:
    """The step or, inside `optax.MultiSteps`, the updates that the saved one had made."""
    outer = [name for name in checkpoint.specs("opt_state") if name.endswith("gradient_step")]
    if outer and _IN_MULTI_STEPS in path:
        return checkpoint.read("opt_state", only=outer[:1])[outer[0]]
    return np.int32(checkpoint.contents["step"])


def load_hyperparams(
    checkpoint: Checkpoint, live: LiveState, before: Mapping[str, float], now: Mapping[str, float]
) -> dict[str, float]:
    """Loads and returns each injected value whose initial value is the same `before` and `now`."""
    paths = [path for path in checkpoint.specs("opt_state") if "hyperparams" in path]
    saved = hyperparams.find(checkpoint.read("opt_state", only=paths))
    kept = {name: float(saved[name].value) for name in now if before.get(name) == now[name]}
    found = hyperparams.find(live.state.opt_state)
    live.assign("opt_state", {found[name].path: value for name, value in kept.items()})
    return kept
