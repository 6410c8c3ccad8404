"""A model's optimizer, or its several optimizers, each with the parameters that it trains."""

from collections.abc import Collection, Mapping
from functools import partial
from typing import Any

import jax
import optax

from .._util.checks import choices
from .._util.trees import matching, named, typed_like, with_named
from ..model.state import Params
from . import late_starts
from .special_optimizers import Objective, extra_arguments, initial_state


class Optimizers:
    """Gives one optimizer and a dict of several the same `init` and `update`.

    `given` is what the model's `optimizer` method returned. `late_starts` has, for each parameter
    that joined an optimizer under way, that optimizer's count at the time.
    """

    def __init__(self, given: Any, params: Params, frozen: Collection[str]) -> None:
        names = list(named(params))
        self.late_starts: Mapping[str, int] = {}
        self._several = isinstance(given, Mapping)
        self._parts: dict[str, tuple[Any, set[str]]] = {}
        free = {name for name in names if name not in frozen}
        if not free:
            raise ValueError(
                "There is nothing to train: every parameter is frozen, or forward() calls no "
                "layer that has any."
            )
        for pattern, optimizer in (given if self._several else {"": given}).items():
            own = matching("optimizer", pattern, names) & free
            self._parts[pattern] = _restricted(optimizer, params, own), own
            free -= own
        if free:
            raise ValueError(
                f"No pattern that optimizer() returned matches {sorted(free)[:10]}. Add one for "
                "these parameters, or list them in the config's freeze."
            )

    def init(self, params: Params) -> Any:
        states = {
            pattern: initial_state(optimizer, params)
            for pattern, (optimizer, _) in self._parts.items()
        }
        return states if self._several else states[""]

    def trained_by(self, only: str | None) -> set[str]:
        """The paths of the parameters that one optimizer trains, or that any does."""
        return {
            name for key, (_, own) in self._parts.items() if only in (None, key) for name in own
        }

    def update(
        self,
        grads: Params,
        opt_state: Any,
        params: Params,
        only: str | None,
        objective: Objective,
        extra: dict[str, Any],
    ) -> tuple[Any, Any]:
        """Returns the new parameters and state. Parameters that are not trained are unchanged."""
        if only is not None and only not in self._parts:
            raise KeyError(
                f"optimizer() returned none named {only!r}. {choices(only, self._parts)}"
            )
        states, changes = dict(opt_state) if self._several else {"": opt_state}, {}
        for pattern, (optimizer, own) in self._parts.items():
            if only in (None, pattern):
                more = extra_arguments(states[pattern], params, grads, objective, extra)
                step = partial(_update, optimizer, grads, params, more)
                starts = {name: at for name, at in self.late_starts.items() if name in own}
                updates, states[pattern] = late_starts.update(step, states[pattern], starts)
                new = named(optax.apply_updates(params, updates))
                changes.update({name: new[name] for name in own})
        return with_named(params, changes), states if self._several else states[""]


def _update(optimizer: Any, grads: Params, params: Params, more: dict[str, Any], state: Any) -> Any:
    return optimizer.update(grads, state, params, **more)


def unrestricted_path(path: str) -> str:
    """The path that an array of the state would have if its optimizer trained every parameter."""
    return f"{path}/".replace("inner_states/inner_own/inner_state/", "").rstrip("/")


def carried_over(old: Any, fresh: Any) -> dict[str, Any]:
    """The arrays of a state that fit one for other frozen parameters, by their paths in that."""
    arrays = {unrestricted_path(path): x for path, x in named(old).items()}
    return {
        path: typed_like(new, array)
        for path, new in named(fresh).items()
        if (array := arrays.get(unrestricted_path(path))) is not None and array.shape == new.shape
    }


def _restricted(optimizer: Any, params: Params, own: set[str]) -> Any:
    if not (hasattr(optimizer, "init") and hasattr(optimizer, "update")):
        raise TypeError(
            f"optimizer() must return an Optax optimizer such as optax.adam(1e-3), but it "
            f"returned {optimizer!r:.80}."
        )
    if len(own) < len(jax.tree.leaves(params)):
        # Parts of a path that start with "inner_" are left out of hyperparameters' names.
        labels = with_named(
            params, {n: "inner_own" if n in own else "other" for n in named(params)}
        )
        parts = {"inner_own": optimizer, "other": optax.set_to_zero()}
        optimizer = optax.partition(parts, lambda _: labels, mask_compatible_extra_args=True)
    return optax.with_extra_args_support(optimizer)
