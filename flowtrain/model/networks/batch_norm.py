"""Freezing BatchNorm layers: in training, they use their running statistics and keep them."""

import functools
import inspect
from collections.abc import Collection, Sequence
from typing import Any

from flax import nnx

from ..._util.trees import matching
from .network import Network

_FLAG = "use_running_average"


def held_layers(
    setting: bool | str | Sequence[str],
    network: Network,
    params: Collection[str],
    frozen: Collection[str],
) -> frozenset[str]:
    """The paths of the layers that the config's `freeze_batch_norm` holds."""
    if not setting:
        return frozenset()
    norms, separator = network.batch_norms, network.separator
    if not norms:
        raise ValueError(
            "freeze_batch_norm is set, but the model has no BatchNorm layer of Flax's or "
            "PyTorch's. For other layers, choose the mode in forward(): ctx.frozen has the frozen "
            "parameters' paths."
        )
    if setting is not True:
        # With a slash, so that a pattern for `freeze`, such as "^stem/", finds the same layers.
        paths = {spelt: path for path in norms for spelt in (path, path + separator)}
        return frozenset(paths[name] for name in matching("freeze_batch_norm", setting, [*paths]))

    def nearest_params(path: str) -> list[str]:
        """The layer's parameters or, if it has none, those of the nearest module around it."""
        own = [name for name in params if not path or name.startswith(path + separator)]
        return own if own or not path else nearest_params(path.rpartition(separator)[0])

    return frozenset(path for path in norms if set(nearest_params(path)) <= set(frozen))


def hold_linen_call(call: Any, args: Any, kwargs: Any) -> tuple[Any, Any]:
    """Sets evaluation mode, and clears the mode in the call's arguments: Linen refuses both."""
    object.__setattr__(call.module, _FLAG, True)
    bound = inspect.signature(call.orig_method).bind(*args, **kwargs)
    if _FLAG in bound.arguments:
        bound.arguments[_FLAG] = None
    return bound.args, bound.kwargs


class _HeldBatchNorm(nnx.BatchNorm):
    def __call__(self, x: Any, use_running_average: bool | None = None, **kwargs: Any) -> Any:
        return super().__call__(x, True, **kwargs)


@functools.cache
def _held_class(cls: type) -> type:
    """Puts `_HeldBatchNorm` behind a subclass, so that its own `__call__` still runs."""
    return _HeldBatchNorm if cls is nnx.BatchNorm else type(cls.__name__, (cls, _HeldBatchNorm), {})


def hold_nnx_layer(layer: Any) -> None:
    """Changes the layer's class too, since a mode that a call passes overrides the attribute."""
    setattr(layer, _FLAG, True)
    object.__setattr__(layer, "__class__", _held_class(layer.__class__))
