"""From a dataflow's batch to the model's inputs."""

import numbers
from collections.abc import Callable, Collection
from typing import Any

import jax
import numpy as np
from jax.dtypes import canonicalize_dtype

from ..dataflow.core import datapoints
from ..dataflow.core.batches import map_batch
from ..dataflow.core.values import (
    NUMBERS,
    Path,
    as_array,
    field_name,
    holds_numbers,
    is_text,
    stacked,
)
from ..dataflow.core.warn import warn_once
from .desc import ModelDesc
from .state import Batch
from .unusable import Unusable

_WIDE = frozenset(map(np.dtype, ["int64", "uint64"]))
_READY = frozenset(map(np.dtype, "?bhilBHILefdFD"))


def numeric_part(batch: Batch) -> Batch:
    """The batch as arrays, with an `Unusable` for each field that forms none, such as text.

    Such a field is logged if it does hold numbers.
    """
    if type(batch) is dict:
        for x in batch.values():
            if type(x) is not np.ndarray or x.dtype not in _READY:
                break
        else:
            return batch
    whole = batch.batch if isinstance(batch, datapoints.Part) else batch
    datapoints.check_batched(whole)
    return map_batch(_numeric, whole)


def _numeric(path: Path, value: Any) -> Any:
    if value is None or isinstance(value, Unusable) or hasattr(value, "sharding"):
        return value
    array = as_array(path, value)
    if array.dtype.kind in "USTMm":
        return _not_numbers(path)
    if array.dtype.kind == "O":
        return _from_objects(path, array)
    if array.dtype.names:
        return _unusable(path, "a structured array", "Give each of its columns its own field")
    if not array.dtype.isnative:
        array = array.astype(array.dtype.newbyteorder("="))
    return array


def check_widths(batch: Batch, fields_read: Callable[[], Collection[str]]) -> None:
    """Refuses integers that JAX would wrap, if the model reads them. Unread ids do no harm.

    `fields_read` gives paths as `jax.tree_util.keystr` spells them. It is called only if needed.
    """
    arrays = numeric_part(batch)
    if not any(map(_would_wrap, jax.tree.leaves(arrays))):
        return
    for path, array in jax.tree.leaves_with_path(arrays):
        if _would_wrap(array) and jax.tree_util.keystr(path) in fields_read():
            name = jax.tree_util.keystr(path, simple=True, separator="/")
            raise ValueError(
                f"The model reads {field_name((name,) if name else ())}, whose integers go from "
                f"{array.min()} to {array.max()}. They do not fit in 32 bits, and would wrap "
                "around. Subtract an offset or renumber them with MapData, or set JAX_ENABLE_X64=1."
            )


def _would_wrap(array: Any) -> bool:
    if array.dtype not in _WIDE or not isinstance(array, np.ndarray):
        return False
    if 0 <= np.bitwise_or.reduce(array, None) < 1 << 31:  # the usual case, in one quick pass
        return False
    limits = np.iinfo(canonicalize_dtype(array.dtype))
    return bool(array.min() < limits.min or array.max() > limits.max)


def _from_objects(path: Path, objects: Any) -> Any:
    """Converts an object array, as pandas gives for mixed columns and NumPy for missing values."""
    if is_text(objects):
        return _not_numbers(path)
    items = objects.ravel().tolist()
    if all(isinstance(item, NUMBERS) for item in items):
        exact = (numbers.Integral, np.bool_, complex, np.complexfloating)
        items = [x if isinstance(x, exact) else float(x) for x in items]  # such as a Decimal
    elif not holds_numbers(objects):
        if not all(map(_is_missing, items)):
            return _not_numbers(path)
        warn_once(
            f"A whole batch has no values in {field_name(path)}, so the model gets None. If it "
            "needs them, fill them in or drop those examples with MapData."
        )
        return None
    else:
        items = [as_array(path, item) for item in items]
        if others := [x for x in items if x.dtype.kind in "OUSTMm"]:
            return _unusable(path, *_fault(others))
        if len({item.shape for item in items}) > 1:
            return _unusable(
                path, "an object array of several shapes", "Pad them, or use BucketByLength"
            )
    array = stacked(path, items)
    if array.dtype == object:
        what = "an object array of integers that fit neither 32 bits nor 64"
        return _unusable(path, what, "Renumber them with MapData")
    return _numeric(path, array.reshape(objects.shape + array.shape[1:]))


def _is_missing(item: Any) -> bool:
    """True for None, NaN and pandas' NA, which answers any comparison with itself."""
    return item is None or isinstance(item, float) or (item != item) is item


def _fault(arrays: list[Any]) -> tuple[str, str]:
    """Names what is not a number in a field of numbers, and gives the fix."""
    items = [item for array in arrays for item in array.ravel().tolist()]
    odd = next((item for item in items if not isinstance(item, NUMBERS)), 0)
    if odd is None or isinstance(odd, str | bytes) or not holds_numbers(odd):
        what = "text" if isinstance(odd, str | bytes) else type(odd).__name__
        return (
            f"an object array that mixes numbers with {'None' if odd is None else what}",
            "Fill in the missing values, or drop those examples, with MapData",
        )
    fix = "their toarray()" if hasattr(odd, "toarray") else "an array, or a dict of arrays,"
    return f"an object array of {type(odd).__name__}", f"Replace them by {fix} with MapData"


def _not_numbers(path: Path) -> Unusable:
    """Not None, which many functions would take for "no labels" or "no mask" and go on."""
    return Unusable(
        f"The model uses {field_name(path)} as numbers, but it holds text, dates or other objects. "
        "Tokenise or convert it with MapData. If it is a column of numbers, one cell such as '?' "
        "may have made all of it text: pandas.to_numeric(column) finds that cell."
    )


def _unusable(path: Path, what: str, fix: str) -> Unusable:
    problem = f"The model cannot read {field_name(path)}: it is {what}. {fix}."
    warn_once(problem)
    return Unusable(problem)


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
        name, array = field_name(path), found.get(path)
        if array is None and not allow_missing:
            present = ", ".join(field_name(p) for p in found)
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
