"""What augmentors work on: images of one shape, with their masks, points and boxes.

While augmentors run, a box is a row `(x1, y1, x2, y2, visible)`, where `visible` is the share of
its area that is still in the image. Rows are dropped only at the end, so until then they stay
aligned with their labels.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ...core.datapoints import Field
from ...core.keys import Indices
from ...core.values import as_array, as_numbers

Array = NDArray[Any]

Boxes = NDArray[np.float64]
BoxFields = Mapping[Field, Field | Sequence[Field]]
"""Maps each field of boxes to the fields that have one entry for each of its boxes."""


@dataclass(frozen=True)
class ImageStack:
    """N images of the same shape, with the masks, points and boxes that move with them.

    Attributes:
        images: An (N, H, W, C) array.
        masks: One (N, H, W, C) array for each mask field.
        points: For each point field, N arrays of (x, y) rows.
        boxes: For each box field, N arrays of rows, as this module describes them.
        owned: Whether nothing else refers to these arrays, so that they may be changed in place.
    """

    images: Array
    masks: Sequence[Array] = field(default_factory=list)
    points: Sequence[Sequence[Array]] = field(default_factory=list)
    boxes: Sequence[Sequence[Array]] = field(default_factory=list)
    owned: bool = False

    def __len__(self) -> int:
        return len(self.images)

    @property
    def shape(self) -> tuple[int, int]:
        return self.images.shape[1], self.images.shape[2]

    def with_values(self, values: Array) -> "ImageStack":
        """Replaces the pixel values but keeps the dtype, rounding and clipping for integers."""
        dtype = self.images.dtype
        if dtype.kind in "iu":
            values = np.rint(values).clip(np.iinfo(dtype).min, np.iinfo(dtype).max)
        return self.with_images(values.astype(dtype, copy=False))

    def with_images(self, images: Array) -> "ImageStack":
        """Replaces the images with `images`, in whatever dtype those have."""
        return ImageStack(images, self.masks, self.points, self.boxes)

    def moved(
        self,
        pixels: Callable[[Array, bool], Array],
        points: Callable[[int, Array], Array],
        boxes: Callable[[int, Array], Array] | None = None,
        *,
        owned: bool = False,
    ) -> "ImageStack":
        """Applies one geometric change to the images, the masks, the points and the boxes.

        `pixels(array, is_mask)` transforms a stack of images or masks, and `owned` says that it
        returns new arrays. `points(index, xy)` transforms the points of the example at `index`, and
        `boxes` its (x1, y1, x2, y2) rows, which by default follow their corners.
        """
        images = pixels(self.images, False)

        def move_boxes(index: int, rows: Array) -> Array:
            if not len(rows):
                return rows
            old = rows[:, :4]
            new = boxes(index, old) if boxes else move_boxes_by_corners(old, partial(points, index))
            return clip_boxes(new, rows[:, 4], images.shape[1:3])

        return ImageStack(
            images,
            [pixels(mask, True) for mask in self.masks],
            [[points(i, xy).astype(xy.dtype) for i, xy in enumerate(p)] for p in self.points],
            [[move_boxes(i, rows) for i, rows in enumerate(b)] for b in self.boxes],
            owned,
        )

    def take(self, indices: Indices) -> "ImageStack":
        return ImageStack(
            self.images[indices],
            [mask[indices] for mask in self.masks],
            [[points[i] for i in indices] for points in self.points],
            [[boxes[i] for i in indices] for boxes in self.boxes],
        )


def check_channels_last(user: str, shape: Sequence[int]) -> None:
    """Refuses an image whose first side is as short as channels are, beside two that are not.

    A small patch with many channels, such as (3, 3, 200), is an image.
    """
    if len(shape) == 3 and (side := min(shape[1:])) > 4 and shape[0] <= max(4, side // 4):
        raise ValueError(
            f"{user} needs images of shape (H, W, C), but {tuple(shape)} has its channels first, "
            "as in PyTorch. Move them last beforehand, with MapDataComponent(ds, lambda image: "
            'np.moveaxis(np.asarray(image), -3, -1), "image").'
        )


def _concatenate_fields(fields: Sequence[Sequence[Sequence[Array]]]) -> list[list[Array]]:
    """Joins several stacks' points or boxes, field by field."""
    return [[rows for part in parts for rows in part] for parts in zip(*fields, strict=True)]


Parts = list[tuple[Indices, ImageStack]]
"""Some examples as one stack for each shape, each with its examples' indices in rising order."""


def merge(parts: Parts) -> tuple[Indices, ImageStack]:
    """Joins parts whose shapes and dtypes agree."""
    if len(parts) == 1:
        return parts[0]
    indices, stacks = np.concatenate([part[0] for part in parts]), [part[1] for part in parts]
    joined = ImageStack(
        np.concatenate([stack.images for stack in stacks]),
        [np.concatenate(masks) for masks in zip(*(stack.masks for stack in stacks), strict=True)],
        _concatenate_fields([stack.points for stack in stacks]),
        _concatenate_fields([stack.boxes for stack in stacks]),
    )
    order = np.argsort(indices)
    return indices[order], joined.take(order)


def merge_alike(parts: Parts) -> Parts:
    """Joins the parts into as few as their shapes and dtypes allow."""
    alike: dict[Any, Parts] = {}
    for indices, stack in parts:
        form = tuple((array.shape[1:], array.dtype) for array in (stack.images, *stack.masks))
        alike.setdefault(form, []).append((indices, stack))
    return [merge(group) for group in alike.values()]


def split_by(choices: Array, parts: Parts) -> Iterator[tuple[Any, Indices, ImageStack]]:
    """Yields each distinct choice with copies of the examples that have it, part by part."""
    for indices, stack in parts:
        for choice in np.unique(choices[indices]).tolist():
            rows = np.flatnonzero(choices[indices] == choice)
            yield choice, indices[rows], stack.take(rows)


def parse_boxes(key: Field, given: Any, shape: tuple[int, int]) -> Boxes:
    """Checks the boxes of an image of `shape`, and clips them to it."""
    boxes = as_numbers(as_array((key,), given))
    boxes = boxes.reshape(0, 4) if boxes.shape == (0,) else boxes
    if boxes.shape[1:] != (4,) or (boxes.size and boxes.dtype.kind not in "iuf"):
        raise ValueError(
            f"Field {key!r} must hold one (x1, y1, x2, y2) row for each box, but it is "
            f"{boxes.dtype} of shape {boxes.shape}. Give [] for no box and [[...]] for one, and "
            "keep labels in a field of their own."
        )
    boxes, size = boxes.astype(np.float64), np.array(shape[::-1])
    starts, ends = boxes[:, :2], boxes[:, 2:]
    fractions = (boxes > 0) & (boxes < 1) & (boxes <= 1).all()
    problems = {
        "is not finite. Remove it": ~np.isfinite(boxes),
        "seems to be in fractions of the image. Multiply x by the width and y by the height, and "
        "if it is a centre and a size, as in YOLO, convert it to corners": fractions,
        "ends before it starts. If it is (x, y, width, height), as in COCO, convert it with "
        "boxes[:, 2:] += boxes[:, :2]": ends < starts,
        f"lies outside its image, which is {size[0]} wide and {size[1]} high. Check that x comes "
        "before y, and that the image was not resized without it": (starts > size) | (ends < 0),
    }
    for problem, wrong in problems.items():
        if wrong.any():
            raise ValueError(
                f"Field {key!r} must hold (x1, y1, x2, y2) in pixels, but the box "
                f"{boxes[wrong.any(axis=1)][0].tolist()} {problem}."
            )
    inside = clip_boxes(boxes, np.ones(len(boxes)), shape)
    inside[:, 4] = inside[:, 4] > 0  # what overhangs in the annotation does not count as cropped
    return inside


def move_boxes_by_corners(boxes: Boxes, move_points: Callable[[Any], Any]) -> Boxes:
    """Moves the four corners of each box, and returns the upright boxes that enclose them."""
    corners = move_points(boxes[:, [0, 1, 2, 1, 2, 3, 0, 3]].reshape(-1, 2)).reshape(-1, 4, 2)
    return np.hstack([corners.min(axis=1), corners.max(axis=1)])


def clip_boxes(boxes: Boxes, visible: Any, shape: tuple[int, int]) -> Boxes:
    """Clips (x1, y1, x2, y2) rows to an image, and appends what is left of each `visible`."""
    inside = boxes.clip(0, shape[::-1] * 2)
    before, after = boxes[:, 2:] - boxes[:, :2], inside[:, 2:] - inside[:, :2]
    # An edge that cuts a box must leave at least a pixel of it.
    left = (after > 0) & ((after >= 1) | (after == before))
    share = np.divide(after, before, out=np.zeros_like(after), where=left).prod(axis=1)
    return np.column_stack([inside, visible * share])


def select_entries(box_key: Field, key: Field, entries: Any, keep: NDArray[np.bool_]) -> Any:
    """Selects the labels, or other entries, of the boxes that are kept. A list stays a list."""
    entries = entries if isinstance(entries, list) else as_array((key,), entries)
    count = len(entries) if isinstance(entries, list) or entries.ndim else "no list of"
    if count != len(keep):
        raise ValueError(
            f"Field {key!r} must have one entry for each box of {box_key!r}, but an image has "
            f"{len(keep)} boxes and {count} entries."
        )
    if isinstance(entries, list):
        return [entry for entry, kept in zip(entries, keep, strict=True) if kept]
    return entries[keep]
