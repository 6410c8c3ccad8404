"""Batches of graphs that differ in size, such as molecules."""

import math
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from flowtrain._util import checks

from ..core import datapoints
from ..core.flow import Stage, node_of
from ..core.node import Node, Place
from ..core.primitives import Batch
from ..core.values import Path, as_array, field_name

_EDGE_ENDS = ("senders", "receivers")
_ADDED = ("node_graph", "node_counts", "nodes_valid", "edges_valid")


class BatchGraphs(Stage):
    """Joins graphs into one disjoint graph, padded to a few sizes so that few programs compile.

    Nodes and edges are concatenated and padded with zeros, and "senders" and "receivers" are
    shifted to match. There is always a padding node, and padding edges touch no real node. Any
    other field belongs to a whole graph, and is stacked with no padding. Four fields are added:

    - "node_graph" is the number of each node's graph. For padding it is out of range, so that
      `jax.ops.segment_sum` drops it.
    - "node_counts" is each graph's number of nodes.
    - "nodes_valid" and "edges_valid" are False on the padding.

    Args:
        ds: The input dataflow. Each datapoint is a dict with "nodes", which has a row for each
            node; "senders" and "receivers", the nodes' numbers at each edge's ends; and perhaps
            "edges", with a row for each edge. Either kind of features may be a dict of arrays.
        batch_size: The number of graphs in the global batch.
        sizes: The `(nodes, edges)` to pad to, of which each batch takes the smallest that fits.
            Too large a batch is an error. By default, the next powers of two.
        remainder: Whether evaluation and your own loops get the short last batch of a pass.
        node_fields: Further fields that have a row for each node.
        edge_fields: Further fields that have a row for each edge.
        groups: Makes each batch this many joined graphs of one padded size, along a new first axis
            for the model to `vmap` over. `sizes` are then those of one group. A short last batch
            has equal groups too, which may be smaller and of another number.

    Examples:
        >>> from flowtrain.dataflow import BatchGraphs
        >>> pair = {"nodes": [1.0, 2.0], "senders": [0], "receivers": [1], "y": 0.5}
        >>> (batch,) = BatchGraphs([pair, pair], 2, sizes=[(6, 3)])
        >>> batch["senders"].tolist(), batch["receivers"].tolist()
        ([0, 2, 4], [1, 3, 4])
        >>> batch["node_graph"].tolist(), batch["y"].tolist()
        ([0, 0, 1, 1, 2, 2], [0.5, 0.5])
    """

    def __init__(
        self,
        ds: Any,
        batch_size: int,
        sizes: Sequence[tuple[int, int]] | None = None,
        remainder: bool = True,
        *,
        node_fields: str | Sequence[str] = (),
        edge_fields: str | Sequence[str] = (),
        groups: int | None = None,
    ) -> None:
        size = checks.whole_number("batch_size", batch_size)
        if groups is not None and size % checks.whole_number("groups", groups):
            raise ValueError(
                f"{size} graphs do not make {groups} equal groups. Make batch_size a multiple of "
                "groups."
            )
        joiner = _Joiner(_sizes(sizes), node_fields, edge_fields)
        if groups is None:
            super().__init__(Batch(node_of(ds), size, remainder, joiner.join))
        else:
            super().__init__(_Grouped(node_of(ds), size, remainder, joiner, size // groups))


class _Size(NamedTuple):
    nodes: int
    edges: int


def _sizes(given: Any) -> list[_Size] | None:
    """Parses a list of sizes. Returns them, the smallest first."""
    if given is None:
        return None
    pairs = isinstance(given, Sequence) and all(np.shape(pair) == (2,) for pair in given)
    if not (pairs and given):
        raise TypeError(
            "sizes must be a list of (nodes, edges), such as [(512, 1024), (1024, 2048)], but it "
            f"is {given!r}."
        )
    sizes = [
        _Size(checks.whole_number("A size's nodes", n), checks.whole_number("A size's edges", e, 0))
        for n, e in given
    ]
    return sorted(sizes, key=sum)


class _Joiner:
    """Makes a batch of a list of graphs."""

    def __init__(self, sizes: list[_Size] | None, node_fields: Any, edge_fields: Any) -> None:
        self.sizes = sizes
        self.node_fields = ["nodes", *datapoints.listed(node_fields)]
        self.edge_fields = datapoints.listed(edge_fields)
        names = [*self.node_fields, "edges", *self.edge_fields, *_EDGE_ENDS]
        if twice := [name for name in names if names.count(name) > 1]:
            raise ValueError(
                f"The field {twice[0]!r} is named twice. Give node_fields and edge_fields each "
                "further field once, and none of nodes, edges, senders and receivers."
            )

    def join(self, graphs: list[Any]) -> Any:
        return datapoints.take(self.in_groups(len(graphs), graphs), 0)

    def in_groups(self, most: int, graphs: list[Any]) -> Any:
        """Joins equal groups of the graphs, and stacks those. A group has at `most` so many."""
        grid = (-1, math.gcd(len(graphs), most))
        nodes, edges = np.transpose([_size_of(graph) for graph in graphs]).reshape(2, *grid)
        real_nodes, real_edges = nodes.sum(1, keepdims=True), edges.sum(1, keepdims=True)
        size = self._fitting(_Size(int(real_nodes.max()) + 1, int(real_edges.max())))
        nodes_valid = np.arange(size.nodes) < real_nodes
        edges_valid = np.arange(size.edges) < real_edges

        has_edges = any("edges" in graph for graph in graphs)
        edge_fields = ["edges", *self.edge_fields] if has_edges else self.edge_fields
        joined = {*self.node_fields, *edge_fields, *_EDGE_ENDS}
        rest = datapoints.stack([{k: x for k, x in g.items() if k not in joined} for g in graphs])
        batch = datapoints.map_fields(lambda _, x: x.reshape(nodes.shape + x.shape[1:]), rest)
        batch |= _padded(graphs, self.node_fields, "node", nodes, nodes_valid)
        batch |= _padded(graphs, edge_fields, "edge", edges, edges_valid)

        shifts = np.repeat(nodes.cumsum(1) - nodes, edges.ravel())
        for name in _EDGE_ENDS:
            batch[name] = np.full(edges_valid.shape, real_nodes, np.int32)  # the first padding node
            batch[name][edges_valid] = np.concatenate([graph[name] for graph in graphs]) + shifts
        node_graph = np.full(nodes_valid.shape, grid[1], np.int32)
        node_graph[nodes_valid] = np.repeat(np.arange(len(graphs)) % grid[1], nodes.ravel())
        added = node_graph, nodes.astype(np.int32), nodes_valid, edges_valid
        return batch | dict(zip(_ADDED, added, strict=True))

    def _fitting(self, needed: _Size) -> _Size:
        if self.sizes is None:
            return _Size(*(1 << max(count - 1, 0).bit_length() for count in needed))
        for size in self.sizes:
            if needed.nodes <= size.nodes and needed.edges <= size.edges:
                return size
        raise ValueError(
            f"These graphs need {needed.nodes} nodes, one of them for padding, and {needed.edges} "
            f"edges, but the sizes are {list(map(tuple, self.sizes))}. Add a larger size, or lower "
            "batch_size."
        )


class _Grouped(Batch):
    """Batches in which a row is a group of examples."""

    def __init__(
        self, parent: Node, size: int, remainder: bool, joiner: _Joiner, group_size: int
    ) -> None:
        super().__init__(parent, size, remainder, partial(joiner.in_groups, group_size))
        self.group_size = group_size

    def made_from(self, place: Place) -> list[Place]:
        if place.row is None:
            return []
        rows = range(place.row * self.group_size, (place.row + 1) * self.group_size)
        return [one for row in rows for one in Batch.made_from(self, place._replace(row=row))]


def _size_of(graph: Any) -> _Size:
    """Counts a graph's nodes and edges, and checks that each edge joins two of its nodes."""
    if not isinstance(graph, Mapping):
        raise TypeError(
            f"BatchGraphs needs datapoints that are dicts, but got a {type(graph).__name__}. Name "
            'the fields in a MapData: "nodes", "senders" and "receivers".'
        )
    if taken := [name for name in _ADDED if name in graph]:
        raise ValueError(f"The datapoints have a field {taken[0]!r} already. Rename it.")
    features = datapoints.fields({"nodes": datapoints.get_field(graph, "nodes")})
    shapes = [as_array(path, value).shape for path, value in features.items()]
    if not (shapes and shapes[0]):
        raise ValueError(
            f"Field 'nodes' needs a row for each node, but it is {graph['nodes']!r}. If nodes have "
            "no features, give np.ones((count, 1))."
        )
    count = shapes[0][0]
    senders, receivers = (
        as_array((name,), datapoints.get_field(graph, name)) for name in _EDGE_ENDS
    )
    if senders.ndim != 1 or senders.shape != receivers.shape:
        raise ValueError(
            "Fields 'senders' and 'receivers' need one number for each edge, but a graph's have "
            f"the shapes {senders.shape} and {receivers.shape}. Give two flat lists of one length."
        )
    for name, ends in zip(_EDGE_ENDS, (senders, receivers), strict=True):
        if ends.size and ends.dtype.kind not in "iu":
            raise TypeError(f"Field {name!r} holds {ends.dtype} values. Convert them to integers.")
        if ends.size and (ends.min() < 0 or ends.max() >= count):
            raise ValueError(
                f"Field {name!r} goes from {ends.min()} to {ends.max()} in a graph of {count} "
                "nodes. Number each graph's own nodes from 0."
            )
    return _Size(count, len(senders))


def _padded(graphs: list[Any], names: Sequence[Any], unit: str, counts: Any, valid: Any) -> Any:
    """The fields that have a row for each node or edge, with the graphs' rows where `valid` is."""

    def pad(path: Path, *values: Any) -> Any:
        arrays = [as_array(path, value) for value in values]
        for array, count in zip(arrays, counts.flat, strict=True):
            if array.shape[:1] != (count,):
                raise ValueError(
                    f"A graph has {count} {unit}s, but its {field_name(path)} has shape "
                    f"{array.shape}. Give it one row for each {unit}."
                )
        # An empty list has no dtype or row shape, so a graph with no rows follows the others.
        filled = [array for array in arrays if len(array)]
        filled = filled or [x for x in arrays if x.ndim > 1][:1] or _first_with_dtype(path, values)
        shape, *others = dict.fromkeys(array.shape[1:] for array in filled)
        if others:
            raise ValueError(
                f"Cannot batch {field_name(path)}: its rows have shape {shape} in one graph and "
                f"{others[0]} in another. Make them agree."
            )
        rows = np.concatenate(filled)
        is_text = rows.dtype.kind in "US"
        result = np.full(
            valid.shape + shape, "" if is_text else 0, object if is_text else rows.dtype
        )
        result[valid] = rows
        return result

    chosen = [{name: datapoints.get_field(graph, name) for name in names} for graph in graphs]
    return datapoints.map_fields(pad, *chosen)


def _first_with_dtype(path: Path, values: Sequence[Any]) -> list[Any]:
    """One of a field's empty values that has a dtype."""
    if arrays := [np.asarray(value) for value in values if hasattr(value, "dtype")]:
        return arrays[:1]
    raise ValueError(
        f"In this batch {field_name(path)} has only empty lists, which have no dtype or row shape. "
        "Give an empty array, such as np.zeros((0, 4), np.float32)."
    )
