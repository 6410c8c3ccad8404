"""Linen modules, NNX modules and plain pytrees behind one pair of pure functions."""

import contextlib
import functools
from collections.abc import Callable
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx, traverse_util

from .desc import AXIS, Context, Forward, FunctionalModel, ModelDesc


class Network:
    """`dtype` is the 16-bit type to compute in, or None for the model's own."""

    def __init__(self, dtype: Any) -> None:
        self.dtype = dtype
        self.annotations: dict[str, Any] = {}  # Flax's partition names by path, known after `init`

    def init(self, fn: Forward, batch: Any, key: jax.Array, training: bool) -> tuple[Any, Any]:
        """The first parameters and model state, such as BatchNorm's statistics. It is traced."""
        raise NotImplementedError

    def apply(self, fn: Forward, model_state: Any, batch: Any, ctx: Context) -> tuple[Any, Any]:
        """The result of `fn(net, batch, ctx)` with `ctx.params`, and the model state after it."""
        outputs, after = self._apply(fn, model_state, batch, ctx)
        return _cast(outputs, jnp.float32) if self.dtype else outputs, after

    def _apply(self, fn: Forward, model_state: Any, batch: Any, ctx: Context) -> tuple[Any, Any]:
        raise NotImplementedError

    def _lower_precision(self, layer: Any) -> None:
        """Flax's layers cast their own inputs and parameters, and keep statistics in float32."""
        is_flax = any(kind.__module__.startswith(_FLAX_LAYERS) for kind in type(layer).__mro__)
        if self.dtype and is_flax and getattr(layer, "dtype", False) is None:
            object.__setattr__(layer, "dtype", self.dtype)


_FLAX_LAYERS = tuple(
    f"flax.{package}.{module}"
    for package in ("linen", "nnx.nn")
    for module in ("linear", "normalization", "attention", "lora")
)


def _cast(tree: Any, dtype: Any) -> Any:
    def cast(x: Any) -> Any:
        is_float = isinstance(x, jax.Array) and jnp.issubdtype(x.dtype, jnp.floating)
        return x.astype(dtype) if is_float else x

    return jax.tree.map(cast, tree)


def network_of(model: ModelDesc, dtype: Any) -> Network:
    if isinstance(model, FunctionalModel):
        return _Pytree(model.build(None), dtype)
    built = []
    with nnx.use_eager_sharding(False):  # abstractly, since an NNX module may not fit on a device
        jax.eval_shape(lambda: built.append(type(model.build(nnx.Rngs(0)))))
    if issubclass(built[0], nn.Module):
        return _Linen(model.build(nnx.Rngs(0)), dtype)
    if issubclass(built[0], nnx.Module):
        return _Nnx(model, dtype)
    raise TypeError(
        f"build() must return an instance of a Flax Linen or NNX module, but it returned a "
        f"{built[0].__name__}. For other libraries, use FunctionalModel."
    )


def as_one_device(fn: Callable[..., Any]) -> Callable[..., Any]:
    """`fn` with the axis "batch" bound at size 1, so that users' collectives still work."""

    @functools.wraps(fn)
    def bound(*args: Any) -> Any:
        mapped = jax.vmap(lambda: fn(*args), axis_name=AXIS, axis_size=1)()
        return jax.tree.map(lambda array: array[0], mapped)

    return bound


def _joined(path: tuple[Any, ...]) -> str:
    return "/".join(map(str, path))


class _Linen(Network):
    def __init__(self, module: nn.Module, dtype: Any) -> None:
        super().__init__(dtype)
        self.module = module

    def init(self, fn: Forward, batch: Any, key: jax.Array, training: bool) -> tuple[Any, Any]:
        def variables() -> Any:
            ctx = Context(training, jnp.int32(0), None, key, self.dtype)
            return nn.init(lambda net: fn(net, batch, ctx), self.module)(key)

        with _no_constraints():
            found = dict(as_one_device(variables)())
        for path, leaf in traverse_util.flatten_dict(found.get("params", {})).items():
            if isinstance(leaf, nn.Partitioned):
                self.annotations[_joined(path)] = leaf.names
        found = jax.tree.map(_unboxed, found, is_leaf=lambda x: isinstance(x, nn.meta.AxisMetadata))
        params = found.pop("params", {})
        return params, {name: tree for name, tree in found.items() if not _is_sown(tree)}

    def _apply(self, fn: Forward, model_state: Any, batch: Any, ctx: Context) -> tuple[Any, Any]:
        def intercept(method: Any, args: Any, kwargs: Any, call: Any) -> Any:
            self._lower_precision(call.module)
            return method(*args, **kwargs)

        run = nn.apply(lambda net: fn(net, batch, ctx), self.module, nn.DenyList("params"))
        with nn.intercept_methods(intercept) if self.dtype else contextlib.nullcontext():
            # Flax draws any stream that is not named here, "dropout" too, from "params".
            outputs, after = run({"params": ctx.params, **model_state}, rngs={"params": ctx.rng()})
        return outputs, {name: after[name] for name in model_state}


def _no_constraints() -> contextlib.AbstractContextManager[Any]:
    """Hides the mesh, or Flax would apply annotations itself, under names that it may not have."""
    return jax.sharding.use_abstract_mesh(jax.sharding.AbstractMesh((), ()))


def _unboxed(leaf: Any) -> Any:
    return leaf.value if isinstance(leaf, nn.Partitioned) else nn.meta.unbox(leaf)


def _is_sown(collection: Any) -> bool:
    """`sow` appends to a tuple at each call, so such a collection lasts only for one step."""
    return all(isinstance(v, tuple) for v in traverse_util.flatten_dict(collection).values())


class _Nnx(Network):
    def __init__(self, model: ModelDesc, dtype: Any) -> None:
        super().__init__(dtype)
        self.model = model

    def init(self, fn: Forward, batch: Any, key: jax.Array, training: bool) -> tuple[Any, Any]:
        with nnx.use_eager_sharding(False):
            module = nnx.clone(self.model.build(nnx.Rngs(key)))
        self._set_training_mode(module)
        graph, state = nnx.split(module)
        module.eval()
        self.graphs = {True: graph, False: nnx.graphdef(module)}
        flat = nnx.to_flat_state(state)
        self.forms: dict[Any, Any] = {path: jax.tree.structure(leaf) for path, leaf in flat}
        self.keys = {p: v.shape for p, v in flat if isinstance(v, nnx.RngKey)}
        self.counts = {p: (v.shape, v.dtype) for p, v in flat if isinstance(v, nnx.RngCount)}
        for path, leaf in flat:
            if isinstance(leaf, nnx.Param) and (names := leaf.get_metadata().get("out_sharding")):
                self.annotations[_joined(path)] = names
        return _weights(module)

    def _set_training_mode(self, module: nnx.Module) -> None:
        """As `module.train()`, but a BatchNorm with `use_running_average=True` stays frozen."""
        layers: list[Any] = [layer for _, layer in nnx.iter_modules(module)]
        frozen = [layer for layer in layers if getattr(layer, "use_running_average", None)]
        module.train()
        for layer in frozen:
            layer.use_running_average = True
        for layer in layers:
            self._lower_precision(layer)

    def _apply(self, fn: Forward, model_state: Any, batch: Any, ctx: Context) -> tuple[Any, Any]:
        kept = traverse_util.flatten_dict(model_state)
        values = {**traverse_util.flatten_dict(ctx.params), **kept}
        for path, shape in self.keys.items():
            values[path] = jax.random.split(ctx.rng(), shape)
        for path, (shape, dtype) in self.counts.items():
            values[path] = jnp.zeros(shape, dtype)
        flat = {p: form.unflatten(jax.tree.leaves(values[p])) for p, form in self.forms.items()}
        net = nnx.merge(self.graphs[ctx.training], nnx.from_flat_state(flat), copy=True)
        outputs = fn(net, batch, ctx)
        after = traverse_util.flatten_dict(_weights(net)[1])
        return outputs, traverse_util.unflatten_dict({path: after[path] for path in kept})


def _weights(module: nnx.Module) -> tuple[Any, Any]:
    params, _, rest = nnx.state(module, nnx.Param, nnx.RngState, ...)
    return nnx.to_pure_dict(params), nnx.to_pure_dict(rest)


class _Pytree(Network):
    def __init__(self, tree: Any, dtype: Any) -> None:
        super().__init__(dtype)
        self.form: Any
        flat, self.form = jax.tree.flatten_with_path(tree)
        self.leaves = [(leaf, _is_trained(path, leaf)) for path, leaf in flat]

    def init(self, fn: Forward, batch: Any, key: jax.Array, training: bool) -> tuple[Any, Any]:
        arrays = [np.float32(x) if isinstance(x, float) else x for x, _ in self.leaves]
        pairs = zip(arrays, self.leaves, strict=True)
        return self.form.unflatten([x if trained else None for x, (_, trained) in pairs]), {}

    def _apply(self, fn: Forward, model_state: Any, batch: Any, ctx: Context) -> tuple[Any, Any]:
        params, batch = (
            _cast((ctx.params, batch), self.dtype) if self.dtype else (ctx.params, batch)
        )
        live = iter(jax.tree.leaves(params))
        tree = self.form.unflatten([next(live) if trained else x for x, trained in self.leaves])
        return fn(tree, batch, ctx), model_state


def _is_trained(path: Any, leaf: Any) -> bool:
    if isinstance(leaf, jax.Array | np.ndarray | np.generic):
        return bool(jnp.issubdtype(leaf.dtype, jnp.inexact))
    # A Python float in a dict is a weight; in an object it is a setting, such as a dropout rate.
    return isinstance(leaf, float) and not any(hasattr(key, "name") for key in path)
