"""An image source that takes its file names and labels from a table."""

import io
import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any
from unicodedata import normalize

import numpy as np

from flowtrain._util.checks import optional_import
from flowtrain._util.text import some

from ..core.checksums import evenly_spaced
from ..core.columns import is_frame, named_columns
from ..core.files import StrPath
from ..core.node import Classes
from ..core.values import require_ordered
from ..vision.decoding import MAX_PIXELS
from ..vision.sources import ImageFromFile

_FILES_CHECKED = 1024  # at the start; looking for millions would take long on a network's disk
_LIKE_A_NUMBER = re.compile(r"\W*\d[\W\deE]*")  # such as "1,5", "$20" and "3%"
_AS_A_FRAME = (
    "The first row must name the columns, with commas between them (tabs in a .tsv file). Read any "
    "other form with pandas, as in read_csv(file, sep=';'), and pass the DataFrame."
)


class ImageFromTable(ImageFromFile):
    """Reads the images that a table lists, with their labels.

    Datapoints are `{"image": uint8[H, W, 3], "label": ...}`, decoded as by `ImageFromFile`. Labels
    that are numbers stay so, and names are numbered in sorted order. `random_split` and `k_fold`
    can stratify or group by any column of the table. This needs the `images` and `tables` extras.

    Args:
        table: A DataFrame, or the path of a `.csv`, `.tsv` or `.parquet` file. Text is in UTF-8.
        shuffle: Whether to shuffle the images anew for each pass.
        path: The column of file names.
        label: The column of labels. A list of numeric columns gives a vector, and None no label.
        root: The folder that the file names are relative to. By default, the table's own folder,
            or the working directory for a DataFrame.
        classes: The class names, in label order. Give a validation set the training set's.
        skip_damaged: Whether to log and leave out unreadable files instead of raising an error.
        max_pixels: The largest width times height to accept.

    Attributes:
        classes: The class names, or None if the labels are numbers.

    Examples:
        >>> from pathlib import Path
        >>> from PIL import Image
        >>> from flowtrain.dataflow import ImageFromTable
        >>> for name in ("1.png", "2.png"):
        ...     Image.new("RGB", (8, 8)).save(name)
        >>> _ = Path("pets.csv").write_text("file,animal\\n1.png,dog\\n2.png,cat\\n")
        >>> ds = ImageFromTable("pets.csv", path="file", label="animal")
        >>> ds.classes, [int(point["label"]) for point in ds]
        (['cat', 'dog'], [1, 0])
    """

    def __init__(
        self,
        table: Any,
        shuffle: bool = False,
        *,
        path: str = "path",
        label: str | Sequence[str] | None = "label",
        root: StrPath | None = None,
        classes: Sequence[str] | None = None,
        skip_damaged: bool = False,
        max_pixels: int = MAX_PIXELS,
    ) -> None:
        file = None if is_frame(table) else Path(table).expanduser()
        source = _Table(table, "the DataFrame") if file is None else _Table(_read(file), str(file))
        folder = Path(root if root is not None else file.parent if file else ".").expanduser()
        paths = source.files(path, folder)
        labels, self.classes = None, None
        if isinstance(label, str):
            self.classes = source.classes(label) if classes is None else _names(classes)
            labels = source.codes(label, self.classes) if self.classes else source.numbers(label)
        elif label is not None:
            labels = np.stack([source.numbers(column) for column in label], axis=1)
        if self.classes is not None:
            self._classes = Classes(source.name, tuple(self.classes))
        super().__init__(
            paths, shuffle, labels=labels, skip_damaged=skip_damaged, max_pixels=max_pixels
        )
        self._columns = {**{k: x.to_numpy() for k, x in source.columns.items()}, **self._columns}


def _read(file: Path) -> Any:
    pandas = optional_import("pandas", "tables")
    try:
        if file.suffix.lower() in (".parquet", ".pq"):
            return pandas.read_parquet(file)
        # All cells are read as text, so that a file "007" and a class "NA" keep their names.
        separator = "\t" if file.suffix.lower() == ".tsv" else ","
        text = io.StringIO(file.read_text(encoding="utf-8-sig"))
        cells = pandas.read_csv(text, sep=separator, header=None, dtype=str, na_filter=False)
    except UnicodeError:
        raise ValueError(f'{file} is not text in UTF-8. Save it as "CSV UTF-8".') from None
    except ValueError as error:
        raise ValueError(f"Cannot read {file}: {str(error).strip()}. {_AS_A_FRAME}") from None
    cells = cells.map(str.strip)
    filled = cells != ""
    cells = cells.loc[filled.any(axis=1), filled.any(axis=0)]  # spreadsheets save empty ones too
    if len(cells) < 2:
        raise ValueError(f"{file} lists no images. {_AS_A_FRAME}")
    return cells[1:].set_axis(cells.iloc[0], axis=1).drop(columns="", errors="ignore")


def _names(classes: Sequence[str]) -> list[str]:
    names = [str(name) for name in require_ordered("The classes", classes)]
    if len(set(names)) < len(names):
        raise ValueError(f"The classes must all differ, but they are {some(names)}.")
    return names


class _Table:
    """A table's columns. Every mistake in them is reported with the value and its place."""

    def __init__(self, frame: Any, name: str) -> None:
        self.name, self.columns = name, named_columns(frame) or {}

    def _column(self, column: str) -> Any:
        if column not in self.columns:
            raise ValueError(
                f"There is no column {column!r} in {self.name}. Its columns are "
                f"{some([repr(name) for name in self.columns], most=12)}: choose among them with "
                f"path= and label=. {_AS_A_FRAME}"
            )
        values = self.columns[column]
        self._refuse(column, values.isna() | (values == ""), "is empty. Fill it in or drop the row")
        return values

    def _refuse(self, column: str, is_wrong: Any, problem: str) -> None:
        if len(rows := np.flatnonzero(is_wrong)):
            value = str(self.columns[column].iloc[rows[0]])
            raise ValueError(
                f"In {self.name}, the {column!r} of example {rows[0] + 1}, {value!r}, {problem}."
            )

    def files(self, column: str, folder: Path) -> list[str]:
        paths = [os.path.join(folder, str(name)) for name in self._column(column)]
        for path in evenly_spaced(paths, _FILES_CHECKED):
            if not os.path.isfile(path):
                raise FileNotFoundError(
                    f"There is no file {path}, which is listed in {self.name}. Give the images' "
                    f"folder as root=, and check that {column!r} has whole names, with extensions."
                )
        return paths

    def numbers(self, column: str) -> Any:
        numbers = optional_import("pandas", "tables").to_numeric(self._column(column), "coerce")
        values = numbers.to_numpy(np.float64, na_value=np.nan)
        self._refuse(
            column,
            ~np.isfinite(values),
            "is not a plain number such as 1234.5. If the labels are names, list them in classes=",
        )
        is_whole = not (values % 1).any() and np.abs(values).max(initial=0) < 2**31
        return values.astype(np.int32 if is_whole else np.float32)

    def classes(self, column: str) -> list[str] | None:
        """The sorted names in a column, or None if any of its values is meant as a number."""
        values = self._column(column)
        if values.dtype == "category":
            return _names(values.cat.categories)
        names = sorted(set(map(str, values)))
        if values.dtype.kind in "biuf" or any(map(_LIKE_A_NUMBER.fullmatch, names)):
            return None
        by_normal_form = {normalize("NFKC", name).casefold().strip(" .\0"): name for name in names}
        if len(by_normal_form) < len(names):
            self._refuse(
                column,
                ~values.astype(str).isin(by_normal_form.values()),
                "differs from another class only in how it is typed. Spell them alike, or if they "
                "are two classes, list all in classes=",
            )
        return names

    def codes(self, column: str, classes: list[str]) -> Any:
        numbers = {name: number for number, name in enumerate(classes)}
        codes = np.array([numbers.get(str(name), -1) for name in self._column(column)], np.int32)
        self._refuse(column, codes < 0, f"is not among the classes {some(classes)}")
        return codes
