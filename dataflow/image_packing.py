"""Shrinking and compressing the images of datapoints, so that records of them decode quickly."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from flowtrain._util import checks

from .core import datapoints
from .core.chunk import Chunk
from .core.datapoints import Field
from .core.decoding import EncodedImage
from .core.values import as_array, holds_numbers
from .imgaug.boxes import BoxFields
from .imgaug.recipe import Recipe, opened
from .imgaug.resampling import ShrinkToFit


class ImagePacker:
    """Makes a datapoint's image an `EncodedImage` of bounded size. See `write_array_record`."""

    def __init__(
        self,
        max_side: int,
        quality: int,
        masks: Sequence[Field],
        points: Sequence[Field],
        boxes: BoxFields | None,
        unchanged: Sequence[Field],
    ) -> None:
        self.max_side = checks.whole_number("max_side", max_side)
        self.quality = checks.whole_number("quality", quality)
        if quality > 100:
            raise ValueError(f"quality must be from 1 to 100, but it is {quality}.")
        self.recipe = Recipe([ShrinkToFit(self.max_side)], None, masks, points, boxes)
        self.unchanged = datapoints.listed(unchanged)

    def __call__(self, point: Any) -> Any:
        key, *annotations = self.recipe.fields(point)
        image = opened(key, datapoints.get_field(point, key))
        self._check_named(point, {key, *annotations, *self.unchanged})
        is_file = isinstance(image, EncodedImage)
        # Decode even a file that is kept as it is, so that damage shows now and not in training.
        pixels = image.decode() if is_file else _checked_pixels(key, image)
        one = Chunk(np.zeros(1, np.int64), [datapoints.with_fields(point, {key: pixels})])
        (shrunk,) = self.recipe.on_examples(one, np.zeros(1, np.uint64)).rows()
        if not is_file or max(image.shape) > self.max_side:
            image = self._compressed(np.ascontiguousarray(np.atleast_3d(shrunk[key])))
        return datapoints.with_fields(shrunk, {key: image})

    def _check_named(self, point: Any, named: set[Field]) -> None:
        """Refuses a field that might be tied to the image's pixels, unless it is in `named`."""
        for key, value in point.items() if isinstance(point, Mapping) else enumerate(point):
            single = np.isscalar(value) or getattr(value, "ndim", None) == 0
            if key not in named and (
                isinstance(value, bytes) or (holds_numbers(value) and not single)
            ):
                raise ValueError(
                    f"Shrinking the images could misalign field {key!r}. Name it in masks, points "
                    f"or boxes to have it scaled too, or pass unchanged=[{key!r}]."
                )

    def _compressed(self, pixels: Any) -> EncodedImage:
        encode = checks.optional_import("simplejpeg", "images").encode_jpeg
        colours, subsampling = ("RGB", "420") if pixels.shape[2] == 3 else ("GRAY", "Gray")
        return EncodedImage(encode(pixels, self.quality, colours, subsampling), "being packed")


def _checked_pixels(key: Field, image: Any) -> Any:
    pixels = as_array((key,), image, picture=True)
    if pixels.dtype != np.uint8 or pixels.ndim < 2 or pixels.shape[2:] not in ((), (1,), (3,)):
        raise ValueError(
            f"To be stored as a JPEG, field {key!r} must be one uint8 image, RGB or grey, but it "
            f"is {pixels.dtype} of shape {pixels.shape}. Pack the images before they are "
            "normalised or batched, or leave out max_side to store arrays as they are."
        )
    return pixels
