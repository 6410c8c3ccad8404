"""The `Network` of a Flax NNX module."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx, traverse_util

from ..context import Context, Forward
from ..precision import set_layer_dtype
from ..state import Batch, Params, Tree
from . import batch_norm
from .network import Network, joined, without_arrays

_EVALUATION_FLAGS = "deterministic", "use_running_average"


class NnxNetwork(Network):
    def init(
        self, fn: Forward, batch: Batch, key: jax.Array, training: bool
    ) -> tuple[Params, Tree]:
        with nnx.use_eager_sharding(False):
            module = nnx.clone(self.model.build(nnx.Rngs(key)))
        self._set_training_mode(module)
        graph, state = nnx.split(module)
        module.eval()
        self.graphs = {True: graph, False: nnx.graphdef(module)}
        flat = nnx.to_flat_state(state)
        self.structures: dict[Any, Any] = {path: jax.tree.structure(leaf) for path, leaf in flat}
        self.keys = {p: v.shape for p, v in flat if isinstance(v, nnx.RngKey)}
        self.counts = {p: (v.shape, v.dtype) for p, v in flat if isinstance(v, nnx.RngCount)}
        for path, leaf in flat:
            if isinstance(leaf, nnx.Param) and (names := leaf.get_metadata().get("out_sharding")):
                self.annotations[joined(path)] = names
        self.layers = {joined(path): without_arrays(x) for path, x in nnx.iter_modules(module)}
        self.aliases = _aliases(module, [path for path, _ in flat])
        return _weights(module)

    def _set_training_mode(self, module: nnx.Module) -> None:
        """As `module.train()`, but a layer that `build` left in evaluation mode stays so."""
        layers: list[Any] = [layer for _, layer in nnx.iter_modules(module)]
        kept = [(x, flag) for x in layers for flag in _EVALUATION_FLAGS if getattr(x, flag, None)]
        module.train()
        for layer, flag in kept:
            setattr(layer, flag, True)

    def _apply(
        self, fn: Forward, model_state: Tree, batch: Batch, ctx: Context
    ) -> tuple[Any, Tree]:
        net = self._merged(ctx.params, model_state, ctx.training, ctx.rng)
        for path, layer in nnx.iter_modules(net) if self.held or self.dtype else ():
            set_layer_dtype(layer, self.dtype)
            if joined(path) in self.held:
                batch_norm.hold_nnx_layer(layer)
        outputs = fn(net, batch, ctx)
        after, kept = map(traverse_util.flatten_dict, (_weights(net)[1], model_state))
        return outputs, traverse_util.unflatten_dict({path: after[path] for path in kept})

    def module(self, params: Params, model_state: Tree) -> Any:
        params, model_state = jax.tree.map(jnp.asarray, (params, model_state))
        with nnx.use_eager_sharding(False):
            return self._merged(params, model_state, False, nnx.Rngs(0))

    def _merged(
        self, params: Params, model_state: Tree, training: bool, next_key: Callable[[], jax.Array]
    ) -> Any:
        values = {**traverse_util.flatten_dict(params), **traverse_util.flatten_dict(model_state)}
        for path, shape in self.keys.items():
            values[path] = jax.random.split(next_key(), shape)
        for path, (shape, dtype) in self.counts.items():
            values[path] = jnp.zeros(shape, dtype)
        flat = {
            p: tree.unflatten(jax.tree.leaves(values[p])) for p, tree in self.structures.items()
        }
        return nnx.merge(self.graphs[training], nnx.from_flat_state(flat), copy=True)


def _aliases(module: nnx.Module, paths: list[tuple[Any, ...]]) -> dict[str, str]:
    """NNX keeps a shared variable, or a shared module's variables, under the first path alone."""
    kept = {joined(path): joined(path) for path in paths}
    known = dict(kept)
    groups = [list(map(joined, group)) for group in nnx.find_duplicates(module)]
    for first, *others in sorted(groups, key=lambda group: -group[0].count("/")):
        inside = {n: to for n, to in known.items() if f"{n}/".startswith(f"{first}/")}
        known |= {other + n.removeprefix(first): to for other in others for n, to in inside.items()}
    return {name: to for name, to in known.items() if name not in kept}


def _weights(module: nnx.Module) -> tuple[Any, Any]:
    params, _, rest = nnx.state(module, nnx.Param, nnx.RngState, ...)
    return nnx.to_pure_dict(params), nnx.to_pure_dict(rest)
