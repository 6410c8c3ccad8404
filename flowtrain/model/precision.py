"""Computing in 16 bits on float32 weights."""

from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
from flax import nnx

from .state import Tree

PRECISIONS = {"fp32": None, "bf16": jnp.bfloat16, "fp16": jnp.float16}

# These cast their inputs and parameters to their `dtype`, and keep statistics in float32.
# A recurrent cell keeps its own dtype, for its carry's sake, but the dense layers in it do not.
_LAYERS = (
    *(nn.Dense, nn.DenseGeneral, nn.Einsum, nn.Embed, nn.MultiHeadDotProductAttention),
    *(nn.Conv, nn.ConvLocal, nn.ConvTranspose),
    *(nn.BatchNorm, nn.GroupNorm, nn.InstanceNorm, nn.LayerNorm, nn.RMSNorm),
    *(nn.SpectralNorm, nn.WeightNorm),
    *(nnx.Linear, nnx.LinearGeneral, nnx.Einsum, nnx.Embed, nnx.MultiHeadAttention),
    *(nnx.Conv, nnx.ConvTranspose, nnx.LoRA),
    *(nnx.BatchNorm, nnx.GroupNorm, nnx.InstanceNorm, nnx.LayerNorm, nnx.RMSNorm),
    *(nnx.SpectralNorm, nnx.WeightNorm),
)


def set_layer_dtype(layer: Any, dtype: Any) -> None:
    """Makes one of Flax's layers compute in `dtype`, unless the user has given it a dtype."""
    if dtype and isinstance(layer, _LAYERS) and getattr(layer, "dtype", False) is None:
        object.__setattr__(layer, "dtype", dtype)


def cast_floats(tree: Tree, dtype: Any) -> Tree:
    def cast(x: Any) -> Any:
        is_float = isinstance(x, jax.Array) and jnp.issubdtype(x.dtype, jnp.floating)
        return x.astype(dtype) if is_float else x

    return jax.tree.map(cast, tree)


def at_least_float32(array: Any) -> Any:
    """Widens a 16-bit array, in which a small update or a slow average would round to zero."""
    return array.astype(jnp.float32) if array.dtype.itemsize < 4 else array
