"""Augmentors that resize or rotate, using OpenCV from the `images` extra.

Masks always use nearest-neighbour interpolation, so that their labels are never blended.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from flowtrain._util import checks

from ...core.keys import Keys, uniform
from ..decoding import EncodedImage
from .base import Augmentor
from .geometry import Shape, parse_shape
from .stack import Array, ImageStack

Window = tuple[int, int, int, int]
"""The top, left, height and width of a crop."""

_METHODS = {
    "nearest": "INTER_NEAREST_EXACT",
    "linear": "INTER_LINEAR",
    "cubic": "INTER_CUBIC",
    "area": "INTER_AREA",
}


def _opencv() -> Any:
    return checks.optional_import("cv2", "images")


def _map_images(array: Array, fn: Callable[[int, Array], Array]) -> Array:
    """Applies an OpenCV function, as `fn(index, image)`, to each image and stacks the results.

    Dtypes that OpenCV does not support go through float64. OpenCV also drops the channel axis of a
    one-channel image, so that axis is put back.
    """
    native = array.dtype in (np.uint8, np.uint16, np.int16, np.float32, np.float64)
    images = array if native else array.astype(np.float64)
    results = [np.atleast_3d(fn(index, image)) for index, image in enumerate(images)]
    stacked = results[0][None] if len(results) == 1 else np.stack(results)
    stacked = stacked if native or array.dtype.kind == "f" else np.rint(stacked)
    return stacked.astype(array.dtype, copy=False)


def _point_mover(
    windows: Sequence[Sequence[float]], shape: tuple[int, int]
) -> Callable[..., Array]:
    """Returns the function that moves points when each example's window is resized to `shape`."""

    def points(index: int, xy: Array) -> Any:
        top, left, height, width = windows[index]
        return (xy - np.array([left, top])) * [shape[1] / width, shape[0] / height]

    return points


def warp(stack: ImageStack, matrices: Sequence[Array], fills: tuple[float, float]) -> ImageStack:
    """Applies one of OpenCV's 2 x 3 affine matrices to each example, keeping its shape."""
    cv2, size = _opencv(), stack.shape[::-1]

    def pixels(array: Array, is_mask: bool) -> Array:
        flags = cv2.INTER_NEAREST if is_mask else cv2.INTER_LINEAR
        options = {"flags": flags, "borderValue": (fills[is_mask],) * 4}
        return _map_images(array, lambda i, x: cv2.warpAffine(x, matrices[i], size, **options))

    def points(index: int, xy: Array) -> Any:
        # OpenCV puts a pixel's centre at whole coordinates; ours is half a pixel further.
        return (xy - 0.5) @ matrices[index][:, :2].T + matrices[index][:, 2] + 0.5

    return stack.moved(pixels, points, owned=True)


class _Resampler(Augmentor):
    def __init__(self, interp: str) -> None:
        if interp not in _METHODS:
            raise ValueError(f"There is no interp {interp!r}. {checks.choices(interp, _METHODS)}")
        self._method = getattr(_opencv(), _METHODS[interp])

    def _resized(
        self, stack: ImageStack, windows: Sequence[Window], shape: tuple[int, int]
    ) -> ImageStack:
        """Crops each example to its window, and resizes the crop to `shape`."""
        cv2 = _opencv()

        def pixels(array: Array, is_mask: bool) -> Array:
            def resize(index: int, image: Array) -> Any:
                top, left, height, width = windows[index]
                part = image[top : top + height, left : left + width]
                method = cv2.INTER_NEAREST_EXACT if is_mask else self._method
                return cv2.resize(part, shape[::-1], interpolation=method)

            return _map_images(array, resize)

        return stack.moved(pixels, _point_mover(windows, shape), owned=True)

    def _scaled(self, stack: ImageStack, new: float, old: int) -> ImageStack:
        """Resizes whole examples by the factor `new / old`."""
        height, width = (max(1, round(side * new / old)) for side in stack.shape)
        return self._resized(stack, [(0, 0, *stack.shape)] * len(stack), (height, width))


class Resize(_Resampler):
    """Resizes each image to a fixed shape, which may change its aspect ratio.

    Args:
        shape: The new size, as `(height, width)` or one number for a square.
        interp: The interpolation: "nearest", "linear", "cubic" or "area". "area" avoids aliasing
            when shrinking a lot. Masks always use "nearest".

    Examples:
        >>> import numpy as np
        >>> from flowtrain.dataflow import AugmentImageComponent, imgaug
        >>> ds = [{"image": np.array([[1, 2]], np.uint8)}]
        >>> (point,) = AugmentImageComponent(ds, [imgaug.Resize((2, 4), interp="nearest")])
        >>> point["image"].tolist()
        [[1, 1, 2, 2], [1, 1, 2, 2]]
    """

    def __init__(self, shape: Shape, interp: str = "linear") -> None:
        super().__init__(interp)
        self._shape = parse_shape("shape", shape)

    def _run(self, stack: ImageStack, keys: Keys) -> ImageStack:
        return self._resized(stack, [(0, 0, *stack.shape)] * len(stack), self._shape)


class ResizeShortestEdge(_Resampler):
    """Resizes each image so that its shorter side has a given length, keeping the aspect ratio.

    Follow it with `CenterCrop` or `RandomCrop`, so that all images have one shape for batching.

    Args:
        size: The new length of the shorter side, in pixels.
        interp: The interpolation: "nearest", "linear", "cubic" or "area".
        max_size: The most pixels for the longer side. An image that would exceed it is scaled less,
            as is usual in detection.

    Examples:
        >>> import numpy as np
        >>> from flowtrain.dataflow import AugmentImageComponent, imgaug
        >>> ds = [{"image": np.zeros((300, 600, 3), np.uint8)}]
        >>> (point,) = AugmentImageComponent(ds, [imgaug.ResizeShortestEdge(256)])
        >>> point["image"].shape
        (256, 512, 3)
    """

    def __init__(self, size: int, interp: str = "linear", max_size: int | None = None) -> None:
        super().__init__(interp)
        self._size = checks.whole_number("size", size)
        self._most = math.inf if max_size is None else checks.whole_number("max_size", max_size)

    def _run(self, stack: ImageStack, keys: Keys) -> ImageStack:
        if max(stack.shape) * self._size / min(stack.shape) > self._most:
            return self._scaled(stack, self._most, max(stack.shape))
        return self._scaled(stack, self._size, min(stack.shape))


class ShrinkToFit(_Resampler):
    """Shrinks each image whose longer side is over `size`, averaging its pixels. For packing."""

    def __init__(self, size: int) -> None:
        super().__init__("area")
        self._size = size

    def _run(self, stack: ImageStack, keys: Keys) -> ImageStack:
        longer = max(stack.shape)
        return self._scaled(stack, self._size, longer) if longer > self._size else stack


class GoogleNetRandomCropAndResize(_Resampler):
    """Crops a box of random area and aspect ratio, and resizes it: the Inception crop.

    This is the usual training augmentation for ImageNet. If ten random boxes all fail to fit in the
    image, the largest centred square is used.

    Put it first among the augmentors, straight after a source of image files. It then chooses the
    box from the file's header, and saves time by decoding a JPEG at 1/2, 1/4 or 1/8 scale when the
    box would still have enough pixels. With `masks` or `points`, images are decoded in full.

    Args:
        crop_area_fraction: The `(low, high)` bounds of the box's area, as a fraction of the image's
            area. It is drawn uniformly.
        aspect_ratio_range: The `(low, high)` bounds of the box's width divided by its height. It is
            drawn log-uniformly.
        target_shape: The output size, as `(height, width)` or one number for a square.
        interp: The interpolation: "nearest", "linear", "cubic" or "area".

    Examples:
        >>> import numpy as np
        >>> from flowtrain.dataflow import AugmentImageComponent, BatchData, imgaug
        >>> ds = [{"image": np.zeros((height, 400, 3), np.uint8)} for height in (300, 500)]
        >>> ds = AugmentImageComponent(ds, [imgaug.GoogleNetRandomCropAndResize()])
        >>> [batch["image"].shape for batch in BatchData(ds, 2)]
        [(2, 224, 224, 3)]
    """

    def __init__(
        self,
        crop_area_fraction: tuple[float, float] = (0.08, 1.0),
        aspect_ratio_range: tuple[float, float] = (0.75, 4 / 3),
        target_shape: Shape = 224,
        interp: str = "linear",
    ) -> None:
        super().__init__(interp)
        self._area, self._ratio = crop_area_fraction, aspect_ratio_range
        if not (0 < self._area[0] <= self._area[1] <= 1 and 0 < self._ratio[0] <= self._ratio[1]):
            raise ValueError(
                "Expected (low, high) pairs above 0, and an area of at most 1, but got "
                f"crop_area_fraction={self._area} and aspect_ratio_range={self._ratio}."
            )
        self._shape = parse_shape("target_shape", target_shape)

    def _windows(self, shape: tuple[int, int], keys: Keys) -> list[Window]:
        return [self._window(*shape, draws) for draws in uniform(keys, 22).T.tolist()]

    def _window(self, rows: int, columns: int, draws: list[float]) -> Window:
        """Chooses a box from 22 uniform draws: two for its position, then two for each attempt."""
        (small, large), (narrow, wide) = self._area, self._ratio
        for first, second in zip(draws[2::2], draws[3::2], strict=True):
            area = rows * columns * (small + (large - small) * first)
            ratio = narrow * (wide / narrow) ** second
            height, width = round(math.sqrt(area / ratio)), round(math.sqrt(area * ratio))
            if 0 < height <= rows and 0 < width <= columns:
                top, left = draws[0] * (rows - height + 1), draws[1] * (columns - width + 1)
                return int(top), int(left), height, width
        side = min(rows, columns)
        return (rows - side) // 2, (columns - side) // 2, side, side

    def _run(self, stack: ImageStack, keys: Keys) -> ImageStack:
        return self._resized(stack, self._windows(stack.shape, keys), self._shape)

    def _run_encoded(
        self, images: Sequence[EncodedImage], boxes: Sequence[Sequence[Array]], keys: Keys
    ) -> ImageStack:
        """Like `_run`, but decodes each file at the lowest resolution that its crop allows."""
        result = np.empty((len(images), *self._shape, 3), np.uint8)
        resize, windows = _opencv().resize, []
        for image, draws, out in zip(images, uniform(keys, 22).T.tolist(), result, strict=True):
            top, left, height, width = self._window(*image.shape, draws)
            spare = min(height // self._shape[0], width // self._shape[1])
            pixels = image.decode(shrink=max(n for n in (1, 2, 4, 8) if n <= max(spare, 1)))
            scale = len(pixels) / image.shape[0]
            y1, x1, y2, x2 = (round(x * scale) for x in (top, left, top + height, left + width))
            part = pixels[y1:y2, x1:x2]
            resize(part, self._shape[::-1], dst=out, interpolation=self._method)
            # Boxes follow the pixels that were really cut, which rounding has moved a little.
            y, x = image.shape[0] / pixels.shape[0], image.shape[1] / pixels.shape[1]
            windows.append((y1 * y, x1 * x, part.shape[0] * y, part.shape[1] * x))
        return ImageStack(result, boxes=boxes).moved(
            lambda done, _: done, _point_mover(windows, self._shape), owned=True
        )


class Rotation(Augmentor):
    """Rotates each image about its centre by a random angle, keeping its shape.

    Args:
        max_deg: The angle is uniform in [-max_deg, max_deg], in degrees.
        fill: The value of pixels that the rotated image does not cover, at the corners.
        mask_fill: The value of those pixels in masks, such as a label that the loss ignores.

    Examples:
        >>> import numpy as np
        >>> from flowtrain.dataflow import AugmentImageComponent, imgaug
        >>> ds = [{"image": np.full((32, 32), 255, np.uint8)}]
        >>> (point,) = AugmentImageComponent(ds, [imgaug.Rotation(45, fill=7)])
        >>> int(point["image"][16, 16]), int(point["image"][0, 0])  # the centre and a corner
        (255, 7)
    """

    def __init__(self, max_deg: float, fill: float = 0, mask_fill: float = 0) -> None:
        _opencv()
        self._max_deg, self._fills = max_deg, (fill, mask_fill)

    def _run(self, stack: ImageStack, keys: Keys) -> ImageStack:
        angles = (2 * uniform(keys, 1)[0] - 1) * self._max_deg
        return warp(stack, [rotation_matrix(stack.shape, angle) for angle in angles], self._fills)


def rotation_matrix(shape: tuple[int, int], degrees: float) -> Any:
    """The matrix that turns an image of `shape` anticlockwise about its centre."""
    return _opencv().getRotationMatrix2D(((shape[1] - 1) / 2, (shape[0] - 1) / 2), degrees, 1)
