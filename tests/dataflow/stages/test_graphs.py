import itertools
import math
from operator import itemgetter

import jax
import numpy as np
import optax
import pytest

from flowtrain import FunctionalModel
from flowtrain.callbacks import InferenceRunner, ScalarStats
from flowtrain.dataflow import BatchGraphs, DataFromList, MapData, PrefetchData, lineage
from flowtrain.dataflow.reader import Reader
from tests.helpers import assert_close, assert_identical, history, trained

FIELDS = {"node_fields": "charge", "edge_fields": ["length"]}
PAIR = {"nodes": [1.0, 2.0], "senders": [0], "receivers": [1]}


def graph(rng):
    nodes = int(rng.integers(0, 7))
    edges = int(rng.integers(0, 9)) if nodes and rng.random() < 0.7 else 0
    return {
        "nodes": rng.integers(1, 9, (nodes, 3)).astype(np.float32),
        "edges": {"weight": rng.integers(1, 9, (edges, 1)).astype(np.float32)},
        "senders": rng.integers(0, max(nodes, 1), edges).tolist(),
        "receivers": rng.integers(0, max(nodes, 1), edges).astype(np.uint8),
        "charge": rng.integers(1, 9, nodes).astype(np.int8),
        "length": rng.uniform(1, 2, edges),
        "y": rng.normal(size=2),
        "name": f"graph {rng.integers(100)}",
    }


def check_joined(batch, graphs):
    """Cuts each graph out again."""
    node = edge = 0
    for number, one in enumerate(graphs):
        nodes = slice(node, node + len(one["nodes"]))
        edges = slice(edge, edge + len(one["senders"]))
        assert_identical(batch["nodes"][nodes], one["nodes"])
        assert_identical(batch["charge"][nodes], one["charge"])
        assert_identical(batch["edges"]["weight"][edges], one["edges"]["weight"])
        assert_identical(batch["length"][edges], one["length"])
        assert (batch["node_graph"][nodes] == number).all()
        for name in ("senders", "receivers"):
            assert (batch[name][edges] - node).tolist() == list(one[name])
        node, edge = nodes.stop, edges.stop
    assert batch["y"].tolist() == [one["y"].tolist() for one in graphs]
    assert batch["name"].tolist() == [one["name"] for one in graphs]
    assert batch["node_counts"].tolist() == [len(one["nodes"]) for one in graphs]
    size = len(batch["nodes"])
    assert batch["nodes_valid"].tolist() == [True] * node + [False] * (size - node)
    assert batch["edges_valid"].tolist() == [i < edge for i in range(len(batch["senders"]))]
    assert set(batch["node_graph"][node:]) == {len(graphs)}
    assert {*batch["senders"][edge:], *batch["receivers"][edge:]} <= set(range(node, size))
    assert not batch["nodes"][node:].any()
    assert not batch["length"][edge:].any()
    return node, edge


@pytest.mark.parametrize("seed", range(40))
def test_each_graph_is_in_its_batch_unchanged(seed):
    rng = np.random.default_rng(seed)
    graphs = [graph(rng) for _ in range(rng.integers(1, 40))]
    groups, group_size = [None, 1, 2, 3][seed % 4], int(rng.integers(1, 7))
    size = (groups or 1) * group_size
    batches = list(BatchGraphs(graphs, size, groups=groups, **FIELDS))
    for start, batch in zip(range(0, len(graphs), size), batches, strict=True):
        mine = graphs[start : start + size]
        if groups is None:
            counts = [check_joined(batch, mine)]
        else:
            each = math.gcd(len(mine), group_size)
            assert {len(x) for x in jax.tree.leaves(batch)} == {len(mine) // each}
            counts = [
                check_joined(jax.tree.map(itemgetter(i // each), batch), mine[i : i + each])
                for i in range(0, len(mine), each)
            ]
        nodes, edges = np.max(counts, axis=0)
        assert batch["nodes_valid"].shape[-1] == min(2**n for n in range(9) if 2**n > nodes)
        assert batch["edges_valid"].shape[-1] == min(2**n for n in range(9) if 2**n >= edges)


@pytest.mark.parametrize("groups", [None, 2])
def test_message_passing_without_masks_equals_numpys_on_each_graph(groups):
    def alone(one):
        nodes = one["nodes"] + 1  # so that padding would show
        np.add.at(nodes, one["receivers"], nodes[one["senders"]] * (one["edges"]["weight"] + 1))
        return nodes.sum(0).tolist()

    def together(batch):
        nodes = batch["nodes"] + 1
        messages = nodes[batch["senders"]] * (batch["edges"]["weight"] + 1)
        nodes += jax.ops.segment_sum(messages, batch["receivers"], len(nodes))
        return jax.ops.segment_sum(nodes, batch["node_graph"], num_segments=len(batch["y"]))

    rng = np.random.default_rng(0)
    graphs = [{**graph(rng), "name": 0} for _ in range(14)]
    run = jax.jit(jax.vmap(together) if groups else together)
    sums = [run(batch).reshape(-1, 3) for batch in BatchGraphs(graphs, 8, groups=groups, **FIELDS)]
    assert np.concatenate(sums).tolist() == list(map(alone, graphs))


@pytest.mark.parametrize("groups", [None, 4])
def test_training_and_validation_on_four_devices_equal_numpys(groups):
    def pooled(batch):
        sent = batch["nodes"][batch["senders"]]
        nodes = batch["nodes"] + jax.ops.segment_sum(sent, batch["receivers"], len(batch["nodes"]))
        return jax.ops.segment_sum(nodes, batch["node_graph"], len(batch["y"])) / 50

    def forward(params, batch, ctx):
        return (jax.vmap(pooled) if groups else pooled)(batch) @ params["w"]

    def loss(outputs, batch, ctx):
        return {"loss": (outputs - batch["y"]) ** 2}

    rng = np.random.default_rng(0)
    graphs = [{**graph(rng), "name": 0} for _ in range(19)]
    ds = BatchGraphs(graphs, 8, groups=groups, **FIELDS)
    w = np.ones((3, 2), np.float32)
    model = FunctionalModel({"w": w}, forward, loss, optax.sgd(0.1))
    runner = InferenceRunner(ds, ScalarStats("loss"))
    run = trained(runner, model=model, dataflow=ds, max_epoch=1, devices=4)

    x = np.array([g["nodes"].sum(0) + g["nodes"][g["senders"]].sum(0) for g in graphs]) / 50
    y = np.array([g["y"] for g in graphs])
    for rows in (slice(0, 8), slice(8, 16)):
        w = w - 0.1 * x[rows].T @ (x[rows] @ w - y[rows]) / 8
    assert_close(run.params, {"w": w})
    assert history(run, "validation_loss") == pytest.approx([((x @ w - y) ** 2).mean()], rel=1e-5)


def test_each_batch_takes_the_smallest_size_that_fits():
    dense = {**PAIR, "senders": [0] * 5, "receivers": [1] * 5}
    wide = {**PAIR, "nodes": [0.0] * 3}
    batches = BatchGraphs([PAIR, wide, dense], 1, sizes=[(9, 9), (3, 1), (4, 2)])
    assert [(len(b["nodes"]), len(b["senders"])) for b in batches] == [(3, 1), (4, 2), (9, 9)]
    assert len(BatchGraphs([PAIR] * 5, 2, remainder=False)) == 2
    with pytest.raises(ValueError, match=r"need 5 nodes, one of them for padding.*\[\(4, 9\)\]"):
        list(BatchGraphs([PAIR] * 2, 2, sizes=[(4, 9)]))


def test_a_graph_without_edges_takes_the_form_of_the_others():
    pair = {**PAIR, "edges": np.ones((1, 2), np.int8)}
    lone = {"nodes": [3.0], "senders": [], "receivers": [], "edges": []}
    (batch,) = BatchGraphs([lone, pair], 2, groups=2)
    assert_identical(batch["edges"], np.int8([[[0, 0]], [[1, 1]]]))
    assert_identical(batch["receivers"], np.int32([[1], [1]]))
    with pytest.raises(ValueError, match=r"only empty lists.*np\.zeros"):
        list(BatchGraphs([lone], 1))


def test_workers_and_filters_change_no_batch():
    rng = np.random.default_rng(0)
    graphs = [{**graph(rng), "name": 0} for _ in range(20)]
    kept = MapData(DataFromList(graphs, shuffle=False), lambda g: g if len(g["nodes"]) else None)
    expected = BatchGraphs([g for g in graphs if len(g["nodes"])], 4, groups=2, **FIELDS)
    assert_identical(list(BatchGraphs(kept, 4, groups=2, **FIELDS)), list(expected))
    assert_identical(list(PrefetchData(expected, 2)), list(expected))


@pytest.mark.parametrize(("groups", "expected"), [(None, [5]), (2, [6, 7])])
def test_a_row_is_traced_to_its_graphs(groups, expected):
    ds = BatchGraphs([{**PAIR, "id": i} for i in range(8)], 4, groups=groups)
    (_, before), (_, after) = itertools.islice(Reader(ds, 0).training_batches(), 2)
    assert [source.point["id"] for source in lineage.trace(ds, 0, before, after, 1)] == expected


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"senders": [2]}, "'senders' goes from 2 to 2 in a graph of 2 nodes"),
        ({"receivers": [-1]}, "'receivers' goes from -1"),
        ({"senders": [0.5]}, "Convert them to integers"),
        ({"senders": [0, 1]}, r"shapes \(2,\) and \(1,\)"),
        ({"nodes": 2}, "needs a row for each node"),
        ({"nodes": np.ones((2, 3))}, r"rows have shape \(\) in one graph and \(3,\)"),
        ({"edges": [1.0, 2.0]}, r"has 1 edges, but its field 'edges' has shape \(2,\)"),
        ({"node_graph": 0}, "'node_graph' already"),
        ({"y": 1}, "Give every datapoint the same fields"),
    ],
)
def test_a_bad_graph_is_refused(changes, message):
    pair = {**PAIR, "edges": [1.0]}
    with pytest.raises((ValueError, TypeError), match=message):
        list(BatchGraphs([pair, pair | changes], 2))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"groups": 3}, "multiple of groups"),
        ({"groups": 0}, "at least 1"),
        ({"sizes": (8, 8)}, r"list of \(nodes, edges\)"),
        ({"sizes": []}, r"list of \(nodes, edges\)"),
        ({"node_fields": "a", "edge_fields": "a"}, "'a' is named twice"),
        ({"node_fields": "absent"}, "no field 'absent'"),
    ],
)
def test_bad_options_are_refused(options, message):
    with pytest.raises((ValueError, TypeError, KeyError), match=message):
        list(BatchGraphs([PAIR], 4, **options))
