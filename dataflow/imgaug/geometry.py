"""Augmentors that move whole pixels, a batch at a time: flips, padding and crops."""

from collections.abc import Sequence

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from flowtrain._util import checks

from ..core.keys import Keys, uniform
from .base import Augmentor, probability
from .sample import Array, Sample

Shape = int | Sequence[int]
_FLIP_BYTES = 1 << 17


def height_and_width(name: str, shape: Shape) -> tuple[int, int]:
    sides = list(shape) if isinstance(shape, Sequence) else [shape, shape]
    if len(sides) != 2:
        raise ValueError(f"{name} must be a number or (height, width), but it is {shape}.")
    return checks.whole_number(name, sides[0]), checks.whole_number(name, sides[1])


def _mirrored(images: Array, axis: int) -> Array:
    """Returns a copy of (N, H, W, C) images with the rows (axis 1) or columns (axis 2) reversed."""
    channels = images.shape[3]
    if axis == 1 or channels > 3:
        return images.take(np.arange(images.shape[axis])[::-1], axis)
    # NumPy is slow to copy a few values at a time, such as one RGB pixel. Copying each channel
    # separately makes its inner loop a whole row, which is about three times quicker.
    result = np.empty_like(images)
    for channel in range(channels):
        result[..., channel] = images[:, :, ::-1, channel]
    return result


class Flip(Augmentor):
    """Mirrors each image with probability `prob`, left to right (`horiz`) or upside down."""

    def __init__(self, horiz: bool = False, vert: bool = False, prob: float = 0.5) -> None:
        if horiz == vert:
            raise ValueError("Choose Flip(horiz=True) or Flip(vert=True); for both, use two Flips.")
        self._axis, self._prob = 2 if horiz else 1, probability(prob)

    def _run(self, sample: Sample, keys: Keys) -> Sample:
        chosen, axis = uniform(keys, 1)[0] < self._prob, self._axis

        def pixels(array: Array, _: bool) -> Array:
            if not chosen.any():
                return array
            result = array if sample.owned else array.copy()
            # A few images at a time, so that the temporary copies stay in the CPU's cache.
            indices, count = np.flatnonzero(chosen), 1 + _FLIP_BYTES // max(1, array[0].nbytes)
            for start in range(0, len(indices), count):
                group = indices[start : start + count]
                result[group] = _mirrored(array[group], axis)
            return result

        def points(index: int, xy: Array) -> Array:
            mirrored = np.arange(2) == 2 - axis
            return np.where(mirrored & chosen[index], sample.images.shape[axis] - xy, xy)

        return sample.moved(pixels, points)


class CenterPaste(Augmentor):
    """Pads each image to `background_shape` with `fill`, and its masks with `mask_fill`."""

    def __init__(self, background_shape: Shape, fill: float = 0, mask_fill: float = 0) -> None:
        self._shape = height_and_width("background_shape", background_shape)
        self._fills = fill, mask_fill

    def _run(self, sample: Sample, keys: Keys) -> Sample:
        (height, width), (rows, columns) = sample.shape, self._shape
        if height > rows or width > columns:
            raise ValueError(
                f"CenterPaste cannot fit an image of {sample.shape} into {self._shape}. "
                "Resize or crop it first."
            )
        top, left = (rows - height) // 2, (columns - width) // 2

        def pixels(array: Array, is_mask: bool) -> Array:
            shape = (len(array), rows, columns, array.shape[3])
            result = np.full(shape, self._fills[is_mask], array.dtype)
            result[:, top : top + height, left : left + width] = array
            return result

        return sample.moved(pixels, lambda _, xy: xy + np.array([left, top]))


class CenterCrop(Augmentor):
    """Cuts `crop_shape` out of the middle."""

    def __init__(self, crop_shape: Shape) -> None:
        self._shape = height_and_width("crop_shape", crop_shape)

    def _corners(self, room: Array, keys: Keys) -> Array:
        return np.repeat(room // 2, len(keys), axis=1)

    def _run(self, sample: Sample, keys: Keys) -> Sample:
        room = np.subtract(sample.shape, self._shape)
        if room.min() < 0:
            raise ValueError(
                f"{type(self).__name__} cannot cut {self._shape} out of an image of "
                f"{sample.shape}. Put ResizeShortestEdge or CenterPaste before it."
            )
        tops, lefts = self._corners(room[:, None], keys)

        def pixels(array: Array, _: bool) -> Array:
            windows = sliding_window_view(array, (1, *self._shape, array.shape[3]))
            return np.asarray(windows[np.arange(len(array)), tops, lefts, 0, 0])

        return sample.moved(pixels, lambda i, xy: xy - np.array([lefts[i], tops[i]]))


class RandomCrop(CenterCrop):
    """Cuts `crop_shape` out of a random place."""

    def _corners(self, room: Array, keys: Keys) -> Array:
        corners: Array = (uniform(keys, 2) * (room + 1)).astype(np.int64)
        return corners
