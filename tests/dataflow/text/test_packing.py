"""Packing documents into rows, checked by taking the rows apart again."""

import collections
import itertools
import tracemalloc

import numpy as np
import pytest

from flowtrain.dataflow import (
    BatchData,
    DataFromGenerator,
    DataFromList,
    MapData,
    PackSequences,
    RandomChooseData,
    RepeatedData,
    TokenizeData,
)
from tests.dataflow.pipelines import Counting, Spy, read
from tests.dataflow.support import assert_resumes_from_a_checkpoint


def documents(lengths):
    """No two tokens are alike, and none is 0."""
    ids = np.split(np.arange(1, sum(lengths) + 1), np.cumsum(lengths)[:-1])
    return [{"ids": part.tolist(), "mask": (part % 3 == 0).tolist()} for part in ids]


def segments(rows, length):
    found = []
    for row in rows:
        assert {array.shape for array in row.values()} == {(length,)}
        assert {row[name].dtype.name for name in ("ids", "segment_ids", "positions")} == {"int32"}
        assert row["mask"].dtype == bool
        assert row["mask"].tolist() == [x > 0 and x % 3 == 0 for x in row["ids"].tolist()]
        tokens = zip(*(row[x].tolist() for x in ("segment_ids", "positions", "ids")), strict=True)
        runs = [(n, list(run)) for n, run in itertools.groupby(tokens, lambda token: token[0])]
        if runs[-1][0] == 0:
            assert set(runs.pop()[1]) == {(0, 0, 0)}
        assert [number for number, _ in runs] == list(range(1, len(runs) + 1)) != []
        for _, run in runs:
            assert [position for _, position, _ in run] == list(range(len(run)))
            found.append([token for _, _, token in run])
    return found


@pytest.mark.parametrize("seed", range(24))
def test_every_token_comes_once_and_only_long_documents_are_cut(seed):
    rng = np.random.default_rng(seed)
    length, count = int(rng.choice([1, 2, 7, 16])), int(rng.choice([1, 5, 600]))
    lengths = rng.integers(0, rng.choice([2, length + 2, 3 * length]), count)
    lengths[rng.integers(count)] = rng.choice([1, 128 * length, 300 * length + 1])
    points = documents(lengths)
    whole = [point["ids"] for point in points]

    pieces = [ids[at : at + length] for ids in whole for at in range(0, len(ids), length)]
    assert sorted(segments(PackSequences(points, length), length)) == pieces

    filled = list(PackSequences(points, length, fill=True))
    by_row = [itertools.groupby(ids, lambda x: (x - 1) // length) for ids in whole]
    assert segments(filled, length) == [list(run) for runs in by_row for _, run in runs]
    assert len(filled) == -(-lengths.sum() // length)


def test_there_is_little_padding_and_no_drift_in_the_rows():
    lengths = np.ceil(np.random.default_rng(0).lognormal(4, 1, 5000)).astype(int)
    ds = PackSequences([{"ids": np.ones(size, int)} for size in lengths], 256)
    ids = np.stack([row["segment_ids"] for row in ds])
    assert len(ds) == len(ids)
    assert np.count_nonzero(ids) == lengths.sum() > 0.98 * ids.size
    # Rows of long documents must not come first, or successive batches would differ in kind.
    counts = ids.max(axis=1)
    assert abs(np.corrcoef(counts[1:], counts[:-1])[0, 1]) < 0.15


def test_documents_that_fit_badly_are_reported(caplog):
    assert len(PackSequences([{"ids": [1] * 11}] * 300, 20)) == 300
    assert "fill=True" in caplog.text


def test_fields_keep_their_names_and_shapes_and_take_their_padding():
    points = [{"tokens": [5, 6], "labels": [-100, 6], "x": np.ones((2, 2), np.float32)}]
    (row,) = PackSequences(points, 3, "tokens", pad={"tokens": 9, "labels": -100})
    assert {name: array.tolist() for name, array in row.items()} == {
        "tokens": [5, 6, 9],
        "labels": [-100, 6, -100],
        "x": [[1, 1], [1, 1], [0, 0]],
        "segment_ids": [1, 1, 0],
        "positions": [0, 1, 0],
    }
    assert list(PackSequences([{"ids": []}], 3)) == list(PackSequences([], 3)) == []


GOOD = {"ids": [1, 2], "mask": [True, False]}
REFUSED = {
    "'label': it is a int": ([{"ids": [1], "label": 3}], {}),
    "'text': it is a str": ([{"ids": [1], "text": "a"}], {}),
    "'mask': it has 1 entries, in a document of 2": ([GOOD] * 300 + [{**GOOD, "mask": [1]}], {}),
    "together with one that has": ([GOOD, {"ids": [1]}], {}),
    "one that has .*'more'": ([GOOD, {**GOOD, "more": [1, 1]}], {}),
    "'words': it holds text": ([{"ids": [1], "words": ["a"]}], {}),
    "after TokenizeData": ([{"ids": "text"}], {}),
    "array of float64": ([{"ids": [0.5]}], {}),
    "2-dimensional": ([{"ids": [[1, 2]]}], {}),
    "do not fit in int32": ([{"ids": [2**31]}], {}),
    "Did you mean 'input_ids'": ([{"input_ids": [1]}], {"key": "inputs_ids"}),
    "takes dicts": ([[1, 2]], {}),
    "adds the field 'positions'": ([{"ids": [1], "positions": [0]}], {}),
    "no field 'masks' to pad": ([GOOD], {"pad": {"masks": 0}}),
    "with -100, which does not fit": ([GOOD], {"pad": {"mask": -100}}),
    "pad names each field": ([GOOD], {"pad": 5}),
    "Put BatchData after it": (BatchData([GOOD], 1), {}),
}


@pytest.mark.parametrize("message", REFUSED)
def test_what_cannot_be_packed_is_refused_by_name(message):
    points, options = REFUSED[message]
    with pytest.raises((KeyError, TypeError, ValueError), match=message):
        list(PackSequences(points, 4, **options))


def to_document(point):
    size = 1500 if point["id"] % 997 == 0 else point["id"] % 11
    return {"ids": np.full(size, point["id"])} if point["id"] % 13 else None


def rising(drawn):
    return drawn / 1000


def pack(ds, fill=False):
    return PackSequences(MapData(ds, to_document), 8, fill=fill)


PIPELINES = {
    "table": lambda table, stream: pack(table),
    "filled": lambda table, stream: pack(table, fill=True),
    "stream": lambda table, stream: pack(stream),
    "fixed mixture": lambda table, stream: pack(
        RandomChooseData([(table, 1), (MapData(table, dict), 2)], 9999)
    ),
    "changing mixture": lambda table, stream: pack(
        RepeatedData(RandomChooseData([(table, 1), (stream, rising)], 500), -1)
    ),
    "short passes": lambda table, stream: pack(
        RandomChooseData([(table, rising), (stream, 9)], 99)
    ),
    "mixture of rows": lambda table, stream: RandomChooseData(
        [(pack(table), 1), (pack(stream), rising)], 1000
    ),
    "fixed mixture of rows": lambda table, stream: RandomChooseData(
        [(pack(table), 1), (pack(stream), 2)], 9999
    ),
}


@pytest.mark.parametrize("name", PIPELINES)
def test_a_resume_is_exact_and_reads_little(name):
    def build():
        spy, stream = Spy(9000), Counting(9000)
        ds = BatchData(PIPELINES[name](DataFromList(spy, shuffle=True), stream), 5)
        return ds, lambda: len(spy.asked) + len(stream.made)

    expected = read(build()[0], 700)
    for cut in (0, 24, 25, 199, 200, 599, 677):
        ds, reads = build()
        resumed = read(ds, 12, start=expected[cut][1])
        assert [batch for batch, _ in resumed] == [x for x, _ in expected[cut + 1 : cut + 13]]
        assert reads() < 1700  # of over 5,000 by the last cut


def test_a_run_over_packed_sources_resumes_from_a_checkpoint():
    def build():
        texts = [[f"{name}{number}" * (number % 4) for number in range(300)] for name in "ab"]
        a, b = (PackSequences(TokenizeData(x, str.encode, shuffle=True), 8) for x in texts)
        return BatchData(RandomChooseData([(a, 0.2), (b, rising)], 200), 16)

    assert_resumes_from_a_checkpoint(build, "ids", steps=48)


@pytest.mark.slow
def test_memory_does_not_grow_with_the_corpus():
    def peak(count):
        texts = DataFromGenerator(lambda: (f"{count} {n}" * 200 for n in range(count)))
        tracemalloc.start()
        try:
            cached = TokenizeData(texts, str.encode, shuffle=True, version=count)
            collections.deque(PackSequences(cached, 256), maxlen=0)
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    assert peak(8000) < 1.3 * peak(1000)
