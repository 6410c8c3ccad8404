"""Stages that repeat, resize and merge flows."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from flowtrain._util import checks

from .base import Stage, node_of
from .core.combinators import Concat, Interleave, Repeat, Window, Zip
from .core.node import Node


def _nodes(stage: str, flows: Sequence[Any]) -> list[Node]:
    if not isinstance(flows, list | tuple) or not flows:
        raise TypeError(f"{stage} takes a list of one or more dataflows: {stage}([first, second]).")
    return [node_of(flow) for flow in flows]


class RepeatedData(Stage):
    """`num` passes of `ds` as one pass, each with its own order and draws; -1 repeats for ever."""

    def __init__(self, ds: Any, num: int) -> None:
        super().__init__(
            Repeat(node_of(ds), None if num == -1 else checks.whole_number("num", num))
        )


class FixedSizeData(Stage):
    """Passes of exactly `size` datapoints. Each goes on where the one before it stopped.

    A stream of unknown length is started afresh for each pass instead.

    Examples:
        >>> ds = FixedSizeData([0, 1, 2], 2)
        >>> [x for x in ds], [x for x in ds]
        ([0, 1], [2, 0])
    """

    def __init__(self, ds: Any, size: int) -> None:
        super().__init__(Window(node_of(ds), checks.whole_number("size", size)))


class ConcatData(Stage):
    """One pass of each flow, one after another."""

    def __init__(self, flows: Sequence[Any]) -> None:
        super().__init__(Concat(*_nodes("ConcatData", flows)))


class JoinData(Stage):
    """Datapoints with the fields of one from each flow, until the shortest flow ends.

    Examples:
        >>> list(JoinData([[{"a": 1}], [{"b": 2}]]))
        [{'a': 1, 'b': 2}]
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
    """Mixes flows by weight: `RandomChooseData([(web, 0.8), (books, 0.2)])`.

    A pass has `size` datapoints, by default as many as all flows together, and each flow gives
    its exact share of them. No datapoint comes again before the rest of its flow has come.
    """

    def __init__(self, flows: Sequence[tuple[Any, float]], size: int | None = None) -> None:
        if not all(isinstance(pair, tuple | list) and len(pair) == 2 for pair in flows):
            raise TypeError("RandomChooseData takes pairs: RandomChooseData([(ds, weight), ...]).")
        nodes = _nodes("RandomChooseData", [flow for flow, _ in flows])
        weights = [weight for _, weight in flows]
        if not all(math.isfinite(weight) and weight >= 0 for weight in weights) or not any(weights):
            raise ValueError(f"Weights must be finite, at least 0 and not all 0, not {weights}.")
        if size is None:
            if not all(node.finite for node in nodes):
                raise ValueError("One of the flows has no length, so RandomChooseData needs size=.")
            size = sum(len(Stage(node)) for node in nodes)
        shares = _shares(weights, checks.whole_number("size", size))
        parts = [Window(node, share) for node, share in zip(nodes, shares, strict=True) if share]
        super().__init__(Interleave(parts))


def _shares(weights: Sequence[float], size: int) -> list[int]:
    ends = np.rint(np.cumsum(weights) / np.sum(weights) * size).astype(int)
    shares: list[int] = np.diff(ends, prepend=0).tolist()
    for weight, share in zip(weights, shares, strict=True):
        if weight and not share:
            raise ValueError(
                f"A flow of weight {weight} gets none of a pass of {size} datapoints. "
                "Give RandomChooseData a larger size."
            )
    return shares
