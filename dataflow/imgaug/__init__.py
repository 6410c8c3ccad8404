"""Image augmentors, for `AugmentImageComponent`."""

from .base import ImageAugmentor, MapImage, RandomApplyAug, RandomOrderAug
from .colour import (
    Brightness,
    BrightnessScale,
    Contrast,
    Lighting,
    MeanVarianceNormalize,
    Normalize,
    RandomCutout,
    Saturation,
)
from .geometry import CenterCrop, CenterPaste, Flip, RandomCrop
from .resampling import GoogleNetRandomCropAndResize, Resize, ResizeShortestEdge, Rotation

__all__ = [
    "Brightness",
    "BrightnessScale",
    "CenterCrop",
    "CenterPaste",
    "Contrast",
    "Flip",
    "GoogleNetRandomCropAndResize",
    "ImageAugmentor",
    "Lighting",
    "MapImage",
    "MeanVarianceNormalize",
    "Normalize",
    "RandomApplyAug",
    "RandomCrop",
    "RandomCutout",
    "RandomOrderAug",
    "Resize",
    "ResizeShortestEdge",
    "Rotation",
    "Saturation",
]
