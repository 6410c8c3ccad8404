"""Sources that read image files."""

import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, Literal

import numpy as np

from flowtrain._util.text import some

from ..core import datapoints
from ..core.chunk import Chunk, Cursor
from ..core.files import StrPath, is_visible, sorted_if_set, visible_files
from ..core.flow import Stage
from ..core.keys import Indices
from ..core.node import Classes, Context, Files, InPlace, Node
from ..core.primitives import Table, shuffled
from ..core.values import as_array, as_numbers, require_ordered
from ..core.warn import logger, warn_once
from .decoding import MAX_PIXELS, EncodedImage, EncodedMask, ImageError

EXTENSIONS = (".jpg", ".jpeg", ".png", ".webp", ".bmp", ".gif", ".tif", ".tiff", ".ppm", ".pgm")


class SkipDamaged(InPlace):
    """Logs and drops unreadable images, which arrive as `(path, reason)` instead of a dict.

    It runs in the main process, not in the workers, so that there is one list of skipped files.
    """

    dense = False

    def __init__(self, parent: Node) -> None:
        super().__init__(parent)
        self.parent, self.counted = parent, True
        self.skipped: dict[str, str] = {}

    def tasks(self, ctx: Context, cursor: Cursor, width: int) -> Iterator[Chunk]:
        for chunk in self.parent.read(ctx, cursor, width):
            yield chunk.with_data([self._kept(row) for row in chunk.data]).without_none()

    def _kept(self, row: Any) -> Any:
        if isinstance(row, dict):
            return row
        path, reason = row
        if path not in self.skipped:
            self.skipped[path] = reason
            logger.warning("%s Skipped it (%d so far).", reason, len(self.skipped))
        return None


class ImageFromFile(Stage):
    """Reads image files, and yields `{"image": uint8[H, W, 3]}` for each.

    Images are converted to RGB and turned upright according to their EXIF tag. This needs the
    `images` extra.

    Alpha is dropped, and a 16-bit file keeps its top 8 bits. Boxes and points always refer to the
    upright image.

    Args:
        paths: The image files.
        shuffle: Whether to shuffle the files anew for each pass.
        labels: One label for each path. If given, each datapoint also has a "label".
        skip_damaged: By default, a damaged or oversized file raises an error that names it. If
            True, it is logged, left out and listed in `skipped`. Finding the length of the dataflow
            then takes one pass over the files.
        max_pixels: The largest width times height to accept. It is checked in the file's header,
            before decoding can use up the memory.
        masks: One mask file for each path, read into an int32 (H, W) field "mask". A pixel's id is
            its grey value, of up to 16 bits, or its index in the palette. Colour and JPEG files
            are refused.
        masks_drawn_on: For a photo that its EXIF tag turns, whether a mask without such a tag
            shows it "upright", as viewers do, or as it is "stored". By default the mask's shape
            decides, and it is an error if both would fit.
        fields: Maps the names of more fields to a list with a value for each path, such as the
            image's boxes and their labels.

    Examples:
        >>> from PIL import Image
        >>> from flowtrain.dataflow import ImageFromFile
        >>> Image.new("RGB", (6, 4), "red").save("red.png")
        >>> (point,) = ImageFromFile(["red.png"], labels=[7])
        >>> point["image"].shape, point["image"][0, 0].tolist(), int(point["label"])
        ((4, 6, 3), [255, 0, 0], 7)
    """

    _classes: Classes | None = None  # set by a subclass whose labels come from folder names

    def __init__(
        self,
        paths: Iterable[StrPath],
        shuffle: bool = False,
        *,
        labels: Any = None,
        skip_damaged: bool = False,
        max_pixels: int = MAX_PIXELS,
        masks: Iterable[StrPath] | None = None,
        masks_drawn_on: Literal["upright", "stored"] | None = None,
        fields: Mapping[str, Any] | None = None,
    ) -> None:
        if isinstance(paths, str | os.PathLike) or isinstance(masks, str | os.PathLike):
            raise TypeError("ImageFromFile takes a list of paths. For a folder, use ImageFolder.")
        if masks_drawn_on not in (None, "upright", "stored"):
            raise ValueError(f"masks_drawn_on is 'upright' or 'stored', not {masks_drawn_on!r}.")
        paired = labels is not None or masks is not None or fields
        if paired and isinstance(paths, set | frozenset):
            require_ordered("Paths with labels", paths)
        targets = None
        if labels is not None:
            targets = as_numbers(as_array(("label",), require_ordered("The labels", labels)))
            if not targets.ndim:
                raise TypeError(f"labels must be a list or an array, not {type(labels).__name__}.")
        names = [os.path.abspath(path) for path in sorted_if_set(paths)]
        mask_names = None
        if masks is not None:
            mask_names = [os.path.abspath(path) for path in require_ordered("The masks", masks)]
        columns = {key: _column(key, values) for key, values in (fields or {}).items()}
        _check_columns(len(names), targets, mask_names, columns)
        origin = Files(names, targets, self._classes, mask_names, columns)

        def open_one(index: int) -> dict[str, Any]:
            image = EncodedImage(_read(names[index]), names[index], max_pixels)
            row: dict[str, Any] = {"image": image}
            if targets is not None:
                row["label"] = targets[index]
            if mask_names is not None:
                mask = EncodedMask(_read(mask_names[index]), mask_names[index], max_pixels)
                row["mask"] = mask.ids(image, masks_drawn_on)
            if columns:
                row |= datapoints.private_copy({key: x[index] for key, x in columns.items()})
            return row

        def decode_one(index: int) -> Any:
            try:
                row = open_one(index)
                return {**row, "image": row["image"].decode()}
            except ImageError as error:
                if not skip_damaged:
                    raise
                return names[index], str(error)

        def table(load: Any) -> Node:
            def rows(indices: Indices) -> list[Any]:
                return [load(index) for index in indices.tolist()]

            return shuffled(Table(len(names), rows, origin), shuffle)

        super().__init__(SkipDamaged(table(decode_one)) if skip_damaged else table(decode_one))
        self._encoded = None if skip_damaged else table(open_one)
        self._columns = columns if targets is None else {**columns, "label": targets}

    @property
    def skipped(self) -> dict[str, str]:
        """Maps the path of each file that was skipped so far to the reason."""
        return dict(getattr(self._node, "skipped", {}))


def _read(path: str) -> bytes:
    with open(path, "rb", buffering=0) as file:
        return file.readall()


def _column(name: str, values: Any) -> Any:
    """Returns the values of a field as something that is indexed by position, unlike a Series."""
    if isinstance(values, str | bytes) or not isinstance(values, Iterable):
        raise TypeError(f"Field {name!r} needs a list with a value for each path, not {values!r}.")
    if hasattr(values, "to_numpy"):
        return as_array((name,), values)
    return (
        values
        if isinstance(values, np.ndarray)
        else list(require_ordered(f"Values of {name!r}", values))
    )


def _check_columns(count: int, labels: Any, masks: Any, fields: Mapping[str, Any]) -> None:
    own = {"image": True, "label": labels is not None, "mask": masks is not None}
    if taken := [name for name in fields if own.get(name)]:
        raise ValueError(f"fields has {taken[0]!r}, which this source makes itself. Rename it.")
    described = {f"values of {name!r}": column for name, column in fields.items()}
    for what, column in {"labels": labels, "masks": masks, **described}.items():
        if column is not None and len(column) != count:
            raise ValueError(f"Got {count} paths but {len(column)} {what}: give one for each.")


class ImageFolder(ImageFromFile):
    """Reads a classification dataset that has one subfolder of images for each class.

    Datapoints are `{"image": uint8[H, W, 3], "label": int32}`, decoded as by `ImageFromFile`.
    Images are found by their extension, at any depth. Hidden files and folders are ignored.

    Args:
        root: The folder that holds the subfolders, as in `root/cat/1.jpg`.
        shuffle: Whether to shuffle the images anew for each pass.
        classes: The class names, in label order. By default, the subfolders in sorted order, or in
            numeric order if all are numbers. Numbers that count up from 0 or 1 must have no gaps.
            Give a validation set the training set's `classes`, so that the labels agree even if it
            lacks some classes.
        skip_damaged: Whether to log and leave out unreadable files instead of raising an error.
        max_pixels: The largest width times height to accept.

    Attributes:
        classes: The class names. A label is an index into this list.

    Examples:
        >>> from pathlib import Path
        >>> from PIL import Image
        >>> from flowtrain.dataflow import ImageFolder
        >>> for name in ("dog", "cat"):
        ...     Path("pets", name).mkdir(parents=True, exist_ok=True)
        ...     Image.new("RGB", (8, 8)).save(f"pets/{name}/1.png")
        >>> ds = ImageFolder("pets")
        >>> ds.classes, [int(point["label"]) for point in ds]
        (['cat', 'dog'], [0, 1])
    """

    def __init__(
        self,
        root: StrPath,
        shuffle: bool = False,
        *,
        classes: Sequence[str] | None = None,
        skip_damaged: bool = False,
        max_pixels: int = MAX_PIXELS,
    ) -> None:
        paths, labels, self.classes = list_by_class(Path(root).expanduser(), classes)
        self._classes = Classes(os.fspath(root), tuple(self.classes))
        super().__init__(
            paths, shuffle, labels=labels, skip_damaged=skip_damaged, max_pixels=max_pixels
        )


def image_files(folder: Path) -> list[str]:
    """The images under `folder`, at any depth, in sorted order."""
    return [path for path in visible_files(folder) if path.lower().endswith(EXTENSIONS)]


def subfolders(root: Path) -> list[str]:
    if not root.is_dir():
        raise FileNotFoundError(f"There is no folder {root}.")
    return sorted(path.name for path in root.iterdir() if path.is_dir() and is_visible(path.name))


def _in_label_order(root: Path, folders: list[str]) -> list[str]:
    """Folders that are all numbers are counted up. Any others stay sorted as text."""
    if not folders or not all(name.isascii() and name.isdigit() for name in folders):
        return folders
    names = sorted(folders, key=int)
    first, last = int(names[0]), int(names[-1])
    has_gaps = any(int(name) != number for number, name in enumerate(names, first))
    if has_gaps and first <= 1:  # others are ids, such as years, and were never meant as labels
        text = "str(n)" if names[0] == str(first) else f"str(n).zfill({len(names[0])})"
        raise ValueError(
            f"The class folders of {root} are numbers with gaps, so their labels are unclear. For "
            "a validation set, pass classes=train.classes. To make each number its label, pass "
            f"classes=[{text} for n in range({last + 1})]. To count the folders from 0 in the "
            f"order of their text, pass classes=[{some(list(map(repr, folders)), most=100)}]."
        )
    if first:
        warn_once(
            f"The class folders {first} to {last} of {root} get the labels 0 to {len(names) - 1}. "
            "Pass classes= to confirm or change that."
        )
    return names


def list_by_class(root: Path, classes: Sequence[str] | None) -> tuple[list[str], Any, list[str]]:
    """Returns the image paths under `root`, their labels, and the class names in label order."""
    present = subfolders(root)
    if isinstance(classes, Mapping) and list(classes.values()) == list(range(len(classes))):
        classes = list(classes)  # such as torchvision's class_to_idx
    names = (
        _in_label_order(root, present)
        if classes is None
        else list(require_ordered("The classes", classes))
    )
    numbers = {name: number for number, name in enumerate(names)}
    if len(numbers) < len(names):
        twice = next(name for number, name in enumerate(names) if numbers[name] != number)
        raise ValueError(f"The classes have {twice!r} twice. Name each class once.")
    if unknown := [name for name in present if name not in numbers]:
        raise ValueError(f"{root} has folders that are not among the classes: {unknown[:5]}.")
    groups = [image_files(root / name) for name in present]
    if not any(groups):
        raise FileNotFoundError(
            f"Found no images in the subfolders of {root}. Expected {root}/<class>/<name>.jpg; "
            "for images without classes, use ImageFromFile."
        )
    labels = np.repeat([numbers[name] for name in present], [len(group) for group in groups])
    return [path for group in groups for path in group], labels.astype(np.int32), list(numbers)
