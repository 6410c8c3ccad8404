"""Linen, NNX and PyTorch modules and plain pytrees behind one pair of pure functions."""

from collections.abc import Callable, Collection, Mapping
from typing import Any, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from ..._util.trees import diff, named
from ..context import Context, Forward
from ..desc import ModelDesc
from ..precision import cast_floats
from ..state import Batch, Params, TrainState, Tree


class Network:
    """Initialises and runs a model's network, whichever library it is written in.

    `dtype` is the 16-bit type to compute in, or None for the model's own.

    Attributes:
        annotations: Flax's partition names by path. `init` fills this and the next three.
        layers: Each Flax module by its path, with its settings and without its weights.
        aliases: For each further path of a tied weight, the one that it is kept under.
        optional: The arrays from `init` that may be left out of the parameters, with `leave_out`.
        fixed: The parameters that the network itself marks as frozen.
        frozen: The parameters that are not trained at present.
        held: The BatchNorm layers that stay in evaluation mode.
        widens: Whether a 16-bit parameter is float32 for as long as it is trained.
        separator: What stands between the parts of a path.
    """

    separator = "/"

    def __init__(self, model: ModelDesc, dtype: Any) -> None:
        self.model, self.dtype = model, dtype
        self.annotations: dict[str, Any] = {}
        self.layers: dict[str, Any] = {}
        self.aliases: dict[str, str] = {}
        self.optional = self.fixed = self.frozen = self.held = frozenset[str]()
        self.widens = bool(dtype)

    @property
    def batch_norms(self) -> list[str]:
        return [p for p, x in self.layers.items() if isinstance(x, nn.BatchNorm | nnx.BatchNorm)]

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

    def module(self, params: Params, model_state: Tree) -> Any:
        """The network with these NumPy arrays, in its library's form and in evaluation mode."""
        raise NotImplementedError

    def context(
        self, state: TrainState, key: jax.Array, training: bool, extra: Callable[[], Tree]
    ) -> Context:
        """Makes the `ctx` for `forward` and `loss`. `extra` is called if they read `ctx.extra`."""

        def call(params: Params, fn: Callable[[Any], Any], training: bool, key: jax.Array) -> Any:
            check_like_params("ctx.call was given", params, state.params)
            inner = self.context(state._replace(params=params), key, training, extra)
            return self.apply(lambda net, *_: fn(net), state.model_state, None, inner)[0]

        ctx = Context(training, state.step, state.params, key, self.dtype, extra, call)
        ctx.frozen = self.frozen
        return ctx


def check_like_params(source: str, given: Params, params: Params) -> None:
    """Checks that a tree has the parameters' names and shapes. `source` begins the error."""
    for name, wanted, found in diff(named(params), named(given)):
        raise ValueError(
            f"{source} a tree in which {name!r} is {found}, but in the model's parameters it is "
            f"{wanted}. It needs all of the parameters, in their structure and with their shapes."
        )


def joined(path: tuple[Any, ...]) -> str:
    return "/".join(map(str, path))


def without_arrays(layer: Any) -> Any:
    """A copy of a Flax module with only its plain settings, such as its kernel's size.

    The module itself would keep its initial weights, or their tracers, alive for the whole run.
    """
    copy = object.__new__(type(layer))
    vars(copy).update({name: x for name, x in vars(layer).items() if _is_plain(x)})
    return copy


def _is_plain(value: Any) -> bool:
    if isinstance(value, Mapping):
        return all(map(_is_plain, value.values()))
    if isinstance(value, tuple | list):
        return all(map(_is_plain, value))
    return isinstance(value, int | float | str | np.integer | None)


class Wanted(NamedTuple):
    """The weights that a model can load.

    Attributes:
        arrays: The shape and dtype of each parameter and each array of the model's state, by name.
        optional: Those that a source need not have: a `FunctionalModel`'s integer arrays.
        frozen: The parameters that will not be trained.
        aliases: For each further name of a tied weight, its name in `arrays`.
        layers: Each Flax module by its path, which its parameters' names begin with. It has its
            class and its plain settings, and no arrays or submodules.
    """

    arrays: Mapping[str, Any]
    optional: frozenset[str]
    frozen: frozenset[str]
    aliases: Mapping[str, str]
    layers: Mapping[str, Any]


Pretrained = Callable[[Wanted], Mapping[str, Any]]
"""Chooses the arrays to load. Each is looked up once and then let go, so it may be read late."""
