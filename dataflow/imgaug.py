"""Image augmentors. Pass a list of them to `AugmentImageComponent` to apply them to a dataflow.

Images are (H, W, C) or (H, W) arrays. Each image gets its own random choices, which depend only on
the seed, the pass and the image's position. Augmentors that resize or rotate need the `images`
extra.

Examples:
    >>> import numpy as np
    >>> from flowtrain.dataflow import AugmentImageComponent, imgaug
    >>> recipe = [imgaug.CenterPaste(40), imgaug.RandomCrop(32), imgaug.Flip(horiz=True)]
    >>> (point,) = AugmentImageComponent([{"image": np.ones((32, 32, 3), np.uint8)}], recipe)
    >>> point["image"].shape
    (32, 32, 3)
"""

from .vision.augmentors.base import ImageAugmentor, MapImage, RandomApplyAug, RandomOrderAug
from .vision.augmentors.colour import (
    Brightness,
    BrightnessScale,
    Contrast,
    Lighting,
    MeanVarianceNormalize,
    Normalize,
    RandomCutout,
    Saturation,
)
from .vision.augmentors.geometry import CenterCrop, CenterPaste, Flip, PadToSize, RandomCrop
from .vision.augmentors.randaugment import RandAugment
from .vision.augmentors.resampling import (
    GoogleNetRandomCropAndResize,
    Resize,
    ResizeShortestEdge,
    Rotation,
)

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
    "PadToSize",
    "RandAugment",
    "RandomApplyAug",
    "RandomCrop",
    "RandomCutout",
    "RandomOrderAug",
    "Resize",
    "ResizeShortestEdge",
    "Rotation",
    "Saturation",
]
