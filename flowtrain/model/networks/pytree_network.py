"""The `Network` of a `FunctionalModel`, whose parameters are any pytree."""

from collections.abc import Collection
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ..._util.trees import named, partition
from ..context import Context, Forward
from ..desc import FunctionalModel
from ..precision import cast_floats
from ..state import Batch, Params, Tree
from .network import Network


class PytreeNetwork(Network):
    def __init__(self, model: FunctionalModel, dtype: Any) -> None:
        super().__init__(model, dtype)
        self.initial_state = model._initial_state
        self.structure: Any
        flat, self.structure = jax.tree.flatten_with_path(model.build(None))
        self.leaves = [(leaf, _is_trained(path, leaf) or _is_integer(leaf)) for path, leaf in flat]
        self.names = [jax.tree_util.keystr(path, simple=True, separator="/") for path, _ in flat]
        pairs = zip(self.names, self.leaves, strict=True)
        self.optional = frozenset(name for name, (leaf, _) in pairs if _is_integer(leaf))

    def leave_out(self, names: Collection[str]) -> None:
        pairs = zip(self.names, self.leaves, strict=True)
        self.leaves = [(leaf, is_param and name not in names) for name, (leaf, is_param) in pairs]

    def init(
        self, fn: Forward, batch: Batch, key: jax.Array, training: bool
    ) -> tuple[Params, Tree]:
        arrays = [np.float32(x) if isinstance(x, float) else x for x, _ in self.leaves]
        pairs = zip(arrays, self.leaves, strict=True)
        params = self.structure.unflatten([x if is_param else None for x, (_, is_param) in pairs])
        taken = named(self.initial_state).keys()
        if shadowed := taken & self.optional:
            self.optional -= shadowed
            self.leave_out(shadowed)
            params = partition(params, shadowed)[0]
        if clash := sorted(named(params).keys() & taken):
            raise ValueError(
                f"The params and the state both have an array at {clash[0]!r}, so a weights file "
                'could not hold both. Put the state under a name: state={"stats": state}.'
            )
        state = jax.tree.map(jnp.asarray, self.initial_state)
        return params, {} if state is None else state

    def _apply(
        self, fn: Forward, model_state: Tree, batch: Batch, ctx: Context
    ) -> tuple[Any, Tree]:
        params, batch = (
            cast_floats((ctx.params, batch), self.dtype) if self.dtype else (ctx.params, batch)
        )
        tree = self._with_constants(params)
        if self.initial_state is None:
            return fn(tree, batch, ctx), model_state
        # New containers, since Equinox invalidates a state once it has been updated.
        ctx.state = jax.tree.map(lambda array: array, model_state)
        outputs = fn(tree, batch, ctx)
        found: Any
        found, wanted = map(jax.tree.structure, (ctx.state, model_state))
        if found != wanted:
            raise ValueError(
                f"forward() left {found} in ctx.state, but the model's state is {wanted}. "
                "Assign the whole state, in the structure that it came in."
            )
        return outputs, ctx.state

    def module(self, params: Params, model_state: Tree) -> Any:
        params, model_state = jax.tree.map(jnp.asarray, (params, model_state))
        tree = self._with_constants(params)
        return tree if self.initial_state is None else (tree, model_state)

    def _with_constants(self, params: Params) -> Any:
        live = iter(jax.tree.leaves(params))
        return self.structure.unflatten(
            [next(live) if is_param else x for x, is_param in self.leaves]
        )


def _is_integer(leaf: Any) -> bool:
    is_array = isinstance(leaf, jax.Array | np.ndarray)
    return is_array and leaf.ndim > 0 and bool(jnp.issubdtype(leaf.dtype, jnp.integer))


def _is_trained(path: Any, leaf: Any) -> bool:
    if isinstance(leaf, jax.Array | np.ndarray | np.generic):
        return bool(jnp.issubdtype(leaf.dtype, jnp.inexact))
    # A Python float in a dict is a weight; in an object it is a setting, such as a dropout rate.
    return isinstance(leaf, float) and not any(hasattr(key, "name") for key in path)
