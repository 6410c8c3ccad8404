"""Stages that hold datapoints back: to shuffle, to bucket or to cache them."""

import bisect
import threading
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from flowtrain._util import checks

from .base import Stage, node_of
from .core import datapoints
from .core.chunk import Chunk
from .core.datapoints import Field
from .core.keys import Indices
from .core.node import Context, Node
from .core.primitives import Rearrange, shuffled


class LocallyShuffleData(Stage):
    """Shuffles a stream through a buffer of `buffer_size` datapoints, emptied after each pass."""

    def __init__(self, ds: Any, buffer_size: int) -> None:
        size = checks.whole_number("buffer_size", buffer_size)

        def shuffle(points: Iterator[Any], rng: np.random.Generator, _: Context) -> Iterator[Any]:
            buffer: list[Any] = []
            for point in points:
                if len(buffer) < size:
                    buffer.append(point)
                else:
                    index = rng.integers(size)
                    yield buffer[index]
                    buffer[index] = point
            yield from (buffer[index] for index in rng.permutation(len(buffer)))

        super().__init__(Rearrange(node_of(ds), shuffle))


class BucketByLength(Stage):
    """Batches sequences of like length, each padded to the least of `lengths` that holds it.

    The step compiles once for each length. `pad` maps each field to pad to its padding value; the
    first of them decides the bucket. `mask` names a new boolean field that is true on its real
    entries. Each bucket's last batch may be short, as with `BatchData`.

    Examples:
        >>> points = [{"ids": [7]}, {"ids": [8, 9]}]
        >>> ds = BucketByLength(points, 2, [4], pad={"ids": 0}, mask="real")
        >>> [(batch["ids"].tolist(), int(batch["real"].sum())) for batch in ds]
        [([[7, 0, 0, 0], [8, 9, 0, 0]], 3)]
    """

    def __init__(
        self,
        ds: Any,
        batch_size: int,
        lengths: Sequence[int],
        *,
        pad: Mapping[Field, Any],
        mask: str | None = None,
        remainder: bool = True,
    ) -> None:
        size = checks.whole_number("batch_size", batch_size)
        limits = sorted({checks.whole_number("Each length", length) for length in lengths})
        if not limits or not isinstance(pad, Mapping) or not pad:
            raise ValueError(
                "BucketByLength needs lengths and the fields to pad: "
                'BucketByLength(ds, 32, [16, 64], pad={"ids": 0}).'
            )

        def bucket(points: Iterator[Any], _: np.random.Generator, ctx: Context) -> Iterator[Any]:
            buckets: dict[int, list[Any]] = {limit: [] for limit in limits}
            for point in points:
                limit, padded = _padded(point, limits, pad, mask)
                buckets[limit].append(padded)
                if len(buckets[limit]) == size:
                    yield datapoints.stack(buckets[limit])
                    buckets[limit] = []
            if remainder and not ctx.full_batches:
                yield from (datapoints.stack(rest) for rest in buckets.values() if rest)

        super().__init__(Rearrange(node_of(ds), bucket, batches=True))


def _padded(
    point: Any, limits: list[int], pad: Mapping[Field, Any], mask: str | None
) -> tuple[int, Any]:
    sequences = {key: np.asarray(datapoints.get_field(point, key)) for key in pad}
    length = len(next(iter(sequences.values())))
    limit = limits[min(bisect.bisect_left(limits, length), len(limits) - 1)]
    changes: dict[Field, Any] = {}
    for key, sequence in sequences.items():
        if len(sequence) > limit:
            raise ValueError(
                f"Field {key!r} has length {len(sequence)}, but its bucket holds {limit}. Add a "
                f"longer length to {limits}, truncate it, or put the longest field first in pad."
            )
        dtype = sequence.dtype if sequence.size else None  # NumPy makes [] a float array
        changes[key] = np.full((limit, *sequence.shape[1:]), pad[key], dtype)
        changes[key][: len(sequence)] = sequence
    if mask is not None:
        if not isinstance(point, Mapping):
            raise TypeError("BucketByLength(mask=...) needs datapoints that are dicts.")
        changes[mask] = np.arange(limit) < length
    return limit, datapoints.with_fields(point, changes)


class _Cache(Node):
    indexed = True

    def __init__(self, parent: Node) -> None:
        super().__init__(parent)
        if parent.endless:
            raise ValueError("Cannot cache an endless flow. Put RepeatedData after CacheData.")
        self.finite, self.counted, self.vectorised = True, False, False
        self.work = self._work
        self._parent = parent
        self._lock = threading.Lock()
        self._rows: dict[bool, list[Any]] = {}

    def _stored(self, ctx: Context) -> list[Any]:
        """The cached rows: all of them, or for training those that are not short batches."""
        if not self._rows:
            with self._lock:
                self._rows = self._rows or self._fill(ctx)
        return self._rows[ctx.full_batches]

    def _fill(self, ctx: Context) -> dict[bool, list[Any]]:
        rows = full = list(self._parent.rows(Context(pools=ctx.pools, pool=ctx.pool)))
        if self.batched:
            sizes = [datapoints.batch_size(row) for row in rows]
            largest = max(sizes, default=0)
            full = [row for row, size in zip(rows, sizes, strict=True) if size == largest]
        return {False: rows, True: full}

    def __getstate__(self) -> dict[str, Any]:
        self._stored(Context())
        return {**vars(self), "_parent": None, "_lock": None}

    def count(self, ctx: Context) -> int:
        return len(self._stored(ctx))

    def _work(self, ctx: Context, positions: Indices) -> Chunk:
        rows = self._stored(ctx)
        return Chunk(positions, [datapoints.private_copy(rows[i]) for i in positions])


class CacheData(Stage):
    """Reads one pass into memory at first use, and serves every pass from there.

    The order and draws before it are frozen, whatever the seed: shuffle here, and augment after.
    """

    def __init__(self, ds: Any, shuffle: bool = False) -> None:
        super().__init__(shuffled(_Cache(node_of(ds)), shuffle))
