"""Sources that read a corpus from files of text, JSON Lines or Parquet."""

import bz2
import codecs
import contextlib
import functools
import gzip
import itertools
import json
import lzma
import os
import zlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from flowtrain._util import checks
from flowtrain._util.text import some

from ..core.files import FileStream, Paths, list_files
from ..core.flow import Stage
from ..core.warn import warn_once

_OPENERS: dict[str, Callable[..., Any]] = {".gz": gzip.open, ".bz2": bz2.open, ".xz": lzma.open}
_PARQUET_ROWS = 256  # decoded at a time

Points = Iterator[tuple[Any, int]]


def _text_files(paths: Paths, *suffixes: str) -> list[str]:
    files = list_files(paths, tuple(x + packed for x in suffixes for packed in ("", *_OPENERS)))
    if empty := [path for path in files if not os.path.getsize(path)]:
        warn_once(f"These files are empty, as after a failed export: {some(empty, most=3)}.")
    return files


def _codec(encoding: str) -> str:
    """UTF-8 is read with the codec that also drops a byte-order mark."""
    name = codecs.lookup(encoding).name
    return "utf-8-sig" if name == "utf-8" else name


def _lines(path: str, skip: int, encoding: str) -> Iterator[tuple[int, str]]:
    """Yields the lines after the first `skip`, numbered from 1, with any line ending as \\n."""
    opener, number = _OPENERS.get(os.path.splitext(path)[1].lower()), 0
    with (opener or open)(path, "rt", encoding=encoding) as file:
        try:
            if opener and not os.path.getsize(path):
                raise EOFError("it has no bytes at all")
            for line in file:
                if not number and "\0" in line[:4]:
                    raise UnicodeError("it begins with zero bytes, as UTF-16 does")
                number += 1
                if number > skip:
                    yield number, line
        except UnicodeError as error:
            cause = str(error)
            if isinstance(error, UnicodeDecodeError):  # it is raised for a block of several lines
                number += error.object.count(b"\n", 0, error.start)
                cause = f"it has the byte {error.object[error.start]:#04x} ({error.reason})"
            raise ValueError(
                f"{path}, line {number + 1}, is not {encoding.removesuffix('-sig')} text: {cause}. "
                "Save it as UTF-8, or give its encoding, as in encoding='cp1252' or 'utf-16'."
            ) from None
        except (EOFError, OSError, zlib.error, lzma.LZMAError) as error:
            raise ValueError(
                f"{path} is cut short or damaged at line {number + 1}: {error}. Copy or download "
                "it again."
            ) from error


def _by_file(path: str, skip: int, encoding: str) -> Points:
    text = "" if skip else "".join(line for _, line in _lines(path, 0, encoding))
    if text and not text.isspace():
        yield {"text": text}, 1


def _by_line(path: str, skip: int, encoding: str) -> Points:
    for number, line in _lines(path, skip, encoding):
        if not line.isspace():
            yield {"text": line.removesuffix("\n")}, number


def _by_paragraph(path: str, skip: int, encoding: str) -> Points:
    for blank, group in itertools.groupby(_lines(path, skip, encoding), lambda x: x[1].isspace()):
        if not blank:
            numbers, lines = zip(*group, strict=True)
            yield {"text": "".join(lines).removesuffix("\n")}, numbers[-1]


_DOCUMENTS = {"file": _by_file, "paragraph": _by_paragraph, "line": _by_line}
_UNITS = {"paragraph": "the paragraph that ends at line", "line": "line"}


class DataFromText(Stage):
    """Yields `{"text": ...}` for each document in text files, which may be compressed.

    Files are read in the order of their paths, so every host gets the same data. Line endings
    become `\\n`, and blank documents are skipped.

    Args:
        paths: A file, a folder or several of them. A folder gives its `.txt` files, at any depth.
            A name may also end in `.gz`, `.bz2` or `.xz`.
        by: What a document is: a `"file"`, a `"line"`, or a `"paragraph"` between blank lines.
        shuffle_files: Whether to read the files in a new order for each pass. To shuffle the
            documents inside them too, use `TokenizeData` or `LocallyShuffleData`.
        encoding: The files' encoding. It is never guessed.

    Examples:
        >>> from pathlib import Path
        >>> from flowtrain.dataflow import DataFromText
        >>> _ = Path("poem.txt").write_text("One\\ntwo\\n\\nThree\\n")
        >>> list(DataFromText("poem.txt", by="paragraph"))
        [{'text': 'One\\ntwo'}, {'text': 'Three'}]
    """

    def __init__(
        self,
        paths: Paths,
        *,
        by: str = "file",
        shuffle_files: bool = False,
        encoding: str = "utf-8",
    ) -> None:
        if by not in _DOCUMENTS:
            raise ValueError(
                f"DataFromText cannot split by {by!r}. {checks.choices(by, _DOCUMENTS)}"
            )
        files, codec = _text_files(paths, ".txt"), _codec(encoding)
        read = functools.partial(_DOCUMENTS[by], encoding=codec)
        super().__init__(FileStream(files, read, shuffle_files, (by, codec), _UNITS.get(by)))


def _json_objects(path: str, skip: int, encoding: str) -> Points:
    for number, line in _lines(path, skip, encoding):
        if line.isspace():
            continue
        try:
            point = json.loads(line.removesuffix("\n"))
        except json.JSONDecodeError as error:
            raise ValueError(
                f"{path}, line {number}, is not JSON: {error.msg.removesuffix(' at')} at column "
                f"{error.colno}, near {line[max(0, error.pos - 20) : error.pos + 20]!r}. Each line "
                "must hold one whole object. Mend or remove this one."
            ) from None
        if not isinstance(point, dict):
            raise ValueError(
                f"{path}, line {number}, holds a {type(point).__name__}. Each line must hold one "
                'object, such as {"text": "..."}.'
            )
        yield point, number


class DataFromJsonLines(Stage):
    """Yields the object on each line of JSON Lines files, which may be compressed.

    Files are read in the order of their paths. Blank lines are skipped. Any other line that is not
    a JSON object is an error, which names the file and the line.

    Args:
        paths: A file, a folder or several of them. A folder gives its `.jsonl`, `.ndjson` and
            `.json` files, at any depth. A name may also end in `.gz`, `.bz2` or `.xz`.
        shuffle_files: Whether to read the files in a new order for each pass.
        encoding: The files' encoding. It is never guessed.

    Examples:
        >>> from pathlib import Path
        >>> from flowtrain.dataflow import DataFromJsonLines
        >>> _ = Path("reviews.jsonl").write_text('{"text": "Good", "stars": 5}\\n')
        >>> list(DataFromJsonLines("reviews.jsonl"))
        [{'text': 'Good', 'stars': 5}]
    """

    def __init__(
        self, paths: Paths, *, shuffle_files: bool = False, encoding: str = "utf-8"
    ) -> None:
        files = _text_files(paths, ".jsonl", ".ndjson", ".json")
        read = functools.partial(_json_objects, encoding=_codec(encoding))
        super().__init__(FileStream(files, read, shuffle_files, ("json", _codec(encoding)), "line"))


@contextlib.contextmanager
def _parquet(path: str) -> Iterator[Any]:
    arrow = checks.optional_import("pyarrow", "tables")
    parquet = checks.optional_import("pyarrow.parquet", "tables")
    options = {"buffer_size": 1 << 20, "pre_buffer": False, "page_checksum_verification": True}
    try:
        with parquet.ParquetFile(path, **options) as file:
            yield file
    except (arrow.ArrowException, OSError) as error:
        raise ValueError(f"Cannot read {path} as Parquet: {error}") from error


def _parquet_rows(path: str, skip: int, columns: list[str] | None) -> Points:
    with _parquet(path) as file:
        end = 0
        for group in range(file.num_row_groups):
            number, end = end, end + file.metadata.row_group(group).num_rows
            if end <= skip:
                continue
            for batch in file.iter_batches(_PARQUET_ROWS, [group], columns, use_threads=False):
                done = min(max(skip - number, 0), len(batch))
                yield from zip(batch[done:].to_pylist(), itertools.count(number + done + 1))
                number += len(batch)


class DataFromParquet(Stage):
    """Yields each row of Parquet files as a dict of Python values. It needs the `tables` extra.

    Files are read in the order of their paths, a few rows at a time. The length is known at once.

    Args:
        paths: A file, a folder or several of them. A folder gives its `.parquet` files, at any
            depth.
        columns: The columns to read. By default, all.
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
        files, size = list_files(paths, (".parquet", ".pq")), 0
        for path in files:
            with _parquet(path) as file:
                names, size = file.schema_arrow.names, size + file.metadata.num_rows
            for name in wanted:
                if name not in names:  # pyarrow would leave it out and say nothing
                    raise ValueError(
                        f"{path} has no column {name!r}. {checks.choices(name, names)}"
                    )
        read = functools.partial(_parquet_rows, columns=wanted or None)
        super().__init__(FileStream(files, read, shuffle_files, ("parquet", wanted), "row", size))
