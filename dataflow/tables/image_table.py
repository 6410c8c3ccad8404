"""An image source that takes its file names and labels from a table."""

import os
import re
import unicodedata
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from flowtrain._util.checks import optional_import
from flowtrain._util.text import some

from ..core.datapoints import Field, listed
from ..core.files import StrPath
from ..core.frames import find_column, folded, is_frame
from ..core.node import Classes
from ..core.values import require_ordered
from ..vision.decoding import MAX_PIXELS
from ..vision.sources import ImageFromFile
from .listed_files import NoSingleFile, find_files
from .reading import Columns, of_frame, read_table

_NUMBER = r"[-+]?(?:\d+[.,]?\d*|[.,]\d+)(?:[eE][-+]?\d+)?"
_AMOUNT = re.compile(r"\W*\d[\d.,' ]*\W*")  # such as "$20", "3%" and "(0.5)", and not "20-29"
# As programs write a missing value, or spreadsheets a failed formula.
_MISSING = r"nan|NaN|<NA>|\\N|#N/A|#NV|#[A-Z][A-Z/0]+[!?]"


class ImageFromTable(ImageFromFile):
    """Reads the images that a table lists, with their labels.

    Datapoints are `{"image": uint8[H, W, 3], "label": ...}`, decoded as by `ImageFromFile`. Labels
    that are numbers stay so, and names are numbered in sorted order. `random_split` and `k_fold`
    can stratify or group by any column of the table. This needs the `images` and `tables` extras.

    Args:
        table: A DataFrame, or the path of a text file, a workbook or Parquet. Text may be
            compressed, and have commas, semicolons, tabs or bars between its cells. The header is
            the first row that has the columns `path` and `label`, in any letter case.
        shuffle: Whether to shuffle the images anew for each pass.
        path: The column of file names. They may lack the extension, or be paths from Windows.
        label: The column of labels. A list of numeric columns gives a vector, and None no label.
        root: The folder that the file names are relative to. By default, the table's own folder,
            or the working directory for a DataFrame.
        classes: The class names, in label order. Give a validation set the training set's.
        skip_damaged: Whether to log and leave out unreadable files instead of raising an error.
        max_pixels: The largest width times height to accept.
        encoding: The encoding of a text file. It is never guessed.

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
        encoding: str = "utf-8",
    ) -> None:
        label_names = [] if label is None else listed(label)
        if is_frame(table):
            columns, folder = of_frame(table), Path()
        elif isinstance(table, str | os.PathLike):
            file = Path(table).expanduser()
            columns, folder = read_table(file, [path, *label_names], encoding), file.parent
        else:
            raise TypeError(
                f"ImageFromTable takes a path or a DataFrame, but got a {type(table).__name__}. "
                "Convert it with its to_pandas(), or with pandas.DataFrame(table)."
            )
        if not len(columns.rows):
            raise ValueError(f"There are no rows of images in {columns.source}.")
        folder = folder if root is None else Path(root).expanduser()
        paths = _Column(columns, path).files(folder.absolute())
        targets = [_Column(columns, name) for name in label_names]
        labels, self.classes = None, None
        if isinstance(label, str):
            self.classes = targets[0].classes() if classes is None else _names(classes)
            labels = targets[0].codes(self.classes) if self.classes else targets[0].numbers()
        elif label is not None:
            labels = np.stack([column.numbers() for column in targets], axis=1)
        if self.classes is not None:
            self._classes = Classes(columns.source, tuple(self.classes))
        super().__init__(
            paths, shuffle, labels=labels, skip_damaged=skip_damaged, max_pixels=max_pixels
        )
        self._columns = {**{k: x.to_numpy() for k, x in columns.by_name.items()}, **self._columns}


def _names(classes: Sequence[str]) -> list[str]:
    names = [str(name) for name in require_ordered("The classes", classes)]
    if len(set(map(_class_name, names))) < len(names):
        raise ValueError(f"The classes must all differ, but they are {some(names)}.")
    return names


def _class_name(value: Any) -> str:
    """One spelling for those that look the same on a screen."""
    return unicodedata.normalize("NFC", str(value)).replace("\N{NO-BREAK SPACE}", " ")


class _Column:
    """One column of a table. Each mistake in it is reported with the value and its row."""

    def __init__(self, table: Columns, name: Field) -> None:
        if (found := find_column(name, table.by_name)) is None:
            raise ValueError(
                f"There is no column {name!r} in {table.source}. Its columns are "
                f"{some([*map(repr, table.by_name)], most=12)}: choose among them with path= and "
                "label=."
            )
        self._table, self._name, self._values = table, found, table.by_name[found]
        if self._values.dtype == object:
            is_list = self._values.map(optional_import("pandas", "tables").api.types.is_list_like)
            self._refuse(is_list, "holds several values. Give each a column of its own")
        is_empty = self._values.isna() | self._values.isin([""])
        self._refuse(is_empty, "is empty. Fill it in, or remove the row")

    def _message(self, index: int, problem: str) -> str:
        where = f"In row {self._table.rows[index]} of {self._table.source}"
        return f"{where}, the {self._name!r}, {str(self._values.iloc[index])!r:.200}, {problem}."

    def _refuse(self, is_wrong: Any, problem: str) -> None:
        if len(wrong := np.flatnonzero(is_wrong)):
            raise ValueError(self._message(int(wrong[0]), problem))

    def files(self, root: Path) -> list[str]:
        try:
            return find_files([*map(str, self._values.tolist())], str(root))
        except NoSingleFile as failed:
            if failed.matches:
                problem = f"may be {some(sorted(failed.matches))}. Give its full name"
                raise ValueError(self._message(failed.index, problem)) from None
            problem = f"is no file in {root}. Give the images' folder as root=, or remove the row"
            raise FileNotFoundError(self._message(failed.index, problem)) from None

    def numbers(self) -> Any:
        is_numeric = self._values.dtype.kind in "biuf"
        values = self._values.to_numpy(np.float64) if is_numeric else self._parsed()
        self._refuse(
            ~(np.abs(values) <= np.finfo(np.float32).max),
            "is not a plain number such as 1234.5. If the labels are names, list them in classes=",
        )
        is_whole = not (values % 1).any() and np.abs(values).max() < 2**31
        return values.astype(np.int32 if is_whole else np.float32)

    def _parsed(self) -> Any:
        """The cells as numbers, all with one decimal mark. A cell that is none becomes NaN."""
        texts = _plain(self._values.astype(str)).str.lower().replace({"true": "1", "false": "0"})
        with_point, separator = _to_numbers(texts, ".", ","), self._table.separator
        if separator != ";" and not texts.str.contains(",", regex=False).any():
            return with_point
        with_comma = _to_numbers(texts, ",", ".")
        fix = "Pass the table as pandas.read_csv(file, sep=, decimal=, thousands=) reads it"
        if np.isfinite(with_point).all() and np.isfinite(with_comma).all():
            self._refuse(with_point != with_comma, f"may have decimals or thousands. {fix}")
        if np.isnan(with_comma).sum() >= np.isnan(with_point).sum():
            return with_point
        if separator == ",":
            self._refuse(np.isnan(with_point), f"may be a list or have a decimal comma. {fix}")
        return with_comma

    def classes(self) -> list[str] | None:
        """The sorted names in the column, or None if it is meant to hold numbers."""
        if self._values.dtype == "category":
            return _names(self._values.cat.categories)
        if self._values.dtype.kind in "biuf":
            return None
        written = self._values.astype(str)
        distinct = written.drop_duplicates()
        plain = _plain(distinct)
        if plain.str.fullmatch(_NUMBER).any() or all(map(_AMOUNT.fullmatch, plain)):
            return None
        # "NA" may be a class, such as North America, but not beside true and false.
        is_logical = plain.str.fullmatch("true|false", case=False).any()
        missing = f"{_MISSING}|NA|N/A|NULL" if is_logical else _MISSING
        self._refuse(
            written.isin(distinct[plain.str.fullmatch(missing)]),
            "stands for a missing value. Fill it in, remove the row, or list it in classes=",
        )
        first_spellings: dict[str, str] = {}
        for text in distinct:
            name = _class_name(text)
            if first_spellings.setdefault(key := folded(name).strip(".\0"), name) != name:
                self._refuse(
                    written == text,
                    f"differs from the class {first_spellings[key]!r} only in how it is typed. "
                    "Spell them alike, or if they are two classes, list all in classes=",
                )
        return sorted(first_spellings.values())

    def codes(self, classes: list[str]) -> Any:
        numbers = {_class_name(name): number for number, name in enumerate(classes)}
        places, distinct = self._values.astype(str).factorize()
        codes = np.array([numbers.get(_class_name(x), -1) for x in distinct], np.int32)[places]
        self._refuse(codes < 0, f"is not among the classes {some(classes)}")
        return codes


def _plain(texts: Any) -> Any:
    """With the digits, signs and spaces of ASCII. Normalising is slow, and seldom needed."""
    if not texts.str.contains("[^ -~]").any():
        return texts
    return texts.str.normalize("NFKC").str.replace("\N{MINUS SIGN}", "-")


def _to_numbers(texts: Any, decimal: str, thousands: str) -> Any:
    """Reads text with this decimal mark. Thousands are marked in every group of three, or none."""
    marks = f"[{thousands} ']"
    is_grouped = texts.str.fullmatch(rf"[-+]?[1-9]\d{{0,2}}(?:{marks}\d{{3}})+(?:[{decimal}]\d*)?")
    texts = texts.mask(is_grouped, texts.str.replace(marks, "", regex=True))
    texts = texts.mask(texts.str.contains(thousands, regex=False), "").str.replace(decimal, ".")
    return optional_import("pandas", "tables").to_numeric(texts, "coerce").to_numpy(np.float64)
