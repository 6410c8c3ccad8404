"""Linen modules, NNX modules and plain pytrees behind one pair of pure functions."""

import contextlib
from collections.abc import Callable, Collection, Iterator
from typing import Any
from unittest import mock

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx, traverse_util

from .._util.trees import named, partition
from . import held_stats
from .axis import as_one_device
from .context import Context, Forward
from .desc import FunctionalModel, ModelDesc
from .precision import cast_floats, set_layer_dtype
from .state import Batch, Params, TrainState, Tree, unwrap_extra

_EVALUATION_FLAGS = "deterministic", "use_running_average"


class Network:
    """Initialises and runs a model's network, whichever library it is written in.

    `dtype` is the 16-bit type to compute in, or None for the model's own.

    Attributes:
        annotations: Flax's partition names by path. Like the next three, it is known after `init`.
        layers: Each Flax module by its path.
        aliases: For each further path of a tied weight, the one that it is kept under.
        optional: The arrays from `init` that may be left out of the parameters, with `leave_out`.
        frozen: The parameters that are not trained at present.
        held: The BatchNorm layers that stay in evaluation mode.
    """

    def __init__(self, model: ModelDesc, dtype: Any) -> None:
        self.model, self.dtype = model, dtype
        self.annotations: dict[str, Any] = {}
        self.layers: dict[str, Any] = {}
        self.aliases: dict[str, str] = {}
        self.optional = self.frozen = self.held = frozenset[str]()

    def init(
        self, fn: Forward, batch: Batch, key: jax.Array, training: bool
    ) -> tuple[Params, Tree]:
        """Returns the initial parameters and model state. It is traced."""
        raise NotImplementedError

    def leave_out(self, names: Collection[str]) -> None:
        """Makes some of the `optional` arrays constants of the compiled program."""

    def apply(self, fn: Forward, model_state: Tree, batch: Batch, ctx: Context) -> tuple[Any, Tree]:
        """Returns `fn(net, batch, ctx)` with `ctx.params`, and the model state after it."""
        outputs, after = self._apply(fn, model_state, batch, ctx)
        return cast_floats(outputs, jnp.float32) if self.dtype else outputs, after

    def _apply(
        self, fn: Forward, model_state: Tree, batch: Batch, ctx: Context
    ) -> tuple[Any, Tree]:
        raise NotImplementedError

    def context(
        self, state: TrainState, key: jax.Array, training: bool, extra: Callable[[], Tree]
    ) -> Context:
        """Makes the `ctx` for `forward` and `loss`. `extra` is called if they read `ctx.extra`."""

        def call(params: Params, fn: Callable[[Any], Any], training: bool) -> Any:
            check_like_params("ctx.call was given", params, state.params)
            other = state._replace(params=jax.lax.stop_gradient(params))
            inner = self.context(other, ctx.rng(), training, extra)
            return self.apply(lambda net, *_: fn(net), state.model_state, None, inner)[0]

        ctx = Context(training, state.step, state.params, key, self.dtype, extra, call)
        ctx.frozen = self.frozen
        return ctx


def check_like_params(source: str, given: Params, params: Params) -> None:
    """Checks that a tree has the parameters' names and shapes. `source` begins the error."""
    found, wanted = ({n: np.shape(x) for n, x in named(t).items()} for t in (given, params))
    for name in {**wanted, **found}:
        if found.get(name) != wanted.get(name):
            raise ValueError(
                f"{source} a tree in which {name!r} is {found.get(name, 'absent')}, but in the "
                f"model's parameters it is {wanted.get(name, 'absent')}. It needs all of the "
                "parameters, in their structure and with their shapes."
            )


def network_of(model: ModelDesc, dtype: Any) -> Network:
    if isinstance(model, FunctionalModel):
        return _Pytree(model, dtype)
    built = []
    with nnx.use_eager_sharding(False):  # abstractly, since an NNX module may not fit on a device
        jax.eval_shape(lambda: built.append(type(model.build(nnx.Rngs(0)))))
    if issubclass(built[0], nn.Module):
        return _Linen(model, dtype)
    if issubclass(built[0], nnx.Module):
        return _Nnx(model, dtype)
    raise TypeError(
        f"build() must return an instance of a Flax Linen or NNX module, but it returned a "
        f"{built[0].__name__}. For other libraries, use FunctionalModel."
    )


def _joined(path: tuple[Any, ...]) -> str:
    return "/".join(map(str, path))


class _Linen(Network):
    def __init__(self, model: ModelDesc, dtype: Any) -> None:
        super().__init__(model, dtype)
        self.module = model.build(nnx.Rngs(0))

    def init(
        self, fn: Forward, batch: Batch, key: jax.Array, training: bool
    ) -> tuple[Params, Tree]:
        def extra() -> Tree:
            return unwrap_extra(self.model.init_extra(None, batch))[0]

        def run(net: nn.Module) -> Any:
            # There are no parameters yet, so `ctx.call` uses the network that is creating them.
            step = jnp.int32(0)
            ctx = Context(training, step, None, key, self.dtype, extra, lambda _, f, __: f(net))
            return fn(net, batch, ctx)

        def note_layer(method: Any, args: Any, kwargs: Any, call: Any) -> Any:
            if call.module.scope is not None:
                self.layers.setdefault(_joined(call.module.path), call.module)
            return method(*args, **kwargs)

        with _no_constraints(), _noting_sown() as sown, nn.intercept_methods(note_layer):
            found = dict(as_one_device(lambda: nn.init(run, self.module)(key))())
        for path, leaf in traverse_util.flatten_dict(found.get("params", {})).items():
            if isinstance(leaf, nn.Partitioned):
                self.annotations[_joined(path)] = leaf.names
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
            if self.held and call.module.scope and _joined(call.module.path) in self.held:
                args, kwargs = held_stats.hold_linen_call(call, args, kwargs)
            return method(*args, **kwargs)

        run = nn.apply(lambda net: fn(net, batch, ctx), self.module, nn.DenyList("params"))
        is_needed = self.dtype or self.held
        with nn.intercept_methods(intercept) if is_needed else contextlib.nullcontext():
            # Flax draws any stream that is not named here, "dropout" too, from "params".
            outputs, after = run({"params": ctx.params, **model_state}, rngs={"params": ctx.rng()})
        return outputs, {name: self._without_sown(name, after[name]) for name in model_state}


@contextlib.contextmanager
def _noting_sown() -> Iterator[set[tuple[str, str]]]:
    """Collects the collection and name of each `sow`, whose results last only for one step.

    They are tuples, but a variable may hold one too. Flax's interceptors do not see this method.
    """
    sown, sow = set(), nn.Module.sow

    def noting(module: nn.Module, col: str, name: str, *args: Any, **kwargs: Any) -> Any:
        sown.add((col, name))
        return sow(module, col, name, *args, **kwargs)

    with mock.patch.object(nn.Module, "sow", noting):
        yield sown


def _no_constraints() -> contextlib.AbstractContextManager[Any]:
    """Hides the mesh, or Flax would apply annotations itself, under names that it may not have."""
    return jax.sharding.use_abstract_mesh(jax.sharding.AbstractMesh((), ()))


def _unboxed(leaf: Any) -> Any:
    return leaf.value if isinstance(leaf, nn.Partitioned) else nn.meta.unbox(leaf)


class _Nnx(Network):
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
                self.annotations[_joined(path)] = names
        self.layers = {_joined(path): layer for path, layer in nnx.iter_modules(module)}
        self.aliases = _aliases(module, [path for path, _ in flat])
        return _weights(module)

    def _set_training_mode(self, module: nnx.Module) -> None:
        """As `module.train()`, but a layer that `build` left in evaluation mode stays so."""
        layers: list[Any] = [layer for _, layer in nnx.iter_modules(module)]
        kept = [(x, flag) for x in layers for flag in _EVALUATION_FLAGS if getattr(x, flag, None)]
        module.train()
        for layer, flag in kept:
            setattr(layer, flag, True)
        for layer in layers:
            set_layer_dtype(layer, self.dtype)

    def _apply(
        self, fn: Forward, model_state: Tree, batch: Batch, ctx: Context
    ) -> tuple[Any, Tree]:
        kept = traverse_util.flatten_dict(model_state)
        values = {**traverse_util.flatten_dict(ctx.params), **kept}
        for path, shape in self.keys.items():
            values[path] = jax.random.split(ctx.rng(), shape)
        for path, (shape, dtype) in self.counts.items():
            values[path] = jnp.zeros(shape, dtype)
        flat = {
            p: tree.unflatten(jax.tree.leaves(values[p])) for p, tree in self.structures.items()
        }
        net = nnx.merge(self.graphs[ctx.training], nnx.from_flat_state(flat), copy=True)
        for path, layer in nnx.iter_modules(net) if self.held else ():
            if _joined(path) in self.held:
                layer.set_attributes(use_running_average=True)
        outputs = fn(net, batch, ctx)
        flat_after = traverse_util.flatten_dict(_weights(net)[1])
        after = traverse_util.unflatten_dict({path: flat_after[path] for path in kept})
        held_stats.check_held(self.held, model_state, after)
        return outputs, after


def _aliases(module: nnx.Module, paths: list[tuple[Any, ...]]) -> dict[str, str]:
    """NNX keeps a shared variable, or a shared module's variables, under the first path alone."""
    kept = {_joined(path): _joined(path) for path in paths}
    known = dict(kept)
    groups = [list(map(_joined, group)) for group in nnx.find_duplicates(module)]
    for first, *others in sorted(groups, key=lambda group: -group[0].count("/")):
        inside = {n: to for n, to in known.items() if f"{n}/".startswith(f"{first}/")}
        known |= {other + n.removeprefix(first): to for other in others for n, to in inside.items()}
    return {name: to for name, to in known.items() if name not in kept}


def _weights(module: nnx.Module) -> tuple[Any, Any]:
    params, _, rest = nnx.state(module, nnx.Param, nnx.RngState, ...)
    return nnx.to_pure_dict(params), nnx.to_pure_dict(rest)


class _Pytree(Network):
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
        live = iter(jax.tree.leaves(params))
        tree = self.structure.unflatten(
            [next(live) if is_param else x for x, is_param in self.leaves]
        )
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


def _is_integer(leaf: Any) -> bool:
    is_array = isinstance(leaf, jax.Array | np.ndarray)
    return is_array and leaf.ndim > 0 and bool(jnp.issubdtype(leaf.dtype, jnp.integer))


def _is_trained(path: Any, leaf: Any) -> bool:
    if isinstance(leaf, jax.Array | np.ndarray | np.generic):
        return bool(jnp.issubdtype(leaf.dtype, jnp.inexact))
    # A Python float in a dict is a weight; in an object it is a setting, such as a dropout rate.
    return isinstance(leaf, float) and not any(hasattr(key, "name") for key in path)
