"""Augmentors that interpolate, with OpenCV. Masks always take the nearest pixel."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from flowtrain._util import checks

from ..core.decoding import EncodedImage
from ..core.keys import Keys, uniform
from .base import Augmentor
from .geometry import Shape, height_and_width
from .sample import Array, Sample

Box = tuple[int, int, int, int]
"""Top, left, height and width."""

_METHODS = {
    "nearest": "INTER_NEAREST_EXACT",
    "linear": "INTER_LINEAR",
    "cubic": "INTER_CUBIC",
    "area": "INTER_AREA",
}


def _opencv() -> Any:
    return checks.optional_import("cv2", "images")


def _each(array: Array, fn: Callable[[int, Array], Array]) -> Array:
    """Stacks `fn(index, image)`. OpenCV lacks some types, and drops a lone channel's axis."""
    native = array.dtype in (np.uint8, np.uint16, np.int16, np.float32, np.float64)
    images = array if native else array.astype(np.float64)
    results = [np.atleast_3d(fn(index, image)) for index, image in enumerate(images)]
    stacked = results[0][None] if len(results) == 1 else np.stack(results)
    return stacked.astype(array.dtype, copy=False)


class _Resampler(Augmentor):
    def __init__(self, interp: str) -> None:
        if interp not in _METHODS:
            raise ValueError(f"There is no interp {interp!r}. {checks.choices(interp, _METHODS)}")
        self._method = getattr(_opencv(), _METHODS[interp])

    def _resized(self, sample: Sample, boxes: Sequence[Box], shape: tuple[int, int]) -> Sample:
        """Scales one box of each example to `shape`."""
        cv2 = _opencv()

        def pixels(array: Array, is_mask: bool) -> Array:
            def resize(index: int, image: Array) -> Any:
                top, left, height, width = boxes[index]
                part = image[top : top + height, left : left + width]
                method = cv2.INTER_NEAREST_EXACT if is_mask else self._method
                return cv2.resize(part, shape[::-1], interpolation=method)

            return _each(array, resize)

        def points(index: int, xy: Array) -> Any:
            top, left, height, width = boxes[index]
            return (xy - np.array([left, top])) * [shape[1] / width, shape[0] / height]

        return sample.moved(pixels, points)


class Resize(_Resampler):
    """Scales to `shape`. `interp` is "nearest", "linear", "cubic" or "area"."""

    def __init__(self, shape: Shape, interp: str = "linear") -> None:
        super().__init__(interp)
        self._shape = height_and_width("shape", shape)

    def _run(self, sample: Sample, keys: Keys) -> Sample:
        return self._resized(sample, [(0, 0, *sample.shape)] * len(sample), self._shape)


class ResizeShortestEdge(_Resampler):
    """Scales so that the shorter side is `size`, keeping the aspect ratio."""

    def __init__(self, size: int, interp: str = "linear") -> None:
        super().__init__(interp)
        self._size = checks.whole_number("size", size)

    def _run(self, sample: Sample, keys: Keys) -> Sample:
        height, width = (round(side * self._size / min(sample.shape)) for side in sample.shape)
        return self._resized(sample, [(0, 0, *sample.shape)] * len(sample), (height, width))


class GoogleNetRandomCropAndResize(_Resampler):
    """The Inception crop: a box of random area and aspect ratio, scaled to `target_shape`.

    If ten draws do not fit, it takes the largest centred square. As the first augmentor of image
    files it picks the box from the header, and decodes a JPEG at no more detail than the box needs.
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
        self._shape = height_and_width("target_shape", target_shape)

    def _boxes(self, shape: tuple[int, int], keys: Keys) -> list[Box]:
        return [self._box(*shape, draws) for draws in uniform(keys, 22).T.tolist()]

    def _box(self, rows: int, columns: int, draws: list[float]) -> Box:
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

    def _run(self, sample: Sample, keys: Keys) -> Sample:
        return self._resized(sample, self._boxes(sample.shape, keys), self._shape)

    def _run_encoded(self, images: Sequence[EncodedImage], keys: Keys) -> Sample:
        result = np.empty((len(images), *self._shape, 3), np.uint8)
        resize = _opencv().resize
        for image, draws, out in zip(images, uniform(keys, 22).T.tolist(), result, strict=True):
            top, left, height, width = self._box(*image.shape, draws)
            spare = min(height // self._shape[0], width // self._shape[1])
            pixels = image.decode(shrink=max(n for n in (1, 2, 4, 8) if n <= max(spare, 1)))
            scale = len(pixels) / image.shape[0]
            part = pixels[
                round(top * scale) : round((top + height) * scale),
                round(left * scale) : round((left + width) * scale),
            ]
            resize(part, self._shape[::-1], dst=out, interpolation=self._method)
        return Sample(result, owned=True)


class Rotation(Augmentor):
    """Turns each image about its centre by up to `max_deg` either way, filling the corners."""

    def __init__(self, max_deg: float, fill: float = 0, mask_fill: float = 0) -> None:
        _opencv()
        self._max_deg, self._fills = max_deg, (fill, mask_fill)

    def _run(self, sample: Sample, keys: Keys) -> Sample:
        cv2, size = _opencv(), sample.shape[::-1]
        centre = ((size[0] - 1) / 2, (size[1] - 1) / 2)
        angles = (2 * uniform(keys, 1)[0] - 1) * self._max_deg
        matrices = [cv2.getRotationMatrix2D(centre, angle, 1) for angle in angles]

        def pixels(array: Array, is_mask: bool) -> Array:
            flags = cv2.INTER_NEAREST if is_mask else cv2.INTER_LINEAR
            options = {"flags": flags, "borderValue": (self._fills[is_mask],) * 4}
            return _each(array, lambda i, x: cv2.warpAffine(x, matrices[i], size, **options))

        def points(index: int, xy: Array) -> Any:
            # OpenCV puts a pixel's centre at whole coordinates; ours is half a pixel further.
            return (xy - 0.5) @ matrices[index][:, :2].T + matrices[index][:, 2] + 0.5

        return sample.moved(pixels, points)
