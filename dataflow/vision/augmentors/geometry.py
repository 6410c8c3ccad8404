"""Flips, padding and crops. They need no interpolation, so NumPy does a whole batch at once."""

from collections.abc import Sequence

import numpy as np
from numpy.lib.stride_tricks import as_strided

from flowtrain._util import checks

from ...core.keys import Keys, uniform
from ...core.values import checked_fill
from .base import Augmentor, probability
from .stack import Array, ImageStack

Shape = int | Sequence[int]
_FLIP_BYTES = 1 << 17


def parse_shape(name: str, shape: Shape) -> tuple[int, int]:
    sides = list(shape) if isinstance(shape, Sequence) else [shape, shape]
    if len(sides) != 2:
        raise ValueError(f"{name} must be a number or (height, width), but it is {shape}.")
    return checks.whole_number(name, sides[0]), checks.whole_number(name, sides[1])


def _lines(images: Array) -> Array:
    """Reshapes (N, H, W, C) images to contiguous (N, H, W * C)."""
    count, height, width, channels = images.shape
    return np.ascontiguousarray(images).reshape(count, height, width * channels)


def _as_items(lines: Array) -> Array:
    """Views each line of pixels as one item, which halves the time to copy small images."""
    if lines.dtype.hasobject or not lines.size:
        return lines
    return lines.view(f"V{lines.shape[-1] * lines.itemsize}")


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
    """Mirrors images at random, either left to right or top to bottom.

    Set exactly one of `horiz` and `vert`. To flip both ways, use two `Flip` augmentors.

    Args:
        horiz: Whether to mirror left to right.
        vert: Whether to mirror top to bottom.
        prob: The probability, from 0 to 1, that an image is flipped.

    Examples:
        >>> import numpy as np
        >>> from flowtrain.dataflow import AugmentImageComponent, imgaug
        >>> ds = [{"image": np.array([[1, 2, 3], [4, 5, 6]], np.uint8)}]
        >>> (point,) = AugmentImageComponent(ds, [imgaug.Flip(horiz=True, prob=1)])
        >>> point["image"].tolist()
        [[3, 2, 1], [6, 5, 4]]
    """

    def __init__(self, horiz: bool = False, vert: bool = False, prob: float = 0.5) -> None:
        if horiz == vert:
            raise ValueError("Choose Flip(horiz=True) or Flip(vert=True); for both, use two Flips.")
        self._axis, self._prob = 2 if horiz else 1, probability(prob)

    def _run(self, stack: ImageStack, keys: Keys) -> ImageStack:
        chosen, axis = uniform(keys, 1)[0] < self._prob, self._axis

        def pixels(array: Array, _: bool) -> Array:
            if not chosen.any():
                return array
            result = array if stack.owned else array.copy()
            # A few images at a time, so that the temporary copies stay in the CPU's cache.
            indices, count = np.flatnonzero(chosen), 1 + _FLIP_BYTES // max(1, array[0].nbytes)
            for start in range(0, len(indices), count):
                group = indices[start : start + count]
                result[group] = _mirrored(array[group], axis)
            return result

        def points(index: int, xy: Array) -> Array:
            mirrored = np.arange(2) == 2 - axis
            return np.where(mirrored & chosen[index], stack.images.shape[axis] - xy, xy)

        return stack.moved(pixels, points, owned=stack.owned)


def _padded(
    stack: ImageStack, shape: tuple[int, int], top: int, left: int, fills: tuple[float, float]
) -> ImageStack:
    """Places each image on a background of `shape`. `fills` is for images, then for masks."""
    height, width = stack.shape

    def pixels(array: Array, is_mask: bool) -> Array:
        channels = array.shape[3]
        result = np.full((len(array), *shape, channels), fills[is_mask], array.dtype)
        inside = _lines(result)[:, top : top + height, left * channels : (left + width) * channels]
        _as_items(inside)[...] = _as_items(_lines(array))
        return result

    return stack.moved(pixels, lambda _, xy: xy + np.array([left, top]), owned=True)


def check_fills(stack: ImageStack, fills: tuple[float, float]) -> None:
    """Refuses a fill that the images cannot hold, or a mask fill that the masks cannot."""
    checked_fill(fills[0], stack.images.dtype, "the image")
    for mask in stack.masks:
        checked_fill(fills[1], mask.dtype, "a mask")


class CenterPaste(Augmentor):
    """Pads each image by placing it in the centre of a larger background.

    Follow it with `RandomCrop` for the random shifts that are usual in CIFAR training.

    Args:
        background_shape: The padded size, as `(height, width)` or one number for a square. An image
            that is larger than this is an error.
        fill: The value of the image's new pixels.
        mask_fill: The value of the masks' new pixels, such as a label that the loss ignores.

    Examples:
        >>> import numpy as np
        >>> from flowtrain.dataflow import AugmentImageComponent, imgaug
        >>> ds = [{"image": np.array([[1, 2]], np.uint8)}]
        >>> (point,) = AugmentImageComponent(ds, [imgaug.CenterPaste((3, 4))])
        >>> point["image"].tolist()
        [[0, 0, 0, 0], [0, 1, 2, 0], [0, 0, 0, 0]]
    """

    def __init__(self, background_shape: Shape, fill: float = 0, mask_fill: float = 0) -> None:
        self._shape = parse_shape("background_shape", background_shape)
        self._fills = fill, mask_fill

    def _run(self, stack: ImageStack, keys: Keys) -> ImageStack:
        (height, width), (rows, columns) = stack.shape, self._shape
        if height > rows or width > columns:
            raise ValueError(
                f"CenterPaste cannot fit an image of {stack.shape} into {self._shape}. "
                "Resize or crop it first."
            )
        return _padded(
            stack, self._shape, (rows - height) // 2, (columns - width) // 2, self._fills
        )


class PadToSize(Augmentor):
    """Pads each image below and to the right, until it is at least a given size.

    A side that is long enough already stays as it is. Follow it with `RandomCrop` to take crops of
    one size from images of any size, as is usual in segmentation.

    Args:
        shape: The least size, as `(height, width)` or one number for a square.
        fill: The value of the image's new pixels.
        mask_fill: The value of the masks' new pixels, such as a label that the loss ignores.

    Examples:
        >>> import numpy as np
        >>> from flowtrain.dataflow import AugmentImageComponent, imgaug
        >>> ds = [{"image": np.array([[7, 8, 9]], np.uint8), "mask": np.array([[0, 1, 1]])}]
        >>> pad = imgaug.PadToSize(2, mask_fill=255)
        >>> (point,) = AugmentImageComponent(ds, [pad], masks=["mask"])
        >>> point["image"].tolist(), point["mask"].tolist()
        ([[7, 8, 9], [0, 0, 0]], [[0, 1, 1], [255, 255, 255]])
    """

    def __init__(self, shape: Shape, fill: float = 0, mask_fill: float = 0) -> None:
        self._shape, self._fills = parse_shape("shape", shape), (fill, mask_fill)

    def _run(self, stack: ImageStack, keys: Keys) -> ImageStack:
        check_fills(stack, self._fills)
        height, width = map(max, stack.shape, self._shape)
        return _padded(stack, (height, width), 0, 0, self._fills)


class CenterCrop(Augmentor):
    """Crops the centre of each image, as is usual for evaluation.

    Args:
        crop_shape: The size of the crop, as `(height, width)` or one number for a square. An image
            that is smaller than this is an error.

    Examples:
        >>> import numpy as np
        >>> from flowtrain.dataflow import AugmentImageComponent, imgaug
        >>> ds = [{"image": np.array([[1, 2, 3, 4], [5, 6, 7, 8]], np.uint8)}]
        >>> (point,) = AugmentImageComponent(ds, [imgaug.CenterCrop(2)])
        >>> point["image"].tolist()
        [[2, 3], [6, 7]]
    """

    def __init__(self, crop_shape: Shape) -> None:
        self._shape = parse_shape("crop_shape", crop_shape)

    def _corners(self, room: Array, keys: Keys) -> Array:
        """Returns the top and left of each crop. `room` is the image's size minus the crop's."""
        return np.repeat(room // 2, len(keys), axis=1)

    def _run(self, stack: ImageStack, keys: Keys) -> ImageStack:
        height, width = self._shape
        room = stack.shape[0] - height, stack.shape[1] - width
        if min(room) < 0:
            raise ValueError(
                f"{type(self).__name__} cannot cut {self._shape} out of an image of "
                f"{stack.shape}. Put ResizeShortestEdge or CenterPaste before it."
            )
        tops, lefts = self._corners(np.array(room)[:, None], keys)

        def pixels(array: Array, _: bool) -> Array:
            lines, count, channels = _lines(array), len(array), array.shape[3]
            image, line, item = lines.strides
            windows = as_strided(  # indexed by image, top and left
                lines,
                (count, room[0] + 1, room[1] + 1, height, width * channels),
                (image, line, item * channels, line, item),
            )
            crops: Array = _as_items(windows)[np.arange(count), tops, lefts]
            return crops.view(array.dtype).reshape(count, height, width, channels)

        return stack.moved(pixels, lambda i, xy: xy - np.array([lefts[i], tops[i]]), owned=True)


class RandomCrop(CenterCrop):
    """Crops each image at a random position. All positions inside the image are equally likely.

    Args:
        crop_shape: The size of the crop, as `(height, width)` or one number for a square. An image
            that is smaller than this is an error.

    Examples:
        >>> import numpy as np
        >>> from flowtrain.dataflow import AugmentImageComponent, imgaug
        >>> ds = [{"image": np.array([[1, 2, 3, 4]], np.uint8)}] * 3
        >>> ds = AugmentImageComponent(ds, [imgaug.RandomCrop((1, 2))])
        >>> [point["image"].tolist() for point in ds]
        [[[2, 3]], [[3, 4]], [[2, 3]]]
    """

    def _corners(self, room: Array, keys: Keys) -> Array:
        corners: Array = (uniform(keys, 2) * (room + 1)).astype(np.int64)
        return corners
