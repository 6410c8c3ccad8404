"""What augmentors work on: images of one shape, with their masks, points and boxes."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..core.keys import Indices
from .boxes import around_corners, clipped

Array = NDArray[Any]


class Ragged(Exception):
    """Raised when images cannot be stacked because their shapes or dtypes differ.

    `AugmentImageComponent` catches it, and augments those images one at a time.
    """


@dataclass(frozen=True)
class Sample:
    """N images of the same shape, with the masks, points and boxes that move with them.

    Attributes:
        images: An (N, H, W, C) array.
        masks: One (N, H, W, C) array for each mask field.
        points: For each point field, N arrays of (x, y) rows.
        boxes: For each box field, N arrays of rows, as the module `boxes` describes them.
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

    def with_values(self, values: Array) -> "Sample":
        """Replaces the pixel values but keeps the dtype, rounding and clipping for integers."""
        dtype = self.images.dtype
        if dtype.kind in "iu":
            values = np.rint(values).clip(np.iinfo(dtype).min, np.iinfo(dtype).max)
        return self.with_images(values.astype(dtype, copy=False))

    def with_images(self, images: Array) -> "Sample":
        """Replaces the images with `images`, in whatever dtype those have."""
        return Sample(images, self.masks, self.points, self.boxes)

    def moved(
        self,
        pixels: Callable[[Array, bool], Array],
        points: Callable[[int, Array], Array],
        boxes: Callable[[int, Array], Array] | None = None,
        *,
        owned: bool = False,
    ) -> "Sample":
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
            new = boxes(index, old) if boxes else around_corners(old, partial(points, index))
            return clipped(new, rows[:, 4], images.shape[1:3])

        return Sample(
            images,
            [pixels(mask, True) for mask in self.masks],
            [[points(i, xy).astype(xy.dtype) for i, xy in enumerate(p)] for p in self.points],
            [[move_boxes(i, rows) for i, rows in enumerate(b)] for b in self.boxes],
            owned,
        )

    def take(self, indices: Indices) -> "Sample":
        return Sample(
            self.images[indices],
            [mask[indices] for mask in self.masks],
            [[points[i] for i in indices] for points in self.points],
            [[boxes[i] for i in indices] for boxes in self.boxes],
        )


def _chained(fields: Sequence[Sequence[Sequence[Array]]]) -> list[list[Array]]:
    """Joins several samples' points or boxes, field by field."""
    return [[rows for part in parts for rows in part] for parts in zip(*fields, strict=True)]


def merge(parts: Sequence[tuple[Indices, Sample]]) -> Sample:
    """Joins samples, putting the examples of each at the given indices."""
    samples = [sample for _, sample in parts]
    if len({(sample.images.shape[1:], sample.images.dtype) for sample in samples}) > 1:
        raise Ragged
    if len(samples) == 1:
        return samples[0]
    joined = Sample(
        np.concatenate([sample.images for sample in samples]),
        [np.concatenate(masks) for masks in zip(*(s.masks for s in samples), strict=True)],
        _chained([sample.points for sample in samples]),
        _chained([sample.boxes for sample in samples]),
    )
    return joined.take(np.argsort(np.concatenate([indices for indices, _ in parts])))
