"""What augmentors work on: images of one shape, with their masks and points."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..core.keys import Indices

Array = NDArray[Any]


class Ragged(Exception):
    """Raised when images cannot be stacked because their shapes or dtypes differ.

    `AugmentImageComponent` catches it, and augments those images one at a time.
    """


@dataclass(frozen=True)
class Sample:
    """N images of the same shape, with the masks and points that must move with them.

    Attributes:
        images: An (N, H, W, C) array.
        masks: One (N, H, W, C) array for each mask field.
        points: For each point field, N arrays of (x, y) rows.
        owned: Whether nothing else refers to these arrays, so that they may be changed in place.
    """

    images: Array
    masks: Sequence[Array] = field(default_factory=list)
    points: Sequence[Sequence[Array]] = field(default_factory=list)
    owned: bool = False

    def __len__(self) -> int:
        return len(self.images)

    @property
    def shape(self) -> tuple[int, int]:
        return self.images.shape[1], self.images.shape[2]

    def painted(self, values: Array) -> "Sample":
        """Replaces the pixel values but keeps the dtype, rounding and clipping for integers."""
        dtype = self.images.dtype
        if dtype.kind in "iu":
            values = np.rint(values).clip(np.iinfo(dtype).min, np.iinfo(dtype).max)
        return self.showing(values.astype(dtype, copy=False))

    def showing(self, images: Array) -> "Sample":
        """Replaces the images with `images`, in whatever dtype those have."""
        return Sample(images, self.masks, self.points)

    def moved(
        self, pixels: Callable[[Array, bool], Array], points: Callable[[int, Array], Array]
    ) -> "Sample":
        """Applies one geometric change to the images, the masks and the points.

        `pixels(array, is_mask)` transforms a stack of images or masks. `points(index, xy)`
        transforms the points of the example at `index`.
        """
        return Sample(
            pixels(self.images, False),
            [pixels(mask, True) for mask in self.masks],
            [[points(i, xy).astype(xy.dtype) for i, xy in enumerate(p)] for p in self.points],
        )

    def take(self, indices: Indices) -> "Sample":
        return Sample(
            self.images[indices],
            [mask[indices] for mask in self.masks],
            [[points[i] for i in indices] for points in self.points],
        )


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
        [
            [xy for group in groups for xy in group]
            for groups in zip(*(s.points for s in samples), strict=True)
        ],
    )
    return joined.take(np.argsort(np.concatenate([indices for indices, _ in parts])))
