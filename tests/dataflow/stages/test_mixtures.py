"""`RandomChooseData`, with weights that are fixed and with weights that change."""

import collections
import itertools

import numpy as np
import pytest

from flowtrain.dataflow import (
    BatchData,
    DataFromGenerator,
    DataFromList,
    LocallyShuffleData,
    MapData,
    MapDataComponent,
    RandomChooseData,
    RepeatedData,
)
from flowtrain.dataflow.core.chunk import Cursor
from flowtrain.dataflow.reader import Position
from tests.dataflow.pipelines import Counting, in_files, numbers, read
from tests.dataflow.support import assert_resumes_from_a_checkpoint

KINDS = {
    "indexed": lambda items: DataFromList(items, shuffle=True),
    "filtered": lambda items: MapData(
        DataFromList([*items, ""], shuffle=True), lambda x: x or None
    ),
    "without a length": lambda items: DataFromGenerator(lambda: iter(items)),
    "buffered": lambda items: LocallyShuffleData(items, 10),
}


def passes(ds, count):
    return [point for _ in range(count) for point in ds]


def named(name, count):
    return [(name, number) for number in range(count)]


@pytest.mark.parametrize("kind", KINDS)
def test_no_item_comes_again_before_its_source_is_used_up(kind):
    sizes = {"a": 700, "b": 130}
    a, b = (KINDS[kind](named(name, size)) for name, size in sizes.items())
    drawn = passes(RandomChooseData([(a, 1), (b, lambda n: n // 500 % 3)], 333), 12)
    for name, size in sizes.items():
        own = [number for source, number in drawn if source == name]
        rounds = [own[start : start + size] for start in range(0, len(own), size)]
        assert len(rounds) > 2
        assert all(len(set(one)) == len(one) for one in rounds)
        assert (rounds[0] != rounds[1]) == (kind != "without a length")


@pytest.mark.parametrize("seed", range(8))
def test_the_counts_follow_the_weights(seed):
    rng, total = np.random.default_rng(seed), 6400
    curves = rng.random((rng.integers(2, 6), 4)) ** 4
    knots = np.linspace(0, total, 4)
    flows = [([i], lambda n, y=y: np.interp(n, knots, y)) for i, y in enumerate(curves)]
    drawn = np.array(passes(RandomChooseData(flows, total // 5), 5))
    weights = np.array([np.interp(np.arange(0, total, 64), knots, y) for y in curves])
    expected = np.cumsum(64 * weights / weights.sum(axis=0), axis=1)
    actual = [np.cumsum(drawn == i)[63::64] for i in range(len(curves))]
    assert np.abs(actual - expected).max() < 1.5


def test_a_tiny_weight_gets_its_share_and_a_zero_gets_nothing():
    flows = [(["common"], lambda n: 1), (["rare"], 1 / 999), (["never"], 0), ([], lambda n: 0)]
    assert collections.Counter(RandomChooseData(flows, 5000)) == {"common": 4995, "rare": 5}


@pytest.mark.parametrize("switch", [1, 63, 64, 1001, 10**9 + 7])
def test_a_switch_is_exact_and_a_far_seek_is_quick(switch):
    calls = itertools.count()

    def before(drawn):
        next(calls)
        return drawn < switch

    flows = [
        (DataFromList(range(10**12)), before),
        (DataFromList(range(10**12)), lambda n: n >= switch),
    ]
    ds = BatchData(MapData(RandomChooseData(flows, 1000), lambda x: {"id": x}, drops=False), 1)
    pass_num, position = divmod(switch - 1, 1000)
    batches = read(ds, 3, start=Position(pass_num, Cursor(position)))
    assert [batch["id"] for batch, _ in batches] == [[switch - 1], [0], [1]]
    assert next(calls) < 25_000


def test_the_order_is_random_and_depends_on_neither_the_size_nor_the_kind_of_input():
    def drawn(size, seed=0, wrap=lambda ds: ds):
        flows = [(wrap(numbers(50)), lambda n: 1 + n / 100), (wrap([{"id": -1, "draw": 0.0}]), 2)]
        return [batch for batch, _ in read(BatchData(RandomChooseData(flows, size), 10), 60, seed)]

    assert drawn(100) == drawn(250) == drawn(100, wrap=lambda ds: MapData(ds, dict))
    signs = [np.sign([batch["id"] for batch in drawn(100, seed)]) < 0 for seed in (0, 1)]
    assert 0.3 < (signs[0] != signs[1]).mean() < 0.7


def test_a_later_pass_over_streams_is_found_without_any_saved_state():
    def build():
        return BatchData(RandomChooseData([(Counting(70), 1), (Counting(9), np.log1p)], 40), 4)

    expected = [batch for batch, _ in read(build(), 60)]
    assert [batch for batch, _ in read(build(), 8, start=Position(5, Cursor(2)))] == expected[52:]


def odd(size):
    return MapData(numbers(size), lambda point: point if point["id"] % 2 else None)


EDITS = [
    lambda: RandomChooseData([(odd(90), 9), (odd(50), 1)], 200),
    lambda: RandomChooseData([(odd(90), 1), (odd(50), 1), (odd(70), 1)], 200),
    lambda: RandomChooseData([(odd(90), lambda drawn: 1), (odd(50), 1)], 200),
    lambda: RepeatedData(RandomChooseData([(odd(90), 1), (odd(50), 1)], 200), -1),
]


@pytest.mark.parametrize("edited", EDITS)
def test_after_an_edit_of_the_script_the_same_position_is_found(edited):
    before = BatchData(RandomChooseData([(odd(90), 1), (odd(50), 1)], 200), 4)
    position = read(before, 30)[-1][1]
    ds = BatchData(edited(), 4)
    assert [x for x, _ in read(ds, 30, start=position)] == [x for x, _ in read(ds, 60)[30:]]


@pytest.mark.parametrize("source", [numbers, Counting])
def test_a_branch_with_other_weights_goes_on_in_each_source(source):
    def build(weight):
        negative = MapDataComponent(source(900), lambda x: -1 - x, "id")
        return BatchData(RandomChooseData([(source(900), 1), (negative, weight)], 256), 8)

    parent = read(build(lambda drawn: 0.2), 48)
    branch = read(build(lambda drawn: 0.2 if drawn < 384 else 3), 48, start=parent[-1][1])
    drawn = np.ravel([batch["id"] for batch, _ in parent + branch])
    assert len(set(drawn)) == 768
    assert ((drawn[:384] < 0).sum(), (drawn[384:] < 0).sum()) == (64, 288)


@pytest.mark.parametrize("with_files", [False, True])
def test_a_fixed_mixture_of_streams_resumes_from_a_checkpoint(with_files):
    def build():
        points = [{"id": number, "draw": 0.0} for number in range(150)]
        first = in_files(points) if with_files else odd(150)
        return BatchData(RandomChooseData([(first, 1), (Counting(70), 2)], 200), 8)

    assert_resumes_from_a_checkpoint(build, "id", steps=60)


BAD = {
    "after 0 datapoints they are": [([1], lambda n: 0)],
    r"after 164 datapoints they are \[-64": [([1], lambda n: 100 - n), ([2], 1)],
    r"they are \[nan": [([1], lambda n: np.nan)],
    "must be one number": [([1], lambda n: (0.5, 0.5))],
    "empty dataflow": [([], lambda n: 1), ([1], 1)],
    "an empty dataflow": [(DataFromGenerator(list), lambda n: 1)],
}


@pytest.mark.parametrize("message", BAD)
def test_a_bad_weight_or_input_is_refused(message):
    with pytest.raises((TypeError, ValueError), match=message):
        list(RandomChooseData(BAD[message], 200))


def test_each_of_many_sources_gives_its_items_once_and_in_order():
    found = list(RandomChooseData([(range(3 * n, 3 * n + 3), 1) for n in range(1000)]))
    assert sorted(found, key=lambda item: item // 3) == list(range(3000)) != found


def test_changing_weights_keep_their_released_order():
    flows = [(range(100 * n, 100 * n + 100), lambda at, n=n: 1 + n * at % 7) for n in range(90)]
    assert list(RandomChooseData(flows))[::1500] == [1600, 2618, 3936, 5855, 2074, 492]


RELEASED = [
    (
        numbers,
        [
            [-44, 690, 392, 531, 122, 565],
            [-17, 404, 407, 256, -32, -7],
            [-30, 223, 144, 446, 308, 175],
        ],
    ),
    (Counting, [[-44, 0, 1, 2, 3, 4], [-17, 96, 97, 98, -32, -7], [-30, *range(358, 363)]]),
]


@pytest.mark.parametrize(("source", "released"), RELEASED)
def test_fixed_weights_keep_their_released_order(source, released):
    negative = MapDataComponent(numbers(50), lambda x: -1 - x, "id")
    ds = BatchData(RandomChooseData([(negative, 1), (source(700), 2)], 1500), 6)
    batches = read(ds, 440, seed=7)
    assert [batches[number][0]["id"] for number in (0, 200, 439)] == released
    # Earlier checkpoints have no anchor here.
    assert read(ds, 1, 7, Position(0, Cursor(200)))[0][0]["id"] == released[1]
