"""The streams of Grain and of Hugging Face, built from local files."""

import json
from pathlib import Path

import datasets
import grain
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from flowtrain.dataflow import (
    BatchData,
    DataFromList,
    DataFromStream,
    FixedSizeData,
    MapData,
    RandomChooseData,
)
from tests.dataflow.pipelines import read
from tests.dataflow.support import assert_resumes_from_a_checkpoint

SIZE = 400
SERIAL = grain.ReadOptions(num_threads=0, prefetch_buffer_size=0)


@pytest.fixture(autouse=True)
def _offline(monkeypatch, tmp_path):
    for name in ("HF_HUB_OFFLINE", "HF_DATASETS_OFFLINE"):
        monkeypatch.setenv(name, "1")
        monkeypatch.setattr(datasets.config, name, True)
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "hub-cache")


def hugging_face(kind="json", first=0):
    names = []
    for start in range(first, first + SIZE, SIZE // 4):
        rows = [{"id": number} for number in range(start, start + SIZE // 4)]
        names.append(str(Path(f"{start:04}.{kind}").absolute()))
        if kind == "json":
            Path(names[-1]).write_text("".join(json.dumps(row) + "\n" for row in rows))
        else:
            pq.write_table(pa.Table.from_pylist(rows), names[-1], row_group_size=30)
    return getattr(datasets.IterableDataset, f"from_{kind}")(names)


def from_grain(first=0, options=SERIAL):
    points = grain.MapDataset.range(first, first + SIZE).map(lambda number: {"id": number})
    return points.to_iter_dataset(options)


def ids(ds):
    return [point["id"] for point in ds]


STREAMS = {
    "json": hugging_face,
    "parquet": lambda: hugging_face("parquet").filter(lambda point: point["id"] % 7),
    "batched map": lambda: hugging_face().map(dict, batched=True, batch_size=45),
    "interleaved": lambda: datasets.interleave_datasets(
        [hugging_face(), hugging_face(first=SIZE)], [0.3, 0.7], seed=0
    ),
    "grain": lambda: from_grain(options=grain.ReadOptions(2, 8)),
    "grain's mix": lambda: grain.IterDataset.mix([from_grain(), from_grain(SIZE)], [1, 2]),
    "grain's shuffle": lambda: grain.experimental.WindowShuffleIterDataset(
        from_grain(), window_size=200, seed=1
    ),
}


@pytest.mark.parametrize("name", STREAMS)
@pytest.mark.parametrize("shuffle", [False, True])
def test_a_stream_resumes_through_its_own_state(name, shuffle, caplog):
    stream = STREAMS[name]()
    assert ids(DataFromStream(stream)) == ids(stream)
    ds = BatchData(DataFromStream(stream, shuffle, buffer_size=50), 7)
    expected = read(ds, 130)
    position = expected[20][1]
    for cut in (20, 50, 80):  # each resume starts from what a resumed reader gave
        resumed = read(ds, 30, start=position)
        assert [x for x, _ in resumed] == [x for x, _ in expected[cut + 1 : cut + 31]]
        position = resumed[-1][1]
    assert "read again" not in caplog.text


@pytest.mark.parametrize("build", [hugging_face, from_grain])
def test_each_pass_and_seed_has_its_own_order(build):
    stream = build()
    ds = BatchData(DataFromStream(stream, True, size=SIZE, buffer_size=64), SIZE)
    orders = [batch["id"] for seed in (0, 1) for batch, _ in read(ds, 3, seed)]
    assert all(sorted(order) == list(range(SIZE)) for order in orders)
    assert len(set(map(tuple, orders))) == 6
    assert all((np.diff(order) == 1).mean() < 0.1 for order in orders)
    assert ids(stream) == list(range(SIZE))  # the user's object is as it was


def test_a_stream_goes_straight_into_a_stage():
    ds = MapData(hugging_face().shuffle(seed=0, buffer_size=20), dict)
    first, second = ids(ds), ids(ds)
    assert first != second
    assert sorted(first) == sorted(second) == ids(MapData(from_grain(), dict))


@pytest.mark.parametrize("shuffle", [False, True])
def test_held_out_examples_stay_out_in_every_pass(shuffle):
    plain = hugging_face()
    shuffled = plain.shuffle(seed=0, buffer_size=20)
    for whole, rest in (
        (shuffled, shuffled.skip(50).map(dict)),
        (plain, plain.skip(50).shuffle(0)),
    ):
        train = DataFromStream(rest, shuffle)
        passes = [ids(train) for _ in range(3)]
        expected = sorted(set(range(SIZE)) - set(ids(whole.take(50))))
        assert all(sorted(one) == expected for one in passes)
        assert (passes[1] != passes[2]) == (shuffle or whole is plain)


def test_streams_go_on_from_one_pass_of_a_mixture_to_the_next():
    ds = RandomChooseData([(hugging_face(), 0.7), (from_grain(SIZE), 0.3)], 10)
    drawn = np.array([ids(ds) for _ in range(20)])
    assert (drawn < SIZE).sum(axis=1).tolist() == [7] * 20
    assert drawn[drawn < SIZE].tolist() == list(range(140))
    assert drawn[drawn >= SIZE].tolist() == list(range(SIZE, SIZE + 60))
    limited = FixedSizeData(from_grain(), 300)
    assert ids(limited) + ids(limited) == [*range(SIZE), *range(200)]


def test_a_state_that_loses_its_buffer_is_not_trusted(caplog):
    ds = BatchData(hugging_face().shuffle(seed=0, buffer_size=40), 7)
    expected = read(ds, 100)
    for cut in (11, 53, 70):
        resumed = read(ds, 20, start=expected[cut][1])
        assert [x for x, _ in resumed] == [x for x, _ in expected[cut + 1 : cut + 21]]
    assert "DataFromStream(stream, shuffle=True)" in caplog.text


@pytest.mark.parametrize("name", ["interleaved", "grain's mix"])
def test_the_state_survives_a_checkpoint(name, caplog):
    assert_resumes_from_a_checkpoint(lambda: BatchData(STREAMS[name](), 8), "id", steps=48)
    assert "read again" not in caplog.text


@pytest.mark.parametrize("build", [hugging_face, from_grain])
def test_a_resume_does_not_read_the_pass_again(build):
    seen = []

    def noted(point):
        seen.append(point["id"])
        return point

    ds = BatchData(build().map(noted), 8)
    *_, (_, position), expected = read(ds, 40)
    seen.clear()
    assert read(ds, 1, start=position)[0][0] == expected[0]
    assert min(seen) >= 280


def test_what_is_no_such_stream_is_refused():
    with pytest.raises(TypeError, match="pick one"):
        DataFromStream({"train": from_grain()})
    with pytest.raises(TypeError, match=r"to_iter_dataset\(\)"):
        list(DataFromStream(lambda seed: grain.MapDataset.range(3)))
    with pytest.raises(TypeError, match="Use DataFromStream"):
        DataFromList(from_grain(), shuffle=True)
