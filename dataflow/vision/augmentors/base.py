"""The base classes of augmentors, and the augmentors that combine others."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from flowtrain._util import checks

from ...core.keys import Keys, generator, split_key, uniform
from ...core.values import as_array
from .stack import (
    Array,
    ImageStack,
    Parts,
    check_channels_last,
    merge_alike,
    move_boxes_by_corners,
    split_by,
)


class Augmentor:
    """The base class of the built-in augmentors, which process many images in one call.

    The result for example i must depend only on that example and on `keys[i]`, its random key.
    Otherwise the data would change with how the examples happen to be grouped.

    A subclass defines `_run`, or `_run_parts` if images of one shape may come out in several.
    """

    _needs_channels_last = True  # False if it treats all axes alike, or leaves that to others

    def _run(self, stack: ImageStack, keys: Keys) -> ImageStack:
        raise NotImplementedError

    def _run_checked(self, parts: Parts, keys: Keys) -> Parts:
        if self._needs_channels_last:
            for _, stack in parts:
                check_channels_last(type(self).__name__, stack.images.shape[1:])
        return self._run_parts(parts, keys)

    def _run_parts(self, parts: Parts, keys: Keys) -> Parts:
        return [(indices, self._run(stack, keys[indices])) for indices, stack in parts]


def subkeys(keys: Keys, count: int) -> Keys:
    """Derives independent random keys for `count` augmentors, as a (count, len(keys)) array."""
    # `uniform` derives its draws from the same keys with counters 0, 1, ..., so start far above.
    return split_key(keys, np.arange(1 << 32, (1 << 32) + count)[:, None])


def run_all(augmentors: Sequence[Augmentor], parts: Parts, keys: Keys, first: int = 0) -> Parts:
    """Applies the augmentors in order, starting at index `first`."""
    own_keys = subkeys(keys, len(augmentors))
    for number in range(first, len(augmentors)):
        parts = augmentors[number]._run_checked(parts, own_keys[number])
    return parts


def as_augmentors(augmentors: Augmentor | Sequence[Augmentor]) -> list[Augmentor]:
    listed = list(augmentors) if isinstance(augmentors, Sequence) else [augmentors]
    for augmentor in listed:
        if not isinstance(augmentor, Augmentor):
            raise TypeError(
                f"Expected an augmentor such as imgaug.Flip(horiz=True), but got {augmentor!r}. "
                "Wrap a function in imgaug.MapImage, or subclass imgaug.ImageAugmentor."
            )
    return listed


def probability(value: float) -> float:
    if not 0 <= value <= 1:
        raise ValueError(f"prob must be between 0 and 1, but it is {value}.")
    return value


class ImageAugmentor(Augmentor):
    """The base class for writing your own augmentor, which handles one image at a time.

    Make the random choices in `draw` and use them in `apply`. The two are separate so that an
    image, its masks and its points can all be changed in the same way. Only `apply` is required. An
    augmentor that moves pixels should also define `apply_mask` and `apply_points`. Boxes then
    follow their corners.

    Examples:
        >>> import numpy as np
        >>> from flowtrain.dataflow import AugmentImageComponent, imgaug
        >>> class Solarize(imgaug.ImageAugmentor):
        ...     def draw(self, image, rng):
        ...         return rng.integers(100, 200)
        ...
        ...     def apply(self, image, threshold):
        ...         return np.where(image >= threshold, 255 - image, image)
        >>> ds = [{"image": np.array([[0, 50, 250]], np.uint8)}]
        >>> (point,) = AugmentImageComponent(ds, [Solarize()])
        >>> point["image"].tolist()
        [[0, 50, 5]]
    """

    _needs_channels_last = False

    def draw(self, image: Array, rng: np.random.Generator) -> Any:
        """Makes the random choices for one image. By default there are none.

        Args:
            image: The (H, W, C) image. An (H, W) image arrives as (H, W, 1).
            rng: This image's random generator. Use no other, or runs cannot be reproduced.

        Returns:
            Any value. It is passed as `drawn` to `apply` and the other `apply_` methods.
        """
        return None

    def apply(self, image: Array, drawn: Any) -> Array:
        """Returns the augmented image.

        Args:
            image: The (H, W, C) image.
            drawn: What `draw` returned for this image.
        """
        raise NotImplementedError(f"{type(self).__name__} must define apply(self, image, drawn).")

    def apply_mask(self, mask: Array, drawn: Any) -> Array:
        """Returns the mask, moved as the image was. By default it is unchanged.

        Args:
            mask: An (H, W, C) array. Its values are labels, so do not interpolate between them.
            drawn: What `draw` returned for the mask's image.
        """
        return mask

    def apply_points(self, points: Array, drawn: Any) -> Array:
        """Returns the points, moved as the image was. By default they are unchanged.

        Args:
            points: A float array of (x, y) rows, in pixels from the image's top left corner.
            drawn: What `draw` returned for the points' image.
        """
        return points

    def apply_boxes(self, boxes: Array, drawn: Any) -> Array:
        """Returns the boxes, moved as the image was. By default they enclose their moved corners.

        Define it if `apply_points` does not suit corners, as when it swaps left and right joints.
        Return every row: boxes are clipped, and dropped with their labels, afterwards.

        Args:
            boxes: A float array of (x1, y1, x2, y2) rows.
            drawn: What `draw` returned for the boxes' image.
        """
        return move_boxes_by_corners(boxes, lambda xy: np.asarray(self.apply_points(xy, drawn)))

    def _defines(self, method: str) -> bool:
        return getattr(type(self), method) is not getattr(ImageAugmentor, method)

    def _moved_boxes(self, boxes: Array, drawn: Any) -> Array:
        new = np.asarray(self.apply_boxes(boxes.copy(), drawn), np.float64)
        if new.shape != boxes.shape:
            raise ValueError(
                f"{type(self).__name__} turned boxes of shape {boxes.shape} into {new.shape}. "
                "Return every row, so that they stay aligned with their labels."
            )
        return move_boxes_by_corners(new, lambda xy: xy)  # puts the corners in order

    def _run_parts(self, parts: Parts, keys: Keys) -> Parts:
        singles = split_by(np.arange(len(keys)), parts)
        return merge_alike([(indices, self._run_one(one, keys[i])) for i, indices, one in singles])

    def _run_one(self, one: ImageStack, key: np.uint64) -> ImageStack:
        drawn = self.draw(one.images[0], generator(key))

        def pixels(array: Array, is_mask: bool) -> Array:
            apply = self.apply_mask if is_mask else self.apply
            if (result := apply(array[0], drawn)) is None:
                raise TypeError(f"{type(self).__name__} returned None. Return the new image.")
            new: Array = as_array(("image",), result, picture=not is_mask)
            return np.atleast_3d(new)[None]

        done = one.moved(
            pixels,
            lambda _, xy: np.asarray(self.apply_points(xy.copy(), drawn)),
            lambda _, boxes: self._moved_boxes(boxes, drawn),
        )
        moves_pixels = done.shape != one.shape or self._defines("apply_mask")
        moves_boxes = self._defines("apply_points") or self._defines("apply_boxes")
        if one.boxes and moves_pixels and not moves_boxes:
            raise ValueError(
                f"{type(self).__name__} moves pixels, but would leave the boxes where they "
                "were. Define apply_points or apply_boxes in a subclass of ImageAugmentor."
            )
        if one.points and moves_pixels and not self._defines("apply_points"):
            raise ValueError(
                f"{type(self).__name__} moves pixels, but would leave the points where they "
                "were. Define apply_points in a subclass of ImageAugmentor."
            )
        return done


class MapImage(ImageAugmentor):
    """Applies a function to each image. Masks, points and boxes stay as they are.

    For a change that is random or that moves pixels, subclass `ImageAugmentor` instead.

    Args:
        fn: Takes one (H, W, C) image and returns the new image.

    Examples:
        >>> import numpy as np
        >>> from flowtrain.dataflow import AugmentImageComponent, imgaug
        >>> ds = [{"image": np.array([[0, 100, 255]], np.uint8)}]
        >>> (point,) = AugmentImageComponent(ds, [imgaug.MapImage(lambda image: 255 - image)])
        >>> point["image"].tolist()
        [[255, 155, 0]]
    """

    def __init__(self, fn: Callable[[Array], Array]) -> None:
        checks.function("MapImage's fn", fn)
        self._fn = fn

    def apply(self, image: Array, drawn: Any) -> Array:
        """Returns `fn(image)`.

        Args:
            image: The (H, W, C) image.
            drawn: Unused, since this augmentor makes no random choices.
        """
        return self._fn(image)


class RandomApplyAug(Augmentor):
    """Applies an augmentor to a random fraction of the images, and leaves the others unchanged.

    Args:
        aug: An augmentor, or a list of augmentors that are applied all together or not at all.
        prob: The probability, from 0 to 1, that an image is augmented.

    Examples:
        >>> import numpy as np
        >>> from flowtrain.dataflow import AugmentImageComponent, imgaug
        >>> ds = [{"image": np.ones((1, 1), np.uint8)}] * 1000
        >>> erase = imgaug.RandomApplyAug(imgaug.RandomCutout(1, 1), prob=0.25)
        >>> sum(point["image"].item() == 0 for point in AugmentImageComponent(ds, [erase]))
        256
    """

    _needs_channels_last = False

    def __init__(self, aug: Augmentor | Sequence[Augmentor], prob: float) -> None:
        self._augmentors, self._prob = as_augmentors(aug), probability(prob)

    def _run_parts(self, parts: Parts, keys: Keys) -> Parts:
        done: Parts = []
        for is_chosen, indices, stack in split_by(uniform(keys, 1)[0] < self._prob, parts):
            done += run_all(self._augmentors if is_chosen else [], [(indices, stack)], keys)
        return merge_alike(done)


class RandomOrderAug(Augmentor):
    """Applies all the given augmentors, in a random order for each image.

    It is typically used for colour jitter, where the result depends on the order.

    Args:
        augs: The augmentors.

    Examples:
        >>> import numpy as np
        >>> from flowtrain.dataflow import AugmentImageComponent, imgaug
        >>> add, double = imgaug.MapImage(lambda x: x + 1), imgaug.MapImage(lambda x: x * 2)
        >>> ds = [{"image": np.array([[10]], np.uint8)}] * 20
        >>> ds = AugmentImageComponent(ds, [imgaug.RandomOrderAug([add, double])])
        >>> sorted({point["image"].item() for point in ds})  # 10 * 2 + 1 and (10 + 1) * 2
        [21, 22]
    """

    _needs_channels_last = False

    def __init__(self, augs: Sequence[Augmentor]) -> None:
        self._augmentors = as_augmentors(augs)

    def _run_parts(self, parts: Parts, keys: Keys) -> Parts:
        own_keys = subkeys(keys, len(self._augmentors))
        for turn in np.argsort(uniform(keys, len(self._augmentors)), axis=0):
            done: Parts = []
            for number, indices, stack in split_by(turn, parts):
                done += self._augmentors[number]._run_checked([(indices, stack)], own_keys[number])
            parts = merge_alike(done)
        return parts
