"""A batch as the model gets it: any pytree, whose fields need not have one length."""

import math
import sys
from collections.abc import Callable, Collection, Mapping
from typing import Any

import numpy as np

from .datapoints import Part, Placeholder, rebuild_like
from .frames import is_frame, named_columns
from .values import NUMBERS, Path, as_array, field_name


def map_batch(fn: Callable[[Path, Any], Any], batch: Any, path: Path = ()) -> Any:
    """Maps `fn(path, value)` over the fields. An inner list that makes one array is one field.

    A batch that is a DataFrame has its columns as fields.
    """
    if isinstance(batch, np.ndarray):
        return fn(path, batch)
    if not path and not isinstance(batch, dict) and is_frame(batch):
        batch = {name: as_array((name,), x) for name, x in (named_columns(batch) or {}).items()}
    if isinstance(batch, Mapping):
        return {key: map_batch(fn, value, (*path, key)) for key, value in batch.items()}
    if isinstance(batch, list) and path and not _holds_fields(batch):
        return fn(path, batch)
    if isinstance(batch, tuple | list):
        return rebuild_like(batch, [map_batch(fn, x, (*path, i)) for i, x in enumerate(batch)])
    jax = sys.modules.get("jax")  # a class can be a pytree only once JAX has been imported
    if not jax or isinstance(batch, Placeholder | None) or jax.tree_util.all_leaves([batch]):
        return fn(path, batch)
    children, structure = jax.tree.flatten_with_path(batch, is_leaf=lambda x: x is not batch)
    named = [(jax.tree_util.keystr(key, simple=True), child) for key, child in children]
    return structure.unflatten([map_batch(fn, child, (*path, name)) for name, child in named])


def _holds_fields(items: list[Any]) -> bool:
    """True for a list of arrays that differ in shape or type, or of containers of arrays."""
    if _are_arrays(items):
        return len({(item.shape, item.dtype) for item in items}) > 1
    return bool(items) and all(map(_contains_arrays, items))


def _contains_arrays(item: Any) -> bool:
    if isinstance(item, Mapping):
        return _are_arrays(item.values())
    return isinstance(item, tuple) and _are_arrays(item)


def _are_arrays(values: Collection[Any]) -> bool:
    """Whether there are values, and each has an axis."""
    return len(values) > 0 and all(getattr(value, "ndim", 0) for value in values)


def fields_of(batch: Any) -> dict[Path, Any]:
    """Each field by its path, but for those that were left out."""
    found: dict[Path, Any] = {}
    map_batch(found.setdefault, batch)
    return {path: x for path, x in found.items() if not isinstance(x, Placeholder | None)}


def _shapes(batch: Any) -> dict[Path, tuple[int, ...]]:
    fields = fields_of(batch.batch if isinstance(batch, Part) else batch)
    if () in fields and not (isinstance(batch, (Part, *NUMBERS)) or hasattr(batch, "dtype")):
        raise TypeError(
            f"A batch must be a dict, list, tuple or other pytree of arrays, but it is a "
            f"{type(batch).__name__}. Convert it, as in MapData(ds, vars), and if it is one "
            "example, add BatchData."
        )
    shapes = {path: (len(x),) if isinstance(x, list) else np.shape(x) for path, x in fields.items()}
    if isinstance(batch, Part):
        return {path: (batch.size, *shape[1:]) for path, shape in shapes.items()}
    return shapes


def lengths(batch: Any) -> dict[Path, int | None]:
    """The length of each field's first axis, or None for a scalar."""
    return {path: shape[0] if shape else None for path, shape in _shapes(batch).items()}


def size_of(batch: Any) -> int:
    """The number of examples. Where the fields differ in length, it is that of the largest."""
    sizes = [(math.prod(shape), shape[0]) for shape in _shapes(batch).values() if shape]
    return max(sizes, default=(1, 1))[1]


def has_rows(batch: Any) -> bool:
    """Whether every field has one row for each example, so that the batch can be cut up."""
    found = set(lengths(batch).values())
    return len(found) == 1 and None not in found


def describe_lengths(batch: Any) -> str:
    return ", ".join(f"{field_name(path)}: {n or 'none'}" for path, n in lengths(batch).items())


def rows_of(batch: Any, rows: slice) -> Any:
    """Some of the examples of a batch that `has_rows`."""
    return map_batch(lambda _, x: x if isinstance(x, Placeholder | None) else x[rows], batch)
