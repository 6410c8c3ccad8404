"""The named axis "batch", and running code that uses it as if there were one device.

Collectives over "batch" must work wherever the model runs, also where the batch is not split by
`shard_map`. Neither of JAX's own ways to bind an axis of size 1 will do. A `vmap` fails on
operations that have no batching rule, and runs both branches of a `cond`. A manual mesh axis among
automatic ones fails on collectives and host callbacks. So the code is traced with the axis bound,
and each collective in the trace is replaced by what it gives on one device.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax

from .rewriting import Rewrite

AXIS = "batch"
REPLICA_AXIS = "replica"  # under local steps: across replicas, while AXIS is within one


def as_one_device(fn: Callable[..., Any], also: Rewrite | None = None) -> Callable[..., Any]:
    """Wraps `fn` so that the axis "batch" has size 1 in it. Its results must be arrays."""
    if jax.config.jax_disable_jit:
        return partial(_eagerly, fn)
    return partial(_WithoutCollectives(), fn, also=also)


def _eagerly(fn: Callable[..., Any], *args: Any) -> Any:
    """Leaves the arrays concrete, for someone who has turned `jit` off to look at them."""
    results = jax.vmap(lambda: fn(*args), axis_name=AXIS, axis_size=1)()
    return jax.tree.map(lambda x: x[0], results)


class _WithoutCollectives(Rewrite):
    axis_env = ((AXIS, 1),)

    def is_chosen(self, equation: Any) -> bool:
        axes = equation.params.get("axis_name", equation.params.get("axes"))
        return any(isinstance(axis, str) and axis == AXIS for axis in jax.tree.leaves(axes))

    def enters(self, equation: Any) -> bool:
        """A `shard_map` over the axis binds it anew, to the real devices."""
        mesh = equation.params["mesh"] if equation.primitive.name == "shard_map" else None
        return mesh is None or AXIS not in mesh.axis_names

    def replacement(self, equation: Any, *operands: Any) -> Any:
        # The collective's own batching rule knows its result for a single participant.
        collective = partial(equation.primitive.bind, **equation.params)
        results = jax.vmap(collective, axis_name=AXIS, axis_size=1)(*(x[None] for x in operands))
        return jax.tree.map(lambda x: x[0], results)

    def effects(self, traced: Any) -> set[Any]:
        return {effect for effect in traced.effects if getattr(effect, "name", None) != AXIS}
