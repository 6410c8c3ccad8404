"""Sources: dataflows that read from arrays, lists, generators and other objects in memory."""

import inspect
from collections.abc import Callable, Iterable, Iterator, Mapping, Sized
from typing import Any

import numpy as np

from flowtrain._util import checks

from .base import DataFlow, Stage, UserStream, indexable, node_of
from .core import datapoints
from .core.chunk import Chunk, Cursor
from .core.columns import named_columns, table_of
from .core.keys import Keys, generator
from .core.node import Context, Node, Place
from .core.primitives import Table, Transform, shuffled


class DataFromArrays(Stage):
    """Yields the rows of arrays that have one row for each example.

    This is the quickest source, because a whole batch is gathered with one NumPy indexing operation
    for each field.

    Args:
        arrays: A dict, list or tuple of arrays whose first axes have the same length. Each
            datapoint has the same structure. A DataFrame or a structured array counts as a dict of
            its columns. Rows are read by position, whatever their pandas index. Memory maps and
            arrays such as h5py's and Zarr's stay on disk, and a sparse matrix stays sparse.
        shuffle: Whether to shuffle the rows anew for each pass.

    Examples:
        >>> import numpy as np
        >>> from flowtrain.dataflow import DataFromArrays
        >>> ds = DataFromArrays({"x": np.array([[1, 2], [3, 4]]), "y": np.array([0, 1])})
        >>> [(point["x"].tolist(), int(point["y"])) for point in ds]
        [([1, 2], 0), ([3, 4], 1)]
    """

    def __init__(self, arrays: Any, shuffle: bool = False) -> None:
        arrays = named_columns(arrays) or arrays
        if not isinstance(arrays, Mapping | list | tuple) or not len(arrays):
            raise TypeError(
                f"DataFromArrays takes a dict of arrays or a DataFrame, but got "
                f"{type(arrays).__name__}. "
                'Name each array: DataFromArrays({"image": images, "label": labels}).'
            )
        super().__init__(shuffled(table_of(arrays), shuffle))


class DataFromList(Stage):
    """Yields the items of a list, or of any object with `__len__` and `__getitem__`.

    That includes Hugging Face and PyTorch datasets and a Grain `MapDataset`. Items are loaded as
    they are needed. Their arrays and lists are copied, so later stages may change them in place.

    Args:
        items: The datapoints.
        shuffle: Whether to shuffle the items anew for each pass.
        drops: Whether to skip items that are None, as a filtered `MapDataset` gives. Finding the
            length then takes one pass. If False, such an item is an error.

    Examples:
        >>> from flowtrain.dataflow import DataFromList
        >>> ds = DataFromList(list("abcdef"), shuffle=True)
        >>> "".join(ds)
        'acfdbe'
        >>> "".join(ds)  # the next pass has another order
        'bfdcae'
    """

    def __init__(self, items: Any, shuffle: bool = False, *, drops: bool = False) -> None:
        node = shuffled(indexable(items, allow_none=drops), shuffle)
        super().__init__(Transform(node, lambda chunk, _: chunk, drops=True) if drops else node)


class _Generated(DataFlow):
    """Adapts a generator function to a `DataFlow`. It gets `rng` if it has a required argument."""

    def __init__(self, fn: Callable[..., Iterable[Any]], size: int | None) -> None:
        self.fn, self.size = fn, size
        self.takes_rng = any(
            parameter.default is parameter.empty and parameter.kind < parameter.VAR_POSITIONAL
            for parameter in inspect.signature(fn).parameters.values()
        )

    def __iter__(self) -> Iterator[Any]:
        return iter(self.fn(self.rng) if self.takes_rng else self.fn())

    def __len__(self) -> int:
        if self.size is None:
            raise TypeError("no size was given")
        return self.size


class DataFromGenerator(Stage):
    """Yields what a generator function yields. The function is called again for each pass.

    Use it for data that can only be read in order. A resumed run reads the current pass again up to
    the saved position. To avoid that, subclass `DataFlow` and define `state_dict` and
    `load_state_dict`.

    Args:
        fn: A function that returns an iterable of datapoints. If it has a required argument, it is
            called as `fn(rng)` with a `np.random.Generator` that depends only on the seed and the
            pass. Otherwise it is called as `fn()`.
        size: The number of datapoints in a pass. Without it the dataflow has no length, and
            training needs `steps_per_epoch`.

    Examples:
        >>> from flowtrain.dataflow import DataFromGenerator
        >>> def words():
        ...     yield from "to be or not".split()
        >>> ds = DataFromGenerator(words, size=4)
        >>> len(ds), list(ds)
        (4, ['to', 'be', 'or', 'not'])
    """

    def __init__(self, fn: Callable[..., Iterable[Any]], size: int | None = None) -> None:
        checks.function("DataFromGenerator's fn", fn)
        if size is not None:
            checks.whole_number("size", size)
        super().__init__(UserStream(_Generated(fn, size)))


class _PerPass(Node):
    """The node of `DataFromPasses`: it builds a new pipeline for each pass and reads from that."""

    dense = False  # a later pass may use a pipeline with a filter
    salt = 1 << 20  # so that later stages never share a random key with a pass's own stages

    def __init__(self, fn: Callable[[int], Any]) -> None:
        super().__init__()
        self.fn, self.first = fn, node_of(fn(0))
        self.finite, self.counted = self.first.finite, self.first.counted
        self.batched, self.endless = self.first.batched, self.first.endless
        self.parents = [self.first]

    def count(self, ctx: Context) -> int:
        return self.first.count(ctx)

    def tasks(self, ctx: Context, cursor: Cursor, width: int) -> Iterator[Chunk]:
        return self._pipeline(ctx).read(ctx, cursor, width)

    def _pipeline(self, ctx: Context) -> Node:
        return node_of(self.fn(ctx.pass_num)) if ctx.pass_num else self.first

    def made_from(self, place: Place) -> list[Place]:
        return [place._replace(node=self._pipeline(place.ctx))]


class DataFromPasses(Stage):
    """Uses a different dataflow for each pass, as in a curriculum or progressive resizing.

    `len` of the result is the length of pass 0, even if later passes differ. To change the weights
    of a mixture, give `RandomChooseData` functions instead: a new mixture for each pass would lose
    its place in each source.

    Args:
        fn: Takes the number of the pass, counted from 0, and returns a dataflow or a list. It may
            be called more than once with the same number, and should give the same data each time.

    Examples:
        >>> from flowtrain.dataflow import DataFromPasses
        >>> curriculum = DataFromPasses(lambda number: list(range(number + 2)))
        >>> list(curriculum)
        [0, 1]
        >>> list(curriculum)
        [0, 1, 2]
    """

    def __init__(self, fn: Callable[[int], Any]) -> None:
        checks.function("DataFromPasses' fn", fn)
        super().__init__(_PerPass(fn))


class FakeData(Stage):
    """Yields random arrays, for trying out or timing a model without a dataset.

    Args:
        shapes: The shape of each field, as a dict or a list. Datapoints have the same structure.
        size: The number of datapoints in a pass.
        random: Whether to draw new values for each datapoint. If False, one datapoint is repeated,
            which takes the cost of making data out of a speed measurement.
        dtype: One dtype for all fields, or a dict or list like `shapes` with one for each field.
        domain: A tuple `(low, high)`: values are uniform from `low` up to, but not including,
            `high`. Give one tuple for all fields, or a dict or list of tuples like `shapes`.

    Examples:
        >>> from flowtrain.dataflow import BatchData, FakeData
        >>> ds = FakeData(
        ...     {"image": [28, 28, 1], "label": []},
        ...     size=8,
        ...     dtype={"image": "float32", "label": "int32"},
        ...     domain={"image": (0, 1), "label": (0, 10)},
        ... )
        >>> (batch,) = BatchData(ds, 8)
        >>> batch["image"].shape, batch["label"].shape, batch["label"].dtype.name
        ((8, 28, 28, 1), (8,), 'int32')
    """

    def __init__(
        self,
        shapes: Any,
        size: int = 1000,
        *,
        random: bool = True,
        dtype: Any = "float32",
        domain: Any = (0, 1),
    ) -> None:
        names = list(shapes) if isinstance(shapes, Mapping) else range(len(shapes))

        def of(setting: Any, name: Any) -> Any:
            return setting[name] if isinstance(setting, Mapping | list) else setting

        if not all(
            isinstance(pair, Sized) and len(pair) == 2
            for pair in (of(domain, name) for name in names)
        ):
            raise TypeError(
                "FakeData's domain must be a tuple such as (0, 1), or a dict or list with one such "
                f"tuple for each field, but it is {domain!r}."
            )

        def draw(rng: np.random.Generator) -> Any:
            values = {
                name: _random_array(rng, shapes[name], of(dtype, name), *of(domain, name))
                for name in names
            }
            return values if isinstance(shapes, Mapping) else list(values.values())

        def fill(chunk: Chunk, keys: Keys) -> Chunk:
            return chunk.with_data([draw(generator(key)) for key in keys])

        fixed = draw(generator(0))
        table = Table(
            checks.whole_number("size", size),
            lambda rows: [None if random else datapoints.private_copy(fixed) for _ in rows],
            origin=None,
        )
        super().__init__(Transform(table, fill, random=True) if random else table)


def _random_array(rng: np.random.Generator, shape: Any, dtype: Any, low: Any, high: Any) -> Any:
    if np.issubdtype(dtype, np.integer):
        return rng.integers(low, high, shape, dtype)
    return rng.uniform(low, high, shape).astype(dtype)
