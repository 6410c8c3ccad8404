"""Drawing a batch as one picture, to check by eye what the model will get."""

import colorsys
import contextlib
import itertools
import math
import zlib
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from flowtrain._util import checks

from ..core import datapoints
from ..core.datapoints import Field
from ..core.files import StrPath
from ..core.flow import DataFlow, node_of
from ..core.node import Context
from ..core.values import as_array
from .augmentors.stack import check_channels_last
from .decoding import EncodedImage, open_image, open_mask

_SIDE, _GAP, _LINE = 224, 6, 15  # pixels: a tile's longer side, between tiles, a line of text
_TINT = 0.45


def show_batch(
    batch: Any,
    path: StrPath | None = None,
    *,
    count: int = 16,
    classes: Sequence[str] | None = None,
    index: Field | None = None,
    label: Field | None = None,
    mask: Field | None = None,
    boxes: Field | None = None,
    box_labels: Field | None = None,
    points: Field | None = None,
) -> Any:
    """Draws the images of a batch in a grid, with their labels, masks, boxes and points.

    Fields with the default names are drawn if they are there. The rows that `PaddedBatchData` added
    are left out. Images that are not uint8 are stretched so that their lowest value is black and
    their highest white. This needs the `images` extra.

    Args:
        batch: A batch, or a dataflow, of which the first batch or first examples are shown.
        path: A file to save the picture to, such as "batch.png".
        count: The most images to show.
        classes: The class names, to write in place of the labels' numbers.
        index: The field of the images: by default "image" in a dict, or 0 in a list or tuple.
        label: The field to write under each image, by default "label", or 1 in a list or tuple. Of
            a soft label, the two likeliest classes are written.
        mask: The field of the masks, by default "mask". Each id but 0 tints its pixels.
        boxes: The field of the (x1, y1, x2, y2) rows, by default "boxes".
        box_labels: The field with a label for each box, by default "labels".
        points: The field of the (x, y) rows, by default "points".

    Returns:
        A PIL image, which a notebook shows if it is the last value of a cell.

    Examples:
        >>> import numpy as np
        >>> from flowtrain.dataflow import BatchData, show_batch
        >>> ds = [{"image": np.zeros((32, 32, 3), np.uint8), "label": i % 2} for i in range(8)]
        >>> show_batch(BatchData(ds, 8), "batch.png", classes=["cat", "dog"]).mode
        'RGB'
    """
    rows = _examples(batch, checks.whole_number("count", count))
    named = isinstance(rows[0], Mapping)
    present = rows[0] if named else range(len(rows[0]))

    def column(given: Field | None, default: Field) -> list[Any]:
        if given is None and default not in present:
            return [None] * len(rows)
        key = default if given is None else given
        return [as_array((key,), datapoints.get_field(row, key)) for row in rows]

    def real_rows(given: Field | None, default: str, valid: Field) -> list[Any]:
        pairs = zip(column(given, default), column(None, f"{valid}_valid"), strict=True)
        return [x if x is None or real is None else x[real] for x, real in pairs]

    index = ("image" if named else 0) if index is None else index
    rows = [_decoded(row, index, "mask" if mask is None else mask) for row in rows]
    images = _as_rgb(column(index, 0))
    annotations = zip(
        images,
        column(mask, "mask"),
        real_rows(boxes, "boxes", boxes or "boxes"),
        real_rows(box_labels, "labels", boxes or "boxes"),
        real_rows(points, "points", points or "points"),
        strict=True,
    )
    scale = _SIDE / max(max(image.shape[:2]) for image in images)
    tiles = [_tile(scale, classes, *example) for example in annotations]
    picture = _grid(tiles, [_caption(x, classes) for x in column(label, "label" if named else 1)])
    if path is not None:
        picture.save(Path(path).expanduser())
    return picture


def _pillow(module: str) -> Any:
    return checks.optional_import(f"PIL.{module}", "images")


def _examples(batch: Any, count: int) -> list[Any]:
    is_listed = isinstance(batch, list) and all(isinstance(x, Mapping) for x in batch)
    if is_listed or isinstance(batch, DataFlow):
        node = node_of(batch)
        with contextlib.closing(node.rows(Context())) as rows:
            first = list(itertools.islice(rows, 1 if node.batched else count))
        if not first:
            raise ValueError("The dataflow is empty, so there is nothing to show.")
        if not node.batched:
            return first
        batch = first[0]
    batch = {"image": batch} if hasattr(batch, "shape") else batch
    return datapoints.unstack(batch, min(count, datapoints.batch_size(batch)))


def _decoded(row: Any, index: Field, mask: Field) -> Any:
    image = open_image(index, datapoints.get_field(row, index))
    new = {index: image.decode() if isinstance(image, EncodedImage) else image}
    if mask in (row if isinstance(row, Mapping) else range(len(row))):
        new[mask] = open_mask(mask, row[mask], image)
    return datapoints.with_fields(row, new)


def _as_rgb(images: list[Any]) -> list[Any]:
    for image in images:
        check_channels_last("show_batch", image.shape)
        if image.ndim < 2 or image.shape[2:] not in ((), (1,), (3,), (4,)):
            raise ValueError(
                "show_batch needs images of shape (H, W), or (H, W, C) with 1, 3 or 4 channels, "
                f"but got {image.shape}. Pass a whole batch, and name its images with index=."
            )
    if any(image.dtype != np.uint8 for image in images):
        images = [np.nan_to_num(image.astype(np.float32), posinf=0, neginf=0) for image in images]
        low, high = min(x.min() for x in images), max(x.max() for x in images)
        images = [np.rint((x - low) / (high - low or 1) * 255).astype(np.uint8) for x in images]
    return [np.broadcast_to(np.atleast_3d(x)[..., :3], (*x.shape[:2], 3)) for x in images]


def _colour(label: Any) -> tuple[int, ...]:
    """A bright colour for each label. Steps of the golden ratio keep near numbers apart."""
    number = zlib.crc32(label.encode()) if isinstance(label, str) else label
    return tuple(round(255 * x) for x in colorsys.hsv_to_rgb(number * 0.618034 % 1, 0.8, 1))


def _name(label: Any, classes: Sequence[str] | None) -> str:
    if classes is not None and isinstance(label, int) and 0 <= label < len(classes):
        return str(classes[label])
    return f"{label:.3g}" if isinstance(label, float) else str(label)


def _caption(label: Any, classes: Sequence[str] | None) -> str:
    if label is None or label.ndim > 1:
        return ""
    if label.size == 1:
        return _name(label.item(), classes)
    if label.dtype.kind != "f":
        return " ".join(map(str, label.tolist()))
    likeliest = np.argsort(-label, kind="stable")[:2].tolist()
    return ", ".join(f"{_name(i, classes)} {label[i]:.2f}" for i in likeliest if label[i] >= 0.005)


def _tinted(image: Any, mask: Any) -> Any:
    if mask.shape not in (image.shape[:2], (*image.shape[:2], 1)):
        raise ValueError(
            f"A mask must have one id for each pixel, but it is {mask.shape} and its image is "
            f"{image.shape}. If it was augmented, name it in AugmentImageComponent's masks."
        )
    ids, where = np.unique(mask.reshape(image.shape[:2]), return_inverse=True)
    colours = np.array([_colour(number) for number in ids.tolist()])[where]
    return np.rint(image + _TINT * (ids != 0)[where, None] * (colours - image)).astype(np.uint8)


def _tile(
    scale: float,
    classes: Sequence[str] | None,
    image: Any,
    mask: Any,
    boxes: Any,
    box_labels: Any,
    points: Any,
) -> Any:
    """Draws one example. It is scaled first, so that lines and text stay sharp."""
    pillow = _pillow("Image")
    size = [max(1, round(side * scale)) for side in image.shape[1::-1]]
    tile = pillow.fromarray(np.array(image) if mask is None else _tinted(image, mask))
    tile = tile.resize(size, pillow.Resampling.NEAREST if scale > 1 else pillow.Resampling.BOX)
    draw = _pillow("ImageDraw").Draw(tile)
    if boxes is not None:
        labels = [None] * len(boxes) if box_labels is None else box_labels.tolist()
        if len(labels) != len(boxes):
            raise ValueError(
                f"An image has {len(boxes)} boxes but {len(labels)} labels. If it was augmented, "
                'name both, as in AugmentImageComponent(..., boxes={"boxes": ["labels"]}).'
            )
        for (x1, y1, x2, y2), label in zip((boxes * scale).tolist(), labels, strict=True):
            colour = _colour(label or 0)
            draw.line([x1, y1, x2, y1, x2, y2, x1, y2, x1, y1], colour, width=2)
            if label is not None:
                corner, text = (x1 + 2, y1), _name(label, classes)
                draw.text(corner, text, colour, stroke_width=2, stroke_fill="black")
    for x, y in () if points is None else (points.reshape(-1, 2) * scale).tolist():
        if math.isfinite(x + y):
            draw.circle((x, y), 3, "white", "black")
    return tile


def _grid(tiles: list[Any], captions: list[str]) -> Any:
    columns = math.ceil(math.sqrt(len(tiles)))
    width = max(tile.width for tile in tiles) + _GAP
    height = max(tile.height for tile in tiles) + _GAP + (_LINE if any(captions) else 0)
    size = columns * width + _GAP, math.ceil(len(tiles) / columns) * height + _GAP
    picture = _pillow("Image").new("RGB", size, "white")
    draw = _pillow("ImageDraw").Draw(picture)
    for number, (tile, caption) in enumerate(zip(tiles, captions, strict=True)):
        left, top = _GAP + number % columns * width, _GAP + number // columns * height
        picture.paste(tile, (left, top))
        draw.text((left, top + tile.height + 2), caption, "black")
    return picture
