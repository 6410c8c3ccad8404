"""Sources of columns: arrays in memory, arrays on disk, sparse matrices and DataFrames."""

import importlib
import os
import sys
from typing import Any

import numpy as np

from . import datapoints
from .keys import Indices
from .node import Arrays
from .primitives import Table
from .values import Path, as_array, as_numbers, field_name, require_ordered


def node_of_columns(arrays: Any) -> Table:
    """The node that reads the rows of a dict, list or tuple of columns."""
    axes = {path: x.dims[0] for path, x in datapoints.fields(arrays).items() if _has_named_axes(x)}
    if len(set(axes.values())) > 1:
        found = ", ".join(f"{field_name(path)} with {axis!r}" for path, axis in axes.items())
        raise ValueError(
            f"The arrays must all begin with the examples' axis, but they begin: {found}. Put "
            "that axis first with transpose."
        )
    columns = datapoints.map_fields(_as_column, arrays)
    flat = datapoints.fields(columns)
    shapes = {path: array.shape for path, array in flat.items()}
    sizes = {shape[:1] for shape in shapes.values()}
    if len(sizes) != 1 or () in sizes:
        found = ", ".join(f"{field_name(path)} is {shape}" for path, shape in shapes.items())
        raise ValueError(f"The arrays must have one row for each example, but {found}.")

    def load(rows: Indices) -> Any:
        return datapoints.map_fields(lambda _, column: _take_rows(column, rows), columns)

    table = Table(sizes.pop()[0], load, Arrays(columns), stacked=True)
    if all(isinstance(x, np.ndarray) for x in flat.values()):  # others gain nothing by large reads
        table.nbytes = sum(x[:1].nbytes for x in flat.values())
    return table


def _has_named_axes(array: Any) -> bool:
    """True for an array of xarray."""
    return isinstance(getattr(array, "dims", None), tuple) and len(array.dims) > 0


def _take_rows(column: Any, rows: Indices) -> Any:
    """`take` is quicker than indexing, but would first copy all of a non-contiguous array."""
    is_plain = type(column) is np.ndarray and column.flags.c_contiguous and column.flags.aligned
    return column.take(rows, axis=0) if is_plain else column[rows]


def _as_column(path: Path, array: Any) -> Any:
    """Returns an object with `shape` and `dtype` that gives a new array for an array of rows."""
    require_ordered(f"The rows of {field_name(path)}", array)
    if hasattr(array, "tocsr"):
        return _Sparse(array)
    h5py = sys.modules.get("h5py")  # whoever has one of its datasets has imported it
    if h5py and isinstance(array, h5py.Dataset) and os.path.isfile(array.file.filename):
        return _InHdf5(path, array)
    return _OnDisk(path, array) if _is_on_disk(array) else as_numbers(as_array(path, array))


def _is_on_disk(array: Any) -> bool:
    """Whether it is sliced as an array is, but does not offer its memory as arrays in memory do."""
    sliced = hasattr(array, "__getitem__") and hasattr(array, "shape")
    in_memory = any(
        hasattr(array, name) for name in ("__array_interface__", "__dlpack__", "iloc", "to_numpy")
    )
    return (
        sliced
        and isinstance(getattr(array, "dtype", None), np.dtype)
        and (not in_memory or bool(getattr(array, "chunks", None)))
    )


class _Sparse:
    """A SciPy sparse matrix, of which only the rows that are read become dense."""

    def __init__(self, matrix: Any) -> None:
        self._matrix, self.shape, self.dtype = matrix.tocsr(), matrix.shape, matrix.dtype

    def __getitem__(self, rows: Indices) -> Any:
        return self._matrix[rows].toarray()


class _OnDisk:
    """An array that is read only in slices, the one kind of index that every format supports."""

    def __init__(self, path: Path, array: Any) -> None:
        self._path, self._array = path, array
        self.shape, self.dtype = tuple(array.shape), array.dtype

    def _open_array(self) -> Any:
        return self._array

    def __getitem__(self, rows: Indices) -> Any:
        array = self._open_array()
        wanted, order = np.unique(rows, return_inverse=True)
        runs = np.split(wanted, np.flatnonzero(np.diff(wanted) > 1) + 1)
        spans = [(int(run[0]), int(run[-1]) + 1) for run in runs if len(run)] or [(0, 0)]
        parts = [as_array(self._path, array[start:stop]) for start, stop in spans]
        return np.concatenate(parts)[order]


class _InHdf5(_OnDisk):
    """An h5py dataset. Its file is opened again if it was closed, and in a worker process."""

    def __init__(self, path: Path, dataset: Any) -> None:
        super().__init__(path, dataset)
        self._file, self._name = os.path.abspath(dataset.file.filename), dataset.name
        self._locking: bool | None = None

    def _open_array(self) -> Any:
        if not self._array:  # h5py's test of whether it is open
            file = importlib.import_module("h5py").File(self._file, "r", locking=self._locking)
            self._array = file[self._name]
        return self._array

    def __getstate__(self) -> dict[str, Any]:
        if self._array:
            self._array.file.flush()
        # The parent process may hold the file's lock, if it opened the file for writing.
        return {**vars(self), "_array": None, "_locking": False}
