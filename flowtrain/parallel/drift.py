"""Finding replicas that have come to differ, where each device runs the step by itself."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import Mesh, PartitionSpec

from .._util.text import some
from .._util.trees import named
from ..model.axis import AXIS
from ..model.state import TrainState


def check_replicas(state: TrainState, mesh: Mesh) -> None:
    """Compares the copies that the devices along the axis "batch" have of each shared array."""
    arrays = {
        n: x for n, x in named(state).items() if AXIS not in jax.tree.leaves([*x.sharding.spec])
    }
    specs = tuple(x.sharding.spec for x in arrays.values())
    differs = jax.device_get(_differ(tuple(arrays.values()), mesh, specs))
    if names := [name for name, flag in zip(arrays, differs, strict=True) if flag]:
        raise ValueError(
            f"The devices' replicas have come to differ in {some(names, 3)}, since each device "
            "updates its own from its slice of the batch. Average in train_step what comes from "
            'the batch, as in grads = jax.lax.pmean(grads, "batch"), or leave out per_device=True.'
        )


@functools.partial(jax.jit, static_argnums=(1, 2))
def _differ(arrays: tuple[Any, ...], mesh: Mesh, specs: tuple[PartitionSpec, ...]) -> Any:
    def on_device(*own: jax.Array) -> Any:
        sums = jnp.stack([_checksum(array) for array in own])
        differs = jax.lax.pmax(sums, AXIS) != jax.lax.pmin(sums, AXIS)
        return jax.lax.pmax(differs.astype(jnp.int32), mesh.axis_names)

    whole = PartitionSpec()
    return jax.shard_map(on_device, mesh=mesh, in_specs=specs, out_specs=whole, check_vma=False)(
        *arrays
    )


def _checksum(array: jax.Array) -> jax.Array:
    """The sum of the entries' bits, each times an odd number for its place."""
    if jnp.issubdtype(array.dtype, jax.dtypes.prng_key):
        array = jax.random.key_data(array)
    if jnp.issubdtype(array.dtype, jnp.inexact):
        real = (array.real + array.imag).astype(jnp.float32)
        array = jax.lax.bitcast_convert_type(real, jnp.uint32)
    places = 2 * jnp.arange(array.size, dtype=jnp.uint32) + 1
    return (array.astype(jnp.uint32).ravel() * places).sum(dtype=jnp.uint32)
