"""Parquet files, and folders of them as Spark, pandas and Polars write them."""

import contextlib
import functools
import itertools
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from flowtrain._util import checks

from ..core.files import FileStream, Paths, StrPath, list_files
from ..core.flow import Stage
from ..core.node import Files

SUFFIXES = (".parquet", ".pq")
_ROWS = 256  # decoded at a time
_UNNAMED_INDEX = re.compile(r"__index_level_\d+__")  # as pandas saves one
_WHOLE = r"-?(0|[1-9]\d{0,17})"
_TYPES = {"int64": _WHOLE, "float64": rf"{_WHOLE}(\.\d+)?(?i:e[-+]\d+)?", "bool": "true|false"}


def _arrow(module: str = "") -> Any:
    return checks.optional_import(f"pyarrow.{module}".rstrip("."), "tables")


@contextlib.contextmanager
def errors_named(path: StrPath) -> Iterator[None]:
    try:
        yield
    except FileNotFoundError:
        raise
    except (_arrow().ArrowException, OSError) as error:
        raise ValueError(f"Cannot read {path} as Parquet: {error}") from error


def open_dataset(path: StrPath) -> Any:
    """A file or a folder as an Arrow dataset, with the columns that its subfolders' names hold."""
    arrow, datasets = _arrow(), _arrow("dataset")
    files, root = list_files(path, SUFFIXES, skip_scratch=True), _absolute(path)
    with errors_named(files[0]):
        stored = _arrow("parquet").read_schema(files[0])
    options = datasets.FileSystemFactoryOptions(root, datasets.HivePartitioning.discover())
    in_names = datasets.FileSystemDatasetFactory(
        _arrow("fs").LocalFileSystem(), files, datasets.ParquetFileFormat(), options
    ).inspect(fragments=0)

    def with_types(types: Mapping[str, str]) -> Any:
        partitioning = datasets.partitioning(arrow.schema(types), flavor="hive")
        return datasets.dataset(files, partitioning=partitioning, partition_base_dir=root)

    names = [name for name in in_names.names if name not in stored.names]
    texts = _partition_values(with_types(dict.fromkeys(names, "string"))).values()
    return with_types({name: _type_of({x[name] for x in texts} - {None}) for name in names})


def _type_of(texts: set[str]) -> str:
    """Arrow alone would take "007" for 7, and "1.5" and "true" for text."""
    fitting = (x for x, form in _TYPES.items() if all(re.fullmatch(form, text) for text in texts))
    return next(fitting, "string")


def _absolute(path: StrPath) -> str:
    return os.path.abspath(os.path.expanduser(path))


def _partition_values(dataset: Any) -> dict[str, dict[str, Any]]:
    """For each file, the columns that are the same in all its rows, and so stand in its path."""
    names, keys_of = dataset.partitioning.schema.names, _arrow("dataset").get_partition_keys
    found = {x.path: keys_of(x.partition_expression) for x in dataset.get_fragments()}
    return {path: {name: keys.get(name) for name in names} for path, keys in found.items() if names}


@contextlib.contextmanager
def _opened(path: str) -> Iterator[Any]:
    options = {"buffer_size": 1 << 20, "pre_buffer": False, "page_checksum_verification": True}
    with errors_named(path), _arrow("parquet").ParquetFile(path, **options) as file:
        yield file


def _rows(
    path: str, skip: int, columns: list[str], partitions: Mapping[str, Mapping[str, Any]]
) -> Iterator[tuple[Any, int]]:
    with _opened(path) as file:
        stored, in_path = file.schema_arrow.names, partitions.get(path, {})
        names = columns or [x for x in [*stored, *in_path] if not _UNNAMED_INDEX.fullmatch(x)]
        constants = {name: in_path[name] for name in names if name not in stored}
        read, end = [name for name in names if name in stored], 0
        for group in range(file.num_row_groups):
            number, end = end, end + file.metadata.row_group(group).num_rows
            if end <= skip:
                continue
            for batch in file.iter_batches(_ROWS, [group], read, use_threads=False):
                done = min(max(skip - number, 0), len(batch))
                rows = batch[done:].to_pylist()
                rows = [row | constants for row in rows] if constants else rows
                yield from zip(rows, itertools.count(number + done + 1))
                number += len(batch)


class DataFromParquet(Stage):
    """Yields each row of Parquet files as a dict of Python values. It needs the `tables` extra.

    Files are read in the order of their paths, a few rows at a time. The length is known at once.

    Args:
        paths: A file, a folder or several of them. A folder gives its `.parquet` files, at any
            depth. A subfolder such as `year=2024` adds that column, and one such as `_temporary`
            is left out.
        columns: The columns to read. By default, all but pandas' `__index_level_0__`.
        shuffle_files: Whether to read the files in a new order for each pass.

    Examples:
        >>> import pandas as pd
        >>> from flowtrain.dataflow import DataFromParquet
        >>> pd.DataFrame({"text": ["Good", "Bad"], "stars": [5, 1]}).to_parquet("reviews.parquet")
        >>> list(DataFromParquet("reviews.parquet", columns=["text"]))
        [{'text': 'Good'}, {'text': 'Bad'}]
    """

    def __init__(
        self, paths: Paths, *, columns: Sequence[str] | None = None, shuffle_files: bool = False
    ) -> None:
        wanted = [columns] if isinstance(columns, str) else list(() if columns is None else columns)
        given = [paths] if isinstance(paths, str | os.PathLike) else list(paths)
        files, size = list_files(given, SUFFIXES, skip_scratch=True), 0
        partitions: dict[str, dict[str, Any]] = {}
        for folder in filter(os.path.isdir, map(_absolute, given)):
            with errors_named(folder):
                partitions |= _partition_values(open_dataset(folder))
        for path in files:
            with _opened(path) as file:
                names = [*file.schema_arrow.names, *partitions.get(path, ())]
                size += file.metadata.num_rows
            for name in wanted:
                if name not in names:  # pyarrow would leave it out and say nothing
                    raise ValueError(
                        f"{path} has no column {name!r}. {checks.choices(name, names)}"
                    )
        read = functools.partial(_rows, columns=wanted, partitions=partitions)
        stream = FileStream(files, read, shuffle_files, ("parquet", wanted), "row", size)
        if partitions:  # so that a resume notices a renamed folder
            values = {"partition": [partitions.get(path) for path in files]}
            stream.origin = Files(files, None, None, fields=values)
        super().__init__(stream)
