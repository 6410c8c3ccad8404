"""Workers fail loudly, end when they should and hold a bounded amount."""

import itertools
import os
import signal
import subprocess
import sys
import textwrap
import threading
import time
import tracemalloc
from pathlib import Path

import numpy as np
import pytest

from flowtrain.dataflow import (
    BatchData,
    DataFromArrays,
    DataFromGenerator,
    MapData,
    PrefetchData,
    RepeatedData,
)
from tests.dataflow.pipelines import Picky
from tests.helpers import is_alive, wait_until


def pids(processes=True):
    return PrefetchData(MapData(RepeatedData([0], -1), lambda _: os.getpid()), 2, processes)


def open_files():
    return len(os.listdir("/proc/self/fd"))


@pytest.mark.parametrize("processes", [False, True])
@pytest.mark.parametrize(
    "error", [lambda: KeyError("mine"), StopIteration, lambda: Picky("mine", 2)]
)
def test_an_exception_arrives_in_order_with_its_traceback(processes, error):
    import traceback

    def fail(x):
        if x == 70:
            raise error()
        return x

    seen = []
    ds = PrefetchData(BatchData(MapData(range(200), fail, drops=False), 10), 3, processes)
    with pytest.raises((KeyError, RuntimeError, Picky)) as caught:
        seen.extend(iter(ds))
    assert len(seen) == 7
    assert "in fail" in "".join(traceback.format_exception(caught.value))


def test_a_workers_death_raises():
    def die(x):
        return os.kill(os.getpid(), signal.SIGKILL) if x == 50 else x

    with pytest.raises(RuntimeError, match="died on SIGKILL"):
        sum(PrefetchData(MapData(range(10**6), die), 2, processes=True))


def test_what_cannot_be_sent_to_a_process_is_explained():
    lock = threading.Lock()
    with pytest.raises(TypeError, match="use threads"):
        sum(PrefetchData(MapData([1], lambda x: lock and x), 1, processes=True))


def test_a_stream_stays_in_the_parent_on_one_thread():
    lock = threading.Lock()

    def stream():
        with lock:
            yield from (threading.get_ident() for _ in range(200))

    ds = PrefetchData(MapData(DataFromGenerator(stream), lambda x: (x, os.getpid())), 2, True)
    threads, workers = map(set, zip(*ds, strict=True))
    assert len(threads) == 1
    assert os.getpid() not in workers


@pytest.mark.parametrize("processes", [False, True])
def test_an_early_break_leaks_nothing(processes):
    closed = threading.Event()

    def stream():
        try:
            yield from itertools.count()
        finally:
            closed.set()

    next(iter(pids(False)))  # Grain is imported, with whatever it opens
    threads, files, workers = set(threading.enumerate()), open_files(), set()
    ds = PrefetchData(
        BatchData(MapData(DataFromGenerator(stream), lambda _: os.getpid()), 8), 2, processes
    )
    for number, batch in enumerate(ds):
        workers.update(batch.tolist())
        if number == 30:
            break
    wait_until(lambda: closed.is_set() and set(threading.enumerate()) <= threads, 20)
    assert open_files() <= files
    assert not any(map(is_alive, workers - {os.getpid()}))


def test_workers_ignore_a_schedulers_signals():
    points = iter(pids())
    worker = next(points)
    for number in (signal.SIGTERM, signal.SIGUSR1, signal.SIGINT):
        os.kill(worker, number)
    assert worker in list(itertools.islice(points, 2000))[1000:]
    points.close()


@pytest.mark.slow
def test_busy_workers_do_not_outlive_a_killed_parent_or_run_its_script():
    Path("script.py").write_text(
        textwrap.dedent("""
        import os, sys, time
        from flowtrain.dataflow import MapData, PrefetchData
        open("launches", "a").write("x")
        def work(x):
            os.write(1, f"{os.getpid()} {'jax' in sys.modules}\\n".encode())
            time.sleep(600)
        sum(PrefetchData(MapData(range(1000), work), 2, processes=True))
    """)
    )
    with subprocess.Popen(
        [sys.executable, "script.py"], stdout=subprocess.PIPE, text=True
    ) as parent:
        lines = [parent.stdout.readline().split() for _ in range(2)]
        parent.kill()
    assert [has_jax for _, has_jax in lines] == ["False", "False"]
    assert Path("launches").read_text() == "x"
    wait_until(lambda: not any(is_alive(pid) for pid, _ in lines), 20)


def test_a_stalled_consumer_stops_the_reading():
    made = []
    ds = PrefetchData(BatchData(MapData(range(10**6), lambda x: made.append(x) or x), 10), 3)
    batches = iter(ds)
    next(batches)
    time.sleep(0.5)
    stalled = len(made)
    time.sleep(0.2)
    assert 10 < stalled == len(made) <= 10 * 32 * (2 * 3 + 2 + 2)
    batches.close()


def test_a_memory_mapped_array_is_not_copied_to_workers():
    data = np.lib.format.open_memmap("big.npy", "w+", np.int32, (20_000, 1000))
    data[:, 7] = np.arange(20_000)
    data.flush()
    view = np.load("big.npy", mmap_mode="r")[100::3, 7:]
    next(iter(pids(False)))
    tracemalloc.start()
    batch = next(iter(PrefetchData(BatchData(DataFromArrays({"x": view}), 4), 1, processes=True)))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert batch["x"][:, 0].tolist() == [100, 103, 106, 109]
    assert peak < view.nbytes / 10
