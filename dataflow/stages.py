"""Stages that map, batch and prefetch a dataflow."""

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
    """Applies a function to each datapoint. Returning None drops the datapoint.

    Since `fn` might drop datapoints, the length of the result is found by reading one whole pass.
    If `fn` never returns None, pass `drops=False` to skip that. For a function that needs random
    numbers, use `RandomMapData`.

    Args:
        ds: The input dataflow.
        fn: Takes a datapoint and returns the new datapoint, or None to drop it.
        drops: Whether `fn` may return None. If False, a result of None is an error.

    Examples:
        >>> from flowtrain.dataflow import MapData
        >>> list(MapData([1, 2, 3], lambda x: 10 * x if x != 2 else None))
        [10, 30]
    """

    def __init__(self, ds: Any, fn: Callable[[Any], Any], *, drops: bool = True) -> None:
        checks.function("MapData's fn", fn)

        def apply(chunk: Chunk, _: None) -> Chunk:
            return chunk.with_data(_checked([fn(row) for row in chunk.rows()], drops))

        super().__init__(Transform(node_of(ds), apply, drops=drops, by_user=True))


class RandomMapData(Stage):
    """Like `MapData`, for a function that needs random numbers.

    Each datapoint of each pass gets its own generator, derived from the seed and its position. The
    results are therefore the same with any number of workers and after a resume, which would not be
    true of `np.random` or of a generator shared between calls.

    Args:
        ds: The input dataflow.
        fn: Called as `fn(datapoint, rng)` with a `np.random.Generator`. Returns the new datapoint,
            or None to drop it.
        drops: Whether `fn` may return None. False avoids reading a pass to find the length.

    Examples:
        >>> from flowtrain.dataflow import RandomMapData
        >>> def add_noise(x, rng):
        ...     return x + rng.normal()
        >>> ds = RandomMapData([0.0, 0.0], add_noise, drops=False)
        >>> first_pass, second_pass = list(ds), list(ds)
        >>> first_pass == second_pass  # each pass has new noise
        False
        >>> first_pass == list(RandomMapData([0.0, 0.0], add_noise))  # but it is reproducible
        True
    """

    def __init__(
        self, ds: Any, fn: Callable[[Any, np.random.Generator], Any], *, drops: bool = True
    ) -> None:
        checks.function("RandomMapData's fn", fn)

        def apply(chunk: Chunk, keys: Keys) -> Chunk:
            rows = [fn(row, generator(key)) for row, key in zip(chunk.rows(), keys, strict=True)]
            return chunk.with_data(_checked(rows, drops))

        super().__init__(Transform(node_of(ds), apply, random=True, drops=drops, by_user=True))


class MapDataComponent(Stage):
    """Applies a function to one field of each datapoint, and keeps the other fields.

    Args:
        ds: The input dataflow.
        fn: Takes the field's value and returns its new value, which must not be None. To drop
            datapoints, use `MapData`.
        index: The field: a key if datapoints are dicts, or an index if they are lists or tuples.

    Examples:
        >>> from flowtrain.dataflow import MapDataComponent
        >>> list(MapDataComponent([{"text": "Hello", "label": 1}], str.lower, "text"))
        [{'text': 'hello', 'label': 1}]
    """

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
    """Keeps only some fields of each datapoint.

    A dict stays a dict. A list or tuple becomes a list.

    Args:
        ds: The input dataflow.
        keys: The keys or indices of the fields to keep, in the order that you want them.

    Examples:
        >>> from flowtrain.dataflow import SelectComponent
        >>> list(SelectComponent([{"path": "a.jpg", "x": 0.5, "y": 1}], ["x", "y"]))
        [{'x': 0.5, 'y': 1}]
    """

    def __init__(self, ds: Any, keys: Sequence[Field]) -> None:
        wanted = datapoints.listed(keys)

        def select(point: Any) -> Any:
            values = [datapoints.get_field(point, key) for key in wanted]
            return dict(zip(wanted, values, strict=True)) if isinstance(point, Mapping) else values

        def apply(chunk: Chunk, _: None) -> Chunk:
            data = select(chunk.data) if chunk.stacked else [select(row) for row in chunk.data]
            return chunk.with_data(data, chunk.stacked)

        super().__init__(Transform(node_of(ds), apply, vectorised=True))


class BatchData(Stage):
    """Groups datapoints into batches. Each field becomes an array with a leading batch axis.

    Args:
        ds: The input dataflow. Unless `collate` is given, its datapoints must have the same fields
            and shapes.
        batch_size: The global batch size. With several devices, each gets a part of the batch.
        remainder: Whether to keep the last batch of a pass when it is short. Training skips that
            batch either way. False drops it from evaluation and from your own loops too.
        collate: A function that turns a list of datapoints into a batch, in place of stacking.

    Examples:
        >>> from flowtrain.dataflow import BatchData
        >>> points = [{"x": x} for x in range(5)]
        >>> [batch["x"].tolist() for batch in BatchData(points, 2)]
        [[0, 1], [2, 3], [4]]
        >>> [batch["x"].tolist() for batch in BatchData(points, 2, remainder=False)]
        [[0, 1], [2, 3]]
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
    """Runs the stages before it in parallel and ahead of time. Put it last in the pipeline.

    The workers share the work of one pass, so the datapoints, their order and their random
    augmentations are the same as without this stage.

    Args:
        ds: The input dataflow.
        workers: The number of threads or processes. By default one for each usable core, up to 16.
        processes: Whether to use processes instead of threads. Threads suit NumPy and image
            decoding, which release the GIL. Processes suit pure Python, and receive your functions
            through cloudpickle.

    Examples:
        >>> from flowtrain.dataflow import MapData, PrefetchData
        >>> squares = MapData(range(6), lambda x: x * x, drops=False)
        >>> list(PrefetchData(squares, workers=2))
        [0, 1, 4, 9, 16, 25]
    """

    def __init__(self, ds: Any, workers: int | None = None, processes: bool = False) -> None:
        workers = min(16, checks.usable_cores()) if workers is None else workers
        node, count = node_of(ds), checks.whole_number("workers", workers)
        super().__init__(Prefetch(node, count, processes))
        if isinstance(ds, Stage) and node is ds._node and ds._encoded:
            self._encoded = Prefetch(ds._encoded, count, processes)
