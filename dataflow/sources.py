"""Where data comes from: memory, users' objects and functions."""

import inspect
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import numpy as np

from flowtrain._util import checks

from .base import DataFlow, Stage, UserStream, indexable, node_of
from .core import datapoints
from .core.chunk import Chunk, Cursor
from .core.keys import Keys, generator
from .core.node import Context, Node
from .core.primitives import Table, Transform, shuffled


class DataFromArrays(Stage):
    """The rows of arrays that share their first axis, given as a dict, list or tuple.

    Memory-mapped arrays stay on disk.

    Examples:
        >>> [int(point["x"]) for point in DataFromArrays({"x": np.arange(3)})]
        [0, 1, 2]
    """

    def __init__(self, arrays: Any, shuffle: bool = False) -> None:
        if not isinstance(arrays, Mapping | list | tuple) or not len(arrays):
            raise TypeError(
                f"DataFromArrays takes a dict of arrays, but got {type(arrays).__name__}. "
                'Name each array: DataFromArrays({"image": images, "label": labels}).'
            )
        columns = datapoints.map_fields(lambda _, array: np.asarray(array), arrays)
        shapes = {path: array.shape for path, array in datapoints.fields(columns).items()}
        sizes = {shape[:1] for shape in shapes.values()}
        if len(sizes) != 1 or () in sizes:
            found = ", ".join(f"{datapoints.field_name(p)} is {s}" for p, s in shapes.items())
            raise ValueError(f"The arrays must have one row for each example, but {found}.")
        table = Table(sizes.pop()[0], lambda rows: datapoints.take(columns, rows), stacked=True)
        super().__init__(shuffled(table, shuffle))


class DataFromList(Stage):
    """The items of a list or of anything with `__len__` and `__getitem__`.

    That includes Hugging Face and PyTorch datasets and a Grain `MapDataset`. With `drops`, items
    that are None, as a filtered `MapDataset` gives, are skipped.
    """

    def __init__(self, items: Any, shuffle: bool = False, *, drops: bool = False) -> None:
        node = shuffled(indexable(items, allow_none=drops), shuffle)
        super().__init__(Transform(node, lambda chunk, _: chunk, drops=True) if drops else node)


class _Generated(DataFlow):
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
    """What `fn()` or `fn(rng)` yields. It is called anew for each pass.

    `size` declares the length of a pass; without it, training needs `steps_per_epoch`.
    """

    def __init__(self, fn: Callable[..., Iterable[Any]], size: int | None = None) -> None:
        checks.function("DataFromGenerator's fn", fn)
        if size is not None:
            checks.whole_number("size", size)
        super().__init__(UserStream(_Generated(fn, size)))


class _PerPass(Node):
    dense = False  # nothing is known of a pass before it is made
    salt = 1 << 20  # beyond any that the flow of a pass uses

    def __init__(self, fn: Callable[[int], Any]) -> None:
        super().__init__()
        self.fn, self.first = fn, node_of(fn(0))
        self.finite, self.counted = self.first.finite, self.first.counted
        self.batched = self.first.batched

    def count(self, ctx: Context) -> int:
        return self.first.count(ctx)

    def tasks(self, ctx: Context, cursor: Cursor, width: int) -> Iterator[Chunk]:
        node = node_of(self.fn(ctx.pass_num)) if ctx.pass_num else self.first
        return node.read(ctx, cursor, width)


class DataFromPasses(Stage):
    """A different flow for each pass: `fn(pass_number)` returns a dataflow or a list.

    Passes count from 0, and the length is that of pass 0.

    Examples:
        >>> curriculum = DataFromPasses(lambda number: list(range(number + 2)))
        >>> [point for point in curriculum], [point for point in curriculum]
        ([0, 1], [0, 1, 2])
    """

    def __init__(self, fn: Callable[[int], Any]) -> None:
        checks.function("DataFromPasses' fn", fn)
        super().__init__(_PerPass(fn))


class FakeData(Stage):
    """`size` random datapoints, from a dict or list of shapes.

    Values are uniform in `domain`, whose upper end is left out. `dtype` and `domain` are each one
    value, or a dict or list like `shapes`. Without `random`, one datapoint is repeated, which
    takes loading out of a measurement.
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

        def draw(rng: np.random.Generator) -> Any:
            values = {
                name: _random_array(rng, shapes[name], of(dtype, name), *of(domain, name))
                for name in names
            }
            return values if isinstance(shapes, Mapping) else list(values.values())

        def fill(chunk: Chunk, keys: Keys) -> Chunk:
            return chunk.holding([draw(generator(key)) for key in keys])

        fixed = draw(generator(0))
        table = Table(
            checks.whole_number("size", size),
            lambda rows: [None if random else datapoints.private_copy(fixed) for _ in rows],
        )
        super().__init__(Transform(table, fill, random=True) if random else table)


def _random_array(rng: np.random.Generator, shape: Any, dtype: Any, low: Any, high: Any) -> Any:
    if np.issubdtype(dtype, np.integer):
        return rng.integers(low, high, shape, dtype)
    return rng.uniform(low, high, shape).astype(dtype)
