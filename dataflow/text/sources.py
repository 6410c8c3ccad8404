"""Sources that read a corpus from files of text or JSON."""

import functools
import itertools
import json
import os
from collections.abc import Iterator
from typing import Any

from flowtrain._util import checks
from flowtrain._util.nesting import parse_json
from flowtrain._util.text import some

from ..core.files import FileStream, Paths, list_files
from ..core.flow import Stage
from ..core.text_files import OPENERS, codec_of, numbered_lines, whole_text
from ..core.warn import warn_once

Points = Iterator[tuple[Any, int]]


def _text_files(paths: Paths, *suffixes: str, skip_scratch: bool = False) -> list[str]:
    endings = tuple(x + packed for x in suffixes for packed in ("", *OPENERS))
    files = list_files(paths, endings, skip_scratch)
    unpacked = {stem for stem, end in map(os.path.splitext, files) if end.lower() in OPENERS}
    if twice := unpacked.intersection(files):
        raise ValueError(
            f"{min(twice)} is there both packed and unpacked, so its examples would be read twice. "
            "Remove one of the two, or list the files to read."
        )
    if empty := [path for path in files if not os.path.getsize(path)]:
        warn_once(f"These files are empty, as after a failed export: {some(empty, most=3)}.")
    return files


def _by_file(path: str, skip: int, encoding: str) -> Points:
    text = "" if skip else whole_text(path, encoding)
    if text and not text.isspace():
        yield {"text": text}, 1


def _by_line(path: str, skip: int, encoding: str) -> Points:
    for number, line in numbered_lines(path, encoding, skip):
        if not line.isspace():
            yield {"text": line.removesuffix("\n")}, number


def _by_paragraph(path: str, skip: int, encoding: str) -> Points:
    numbered = numbered_lines(path, encoding, skip)
    for blank, group in itertools.groupby(numbered, lambda x: x[1].isspace()):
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
            A name may also end in `.gz`, `.bz2`, `.xz`, `.zst` or `.zip`.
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
        files, codec = _text_files(paths, ".txt"), codec_of(encoding)
        read = functools.partial(_DOCUMENTS[by], encoding=codec)
        super().__init__(FileStream(files, read, shuffle_files, (by, codec), _UNITS.get(by)))


def _json_objects(path: str, skip: int, encoding: str) -> Points:
    """Objects are numbered by the line that they end on, or in an array by their place in it."""
    lines = itertools.dropwhile(lambda x: x[1].isspace(), numbered_lines(path, encoding))
    if (first := next(lines, None)) is None:
        return
    lines_again = itertools.chain([first], lines)
    if _begins_array(first[1]):
        items = _parsed(path, first[0], "".join(line for _, line in lines_again))
        for place, item in enumerate(items[skip:], skip + 1):
            yield _require_object(item, path, "item", place), place
        return
    texts = _texts_of_objects(lines_again)
    first_two = list(itertools.islice(texts, 2))
    for start, end, text in itertools.chain(first_two, texts):
        if end <= skip:
            continue
        point = _require_object(_parsed(path, start, text), path, "line", start)
        if start < end and len(first_two) == 1:
            raise ValueError(
                f"{path} holds one indented object, as metadata does, and no series of examples. "
                "Leave the file out, or save the examples as an array or with one on each line."
            )
        yield point, end


def _texts_of_objects(lines: Iterator[tuple[int, str]]) -> Iterator[tuple[int, int, str]]:
    """Each with its first and last line. An indented object ends where a line begins with "}"."""
    for start, line in lines:
        if line == "{\n":
            parts = [line]
            for _, part in lines:
                parts.append(part)
                if part.startswith("}"):
                    break
            yield start, start + len(parts) - 1, "".join(parts)
        elif not line.isspace():
            yield start, start, line


def _parsed(path: str, first_line: int, text: str) -> Any:
    try:
        return parse_json(text.removesuffix("\n"))
    except json.JSONDecodeError as error:
        near = text[max(0, error.pos - 20) : error.pos + 20]
        raise ValueError(
            f"{path}, line {first_line + error.lineno - 1}, is not JSON: "
            f"{error.msg.removesuffix(' at')} at column {error.colno}, near {near!r}. The file "
            "must hold one object on each line, or one array of objects. Mend or remove this line."
        ) from None
    except ValueError as error:  # it is JSON, but beyond a limit
        raise ValueError(f"{path}, line {first_line}, cannot be read: {error}.") from None


def _require_object(value: Any, path: str, unit: str, number: int) -> Any:
    if not isinstance(value, dict):
        raise ValueError(
            f"{path}, {unit} {number}, holds a {type(value).__name__}. Each {unit} must hold one "
            'object, such as {"text": "..."}.'
        )
    return value


def _begins_array(line: str) -> bool:
    return line.lstrip().startswith("[")


def _unit_of_json(path: str, encoding: str) -> str:
    first = next((line for _, line in numbered_lines(path, encoding) if not line.isspace()), "")
    return "item" if _begins_array(first) else "line"


class DataFromJsonLines(Stage):
    """Yields the object on each line of JSON Lines files, which may be compressed.

    A file may instead hold several indented objects, or one array of objects, which is read into
    memory whole.

    Files are read in the order of their paths. Blank lines are skipped. Anything else is an
    error, which names the file and the line. So are values that nest more than 100 deep.

    Args:
        paths: A file, a folder or several of them. A folder gives its `.jsonl`, `.ndjson` and
            `.json` files, at any depth, except from subfolders such as `_temporary`. A name may
            also end in `.gz`, `.bz2`, `.xz`, `.zst` or `.zip`.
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
        files = _text_files(paths, ".jsonl", ".ndjson", ".json", skip_scratch=True)
        codec = codec_of(encoding)
        read = functools.partial(_json_objects, encoding=codec)
        unit = functools.partial(_unit_of_json, encoding=codec)
        super().__init__(FileStream(files, read, shuffle_files, ("json", codec), unit))
