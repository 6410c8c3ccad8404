"""Each example carries its own id, which tracing must find without looking at it."""

import itertools
import json
from pathlib import Path

import numpy as np
import pyarrow
import pyarrow.parquet
import pytest

from flowtrain import dataflow as df
from flowtrain.dataflow import lineage
from flowtrain.dataflow.reader import BEGINNING, Reader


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


def traced(ds, steps, seed=3, every=3):
    reader = Reader(ds, seed)
    try:
        pairs = itertools.pairwise(itertools.chain([(None, BEGINNING)], reader.training_batches()))
        for (_, before), (batch, after) in itertools.islice(pairs, 0, steps, every):
            for row in (0, len(batch["id"]) - 1):
                yield batch["id"][row], lineage.trace(ds, seed, before, after, row)
    finally:
        reader.close()


@pytest.mark.parametrize("batcher", BATCHERS)
@pytest.mark.parametrize("stage", STAGES)
def test_each_stage_leads_back_to_the_example(stage, batcher):
    for own, (found,) in traced(batcher(STAGES[stage](source())), 25):
        assert found.point["id"] == own
        assert found.name.split()[:2] == ["example", str(own % 1000)]


@pytest.mark.parametrize("seed", range(40))
def test_any_pipeline_gives_the_right_example(seed):
    rng = np.random.default_rng(seed)
    ds = source()
    for name in rng.choice(list(STAGES), 3, replace=False):
        ds = STAGES[name](ds)
    for own, (found,) in traced(BATCHERS[seed % 4](ds), 20, seed):
        assert found.point["id"] == own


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


def documents(first, count=300, seed=0):
    """Each token is its document's index plus `first`. Some are empty, and some fill many rows."""
    sizes = np.random.default_rng(seed).choice([0, 1, 2, 3, 5, 8, 19, 70], count)
    return df.DataFromList([{"id": [first + i] * size} for i, size in enumerate(sizes)], True)


@pytest.mark.parametrize("fill", [False, True])
@pytest.mark.parametrize("around", ["nothing", "filter", "mixture", "schedule", "repeat"])
def test_a_packed_row_leads_back_to_each_of_its_documents(around, fill):
    def pack(ds):
        return df.PackSequences(ds, 8, "id", fill=fill)

    one, other = documents(1), documents(1001, 20)
    ds = {
        "nothing": lambda: pack(one),
        "filter": lambda: pack(df.MapData(one, lambda x: None if len(x["id"]) == 2 else x)),
        "mixture": lambda: pack(df.RandomChooseData([(one, 0.8), (other, 0.2)], 200)),
        "schedule": lambda: df.RandomChooseData(
            [(pack(one), lambda drawn: 3), (pack(other), lambda drawn: 1)], 256
        ),
        "repeat": lambda: df.RepeatedData(pack(other), -1),
    }[around]()
    for row, found in traced(df.BatchData(ds, 16), 80, every=3):
        ids = [own for own, _ in itertools.groupby(row[row > 0].tolist())]
        assert [own for own, _ in itertools.groupby(x.point["id"][0] for x in found)] == ids
        assert {int(x.name.split()[1]) for x in found} == {own % 1000 - 1 for own in ids}


def test_a_row_late_in_a_stream_is_found_without_reading_the_pass_again():
    read = []
    ds = df.MapData(documents(1, 4000), lambda point: read.append(1) or point, drops=False)
    ds = df.RandomChooseData([(df.PackSequences(ds, 8, "id"), lambda drawn: 1)], 6400)
    ds = df.BatchData(ds, 16)
    (_, before), (batch, after) = itertools.islice(Reader(ds, 0).training_batches(), 390, 392)
    whole = len(read)
    found = lineage.trace(ds, 0, before, after, 0)
    assert found[0].point["id"][0] == batch["id"][0, 0]
    assert len(read) - whole < whole / 3


def test_files_that_are_streamed_give_their_lines_and_rows():
    for name in "abc":
        points = [{"id": f"{Path(name).absolute()}.x {n}"} for n in range(1, 40)]
        Path(f"{name}.jsonl").write_text("".join(f"{json.dumps(point)}\n" for point in points))
        Path(f"{name}.json").write_text(json.dumps(points, indent=1))
        pyarrow.parquet.write_table(pyarrow.Table.from_pylist(points), f"{name}.parquet", 7)
    for read, suffix, unit in (
        (df.DataFromJsonLines, ".jsonl", "line"),
        (df.DataFromJsonLines, ".json", "item"),
        (df.DataFromParquet, ".parquet", "row"),
    ):
        ds = read([name + suffix for name in "abc"], shuffle_files=True)
        for own, (found,) in traced(df.BatchData(ds, 5), 50):
            path, number = own.rsplit(".x ", 1)
            assert found == (f"{unit} {number} of {path}{suffix}", {"id": own})
