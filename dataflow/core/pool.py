"""Prefetching: Grain runs a node's tasks on background threads, and returns results in order."""

import concurrent.futures.thread
import itertools
import os
import sys
import threading
import time
from collections.abc import Callable, Generator, Iterator
from typing import Any

from flowtrain._util.log import root_logger_kept

from .chunk import Cursor
from .node import Chunks, Context, InPlace, Node, Work
from .processes import Processes

_GROUP_SECONDS, _LARGEST_GROUP = 0.004, 32

# A loader may fork its workers from a pool's thread. Before Python 3.12.8, such a child fails as it
# exits, by waiting for that thread, which is itself.
os.register_at_fork(after_in_child=concurrent.futures.thread._threads_queues.clear)  # type: ignore[attr-defined]


class _Outcomes:
    """Presents `map(fn, items)` as a random-access source, which Grain can read in parallel.

    Element i holds the results for the i-th group of items. Items are taken from the iterator in
    order, under a lock, and `fn` runs outside the lock. Handing a result between threads costs
    about 0.1 ms, so the size of a group adapts to make it take about `_GROUP_SECONDS`.
    """

    def __init__(self, fn: Callable[[Any], Any], items: Iterator[Any]) -> None:
        self._fn, self._items = fn, items
        self._drawn: dict[int, tuple[list[Any], BaseException | None]] = {}
        self._next, self._group = 0, 1
        self._lock = threading.Lock()
        self._closed = False

    def __len__(self) -> int:
        return sys.maxsize - 1  # Grain reads sys.maxsize as "repeats for ever"

    def __getitem__(self, index: int) -> tuple[list[Any], BaseException | None]:
        """Returns a group's results, and the error that cut it short, if any.

        No results and no error means that the iterator has ended.
        """
        began = time.perf_counter()
        with self._lock:
            while self._next <= index:
                self._drawn[self._next] = _collect(itertools.islice(self._items, self._group))
                self._next += 1
            items, error = self._drawn.pop(index)
        if self._closed:
            self.close()
            return [], None
        results, failure = _collect(self._fn(item) for item in items)
        fitting = _GROUP_SECONDS * len(items) / (time.perf_counter() - began + 1e-9)
        self._group = max(1, min(int(fitting), 2 * len(items), _LARGEST_GROUP))
        return results, failure or error

    def close(self) -> None:
        """Closes the iterator. If a thread is reading from it, that thread closes it afterwards."""
        self._closed = True
        if self._lock.acquire(blocking=False):
            items, self._items = self._items, iter(())
            self._lock.release()
            if isinstance(items, Generator):
                items.close()


def _collect(items: Iterator[Any]) -> tuple[list[Any], BaseException | None]:
    """Returns the items up to the first error, and that error, to be raised later in order."""
    found: list[Any] = []
    try:
        found.extend(items)
    except BaseException as error:
        return found, error
    return found, None


def map_ahead(
    fn: Callable[[Any], Any], items: Iterator[Any], threads: int
) -> Generator[Any, None, None]:
    """Yields `map(fn, items)` in order, computed ahead of time on background threads.

    To bound memory, each thread works at most two groups of items ahead of the consumer.
    """
    with root_logger_kept():
        import grain  # imported late because it imports JAX, which workers do not need

    outcomes = _Outcomes(fn, items)
    options = grain.ReadOptions(num_threads=threads, prefetch_buffer_size=2 * threads)
    iterator = iter(grain.MapDataset.source(outcomes).to_iter_dataset(options))
    try:
        for results, error in iterator:
            yield from results
            if error is not None:
                raise error
            if not results:
                return
    finally:
        iterator.close()
        outcomes.close()


class Pool:
    """The workers of one `PrefetchData`. With processes, each thread waits on one process."""

    def __init__(self, workers: int, processes: bool) -> None:
        self.workers = workers
        self.processes = Processes(workers) if processes else None

    def map(self, work: Work | None, ctx: Context, tasks: Iterator[Any]) -> Chunks:
        """Yields `work(ctx, task)` for each task, in order. Without `work`, only reads ahead."""
        if work is None:
            return map_ahead(lambda chunk: chunk, tasks, threads=1)
        plain, processes = ctx._replace(pools=None, pool=None), self.processes
        if processes is None:
            return map_ahead(lambda task: work(plain, task), tasks, self.workers)
        return map_ahead(lambda task: processes.call(work, plain, task), tasks, self.workers)


class Pools:
    """The worker pools of one reader, kept between passes so that processes start only once."""

    def __init__(self) -> None:
        self._pools: dict[Prefetch, Pool] = {}

    def of(self, node: "Prefetch") -> Pool:
        return self._pools.setdefault(node, Pool(node.workers, node.processes))

    def close(self) -> None:
        for pool in list(self._pools.values()):
            if pool.processes is not None:
                pool.processes.close()


class Prefetch(InPlace):
    """Makes the nodes before it run on a worker pool. The data and its positions do not change."""

    def __init__(self, parent: Node, workers: int, processes: bool) -> None:
        super().__init__(parent)
        self.parent, self.workers, self.processes = parent, workers, processes
        self.dense, self.shareable = parent.dense, parent.shareable

    def _pooled(self, ctx: Context) -> Context:
        return ctx._replace(pool=ctx.pools.of(self)) if ctx.pools else ctx

    def count(self, ctx: Context) -> int:
        return self.parent.count(self._pooled(ctx))

    def read(self, ctx: Context, cursor: Cursor, width: int) -> Chunks:
        return self.parent.read(self._pooled(ctx), cursor, width)
