"""An optimizer that keeps its learning rate in its state, where `hyperparams.py` finds it.

A plain optimizer has only a count there. `optax.inject_hyperparams` has the rate, but it makes
arrays of all other arguments too and counts a schedule's steps itself, which changes the weights.
"""

import numbers
from collections.abc import Callable
from functools import partial
from typing import Any

import jax.numpy as jnp
import optax
from jax.extend import core

_RATE = "learning_rate"


def tracked(
    optimizer: Callable[..., Any], learning_rate: float | Callable[[Any], Any], **options: Any
) -> optax.GradientTransformationExtraArgs:
    """`optimizer(learning_rate, **options)`, with the rate logged at each step as "learning_rate".

    A rate that is a number can also be set during the run, by `flowtrain ctl` or a callback. A step
    in which `optax.MultiSteps` or the like makes no update logs the rate of the last one.

    Args:
        optimizer: A function such as `optax.adam`, whose first argument is the learning rate.
        learning_rate: A number or an Optax schedule.
        **options: The function's other arguments.

    Examples:
        >>> schedule = optax.cosine_decay_schedule(1e-3, 10_000)
        >>> adamw = tracked(optax.adamw, schedule, weight_decay=0.05)
        >>> clipped = optax.chain(optax.clip_by_global_norm(1.0), adamw)
    """
    if not callable(optimizer):
        raise TypeError(
            "tracked takes the function that makes an optimizer, but got a "
            f"{type(optimizer).__name__}. Do not call it yourself: tracked(optax.adam, 1e-3)."
        )
    if callable(learning_rate):
        return _with_schedule(partial(optimizer, **options), learning_rate)
    if not isinstance(learning_rate, numbers.Real):
        raise TypeError(
            f"learning_rate must be a number or a schedule, but it is {learning_rate!r:.80}."
        )
    return _with_number(partial(optimizer, **options), float(learning_rate))


def _with_number(make: Callable[[Any], Any], first: float) -> Any:
    def weakly_typed(learning_rate: Any) -> Any:
        """As a Python number is, so that it does not widen 16-bit updates."""
        return make(jnp.full_like(0.0, learning_rate))

    return optax.inject_hyperparams(weakly_typed, hyperparam_dtype=float)(first)


def _with_schedule(make: Callable[[Any], Any], schedule: Callable[[Any], Any]) -> Any:
    """The optimizer calls the schedule with its own count, and the state keeps what that gave."""

    def state_of(count: Any, rate: Any, inner: Any) -> Any:
        rates, schedules = {_RATE: jnp.asarray(rate, float)}, {_RATE: {"count": jnp.copy(count)}}
        return optax.InjectStatefulHyperparamsState(count, rates, schedules, inner)

    def init(params: Any) -> Any:
        count = jnp.zeros([], jnp.int32)
        return state_of(count, schedule(count), make(schedule).init(params))

    def update(grads: Any, state: Any, params: Any = None, **extra: Any) -> tuple[Any, Any]:
        used, trace = [], core.get_opaque_trace_state()

        def noting(count: Any) -> Any:
            if core.get_opaque_trace_state() != trace:
                raise ValueError(
                    "The optimizer calls its schedule inside a cond or a loop, where it cannot be "
                    "tracked. Wrap it from outside: optax.MultiSteps(tracked(optax.adam, rate), 4)"
                )
            used.append(schedule(count))
            return used[-1]

        optimizer = optax.with_extra_args_support(make(noting))
        updates, inner = optimizer.update(grads, state.inner_state, params, **extra)
        if not used:
            raise ValueError(
                "The optimizer that tracked was given never calls its schedule. Its first argument "
                "must be the learning rate."
            )
        return updates, state_of(optax.safe_increment(state.count), used[-1], inner)

    return optax.GradientTransformationExtraArgs(init, update)
