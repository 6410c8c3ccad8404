"""Stages that keep datapoints in memory in order to shuffle, bucket or cache them."""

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
from .core.fills import checked_fill
from .core.keys import Indices
from .core.node import Context, Node, Place
from .core.primitives import Rearrange, Transform, shuffled
from .core.values import as_array


class LocallyShuffleData(Stage):
    """Shuffles approximately, through a buffer, for data that can only be read in order.

    Once the buffer is full, each new datapoint replaces a random one in it, which is yielded. The
    buffer is emptied at the end of each pass, so a pass has each datapoint exactly once. If the
    source has a `shuffle` argument, prefer it: it shuffles fully and resumes without rereading.

    Args:
        ds: The input dataflow.
        buffer_size: How many datapoints to keep in memory. A larger buffer mixes better.

    Examples:
        >>> from flowtrain.dataflow import LocallyShuffleData
        >>> shuffled = list(LocallyShuffleData(range(8), buffer_size=4))
        >>> shuffled == list(range(8)), sorted(shuffled)
        (False, [0, 1, 2, 3, 4, 5, 6, 7])
    """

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
    """Batches sequences of similar length together, so that little compute goes on padding.

    Use it in place of `BatchData`. Each sequence is padded to the shortest of `lengths` that fits
    it, and a batch is yielded whenever one of these buckets is full. JAX compiles the training step
    once for each length, so keep the list short.

    Args:
        ds: The input dataflow, of single examples.
        batch_size: The global batch size.
        lengths: The padded length of each bucket. A sequence longer than all of them is an error.
        pad: Maps each field that needs padding to its padding value. The length of the first of
            these fields chooses the bucket.
        mask: The name of a boolean field to add. It is True on the first field's real entries and
            False on its padding. This needs datapoints that are dicts.
        remainder: Whether to yield each bucket's short last batch at the end of a pass. Training
            skips these batches either way.

    Examples:
        >>> from flowtrain.dataflow import BucketByLength
        >>> points = [{"ids": [1]}, {"ids": [2, 3, 4]}, {"ids": [5, 6]}]
        >>> ds = BucketByLength(points, 2, lengths=[2, 4], pad={"ids": 0}, mask="real")
        >>> for batch in ds:
        ...     print(batch["ids"].tolist(), batch["real"].tolist())
        [[1, 0], [5, 6]] [[True, False], [True, True]]
        [[2, 3, 4, 0]] [[True, True, True, False]]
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

        def pad_each(chunk: Chunk, _: None) -> Chunk:
            return chunk.with_data([_padded(point, limits, pad, mask) for point in chunk.rows()])

        def bucket(points: Iterator[Any], _: np.random.Generator, ctx: Context) -> Iterator[Any]:
            buckets: dict[int, list[Any]] = {limit: [] for limit in limits}
            for point in points:
                limit = len(datapoints.get_field(point, next(iter(pad))))
                buckets[limit].append(point)
                if len(buckets[limit]) == size:
                    yield buckets[limit]
                    buckets[limit] = []
            if remainder and not ctx.full_batches:
                yield from filter(None, buckets.values())

        padded = Transform(node_of(ds), pad_each)
        super().__init__(Rearrange(padded, bucket, collate=datapoints.stack))


def _padded(point: Any, limits: list[int], pad: Mapping[Field, Any], mask: str | None) -> Any:
    """Returns the datapoint, padded to the length of its bucket."""
    sequences = {key: _sequence(point, key) for key in pad}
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
        if dtype is not None:
            checked_fill(pad[key], dtype, f"field {key!r}")
        changes[key] = np.full((limit, *sequence.shape[1:]), pad[key], dtype)
        changes[key][: len(sequence)] = sequence
    if mask is not None:
        if not isinstance(point, Mapping):
            raise TypeError("BucketByLength(mask=...) needs datapoints that are dicts.")
        changes[mask] = np.arange(limit) < length
    return datapoints.with_fields(point, changes)


def _sequence(point: Any, key: Field) -> Any:
    value = datapoints.get_field(point, key)
    if not (array := as_array((key,), value)).ndim:
        raise TypeError(
            f"Cannot pad field {key!r}: it is {'None' if value is None else type(value).__name__}. "
            "Make it a list or an array with MapData."
        )
    return array


class _Cache(Node):
    """The node of `CacheData`: it reads its parent once, then gives random access to the result."""

    indexed = True

    def __init__(self, parent: Node) -> None:
        super().__init__(parent)
        if parent.endless:
            raise ValueError("Cannot cache an endless flow. Put RepeatedData after CacheData.")
        self.finite, self.counted, self.vectorised = True, False, False
        self.work = self._work
        self._lock = threading.Lock()
        self._rows: dict[bool, list[Any]] = {}

    def _stored(self, ctx: Context) -> list[Any]:
        """Returns the datapoints, reading them at first use. Training gets no short batches."""
        if not self._rows:
            with self._lock:
                self._rows = self._rows or self._fill(ctx)
        return self._rows[ctx.full_batches]

    def _fill(self, ctx: Context) -> dict[bool, list[Any]]:
        rows = full = list(self.parents[0].rows(Context(pools=ctx.pools, pool=ctx.pool)))
        if self.batched:
            sizes = [datapoints.batch_size(row) for row in rows]
            largest = max(sizes, default=0)
            full = [row for row, size in zip(rows, sizes, strict=True) if size == largest]
        return {False: rows, True: full}

    def __getstate__(self) -> dict[str, Any]:
        self._stored(Context())
        return {**vars(self), "parents": (), "_lock": None}

    def count(self, ctx: Context) -> int:
        return len(self._stored(ctx))

    def _work(self, ctx: Context, positions: Indices) -> Chunk:
        rows = self._stored(ctx)
        return Chunk(positions, [datapoints.private_copy(rows[i]) for i in positions])

    def made_from(self, place: Place) -> list[Place]:
        point = self._stored(place.ctx)[place.position]
        number = next(i for i, row in enumerate(self._rows[False]) if row is point)
        return [self.parents[0].nth(Context(), number, place.row)]


class CacheData(Stage):
    """Reads one pass into memory at first use, and serves every pass from there.

    Use it after costly work that is the same in every pass, such as decoding and resizing. The
    stages before it run with seed 0, whatever the trainer's seed, and their shuffles and random
    augmentations are frozen into the cache. So shuffle with this stage, and augment after it.

    Args:
        ds: The input dataflow. It must not be endless, and one pass must fit in memory.
        shuffle: Whether to shuffle the cached datapoints anew for each pass.

    Examples:
        >>> from flowtrain.dataflow import CacheData, MapData
        >>> def load(name):
        ...     print("loading", name)
        ...     return name.upper()
        >>> ds = CacheData(MapData(["a", "b"], load))
        >>> list(ds)
        loading a
        loading b
        ['A', 'B']
        >>> list(ds)  # nothing is loaded again
        ['A', 'B']
    """

    def __init__(self, ds: Any, shuffle: bool = False) -> None:
        super().__init__(shuffled(_Cache(node_of(ds)), shuffle))
