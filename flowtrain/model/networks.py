"""Linen modules, NNX modules and plain pytrees behind one pair of pure functions."""

from collections.abc import Callable
from typing import Any, Protocol

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx, traverse_util

from .desc import AXIS, Context, Forward, FunctionalModel, ModelDesc


class Network(Protocol):
    def init(self, fn: Forward, batch: Any, training: bool) -> tuple[Any, Any]:
        """The first parameters and model state, such as BatchNorm's statistics."""

    def apply(self, fn: Forward, model_state: Any, batch: Any, ctx: Context) -> tuple[Any, Any]:
        """The result of `fn(net, batch, ctx)` with `ctx.params`, and the model state after it."""


def network_of(model: ModelDesc, key: jax.Array) -> Network:
    built = model.build(nnx.Rngs(key))
    if isinstance(model, FunctionalModel):
        return _Pytree(built)
    if isinstance(built, nn.Module):
        return _Linen(built, key)
    if isinstance(built, nnx.Module):
        return _Nnx(built)
    raise TypeError(
        f"build() must return an instance of a Flax Linen or NNX module, but it returned "
        f"{built!r:.80}. For other libraries, use FunctionalModel."
    )


def as_one_device(fn: Callable[..., Any]) -> Callable[..., Any]:
    """`fn` with the axis "batch" bound at size 1, so that users' collectives still work."""

    def bound(*args: Any) -> Any:
        mapped = jax.vmap(lambda: fn(*args), axis_name=AXIS, axis_size=1)()
        return jax.tree.map(lambda array: array[0], mapped)

    return bound


class _Linen:
    def __init__(self, module: nn.Module, key: jax.Array) -> None:
        self.module, self.key = module, key

    def init(self, fn: Forward, batch: Any, training: bool) -> tuple[Any, Any]:
        def variables(key: jax.Array, batch: Any) -> Any:
            ctx = Context(training, jnp.int32(0), None, key)
            return nn.init(lambda net: fn(net, batch, ctx), self.module)(key)

        found = dict(nn.meta.unbox(jax.jit(as_one_device(variables))(self.key, batch)))
        params = found.pop("params", {})
        return params, {name: tree for name, tree in found.items() if not _is_sown(tree)}

    def apply(self, fn: Forward, model_state: Any, batch: Any, ctx: Context) -> tuple[Any, Any]:
        run = nn.apply(lambda net: fn(net, batch, ctx), self.module, nn.DenyList("params"))
        # Flax draws any stream that is not named here, "dropout" too, from "params".
        outputs, after = run({"params": ctx.params, **model_state}, rngs={"params": ctx.rng()})
        return outputs, {name: after[name] for name in model_state}


def _is_sown(collection: Any) -> bool:
    """`sow` appends to a tuple at each call, so such a collection lasts only for one step."""
    return all(isinstance(v, tuple) for v in traverse_util.flatten_dict(collection).values())


class _Nnx:
    def __init__(self, module: nnx.Module) -> None:
        module = nnx.clone(module)
        self.start = self._weights(module)
        _set_training_mode(module)
        training, state = nnx.split(module)
        module.eval()
        self.graphs = {True: training, False: nnx.graphdef(module)}
        flat = nnx.to_flat_state(state)
        self.forms: dict[Any, Any] = {path: jax.tree.structure(leaf) for path, leaf in flat}
        self.keys = {p: v.shape for p, v in flat if isinstance(v, nnx.RngKey)}
        self.counts = {p: (v.shape, v.dtype) for p, v in flat if isinstance(v, nnx.RngCount)}

    @staticmethod
    def _weights(module: nnx.Module) -> tuple[Any, Any]:
        params, _, rest = nnx.state(module, nnx.Param, nnx.RngState, ...)
        return nnx.to_pure_dict(params), nnx.to_pure_dict(rest)

    def init(self, fn: Forward, batch: Any, training: bool) -> tuple[Any, Any]:
        start, self.start = self.start, (None, None)
        return start

    def apply(self, fn: Forward, model_state: Any, batch: Any, ctx: Context) -> tuple[Any, Any]:
        kept = traverse_util.flatten_dict(model_state)
        values = {**traverse_util.flatten_dict(ctx.params), **kept}
        for path, shape in self.keys.items():
            values[path] = jax.random.split(ctx.rng(), shape)
        for path, (shape, dtype) in self.counts.items():
            values[path] = jnp.zeros(shape, dtype)
        flat = {p: form.unflatten(jax.tree.leaves(values[p])) for p, form in self.forms.items()}
        net = nnx.merge(self.graphs[ctx.training], nnx.from_flat_state(flat), copy=True)
        outputs = fn(net, batch, ctx)
        after = traverse_util.flatten_dict(self._weights(net)[1])
        return outputs, traverse_util.unflatten_dict({path: after[path] for path in kept})


def _set_training_mode(module: nnx.Module) -> None:
    """As `module.train()`, but a BatchNorm built with `use_running_average=True` stays frozen."""
    layers: list[Any] = [layer for _, layer in nnx.iter_modules(module)]
    frozen = [layer for layer in layers if getattr(layer, "use_running_average", None)]
    module.train()
    for layer in frozen:
        layer.use_running_average = True


class _Pytree:
    def __init__(self, tree: Any) -> None:
        self.form: Any
        flat, self.form = jax.tree.flatten_with_path(tree)
        self.leaves = [leaf for _, leaf in flat]
        self.trained = [_is_trained(path, leaf) for path, leaf in flat]

    def init(self, fn: Forward, batch: Any, training: bool) -> tuple[Any, Any]:
        pairs = zip(self.leaves, self.trained, strict=True)
        return self.form.unflatten(
            [jnp.asarray(x) if trained else None for x, trained in pairs]
        ), {}

    def apply(self, fn: Forward, model_state: Any, batch: Any, ctx: Context) -> tuple[Any, Any]:
        live = iter(jax.tree.leaves(ctx.params))
        pairs = zip(self.leaves, self.trained, strict=True)
        tree = self.form.unflatten([next(live) if trained else x for x, trained in pairs])
        return fn(tree, batch, ctx), model_state


def _is_trained(path: Any, leaf: Any) -> bool:
    if isinstance(leaf, jax.Array | np.ndarray | np.generic):
        return bool(jnp.issubdtype(leaf.dtype, jnp.inexact))
    # A Python float in a dict is a weight; in an object it is a setting, such as a dropout rate.
    return isinstance(leaf, float) and not any(hasattr(key, "name") for key in path)
