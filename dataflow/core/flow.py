"""`DataFlow`, and the adapters that turn a user's dataset into a node of the pipeline."""

import contextlib
import contextvars
import copy
import itertools
import sys
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Set
from functools import cached_property
from typing import Any

import numpy as np

from . import datapoints
from .checksums import checksum
from .chunk import Chunk, Cursor
from .columns import node_of_columns
from .foreign import ForeignStream, is_foreign
from .frames import is_arrow, is_frame, named_columns
from .keys import Indices, generator
from .node import Context, Items, Node, Stream, in_chunks
from .pool import Pools
from .primitives import Table
from .values import as_array
from .warn import logger

# A user's `__iter__` may loop over other dataflows. While it runs, this gives each such loop a
# context derived from the outer seed and pass, so that the inner data is reproducible too.
_enclosing: contextvars.ContextVar[Iterator[Context]] = contextvars.ContextVar("enclosing")
# Python calls an inner stream's `__iter__` directly, so it can only share the outer one's `rng`.
_enclosing_rng: contextvars.ContextVar[np.random.Generator] = contextvars.ContextVar("rng")
_MOST_COPIED = 1 << 26  # bytes; a stream's larger arrays are shared between passes, read-only


class DataFlow:
    """The base class of all dataflows. Each `for` loop over one reads its next pass.

    To write your own source, subclass it in one of two ways:

    - Define `__len__` and `__getitem__` if any datapoint can be loaded by its index. Such a source
      can be shuffled with `DataFromList`, loaded in parallel and resumed at once.
    - Define `__iter__`, which yields one pass, if the data can only be read in order. This is
      called a stream. It may also define `__len__`. Take random numbers from `self.rng`, so that
      the run can be reproduced.

    A resume notices that such a source has another length, or gives another first batch. To have it
    notice any other change, set an attribute `data_version` to a name for the data.

    A resumed run reads a stream's current pass again up to the saved position. To avoid that,
    define `state_dict()` and `load_state_dict(state)`, and update the state before each `yield`.
    A state that does not lead to the next datapoint is noticed, and not used.

    Stages and trainers run each pass of a stream on a copy of the object that has its own lists,
    dicts, sets and arrays. Shuffling one of them in place therefore does not affect other passes.

    A datapoint's copy is one level deep. Memory maps and arrays of over 64 MiB are not copied, and
    are read-only instead. `__iter__` runs on one thread, so put costly work in a `MapData` after
    it. A resume notices changed data by its length, its `data_version` and its first batch.

    Examples:
        >>> from flowtrain.dataflow import BatchData, DataFlow
        >>> class Squares(DataFlow):
        ...     def __len__(self):
        ...         return 4
        ...
        ...     def __getitem__(self, index):
        ...         return {"x": index, "y": index**2}
        >>> [batch["y"].tolist() for batch in BatchData(Squares(), 2)]
        [[0, 1], [4, 9]]
    """

    _passes = 0

    @property
    def rng(self) -> np.random.Generator:
        """The random generator to use in `__iter__`. It depends only on the seed and the pass."""
        return vars(self).get("rng") or _enclosing_rng.get(None) or self._unseeded_rng

    @rng.setter
    def rng(self, rng: np.random.Generator) -> None:
        vars(self)["rng"] = rng

    @cached_property
    def _unseeded_rng(self) -> np.random.Generator:
        return generator(0)

    def __iter__(self) -> Iterator[Any]:
        node = self._node if isinstance(self, Stage) else node_of_items(self)
        if (enclosing := _enclosing.get(None)) is not None:
            return _one_pass(node, next(enclosing))
        self._passes += 1
        return _one_pass(node, Context(pass_num=self._passes - 1))


def _one_pass(node: Node, ctx: Context) -> Iterator[Any]:
    pools = Pools()
    with (
        contextlib.closing(pools),
        contextlib.closing(node.rows(ctx._replace(pools=pools))) as rows,
    ):
        for row in rows:
            if node.batched:
                datapoints.check_batched(row)
            yield row


class Stage(DataFlow):
    """The base class of the built-in sources and stages. It wraps the `Node` that does the work."""

    # The same dataflow with its images not yet decoded, so that a crop can decode less of them.
    _encoded: Node | None = None
    # What a source knows of each example without loading it, by name, for choosing a split.
    _columns: Mapping[Any, Any] = {}

    def __init__(self, node: Node) -> None:
        self._node = node

    def __len__(self) -> int:
        if not self._node.finite:
            raise TypeError(
                f"This {type(self).__name__} has no length: it is endless, or its source is a "
                "stream that declares none."
            )
        with contextlib.closing(Pools()) as pools:
            return self._node.count(Context(pools=pools))

    def __bool__(self) -> bool:
        return True


def is_loader(ds: Any) -> bool:
    """Whether `ds` can only be iterated over, and is no stream that a node knows how to read."""
    is_indexed = hasattr(ds, "__len__") and hasattr(ds, "__getitem__")
    is_known = isinstance(ds, DataFlow) or is_indexed or is_foreign(ds)
    return isinstance(ds, Iterable) and not is_known and not isinstance(ds, Set)


def node_of(ds: Any) -> Node:
    """Returns the node for `ds`, which is a stage, a stream or an indexable object."""
    if isinstance(ds, DataFlow) and type(ds).__iter__ is not DataFlow.__iter__:
        return UserStream(ds)
    if isinstance(ds, Stage):
        return ds._node
    if is_foreign(ds) and not (hasattr(ds, "__len__") and hasattr(ds, "__getitem__")):
        return ForeignStream(lambda seed: ds)
    return node_of_items(ds)


def node_of_items(items: Any, allow_none: bool = False) -> Table:
    """Wraps an object with `__len__` and `__getitem__` as a node. Its items are copied."""
    if is_frame(items):
        return node_of_columns(named_columns(items))
    if hasattr(items, "iloc"):  # a Series, whose [] goes by label and not by position
        items = items.array
    elif is_arrow(items):
        items = as_array((), items)
    if hasattr(items, "tocsr"):
        raise TypeError(
            f"A sparse {type(items).__name__} is not a dataflow. To read its rows, name it: "
            'DataFromArrays({"x": matrix}).'
        )
    by_position = hasattr(items, "__len__") and hasattr(items, "__getitem__")
    if is_foreign(items) and not by_position:
        raise TypeError(
            f"A {type(items).__name__} can only be read in order. "
            "Use DataFromStream(stream, shuffle=...)."
        )
    if isinstance(items, Mapping | str | bytes | type) or not by_position:
        raise TypeError(
            f"Expected a DataFlow or an object with __len__ and __getitem__, but got a "
            f"{type(items).__name__}. Use DataFromArrays for a dict of arrays and "
            "DataFromGenerator for a function that yields datapoints. A DataFlow subclass "
            "defines __iter__, or __len__ and __getitem__. Items are read by "
            "position, so make a list of a set or of a dict's values."
        )

    def load(indices: Indices) -> list[Any]:
        numbers = indices.tolist()
        many = getattr(items, "__getitems__", None)
        rows = many(numbers) if many else [items[number] for number in numbers]
        if not allow_none and any(row is None for row in rows):
            raise ValueError(
                f"An item of the {type(items).__name__} is None. "
                "To skip such items, use DataFromList(items, drops=True)."
            )
        return [datapoints.private_copy(row) for row in rows]

    table = Table(len(items), load, Items(items))
    table.endless = table.size == sys.maxsize  # how Grain's repeat() declares it
    return table


class UserStream(Stream):
    """The node that reads a `DataFlow` subclass with its own `__iter__`."""

    def __init__(self, flow: Any) -> None:
        super().__init__()
        self.flow = flow
        self.salt = 1
        self.finite = has_length(flow.__len__) if hasattr(flow, "__len__") else False
        self.resumable = hasattr(flow, "state_dict")
        if self.resumable != hasattr(flow, "load_state_dict"):
            raise TypeError(
                f"{type(flow).__name__} must define both state_dict and load_state_dict, or "
                "neither of them."
            )

    def count(self, ctx: Context) -> int:
        return len(self.flow)

    def tasks(self, ctx: Context, cursor: Cursor, width: int) -> Iterator[Any]:
        if cursor.anchor:
            position, state = cursor.anchor
            cursor = cursor._replace(anchor=(position, {**state, "taken": position}))
        return super().tasks(ctx, cursor, width)

    def produce(self, ctx: Context, state: Any, width: int) -> Iterator[tuple[Chunk, Any]]:
        """Runs one pass on a copy of the user's object, from `state` if one is given.

        A state has a checksum of the datapoint that follows it. If a resume does not arrive at that
        one, the pass is replayed.
        """
        flow = self._copy_at(ctx, state)
        points = _read_in_scope(flow, ctx)
        if not self.resumable:
            yield from in_chunks(points, width)
            return
        ahead = list(itertools.islice(points, 1))
        if state is not None and "next" in state and state["next"] != checksum(ahead):
            logger.warning(
                "%s does not go on from its state_dict with the datapoint that came next, so its "
                "pass is read again up to there. Update the state before each yield, and keep in "
                "it what was drawn from self.rng earlier.",
                type(flow).__name__,
            )
            flow = self._copy_at(ctx, None)
            points = itertools.islice(_read_in_scope(flow, ctx), state["taken"], None)
            ahead = list(itertools.islice(points, 1))
        while ahead:
            rows, after = [*ahead, *itertools.islice(points, width - 1)], None
            # A short chunk means that the stream has ended. It may then have reset itself for the
            # next pass, so its state is not saved.
            if len(rows) == width:
                own = copy.deepcopy(flow.state_dict())
                after = {"rng": flow.rng.bit_generator.state, "flow": own}
            ahead = list(itertools.islice(points, 1))
            if after is not None:
                after["next"] = checksum(ahead)
            yield Chunk(np.arange(len(rows)), rows), after

    def _copy_at(self, ctx: Context, state: Any) -> Any:
        flow = copy.copy(self.flow)
        vars(flow).update({name: _copy_for_pass(value) for name, value in vars(flow).items()})
        flow.rng = generator(ctx.key(self.salt))
        if state is not None:
            flow.rng.bit_generator.state = state["rng"]
            flow.load_state_dict(copy.deepcopy(state["flow"]))
        return flow


def _read_in_scope(flow: Any, ctx: Context) -> Iterator[Any]:
    """Yields a stream's datapoints. The dataflows that it loops over get their seeds from `ctx`."""
    scope = contextvars.Context()
    inner = Context(ctx.seed, ctx.pass_num)
    scope.run(_enclosing.set, (inner.branch(number) for number in itertools.count()))
    scope.run(_enclosing_rng.set, flow.rng)
    points, end = scope.run(iter, flow), object()
    while (point := scope.run(next, points, end)) is not end:
        yield datapoints.private_copy(point)  # at once, as a generator may refill one buffer


def is_inside_user_stream() -> bool:
    """Whether the caller runs within the `__iter__` of a user's stream."""
    return _enclosing.get(None) is not None


def _copy_for_pass(value: Any) -> Any:
    """Copies an attribute for one pass, so that changing it in place cannot affect other passes.

    Memory maps and large arrays cost too much to copy, so they become read-only views instead.
    """
    if isinstance(value, np.ndarray) and (
        value.nbytes > _MOST_COPIED or isinstance(value, np.memmap)
    ):
        view = value.view()
        view.flags.writeable = False
        return view
    return copy.copy(value) if isinstance(value, list | dict | set | deque | np.ndarray) else value


def has_length(length: Callable[[], int]) -> bool:
    try:
        length()
    except (TypeError, NotImplementedError):
        return False
    return True
