"""The augmentor protocol, users' augmentors, and augmentors made of others."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from flowtrain._util import checks

from ..core.keys import Indices, Keys, generator, spread, uniform
from .sample import Array, Sample, merge


class Augmentor:
    """Changes a whole sample. What happens to example i depends on `keys[i]` and on it alone."""

    def _run(self, sample: Sample, keys: Keys) -> Sample:
        raise NotImplementedError


def subkeys(keys: Keys, number: int) -> Keys:
    # Past the counters that `uniform` uses on the same keys.
    return spread(keys, np.array([(1 << 32) + number]))


def run_all(augmentors: Sequence[Augmentor], sample: Sample, keys: Keys, first: int = 0) -> Sample:
    for number in range(first, len(augmentors)):
        sample = augmentors[number]._run(sample, subkeys(keys, number))
    return sample


def as_list(augmentors: Augmentor | Sequence[Augmentor]) -> list[Augmentor]:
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


def _by_group(groups: Array, run: Callable[[int, Indices], Sample]) -> Sample:
    members = {group: np.flatnonzero(groups == group) for group in np.unique(groups).tolist()}
    return merge([(indices, run(group, indices)) for group, indices in members.items()])


class ImageAugmentor(Augmentor):
    """The base of users' augmentors: one `draw` is shared by an image, its masks and its points.

    Define `apply`. One that moves pixels also defines `apply_mask` and `apply_points`.
    """

    def draw(self, image: Array, rng: np.random.Generator) -> Any:
        """Makes the random choices for one (H, W, C) image."""
        return None

    def apply(self, image: Array, drawn: Any) -> Array:
        """Returns the new image."""
        raise NotImplementedError(f"{type(self).__name__} must define apply(self, image, drawn).")

    def apply_mask(self, mask: Array, drawn: Any) -> Array:
        """Returns the new mask, whose values must not be blended."""
        return mask

    def apply_points(self, points: Array, drawn: Any) -> Array:
        """Returns the new (x, y) rows."""
        return points

    def _run(self, sample: Sample, keys: Keys) -> Sample:
        def run(index: int, indices: Indices) -> Sample:
            one = sample.take(indices)
            drawn = self.draw(one.images[0], generator(keys[index]))

            def pixels(array: Array, is_mask: bool) -> Array:
                apply = self.apply_mask if is_mask else self.apply
                if (result := apply(array[0], drawn)) is None:
                    raise TypeError(f"{type(self).__name__} returned None. Return the new image.")
                return np.atleast_3d(result)[None]

            return one.moved(pixels, lambda _, xy: np.asarray(self.apply_points(xy.copy(), drawn)))

        return _by_group(np.arange(len(sample)), run)


class MapImage(ImageAugmentor):
    """Applies `fn(image)`. Masks and points stay as they are."""

    def __init__(self, fn: Callable[[Array], Array]) -> None:
        checks.function("MapImage's fn", fn)
        self._fn = fn

    def apply(self, image: Array, drawn: Any) -> Array:
        return self._fn(image)


class RandomApplyAug(Augmentor):
    """Applies an augmentor, or a list of them, to each image with probability `prob`."""

    def __init__(self, aug: Augmentor | Sequence[Augmentor], prob: float) -> None:
        self._augmentors, self._prob = as_list(aug), probability(prob)

    def _run(self, sample: Sample, keys: Keys) -> Sample:
        def run(chosen: int, indices: Indices) -> Sample:
            return run_all(self._augmentors if chosen else [], sample.take(indices), keys[indices])

        return _by_group(uniform(keys, 1)[0] < self._prob, run)


class RandomOrderAug(Augmentor):
    """Applies all the augmentors, in an order drawn for each image."""

    def __init__(self, augs: Sequence[Augmentor]) -> None:
        self._augmentors = as_list(augs)

    def _run(self, sample: Sample, keys: Keys) -> Sample:
        def run(number: int, indices: Indices) -> Sample:
            part = sample.take(indices)
            return self._augmentors[number]._run(part, subkeys(keys[indices], number))

        for turn in np.argsort(uniform(keys, len(self._augmentors)), axis=0):
            sample = _by_group(turn, run)
        return sample
