"""Sources that read arrays, lists, generators, other libraries' streams and live data."""

import inspect
from collections.abc import Callable, Iterable, Iterator, Mapping, Sized
from typing import Any

import numpy as np

from flowtrain._util import checks

from .core import datapoints
from .core.chunk import Chunk, Cursor
from .core.columns import node_of_columns
from .core.flow import DataFlow, Stage, UserStream, is_inside_user_stream, node_of, node_of_items
from .core.foreign import ForeignStream, is_foreign
from .core.frames import named_columns
from .core.keys import Indices, Keys, generator, split_key
from .core.node import Context, Node, Place
from .core.primitives import Table, Transform, shuffled

_ONLY_MAPS = (
    "LiveData makes each batch just before its step, so only maps, such as MapData, may follow it. "
    "Any other stage would read it ahead of time, or again at a resume. Have its function batch, "
    "mix and shuffle the data, and leave PrefetchData out."
)


class DataFromArrays(Stage):
    """Yields the rows of arrays that have one row for each example.

    This is the quickest source, because a whole batch is gathered with one NumPy indexing operation
    for each field.

    Shuffling an array on disk costs one read for each example.

    Args:
        arrays: A dict, list or tuple of arrays whose first axes have the same length. Each
            datapoint has the same structure. A structured array, or a table of pandas, Polars or
            Arrow, counts as a dict of its columns. Rows are read by position, whatever their pandas
            index. Memory maps and arrays such as h5py's and Zarr's stay on disk, and a sparse
            matrix stays sparse.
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
                'Name each array: DataFromArrays({"image": images, "label": labels}). Collect a '
                "lazy frame first, and give a dataset of another library to DataFromList."
            )
        super().__init__(shuffled(node_of_columns(arrays), shuffle))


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
        node = shuffled(node_of_items(items, allow_none=drops), shuffle)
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

        def for_field(setting: Any, name: Any) -> Any:
            return setting[name] if isinstance(setting, Mapping | list) else setting

        if not all(
            isinstance(pair, Sized) and len(pair) == 2
            for pair in (for_field(domain, name) for name in names)
        ):
            raise TypeError(
                "FakeData's domain must be a tuple such as (0, 1), or a dict or list with one such "
                f"tuple for each field, but it is {domain!r}."
            )

        def draw(rng: np.random.Generator) -> Any:
            values = {
                name: _random_array(
                    rng, shapes[name], for_field(dtype, name), *for_field(domain, name)
                )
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


class DataFromStream(Stage):
    """Yields the elements of a Grain `IterDataset` or of a Hugging Face `IterableDataset`.

    A checkpoint holds the stream's own state, so a resume does not read the pass again. If that
    state turns out not to give the same datapoints, the pass is replayed, with a warning.

    A Hugging Face stream gets `set_epoch` for each pass, which reorders its shards. A stream that
    is passed straight to a stage is read as `DataFromStream(stream)` is.

    Each host reads all of the stream and keeps its part of each batch, so splitting it is an error.

    Args:
        stream: The stream, or a function `fn(seed)` that builds it. The seed is new for each pass,
            so a Grain pipeline that shuffles with it gets a new order each time.
        shuffle: Whether to shuffle each run of `buffer_size` datapoints, and a Hugging Face
            stream's shards, by the trainer's seed and anew for each pass.
        size: The number of datapoints in a pass. Without it the dataflow has no length, and
            training needs `steps_per_epoch` or `max_steps`.
        buffer_size: How many datapoints are shuffled together. Twice as many are held in memory.

    Examples:
        >>> import grain
        >>> from flowtrain.dataflow import DataFromStream
        >>> numbers = grain.MapDataset.range(1000)
        >>> ds = DataFromStream(lambda seed: numbers.shuffle(seed).to_iter_dataset())
        >>> first_pass, second_pass = list(ds), list(ds)
        >>> first_pass == second_pass, sorted(first_pass) == sorted(second_pass)
        (False, True)
    """

    def __init__(
        self,
        stream: Any,
        shuffle: bool = False,
        *,
        size: int | None = None,
        buffer_size: int = 4096,
    ) -> None:
        if not (is_foreign(stream) or callable(stream)):
            raise TypeError(
                "DataFromStream takes a Grain IterDataset, a Hugging Face IterableDataset or a "
                f"function that returns one, but got a {type(stream).__name__}. From a dict of "
                "splits, pick one. Use DataFromList for what can be indexed."
            )
        super().__init__(
            ForeignStream(
                (lambda seed: stream) if is_foreign(stream) else stream,
                None if size is None else checks.whole_number("size", size),
                checks.whole_number("buffer_size", buffer_size) if shuffle else None,
            )
        )


class _Live(Node):
    indexed = batched = endless = True
    finite = False
    salt = 1

    def __init__(self, fn: Callable[[np.random.Generator], Any], example: Any) -> None:
        super().__init__()
        self.fn, self.example, self.work = fn, example, self._work
        self._is_making_example = False

    def _work(self, ctx: Context, positions: Indices) -> Chunk:
        if is_inside_user_stream():
            raise TypeError(_ONLY_MAPS)
        make = self._example_batch if ctx.only_for_shapes else self.fn
        batches = [make(generator(key)) for key in split_key(ctx.key(self.salt), positions)]
        if any(batch is None for batch in batches):
            raise TypeError("LiveData's function returned None. It must return a batch.")
        # A step may still be reading its batch when a callback next writes to the replay buffer.
        return Chunk(positions, [datapoints.private_copy(batch) for batch in batches])

    def _example_batch(self, rng: np.random.Generator) -> Any:
        if self.example is not None:
            return self.example
        if self._is_making_example:
            raise RuntimeError("LiveData's function uses the trainer, which has no model yet.")
        self._is_making_example = True
        try:
            return self.fn(rng)
        except Exception as error:
            error.add_note(
                "LiveData called its function to learn a batch's shapes, before the model was "
                "built or any callback had run. If that is too early, pass example=, a batch of "
                "the same shapes and dtypes."
            )
            raise
        finally:
            self._is_making_example = False


class LiveData(Stage):
    """Makes each batch just before its step, from things that change during the run.

    Other dataflows are read ahead on another thread. This one is read on the training thread, after
    the previous step's callbacks, so it sees a replay buffer or the live model as they are. It also
    suits a model with no data set, such as one that is trained on random points.

    It is endless, so set `steps_per_epoch` or `max_steps`. Only maps may follow it, and steps are
    not fused. A resume is exact if a callback's `state_dict` saves whatever `fn` reads.

    Args:
        fn: Called as `fn(rng)`, it returns a whole batch. `rng` is a `np.random.Generator` that
            depends only on the seed and on the batch's number.
        example: A batch with the right shapes and dtypes, from which the model is built. Without
            it, `fn` is called once more for this, before the model exists or any callback has run.

    Examples:
        >>> from flowtrain.dataflow import LiveData
        >>> buffer = [1.0]
        >>> batches = iter(LiveData(lambda rng: {"x": rng.choice(buffer, size=2)}))
        >>> next(batches)["x"].tolist()
        [1.0, 1.0]
        >>> buffer[0] = 5.0
        >>> next(batches)["x"].tolist()
        [5.0, 5.0]
    """

    def __init__(self, fn: Callable[[np.random.Generator], Any], *, example: Any = None) -> None:
        checks.function("LiveData's fn", fn)
        super().__init__(_Live(fn, example))


def is_live(node: Node) -> bool:
    """Whether training data comes from `LiveData`. Refuses stages that would make it stale."""
    has_live_input = any(map(is_live, node.parents))
    if has_live_input and not isinstance(node, Transform):
        raise TypeError(_ONLY_MAPS)
    return has_live_input or isinstance(node, _Live)
