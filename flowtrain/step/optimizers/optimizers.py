"""A model's optimizer, or its several optimizers, each with the parameters that it trains."""

from collections.abc import Callable, Collection, Mapping
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import optax
from optax import contrib

from ..._util.checks import choices
from ..._util.trees import fitting, matching, named, nodes_of, typed_like, with_named
from ...model.state import Params
from . import late_starts

Objective = Callable[[Params], tuple[jax.Array, Params]]
"""The whole batch's mean loss at some parameters, and its gradient."""


_LINE_SEARCHES = optax.ScaleByZoomLinesearchState, optax.ScaleByBacktrackingLinesearchState


class Optimizers:
    """Gives one optimizer and a dict of several the same `init` and `update`.

    `given` is what the model's `optimizer` method returned. `late_starts` has, for each parameter
    that joined an optimizer under way, that optimizer's count at the time.
    """

    def __init__(self, given: Any, params: Params, untrained: Collection[str]) -> None:
        names = list(named(params))
        self.late_starts: Mapping[str, int] = {}
        self._several = isinstance(given, Mapping)
        self._parts: dict[str, tuple[Any, set[str]]] = {}
        free = {name for name in names if name not in untrained}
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
    """The arrays of a state that fit one that trains other parameters, by their paths in that."""
    arrays, wanted = {unrestricted_path(path): x for path, x in named(old).items()}, named(fresh)
    found = {path: arrays[key] for path in wanted if (key := unrestricted_path(path)) in arrays}
    return {path: typed_like(wanted[path], found[path]) for path in fitting(wanted, found)}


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


def initial_state(optimizer: Any, params: Params) -> Any:
    """As `optimizer.init`, but already in the structure that every later state has."""
    state = optimizer.init(params)
    _check_supported(state, params)
    if not nodes_of(state, optax.MonitorState):  # which gains its measurements at the first update
        return state

    def first_update(state: Any, params: Params) -> Any:
        loss = jnp.float32(0)
        extra = extra_arguments(state, params, params, lambda at: (loss, at), {"value": loss})
        return optimizer.update(params, state, params, **extra)[1]

    later = jax.eval_shape(first_update, state, params)
    return with_named(jax.tree.map(jnp.zeros_like, later), named(state))


def _check_supported(opt_state: Any, params: Params) -> None:
    if nodes_of(opt_state, contrib.DifferentiallyPrivateAggregateState):
        raise ValueError(
            "optax.contrib.dpsgd and differentially_private_aggregate need each example's gradient "
            "on one device. In train_step, clip with ctx.gradient(state, batch, per_example=clip) "
            "and add the noise, then apply a plain optimizer. See docs/reference/models.md."
        )
    if nodes_of(opt_state, optax.LookaheadState) and not isinstance(params, optax.LookaheadParams):
        raise ValueError(
            "optax.lookahead needs the parameters to be a pair of fast and slow ones. Use its "
            "inner optimizer, keep the slow weights with init_extra, and mix the two in "
            "train_step. docs/reference/models.md has the recipe."
        )


def extra_arguments(
    opt_state: Any, params: Params, grads: Params, objective: Objective, given: dict[str, Any]
) -> dict[str, Any]:
    """Completes the keyword arguments of an optimizer's `update`."""

    def at(trained: Params) -> tuple[jax.Array, Params]:
        """An optimizer that trains only some parameters passes a tree with only those."""
        value, grads = objective(with_named(params, named(trained)))
        return value, with_named(trained, named(grads))

    # Differentiating through the sum over devices would give each device only its own share.
    @jax.custom_jvp
    def value_fn(trained: Params) -> jax.Array:
        return at(trained)[0]

    @value_fn.defjvp
    def _(primals: tuple[Params], tangents: tuple[Params]) -> tuple[jax.Array, jax.Array]:
        value, grads = at(*primals)
        return value, optax.tree.vdot(grads, *tangents).real.astype(value.dtype)

    needed: dict[str, Any] = {}
    if nodes_of(opt_state, _LINE_SEARCHES):
        value = given["value"] if "value" in given else value_fn(params)
        needed |= {"value": value, "grad": grads, "value_fn": lambda trained: value_fn(trained)}
    if nodes_of(opt_state, contrib.HutchinsonState):
        needed["obj_fn"] = value_fn
    if nodes_of(opt_state, contrib.SAMState):  # it accepts no other argument
        return {"grad_fn": given.get("grad_fn", lambda trained, _: at(trained)[1])}
    return needed | given
