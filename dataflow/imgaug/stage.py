"""The stage that runs augmentors on the images of a dataflow."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from ..base import Stage, node_of
from ..core import datapoints
from ..core.chunk import Chunk
from ..core.datapoints import Field
from ..core.decoding import EncodedImage
from ..core.keys import Keys, spread
from ..core.primitives import Transform
from ..core.values import as_array
from .base import Augmentor, ImageAugmentor, as_list, run_all, subkeys
from .resampling import GoogleNetRandomCropAndResize
from .sample import Array, Ragged, Sample

Columns = dict[Field, Any]
"""For each field, its value in each example: a stacked array or a list."""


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
    ) -> None:
        node = node_of(ds)
        if isinstance(ds, Stage) and node is ds._node and index in (None, "image"):
            node = ds._encoded or node
        recipe = _Recipe(as_list(augmentors), index, _listed(masks), _listed(points))
        apply = recipe.on_batches if node.batched else recipe.on_examples
        stock = not any(isinstance(each, ImageAugmentor) for each in recipe.augmentors)
        super().__init__(Transform(node, apply, random=True, vectorised=stock))


def _listed(keys: Field | Sequence[Field]) -> list[Field]:
    return [keys] if isinstance(keys, str | int) else list(keys)


class _Recipe:
    """Takes the image, masks and points out of datapoints, augments them and puts them back."""

    def __init__(
        self,
        augmentors: list[Augmentor],
        index: Field | None,
        masks: list[Field],
        points: list[Field],
    ) -> None:
        self.augmentors, self.index, self.masks, self.points = augmentors, index, masks, points

    def _fields(self, point: Any) -> list[Field]:
        default = "image" if isinstance(point, Mapping) else 0
        return [default if self.index is None else self.index, *self.masks, *self.points]

    def on_batches(self, chunk: Chunk, keys: Keys) -> Chunk:
        """Augments a chunk whose datapoints are batches. Each example gets its own random key."""
        batches = []
        for batch, key in zip(chunk.rows(), keys, strict=True):
            positions = np.arange(datapoints.batch_size(batch))
            done = self.on_examples(Chunk(positions, batch, True), spread(int(key), positions))
            batches.append(done.data if done.stacked else datapoints.stack(done.data))
        return chunk.holding(batches)

    def on_examples(self, chunk: Chunk, keys: Keys) -> Chunk:
        """Augments a chunk of examples: all at once if their shapes agree, else one at a time."""
        if chunk.stacked:
            given = {key: datapoints.get_field(chunk.data, key) for key in self._fields(chunk.data)}
        else:
            names = self._fields(chunk.data[0])
            given = {key: [datapoints.get_field(row, key) for row in chunk.data] for key in names}
        try:
            new = self._augment(given, keys)
            if chunk.stacked:
                arrays = {key: np.asarray(column) for key, column in new.items()}
                return chunk.holding(datapoints.with_fields(chunk.data, arrays), stacked=True)
        except Ragged:
            singles = [
                self._augment({key: column[i : i + 1] for key, column in given.items()}, keys[[i]])
                for i in range(len(chunk))
            ]
            new = {key: [single[key][0] for single in singles] for key in given}
        rows = [
            datapoints.with_fields(row, {key: column[i] for key, column in new.items()})
            for i, row in enumerate(chunk.rows())
        ]
        return chunk.holding(rows)

    def _augment(self, given: Columns, keys: Keys) -> Columns:
        image_key = next(iter(given))
        images = given[image_key]
        if not isinstance(images, np.ndarray) or images.ndim == 1:
            images = [_opened(image_key, image) for image in images]
            if len({isinstance(image, EncodedImage) for image in images}) > 1:
                raise Ragged
        if isinstance(images[0], EncodedImage):
            crop = self.augmentors[0] if self.augmentors else None
            if isinstance(crop, GoogleNetRandomCropAndResize) and len(given) == 1:
                sample = crop._run_encoded(images, subkeys(keys, 0))
                return {image_key: run_all(self.augmentors, sample, keys, first=1).images}
            if len(images) > 1:
                raise Ragged
            images = images[0].decode()[None]
        planes = {image_key: images, **{key: given[key] for key in self.masks}}
        stacks = {key: _stacked(key, column, key == image_key) for key, column in planes.items()}
        image, *masks = (s if s.ndim == 4 else s[..., None] for s in stacks.values())
        for key, mask in zip(self.masks, masks, strict=True):
            if mask.shape[1:3] != image.shape[1:3]:
                raise ValueError(
                    f"The mask {key!r} is {mask.shape[1:3]}, but its image is {image.shape[1:3]}."
                )
        points = [[_points(key, xy) for xy in given[key]] for key in self.points]
        done = run_all(self.augmentors, Sample(image, masks, points), keys)
        new: Columns = dict(zip(self.points, done.points, strict=True))
        for (key, stack), result in zip(stacks.items(), [done.images, *done.masks], strict=True):
            new[key] = result[..., 0] if stack.ndim == 3 and result.shape[3] == 1 else result
        return new


def _opened(key: Field, image: Any) -> Any:
    is_file = isinstance(image, bytes | bytearray)
    return EncodedImage(bytes(image), f"in field {key!r}") if is_file else image


def _stacked(key: Field, column: Any, picture: bool) -> Array:
    if not isinstance(column, np.ndarray) or column.dtype == object:
        column = [as_array((key,), image, picture) for image in column]
        if len({(image.shape, image.dtype) for image in column}) > 1:
            raise Ragged
        column = column[0][None] if len(column) == 1 else np.stack(column)
    if column.ndim not in (3, 4):
        raise ValueError(
            f"Field {key!r} must be an image of shape (H, W, C) or (H, W), but it has shape "
            f"{column.shape[1:]}. Reshape it, or name the image's field with index=."
        )
    return np.asarray(as_array((key,), column))


def _points(key: Field, given: Any) -> Array:
    xy: Array = as_array((key,), given)
    xy = xy.astype(xy.dtype if xy.dtype.kind == "f" else np.float32)
    if xy.size and xy.shape[-1:] != (2,):
        raise ValueError(f"Field {key!r} must hold (x, y) rows, but it has shape {xy.shape}.")
    return xy if xy.size else xy.reshape(0, 2)
