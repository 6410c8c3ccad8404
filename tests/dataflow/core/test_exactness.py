"""Data is a pure function of (seed, position)."""

import collections
import random

import numpy as np
import pytest

from flowtrain.dataflow import (
    AugmentImageComponent,
    BatchData,
    ConcatData,
    DataFromArrays,
    DataFromList,
    FixedSizeData,
    MapData,
    PrefetchData,
    RandomChooseData,
    RandomMapData,
    RepeatedData,
    TokenizeData,
    imgaug,
)
from flowtrain.dataflow.core.datapoints import Share
from flowtrain.dataflow.reader import Reader
from flowtrain.dataflow.text import packing
from tests.dataflow.pipelines import (
    Counting,
    Spy,
    Wrapping,
    as_document,
    as_point,
    column,
    draw,
    from_grain,
    in_files,
    numbers,
    packed,
    random_pipeline,
    read,
)
from tests.helpers import assert_identical


@pytest.mark.parametrize("size", [1, 10, 65_537])
@pytest.mark.slow
def test_each_example_comes_once_whatever_the_workers(size):
    def pipeline():
        return BatchData(RandomMapData(numbers(size), draw, drops=size == 10), 1000)

    alone = [batch for batch in pipeline()]
    assert sorted(column(alone)) == list(range(size))
    assert len(set(column(alone, "draw"))) == size
    for workers, processes in ((1, False), (5, False), (1, True), (3, True)):
        parallel = [batch for batch in PrefetchData(pipeline(), workers, processes)]
        assert column(parallel) == column(alone)
        assert column(parallel, "draw") == column(alone, "draw")


def test_every_size_is_permuted():
    for size in [*range(1, 70), 262_144, 262_145, 1_000_003]:
        order = np.concatenate([batch["id"] for batch in BatchData(numbers(size), 1 << 16)])
        assert np.array_equal(np.sort(order), np.arange(size))
        assert size < 1000 or abs(np.corrcoef(order[1:], order[:-1])[0, 1]) < 0.01


@pytest.mark.slow
def test_a_small_shuffle_is_uniform():
    ds = RepeatedData(BatchData(numbers(5), 5), 6000)
    counts = collections.Counter(tuple(batch["id"].tolist()) for batch in ds)
    chi_square = sum((count - 50) ** 2 / 50 for count in counts.values())
    assert len(counts) == 120
    assert chi_square < 175  # exceeded by chance once in 1,500


def test_order_and_draws_are_those_that_checkpoints_rely_on():
    ((batch, _),) = read(BatchData(RandomMapData(numbers(1000), draw), 4), 1, seed=7)
    assert batch["id"] == [408, 555, 699, 646]
    assert batch["draw"][0] == 0.008705039424842131


def test_draws_differ_between_examples_passes_stages_branches_and_seeds():
    def stage(ds, name):
        return RandomMapData(ds, lambda point, rng: {**point, name: rng.random()}, drops=False)

    branch = stage(stage(numbers(50), "a"), "b")
    ds = BatchData(stage(ConcatData([branch, branch]), "c"), 100)
    batches = [batch for seed in (0, 1) for batch, _ in read(ds, 2, seed)]
    assert len({x for batch in batches for name in "abc" for x in batch[name]}) == 4 * 100 * 3
    assert len({tuple(batch["id"][i : i + 50]) for batch in batches for i in (0, 50)}) == 8


def test_each_bare_loop_is_the_next_pass_and_does_not_affect_a_trainer():
    ds = BatchData(numbers(20), 20)
    before = read(ds, 3)
    assert [next(iter(ds))["id"].tolist() for _ in range(3)] == [batch["id"] for batch, _ in before]
    assert read(ds, 3) == before


@pytest.mark.parametrize(
    "seed", [*range(45), *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(45, 120))]
)
def test_random_pipelines_ignore_workers_and_seek_exactly(seed, monkeypatch):
    monkeypatch.setattr(packing, "_GROUP_ROWS", 5)  # so that these short passes have several

    def build(prefetch):
        rng = random.Random(seed)
        ds = prefetch(
            BatchData(random_pipeline(rng, prefetch, rng.randint(0, 3)), rng.randint(1, 4))
        )
        after = [ds, RepeatedData(ds, -1), FixedSizeData(ds, 3), RandomMapData(ds, draw)]
        return rng.choice(after)

    other = random.Random(-seed)

    def sometimes(ds):
        return PrefetchData(ds, other.randint(1, 3)) if other.random() < 0.5 else ds

    expected = read(build(lambda ds: ds), 40, seed)
    parallel = build(sometimes)
    if seed % 15 == 0:
        parallel = PrefetchData(build(lambda ds: ds), 2, processes=True)
    assert [batch for batch, _ in read(parallel, 40, seed, width=7)] == [
        batch for batch, _ in expected
    ]
    for cut in other.sample(range(39), 2):
        resumed = read(parallel, 39 - cut, seed, expected[cut][1])
        assert [batch for batch, _ in resumed] == [batch for batch, _ in expected[cut + 1 :]]


TEXT_STAGES = {
    "files": lambda: RandomMapData(in_files([{"id": i, "draw": 0.0} for i in range(90)]), draw),
    "stream": lambda: RandomMapData(from_grain([{"id": 1, "draw": 0.0}] * 90, True), draw),
    "cache": lambda: MapData(TokenizeData(numbers(90), as_document, None, shuffle=True), as_point),
    "packing": lambda: packed(RandomMapData(numbers(90), draw)),
    "mixture": lambda: RandomChooseData([(numbers(30), lambda n: n), (numbers(70), 50)]),
}


@pytest.mark.parametrize("name", TEXT_STAGES)
@pytest.mark.slow
def test_the_stages_for_text_ignore_worker_processes(name):
    expected = read(BatchData(TEXT_STAGES[name](), 4), 90)
    parallel = PrefetchData(BatchData(TEXT_STAGES[name](), 4), 1, processes=True)
    resumed = read(parallel, 79, start=expected[10][1])
    assert [batch for batch, _ in resumed] == [batch for batch, _ in expected[11:]]


@pytest.mark.parametrize("size", [3, 50, 64])
def test_making_many_batches_at_a_time_changes_nothing(size):
    images = np.random.default_rng(0).integers(0, 9, (size, 2, 2, 1), np.uint8)
    source = AugmentImageComponent(
        DataFromArrays({"image": images}, True), [imgaug.Flip(horiz=True)]
    )
    for ds in (BatchData(source, 3), RepeatedData(PrefetchData(BatchData(source, 2), 2), 2)):
        narrow, wide = read(ds, 70), read(ds, 70, width=8)
        assert [batch for batch, _ in wide] == [batch for batch, _ in narrow]
        for cut in (0, 7, 11, 26):
            assert [b for b, _ in read(ds, 20, start=wide[cut][1])] == [
                b for b, _ in narrow[cut + 1 :][:20]
            ]


SEEKABLE = [
    lambda ds: BatchData(ds, 4),
    lambda ds: BatchData(RandomMapData(ds, draw), 4),
    lambda ds: BatchData(MapData(ds, lambda point: point if point["id"] % 9 else None), 4),
    lambda ds: RepeatedData(BatchData(MapData(ds, dict), 4), -1),
    lambda ds: BatchData(FixedSizeData(ConcatData([ds, ds]), 700), 4),
    lambda ds: BatchData(RandomChooseData([(ds, 1), (ds, 3)]), 4),
    lambda ds: BatchData(RandomChooseData([(ds, 1), (ds, lambda drawn: drawn / 500)], 700), 4),
]


@pytest.mark.parametrize("stages", SEEKABLE)
def test_a_seek_reads_nothing_that_came_before(stages):
    spy = Spy(1000)
    ds = stages(DataFromList(spy, shuffle=True))
    *_, (_, position), expected = read(ds, 420)
    spy.asked.clear()
    assert read(ds, 1, start=position) == [expected]
    assert len(spy.asked) <= 8


def test_a_trillion_examples_need_no_index():
    ((batch, _),) = read(BatchData(DataFromList(Spy(10**12), shuffle=True), 100), 1)
    assert len(set(batch["id"])) == 100
    assert 10**11 < max(batch["id"]) < 10**12


@pytest.mark.parametrize("stage", [lambda ds: ds, lambda ds: FixedSizeData(ds, 900)])
def test_a_stream_with_a_state_dict_resumes_without_replay(stage, caplog):
    source = Counting(1000)
    ds = BatchData(stage(RandomMapData(source, draw)), 4)
    *_, (_, position), expected = read(ds, 100)
    source.made.clear()
    assert read(ds, 1, start=position) == [expected]
    assert 384 <= source.made[0] <= 396
    assert len(source.made) <= 33
    assert not caplog.text


def test_a_state_dict_that_leads_to_other_data_is_reported_at_the_resume(caplog):
    class Late(Counting):
        def __iter__(self):
            while self.next < self.size:
                yield {"id": self.next}
                self.next += 1

    ds = BatchData(Late(9), 2)
    ((_, position),) = read(ds, 1)
    assert not caplog.text
    read(ds, 1, start=position)
    assert "before each yield" in caplog.text


def test_each_host_reads_only_its_share():
    def pipeline(spy):
        points = RandomMapData(DataFromList(spy, shuffle=True), draw, drops=False)
        return PrefetchData(BatchData(points, 12), 1)

    *whole, tail = pipeline(Spy(50))
    for host in range(3):
        spy = Spy(50)
        *parts, last = Reader(pipeline(spy), 0, Share(host, 3, 6)).evaluation_batches()
        for part, batch in zip(parts, whole, strict=True):
            assert_identical(part.batch, {k: v[4 * host : 4 * host + 4] for k, v in batch.items()})
        assert_identical(last, tail)  # which no six devices can split
        assert spy.asked == column([*(part.batch for part in parts), tail])


def test_a_stream_inside_a_stream_draws_by_the_seed_and_resumes_exactly():
    ds = BatchData(Wrapping(Wrapping(numbers(12))), 4)
    batches = read(ds, 8)
    assert read(ds, 8) == batches
    assert read(ds, 4, start=batches[3][1]) == batches[4:]
    assert len({x for batch, _ in batches for x in batch["draw"]}) == 32
