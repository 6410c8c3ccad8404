"""Training takes only full batches, and still comes to every example."""

import itertools

import numpy as np
import pytest

from flowtrain import dataflow as df
from flowtrain.dataflow import lineage
from flowtrain.dataflow.core.datapoints import Share
from flowtrain.dataflow.reader import BEGINNING, Position, Reader
from tests.helpers import hooks, trained

IDS = np.arange(11)
# Of the last seven examples, each pass takes the four after those of the pass before.
LAST_BATCHES = [[4, 5, 6, 7], [4, 8, 9, 10], [5, 6, 7, 8], [4, 5, 9, 10]]


def table():
    return df.DataFromArrays({"id": IDS})


def stream():
    return df.DataFromGenerator(lambda: ({"id": n} for n in IDS))


def filtered():
    points = [{"id": n} for kept in IDS for n in (kept, -1)]
    return df.MapData(points, lambda point: None if point["id"] < 0 else point)


def own_batches():
    return [{"id": part, "name": [*map(str, part)]} for part in np.split(IDS, [4, 8])]


FLOWS = {
    "arrays": lambda: df.BatchData(table(), 4),
    "no remainder": lambda: df.BatchData(table(), 4, remainder=False),
    "collated": lambda: df.BatchData(table(), 4, collate=lambda x: {"id": [p["id"] for p in x]}),
    "filtered": lambda: df.BatchData(filtered(), 4),
    "workers": lambda: df.PrefetchData(df.BatchData(filtered(), 4), 3),
    "stream": lambda: df.BatchData(stream(), 4),
    "repeated": lambda: df.RepeatedData(df.BatchData(table(), 4), 2),
    "cached batches": lambda: df.CacheData(df.BatchData(table(), 4)),
    "own batches": lambda: df.DataFromList(own_batches()),
    "own stream": lambda: df.DataFromGenerator(lambda: iter(own_batches())),
}


def read(ds, count, start=BEGINNING, width=1, **options):
    reader = Reader(ds, 0, **options)
    try:
        return list(itertools.islice(reader.training_batches(start, width), count))
    finally:
        reader.close()


def ids(placed):
    return [[*map(int, batch["id"])] for batch, _ in placed]


@pytest.mark.parametrize("flow", FLOWS)
def test_the_tail_takes_turns_with_the_last_batch(flow):
    expected = [batch for last in LAST_BATCHES for batch in ([0, 1, 2, 3], last)]
    placed = read(FLOWS[flow](), 8)
    assert ids(placed) == ids(read(FLOWS[flow](), 8, width=5)) == expected
    for done, (_, position) in enumerate(placed, 1):
        assert ids(read(FLOWS[flow](), 8 - done, position)) == expected[done:]


@pytest.mark.parametrize("flow", ["arrays", "filtered", "cached batches", "own batches"])
def test_an_example_of_the_tail_is_traced_to_its_source(flow):
    ds = FLOWS[flow]()
    for (_, before), (batch, after) in itertools.pairwise(read(ds, 8)):
        found = [lineage.trace(ds, 0, before, after, row)[0].point["id"] for row in range(4)]
        assert found == list(batch["id"])


def test_hosts_share_the_last_batch():
    parts = [read(FLOWS["arrays"](), 4, share=Share(number, 2, 2))[-1][0] for number in (0, 1)]
    assert [n for part in parts for n in part.batch["id"]] == LAST_BATCHES[1]


def test_a_small_shuffle_buffer_loses_no_tail():
    placed = read(df.BatchData(df.LocallyShuffleData(stream(), 2), 4), 8)
    assert {n for batch in ids(placed) for n in batch} == set(IDS)


@pytest.mark.parametrize(
    "shuffled",
    [
        lambda: df.DataFromArrays({"id": IDS}, shuffle=True),
        lambda: df.PrefetchData(df.LocallyShuffleData(stream(), 6), 1),
    ],
)
def test_shuffled_data_is_trained_on_as_it_comes(shuffled):
    ds = df.BatchData(shuffled(), 4, remainder=False)
    assert ids(read(ds, 6)) == [batch["id"].tolist() for _ in range(3) for batch in ds]


def test_a_bucket_that_never_fills_is_trained_on():
    points = [{"id": n, "words": [n + 1] * (5 if n == 3 else 2)} for n in range(10)]
    ds = df.BucketByLength(points, 4, [2, 6], pad={"words": 0}, mask="real")
    placed = read(ds, 4)
    assert ids(placed) == [[0, 1, 2, 4], [5, 6, 7, 8], [0, 1, 2, 4], [5, 6, 9, 3]]
    last = placed[-1][0]
    assert last["words"][2:].tolist() == [[10, 10, 0, 0, 0, 0], [4, 4, 4, 4, 4, 0]]
    assert (last["real"] == (last["words"] > 0)).all()


def test_batches_that_cannot_be_joined_take_turns_whole():
    made = [{**batch, "x": np.ones((len(batch["id"]), n))} for n, batch in enumerate(own_batches())]
    assert ids(read(df.DataFromList(made), 4))[1::2] == [[4, 5, 6, 7], [8, 9, 10]]


def test_an_error_in_the_data_comes_after_the_batches_before_it():
    passes = itertools.count()

    def points():
        is_faulty = next(passes) > 0
        yield from ({"id": n} for n in range(8))
        if is_faulty:
            raise OSError("unreadable")

    batches = Reader(df.BatchData(df.DataFromGenerator(points), 4), 0).training_batches()
    assert len(list(itertools.islice(batches, 4))) == 4
    with pytest.raises(OSError, match="unreadable"):
        next(batches)


def test_a_trainer_sees_every_example_in_epochs_of_the_same_length():
    x = np.zeros((31, 4), np.float32)
    x[:16, 0] = x[16:, 3] = 1
    seen = []
    note = hooks(
        trigger=lambda self: seen.append((self.global_step, self.trainer.params["w"][3, 0]))
    )
    trained(
        note, dataflow=df.BatchData(df.DataFromArrays({"x": x, "label": np.zeros(31, int)}), 16)
    )
    assert [step for step, _ in seen] == [1, 2]
    assert seen[1][1] > seen[0][1]


@pytest.mark.parametrize("endless", [False, True])
def test_a_fixed_size_goes_on_in_a_stream_of_unknown_length(endless):
    made = []

    def points():
        for n in itertools.count() if endless else IDS:
            made.append(n)
            yield {"id": n % 11}

    def build():
        return df.BatchData(df.FixedSizeData(df.DataFromGenerator(points), 8), 4)

    expected = (np.arange(800) % 11).reshape(-1, 4).tolist()
    placed = read(build(), 200)
    assert ids(placed) == expected
    assert len(made) < 900  # nothing is replayed
    for done in (1, 2, 5, 6):
        assert ids(read(build(), 6, placed[done - 1][1])) == expected[done : done + 6]
    assert ids(read(build(), 4, Position(3))) == expected[6:10]


def test_a_fixed_size_goes_on_in_an_endless_repeat():
    ds = df.BatchData(df.FixedSizeData(df.RepeatedData(table(), -1), 4), 4)
    assert ids(read(ds, 4)) == (np.arange(16) % 11).reshape(-1, 4).tolist()


def test_a_join_that_would_always_cut_an_input_short_is_refused():
    def first_batch(longer):
        return Reader(df.BatchData(df.JoinData([[{"y": 0}] * 4, longer]), 4), 0).first_batch(True)

    with pytest.raises(ValueError, match=r"never be trained on.*FixedSizeData\(ds, 4\)"):
        first_batch(table())
    assert first_batch(df.FixedSizeData(table(), 4))["id"].tolist() == [0, 1, 2, 3]
    assert first_batch(df.RepeatedData([{"id": 7}], 9))["id"].tolist() == [7] * 4
    assert len(first_batch(df.DataFromArrays({"id": IDS}, shuffle=True))["id"]) == 4


def test_a_stream_whose_state_is_a_step_behind_resumes_without_a_repeat():
    class Late(df.DataFlow):
        at = 0

        def __iter__(self):
            while self.at < 40:
                yield {"id": self.at}
                self.at += 1

        def state_dict(self):
            return {"at": self.at}

        def load_state_dict(self, state):
            self.at = state["at"]

    placed = read(df.BatchData(Late(), 4), 10)
    assert ids(read(df.BatchData(Late(), 4), 7, placed[2][1])) == ids(placed[3:])
