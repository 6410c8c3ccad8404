"""Measures flowtrain against its peers and prints Markdown tables. Use `make benchmark`."""

import argparse
import statistics
import sys
import tempfile
from functools import partial
from pathlib import Path

import numpy as np
from harness import describe_machine, interleave, measure, summary, table

from flowtrain.dataflow import BatchData, dataset


def fashion_mnist(scratch):
    path = scratch / "fashion.npz"
    np.savez(path, **next(iter(BatchData(dataset.FashionMnist("train", shuffle=False), 60_000))))
    return path


def dataflow(args, scratch):
    arrays = fashion_mnist(scratch)
    for work, data in {"arrays": arrays, "augment": arrays, "jpeg": args.jpegs}.items():
        if data is None:
            print("\nNo JPEG benchmark: pass --jpegs with a folder of ImageNet files.")
            continue
        contestants = {}
        for library in ["flowtrain", "tensorpack", "pytorch", "grain"] + ["numpy"] * (
            work != "jpeg"
        ):
            python = sys.executable if library == "flowtrain" else args.peers
            for workers in [0] * (work != "jpeg") + [2] * (library != "numpy"):
                case = "dataflow_case.py", library, work, workers, data
                contestants[library, workers] = partial(measure, *case, python=python)
        results = interleave(contestants, args.rounds)
        medians = {name: statistics.median(values) for name, values in results.items()}
        best = max(median for (library, _), median in medians.items() if library == "tensorpack")
        rows = [[*name, summary(results[name]), f"{medians[name] / best:.2f}"] for name in results]
        table(
            f"Dataflow: {work}",
            ["Library", "Workers", "Examples/s", "Ratio to Tensorpack's best"],
            rows,
        )


def memory(args, scratch):
    if args.jpegs is not None:
        sizes = {n: measure("memory_case.py", args.jpegs, n) for n in (10_000, 100_000, 1_000_000)}
        rows = [[f"{n:,}", *(f"{size:.0f}" for size in pair)] for n, pair in sizes.items()]
        table("Dataflow: memory", ["Files", "MB after a 2 s stall", "MB after 6 s"], rows)


def checkpoint(args, scratch):
    runs = [measure("checkpoint_case.py", "stall", scratch / "stall") for _ in range(args.rounds)]
    columns = [[run[name] for run in runs] for name in ("flowtrain", "orbax")]
    columns.append([run["flowtrain"] / run["orbax"] for run in runs])
    header = ["Training held up, s", "Synchronous Orbax save, s", "Ratio"]
    table("Saving 1 GiB", header, [[summary(column, 2) for column in columns]])
    contestants = {
        steps: partial(measure, "checkpoint_case.py", "resume", scratch / str(steps), steps)
        for steps in (100, 10_000, 100_000)
    }
    results = interleave(contestants, 1 + args.rounds)  # the first round makes the runs
    rows = [[f"{steps:,}", summary(seconds[1:], 2)] for steps, seconds in results.items()]
    table("Resuming", ["Step reached", "Seconds to the next step"], rows)


SUITES = {suite.__name__: suite for suite in (dataflow, memory, checkpoint)}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=SUITES, default=SUITES)
    parser.add_argument("--peers", default=sys.executable, help="the Python that has peers.txt")
    parser.add_argument("--jpegs", help="a folder of ImageNet JPEGs")
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    describe_machine()
    for name in args.only:
        with tempfile.TemporaryDirectory() as scratch:
            SUITES[name](args, Path(scratch))


if __name__ == "__main__":
    main()
