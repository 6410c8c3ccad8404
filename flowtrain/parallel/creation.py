"""Creating arrays straight in their shards."""

from collections.abc import Callable, Mapping
from typing import Any

import jax

from .._util.trees import named, typed_like
from ..model.state import Tree
from .layout import Layout

Trees = tuple[Tree, ...]


class Plan:
    """Traces `fn(arg)`, which returns a tuple of trees, and makes them later.

    Attributes:
        shapes: The trees, with shapes and dtypes in place of the arrays.
    """

    def __init__(self, fn: Callable[[Any], Trees], arg: Any) -> None:
        # Outputs that exist already are sent to the devices rather than compiled into the program.
        self._existing: dict[tuple[int, str], Any] = {}
        structures: list[Any] = []

        def computed(arg: Any) -> dict[tuple[int, str], Any]:
            trees = fn(arg)
            structures[:] = [jax.tree.structure(trees), list(_by_key(trees))]
            arrays = _by_key(trees)
            traced = {key: x for key, x in arrays.items() if isinstance(x, jax.core.Tracer)}
            self._existing = {key: x for key, x in arrays.items() if key not in traced}
            return {key: typed_like(x, x) for key, x in traced.items()}

        self._computed, self._arg = jax.jit(computed), arg
        with jax.disable_jit(False):  # only under jit are the computed outputs tracers
            shapes = {**self._computed.eval_shape(arg), **self._existing}
        structure, keys = structures
        self.shapes: Trees = structure.unflatten([_plain(shapes[key]) for key in keys])

    def create(
        self,
        layout: Layout,
        shardings: Trees,
        like: Trees | None = None,
        given: Mapping[str, Any] | None = None,
    ) -> Trees:
        """Returns the trees on the devices.

        Args:
            layout: The devices.
            shardings: Where each array goes.
            like: `shapes` with other dtypes, or with None for arrays that are not wanted.
            given: Values to take in place of the arrays with these names, which are not computed.
                They are looked up once each, in their own order.
        """
        like, given = self.shapes if like is None else like, given or {}
        wanted, places = _by_key(like), _by_key(shardings)
        keys = [key for key in wanted if key not in self._existing and key[1] not in given]

        def chosen(arg: Any) -> list[Any]:
            arrays = self._computed(arg)
            return [typed_like(wanted[key], arrays[key]) for key in keys]

        with jax.disable_jit(False):
            program = jax.jit(chosen, out_shardings=[places[key] for key in keys])
            made = dict(zip(keys, program(self._arg) if keys else (), strict=True))
        turns = {name: turn for turn, name in enumerate(given)}
        for key in sorted((k for k in wanted if k not in made), key=lambda k: turns.get(k[1], -1)):
            value = given[key[1]] if key[1] in given else self._existing[key]
            made[key] = layout.place(value, places[key], wanted[key].dtype)
            del value
            made[key].block_until_ready()  # or the host would hold many values on their way
        trees: Trees = jax.tree.unflatten(jax.tree.structure(like), [made[key] for key in wanted])
        return trees


def _by_key(trees: Trees) -> dict[tuple[int, str], Any]:
    return {(i, name): x for i, tree in enumerate(trees) for name, x in named(tree).items()}


def _plain(array: Any) -> jax.ShapeDtypeStruct:
    described = array if isinstance(array, jax.ShapeDtypeStruct) else jax.typeof(array)
    return jax.ShapeDtypeStruct(described.shape, described.dtype)
