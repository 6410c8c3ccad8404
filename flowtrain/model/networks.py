"""Linen modules, NNX modules and plain pytrees behind one pair of pure functions."""

from collections.abc import Callable, Collection, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from .._util.trees import named
from .context import Context, Forward
from .desc import ModelDesc
from .precision import cast_floats
from .state import Batch, Params, TrainState, Tree


class Network:
    """Initialises and runs a model's network, whichever library it is written in.

    `dtype` is the 16-bit type to compute in, or None for the model's own.

    Attributes:
        annotations: Flax's partition names by path. `init` fills this and the next three.
        layers: Each Flax module by its path, with its settings and without its weights.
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

        def call(params: Params, fn: Callable[[Any], Any], training: bool, key: jax.Array) -> Any:
            check_like_params("ctx.call was given", params, state.params)
            inner = self.context(state._replace(params=params), key, training, extra)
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
