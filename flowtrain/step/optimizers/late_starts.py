"""Bias correction for parameters whose moments began later than the others'.

Optax's Adam has one count for all parameters. A parameter that joins with zero moments under a high
count would get no bias correction, and its first updates would be three to six times too large. So
its update is computed with the count wound back to its own start, as if it had a count of its own.
"""

from collections.abc import Callable, Collection, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import optax

from ..._util.trees import named, with_named
from ...model.state import Params, Tree
from .state_paths import split_path

# In each of these, `count` comes first, and then a tree with an array for each parameter.
_COUNTING = (
    optax.ScaleByAdamState,
    optax.ScaleByAmsgradState,
    optax.ScaleByBeliefState,
    optax.ScaleByNovogradState,
    optax.FactoredState,
)


def _is_counting(node: Any) -> bool:
    return isinstance(node, _COUNTING)


def settle(
    opt_state: Tree, carried: Collection[str], before: Mapping[str, int]
) -> tuple[Tree, dict[str, int]]:
    """Returns the state and the late starts, given the paths of the arrays `carried` over.

    A count restarts from 0 if none of its moments was carried over.
    """
    starts: dict[str, int] = {}
    restarted = {}
    for path, node in jax.tree.leaves_with_path(opt_state, is_leaf=_is_counting):
        if not _is_counting(node):
            continue
        prefix = f"{jax.tree_util.keystr(path, simple=True, separator='/')}/".lstrip("/")
        params = list(named(node[1]))
        old = {
            name for name in params if f"{prefix}{node._fields[1]}/{name}".rstrip("/") in carried
        }
        if old:
            count = int(node.count)
            starts |= {name: before.get(name, 0) if name in old else count for name in params}
        else:
            restarted[f"{prefix}count"] = node.count * 0
    return with_named(opt_state, restarted), {name: at for name, at in starts.items() if at}


def update(
    fn: Callable[[Tree], tuple[Params, Tree]], opt_state: Tree, starts: Mapping[str, int]
) -> tuple[Params, Tree]:
    """Returns `fn(opt_state)`, the updates and the new state, with the late parameters corrected.

    `fn` runs again for each start. The compiler drops all that is not used of each run.
    """
    updates, after = fn(opt_state)
    params = named(updates)
    for start in sorted(set(starts.values())):
        late_updates, late_state = map(named, fn(_wound_back(opt_state, start)))
        names = {name for name, at in starts.items() if at == start}
        updates = with_named(updates, {name: late_updates[name] for name in names})
        own = {path: x for path, x in late_state.items() if split_path(path, params)[1] in names}
        after = with_named(after, own)
    return updates, after


def _wound_back(opt_state: Tree, start: int) -> Tree:
    def back(node: Any) -> Any:
        is_due = _is_counting(node)
        return node._replace(count=jnp.maximum(node.count - start, 0)) if is_due else node

    return jax.tree.map(back, opt_state, is_leaf=_is_counting)
