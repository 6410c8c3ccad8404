"""Ordering the devices of a mesh, so that those that exchange the most are the closest."""

import math
from collections import Counter
from collections.abc import Sequence
from typing import Any

import numpy as np
from jax.experimental import mesh_utils


def by_interconnect(devices: Sequence[Any], shape: Sequence[int], batch_parts: int) -> np.ndarray:
    """All of a job's devices, in an array whose last axis has the fastest links.

    Its leading axes split the batch into `batch_parts` parts. Those of one process are adjacent,
    since a process can load only a contiguous share of a batch.
    """
    rows = _device_mesh(devices, shape).reshape(batch_parts, -1)
    by_owners: dict[frozenset[int], list[np.ndarray]] = {}
    for row in rows:
        by_owners.setdefault(frozenset(device.process_index for device in row), []).append(row)
    return np.concatenate(list(by_owners.values())).reshape(shape)


def _device_mesh(devices: Sequence[Any], shape: Sequence[int]) -> np.ndarray:
    """Puts the slower network, between TPU slices or GPU nodes, on the first axes."""
    slices = Counter(getattr(device, "slice_index", 0) for device in devices)
    if len(slices) == 1:
        return mesh_utils.create_device_mesh(shape, devices, allow_split_physical_axes=True)
    if len(set(slices.values())) > 1:  # mesh_utils needs slices of one size
        return np.array(devices).reshape(shape)
    between: list[int] = []
    for size in shape:
        between.append(math.gcd(size, len(slices) // math.prod(between)))
    within = [size // parts for size, parts in zip(shape, between, strict=True)]
    return mesh_utils.create_hybrid_device_mesh(
        within, between, devices, allow_split_physical_axes=True
    )
