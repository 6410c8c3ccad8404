"""Reading a loader from outside flowtrain: a PyTorch DataLoader, a generator or any iterable.

Unlike a dataflow, it is no function of a seed and a position. So it is opened once for each pass
and no batch is read twice, as in the user's own loop, and a resume has to find its place again.
"""

import contextlib
import copy
import itertools
import sys
import threading
from collections.abc import Callable, Generator, Iterator
from typing import Any, NamedTuple

import numpy as np

from flowtrain._util import pulse
from flowtrain._util.forking import workers_shielded

from .core import batches
from .core.checksums import checksum
from .core.chunk import Cursor
from .core.datapoints import Share
from .core.flow import has_length, is_loader
from .core.foreign import is_library_instance
from .core.node import WHOLE
from .core.values import NUMBERS
from .core.warn import logger, warn_once
from .reader import BEGINNING, Position, Reader

_TAG = "loader"
_STATE_METHODS = ("state_dict", "load_state_dict"), ("get_state", "set_state")
# Training and validation open their loaders on different threads, perhaps with one generator.
_OPENING = threading.Lock()


class RanOut(Exception):
    """The training data has no more batches."""


def reader_for(ds: Any, seed: int, share: Share = WHOLE) -> Reader:
    return LoaderReader(ds) if is_loader(ds) else Reader(ds, seed, share)


def check_rereadable(ds: Any, purpose: str) -> None:
    """Refuses a loader that keeps its place, so that reading it aside would take its batches."""
    shares_iterator = isinstance(ds, Iterator) or getattr(ds, "persistent_workers", False)
    if is_loader(ds) and (shares_iterator or _state_methods(ds)):
        raise TypeError(
            f"{purpose} reads the data a second time, but a {type(ds).__name__} goes on from where "
            "it was. Pass a function that makes it anew: dataflow=DataFromGenerator(make_loader)."
        )


def digest_of(batch: Any) -> str:
    return checksum(batches.fields_of(batch).values())


class _LoaderPlace(NamedTuple):
    """Where a batch is: its pass, its number in that, and what takes a loader there.

    Attributes:
        state: The loader's own state from just before the batch, if it has one.
        shuffling: The state of a DataLoader's random generator as the pass began.
    """

    pass_num: int
    number: int
    state: Any = None
    shuffling: Any = None


class _Link:
    """A batch that has been read, in a chain of them. The last link has an error instead.

    A position holds the link of its next batch. So what was read ahead is never lost, and what has
    been trained on is freed.
    """

    def __init__(self, place: _LoaderPlace, batch: Any, read: Callable[[], "_Link"]) -> None:
        self.place, self.batch, self._read = place, batch, read
        self._lock = threading.Lock()
        self._next: _Link | None = None

    @property
    def is_last(self) -> bool:
        return isinstance(self.batch, Exception)

    def following(self) -> "_Link":
        with self._lock:
            self._next = self._next or self._read()
            return self._next

    def position(self) -> Position:
        pass_num, number = self.place[:2]
        return Position(pass_num, Cursor(number, (number, self)), number)

    def saved(self) -> dict[str, Any]:
        return {
            "tag": _TAG,
            "state": _pack_state(self.place.state),
            "shuffling": _pack_state(self.place.shuffling),
            "digest": None if self.is_last else digest_of(self.batch),
        }


class LoaderReader(Reader):
    """Trains on every batch that a loader yields. Each process reads the whole batch."""

    is_live = must_count = is_dense = is_repeatable = False
    reads_users_stream = True

    def __init__(self, loader: Any) -> None:
        self._loader, self._is_iterator = loader, isinstance(loader, Iterator)
        self._first: dict[bool, Any] = {}
        self._unread: _Link | None = None  # the next batch, while nobody is training
        self._beginning: dict[str, Any] = {}  # what `saved` gave for the very first batch
        self._passes_begun = 0
        self._reading = threading.Lock()
        self._current: Iterator[tuple[_LoaderPlace, Any]] | None = (
            None  # what the newest chain reads
        )

    def close(self) -> None:
        """The loader is the user's, and keeps its place."""

    def steps_per_pass(self) -> int | None:
        sized = hasattr(self._loader, "__len__") and has_length(self._loader.__len__)
        return len(self._loader) if sized else None

    def after(self, pass_num: int, batches: int) -> Position:
        return Position(pass_num, Cursor(batches), batches)

    def relocate_position(self, position: Position) -> Position:
        return self.after(position.pass_num, position.taken)

    @contextlib.contextmanager
    def rewound(self) -> Iterator[None]:
        """A DataLoader's random generator goes back to its first state, and returns afterwards."""
        with contextlib.ExitStack() as ending:
            first = _unpack_state(self._beginning.get("shuffling"))
            if first is not None:
                generator = _generator_of(self._loader)
                ending.callback(generator.set_state, generator.get_state())
                generator.set_state(first)
            yield

    def stopped_at(self, position: Position) -> None:
        self._unread = _link_of(position)

    def savable(self, position: Position) -> Position:
        if (link := _link_of(position)) is None:
            return position
        return position._replace(cursor=Cursor(position.taken, (position.taken, link.saved())))

    @workers_shielded()
    def first_batch(self, training: bool) -> Any:
        if training in self._first:
            return self._first[training]
        if training:
            self._unread = link = self._chain(_LoaderPlace(0, 0))
            if link.is_last:
                raise _empty_error(self._loader) if isinstance(link.batch, RanOut) else link.batch
            first, self._beginning = link.batch, link.saved()
        else:
            first = next(self.evaluation_batches())
            if self._is_iterator:
                self._loader = itertools.chain([first], self._loader)
        return self._first.setdefault(training, first)

    def evaluation_batches(self) -> Generator[Any, None, None]:
        """Leaves the loader and its generator as they were, so that every pass is the same."""
        loader, generator = self._loader, _generator_of(self._loader)
        methods = None if self._is_iterator else _state_methods(loader)
        with _OPENING if generator else contextlib.nullcontext():
            shuffling = generator.get_state() if generator else None
            state = copy.deepcopy(methods[0]()) if methods else None
            iterator = iter(loader)
            first = list(itertools.islice(iterator, 1))
            if generator:
                generator.set_state(shuffling)
        if not first:
            raise _empty_error(loader)
        try:
            yield from map(_copy_batch, itertools.chain(first, iterator))
        finally:
            if methods:
                methods[1](state)

    def training_batches(
        self, start: Position = BEGINNING, width: int = 1
    ) -> Generator[tuple[Any, Position], None, None]:
        self.first_batch(training=True)
        link, self._unread = _link_of(start) or self._find(start), None
        return _from_link(link)

    def _find(self, start: Position) -> _Link:
        """Takes the loader to a position from a checkpoint, or as near to it as it will go."""
        goal, link = (start.pass_num, start.taken), self._unread
        self._unread = None  # or it would hold every batch that is skipped
        if link is not None and link.place[:2] == goal == (0, 0):
            return link
        saved = self._beginning if start == BEGINNING else _saved_state(start)
        state, shuffling = _unpack_state(saved.get("state")), _unpack_state(saved.get("shuffling"))
        is_on_the_way = (
            link is not None
            and link.place.pass_num == start.pass_num
            and link.place.number <= start.taken
            and (shuffling is None or np.array_equal(shuffling, link.place.shuffling))
        )
        if state is not None:
            link = self._chain(_LoaderPlace(*goal, state))
        elif not self._is_iterator and not is_on_the_way:
            link = self._chain(_LoaderPlace(start.pass_num, 0, None, shuffling))
        assert link is not None
        if link.place[:2] < goal:
            logger.info("Reading the %s forward to its batch %d.", self._name, start.taken + 1)
        while link.place[:2] < goal and not link.is_last:
            link = link.following()
        if saved.get("digest") and (link.is_last or digest_of(link.batch) != saved["digest"]):
            logger.warning(
                "The %s has not arrived at the batch that came next, so the run goes on with other "
                "batches, and this pass may repeat or miss examples. To go on exactly, seed it, or "
                "give it state_dict and load_state_dict, with the state updated before each yield.",
                self._name,
            )
        return link

    @property
    def _name(self) -> str:
        return type(self._loader).__name__

    def _chain(self, start: _LoaderPlace) -> _Link:
        """Ends the earlier chain, along which a thread may still be reading ahead."""
        with self._reading:
            self._current = placed = self._read_passes(start)

        def read() -> _Link:
            with self._reading:
                place, batch = next(placed) if self._current is placed else (start, RanOut())
            return _Link(place, batch, read)

        return read()

    def _read_passes(self, place: _LoaderPlace) -> Iterator[tuple[_LoaderPlace, Any]]:
        """Yields each batch from `place` on, pass after pass, and then what has ended them."""
        restored, may_be_empty = place.state, place.state is not None
        try:
            if place.state is None and place.shuffling is None:
                # A loader that shuffles draws its order as a pass begins, so one batch will do.
                for _ in pulse.beating(range(self._passes_begun, place.pass_num)):
                    next(iter(self._loader), None)
            while True:
                self._passes_begun = max(self._passes_begun, place.pass_num + 1)
                # A loader that is given its state may read itself forward.
                with contextlib.nullcontext() if restored is None else pulse.long_work():
                    iterator, get_state, place = self._open(place, restored)
                first_number, restored = place.number, None
                for batch in pulse.beating(iterator):
                    batch, state = _copy_batch(batch), copy.deepcopy(get_state())
                    yield place, batch
                    place = place._replace(number=place.number + 1, state=state)
                if self._is_iterator or (place.number == first_number and not may_be_empty):
                    raise RanOut
                # A state from a pass's end may lead to that end, or to the next pass's beginning.
                pass_num = place.pass_num + 1 if place.number else place.pass_num
                place = _LoaderPlace(pass_num, 0, place.state)
                may_be_empty = False
        except Exception as error:
            yield place, error

    def _open(
        self, place: _LoaderPlace, restored: Any
    ) -> tuple[Iterator[Any], Callable[[], Any], _LoaderPlace]:
        """Begins a pass. The state is the loader's if it has one, and otherwise its iterator's."""
        loader, generator = self._loader, _generator_of(self._loader)
        with _OPENING if generator else contextlib.nullcontext():
            if generator and place.shuffling is not None:
                generator.set_state(place.shuffling)
            place = place._replace(shuffling=generator.get_state() if generator else None)
            owner = loader if _state_methods(loader) else iter(loader)
            get_state, set_state = _state_methods(owner) or (lambda: None, lambda state: None)
            if restored is not None:
                set_state(copy.deepcopy(restored))
            elif owner is not loader or place.state is None:
                place = place._replace(state=copy.deepcopy(get_state()))
            iterator = iter(loader) if owner is loader else owner
            first = list(itertools.islice(iterator, 1))  # which draws the pass's order
        return itertools.chain(first, iterator), get_state, place


def _from_link(link: _Link) -> Generator[tuple[Any, Position], None, None]:
    while not link.is_last:
        batch, link = link.batch, link.following()
        yield batch, link.position()
    raise link.batch


def _link_of(position: Position) -> _Link | None:
    mark = position.cursor.anchor and position.cursor.anchor[1]
    return mark if isinstance(mark, _Link) else None


def _saved_state(position: Position) -> dict[str, Any]:
    mark = position.cursor.anchor and position.cursor.anchor[1]
    return mark if isinstance(mark, dict) and mark.get("tag") == _TAG else {}


def _state_methods(owner: Any) -> tuple[Callable[[], Any], Callable[[Any], Any]] | None:
    for get, put in _STATE_METHODS:
        if hasattr(owner, get) and hasattr(owner, put):
            return getattr(owner, get), getattr(owner, put)
    return None


def _generator_of(loader: Any) -> Any:
    """The random generator from which a PyTorch DataLoader draws its order, or else None."""
    if not is_library_instance(loader, "torch.utils.data", "DataLoader"):
        return None
    return loader.generator or sys.modules["torch"].default_generator


def _copy_batch(batch: Any) -> Any:
    """The batch in NumPy arrays of its own, since a loader may refill and yield one buffer."""

    def copied(path: Any, value: Any) -> Any:
        if isinstance(value, list):  # one of arrays is a node of the pytree, and not a field
            has_arrays = bool(value) and all(getattr(item, "ndim", 0) for item in value)
            return tuple(copied(path, item) for item in value) if has_arrays else [*value]
        if is_library_instance(value, "torch", "Tensor") or is_library_instance(
            value, "tensorflow", "Tensor"
        ):
            value = np.asarray(value)
        return value.copy() if isinstance(value, np.ndarray) else value

    return batches.map_batch(copied, batch)


def _pack_state(state: Any) -> Any:
    """The state in a checkpoint's types. If it has others, a resume must read forward."""
    others: list[Any] = []

    def packed(value: Any) -> Any:
        if isinstance(value, dict):
            return {packed(key): packed(item) for key, item in value.items()}
        if type(value) in (list, tuple):
            return type(value)(map(packed, value))
        if isinstance(value, bytes):
            return _TAG, "bytes", np.frombuffer(value, np.uint8)
        if is_library_instance(value, "torch", "Tensor"):
            return _TAG, "tensor", np.asarray(value)
        if not isinstance(value, (str, np.ndarray, type(None), *NUMBERS)):
            others.append(value)
        return value

    result = packed(state)
    if others:
        warn_once(
            f"The loader's state holds a {type(others[0]).__name__}, which a checkpoint cannot "
            "keep, so a resume will read the pass forward instead."
        )
    return None if others else result


def _unpack_state(value: Any) -> Any:
    match value:
        case (str(tag), "bytes", array) if tag == _TAG:
            return array.tobytes()
        case (str(tag), "tensor", array) if tag == _TAG:
            return sys.modules["torch"].from_numpy(array)
        case dict():
            return {key: _unpack_state(item) for key, item in value.items()}
        case list() | tuple():
            return type(value)(map(_unpack_state, value))
    return value


def _empty_error(loader: Any) -> ValueError:
    return ValueError(
        f"The {type(loader).__name__} gave no batch. If it is an iterator, it can be read only "
        "once: make a new one, or pass what it iterates over."
    )
