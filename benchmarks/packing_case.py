"""Packed tokens per second against Grain's packers, and memory against the size of the corpus.

    python benchmarks/packing_case.py

Every contestant shuffles the same documents, packs them and makes batches, on one thread, which is
Grain's quickest setting here. They take turns in one process. Memory is measured in fresh ones.
"""

import argparse
import gzip
import json
import resource
import statistics
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
from harness import interleave, measure, summary, table

from flowtrain.dataflow import (
    BatchData,
    DataFromJsonLines,
    DataFromList,
    DataFromParquet,
    PackSequences,
    TokenizeData,
)

BATCH = 8
# The median length of a document, the spread of its logarithm, the row's length, and documents.
CORPORA = {"Web pages": (500, 1.1, 2048, 12_000), "Sentences": (25, 0.6, 512, 30_000)}


def corpus(median, spread, count):
    rng = np.random.default_rng(0)
    lengths = np.ceil(rng.lognormal(np.log(median), spread, count)).astype(int)
    return [{"ids": rng.integers(1, 50_000, size, np.int32)} for size in lengths]


def through_grain(documents, length, packer, **options):
    import grain

    serial = grain.ReadOptions(num_threads=0, prefetch_buffer_size=0)
    ds = grain.MapDataset.source(documents).shuffle(seed=0).to_iter_dataset(serial)
    packed = getattr(grain.experimental, packer)(ds, length_struct={"ids": length}, **options)
    return packed.batch(BATCH)


def one_pass(batches):
    """Returns the tokens per second, the share of padding and the number of tokens."""
    began, tokens, slots = time.perf_counter(), 0, 0
    for batch in batches:
        tokens, slots = tokens + np.count_nonzero(batch["ids"]), slots + batch["ids"].size
    return tokens / (time.perf_counter() - began), 1 - tokens / slots, tokens


def compare_packers(name, folder, rounds):
    median, spread, length, count = CORPORA[name]
    documents = corpus(median, spread, count)
    listed = DataFromList(documents, shuffle=True)
    cached = TokenizeData(documents, dict, None, shuffle=True, version=name, cache_dir=folder)
    # Grain's bin packers refuse a long document, so they get it split, at no cost to them.
    split = [
        {"ids": x["ids"][i : i + length]}
        for x in documents
        for i in range(0, len(x["ids"]), length)
    ]
    flows = {
        "PackSequences, from memory": BatchData(PackSequences(listed, length), BATCH),
        "PackSequences, from the cache on disk": BatchData(PackSequences(cached, length), BATCH),
        "The same with fill=True": BatchData(PackSequences(cached, length, fill=True), BATCH),
        "Grain's first fit": through_grain(
            split, length, "FirstFitPackIterDataset", num_packing_bins=128
        ),
        "Grain's concat-then-split": through_grain(documents, length, "ConcatThenSplitIterDataset"),
    }
    results = interleave({k: lambda ds=ds: one_pass(ds) for k, ds in flows.items()}, rounds)
    grains = [[rate for rate, _, _ in runs] for k, runs in results.items() if "Grain" in k]
    best, rows = max(grains, key=statistics.median), []
    for contestant, runs in results.items():
        rates, padding, tokens = np.transpose(runs)
        assert set(tokens) == {cached.num_tokens}, f"{contestant} lost tokens"
        rows.append(
            [contestant, summary(rates / 1e6, 1), summary(rates / best, 2), f"{padding.max():.2%}"]
        )
    title = f"{name}: {count:,} documents with a median of {median} tokens, in rows of {length}"
    table(title, ["", "Million tokens/s", "Over Grain's quicker packer", "Padding"], rows)


def texts(count):
    rng = np.random.default_rng(0)
    words = "".join(rng.choice([*"etaoinshrdlu   "], 1 << 16))
    sizes = np.minimum(rng.lognormal(np.log(1000), 0.8, count).astype(int) + 1, 1 << 15)
    for start, size in zip(rng.integers(1 << 15, size=count), sizes, strict=True):
        yield words[start : start + size]


def compare_readers(folder, rounds):
    import grain
    import pyarrow.parquet

    path, count = str(folder / "corpus.parquet"), 30_000
    rows = pyarrow.table({"text": list(texts(count)), "id": range(count)})
    pyarrow.parquet.write_table(rows, path, row_group_size=5000)

    def rate(ds):
        began = time.perf_counter()
        return sum(1 for _ in ds) / (time.perf_counter() - began) / 1000

    contestants = {
        "DataFromParquet": lambda: rate(DataFromParquet(path)),
        "Grain's ParquetIterDataset": lambda: rate(grain.experimental.ParquetIterDataset(path)),
    }
    rates = interleave(contestants, rounds)
    table("Reading Parquet", ["", "Thousand rows/s"], [[k, summary(x)] for k, x in rates.items()])


def peak_memory(path, folder):
    """Tokenises a file unless it is cached, and then packs one whole shuffled pass."""
    began = time.perf_counter()
    ds = TokenizeData(DataFromJsonLines(path), str.encode, eos=256, shuffle=True, cache_dir=folder)
    seconds = time.perf_counter() - began
    assert one_pass(BatchData(PackSequences(ds, 2048), BATCH))[2] == ds.num_tokens
    status = Path("/proc/self/status")  # on Linux, getrusage would count the parent's peak too
    if status.exists() and "VmHWM:" in (text := status.read_text()):
        peak = int(text.partition("VmHWM:")[2].split()[0]) * 1024
    else:
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
        peak *= 1 if sys.platform == "darwin" else 1024
    return {"tokens": ds.num_tokens, "seconds": seconds, "peak": peak / 1e6}


def compare_sizes(folder):
    rows = []
    for count in (1_000, 10_000, 100_000):
        path = folder / f"{count}.jsonl.gz"
        with gzip.open(path, "wt", compresslevel=0) as file:
            file.writelines(json.dumps({"text": text}) + "\n" for text in texts(count))
        first, second = (measure(__file__, "--memory", path, folder) for _ in range(2))
        sizes = [f"{count:,}", f"{first['tokens'] / 1e6:,.0f}", f"{first['tokens'] * 4e-6:,.0f}"]
        rows.append(
            [*sizes, *(f"{x['peak']:.0f} MB, {x['seconds']:.1f} s" for x in (first, second))]
        )
    header = ["Documents", "Million tokens", "Cache, MB", "First launch", "Second launch"]
    table("Peak memory over one pass, and the time to open the cache", header, rows)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--memory", nargs=2, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.memory:
        print("result:", json.dumps(peak_memory(*args.memory)))
        return
    with tempfile.TemporaryDirectory() as folder:
        compare_sizes(Path(folder))
        for name in CORPORA:
            compare_packers(name, Path(folder), args.rounds)
        compare_readers(Path(folder), args.rounds)


if __name__ == "__main__":
    main()
