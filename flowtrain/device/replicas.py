"""Data parallelism: a replica of the state on each device, and a slice of each batch."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from ..dataflow.core import checks, datapoints
from ..model.desc import AXIS
from ..model.inputs import numeric_part

Devices = int | Sequence[Any] | None


def choose_devices(devices: Devices) -> list[Any]:
    if devices is None:
        return list(jax.devices())
    if isinstance(devices, Sequence):
        if not devices or not all(isinstance(device, jax.Device) for device in devices):
            raise TypeError(f"devices must be a count or a list from jax.devices(), not {devices}.")
        return list(devices)
    if checks.whole_number("devices", devices) > len(jax.devices()):
        raise ValueError(
            f"Asked for {devices} devices, but JAX has {len(jax.devices())}. On a CPU, set the "
            f"environment variable JAX_NUM_CPU_DEVICES={devices} before JAX starts."
        )
    return list(jax.devices()[:devices])


class Replicas:
    def __init__(self, devices: Devices) -> None:
        self.devices = choose_devices(devices)
        self.count = len(self.devices)
        self.mesh = Mesh(np.array(self.devices), (AXIS,))
        self.whole = NamedSharding(self.mesh, PartitionSpec())
        self.split = NamedSharding(self.mesh, PartitionSpec(AXIS))

    def __str__(self) -> str:
        return f"{self.count} {self.devices[0].device_kind} device{'s' * (self.count > 1)}"

    def replicate(self, tree: Any) -> Any:
        """A copy of `tree` on every device, which shares no memory with it and can be donated."""

        def place(leaf: Any) -> Any:
            if isinstance(leaf, jax.Array) and not leaf.weak_type:
                return jax.device_put(leaf.copy(), self.whole)
            return jax.device_put(np.array(leaf), self.whole)  # a weak type would compile twice

        return jax.tree.map(place, tree)

    def check_divides(self, size: int) -> None:
        if extra := size % self.count:
            options = " or ".join(str(n) for n in (size - extra, size - extra + self.count) if n)
            raise ValueError(
                f"A batch of {size} examples does not divide among {self.count} devices. The "
                f"batch size is global: use {options}, or pass fewer devices to the trainer."
            )

    def put_training_batch(self, batch: Any) -> Any:
        self.check_divides(datapoints.batch_size(batch))
        return jax.device_put(numeric_part(batch), self.split)

    def put_any_batch(self, batch: Any) -> Any:
        """Splits a batch that divides among the devices, and gives each all of any other."""
        divides = datapoints.batch_size(batch) % self.count == 0
        return jax.device_put(numeric_part(batch), self.split if divides else self.whole)

    def per_device(self, fn: Callable[[Any, Any], Any], stacked: bool = False) -> Any:
        """`fn(shared, batch)` run on each device's slice, as `jax.pmap` would.

        The result is the same on all devices or, if `stacked`, has a leading device axis.
        `check_vma` is off: with it, gradients are summed a second time and `nn.RNN` fails.
        """
        shared, sliced = self.whole.spec, self.split.spec
        return jax.shard_map(
            fn,
            mesh=self.mesh,
            in_specs=(shared, sliced),
            out_specs=sliced if stacked else shared,
            check_vma=False,
        )
