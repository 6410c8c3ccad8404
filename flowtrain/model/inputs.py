"""From a dataflow's batch to the model's inputs."""

from typing import Any

import numpy as np
from jax.dtypes import canonicalize_dtype

from ..dataflow.core import datapoints
from .desc import ModelDesc
from .state import Batch


def numeric_part(batch: Batch) -> Batch:
    """The batch as arrays, with None for the fields that no device can hold, such as text."""
    if type(batch) is dict and all(
        type(x) is np.ndarray and x.dtype.kind in "biuf" for x in batch.values()
    ):
        return batch

    def convert(_: Any, value: Any) -> Any:
        array = value if hasattr(value, "sharding") else np.asarray(value)
        return None if getattr(array.dtype, "kind", "") in ("O", "U", "S", "M", "m") else array

    return datapoints.map_fields(
        convert, batch.batch if isinstance(batch, datapoints.Part) else batch
    )


def check_inputs(model: ModelDesc, batch: Batch, allow_missing: bool = False) -> None:
    """Compares a batch with what `model.inputs()` declares."""
    if (declared := model.inputs()) is None:
        return
    arrays = numeric_part(batch)
    if isinstance(declared, list) and isinstance(arrays, dict):
        keys = [*arrays, *range(len(arrays), len(declared))]  # a list goes by the fields' order
        declared = dict(zip(keys, declared, strict=False))
    found = datapoints.fields(arrays)
    for path, spec in datapoints.fields(declared).items():
        name, array = datapoints.field_name(path), found.get(path)
        if array is None and not allow_missing:
            present = ", ".join(datapoints.field_name(p) for p in found)
            raise ValueError(f"inputs() declares {name}, but the batch has only {present}.")
        if array is not None and not _matches(spec, array):
            raise ValueError(
                f"inputs() declares {name} as {np.dtype(spec.dtype)}{list(spec.shape)}, but the "
                f"batch has {array.dtype}{list(array.shape)}. Correct inputs(), where the first "
                "axis is the batch's, or convert the data with MapData."
            )


def _matches(spec: Any, array: Any) -> bool:
    sizes = zip(spec.shape[1:], array.shape[1:], strict=False)
    return (
        len(spec.shape) == array.ndim
        and all(wanted in (-1, actual) for wanted, actual in sizes)
        and canonicalize_dtype(spec.dtype) == canonicalize_dtype(array.dtype)
    )
