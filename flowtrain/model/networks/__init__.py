"""Choosing the `Network` for the library that a model is written in."""

from typing import Any

import flax.linen as nn
import jax
from flax import nnx

from ..desc import FunctionalModel, ModelDesc
from .linen_network import LinenNetwork
from .network import Network
from .nnx_network import NnxNetwork
from .pytree_network import PytreeNetwork


def network_of(model: ModelDesc, dtype: Any) -> Network:
    if isinstance(model, FunctionalModel):
        return PytreeNetwork(model, dtype)
    built = []
    with nnx.use_eager_sharding(False):  # abstractly, since an NNX module may not fit on a device
        jax.eval_shape(lambda: built.append(type(model.build(nnx.Rngs(0)))))
    if issubclass(built[0], nn.Module):
        return LinenNetwork(model, dtype)
    if issubclass(built[0], nnx.Module):
        return NnxNetwork(model, dtype)
    raise TypeError(
        f"build() must return an instance of a Flax Linen or NNX module, but it returned a "
        f"{built[0].__name__}. For other libraries, use FunctionalModel."
    )
