"""What some of Optax's optimizers need besides the gradient. Each is known by its state's class."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import optax
from optax import contrib

from .._util.trees import named, nodes_of, with_named
from ..model.state import Params

Objective = Callable[[Params], tuple[jax.Array, Params]]
"""The whole batch's mean loss at some parameters, and its gradient."""

_LINE_SEARCHES = optax.ScaleByZoomLinesearchState, optax.ScaleByBacktrackingLinesearchState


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
            "and add the noise, then apply a plain optimizer. docs/models.md has the recipe."
        )
    if nodes_of(opt_state, optax.LookaheadState) and not isinstance(params, optax.LookaheadParams):
        raise ValueError(
            "optax.lookahead needs the parameters to be a pair of fast and slow ones. Use its "
            "inner optimizer, keep the slow weights with init_extra, and mix the two in "
            "train_step. docs/models.md has the recipe."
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
