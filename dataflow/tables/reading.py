"""Reading a table from a text file, a workbook or Parquet, with pandas.

The caller names the columns that it needs, and the header is the first row that has them all. That
row also settles the separator and the sheet, so neither is guessed from the cells.
"""

import io
import re
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from flowtrain._util.checks import optional_import
from flowtrain._util.text import some

from ..core.frames import folded, named_columns
from ..core.text_files import codec_of, whole_text
from . import parquet

_WORKBOOKS = (".xlsx", ".xlsm", ".xlsb", ".xls", ".ods")
_SEPARATORS = ",;\t|"
_HEADER_WITHIN = 1000  # rows


class Columns(NamedTuple):
    """A table's columns as pandas Series. Those of a text file or a workbook hold text.

    Attributes:
        by_name: The columns.
        source: What to call the table in a message.
        rows: Each example's row, as a spreadsheet numbers it, or from 1 if there is no header row.
        separator: What stands between the cells, which tells what a comma in a number may mean.
    """

    by_name: dict[Any, Any]
    source: str
    rows: Any
    separator: str = ","


def of_frame(frame: Any, source: str = "the DataFrame") -> Columns:
    pandas = optional_import("pandas", "tables")
    columns = {
        name: x if isinstance(x, pandas.Series) else x.to_pandas()
        for name, x in (named_columns(frame, source) or {}).items()
    }
    return Columns(columns, source, range(1, max(map(len, columns.values()), default=0) + 1))


def read_table(file: Path, needed: Sequence[Any], encoding: str) -> Columns:
    if file.is_dir() or file.suffix.lower() in parquet.SUFFIXES:
        with parquet.errors_named(file):
            return of_frame(parquet.open_dataset(file).to_table(), str(file))
    if file.suffix.lower() in _WORKBOOKS:
        return _read_workbook(file, needed)
    return _read_text(file, needed, encoding)


def _has_names(cells: Iterable[str], needed: Sequence[str]) -> bool:
    return set(map(folded, needed)) <= {folded(cell.strip(' "')) for cell in cells}


def _no_header(file: Path, needed: Sequence[str], rows: Iterable[str]) -> ValueError:
    first = [f"{row[:200]!r}" for row in rows if row.strip()][:3]
    return ValueError(
        f"No row at the top of {file} names the columns {some([*map(repr, needed)])}. "
        + (f"It begins with {', '.join(first)}. " if first else "It is empty. ")
        + "Choose among its columns with path= and label=, or add a row that names them."
    )


def _read_workbook(file: Path, needed: Sequence[str]) -> Columns:
    pandas = optional_import("pandas", "tables")
    calamine = optional_import("python_calamine", "tables")
    try:
        sheets = pandas.read_excel(
            file, sheet_name=None, header=None, dtype=str, na_filter=False, engine="calamine"
        )
    except calamine.CalamineError as error:
        raise ValueError(f"Cannot read {file} as a workbook: {error}. Save it again.") from error
    tops = {name: x[:_HEADER_WITHIN].fillna("").to_numpy().tolist() for name, x in sheets.items()}
    headers = {
        name: found[0]
        for name, rows in tops.items()
        if (found := [number for number, row in enumerate(rows) if _has_names(row, needed)])
    }
    if not headers:
        raise _no_header(file, needed, (", ".join(row) for rows in tops.values() for row in rows))
    if len(headers) > 1:
        raise ValueError(
            f"The sheets {some([*map(repr, headers)])} of the workbook {file} all have these "
            "columns. Pass the one that you mean, as pandas.read_excel(file, sheet_name) gives it."
        )
    ((name, header),) = headers.items()
    return _below_header(sheets[name][header:].fillna(""), f"sheet {name!r} of {file}", "")


def _read_text(file: Path, needed: Sequence[str], encoding: str) -> Columns:
    pandas = optional_import("pandas", "tables")
    lines = whole_text(str(file), codec_of(encoding)).split("\n", _HEADER_WITHIN)
    for header, line in enumerate(lines[:_HEADER_WITHIN]):  # noqa: B007
        if fitting := [x for x in _SEPARATORS if _has_names(line.split(x), needed)]:
            break
    else:
        raise _no_header(file, needed, lines[:_HEADER_WITHIN])
    separator = max(fitting, key=line.count)
    # Some writers end each row with a separator, but not the header.
    body = re.sub(f"[{separator}]$", "", "\n".join(lines[header + 1 :]), flags=re.MULTILINE)
    try:
        cells = pandas.read_csv(
            # Empty lines stand in for the title, so that an error counts lines as the file does.
            io.StringIO("\n" * header + _with_stray_quotes_escaped(f"{line}\n{body}", separator)),
            sep=separator,
            skiprows=header,
            header=None,
            dtype=str,
            na_filter=False,
            skip_blank_lines=False,
            skipinitialspace=True,
        )
    except pandas.errors.ParserError as error:
        raise ValueError(
            f"Cannot read {file}: {str(error).strip()}. Put quotes round each cell that has "
            f"{separator!r} in it, and give each column a name."
        ) from None
    return _below_header(cells.set_axis(cells.index + header), str(file), separator)


def _with_stray_quotes_escaped(text: str, separator: str) -> str:
    """Makes plain text of each quote that opens a cell and has no partner that closes one.

    pandas would read on to the next quote, however many rows away that is.
    """
    if '"' not in text:
        return text
    quoted = r'"(?:[^"]++|"")*+"'
    if separator == "\t":
        # Many such files quote nothing, so quotes in different cells may only look like partners.
        quoted = r'"(?:[^"\t]++|"")*+"'
        header = text.partition("\n")[0]
        if re.search(rf"^(?:[^\t\n]*+\t){{{header.count(separator) + 1}}}", text, re.MULTILINE):
            quoted += r'|"(?:[^"\n]++|"")*+"'  # a row has too many tabs, so cells do hold some
    plain, end = f"[^{separator}\n]*+", f"[{separator}\n]"
    sound_cells = f' *+(?:(?:{quoted}) *+|(?!"){plain}){end}'

    def escape(match: re.Match[str]) -> str:
        sound, stray, after = match.groups("")
        return sound + (stray and '"' + stray.replace('"', '""') + '"' + after)

    return re.sub(f"((?:{sound_cells})*+)(?:({plain})({end}))?", escape, text + "\n")


def _below_header(cells: Any, source: str, separator: str) -> Columns:
    """Leaves out empty rows, columns with no name, and the header where joined files repeat it."""
    cells = cells.apply(lambda column: column.str.strip())
    names = cells.iloc[0].tolist()
    is_example = (cells != "").any(axis=1) & (cells != names).any(axis=1)
    frame = cells.loc[is_example, np.array(names) != ""].set_axis([x for x in names if x], axis=1)
    return Columns(named_columns(frame, source) or {}, source, frame.index + 1, separator)
