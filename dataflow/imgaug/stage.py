"""The stage that runs augmentors on the images of a dataflow."""

from collections.abc import Sequence
from typing import Any

from ..base import Stage, node_of
from ..core.datapoints import Field
from ..core.node import Node
from ..core.origins import Files
from ..core.primitives import Transform
from .base import Augmentor, ImageAugmentor, as_list
from .boxes import BoxFields
from .recipe import HOW_TO_NAME, Recipe


class AugmentImageComponent(Stage):
    """Applies image augmentors to the image of each datapoint.

    Each image gets its own random choices. Images of the same shape are processed together, which
    is much quicker than one at a time and gives the same result. The stage may come before or after
    `BatchData`.

    Args:
        ds: The input dataflow.
        augmentors: The augmentors from `imgaug` to apply, in order.
        index: The field that holds the image: by default "image" in a dict, or 0 in a list or
            tuple. The image is an (H, W, C) or (H, W) array, a PIL image, or the bytes of an image
            file.
        masks: Fields that hold arrays of the image's height and width, such as segmentation labels.
            They are flipped, cropped, resized and rotated with the image, but their values are
            never blended or recoloured.
        points: Fields that hold (x, y) rows, such as keypoints, to move with the image. They come
            out as floats. Pixel [i, j] covers x from j to j + 1 and y from i to i + 1, so the
            centre of the top left pixel is (0.5, 0.5).
        boxes: Maps a field of (x1, y1, x2, y2) rows, in pixels, to the fields that have an entry
            for each box, as in `{"boxes": ["labels"]}`. Boxes come out as float32, clipped to the
            image. Those with no area left are dropped, and so are their entries. After a rotation,
            a box is the upright one that encloses it. With boxes, augment before batching.
        min_visible: Also drops a box if less than this share of its area, from 0 to 1, is left.

    Examples:
        >>> import numpy as np
        >>> from flowtrain.dataflow import AugmentImageComponent, imgaug
        >>> image, mask = np.array([[10, 20, 30]], np.uint8), np.array([[1, 0, 0]])
        >>> ds = [{"image": image, "mask": mask, "nose": [[0.5, 0.5]]}]
        >>> flip = imgaug.Flip(horiz=True, prob=1)
        >>> (point,) = AugmentImageComponent(ds, [flip], masks=["mask"], points=["nose"])
        >>> point["image"].tolist(), point["mask"].tolist(), point["nose"].tolist()
        ([[30, 20, 10]], [[0, 0, 1]], [[2.5, 0.5]])
    """

    def __init__(
        self,
        ds: Any,
        augmentors: Sequence[Augmentor],
        index: Field | None = None,
        *,
        masks: Sequence[Field] = (),
        points: Sequence[Field] = (),
        boxes: BoxFields | None = None,
        min_visible: float = 0,
    ) -> None:
        node = with_encoded_images(ds) if index in (None, "image") else node_of(ds)
        recipe = Recipe(as_list(augmentors), index, masks, points, boxes, min_visible)
        if boxes and node.batched:
            raise ValueError(
                "Boxes must be augmented before batching, since their number changes. Put "
                "AugmentImageComponent first, and PaddedBatchData after it."
            )
        if index in (None, "image") and not node.batched:
            recipe.annotations = _annotations(node)
        apply = recipe.on_batches if node.batched else recipe.on_examples
        stock = not any(isinstance(each, ImageAugmentor) for each in recipe.augmentors)
        super().__init__(Transform(node, apply, random=True, vectorised=stock and not boxes))


def with_encoded_images(ds: Any) -> Node:
    """Returns the node of `ds`, which leaves the "image" field undecoded if its source can."""
    node = node_of(ds)
    return ds._encoded or node if isinstance(ds, Stage) and node is ds._node else node


def _annotations(node: Node) -> set[str]:
    """The fields that an image source ties to its pixels, unless a user's function came since."""
    if isinstance(origin := node.origin, Files):
        given = {*(origin.fields or ()), *["mask"] * (origin.masks is not None)}
        return given & HOW_TO_NAME.keys()
    by_user = isinstance(node, Transform) and node.by_user
    return set() if by_user else {key for parent in node.parents for key in _annotations(parent)}
