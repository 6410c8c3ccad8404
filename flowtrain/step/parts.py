"""What the model returns where the user has asked for a batch in parts, and how that is joined.

There is one rule. An array is joined along its first axis, and a scalar is averaged.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from .._util.trees import combine, named, with_named
from ..model.axis import AXIS
from ..model.state import Tree
from ..model.unusable import Unusable

_EXAMPLES_FIRST = "Under accumulate, per_device or local steps, put the examples on its first axis."

PerDevice = Callable[[Tree, Tree], tuple[Tree, Tree]]
"""Maps what all devices share and one device's slice to a shared result and a sliced one."""

Spread = Callable[[PerDevice], PerDevice]
"""Makes such a function one of the whole batch, with the axis "batch" bound in it."""


def only_arrays(outputs: Any) -> Tree:
    """Replaces each leaf that is not numeric by None, since it cannot leave a traced function."""
    numeric = jax.Array | np.ndarray | np.generic | int | float
    return jax.tree.map(lambda x: jnp.asarray(x) if isinstance(x, numeric) else None, outputs)


def joinable(results: Tree, size: int, with_scalars: bool) -> Tree:
    """The results of `size` examples. Those that the rule could get wrong are refused if used."""

    def checked(path: Any, x: jax.Array) -> Any:
        if len(x) == size if x.ndim else with_scalars:
            return x
        return Unusable(
            f"The model's result{jax.tree_util.keystr(path)} has the shape {list(x.shape)} for a "
            f"part of the batch with {size} examples, so the parts cannot be joined. "
            + _EXAMPLES_FIRST
        )

    return jax.tree.map_with_path(checked, only_arrays(results))


def join_micro_batches(stacked: Tree) -> Tree:
    """Puts the examples of interleaved micro-batches, which the first axis counts, in order."""

    def joined(x: jax.Array) -> jax.Array:
        if x.ndim == 1:
            return x.mean(dtype=jnp.float32)
        return x.swapaxes(0, 1).reshape(len(x) * x.shape[1], *x.shape[2:])

    return jax.tree.map(joined, stacked)


def join_uneven(results: list[Tree]) -> Tree:
    """Joins the results of the equal micro-batches to those of a last, smaller one, if any."""
    first, last = results[0], results[-1]
    if first is last:
        return first
    others = named(last)

    def joined(name: str, x: jax.Array) -> Any:
        if not x.ndim:  # under `accumulate`, no scalar comes from the examples
            return x
        if name in others and x.shape[1:] == others[name].shape[1:]:
            return jnp.concatenate([x, others[name]])
        return Unusable(f"The parts of {name!r} cannot be joined. {_EXAMPLES_FIRST}")

    return with_named(first, {name: joined(name, x) for name, x in named(first).items()})


def for_joining(results: Tree) -> tuple[Tree, Tree]:
    """A device's results as the two halves that a `PerDevice` returns. `combine` undoes it."""

    def mean(x: jax.Array) -> Any:
        return x if jax.lax.axis_size(AXIS) == 1 else jax.lax.pmean(x.astype(jnp.float32), AXIS)

    scalars = jax.tree.map(lambda x: None if x.ndim else mean(x), results)
    return scalars, jax.tree.map(lambda x: x if x.ndim else None, results)


def joining(spread: Spread, fn: PerDevice) -> PerDevice:
    """As `spread(fn)`, but the second result may have scalars too."""

    def on_device(shared: Tree, sliced: Tree) -> tuple[Tree, Tree]:
        same, own = fn(shared, sliced)
        scalars, arrays = for_joining(own)
        return (same, scalars), arrays

    def on_all(shared: Tree, sliced: Tree) -> tuple[Tree, Tree]:
        (same, scalars), arrays = spread(on_device)(shared, sliced)
        return same, combine(scalars, arrays)

    return on_all


def cut_evenly(tree: Tree, count: int) -> Tree:
    """Gives each array a new first axis, for `count` parts of consecutive examples."""
    return jax.tree.map(lambda x: x.reshape(count, len(x) // count, *x.shape[1:]), tree)
