"""How the cost of a dataflow grows with its sources, classes, files and rows.

    python benchmarks/growth_case.py

Each case is timed at three sizes, each ten times the one before, in one process. A ratio of about
10 between two sizes is linear. For the cost of one batch, it should be about 1, except
for JoinData, whose datapoints grow.
"""

import argparse
import gc
import itertools
import json
import statistics
import tempfile
import time
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
from harness import interleave, table
from PIL import Image

from flowtrain.dataflow import (
    BatchData,
    ConcatData,
    DataFromArrays,
    DataFromJsonLines,
    DataFromParquet,
    DataFromText,
    ImageFolder,
    ImageFromFile,
    ImageFromTable,
    JoinData,
    MapData,
    RandomChooseData,
)
from flowtrain.dataflow.identity import fingerprint
from flowtrain.dataflow.reader import Reader

SIZES, ROWS, BATCH, BATCHES = (100, 1000, 10_000), 100, 32, 64


def arrays(count, name=lambda number: "x"):
    return [DataFromArrays({name(n): np.arange(ROWS) + n}, shuffle=True) for n in range(count)]


def mixture(count, folder, weight=1):
    return lambda: RandomChooseData([(ds, weight) for ds in arrays(count)])


def filtered(count, folder):
    """A filter leaves no random access, so the mixture keeps a cursor for each source."""
    return lambda: RandomChooseData(
        [(MapData(ds, lambda point: point), 1) for ds in arrays(count)], size=count * ROWS
    )


def streams(count, folder):
    (path := folder / "lines.txt").write_text("a line\n" * 16)  # read at once, so none stays open
    return lambda: RandomChooseData(
        [(DataFromText(path, by="line"), 1) for _ in range(count)], size=count * ROWS
    )


def images(count, folder, classes):
    Image.new("RGB", (4, 4)).save(one := folder / "one.png")
    paths = [folder / "images" / f"class{n % classes}" / f"{n}.png" for n in range(count)]
    for path in paths:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(one.read_bytes())
    return paths


def image_folder(count, folder, classes=None):
    images(count, folder, classes or count)
    return partial(ImageFolder, folder / "images", shuffle=True)


def label_table(count, folder, extension=".png"):
    """The rows name each of a hundredth as many files a hundred times."""
    names = [str(path.with_suffix(extension)) for path in images(count // 100, folder, 10)] * 100
    labels = [f"class {n % 1000}" for n in range(count)]
    pd.DataFrame({"path": names, "label": labels}).to_csv(folder / "labels.csv", index=False)
    return partial(ImageFromTable, folder / "labels.csv", shuffle=True)


def json_files(count, folder):
    for number in range(count):
        (folder / f"{number}.jsonl").write_text('{"x": 1}\n' * ROWS)
    return partial(DataFromJsonLines, folder, shuffle_files=True)


def parquet_folders(count, folder):
    frame = pd.DataFrame({"x": 1, "part": np.arange(count * ROWS) // ROWS})
    frame.to_parquet(folder, partition_cols=["part"], max_partitions=count)
    return partial(DataFromParquet, folder, shuffle_files=True)


# Each takes a size and an empty folder, writes its files, and returns what makes the dataflow.
CASES = {
    "RandomChooseData, arrays": mixture,
    "RandomChooseData, changing weights": partial(mixture, weight=lambda drawn: 1 + drawn),
    "RandomChooseData, filtered": filtered,
    "RandomChooseData, text files": streams,
    "ConcatData": lambda count, _: lambda: ConcatData(arrays(count)),
    "JoinData": lambda count, _: lambda: JoinData(arrays(count, name=str)),
    "ImageFolder, classes": image_folder,
    "ImageFolder, files": partial(image_folder, classes=10),
    "ImageFromFile": lambda count, folder: partial(ImageFromFile, images(count, folder, 1)),
    "ImageFromTable, rows": label_table,
    "ImageFromTable, rows of ids": partial(label_table, extension=""),
    "DataFromJsonLines, files": json_files,
    "DataFromParquet, partitions": parquet_folders,
}
SCALES = {"JoinData": 0.1, "ImageFromTable, rows": 100, "ImageFromTable, rows of ids": 100}


def timed(make):
    """The seconds of each phase of a launch, and of a resume in a new dataflow."""
    seconds = {}
    gc.collect()  # the dataflows of the case before

    def phase(name, work):
        began = time.perf_counter()
        result = work()
        seconds[name] = time.perf_counter() - began
        return result

    ds = phase("Build", lambda: BatchData(make(), BATCH))
    phase("Fingerprint", lambda: fingerprint(ds))
    batches = Reader(ds, 0).training_batches()
    phase("First batch", lambda: next(batches))
    began, count = time.perf_counter(), 0
    while count < BATCHES and time.perf_counter() < began + 2:
        (_, position), count = next(batches), count + 1
    seconds["One batch"] = (time.perf_counter() - began) / count
    phase("Save", lambda: json.dumps(position))
    again = Reader(BatchData(make(), BATCH), 0)
    phase("Resume", lambda: next(again.training_batches(position)))
    return seconds


def rows_of(name, sizes, rounds):
    with tempfile.TemporaryDirectory() as scratch:
        makers = {size: CASES[name](size, Path(tempfile.mkdtemp(dir=scratch))) for size in sizes}
        results = interleave({size: partial(timed, x) for size, x in makers.items()}, rounds)
    for phase in results[sizes[0]][0]:
        medians = [statistics.median(run[phase] for run in runs) for runs in results.values()]
        ratios = [f"{larger / smaller:.1f}" for smaller, larger in itertools.pairwise(medians)]
        yield [phase, *(f"{1000 * x:,.2f}" for x in medians), ", ".join(ratios)]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=CASES, default=CASES)
    parser.add_argument("--sizes", nargs="+", type=int, default=SIZES)
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    for name in args.only:
        sizes = [round(size * SCALES.get(name, 1)) for size in args.sizes]
        header = ["Phase", *(f"{size:,}, ms" for size in sizes), "Ratios"]
        table(f"Growth: {name}", header, rows_of(name, sizes, args.rounds))


if __name__ == "__main__":
    main()
