"""`DataFlow`, and how users' own classes become nodes."""

import contextlib
import contextvars
import copy
import itertools
import warnings
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from functools import cached_property
from typing import Any

import numpy as np

from .core import datapoints
from .core.chunk import Chunk
from .core.keys import Indices, generator
from .core.node import Context, Node, Stream, in_chunks
from .core.pool import Pools
from .core.primitives import Table

# While a user's stream runs, its own `for` loops over other flows take their passes from here.
_enclosing: contextvars.ContextVar[Iterator[Context]] = contextvars.ContextVar("enclosing")
_MOST_COPIED = 1 << 26  # bytes


class DataFlow:
    """A source of datapoints. Each `for` loop over it reads the next pass.

    A subclass defines either `__len__` and `__getitem__`, or `__iter__` for one pass. A stream
    draws from `self.rng`, may define `__len__`, and may define `state_dict` and
    `load_state_dict` to resume without replay. Each pass runs on a copy of the object, with
    its own lists, dicts and arrays.
    """

    _passes = 0

    @cached_property
    def rng(self) -> np.random.Generator:
        """In `__iter__`, a generator that depends only on the seed and the pass."""
        return generator(0)

    def __iter__(self) -> Iterator[Any]:
        node = self._node if isinstance(self, Stage) else indexable(self)
        if (enclosing := _enclosing.get(None)) is not None:
            return _one_pass(node, next(enclosing))
        self._passes += 1
        return _one_pass(node, Context(pass_num=self._passes - 1))


def _one_pass(node: Node, ctx: Context) -> Iterator[Any]:
    with contextlib.closing(Pools()) as pools:
        yield from node.rows(ctx._replace(pools=pools))


class Stage(DataFlow):
    """A built-in source or stage: a name for a node."""

    _encoded: Node | None = None  # the same flow with its images not yet decoded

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


def node_of(ds: Any) -> Node:
    """The node for anything that may stand where a dataflow is expected."""
    if isinstance(ds, DataFlow) and type(ds).__iter__ is not DataFlow.__iter__:
        return UserStream(ds)
    if isinstance(ds, Stage):
        return ds._node
    return indexable(ds)


def indexable(items: Any, allow_none: bool = False) -> Table:
    if isinstance(items, Mapping | str | bytes | type) or not (
        hasattr(items, "__len__") and hasattr(items, "__getitem__")
    ):
        raise TypeError(
            f"Expected a DataFlow or an object with __len__ and __getitem__, but got a "
            f"{type(items).__name__}. Use DataFromArrays for a dict of arrays and "
            "DataFromGenerator for a function that yields datapoints. A DataFlow subclass "
            "defines __iter__, or __len__ and __getitem__."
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

    return Table(len(items), load)


class UserStream(Stream):
    """A `DataFlow` with its own `__iter__`."""

    def __init__(self, flow: Any) -> None:
        super().__init__()
        self.flow = flow
        self.salt = 1
        self.finite = _has_length(flow.__len__) if hasattr(flow, "__len__") else False
        self.resumable = hasattr(flow, "state_dict")
        self.tried = False
        if self.resumable != hasattr(flow, "load_state_dict"):
            raise TypeError(
                f"{type(flow).__name__} must define both state_dict and load_state_dict, or "
                "neither of them."
            )

    def count(self, ctx: Context) -> int:
        return len(self.flow)

    def produce(self, ctx: Context, state: Any, width: int) -> Iterator[tuple[Chunk, Any]]:
        if self.resumable and not self.tried:
            self.tried = True
            self._try_resuming(ctx)
        return self._run(ctx, state, width)

    def _try_resuming(self, ctx: Context) -> None:
        """Warns now, not after a restart, if the saved state does not lead to the next item."""
        start = list(itertools.islice(self._run(ctx, None, 1), 2))
        if len(start) < 2:
            return
        resumed = next(self._run(ctx, start[0][1], 1), None)
        if resumed is None or not datapoints.equal(resumed[0].data[0], start[1][0].data[0]):
            warnings.warn(
                f"{type(self.flow).__name__} does not go on with its second datapoint from the "
                "state_dict taken after its first, so a resumed run would read other data. Update "
                "the state before each yield, and keep in it what was drawn from self.rng earlier.",
                stacklevel=2,
            )

    def _run(self, ctx: Context, state: Any, width: int) -> Iterator[tuple[Chunk, Any]]:
        flow = copy.copy(self.flow)
        vars(flow).update({name: _own(value) for name, value in vars(flow).items()})
        flow.rng = generator(ctx.key(self.salt))
        if state is not None:
            flow.rng.bit_generator.state = state["rng"]
            flow.load_state_dict(copy.deepcopy(state["flow"]))
        scope = contextvars.Context()
        inner = Context(ctx.seed, ctx.pass_num)
        scope.run(_enclosing.set, (inner.branch(number) for number in itertools.count()))
        # Copied as they come, since a generator may yield the same buffer again and again.
        chunks = in_chunks(map(datapoints.private_copy, scope.run(iter, flow)), width)
        for chunk, _ in iter(lambda: scope.run(next, chunks, None), None):
            # After a short chunk the stream has ended, and may have reset itself for a new pass.
            if self.resumable and len(chunk) == width:
                own = copy.deepcopy(flow.state_dict())
                yield chunk, {"rng": flow.rng.bit_generator.state, "flow": own}
            else:
                yield chunk, None


def _own(value: Any) -> Any:
    """An attribute for one pass, so that shuffling it in place leaves the other passes alone."""
    if isinstance(value, np.ndarray) and (
        value.nbytes > _MOST_COPIED or isinstance(value, np.memmap)
    ):
        view = value.view()
        view.flags.writeable = False
        return view
    return copy.copy(value) if isinstance(value, list | dict | set | deque | np.ndarray) else value


def _has_length(length: Callable[[], int]) -> bool:
    try:
        length()
    except (TypeError, NotImplementedError):
        return False
    return True
