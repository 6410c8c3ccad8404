"""Augmentors that change pixel values, a batch at a time. Masks and points stay as they are.

Integer images keep their type, rounded and clipped. Float images are not clipped.
"""

from collections.abc import Sequence

import numpy as np

from ..core.keys import Keys, uniform
from .base import Augmentor
from .sample import Array, Sample

Range = tuple[float, float]


def _range(name: str, bounds: float | Range) -> Range:
    pair = tuple(bounds) if isinstance(bounds, Sequence) else (bounds, bounds)
    if len(pair) != 2 or pair[0] > pair[1]:
        raise ValueError(f"{name} must be (low, high), but it is {bounds}.")
    return pair[0], pair[1]


def _between(bounds: Range, keys: Keys) -> Array:
    """One number for each image, shaped to broadcast over it."""
    values = bounds[0] + (bounds[1] - bounds[0]) * uniform(keys, 1)
    return values.astype(np.float32).reshape(-1, 1, 1, 1)


def _grey(images: Array) -> Array:
    if images.shape[3] != 3:
        return images.astype(np.float32)
    red, green, blue = (images[..., i : i + 1].astype(np.float32) for i in range(3))
    return np.asarray(0.299 * red + 0.587 * green + 0.114 * blue)


def _mean(values: Array, axes: tuple[int, ...]) -> Array:
    """Each image on its own, so that rounding does not depend on how many go together."""
    means = [image[None].mean(axes, np.float64, keepdims=True) for image in values]
    return np.concatenate(means).astype(np.float32)


def _require_rgb(augmentor: Augmentor, sample: Sample) -> None:
    if (channels := sample.images.shape[3]) != 3:
        name = type(augmentor).__name__
        raise ValueError(f"{name} needs RGB images, but these have {channels} channels.")


class Brightness(Augmentor):
    """Adds a number from [-delta, delta]."""

    def __init__(self, delta: float) -> None:
        self._range = -delta, delta

    def _run(self, sample: Sample, keys: Keys) -> Sample:
        return sample.painted(sample.images + _between(self._range, keys))


class BrightnessScale(Augmentor):
    """Multiplies by a number from `range`."""

    def __init__(self, range: Range) -> None:
        self._range = _range("range", range)

    def _run(self, sample: Sample, keys: Keys) -> Sample:
        return sample.painted(sample.images * _between(self._range, keys))


class Contrast(Augmentor):
    """Scales each pixel's distance from the image's mean grey by a number from `factor_range`."""

    def __init__(self, factor_range: Range) -> None:
        self._range = _range("factor_range", factor_range)

    def _run(self, sample: Sample, keys: Keys) -> Sample:
        factor, mean = _between(self._range, keys), _mean(_grey(sample.images), (1, 2, 3))
        return sample.painted(sample.images * factor + mean * (1 - factor))


class Saturation(Augmentor):
    """Scales each pixel's distance from its own grey by a number from [1 - alpha, 1 + alpha]."""

    def __init__(self, alpha: float = 0.4) -> None:
        self._range = 1 - alpha, 1 + alpha

    def _run(self, sample: Sample, keys: Keys) -> Sample:
        _require_rgb(self, sample)
        factor = _between(self._range, keys)
        return sample.painted(sample.images * factor + _grey(sample.images) * (1 - factor))


class Lighting(Augmentor):
    """AlexNet's colour noise: adds `eigvec @ (eigval * normal(0, std))` to every pixel.

    The defaults are ImageNet's principal components, for RGB values from 0 to 255.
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

    def _run(self, sample: Sample, keys: Keys) -> Sample:
        _require_rgb(self, sample)
        radius, angle = uniform(keys, 6).reshape(2, 3, -1)
        normal = np.sqrt(-2 * np.log1p(-radius)) * np.cos(2 * np.pi * angle)
        shift = (self._components[:, :, None] * normal).sum(axis=1).T.astype(np.float32)
        return sample.painted(sample.images + shift[:, None, None, :])


class Normalize(Augmentor):
    """`(image - mean) / std` in float32, with a number or one for each channel."""

    def __init__(self, mean: float | Sequence[float], std: float | Sequence[float]) -> None:
        self._mean, self._std = np.asarray(mean, np.float32), np.asarray(std, np.float32)
        if not (self._std > 0).all():
            raise ValueError(f"std must be above 0, but it is {std}.")

    def _run(self, sample: Sample, keys: Keys) -> Sample:
        channels = sample.images.shape[3]
        if {*self._mean.shape[-1:], *self._std.shape[-1:]} - {1, channels}:
            raise ValueError(f"Normalize needs one mean and std, or one for each of {channels}.")
        return sample.showing((sample.images.astype(np.float32) - self._mean) / self._std)


class MeanVarianceNormalize(Augmentor):
    """Gives each image, or without `all_channel` each of its channels, mean 0 and variance 1."""

    def __init__(self, all_channel: bool = True) -> None:
        self._axes = (1, 2, 3) if all_channel else (1, 2)

    def _run(self, sample: Sample, keys: Keys) -> Sample:
        centred = sample.images.astype(np.float32) - _mean(sample.images, self._axes)
        floor = sample.images[0].size ** -0.5  # keeps a flat image finite
        return sample.showing(centred / np.sqrt(_mean(centred**2, self._axes)).clip(min=floor))


class RandomCutout(Augmentor):
    """Paints one box inside each image with `fill`. Each side is a number or (least, most)."""

    def __init__(self, h_range: int | Range, w_range: int | Range, fill: float = 0) -> None:
        self._ranges, self._fill = (_range("h_range", h_range), _range("w_range", w_range)), fill

    def _run(self, sample: Sample, keys: Keys) -> Sample:
        draws = uniform(keys, 4).reshape(2, 2, -1, 1)
        inside = []
        for (least, most), side, (u, v) in zip(self._ranges, sample.shape, draws, strict=True):
            length = np.minimum(np.floor(least + u * (most - least + 1)), side)
            offsets = np.arange(side) - np.floor(v * (side - length + 1))
            inside.append((offsets >= 0) & (offsets < length))
        images = sample.images.copy()
        images[inside[0][:, :, None] & inside[1][:, None, :]] = self._fill
        return sample.showing(images)
