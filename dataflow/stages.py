"""Stages that map, batch and prefetch one flow."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from flowtrain._util import checks

from .base import Stage, node_of
from .core import datapoints
from .core.chunk import Chunk
from .core.datapoints import Field
from .core.keys import Keys, generator
from .core.pool import Prefetch
from .core.primitives import Batch, Transform


def _checked(rows: list[Any], drops: bool) -> list[Any]:
    if not drops and any(row is None for row in rows):
        raise ValueError(
            "The function returned None in a stage with drops=False. Return the datapoint, or "
            "remove drops=False to have None drop it."
        )
    return rows


class MapData(Stage):
    """Applies `fn` to each datapoint; a result of None drops it.

    A flow that may drop is read once to learn its length. `drops=False` promises that `fn` never
    returns None, which spares that.

    Examples:
        >>> list(MapData([1, 2, 3], lambda x: 10 * x if x != 2 else None))
        [10, 30]
    """

    def __init__(self, ds: Any, fn: Callable[[Any], Any], *, drops: bool = True) -> None:
        checks.function("MapData's fn", fn)

        def apply(chunk: Chunk, _: None) -> Chunk:
            return chunk.holding(_checked([fn(row) for row in chunk.rows()], drops))

        super().__init__(Transform(node_of(ds), apply, drops=drops))


class RandomMapData(Stage):
    """`MapData` with `fn(datapoint, rng)`. Each datapoint of each pass has its own generator."""

    def __init__(
        self, ds: Any, fn: Callable[[Any, np.random.Generator], Any], *, drops: bool = True
    ) -> None:
        checks.function("RandomMapData's fn", fn)

        def apply(chunk: Chunk, keys: Keys) -> Chunk:
            rows = [fn(row, generator(key)) for row, key in zip(chunk.rows(), keys, strict=True)]
            return chunk.holding(_checked(rows, drops))

        super().__init__(Transform(node_of(ds), apply, random=True, drops=drops))


class MapDataComponent(Stage):
    """Replaces one field, named by its key or index, with `fn` of it."""

    def __init__(self, ds: Any, fn: Callable[[Any], Any], index: Field = 0) -> None:
        checks.function("MapDataComponent's fn", fn)

        def replace(point: Any) -> Any:
            value = fn(datapoints.get_field(point, index))
            if value is None:
                raise ValueError(
                    f"MapDataComponent's function returned None for field {index!r}. "
                    "Return the new value; to drop datapoints, use MapData."
                )
            return datapoints.with_fields(point, {index: value})

        super().__init__(MapData(ds, replace, drops=False)._node)


class SelectComponent(Stage):
    """Keeps the fields with the given keys or indices, in that order."""

    def __init__(self, ds: Any, keys: Sequence[Field]) -> None:
        wanted = [keys] if isinstance(keys, str | int) else list(keys)

        def select(point: Any) -> Any:
            values = [datapoints.get_field(point, key) for key in wanted]
            return dict(zip(wanted, values, strict=True)) if isinstance(point, Mapping) else values

        def apply(chunk: Chunk, _: None) -> Chunk:
            data = select(chunk.data) if chunk.stacked else [select(row) for row in chunk.data]
            return chunk.holding(data, chunk.stacked)

        super().__init__(Transform(node_of(ds), apply, vectorised=True))


class BatchData(Stage):
    """Stacks `batch_size` datapoints into one. The size is global: devices split the batch.

    The last batch of a pass may be short. Training always skips it; `remainder=False` drops it for
    every reader. `collate` replaces stacking: it turns a list of datapoints into a batch.

    Examples:
        >>> [batch["x"].tolist() for batch in BatchData([{"x": x} for x in range(3)], 2)]
        [[0, 1], [2]]
    """

    def __init__(
        self,
        ds: Any,
        batch_size: int,
        remainder: bool = True,
        *,
        collate: Callable[[list[Any]], Any] | None = None,
    ) -> None:
        if collate is not None:
            checks.function("collate", collate)
        size = checks.whole_number("batch_size", batch_size)
        super().__init__(Batch(node_of(ds), size, remainder, collate))


class PrefetchData(Stage):
    """Runs the stages before it ahead of time, in parallel. The data is the same as without it.

    `workers` defaults to the usable cores, up to 16. Threads suit NumPy and image decoding, which
    release the GIL; `processes=True` suits pure Python.
    """

    def __init__(self, ds: Any, workers: int | None = None, processes: bool = False) -> None:
        workers = min(16, checks.usable_cores()) if workers is None else workers
        node, count = node_of(ds), checks.whole_number("workers", workers)
        super().__init__(Prefetch(node, count, processes))
        if isinstance(ds, Stage) and node is ds._node and ds._encoded:
            self._encoded = Prefetch(ds._encoded, count, processes)
