"""Stages that repeat a dataflow, set its length, or combine several dataflows."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from flowtrain._util import checks

from ..core.combinators import Concat, Repeat, Window, Zip
from ..core.flow import Stage, node_of
from ..core.mixture import FixedShares, Interleave, Mixture, Schedule, Weight
from ..core.node import Node, has_long_stream


def _nodes(stage: str, flows: Sequence[Any]) -> list[Node]:
    if not isinstance(flows, list | tuple) or not flows:
        raise TypeError(f"{stage} takes a list of one or more dataflows: {stage}([first, second]).")
    return [node_of(flow) for flow in flows]


class RepeatedData(Stage):
    """Joins several passes of a dataflow into one longer pass.

    Each repetition has its own shuffle and its own random augmentations. A trainer starts a new
    pass by itself whenever one ends, so training for many epochs does not need this stage.

    Args:
        ds: The input dataflow.
        num: How many times to repeat it, or -1 to repeat for ever. An endless dataflow has no
            length, so training on it needs `steps_per_epoch`.

    Examples:
        >>> from flowtrain.dataflow import RepeatedData
        >>> list(RepeatedData([1, 2, 3], 2))
        [1, 2, 3, 1, 2, 3]
    """

    def __init__(self, ds: Any, num: int) -> None:
        super().__init__(
            Repeat(node_of(ds), None if num == -1 else checks.whole_number("num", num))
        )


class FixedSizeData(Stage):
    """Makes each pass exactly `size` datapoints long.

    Each pass continues where the previous one stopped, and starts the input again when it runs out,
    so all of the input is used in turn.

    Args:
        ds: The input dataflow.
        size: The number of datapoints in a pass. It may be more or less than the input's length.

    Examples:
        >>> from flowtrain.dataflow import FixedSizeData
        >>> ds = FixedSizeData([0, 1, 2], 2)
        >>> list(ds)
        [0, 1]
        >>> list(ds)
        [2, 0]
    """

    def __init__(self, ds: Any, size: int) -> None:
        node, size = node_of(ds), checks.whole_number("size", size)
        if has_long_stream(node):
            super().__init__(Mixture([node], FixedShares([size]), size))
        else:
            super().__init__(Window(node, size))


class ConcatData(Stage):
    """Yields one pass of each dataflow, one after another.

    To interleave them instead, use `RandomChooseData`.

    Args:
        flows: A list of one or more dataflows.

    Examples:
        >>> from flowtrain.dataflow import ConcatData
        >>> list(ConcatData([[1, 2], [10, 20, 30]]))
        [1, 2, 10, 20, 30]
    """

    def __init__(self, flows: Sequence[Any]) -> None:
        super().__init__(Concat(*_nodes("ConcatData", flows)))


class JoinData(Stage):
    """Reads dataflows side by side, like `zip`, and merges their datapoints into one.

    A pass ends when the shortest dataflow ends, so for training a longer one must be shuffled.
    Shuffled inputs are shuffled independently of each other: their datapoints do not stay paired.

    Args:
        flows: A list of one or more dataflows. Either all yield dicts, which are merged and must
            not share keys, or all yield lists or tuples, which are concatenated into a list.

    Examples:
        >>> from flowtrain.dataflow import JoinData
        >>> labelled = [{"x": 1, "y": 0}, {"x": 2, "y": 1}]
        >>> unlabelled = [{"u": 7}, {"u": 8}, {"u": 9}]
        >>> list(JoinData([labelled, unlabelled]))
        [{'x': 1, 'y': 0, 'u': 7}, {'x': 2, 'y': 1, 'u': 8}]
    """

    def __init__(self, flows: Sequence[Any]) -> None:
        super().__init__(Zip(_nodes("JoinData", flows), _merged))


def _merged(points: Sequence[Any]) -> Any:
    if all(isinstance(point, list | tuple) for point in points):
        return [field for point in points for field in point]
    if not all(isinstance(point, Mapping) for point in points):
        kinds = ", ".join(type(point).__name__ for point in points)
        raise TypeError(f"JoinData joins dicts with dicts or lists with lists, but got {kinds}.")
    merged: dict[Any, Any] = {}
    for point in points:
        if shared := merged.keys() & point.keys():
            raise ValueError(
                f"JoinData got the fields {sorted(shared)} from more than one flow. "
                "Rename them in one of the flows, with MapData."
            )
        merged.update(point)
    return merged


class RandomChooseData(Stage):
    """Mixes several dataflows in a random order, in proportion to their weights.

    Fixed proportions are exact in each pass, up to rounding, and not only on average. Each input
    continues where it stopped, as in `FixedSizeData`, so none of its datapoints is repeated until
    all the others have been used.

    To change the mixture during a run, give a function as a weight. It takes the number of
    datapoints drawn so far, from all inputs and in all passes, and must depend on nothing else. It
    is read every 64 datapoints, or a thousandth of those drawn if that is more. A switch to or from
    0 takes effect at its very datapoint.

    `LocallyShuffleData` or `BucketByLength` after a mixture of streams or of packed rows replays it
    from the run's start at a resume, so put them before it. To change the mixture in a branch, keep
    the function's values up to the branch's step.

    Args:
        flows: A list of `(dataflow, weight)` pairs. A weight is a number or a function. The weights
            need not add up to 1.
        size: The number of datapoints in a pass. By default, the sum of the inputs' lengths. It is
            required if an input has no length.

    Examples:
        >>> from flowtrain.dataflow import RandomChooseData
        >>> web, books = ["web"] * 100, ["book"] * 100
        >>> mixed = list(RandomChooseData([(web, 0.8), (books, 0.2)], size=10))
        >>> mixed.count("web"), mixed.count("book")
        (8, 2)
        >>> phases = [(web, lambda drawn: drawn < 4), (books, lambda drawn: drawn >= 4)]
        >>> ds = RandomChooseData(phases, size=3)
        >>> list(ds), list(ds)
        (['web', 'web', 'web'], ['web', 'book', 'book'])
    """

    def __init__(self, flows: Sequence[tuple[Any, Weight]], size: int | None = None) -> None:
        if not all(isinstance(pair, tuple | list) and len(pair) == 2 for pair in flows):
            raise TypeError("RandomChooseData takes pairs: RandomChooseData([(ds, weight), ...]).")
        nodes = _nodes("RandomChooseData", [flow for flow, _ in flows])
        weights = [weight for _, weight in flows]
        fixed = [weight for weight in weights if not callable(weight)]
        schedule = Schedule(weights) if len(fixed) < len(weights) else None
        if not (schedule or (all(math.isfinite(x) and x >= 0 for x in fixed) and any(fixed))):
            raise ValueError(f"Weights must be finite, at least 0 and not all 0, not {weights}.")
        if size is None:
            if not all(node.finite for node in nodes):
                raise ValueError("One of the flows has no length, so RandomChooseData needs size=.")
            size = sum(len(Stage(node)) for node in nodes)
        size = checks.whole_number("size", size)
        if schedule:
            super().__init__(Mixture(nodes, schedule, size))
        elif any(map(has_long_stream, nodes)):
            super().__init__(Mixture(nodes, FixedShares(_shares(fixed, size)), size))
        else:
            shares = zip(nodes, _shares(fixed, size), strict=True)
            super().__init__(Interleave([Window(node, share) for node, share in shares if share]))


def _shares(weights: Sequence[float], size: int) -> list[int]:
    """Divides `size` into whole numbers that are in proportion to `weights`."""
    ends = np.rint(np.cumsum(weights) / np.sum(weights) * size).astype(int)
    shares: list[int] = np.diff(ends, prepend=0).tolist()
    for weight, share in zip(weights, shares, strict=True):
        if weight and not share:
            raise ValueError(
                f"A flow of weight {weight} gets none of a pass of {size} datapoints. "
                "Give RandomChooseData a larger size."
            )
    return shares
