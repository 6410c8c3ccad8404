"""The stage that takes images and their annotations out of datapoints and augments them."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np

from ..core import datapoints
from ..core.chunk import Chunk
from ..core.datapoints import Field, listed
from ..core.flow import Stage, node_of
from ..core.keys import Indices, Keys, split_key
from ..core.node import Files, Node
from ..core.primitives import Transform
from ..core.values import as_array
from .augmentors.base import Augmentor, ImageAugmentor, as_augmentors, run_all, subkeys
from .augmentors.resampling import GoogleNetRandomCropAndResize
from .augmentors.stack import (
    Array,
    BoxFields,
    ImageStack,
    check_channels_last,
    parse_boxes,
    select_entries,
)
from .decoding import EncodedImage, open_image, open_mask

Columns = dict[Field, Any]
"""For each field, its value in each example: a stacked array or a list."""

HOW_TO_NAME = {
    "mask": 'masks=["mask"]',
    "points": 'points=["points"]',
    "boxes": 'boxes={"boxes": ["labels"]}',
}
_SCALARS = frozenset(np.dtype(code).type for code in "?bhilqBHILQefd")


class AugmentImageComponent(Stage):
    """Applies image augmentors to the image of each datapoint.

    Each image gets its own random choices. Images of the same shape are processed together, which
    is much quicker than one at a time and gives the same result. The stage may come before or after
    `BatchData`.

    Points are never clipped or dropped. If each box has its own keypoints, name that field both
    here and among the box's entries.

    Args:
        ds: The input dataflow.
        augmentors: The augmentors from `imgaug` to apply, in order.
        index: The field that holds the image: by default "image" in a dict, or 0 in a list or
            tuple. The image is an (H, W, C) or (H, W) array, a PIL image, the bytes of an image
            file, or Hugging Face's `{"bytes": ..., "path": ...}`.
        masks: Fields that hold arrays or files of the image's height and width, such as
            segmentation labels. They are flipped, cropped, resized and rotated with the image, but
            their values are never blended or recoloured.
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
        recipe = Recipe(as_augmentors(augmentors), index, masks, points, boxes, min_visible)
        if boxes and node.batched:
            raise ValueError(
                "Boxes must be augmented before batching, since their number changes. Put "
                "AugmentImageComponent first, and PaddedBatchData after it."
            )
        if index in (None, "image") and not node.batched:
            recipe.annotations = _fields_tied_to_pixels(node)
        apply = recipe.on_batches if node.batched else recipe.on_examples
        stock = not any(isinstance(each, ImageAugmentor) for each in recipe.augmentors)
        super().__init__(Transform(node, apply, random=True, vectorised=stock and not boxes))


def with_encoded_images(ds: Any) -> Node:
    """Returns the node of `ds`, which leaves the "image" field undecoded if its source can."""
    node = node_of(ds)
    if isinstance(ds, Stage) and node is ds._node and ds._encoded:
        return ds._encoded
    return node


def _fields_tied_to_pixels(node: Node) -> set[str]:
    """The fields that an image source ties to its pixels, unless a user's function came since."""
    if isinstance(origin := node.origin, Files):
        given = set(origin.fields or ())
        if origin.masks is not None:
            given.add("mask")
        return given & HOW_TO_NAME.keys()
    runs_user_code = isinstance(node, Transform) and node.runs_user_code
    return (
        set()
        if runs_user_code
        else {key for parent in node.parents for key in _fields_tied_to_pixels(parent)}
    )


class Recipe:
    """A list of augmentors, and the fields that they change. See `AugmentImageComponent`."""

    annotations: Collection[str] = ()  # keys of `HOW_TO_NAME` that must move with the image

    def __init__(
        self,
        augmentors: list[Augmentor],
        index: Field | None,
        masks: Sequence[Field],
        points: Sequence[Field],
        boxes: BoxFields | None,
        min_visible: float = 0,
    ) -> None:
        if boxes and not isinstance(boxes, Mapping):
            raise TypeError(
                "boxes must be a dict, so that labels can be dropped with their boxes: "
                f'boxes={{"boxes": ["labels"]}}, or {{"boxes": []}} without labels. Got {boxes!r}.'
            )
        if not 0 <= min_visible <= 1:
            raise ValueError(f"min_visible must be between 0 and 1, but it is {min_visible}.")
        self.augmentors, self.index, self.min_visible = augmentors, index, min_visible
        self.masks, self.points = listed(masks), listed(points)
        self.boxes = {key: listed(entries) for key, entries in (boxes or {}).items()}
        self.box_fields = [name for key, entries in self.boxes.items() for name in (key, *entries)]
        for name in self.box_fields:
            uses = [*self.box_fields, *self.masks].count(name)
            if uses > 1 or name in self.boxes.keys() & self.points:
                raise ValueError(
                    f"Field {name!r} is named twice in boxes, masks and points. Only a box's "
                    "keypoints may be in two. For instance masks, use one mask of instance ids, "
                    "and a field with each box's id."
                )

    def fields(self, point: Any) -> list[Field]:
        """Returns the fields of a datapoint that are changed, starting with the image's."""
        named = isinstance(point, Mapping)
        image = ("image" if named else 0) if self.index is None else self.index
        fields = [image, *self.masks, *self.points, *self.box_fields]
        for key in self.annotations:
            if named and key in point and key not in fields:
                raise ValueError(
                    f"The source gives {key!r}, which would no longer match the augmented image. "
                    f"Name it to AugmentImageComponent, as in {HOW_TO_NAME[key]}."
                )
        return fields

    def on_batches(self, chunk: Chunk, keys: Keys) -> Chunk:
        """Augments a chunk whose datapoints are batches. Each example gets its own random key."""
        batches = []
        for batch, key in zip(chunk.rows(), keys, strict=True):
            positions = np.arange(datapoints.batch_size(batch))
            done = self.on_examples(Chunk(positions, batch, True), split_key(int(key), positions))
            batches.append(done.data if done.stacked else datapoints.stack(done.data))
        return chunk.with_data(batches)

    def on_examples(self, chunk: Chunk, keys: Keys) -> Chunk:
        """Augments a chunk of examples: all at once if their shapes agree, else one at a time."""
        given = self._columns(chunk)
        if self._can_stack(given):
            parts = self._augment(given, keys)
        else:
            parts = []
            for i in range(len(chunk)):
                one = {key: column[i : i + 1] for key, column in given.items()}
                ((_, columns),) = self._augment(one, keys[[i]])
                parts.append((np.array([i]), columns))
        new = _joined(parts, len(chunk))
        if chunk.stacked and len(parts) == 1 and not self.boxes:
            arrays = {key: np.asarray(column) for key, column in new.items()}
            return chunk.with_data(datapoints.with_fields(chunk.data, arrays), stacked=True)
        if not chunk.stacked and (batch := _stacked_rows(chunk.data, new)) is not None:
            return chunk.with_data(batch, stacked=True)
        rows = [
            datapoints.with_fields(row, {key: column[i] for key, column in new.items()})
            for i, row in enumerate(chunk.rows())
        ]
        return chunk.with_data(rows)

    def _columns(self, chunk: Chunk) -> Columns:
        """The fields that are changed, starting with the image's."""
        if chunk.stacked:
            given = {key: datapoints.get_field(chunk.data, key) for key in self.fields(chunk.data)}
        else:
            names = self.fields(chunk.data[0])
            given = {key: [datapoints.get_field(row, key) for row in chunk.data] for key in names}
        image_key = next(iter(given))
        images = given[image_key] = _as_images(image_key, given[image_key])
        for key in self.masks:
            given[key] = _as_images(key, given[key], masks_of=images)
        return given

    def _can_stack(self, given: Columns) -> bool:
        image_key = next(iter(given))
        for key in (image_key, *self.masks):
            if isinstance(given[key], np.ndarray):
                continue
            is_encoded = [isinstance(image, EncodedImage) for image in given[key]]
            if any(is_encoded):
                return all(is_encoded) and self._header_crop() is not None
            if len({(image.shape, image.dtype) for image in given[key]}) > 1:
                return False
        return True

    def _header_crop(self) -> GoogleNetRandomCropAndResize | None:
        """The first augmentor, if it can choose its crop from a file's header and decode that."""
        first = self.augmentors[0] if self.augmentors else None
        if isinstance(first, GoogleNetRandomCropAndResize) and not (self.masks or self.points):
            return first
        return None

    def _augment(self, given: Columns, keys: Keys) -> list[tuple[Indices, Columns]]:
        """Augments examples that can be stacked. Returns a part for each shape that comes out."""
        image_key, every = next(iter(given)), np.arange(len(keys))
        images, is_flat, first = given[image_key], set(), 0
        if isinstance(images[0], EncodedImage) and (crop := self._header_crop()):
            boxes = self._parsed_boxes(given, [image.shape for image in images])
            stack, first = crop._run_encoded(images, boxes, subkeys(keys, 1)[0]), 1
        else:
            if isinstance(images[0], EncodedImage):
                given = {**given, image_key: [image.decode() for image in images]}
            planes = {key: _stacked(key, given[key]) for key in (image_key, *self.masks)}
            is_flat = {key for key, plane in planes.items() if plane.ndim == 3}
            stack = self._image_stack(planes, given)
        parts = []
        for indices, done in run_all(self.augmentors, [(every, stack)], keys, first):
            new: Columns = dict(zip(self.points, done.points, strict=True))
            for key, plane in zip(
                (image_key, *self.masks), (done.images, *done.masks), strict=True
            ):
                new[key] = plane[..., 0] if key in is_flat and plane.shape[3] == 1 else plane
            entries = {key: [given[key][i] for i in indices] for key in self.box_fields}
            parts.append((indices, new | self._kept_boxes(entries | new, done)))
        return parts

    def _image_stack(self, planes: dict[Field, Array], given: Columns) -> ImageStack:
        """`planes` has the stacked images and then each field of masks."""
        images, *masks = (x if x.ndim == 4 else x[..., None] for x in planes.values())
        shape = images.shape[1:3]
        if self.masks or self.points or self.boxes:
            check_channels_last("AugmentImageComponent", images.shape[1:])
        for key, mask in zip(self.masks, masks, strict=True):
            if mask.shape[1:3] != shape:
                raise ValueError(
                    f"The mask {key!r} is {mask.shape[1:3]}, but its image is {shape}."
                )
        points = [[_points(key, xy) for xy in given[key]] for key in self.points]
        return ImageStack(images, masks, points, self._parsed_boxes(given, [shape] * len(images)))

    def _parsed_boxes(self, given: Columns, shapes: list[tuple[int, int]]) -> list[list[Array]]:
        return [
            [parse_boxes(key, rows, shape) for rows, shape in zip(given[key], shapes, strict=True)]
            for key in self.boxes
        ]

    def _kept_boxes(self, columns: Columns, done: ImageStack) -> Columns:
        """Returns the boxes that are still visible, and their labels and other entries."""
        new: Columns = {}
        for (key, others), boxes in zip(self.boxes.items(), done.boxes, strict=True):
            # The margin keeps a box that only rounding has made overhang, as after a resize.
            keeps = [rows[:, 4] > max(0, self.min_visible - 1e-6) for rows in boxes]
            pairs = zip(boxes, keeps, strict=True)
            new[key] = [rows[keep, :4].astype(np.float32) for rows, keep in pairs]
            for other in others:
                entries = zip(columns[other], keeps, strict=True)
                new[other] = [select_entries(key, other, *pair) for pair in entries]
        return new


def _stacked_rows(rows: list[Any], new: Columns) -> dict[Field, Any] | None:
    """Stacks dicts around their `new` fields, so that batching need not copy the images again.

    Returns None unless the same datapoints could be taken out again: the new fields must be stacks,
    and each other field NumPy numbers of one type, as the labels of an image folder are.
    """
    if not all(type(row) is dict and row.keys() == rows[0].keys() for row in rows):
        return None
    others = {key: [row[key] for row in rows] for key in rows[0] if key not in new}
    kinds = [set(map(type, column)) for column in others.values()]
    if not all(len(kind) == 1 and kind.pop() in _SCALARS for kind in kinds):
        return None
    if not all(isinstance(column, np.ndarray) for column in new.values()):
        return None
    return {key: new[key] if key in new else np.array(others[key]) for key in rows[0]}


def _as_images(key: Field, column: Any, masks_of: Any = None) -> Any:
    """A field of images or masks as one array, or as a list of arrays and of unread files."""
    if isinstance(column, np.ndarray) and column.dtype != object and column.ndim > 1:
        return column
    if isinstance(column, Mapping):  # batching has made a column of each key
        column = datapoints.unstack(column, datapoints.batch_size(column))
    if masks_of is not None:
        pairs = zip(column, masks_of, strict=True)
        return [as_array((key,), open_mask(key, x, image), picture=False) for x, image in pairs]
    images = [open_image(key, image) for image in column]
    return [x if isinstance(x, EncodedImage) else as_array((key,), x, picture=True) for x in images]


def _stacked(key: Field, column: Any) -> Array:
    if isinstance(column, list):
        column = column[0][None] if len(column) == 1 else np.stack(column)
    if column.ndim not in (3, 4):
        raise ValueError(
            f"Field {key!r} must be an image of shape (H, W, C) or (H, W), but it has shape "
            f"{column.shape[1:]}. Reshape it, or name the image's field with index=."
        )
    return np.asarray(as_array((key,), column))


def _joined(parts: list[tuple[Indices, Columns]], count: int) -> Columns:
    """The columns of all `count` examples, in order. Those of several parts are lists."""
    if len(parts) == 1:
        return parts[0][1]
    joined: Columns = {key: [None] * count for key in parts[0][1]}
    for indices, columns in parts:
        for key, column in columns.items():
            for index, value in zip(indices, column, strict=True):
                joined[key][index] = value
    return joined


def _points(key: Field, given: Any) -> Array:
    xy: Array = as_array((key,), given)
    xy = xy.astype(xy.dtype if xy.dtype.kind == "f" else np.float32)
    if xy.size and xy.shape[-1:] != (2,):
        raise ValueError(f"Field {key!r} must hold (x, y) rows, but it has shape {xy.shape}.")
    return xy if xy.shape[-1:] == (2,) else xy.reshape(0, 2)
