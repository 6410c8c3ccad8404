"""Tables with named columns: those of pandas, Arrow and Polars, and structured arrays."""

import unicodedata
from collections import Counter
from collections.abc import Collection
from typing import Any

import numpy as np

from flowtrain._util.checks import optional_import


def is_arrow(value: Any) -> bool:
    """Whether it is a table or a column of Arrow, Polars, DuckDB or the like.

    pandas, xarray and Pillow export to Arrow too, but NumPy reads them as they are.
    """
    exported = hasattr(value, "__arrow_c_stream__") or hasattr(value, "__arrow_c_array__")
    return exported and (hasattr(value, "null_count") or type(getattr(value, "columns", 0)) is list)


def is_frame(value: Any) -> bool:
    return (hasattr(value, "iloc") or is_arrow(value)) and hasattr(value, "columns")


def named_columns(table: Any, source: str = "the DataFrame") -> dict[Any, Any] | None:
    """The columns of a frame or of a structured array, by name. None for anything else."""
    if isinstance(table, np.ndarray) and table.dtype.names:
        return {name: table[name] for name in table.dtype.names}
    if not is_frame(table):
        return None
    if is_arrow(table):
        table = optional_import("pyarrow", "tables").table(table)
        pairs = list(zip(table.column_names, table.columns, strict=True))
    else:
        pairs = list(table.items())
    if repeated := [name for name, count in Counter(x for x, _ in pairs).items() if count > 1]:
        raise ValueError(
            f"There are several columns named {repeated[0]!r} in {source}. Rename them."
        )
    return dict(pairs)


def folded(name: Any) -> str:
    """A name without the differences that people do not mean, such as those of letter case."""
    return unicodedata.normalize("NFKC", str(name)).casefold().strip()


def find_column(name: Any, names: Collection[Any]) -> Any:
    """The column of that name, or else the only one that differs from it in case. Or None."""
    alike = [name] if name in names else [x for x in names if folded(x) == folded(name)]
    return alike[0] if len(alike) == 1 else None
