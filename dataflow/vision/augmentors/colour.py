"""Augmentors that change pixel values, a batch at a time. Masks, points and boxes stay as they are.

Integer images keep their type, rounded and clipped. Float images are not clipped.
"""

from collections.abc import Sequence

import numpy as np

from ...core.keys import Keys, uniform
from .base import Augmentor
from .stack import Array, ImageStack

Range = tuple[float, float]


def _range(name: str, bounds: float | Range) -> Range:
    pair = tuple(bounds) if isinstance(bounds, Sequence) else (bounds, bounds)
    if len(pair) != 2 or pair[0] > pair[1]:
        raise ValueError(f"{name} must be (low, high), but it is {bounds}.")
    return pair[0], pair[1]


def _draw_between(bounds: Range, keys: Keys) -> Array:
    """Draws a uniform number within `bounds` for each image, shaped to broadcast over the batch."""
    values = bounds[0] + (bounds[1] - bounds[0]) * uniform(keys, 1)
    return values.astype(np.float32).reshape(-1, 1, 1, 1)


def _grey(images: Array) -> Array:
    if images.shape[3] != 3:
        return images.astype(np.float32)
    red, green, blue = (images[..., i : i + 1].astype(np.float32) for i in range(3))
    return np.asarray(0.299 * red + 0.587 * green + 0.114 * blue)


def _mean(values: Array, axes: tuple[int, ...]) -> Array:
    """Averages each image separately, so that rounding does not depend on the size of the batch."""
    means = [image[None].mean(axes, np.float64, keepdims=True) for image in values]
    return np.concatenate(means).astype(np.float32)


def _require_rgb(augmentor: Augmentor, stack: ImageStack) -> None:
    if (channels := stack.images.shape[3]) != 3:
        name = type(augmentor).__name__
        raise ValueError(f"{name} needs RGB images, but these have {channels} channels.")


class Brightness(Augmentor):
    """Adds one random number to all the pixels of each image.

    Integer images are rounded and clipped to the range of their dtype. Float images are not.

    Args:
        delta: The number is uniform in [-delta, delta], in the image's own units. For example, 32
            on a uint8 image is like 0.125 on an image scaled to [0, 1].

    Examples:
        >>> import numpy as np
        >>> from flowtrain.dataflow import AugmentImageComponent, imgaug
        >>> ds = [{"image": np.array([[100, 110, 120]], np.uint8)}]
        >>> (point,) = AugmentImageComponent(ds, [imgaug.Brightness(32)])
        >>> point["image"].tolist()
        [[97, 107, 117]]
    """

    _needs_channels_last = False

    def __init__(self, delta: float) -> None:
        self._range = -delta, delta

    def _run(self, stack: ImageStack, keys: Keys) -> ImageStack:
        return stack.with_values(stack.images + _draw_between(self._range, keys))


class BrightnessScale(Augmentor):
    """Multiplies all the pixels of each image by one random factor.

    Integer images are rounded and clipped to the range of their dtype. Float images are not.

    Args:
        range: The `(low, high)` bounds of the uniform factor, such as `(0.6, 1.4)`.

    Examples:
        >>> import numpy as np
        >>> from flowtrain.dataflow import AugmentImageComponent, imgaug
        >>> ds = [{"image": np.array([[10, 100, 200]], np.uint8)}]
        >>> (point,) = AugmentImageComponent(ds, [imgaug.BrightnessScale((2, 2))])
        >>> point["image"].tolist()  # doubled, and clipped at 255
        [[20, 200, 255]]
    """

    _needs_channels_last = False

    def __init__(self, range: Range) -> None:
        self._range = _range("range", range)

    def _run(self, stack: ImageStack, keys: Keys) -> ImageStack:
        return stack.with_values(stack.images * _draw_between(self._range, keys))


class Contrast(Augmentor):
    """Changes contrast: scales each pixel's distance from the image's mean grey level.

    Integer images are rounded and clipped to the range of their dtype. Float images are not.

    Args:
        factor_range: The `(low, high)` bounds of the uniform factor, such as `(0.6, 1.4)`. A factor
            of 1 changes nothing, and 0 gives a flat grey image.

    Examples:
        >>> import numpy as np
        >>> from flowtrain.dataflow import AugmentImageComponent, imgaug
        >>> ds = [{"image": np.array([[50, 100, 150]], np.uint8)}]
        >>> (point,) = AugmentImageComponent(ds, [imgaug.Contrast((0.5, 0.5))])
        >>> point["image"].tolist()
        [[75, 100, 125]]
    """

    def __init__(self, factor_range: Range) -> None:
        self._range = _range("factor_range", factor_range)

    def _run(self, stack: ImageStack, keys: Keys) -> ImageStack:
        factor, mean = _draw_between(self._range, keys), _mean(_grey(stack.images), (1, 2, 3))
        return stack.with_values(stack.images * factor + mean * (1 - factor))


class Saturation(Augmentor):
    """Changes the saturation of RGB images: scales each pixel's distance from its own grey level.

    Integer images are rounded and clipped to the range of their dtype. Float images are not.

    Args:
        alpha: The factor is uniform in [1 - alpha, 1 + alpha]. A factor of 1 changes nothing, and 0
            gives a greyscale image.

    Examples:
        >>> import numpy as np
        >>> from flowtrain.dataflow import AugmentImageComponent, imgaug
        >>> ds = [{"image": np.array([[[200, 100, 100], [90, 90, 90]]], np.uint8)}]
        >>> (point,) = AugmentImageComponent(ds, [imgaug.Saturation(0.4)])
        >>> point["image"].tolist()  # the red pixel changes, and the grey one does not
        [[[198, 101, 101], [90, 90, 90]]]
    """

    def __init__(self, alpha: float = 0.4) -> None:
        self._range = 1 - alpha, 1 + alpha

    def _run(self, stack: ImageStack, keys: Keys) -> ImageStack:
        _require_rgb(self, stack)
        factor = _draw_between(self._range, keys)
        return stack.with_values(stack.images * factor + _grey(stack.images) * (1 - factor))


class Lighting(Augmentor):
    """Adds AlexNet's PCA colour noise to RGB images, which imitates a change of illumination.

    One RGB offset, `eigvec @ (eigval * normal(0, std))`, is drawn for each image and added to all
    its pixels. The defaults are ImageNet's principal components, for values from 0 to 255. Integer
    images are rounded and clipped to the range of their dtype.

    Args:
        std: The standard deviation of the three normal draws.
        eigval: The scale of each of the three components. For images in [0, 1], divide the defaults
            by 255.
        eigvec: A 3 x 3 matrix whose columns are the components, and whose rows are R, G and B.

    Examples:
        >>> import numpy as np
        >>> from flowtrain.dataflow import AugmentImageComponent, imgaug
        >>> ds = [{"image": np.array([[[100, 100, 100], [200, 200, 200]]], np.uint8)}]
        >>> (point,) = AugmentImageComponent(ds, [imgaug.Lighting(std=0.5)])
        >>> point["image"].tolist()  # both pixels shift by the same amount
        [[[109, 112, 113], [209, 212, 213]]]
    """

    def __init__(
        self,
        std: float = 0.1,
        eigval: Sequence[float] = (55.46, 4.794, 1.148),
        eigvec: Sequence[Sequence[float]] = (
            (-0.5675, 0.7192, 0.4009),
            (-0.5808, -0.0045, -0.8140),
            (-0.5836, -0.6948, 0.4203),
        ),
    ) -> None:
        if np.shape(eigval) != (3,) or np.shape(eigvec) != (3, 3):
            raise ValueError("Lighting needs 3 eigenvalues, and eigenvectors as 3 x 3 columns.")
        self._components = std * np.multiply(eigvec, eigval)

    def _run(self, stack: ImageStack, keys: Keys) -> ImageStack:
        _require_rgb(self, stack)
        radius, angle = uniform(keys, 6).reshape(2, 3, -1)
        normal = np.sqrt(-2 * np.log1p(-radius)) * np.cos(2 * np.pi * angle)
        shift = (self._components[:, :, None] * normal).sum(axis=1).T.astype(np.float32)
        return stack.with_values(stack.images + shift[:, None, None, :])


class Normalize(Augmentor):
    """Computes `(image - mean) / std` with fixed statistics. The result is float32.

    A float32 image has four times the bytes of a uint8 one, so it is quicker to normalise in the
    model's `forward` instead.

    Args:
        mean: One number, or one for each channel, in the image's own units. Images are not scaled
            to [0, 1] first.
        std: One positive number, or one for each channel, in the same units.

    Examples:
        >>> import numpy as np
        >>> from flowtrain.dataflow import AugmentImageComponent, imgaug
        >>> ds = [{"image": np.array([[0, 128, 192]], np.uint8)}]
        >>> (point,) = AugmentImageComponent(ds, [imgaug.Normalize(mean=128, std=64)])
        >>> point["image"].tolist()
        [[-2.0, 0.0, 1.0]]
    """

    def __init__(self, mean: float | Sequence[float], std: float | Sequence[float]) -> None:
        self._mean, self._std = np.asarray(mean, np.float32), np.asarray(std, np.float32)
        self._counts = {*self._mean.shape[-1:], *self._std.shape[-1:]} - {1}  # of channels
        self._needs_channels_last = bool(self._counts)
        if not (self._std > 0).all():
            raise ValueError(f"std must be above 0, but it is {std}.")

    def _run(self, stack: ImageStack, keys: Keys) -> ImageStack:
        channels = stack.images.shape[3]
        if self._counts - {channels}:
            raise ValueError(f"Normalize needs one mean and std, or one for each of {channels}.")
        return stack.with_images((stack.images.astype(np.float32) - self._mean) / self._std)


class MeanVarianceNormalize(Augmentor):
    """Standardises each image to mean 0 and variance 1, using that image's own statistics.

    The result is float32. To keep a flat image finite, the standard deviation is taken to be at
    least `1 / sqrt(image.size)`.

    Args:
        all_channel: Whether to take one mean and variance over all channels. If False, each channel
            is standardised separately.

    Examples:
        >>> import numpy as np
        >>> from flowtrain.dataflow import AugmentImageComponent, imgaug
        >>> ds = [{"image": np.array([[10, 10, 30, 30]], np.uint8)}]
        >>> (point,) = AugmentImageComponent(ds, [imgaug.MeanVarianceNormalize()])
        >>> point["image"].tolist()
        [[-1.0, -1.0, 1.0, 1.0]]
    """

    def __init__(self, all_channel: bool = True) -> None:
        self._axes = (1, 2, 3) if all_channel else (1, 2)
        self._needs_channels_last = not all_channel

    def _run(self, stack: ImageStack, keys: Keys) -> ImageStack:
        centred = stack.images.astype(np.float32) - _mean(stack.images, self._axes)
        floor = stack.images[0].size ** -0.5  # keeps a flat image finite
        return stack.with_images(centred / np.sqrt(_mean(centred**2, self._axes)).clip(min=floor))


class RandomCutout(Augmentor):
    """Erases one random rectangle of each image. Masks, points and boxes stay as they are.

    The rectangle always lies fully inside the image, and is shrunk if it would not fit.

    Args:
        h_range: The rectangle's height in pixels: a number, or `(low, high)` to draw it at random,
            both ends included.
        w_range: The rectangle's width, in the same form.
        fill: The value of the erased pixels.

    Examples:
        >>> import numpy as np
        >>> from flowtrain.dataflow import AugmentImageComponent, imgaug
        >>> ds = [{"image": np.array([[1, 1, 1, 1], [1, 1, 1, 1], [1, 1, 1, 1]], np.uint8)}]
        >>> (point,) = AugmentImageComponent(ds, [imgaug.RandomCutout(2, 2)])
        >>> print(point["image"])
        [[1 0 0 1]
         [1 0 0 1]
         [1 1 1 1]]
    """

    def __init__(self, h_range: int | Range, w_range: int | Range, fill: float = 0) -> None:
        self._ranges, self._fill = (_range("h_range", h_range), _range("w_range", w_range)), fill

    def _run(self, stack: ImageStack, keys: Keys) -> ImageStack:
        draws = uniform(keys, 4).reshape(2, 2, -1, 1)
        inside = []
        for (least, most), side, (u, v) in zip(self._ranges, stack.shape, draws, strict=True):
            length = np.minimum(np.floor(least + u * (most - least + 1)), side)
            offsets = np.arange(side) - np.floor(v * (side - length + 1))
            inside.append((offsets >= 0) & (offsets < length))
        images = stack.images.copy()
        images[inside[0][:, :, None] & inside[1][:, None, :]] = self._fill
        return stack.with_images(images)
