import collections
import itertools
import os
from pathlib import Path

import grain
import jax
import numpy as np
import pytest

from flowtrain import Weighted
from flowtrain.dataflow import (
    BatchData,
    BucketByLength,
    CacheData,
    ConcatData,
    DataFlow,
    DataFromArrayRecord,
    DataFromArrays,
    DataFromGenerator,
    DataFromList,
    FakeData,
    FixedSizeData,
    JoinData,
    LocallyShuffleData,
    MapData,
    MapDataComponent,
    PrefetchData,
    PrintData,
    RandomChooseData,
    RepeatedData,
    SelectComponent,
    TestDataSpeed,
    write_array_record,
)
from tests.helpers import linear, trained


def items(ds):
    """One pass. `list` would ask for the length first."""
    return [point for point in ds]


def plain(value):
    return jax.tree.map(lambda x: x.tolist() if hasattr(x, "tolist") else x, value)


def test_batches_keep_the_structure_of_datapoints():
    Pair = collections.namedtuple("Pair", "a b")
    points = [{"ids": [i, i], "pair": Pair(i, 0.5), "meta": {"name": f"n{i}\0"}} for i in range(3)]
    first, tail = plain(items(BatchData(points, 2)))
    assert first == {
        "ids": [[0, 0], [1, 1]],
        "pair": Pair([0, 1], [0.5, 0.5]),
        "meta": {"name": ["n0\0", "n1\0"]},
    }
    assert tail["ids"] == [[2, 2]]
    assert plain(items(BatchData([[1, 2], [3, 4], [5, 6]], 2, remainder=False))) == [
        [[1, 3], [2, 4]]
    ]
    assert items(BatchData(range(5), 2, collate=sum)) == [1, 5, 4]


def test_ragged_shapes_name_the_field_and_both_shapes():
    with pytest.raises(ValueError, match=r"'a/b'.*\(2, 3\).*\(2, 4\)"):
        items(BatchData([{"a": {"b": np.zeros((2, n))}} for n in (3, 3, 4)], 3))
    with pytest.raises(ValueError, match="same fields"):
        items(BatchData([{"a": 1}, {"a": 1, "b": 2}], 2))


def test_changing_a_datapoint_in_place_never_reaches_the_source():
    def bump(point):
        point["x"] += 1
        return point

    def reusing():
        buffer = np.zeros(2)
        for _ in range(2):
            buffer[:] = 0
            yield {"x": buffer}

    rows = [{"x": np.zeros(2)} for _ in range(2)]
    for source in (
        rows,
        DataFromArrays({"x": np.zeros((2, 2))}),
        CacheData(rows),
        DataFromGenerator(reusing),
    ):
        ds = MapData(source, bump)
        assert plain(items(ds) + items(ds)) == [{"x": [1, 1]}] * 4


def test_a_filter_is_counted_once_and_a_promise_not_at_all():
    calls = []
    odd = BatchData(MapData(range(21), lambda x: calls.append(x) or (x if x % 2 else None)), 4)
    assert (len(odd), len(odd), len(calls)) == (3, 3, 21)
    assert plain(items(odd)) == [[1, 3, 5, 7], [9, 11, 13, 15], [17, 19]]
    assert len(MapData(range(21), lambda x: 1 / 0, drops=False)) == 21


def test_users_classes_and_other_libraries_datasets():
    class Squares(DataFlow):
        def __len__(self):
            return 3

        def __getitem__(self, index):
            return index**2

    class Doubled(DataFromList):
        def __iter__(self):
            return (2 * x for x in super().__iter__())

    assert items(Squares()) == items(MapData(Squares(), int)) == [0, 1, 4]
    assert items(MapData(Doubled([1, 2]), int)) == [2, 4]
    source = grain.MapDataset.range(6).map(lambda x: x + 1)
    assert sorted(items(DataFromList(source, shuffle=True))) == [1, 2, 3, 4, 5, 6]
    assert items(DataFromList(source.filter(lambda x: x > 4), drops=True)) == [5, 6]


def test_combining_stages():
    assert items(ConcatData([[0, 1], [], [2]])) == [0, 1, 2]
    assert items(RepeatedData([0, 1], 2)) == [0, 1, 0, 1]
    assert list(itertools.islice(RepeatedData([0, 1], -1), 5)) == [0, 1, 0, 1, 0]
    assert (
        items(RepeatedData([], -1)) == items(RepeatedData(MapData([1], lambda x: None), -1)) == []
    )
    assert items(JoinData([[[0], [1]], [(2, 3), (4, 5), (6, 7)]])) == [[0, 2, 3], [1, 4, 5]]
    assert items(SelectComponent([[1, 2, 3]], [2, 0])) == [[3, 1]]
    assert items(MapDataComponent([(1, 2)], str, 1)) == [(1, "2")]
    for source in (range(5), MapData(range(5), int), DataFromGenerator(lambda: range(5), 5)):
        ds = FixedSizeData(source, 7)
        assert items(ds) + items(ds) + items(ds) == [i % 5 for i in range(21)]


def test_mixing_gives_exact_shares_evenly_and_covers_each_flow():
    ds = RandomChooseData(
        [(DataFromList(range(700), shuffle=True), 0.7), ([-1, -2], 0.3), ([9999], 0)], 5000
    )
    drawn = np.array(items(ds))
    counts = collections.Counter(drawn.tolist())
    assert counts == {**dict.fromkeys(range(700), 5), -1: 750, -2: 750}
    assert all(abs((part < 0).mean() - 0.3) < 0.07 for part in drawn.reshape(10, -1))
    assert not np.array_equal(drawn < 0, np.array(items(ds)) < 0)


def test_a_local_shuffle_moves_nothing_forward_by_more_than_its_buffer():
    ds = LocallyShuffleData(DataFromGenerator(lambda: range(200)), 10)
    first, second = items(ds), items(ds)
    assert sorted(first) == sorted(second) == list(range(200))
    assert first != second
    assert all(value < place + 10 for place, value in enumerate(first))


def test_a_cache_reads_its_source_once():
    calls = []
    ds = CacheData(MapData(range(30), lambda x: calls.append(x) or x), shuffle=True)
    first, second = items(ds), items(ds)
    assert items(PrefetchData(ds, 3)) == first
    assert sorted(first) == sorted(second) == calls
    assert first != second


@pytest.mark.parametrize("seed", range(5))
def test_buckets_pad_to_the_least_length_and_lose_nothing(seed):
    lengths = np.random.default_rng(seed).integers(0, 17, 101)
    points = [
        {"ids": [i + 1] * n, "tags": np.ones((n, 2), np.int8), "i": i}
        for i, n in enumerate(lengths)
    ]
    ds = BucketByLength(points, 8, [16, 4, 8], pad={"ids": -1, "tags": 0}, mask="real")
    batches = items(ds)
    assert len(ds) == len(batches)
    assert sorted(i for batch in batches for i in batch["i"]) == list(range(101))
    assert sum(len(batch["i"]) < 8 for batch in batches) <= 3
    for batch in batches:
        for ids, real, i in zip(batch["ids"], batch["real"], batch["i"], strict=True):
            assert len(ids) == min(limit for limit in (4, 8, 16) if limit >= lengths[i])
            assert ids[real].tolist() == points[i]["ids"]
            assert set(ids[~real]) <= {-1}
        assert batch["ids"].dtype.kind == "i"


def test_training_on_buckets_compiles_once_a_length_and_skips_short_batches():
    shapes = []

    def loss(outputs, batch, ctx):
        shapes.append(batch["ids"].shape)
        return {"loss": Weighted(batch["ids"] * outputs.sum(), batch["real"])}

    points = [{"ids": [1] * (1 + i % 8)} for i in range(38)]
    ds = BucketByLength(points, 4, [4, 8], pad={"ids": 0}, mask="real")
    run = trained(
        model=linear(loss, forward=lambda params, *_: params["w"]), dataflow=ds, devices=2
    )
    assert run.global_step == 2 * (20 // 4 + 18 // 4)
    assert shapes == [(4, 4), (4, 4), (4, 8)]  # the first is also traced as for one device


def test_fake_data():
    ds = FakeData({"x": (2, 3), "y": ()}, 50, dtype={"x": "float32", "y": "int32"}, domain=(0, 4))
    (batch,) = BatchData(ds, 50)
    assert (batch["x"].shape, batch["x"].dtype, set(batch["y"])) == (
        (50, 2, 3),
        np.float32,
        {0, 1, 2, 3},
    )
    assert len(np.unique(batch["x"])) == 300
    first, second = FakeData([(2,)], 2, random=False)
    assert plain(first) == plain(second)


def test_print_data_and_the_speed_test(capsys):
    ds = PrintData([{"image": np.arange(6, dtype=np.uint8).reshape(2, 3), "name": "a"}] * 9)
    assert TestDataSpeed(ds, size=5).start() > 0
    out = capsys.readouterr().out
    assert out.count("image: uint8[2, 3] in [0, 5]") == 1
    assert "5 datapoints in" in out


def test_records_give_back_what_was_packed_on_any_workers():
    points = [
        {
            "x": np.full((i, 2), i, np.float16),
            "label": np.int32(i),
            "raw": b"\0",
            "text": "é",
            "more": (1, [2.5], None),
            "names": np.array(["a", "b"], object),
        }
        for i in range(40)
    ]
    assert write_array_record(points[:15], "dätä/a.array_record") == 15
    write_array_record(points[15:], "dätä/b.array_record")
    ds = DataFromArrayRecord(sorted(Path("dätä").iterdir()))
    for flow_ in (
        ds,
        PrefetchData(BatchData(ds, 1, collate=lambda rows: rows[0]), 4),
        PrefetchData(ds, 2, True),
    ):
        assert repr(items(flow_)) == repr(points)
    with pytest.raises(FileExistsError):
        write_array_record(points, "dätä/a.array_record")
    with pytest.raises(TypeError, match="Cannot store a set"):
        write_array_record([*points, {"x": {1}}], "dätä/c.array_record")
    assert len(os.listdir("dätä")) == 2
    Path("cut").write_bytes(Path("dätä/a.array_record").read_bytes()[:70000])
    with pytest.raises(ValueError, match="cut is not a whole ArrayRecord"):
        DataFromArrayRecord("cut")


BAD = {
    r"'x' is \(2,\).*'y' is \(3,\)": lambda: DataFromArrays({"x": np.ones(2), "y": np.ones(3)}),
    "Name each array": lambda: DataFromArrays(np.ones(2)),
    "without calling it": lambda: DataFromGenerator(x for x in [1]),
    "DataFromGenerator for a function": lambda: BatchData(iter([1]), 1),
    "batch_size must be at least 1": lambda: BatchData([1], 0),
    "remove drops=False": lambda: MapData([1], lambda x: None, drops=False),
    "drops=True": lambda: DataFromList([None]),
    "Did you mean 'image'": lambda: SelectComponent([{"image": 1}], ["img"]),
    "more than one flow": lambda: JoinData([[{"a": 1}], [{"a": 2}]]),
    "empty dataflow": lambda: FixedSizeData([], 1),
    "needs size=": lambda: RandomChooseData([(DataFromGenerator(list), 1)]),
    "larger size": lambda: RandomChooseData([([1], 1), ([2], 1e-9)]),
    "length 3, but its bucket holds 2": lambda: BucketByLength(
        [{"a": [1] * 3}], 1, [2], pad={"a": 0}
    ),
    "has no length": lambda: len(RepeatedData([1], -1)),
}


@pytest.mark.parametrize("message", BAD)
def test_bad_input_names_the_cause(message):
    with pytest.raises((ValueError, TypeError, KeyError), match=message):
        items(BAD[message]())
