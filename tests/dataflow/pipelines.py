"""Sources and random pipelines for the tests. Workers import it, so it imports no JAX."""

import contextlib
import itertools
import json
from pathlib import Path

import numpy as np

from flowtrain.dataflow import (
    CacheData,
    ConcatData,
    DataFlow,
    DataFromArrays,
    DataFromGenerator,
    DataFromJsonLines,
    DataFromList,
    DataFromPasses,
    DataFromStream,
    FixedSizeData,
    JoinData,
    LocallyShuffleData,
    MapData,
    MapDataComponent,
    PackSequences,
    RandomChooseData,
    RandomMapData,
    RepeatedData,
    SelectComponent,
    TokenizeData,
)
from flowtrain.dataflow.reader import BEGINNING, Reader


def numbers(size, shuffle=True):
    return DataFromArrays({"id": np.arange(size), "draw": np.zeros(size)}, shuffle=shuffle)


def draw(point, rng):
    return {**point, "draw": point["draw"] / 2 + rng.random()}


def column(batches, name="id"):
    return np.concatenate([batch[name] for batch in batches]).tolist()


def read(ds, count, seed=0, start=BEGINNING, width=1):
    """Batches as the trainer reads them, each with the position after it."""
    with contextlib.closing(Reader(ds, seed)) as reader:
        batches = reader.training_batches(start, width)
        with contextlib.closing(batches):
            return [
                ({k: v.tolist() for k, v in b.items()}, at)
                for b, at in itertools.islice(batches, count)
            ]


class Counting(DataFlow):
    """A stream that can resume, and notes each item that it makes."""

    def __init__(self, size):
        self.size, self.next, self.made = size, 0, []
        self.note = self.made.append  # each pass has a copy of the list itself

    def __iter__(self):
        while self.next < self.size:
            self.next += 1
            self.note(self.next - 1)
            yield {"id": self.next - 1, "draw": self.rng.random()}

    def state_dict(self):
        return {"next": self.next}

    def load_state_dict(self, state):
        self.next = state["next"]


class Wrapping(DataFlow):
    def __init__(self, inner):
        self.inner = inner

    def __iter__(self):
        for point in self.inner:
            yield draw(point, self.rng)


def wrapped(ds):
    """An inner stream that keeps a position needs a stage, which copies it for each pass."""
    return Wrapping(SelectComponent(ds, ["id", "draw"]) if isinstance(ds, Counting) else ds)


def in_files(points):
    folder = Path(f"{len(points)}-points")
    folder.mkdir(exist_ok=True)
    for part in range(3):
        lines = [json.dumps(point) + "\n" for point in points[part::3]]
        (folder / f"{part}.jsonl").write_text("".join(lines))
    return DataFromJsonLines(folder, shuffle_files=True)


def from_grain(points, shuffle):
    import grain  # late, since worker processes import this module

    def build(seed):
        serial = grain.ReadOptions(num_threads=0, prefetch_buffer_size=0)
        # Grain's own shuffle takes milliseconds for each element of so short a dataset.
        order = np.random.default_rng(seed).permutation(len(points))
        return grain.MapDataset.source([points[i] for i in order]).to_iter_dataset(serial)

    return DataFromStream(build, shuffle, buffer_size=5)


def as_document(point):
    count = 3 + point["id"] % 7
    return {"ids": point["id"] + np.arange(count), "draws": np.full(count, point["draw"])}


def as_point(document):
    weights = 1 + np.arange(len(document["ids"]))
    return {"id": int(document["ids"] @ weights), "draw": float(document["draws"] @ weights)}


def packed(ds, fill=False):
    rows = PackSequences(MapData(ds, as_document, drops=False), 3, fill=fill)
    return MapData(rows, as_point, drops=False)


def random_pipeline(rng, prefetch, depth):
    """`prefetch` is offered every stage, and draws nothing from `rng`."""
    size = rng.randint(8, 40)
    points = [{"id": i, "draw": 0.0} for i in range(size)]

    def below():
        return random_pipeline(rng, prefetch, depth - 1)

    sources = [
        lambda: numbers(size),
        lambda: numbers(size),
        lambda: DataFromList(points, shuffle=True),
        lambda: DataFromGenerator(lambda own: (draw(point, own) for point in points), size),
        lambda: Counting(size),
        lambda: DataFromPasses(lambda number: numbers(size + number % 3)),
        lambda: in_files(points),
        lambda: from_grain(points, shuffle=bool(size % 2)),
    ]
    stages = [
        lambda: RandomMapData(below(), draw, drops=False),
        lambda: RandomMapData(
            below(), lambda p, own: p if p["id"] % 4 or own.random() < 0.5 else None
        ),
        lambda: MapDataComponent(below(), lambda x: x + 1, "draw"),
        lambda: SelectComponent(below(), ["id", "draw"]),
        lambda: RepeatedData(below(), 2),
        lambda: FixedSizeData(below(), size),
        lambda: ConcatData([below(), below()]),
        lambda: MapData(
            JoinData([SelectComponent(below(), "id"), SelectComponent(below(), "draw")]), dict
        ),
        lambda: RandomChooseData([(below(), 1), (below(), 2)], size),
        lambda: LocallyShuffleData(below(), 5),
        lambda: CacheData(below(), shuffle=True),
        lambda: wrapped(below()),
        lambda: RandomChooseData([(below(), lambda n: n % 50 > 20), (below(), 0.5)], size),
        lambda: packed(below(), fill=bool(size % 2)),
        lambda: MapData(TokenizeData(below(), as_document, None, shuffle=True), as_point),
    ]
    return prefetch(rng.choice(stages if depth else sources)())


class Spy:
    def __init__(self, size):
        self.size, self.asked = size, []

    def __len__(self):
        return self.size

    def __getitem__(self, index):
        self.asked.append(index)
        return {"id": index, "draw": 0.0}


class Picky(Exception):
    """An exception that cannot be unpickled."""

    def __init__(self, one, two):
        super().__init__(f"{one} and {two}")
