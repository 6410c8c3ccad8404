"""Reading a table from a text file, a workbook or Parquet, with pandas.

The caller names the columns that it needs, and the header is the first row that has them all. That
row also settles the separator and the sheet, so neither is guessed from the cells.
"""

import contextlib
import csv
import io
import re
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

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
    if isinstance(frame, pandas.DataFrame) and frame.index.name not in (None, *frame.columns):
        frame = frame.reset_index()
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
    return set(map(folded, needed)) <= {folded(cell) for cell in cells}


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
    return _below_header(sheets[name][header:].fillna(""), needed, f"sheet {name!r} of {file}", "")


def _read_text(file: Path, needed: Sequence[Any], encoding: str) -> Columns:
    pandas = optional_import("pandas", "tables")
    lines = whole_text(str(file), codec_of(encoding)).split("\n")
    if (found := _find_header(lines, needed)) is None:
        raise _no_header(file, needed, lines[:_HEADER_WITHIN])
    header, separator = found
    text = _with_stray_quotes_escaped(_with_even_header(lines[header:], separator), separator)
    try:
        cells = pandas.read_csv(
            # Empty lines stand in for the title, so that an error counts lines as the file does.
            io.StringIO("\n" * header + text),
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
    return _below_header(cells.set_axis(cells.index + header), needed, str(file), separator)


def _find_header(lines: list[str], needed: Sequence[Any]) -> tuple[int, str] | None:
    """The line that it begins on, and the separator. One of its cells may take a few lines."""
    for number in range(min(len(lines), _HEADER_WITHIN)):
        widths, start = {}, [f"{line}\n" for line in lines[number : number + 20]]
        for separator in _SEPARATORS:
            with contextlib.suppress(csv.Error):  # a cell that is too long to be a name
                cells = next(csv.reader(start, delimiter=separator, skipinitialspace=True))
                if _has_names(cells, needed):
                    widths[separator] = len(cells)
        if widths:
            return number, max(widths, key=widths.__getitem__)
    return None


def _with_even_header(lines: list[str], separator: str) -> list[str]:
    """Adds a column with no name to a header that is one cell shorter than every row."""
    header, rows = lines[0], [line for line in lines[1:] if line.strip()]
    if all(row.count(separator) > header.count(separator) for row in rows):
        if all(row.endswith(separator) for row in rows):
            return [header + separator, *lines[1:]]
        if separator == "\t" and all(row.count("\t") == header.count("\t") + 1 for row in rows):
            return [separator + header, *lines[1:]]  # R's names of the rows
    return lines


def _with_stray_quotes_escaped(lines: list[str], separator: str) -> str:
    """Makes plain text of each quote that opens a cell and has no partner that closes one.

    pandas would read on to the next quote, however many rows away that is.
    """
    if '"' not in (text := "\n".join(lines)):
        return text
    # Many files quote nothing, and then quotes in different cells may only look like partners.
    # So a quoted cell is not taken to hold what the lines' numbers of cells give no reason for.
    counts = {line.count(separator) for line in lines if line.strip()}
    never_inside = ["\n" if len(counts) == 1 else ""]
    if separator == "\t":
        has_tabs_in_cells = max(counts) > lines[0].count("\t")
        never_inside = ["\t", "\n"] if has_tabs_in_cells else ["\t" + never_inside[0]]
    quoted = "|".join(f'"(?:[^"{x}]++|"")*+"' for x in never_inside)
    plain, end = f"[^{separator}\n]*+", f"[{separator}\n]"
    sound_cells = f' *+(?:(?:{quoted}) *+|(?!"){plain}){end}'

    def escape(match: re.Match[str]) -> str:
        sound, stray, after = match.groups("")
        return sound + (stray and '"' + stray.replace('"', '""') + '"' + after)

    return re.sub(f"((?:{sound_cells})*+)(?:({plain})({end}))?", escape, text + "\n")


def _below_header(cells: Any, needed: Sequence[Any], source: str, separator: str) -> Columns:
    """Leaves out empty rows, the header where joined files repeat it, and unnamed columns."""
    cells = cells.apply(lambda column: column.str.strip())
    names = cells.iloc[0]
    is_example = (cells != "").any(axis=1) & (cells != names.tolist()).any(axis=1)
    is_needed = names.map(folded).isin([*map(folded, needed)])
    is_named = is_needed | ((names != "") & ~names.duplicated(keep=False))
    frame = cells.loc[is_example, is_named].set_axis(names[is_named].tolist(), axis=1)
    return Columns(named_columns(frame, source) or {}, source, frame.index + 1, separator)
