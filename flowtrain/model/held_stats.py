"""Holding BatchNorm layers still in training: they use their running statistics, and keep them."""

import inspect
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import flax.linen as nn
from flax import nnx

from .._util.trees import matching, named
from .state import Tree

_FLAG = "use_running_average"


def held_layers(
    setting: bool | str | Sequence[str],
    layers: Mapping[str, Any],
    params: Collection[str],
    frozen: Collection[str],
) -> frozenset[str]:
    """The paths of the layers that the config's `freeze_batch_norm` holds."""
    if not setting:
        return frozenset()
    norms = [path for path, x in layers.items() if isinstance(x, nn.BatchNorm | nnx.BatchNorm)]
    if not norms:
        raise ValueError(
            "freeze_batch_norm is set, but the model has no BatchNorm layer of Flax's. For other "
            "layers, choose the mode in forward(): ctx.frozen has the frozen parameters' paths."
        )
    if setting is not True:
        # With a slash, so that a pattern for `freeze`, such as "^stem/", finds the same layers.
        paths = {spelt: path for path in norms for spelt in (path, f"{path}/")}
        return frozenset(paths[name] for name in matching("freeze_batch_norm", setting, [*paths]))
    return frozenset(path for path in norms if set(_nearest_params(path, params)) <= set(frozen))


def _nearest_params(path: str, params: Collection[str]) -> list[str]:
    """A layer with no scale and no bias goes by the module around it."""
    own = [name for name in params if not path or name.startswith(f"{path}/")]
    return own if own or not path else _nearest_params(path.rpartition("/")[0], params)


def hold_linen_call(call: Any, args: Any, kwargs: Any) -> tuple[Any, Any]:
    """Sets the layer's mode. Returns the call's arguments without theirs, as Linen refuses both."""
    object.__setattr__(call.module, _FLAG, True)
    bound = inspect.signature(call.orig_method).bind(*args, **kwargs)
    if _FLAG in bound.arguments:
        bound.arguments[_FLAG] = None
    return bound.args, bound.kwargs


def check_held(held: Collection[str], before: Tree, after: Tree) -> None:
    """In NNX, a mode that is passed to a layer overrides the one that was set on it."""
    old = named(before)
    for name, array in named(after).items():
        if (layer := name.rpartition("/")[0]) in held and array is not old[name]:
            raise ValueError(
                f"freeze_batch_norm cannot hold {layer!r}, since the model calls it with "
                f"{_FLAG}=False. Leave that argument out: flowtrain sets an NNX module's mode."
            )
