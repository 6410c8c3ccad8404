"""The `Network` of a Flax Linen module."""

import contextlib
import itertools
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx, traverse_util

from ..axis import as_one_device
from ..context import Context, Forward
from ..desc import ModelDesc
from ..precision import set_layer_dtype
from ..state import Batch, Params, Tree, unwrap_extra
from . import batch_norm
from .network import Network, joined, without_arrays


class LinenNetwork(Network):
    def __init__(self, model: ModelDesc, dtype: Any) -> None:
        super().__init__(model, dtype)
        self._module = model.build(nnx.Rngs(0))

    def init(
        self, fn: Forward, batch: Batch, key: jax.Array, training: bool
    ) -> tuple[Params, Tree]:
        sown: set[tuple[str, str]] = set()

        def extra() -> Tree:
            return unwrap_extra(self.model.init_extra(None, batch))[0]

        def run(net: nn.Module) -> Any:
            # There are no parameters yet, so `ctx.call` uses the network that is creating them.
            step = jnp.int32(0)
            ctx = Context(training, step, None, key, self.dtype, extra, lambda _, f, *__: f(net))
            _key_jit_caches(net, _NeverCached())  # or `note_layer` would miss layers
            _note_sowing(net, sown)
            return fn(net, batch, ctx)

        def note_layer(method: Any, args: Any, kwargs: Any, call: Any) -> Any:
            if call.module.scope is not None:
                self.layers.setdefault(joined(call.module.path), without_arrays(call.module))
                _note_sowing(call.module, sown)
            return method(*args, **kwargs)

        with _no_constraints(), nn.intercept_methods(note_layer):
            found = dict(as_one_device(lambda: nn.init(run, self._module)(key))())
        for path, leaf in traverse_util.flatten_dict(found.get("params", {})).items():
            if isinstance(leaf, nn.Partitioned):
                self.annotations[joined(path)] = leaf.names
        found = jax.tree.map(_unboxed, found, is_leaf=lambda x: isinstance(x, nn.meta.AxisMetadata))
        params = found.pop("params", {})
        flat = traverse_util.flatten_dict(found)
        self._sown = {p for p, x in flat.items() if isinstance(x, tuple) and (p[0], p[-1]) in sown}
        kept = {name: self._without_sown(name, tree) for name, tree in found.items()}
        return params, {name: tree for name, tree in kept.items() if tree}

    def _without_sown(self, name: str, collection: Tree) -> Tree:
        if not any(path[0] == name for path in self._sown):
            return collection
        flat = traverse_util.flatten_dict(collection)
        kept = {path: x for path, x in flat.items() if (name, *path) not in self._sown}
        return traverse_util.unflatten_dict(kept)

    def _apply(
        self, fn: Forward, model_state: Tree, batch: Batch, ctx: Context
    ) -> tuple[Any, Tree]:
        def intercept(method: Any, args: Any, kwargs: Any, call: Any) -> Any:
            set_layer_dtype(call.module, self.dtype)
            if self.held and call.module.scope and joined(call.module.path) in self.held:
                args, kwargs = batch_norm.hold_linen_call(call, args, kwargs)
            return method(*args, **kwargs)

        def bound(net: nn.Module) -> Any:
            if is_needed:
                _key_jit_caches(net, _NeverCached() if self.held else np.dtype(self.dtype).name)
            return fn(net, batch, ctx)

        run = nn.apply(bound, self._module, nn.DenyList("params"))
        is_needed = self.dtype or self.held
        with nn.intercept_methods(intercept) if is_needed else contextlib.nullcontext():
            # Flax draws any stream that is not named here, "dropout" too, from "params".
            outputs, after = run({"params": ctx.params, **model_state}, rngs={"params": ctx.rng()})
        return outputs, {name: self._without_sown(name, after[name]) for name in model_state}

    def module(self, params: Params, model_state: Tree) -> Any:
        return self._module.bind(jax.tree.map(jnp.asarray, {"params": params, **model_state}))


def _key_jit_caches(net: Any, key: object) -> None:
    """Adds to the key under which `nn.jit` keeps a module's trace.

    That key has the scope's flags, but neither the module's path nor what an interceptor does.
    """
    net.scope.flags = net.scope.flags.copy({"flowtrain": key})


class _NeverCached:
    """Has a new hash each time, so that every `nn.jit` module is traced at its own path."""

    _hashes = itertools.count()

    def __hash__(self) -> int:
        return next(self._hashes)


def _note_sowing(bound: nn.Module, sown: set[tuple[str, str]]) -> None:
    """Collects the collection and name of each `sow`, whose results last only for one step.

    They are tuples, but a variable may hold one too, and Flax's interceptors do not see this
    method. `bound` is a copy of the user's module that Flax has made for this one call.
    """

    def sow(col: str, name: str, *args: Any, **kwargs: Any) -> Any:
        sown.add((col, name))
        return type(bound).sow(bound, col, name, *args, **kwargs)

    object.__setattr__(bound, "sow", sow)


def _no_constraints() -> contextlib.AbstractContextManager[Any]:
    """Hides the mesh, or Flax would apply annotations itself, under names that it may not have."""
    return jax.sharding.use_abstract_mesh(jax.sharding.AbstractMesh((), ()))


def _unboxed(leaf: Any) -> Any:
    return leaf.value if isinstance(leaf, nn.Partitioned) else nn.meta.unbox(leaf)
