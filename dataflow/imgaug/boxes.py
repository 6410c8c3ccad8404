"""Bounding boxes: checking them, moving them, and dropping those that leave the image.

While augmentors run, a box is a row `(x1, y1, x2, y2, visible)`, where `visible` is the share of
its area that is still in the image. Rows are dropped only at the end, so until then they stay
aligned with their labels.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..core.datapoints import Field
from ..core.values import as_array, as_numbers

Boxes = NDArray[np.float64]
BoxFields = Mapping[Field, Field | Sequence[Field]]
"""Maps each field of boxes to the fields that have one entry for each of its boxes."""


def parsed(key: Field, given: Any, shape: tuple[int, int]) -> Boxes:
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
    inside = clipped(boxes, np.ones(len(boxes)), shape)
    inside[:, 4] = inside[:, 4] > 0  # what overhangs in the annotation does not count as cropped
    return inside


def around_corners(boxes: Boxes, move_points: Callable[[Any], Any]) -> Boxes:
    """Moves the four corners of each box, and returns the upright boxes that enclose them."""
    corners = move_points(boxes[:, [0, 1, 2, 1, 2, 3, 0, 3]].reshape(-1, 2)).reshape(-1, 4, 2)
    return np.hstack([corners.min(axis=1), corners.max(axis=1)])


def clipped(boxes: Boxes, visible: Any, shape: tuple[int, int]) -> Boxes:
    """Clips (x1, y1, x2, y2) rows to an image, and appends what is left of each `visible`."""
    inside = boxes.clip(0, shape[::-1] * 2)
    before, after = boxes[:, 2:] - boxes[:, :2], inside[:, 2:] - inside[:, :2]
    # An edge that cuts a box must leave at least a pixel of it.
    left = (after > 0) & ((after >= 1) | (after == before))
    share = np.divide(after, before, out=np.zeros_like(after), where=left).prod(axis=1)
    return np.column_stack([inside, visible * share])


def kept_entries(box_key: Field, key: Field, entries: Any, keep: NDArray[np.bool_]) -> Any:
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
