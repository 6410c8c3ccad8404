"""The structure of a datapoint: its fields, and how several are stacked into a batch.

A datapoint is a dict, list or tuple of fields. Dicts and tuples nest; a list inside a datapoint
is one field (token ids, say) and becomes an array.
"""

import os
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from flowtrain._util.checks import choices

from .values import NUMBERS, Path, field_name, stacked
from .values import Field as Field

_SINGLE_FIELDS = (str, bytes, os.PathLike, list, *NUMBERS)


class Share(NamedTuple):
    """Which part of each global batch this process loads, in a run on several hosts.

    Attributes:
        number: The index of this process's part.
        parts: The number of equal parts that a batch is split into.
        multiple: A batch can be split among the devices only if its size is a multiple of this. Any
            other batch, such as a short last one, is loaded whole.
    """

    number: int = 0
    parts: int = 1
    multiple: int = 1


@dataclass(frozen=True)
class Part:
    """This process's part of a global batch. `size` is the number of examples in the whole."""

    batch: Any
    size: int


class Placeholder:
    """Stands in a batch for a field that was left out. Like None, it has no batch axis."""


def map_fields(fn: Callable[..., Any], *points: Any, path: Path = ()) -> Any:
    """Maps `fn(path, *values)` over the fields of datapoints that have the same structure.

    It is like `jax.tree.map`, except that a list inside a datapoint is one field. `path` is the
    tuple of keys and indices that leads to the field.
    """
    first = points[0]
    if isinstance(first, np.ndarray):
        return fn(path, *points)
    if isinstance(first, Mapping):
        _check_alike(points, path, lambda p: p.keys() if isinstance(p, Mapping) else type(p))
        return {k: map_fields(fn, *[p[k] for p in points], path=(*path, k)) for k in first}
    if isinstance(first, tuple) or (isinstance(first, list) and not path):
        _check_alike(points, path, lambda p: len(p) if isinstance(p, tuple | list) else type(p))
        columns = enumerate(zip(*points, strict=True))
        return rebuild_like(
            first, [map_fields(fn, *values, path=(*path, i)) for i, values in columns]
        )
    return fn(path, *points)


def rebuild_like(sequence: Any, values: list[Any]) -> Any:
    """Builds a list, tuple or named tuple of the same type as `sequence`."""
    kind = type(sequence)
    return kind(*values) if hasattr(kind, "_fields") else kind(values)


def _check_alike(points: Sequence[Any], path: Path, form: Callable[..., Any]) -> None:
    expected = form(points[0])
    for point in points[1:]:
        if form(point) != expected:
            raise ValueError(
                f"Cannot batch {field_name(path)}: the fields are {expected} in one datapoint "
                f"and {form(point)} in another. Give every datapoint the same fields."
            )


def fields(point: Any) -> dict[Path, Any]:
    """Flattens a datapoint into a dict from each field's path to its value."""
    found: dict[Path, Any] = {}
    map_fields(found.__setitem__, point)
    return found


def listed(keys: Field | Sequence[Field]) -> list[Field]:
    """An argument that names one field or several, as a list."""
    return [keys] if isinstance(keys, str | int) else list(keys)


def get_field(point: Any, key: Field) -> Any:
    try:
        return point[key]
    except (KeyError, IndexError, TypeError):
        if not isinstance(point, Mapping | list | tuple):
            raise TypeError(
                f"Cannot take field {key!r} of a {type(point).__name__}: "
                "a datapoint must be a dict, list or tuple."
            ) from None
        valid = point if isinstance(point, Mapping) else range(len(point))
        raise KeyError(f"The datapoint has no field {key!r}. {choices(key, valid)}") from None


def with_fields(point: Any, changes: Mapping[Field, Any]) -> Any:
    """A copy of `point` with some fields replaced."""
    if isinstance(point, Mapping):
        return {**point, **changes}
    values: Any = list(point)
    for index, value in changes.items():
        values[index] = value
    return rebuild_like(point, values)


def private_copy(point: Any) -> Any:
    """A copy that later stages may change in place without harming the source."""
    return map_fields(lambda _, x: x.copy() if isinstance(x, np.ndarray | list) else x, point)


def stack(points: Sequence[Any]) -> Any:
    """The default collation: each field gains a leading batch axis."""
    return map_fields(_stack_field, *points)


def _stack_field(path: Path, *values: Any) -> Any:
    if isinstance(values[0], str | bytes):
        return np.array(values, dtype=object)
    return stacked(path, values)


def check_batched(batch: Any) -> None:
    """Refuses a batch of datapoints whose fields `stack` could not find, such as dataclasses."""
    if not (isinstance(batch, np.ndarray) and batch.dtype == object and batch.ndim == 1):
        return
    for point in batch:
        if not (point is None or isinstance(point, _SINGLE_FIELDS) or hasattr(point, "dtype")):
            raise TypeError(
                f"Cannot batch datapoints of type {type(point).__name__}: a datapoint must be a "
                "dict, list or tuple of fields. Convert it first, as in MapData(ds, vars) or "
                "MapData(ds, dataclasses.asdict), or give BatchData a collate function."
            )


def unstack(batch: Any, size: int) -> list[Any]:
    """Splits a batch of `size` examples into a list of datapoints."""
    if isinstance(batch, dict) and all(isinstance(x, np.ndarray) for x in batch.values()):
        return [{key: column[i] for key, column in batch.items()} for i in range(size)]
    return [take(batch, i) for i in range(size)]


def take(batch: Any, index: Any) -> Any:
    """Indexes every field of a batch along its leading axis."""
    return map_fields(lambda _, column: column[index], batch)


def _length(value: Any) -> int | None:
    shape = (len(value),) if isinstance(value, list) else np.shape(value)
    return shape[0] if shape else None


def batch_size(batch: Any) -> int:
    """The length of the leading axis, which all fields must share."""
    if isinstance(batch, Part):
        return batch.size
    sizes = {
        path: _length(value)
        for path, value in fields(batch).items()
        if value is not None and not isinstance(value, Placeholder)
    }
    common = Counter(sizes.values())
    if len(common) == 1 and (size := next(iter(common))) is not None:
        return size
    if () in sizes and not isinstance(batch, _SINGLE_FIELDS) and not hasattr(batch, "dtype"):
        raise TypeError(
            f"A batch must be a dict, list or tuple of arrays, but it is a {type(batch).__name__}. "
            "Convert it, as in MapData(ds, vars), and if it is one example, add BatchData."
        )
    found = ", ".join(f"{field_name(path)}: {size or 'none'}" for path, size in sizes.items())
    raise ValueError(
        f"Expected a batch, whose fields share a leading axis, but the lengths are {found}. "
        "If the dataflow gives single examples, wrap it: BatchData(ds, batch_size)."
    )
