"""What augmentors work on: images of one shape, with their masks and points."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..core.keys import Indices

Array = NDArray[Any]


class Ragged(Exception):
    """The images of a sample came out in different shapes, so they must go one by one."""


@dataclass(frozen=True)
class Sample:
    """`images` and each of `masks` are (N, H, W, C). Each of `points` holds N arrays of (x, y)."""

    images: Array
    masks: Sequence[Array] = field(default_factory=list)
    points: Sequence[Sequence[Array]] = field(default_factory=list)
    owned: bool = False  # nothing else holds these arrays, so they may be changed in place

    def __len__(self) -> int:
        return len(self.images)

    @property
    def shape(self) -> tuple[int, int]:
        return self.images.shape[1], self.images.shape[2]

    def painted(self, values: Array) -> "Sample":
        """With new pixel values. Integer images are rounded and clipped to their type."""
        dtype = self.images.dtype
        if dtype.kind in "iu":
            values = np.rint(values).clip(np.iinfo(dtype).min, np.iinfo(dtype).max)
        return self.showing(values.astype(dtype, copy=False))

    def showing(self, images: Array) -> "Sample":
        return Sample(images, self.masks, self.points)

    def moved(
        self, pixels: Callable[[Array, bool], Array], points: Callable[[int, Array], Array]
    ) -> "Sample":
        """After `pixels(array, is_mask)` and `points(example, xy)` have moved everything alike."""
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
