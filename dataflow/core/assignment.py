"""Choosing a part for each example, for `random_split` and `k_fold`.

Published scores rest on these exact choices, so they must not change between releases.
"""

import numpy as np
from numpy.typing import NDArray

from .keys import Indices, fold, spread


def of_examples(classes: Indices, shares: NDArray[np.float64], seed: int) -> Indices:
    """Lines the examples up by class, at random within each, and deals them out to the parts.

    Each part's turns are evenly spaced along the line, so it gets its share of every class. The
    dealing starts at a random place, so that all examples have the same chances.
    """
    count = len(classes)
    sizes = np.diff(np.round(np.cumsum(shares) * count).astype(np.int64), prepend=0).tolist()
    turns = np.concatenate([(np.arange(size) + 0.5) / max(size, 1) for size in sizes])
    line = np.lexsort((spread(fold(seed, 0), np.arange(count)), spread(fold(seed, 1), classes)))
    dealt = np.repeat(np.arange(len(sizes)), sizes)[np.argsort(turns, kind="stable")]
    parts = np.empty(count, np.int64)
    parts[line] = np.roll(dealt, fold(seed, 3) % max(count, 1))
    return parts


def of_groups(classes: Indices, groups: Indices, shares: NDArray[np.float64], seed: int) -> Indices:
    """Takes the groups in a random order, and gives each to the part that lacks it most.

    That is the part whose quotas are least full: of the group's classes, and of examples in all.
    """
    totals = np.bincount(classes)
    pairs, counts = np.unique(groups * len(totals) + classes, return_counts=True)
    owners, kinds = np.divmod(pairs, len(totals))
    bounds = np.flatnonzero(np.diff(owners, prepend=-1, append=-1))
    chosen = np.empty(len(bounds) - 1, np.int64)
    held, sizes = np.zeros((len(shares), len(totals))), np.zeros(len(shares))
    for group in np.argsort(spread(fold(seed, 2), np.arange(len(chosen))), kind="stable"):
        own = slice(bounds[group], bounds[group + 1])
        kind, count, size = kinds[own], counts[own], counts[own].sum()
        of_classes = ((held[:, kind] + count / 2) * count / totals[kind]).sum(1)
        in_all = (sizes + size / 2) * size / len(classes)
        chosen[group] = part = ((of_classes + in_all) / shares).argmin()
        held[part, kind] += count
        sizes[part] += size
    return chosen[groups]
