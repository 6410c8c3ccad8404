"""Dividing a source's examples into parts for training, validation and testing.

Published scores rest on which example goes to which part, so that must not change between releases.
"""

import copy
from collections.abc import Sequence
from itertools import compress
from typing import Any

import numpy as np
from numpy.typing import NDArray

from flowtrain._util import checks

from ..core import datapoints
from ..core.chunk import Chunk
from ..core.columns import node_of_columns
from ..core.combinators import Concat, Zip
from ..core.flow import Stage, node_of
from ..core.frames import find_column
from ..core.keys import Indices, fold_in, split_key
from ..core.node import Context, Node, Place
from ..core.primitives import Shuffle, Table, Transform
from ..core.values import as_array, as_numbers, require_ordered
from ..vision.sources import ImageFromFile, SkipDamaged

# What a source's own options put on top of its examples. Each part gets them again.
_SOURCE_OPTIONS = (Shuffle, SkipDamaged)


def random_split(
    ds: Any,
    fractions: Sequence[float],
    seed: int = 0,
    stratify: Any = None,
    *,
    groups: Any = None,
) -> list[Stage]:
    """Divides a source at random into parts that share no example.

    The parts depend only on these arguments, so they are the same on every host, in every launch
    and whatever the trainer's seed. They are shuffled for each pass if the source is.

    Args:
        ds: A source that can be read by index, such as `DataFromArrays`, `ImageFolder`, a list or a
            DataFrame. Split it first, and then give each part its own stages.
        fractions: Each part's share, adding up to 1. Or each part's number of examples.
        seed: Chooses the split.
        stratify: Gives each part the same share of each class. It is the name or index of the
            field that holds the class, or an array with one class for each example.
        groups: Keeps the examples of a group, such as one patient's, in one part. It is a field or
            an array, like `stratify`. The shares are then met as nearly as whole groups allow.

    Returns:
        One dataflow for each fraction.

    Examples:
        >>> from flowtrain.dataflow import DataFromArrays, random_split
        >>> ds = DataFromArrays({"x": range(20), "label": [0] * 15 + [1] * 5})
        >>> train, validation = random_split(ds, [0.8, 0.2], stratify="label")
        >>> len(train), [int(point["label"]) for point in validation]
        (16, [0, 0, 0, 1])
    """
    parts = _assign_parts(ds, fractions, seed, stratify, groups)
    return [_subset(ds, parts == part) for part in range(len(fractions))]


def k_fold(
    ds: Any, k: int, seed: int = 0, stratify: Any = None, *, groups: Any = None
) -> list[tuple[Stage, Stage]]:
    """Divides a source for cross-validation. Each example is validated in exactly one fold.

    Args:
        ds: A source, as for `random_split`.
        k: The number of folds.
        seed: Chooses the folds.
        stratify: A field or an array of classes, of which each fold gets the same share.
        groups: A field or an array of groups, each of which is kept within one fold.

    Returns:
        A pair of dataflows for each fold: the training data and the validation data.

    Examples:
        >>> from flowtrain.dataflow import k_fold
        >>> [(len(train), len(validation)) for train, validation in k_fold(range(9), 3)]
        [(6, 3), (6, 3), (6, 3)]
    """
    k = checks.whole_number("k", k, minimum=2)
    folds = _assign_parts(ds, [1 / k] * k, seed, stratify, groups)
    return [(_subset(ds, folds != fold), _subset(ds, folds == fold)) for fold in range(k)]


class Subset(Node):
    """Some rows of an indexed node. Their list is a source too, so a resume notices another."""

    indexed = True

    def __init__(self, parent: Node, rows: Indices) -> None:
        super().__init__(parent, node_of_columns({"rows": rows}))
        self.parent, self.rows_kept, self.work = parent, rows, self._work

    def count(self, ctx: Context) -> int:
        return len(self.rows_kept)

    def _work(self, ctx: Context, positions: Indices) -> Chunk:
        return self.parent.fetch(ctx, self.rows_kept[positions]).at(positions)

    def made_from(self, place: Place) -> list[Place]:
        return [place._replace(node=self.parent, position=int(self.rows_kept[place.position]))]


def _subset(ds: Any, chosen: Any) -> Stage:
    def narrowed(node: Node) -> Node:
        if isinstance(node, _SOURCE_OPTIONS):
            return type(node)(narrowed(node.parent))
        return Subset(node, np.flatnonzero(chosen))

    source = ds if isinstance(ds, Stage) else Stage(node_of(ds))
    # An image source's `classes` hold for its parts too, unlike a corpus's `num_tokens`.
    part = copy.copy(source) if isinstance(source, ImageFromFile) else Stage(source._node)
    part._node, part._passes = narrowed(source._node), 0
    part._encoded = narrowed(source._encoded) if source._encoded else None
    part._columns = {
        name: column[chosen] if isinstance(column, np.ndarray) else [*compress(column, chosen)]
        for name, column in source._columns.items()
    }
    return part


def _unshuffled(ds: Any) -> Node:
    """The node that has each example at the same position in every pass."""
    node = node_of(ds)
    while isinstance(node, _SOURCE_OPTIONS):
        node = node.parent
    if node.endless or not (node.indexed and _keeps_order(node)):
        raise TypeError(
            f"Cannot split this {type(ds).__name__}: it does not have each example at one fixed "
            "position, so the parts could overlap. Split the source, and then add the stages to "
            "each part. To split a stream, make a list of it."
        )
    return node


def _keeps_order(node: Node) -> bool:
    fixed = isinstance(node, Table | Transform | Concat | Zip | Subset)
    return fixed and all(map(_keeps_order, node.parents))


def _assign_parts(
    ds: Any, fractions: Sequence[float], seed: int, stratify: Any, groups: Any
) -> Any:
    """The number of each example's part."""
    seed, count = checks.whole_number("seed", seed, minimum=0), _unshuffled(ds).count(Context())
    shares = _shares(fractions, count)
    classes = (
        np.zeros(count, np.int64) if stratify is None else _number_values(ds, "stratify", stratify)
    )
    if groups is None:
        parts = _assign_examples(classes, shares, seed)
    else:
        parts = _assign_groups(classes, _number_values(ds, "groups", groups), shares, seed)
    if not (sizes := np.bincount(parts, minlength=len(shares))).all():
        raise ValueError(
            f"The parts would have {sizes.tolist()} examples. There are too few "
            f"{'examples' if groups is None else 'groups'} for so small a part: make it larger."
        )
    return parts


def _shares(fractions: Sequence[float], count: int) -> Any:
    values = np.asarray(fractions)
    if values.ndim == 1 and values.dtype.kind in "iuf" and (values > 0).all():
        total = values.sum()
        if np.isclose(total, 1) or (values.dtype.kind != "f" and total == count):
            return values / total
    raise ValueError(
        f"fractions must be a list of positive shares that add up to 1, such as [0.9, 0.1], or of "
        f"sizes that add up to the {count:,} examples, but it is {fractions!r}."
    )


def _number_values(ds: Any, argument: str, given: Any) -> Indices:
    """Numbers the distinct values of a field or an array, in their sorted order."""
    column = _field(ds, given) if isinstance(given, str | int) else require_ordered(argument, given)
    values, count = as_array((argument,), column), _unshuffled(ds).count(Context())
    if values.shape[:1] != (count,):
        raise ValueError(
            f"{argument} must name a field, or have a value for each of the {count:,} examples, "
            f"but its shape is {values.shape}."
        )
    if values.ndim == 1:
        return _number_column(argument, values)
    columns = [_number_column(argument, x) for x in values.reshape(count, -1).T]
    codes: Indices = np.unique(np.stack(columns, 1), return_inverse=True, axis=0)[1]
    return codes.ravel()


def _number_column(argument: str, column: Any) -> Indices:
    values = as_numbers(column)
    if values.dtype.kind in "OU" and all(isinstance(x, str) and x for x in values):
        values = values.astype(str)
    elif values.dtype.kind in "OU" or (values != values).any():
        raise ValueError(
            f"{argument} has missing values, or values that are not all numbers or all text. Fill "
            "them in, or leave those examples out."
        )
    if argument == "stratify" and values.dtype.kind == "f" and (values % 1).any():
        raise ValueError(
            "stratify needs classes, but has fractions. To stratify by a continuous value, put it "
            "in bins first, as pandas.qcut does."
        )
    codes: Indices = np.unique(values, return_inverse=True)[1]
    return codes


def _field(ds: Any, name: datapoints.Field) -> Any:
    """One field of every example. An image source knows its labels without reading its files."""
    if isinstance(ds, Stage) and (found := find_column(name, ds._columns)) is not None:
        return ds._columns[found]
    return [datapoints.get_field(row, name) for row in _unshuffled(ds).rows(Context())]


def _assign_examples(classes: Indices, shares: NDArray[np.float64], seed: int) -> Indices:
    """Lines the examples up by class, at random within each, and deals them out to the parts.

    Each part's turns are evenly spaced along the line, so it gets its share of every class. The
    dealing starts at a random place, so that all examples have the same chances.
    """
    count = len(classes)
    sizes = np.diff(np.round(np.cumsum(shares) * count).astype(np.int64), prepend=0).tolist()
    turns = np.concatenate([(np.arange(size) + 0.5) / max(size, 1) for size in sizes])
    line = np.lexsort(
        (split_key(fold_in(seed, 0), np.arange(count)), split_key(fold_in(seed, 1), classes))
    )
    dealt = np.repeat(np.arange(len(sizes)), sizes)[np.argsort(turns, kind="stable")]
    parts = np.empty(count, np.int64)
    parts[line] = np.roll(dealt, fold_in(seed, 3) % max(count, 1))
    return parts


def _assign_groups(
    classes: Indices, groups: Indices, shares: NDArray[np.float64], seed: int
) -> Indices:
    """Takes the groups in a random order, and gives each to the part that lacks it most.

    That is the part whose quotas are least full: of the group's classes, and of examples in all.
    """
    totals = np.bincount(classes)
    pairs, counts = np.unique(groups * len(totals) + classes, return_counts=True)
    owners, kinds = np.divmod(pairs, len(totals))
    bounds = np.flatnonzero(np.diff(owners, prepend=-1, append=-1))
    chosen = np.empty(len(bounds) - 1, np.int64)
    held, sizes = np.zeros((len(shares), len(totals))), np.zeros(len(shares))
    for group in np.argsort(split_key(fold_in(seed, 2), np.arange(len(chosen))), kind="stable"):
        own = slice(bounds[group], bounds[group + 1])
        kind, count, size = kinds[own], counts[own], counts[own].sum()
        class_load = ((held[:, kind] + count / 2) * count / totals[kind]).sum(1)
        total_load = (sizes + size / 2) * size / len(classes)
        chosen[group] = part = ((class_load + total_load) / shares).argmin()
        held[part, kind] += count
        sizes[part] += size
    return chosen[groups]
