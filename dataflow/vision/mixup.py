"""Mixup and CutMix: stages that blend the examples of a batch, and their labels."""

import math
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from flowtrain._util import checks

from ..core import datapoints
from ..core.chunk import Chunk, Cursor
from ..core.datapoints import Field, Part
from ..core.flow import Stage, node_of
from ..core.keys import Indices, generator, split_key
from ..core.node import Context, InPlace, Node
from ..core.values import as_array, field_name
from .augmentors.base import probability
from .augmentors.stack import check_channels_last

Array = NDArray[Any]


class _Mixer:
    """Mixes examples 0 and 1 of a batch with each other, then 2 and 3, and so on.

    With neighbours as partners, a host needs only its own part of the batch. Partners share their
    draws, so each gives the other as much as it takes, and no example is lost or doubled.

    `blend(images, partners, weights, places)` returns the mixed images, and the share that each
    kept of itself. `weights` are the drawn shares, and `places` two uniform draws for each image.
    """

    def __init__(
        self,
        blend: Callable[[Array, Indices, Array, Array], tuple[Array, Array]],
        num_classes: int,
        alpha: float,
        prob: float,
        smoothing: float,
        index: Field | None,
        label: Field | None,
    ) -> None:
        self.classes = checks.whole_number("num_classes", num_classes, minimum=2)
        if not (alpha > 0 and 0 <= smoothing < 1):
            raise ValueError(
                f"Expected alpha above 0 and smoothing from 0 to below 1, but got {alpha} and "
                f"{smoothing}. To turn the mixing off, set prob=0."
            )
        self.alpha, self.prob, self.smoothing = alpha, probability(prob), smoothing
        self.blend, self.index, self.label = blend, index, label

    def __call__(self, given: Any, key: int, part_number: int) -> Any:
        batch = given.batch if isinstance(given, Part) else given
        count, total = datapoints.batch_size(batch), datapoints.batch_size(given)
        index, label = ("image", "label") if isinstance(batch, Mapping) else (0, 1)
        index = index if self.index is None else self.index
        label = label if self.label is None else self.label
        images = as_array((index,), datapoints.get_field(batch, index))
        labels = self._soft_labels(label, as_array((label,), datapoints.get_field(batch, label)))
        _check_no_masks(batch, index)

        # Draw for the whole batch, so that a part gets the same numbers on any number of hosts.
        rng, first = generator(key), part_number * count if count < total else 0
        pairs = (total + 1) // 2
        draws = np.column_stack([rng.beta(self.alpha, self.alpha, pairs), rng.random((pairs, 3))])
        draws = draws[np.arange(first, first + count) // 2]
        weights = np.where(draws[:, 1] < self.prob, draws[:, 0], 1)
        partners = np.arange(count) ^ 1
        partners[partners == count] = 0  # the odd one out

        images, weights = self.blend(images, partners, weights, draws[:, 2:])
        labels = weights[:, None] * labels + (1 - weights[:, None]) * labels[partners]
        labels = labels * (1 - self.smoothing) + self.smoothing / self.classes
        mixed = datapoints.with_fields(batch, {index: images, label: labels.astype(np.float32)})
        return Part(mixed, total) if isinstance(given, Part) else mixed

    def _soft_labels(self, name: Field, labels: Array) -> Array:
        if labels.shape[1:] == (self.classes,) and labels.dtype.kind in "biuf":
            return labels
        if labels.ndim != 1 or labels.dtype.kind not in "biu":
            raise ValueError(
                f"Field {name!r} must hold an integer for each example, or a row of "
                f"{self.classes} probabilities, but it is {labels.dtype} of shape {labels.shape}."
            )
        if len(wrong := labels[(labels < 0) | (labels >= self.classes)]):
            raise ValueError(
                f"Field {name!r} has the label {wrong[0]}, but with num_classes={self.classes} "
                f"labels go from 0 to {self.classes - 1}."
            )
        return np.asarray(labels[:, None] == np.arange(self.classes))


def _check_no_masks(batch: Any, index: Field) -> None:
    for path, value in datapoints.fields(batch).items():
        if path != (index,) and getattr(value, "ndim", 0) > 2:
            raise ValueError(
                f"Mixing changes only the image and its label, so {field_name(path)} of "
                f"shape {value.shape} would no longer match them. Drop it with SelectComponent."
            )


def _blend(images: Array, partners: Indices, weights: Array, places: Array) -> tuple[Array, Array]:
    result, precise = np.empty_like(images), np.result_type(images.dtype, np.float32)
    # One image at a time, so that the floats stay in the CPU's cache.
    for i, (partner, weight) in enumerate(zip(partners, weights.astype(precise), strict=True)):
        mixed = images[i] * weight + images[partner] * (1 - weight)
        result[i] = np.rint(mixed) if images.dtype.kind in "biu" else mixed
    return result, weights


def _paste(images: Array, partners: Indices, weights: Array, places: Array) -> tuple[Array, Array]:
    if images.ndim not in (3, 4):
        raise ValueError(
            f"CutMix needs a batch of images, (N, H, W, C) or (N, H, W), not {images.shape}."
        )
    check_channels_last("CutMix", images.shape[1:])
    size = np.array(images.shape[1:3])
    centres, halves = places * size, np.sqrt(1 - weights)[:, None] * size / 2
    starts, ends = np.rint([centres - halves, centres + halves]).clip(0, size).astype(int)
    result = images.copy()
    for i, (top, left, bottom, right) in enumerate(np.hstack([starts, ends]).tolist()):
        result[i, top:bottom, left:right] = images[partners[i], top:bottom, left:right]
    return result, 1 - (ends - starts).prod(axis=1) / size.prod()


def _keep_pairs_together(ctx: Context) -> Context:
    """Asks for a whole batch where a host's part of it would separate two partners."""
    multiple = math.lcm(ctx.share.multiple, 2 * ctx.share.parts)
    return ctx._replace(share=ctx.share._replace(multiple=multiple))


class _Mixed(InPlace):
    """Applies a mixer to each batch. Unlike a `Transform`, it can work on one host's part."""

    def __init__(self, parent: Node, mixer: _Mixer) -> None:
        super().__init__(parent)
        self.parent, self.vectorised = parent, False
        self.indexed, self.dense, self.shareable = parent.indexed, parent.dense, parent.shareable
        self.salt += 1
        upstream, salt = parent.work, self.salt

        def work(ctx: Context, task: Any) -> Chunk:
            chunk: Chunk = upstream(_keep_pairs_together(ctx), task) if upstream else task
            batches = zip(chunk.rows(), split_key(ctx.key(salt), chunk.positions), strict=True)
            return chunk.with_data([mixer(batch, key, ctx.share.number) for batch, key in batches])

        self.work = work

    def count(self, ctx: Context) -> int:
        return self.parent.count(ctx)

    def tasks(self, ctx: Context, cursor: Cursor, width: int) -> Iterator[Any]:
        source = self.parent.tasks if self.parent.work else self.parent.read
        return source(_keep_pairs_together(ctx), cursor, width)


class Mixup(Stage):
    """Blends each image of a batch with another, and their labels in the same proportion.

    Put it after `BatchData`, on shuffled training data: an example's partner is its neighbour in
    the batch. Labels become float32 rows of `num_classes` probabilities, for a loss such as
    `optax.softmax_cross_entropy`. Images keep their dtype, so uint8 is rounded.

    When you chain it with `CutMix`, give `smoothing` only to the last. For validation data,
    `prob=0` only makes the labels one-hot.

    Args:
        ds: A dataflow of batches. Labels are integers, or rows of probabilities already.
        num_classes: The number of classes.
        alpha: The share that the images of a pair keep of themselves is drawn from
            Beta(alpha, alpha). A small alpha leaves most images nearly unmixed.
        prob: The probability, from 0 to 1, that an image is mixed.
        smoothing: Label smoothing: the probability to spread evenly over all classes.
        index: The field of the images: by default "image" in a dict, or 0 in a list or tuple.
        label: The field of the labels: by default "label" in a dict, or 1 in a list or tuple.

    Examples:
        >>> import numpy as np
        >>> from flowtrain.dataflow import BatchData, Mixup
        >>> ds = [{"image": np.full((2, 2), 100.0 * label), "label": label} for label in (0, 1)]
        >>> (batch,) = Mixup(BatchData(ds, 2), num_classes=2, alpha=1)
        >>> np.allclose(batch["image"][:, 0, 0], 100 * batch["label"][:, 1])
        True
    """

    def __init__(
        self,
        ds: Any,
        num_classes: int,
        alpha: float = 0.2,
        *,
        prob: float = 1,
        smoothing: float = 0,
        index: Field | None = None,
        label: Field | None = None,
    ) -> None:
        mixer = _Mixer(_blend, num_classes, alpha, prob, smoothing, index, label)
        super().__init__(_Mixed(node_of(ds), mixer))


class CutMix(Stage):
    """Pastes a rectangle from another image of the batch into each image, and mixes their labels.

    The rectangle has a random centre, and is clipped at the image's edges. The other image's label
    gets exactly the share of the pixels that were pasted. Otherwise it works as `Mixup` does.

    Args:
        ds: A dataflow of batches. Labels are integers, or rows of probabilities already.
        num_classes: The number of classes.
        alpha: The rectangle's share of the area, before clipping, is drawn from Beta(alpha, alpha).
        prob: The probability, from 0 to 1, that an image is mixed.
        smoothing: Label smoothing: the probability to spread evenly over all classes.
        index: The field of the images: by default "image" in a dict, or 0 in a list or tuple.
        label: The field of the labels: by default "label" in a dict, or 1 in a list or tuple.

    Examples:
        >>> import numpy as np
        >>> from flowtrain.dataflow import BatchData, CutMix
        >>> ds = [{"image": np.full((8, 8), label), "label": label} for label in (0, 1)]
        >>> (batch,) = CutMix(BatchData(ds, 2), num_classes=2)
        >>> np.allclose(batch["image"].mean(axis=(1, 2)), batch["label"][:, 1])
        True
    """

    def __init__(
        self,
        ds: Any,
        num_classes: int,
        alpha: float = 1,
        *,
        prob: float = 1,
        smoothing: float = 0,
        index: Field | None = None,
        label: Field | None = None,
    ) -> None:
        mixer = _Mixer(_paste, num_classes, alpha, prob, smoothing, index, label)
        super().__init__(_Mixed(node_of(ds), mixer))
