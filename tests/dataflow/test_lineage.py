"""Each example carries its own id, which tracing must find without looking at it."""

import itertools

import numpy as np
import pytest

from flowtrain import dataflow as df
from flowtrain.dataflow import lineage
from flowtrain.dataflow.reader import Reader


def source(first=0, count=37, shuffle=True):
    ids = np.arange(first, first + count)
    columns = {"id": ids, "image": np.zeros((count, 4, 4, 1), np.float32), "label": ids % 3}
    return df.DataFromArrays(columns, shuffle=shuffle)


def ragged(point):
    return {**point, "words": np.ones(1 + point["id"] % 7, int)}


STAGES = {
    "map": lambda ds: df.MapData(ds, dict),
    "filter": lambda ds: df.MapData(ds, lambda point: point if point["id"] % 5 > 1 else None),
    "flip": lambda ds: df.AugmentImageComponent(ds, [df.imgaug.Flip(horiz=True)]),
    "buffer": lambda ds: df.LocallyShuffleData(ds, 6),
    "prefetch": lambda ds: df.PrefetchData(ds, 2),
    "cache": lambda ds: df.CacheData(ds, shuffle=True),
    "repeat": lambda ds: df.RepeatedData(ds, 2),
    "window": lambda ds: df.FixedSizeData(ds, 23),
    "concat": lambda ds: df.ConcatData([source(1000, 9), ds]),
    "mix": lambda ds: df.RandomChooseData([(ds, 0.7), (source(1000, 9), 0.3)]),
    "choose": lambda ds: df.RandomChooseData([(ds, 0.6), (source(1000, 9), 0.4)], 40),
    "passes": lambda ds: df.DataFromPasses(lambda _: ds),
}
BATCHERS = [
    lambda ds: df.BatchData(ds, 4),
    lambda ds: df.PrefetchData(df.Mixup(df.BatchData(ds, 4), 3), 2),
    lambda ds: df.RepeatedData(df.BatchData(ds, 4), 2),
    lambda ds: df.BucketByLength(df.MapData(ds, ragged), 2, [3, 8], pad={"words": 0}),
]


def traced(ds, steps, seed=3):
    reader = Reader(ds, seed)
    try:
        for batch, position in itertools.islice(reader.training_batches(), 0, steps, 3):
            for row in (0, len(batch["id"]) - 1):
                yield batch["id"][row], lineage.trace(ds, seed, position, row)
    finally:
        reader.close()


@pytest.mark.parametrize("batcher", BATCHERS)
@pytest.mark.parametrize("stage", STAGES)
def test_each_stage_leads_back_to_the_example(stage, batcher):
    if batcher is BATCHERS[2] and stage in ("filter", "passes"):
        batcher = BATCHERS[0]  # a repetition's length is then unknown
    for own, (found,) in traced(batcher(STAGES[stage](source())), 25):
        assert found.point["id"] == own
        assert found.name.split()[:2] == ["example", str(own % 1000)]


@pytest.mark.parametrize("seed", range(40))
def test_any_pipeline_gives_the_right_example_or_only_its_place_in_the_pass(seed):
    rng = np.random.default_rng(seed)
    ds = source()
    for name in rng.choice(list(STAGES), 3, replace=False):
        ds = STAGES[name](ds)
    for own, (found,) in traced(BATCHERS[seed % 4](ds), 20, seed):
        assert " in pass " in found.name if found.point is None else found.point["id"] == own


def test_a_split_gives_the_index_in_the_whole_source():
    for own, (found,) in traced(df.BatchData(df.random_split(source(), [0.5, 0.5])[1], 4), 9):
        assert found.name == f"example {own}"


def test_sources_are_numbered_if_there_are_several():
    for own, (found,) in traced(df.BatchData(STAGES["mix"](source()), 4), 12):
        assert found.name == f"example {own % 1000} of source {1 + own // 1000}"
    other = df.DataFromArrays({"other": np.arange(37)})
    for own, (first, _) in traced(df.BatchData(df.JoinData([source(), other]), 4), 9):
        assert first.name == f"example {own} of source 1"


def test_streams_and_lists_of_batches_give_their_own_positions():
    stream = df.DataFromGenerator(lambda: ({"id": i} for i in range(12)))
    names = [found.name for _, (found,) in traced(df.BatchData(stream, 4), 4)]
    assert names == [f"datapoint {i} in pass {n}" for n in (0, 1) for i in (0, 3)]
    batches = [{"id": np.arange(4) + 4 * i} for i in range(5)]
    for own, (found,) in traced(batches, 5):
        assert (found.name, found.point["id"]) == (f"row {own % 4} of batch {own // 4}", own)
