"""Choosing the `Network` for the library that a model is written in."""

import contextlib
import sys
from collections.abc import Iterator
from typing import Any

import flax.linen as nn
import jax
from flax import nnx

from ...dataflow.core.foreign import is_library_instance
from ..desc import FunctionalModel, ModelDesc
from .linen_network import LinenNetwork
from .network import Network
from .nnx_network import NnxNetwork
from .pytree_network import PytreeNetwork


def network_of(model: ModelDesc, dtype: Any, seed: int) -> Network:
    if isinstance(model, FunctionalModel):
        return PytreeNetwork(model, dtype)
    built, was_seeded = [], "torch" in sys.modules
    # Abstractly, since an NNX module may not fit on a device.
    with nnx.use_eager_sharding(False), _seeding_torch(seed):
        jax.eval_shape(lambda: built.append(model.build(nnx.Rngs(0))))
    if isinstance(module := built.pop(), nn.Module):
        return LinenNetwork(model, dtype)
    if isinstance(module, nnx.Module):
        return NnxNetwork(model, dtype)
    if is_library_instance(module, "torch.nn", "Module"):
        from .pytorch.torch_network import TorchNetwork

        return TorchNetwork(model, dtype, module) if was_seeded else network_of(model, dtype, seed)
    raise TypeError(
        f"build() must return an instance of a Flax or PyTorch module, but it returned a "
        f"{type(module).__name__}. For other libraries, use FunctionalModel."
    )


@contextlib.contextmanager
def _seeding_torch(seed: int) -> Iterator[None]:
    """PyTorch draws new weights from a global generator, which is put back afterwards."""
    if not (torch := sys.modules.get("torch")):
        yield
        return
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        yield
