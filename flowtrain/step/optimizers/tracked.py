"""An optimizer that keeps its learning rate in its state, where `hyperparams.py` finds it.

A plain optimizer has only a count there. `optax.inject_hyperparams` has the rate, but it makes
arrays of all other arguments too and counts for itself, and so gives slightly other weights.
"""

import numbers
from collections.abc import Callable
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
        optimizer: A function such as `optax.adam`, whose first argument may be a schedule.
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
    is_schedule = callable(learning_rate)
    if not (is_schedule or isinstance(learning_rate, numbers.Real)):
        raise TypeError(
            f"learning_rate must be a number or a schedule, but it is {learning_rate!r:.80}."
        )

    def given(count: Any) -> Any:
        return learning_rate(count) if callable(learning_rate) else learning_rate

    def made(rate: Callable[[Any], Any]) -> Any:
        return optax.with_extra_args_support(optimizer(rate, **options))

    def state_of(count: Any, rate: Any, inner: Any) -> Any:
        schedules = {_RATE: {"count": jnp.copy(count)}} if is_schedule else {}
        rates = {_RATE: jnp.asarray(rate, jnp.float32)}
        return optax.InjectStatefulHyperparamsState(count, rates, schedules, inner)

    def init(params: Any) -> Any:
        count = jnp.zeros([], jnp.int32)
        try:
            inner = made(given).init(params)
        except Exception as error:
            error.add_note(
                "tracked hands the optimizer its rate as a schedule. For one that takes only a "
                "number, use optax.inject_hyperparams."
            )
            raise
        return state_of(count, given(count), inner)

    def update(grads: Any, state: Any, params: Any = None, **extra: Any) -> tuple[Any, Any]:
        used, trace = [], core.get_opaque_trace_state()

        def rate(count: Any) -> Any:
            if core.get_opaque_trace_state() != trace:
                raise ValueError(
                    "The optimizer reads its rate inside a cond or a loop, where it cannot be "
                    "tracked. Wrap it from outside: optax.MultiSteps(tracked(optax.adam, rate), 4)"
                )
            used.append(given(count) if is_schedule else state.hyperparams[_RATE])
            return used[-1]

        updates, inner = made(rate).update(grads, state.inner_state, params, **extra)
        if not used:
            raise ValueError(
                "The optimizer that tracked was given never reads its rate. It must take that as "
                "its first argument, and accept a schedule there."
            )
        return updates, state_of(optax.safe_increment(state.count), used[-1], inner)

    return optax.GradientTransformationExtraArgs(init, update)
