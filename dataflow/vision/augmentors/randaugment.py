"""RandAugment, which picks its operations at random for each image."""

from typing import Any

import numpy as np

from flowtrain._util import checks

from ...core.keys import Keys, uniform
from .base import Augmentor, subkeys
from .geometry import check_fills
from .resampling import rotation_matrix, warp
from .stack import Array, ImageStack, merge, split_by

_MOVES = ("shear_x", "shear_y", "translate_x", "translate_y", "rotate")
_ENHANCERS = {
    "brightness": "Brightness",
    "saturation": "Color",
    "contrast": "Contrast",
    "sharpness": "Sharpness",
}
_OPERATIONS = (
    "identity",
    *_MOVES,
    *_ENHANCERS,
    "posterize",
    "solarize",
    "autocontrast",
    "equalize",
)
_STRONGEST = 30


def _matrix(operation: str, level: float, shape: tuple[int, int]) -> Any:
    """The affine matrix of a geometric operation. `level` is from -1 to 1."""
    if operation == "rotate":
        return rotation_matrix(shape, 30 * level)
    matrix, axis = np.eye(2, 3), "xy".index(operation[-1])
    if operation.startswith("shear"):
        matrix[axis, 1 - axis] = 0.3 * level
        matrix[axis, 2] = -0.3 * level * (shape[axis] - 1) / 2  # keeps the centre in place
    else:
        matrix[axis, 2] = round(150 / 331 * level * shape[1 - axis])
    return matrix


def _recoloured(operation: str, level: float, pixels: Array) -> Array:
    """Applies a colour operation to an (H, W, C) image. `level` is from -1 to 1."""
    image_module, ops, enhance = (
        checks.optional_import(f"PIL.{name}", "images")
        for name in ("Image", "ImageOps", "ImageEnhance")
    )
    image = image_module.fromarray(pixels if pixels.shape[2] == 3 else pixels[..., 0])
    if operation in _ENHANCERS:
        image = getattr(enhance, _ENHANCERS[operation])(image).enhance(1 + 0.9 * level)
    elif operation == "posterize":
        image = ops.posterize(image, 8 - round(4 * abs(level)))
    elif operation == "solarize":
        image = ops.solarize(image, 256 * (1 - abs(level)))
    else:
        image = getattr(ops, operation)(image)
    return np.asarray(image).reshape(pixels.shape)


class RandAugment(Augmentor):
    """Applies a few operations to each image, chosen at random from 14 (Cubuk et al., 2020).

    Five are geometric, and masks, points and boxes follow them: shearing and shifting along each
    axis, and rotation. The others are brightness, saturation, contrast, sharpness, posterize,
    solarize, autocontrast, equalize and doing nothing. Images must be uint8, RGB or grey.

    Args:
        num_ops: How many operations each image gets. The same one may come twice.
        magnitude: Their strength, from 0 to 30, in a random direction. At 30 they shear by 0.3,
            shift by 45% of the side, rotate by 30 degrees, scale brightness and the like by 0.1 or
            1.9, keep 4 bits, or invert every pixel.
        fill: The value of pixels that a geometric operation leaves uncovered.
        mask_fill: The value of those pixels in masks, such as a label that the loss ignores.

    Examples:
        >>> import numpy as np
        >>> from flowtrain.dataflow import AugmentImageComponent, BatchData, imgaug
        >>> ds = [{"image": np.full((32, 32, 3), 90, np.uint8)}] * 8
        >>> (batch,) = BatchData(AugmentImageComponent(ds, [imgaug.RandAugment(2, 9)]), 8)
        >>> batch["image"].shape, batch["image"].dtype.name
        ((8, 32, 32, 3), 'uint8')
    """

    def __init__(
        self, num_ops: int = 2, magnitude: float = 9, fill: float = 128, mask_fill: float = 0
    ) -> None:
        if not 0 <= magnitude <= _STRONGEST:
            raise ValueError(f"magnitude must be from 0 to {_STRONGEST}, but it is {magnitude}.")
        self._count = checks.whole_number("num_ops", num_ops, 0)
        self._level, self._fills = magnitude / _STRONGEST, (fill, mask_fill)

    def _run(self, stack: ImageStack, keys: Keys) -> ImageStack:
        if stack.images.dtype != np.uint8 or stack.images.shape[3] not in (1, 3):
            raise ValueError(
                f"RandAugment needs uint8 images with 1 or 3 channels, but these are "
                f"{stack.images.dtype} with {stack.images.shape[3]}. Put it before Normalize."
            )
        check_fills(stack, self._fills)
        for own_keys in subkeys(keys, self._count):
            stack = self._one_operation(stack, own_keys)
        return stack

    def _one_operation(self, stack: ImageStack, keys: Keys) -> ImageStack:
        draws, signs = uniform(keys, 2)
        choices = (draws * len(_OPERATIONS)).astype(int)
        levels = np.where(signs < 0.5, -self._level, self._level)
        done = [
            (indices, self._apply(_OPERATIONS[choice], part, levels[indices].tolist()))
            for choice, indices, part in split_by(choices, [(np.arange(len(stack)), stack)])
        ]
        return merge(done)[1]

    def _apply(self, operation: str, part: ImageStack, levels: list[float]) -> ImageStack:
        """Applies one operation to a copy of some images, which it may change in place."""
        if operation in _MOVES:
            return warp(part, [_matrix(operation, x, part.shape) for x in levels], self._fills)
        if operation != "identity":
            for image, level in zip(part.images, levels, strict=True):
                image[...] = _recoloured(operation, level, image)
        return part
