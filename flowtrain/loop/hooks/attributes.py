"""The state of a callback that has no `state_dict`: its plain attributes that have changed."""

import copy
import weakref
import zlib
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Hashable, Mapping
from typing import Any

import jax
import numpy as np

from ..._util.digests import digest
from ...checkpoint.formats.values import is_plain_array
from ...rundir.record import secrets
from .callback import Callback, listed, secrets_of

_SCALARS = {type(None), bool, int, float, str}
_DICTS = dict, defaultdict, Counter, OrderedDict
_COLLECTIONS = list, tuple, set, frozenset, deque
_AT_FIRST = "_at_first"
_NEVER_SAVED = "_initial_state", "_is_training", _AT_FIRST, "state_key", "validates_on"
_MOST_COPIED = 10_000  # items of one attribute, so that copying it before a hook takes no time


class _NotPlain(Exception):
    pass


class _SameArray:
    """A JAX array never changes, so only its identity counts. This does not keep it alive."""

    def __init__(self, array: jax.Array) -> None:
        self._array = weakref.ref(array)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _SameArray) and self._array() is other._array()


def _mark(value: Any) -> Any:
    """What differs once plain data has changed, in place or not."""
    kind = type(value)
    if kind in _SCALARS:
        return (value,)
    if kind in _DICTS:
        return _mark(list(value)), _mark(list(value.values()))
    if kind in _COLLECTIONS:
        return tuple(value if set(map(type, value)) <= _SCALARS else map(_mark, value))
    if (kind is np.ndarray or isinstance(value, np.generic)) and is_plain_array(value):
        return value.shape, zlib.crc32(np.ravel(value).view(np.uint8).data)
    if isinstance(value, jax.Array) and not (
        isinstance(value, jax.core.Tracer) or value.is_deleted()
    ):
        return _SameArray(value)
    raise _NotPlain


def marks_of(callback: Callback) -> dict[str, Any]:
    """A `_mark` for each attribute of plain data that a checkpoint may hold."""
    owners = callback, *type(callback).__mro__
    left_out = {name for owner in owners for name in listed(vars(owner).get("not_saved"))}
    found = {}
    for name, value in list(vars(callback).items()):
        if name not in left_out and name not in _NEVER_SAVED:
            try:
                found[name] = _mark(value)
            except (_NotPlain, RecursionError):
                continue
    return found


def _copied(value: Any) -> Any:
    """A copy of a small list, dict, set or NumPy array. Anything else is returned as it is."""
    room = _MOST_COPIED

    def copied(part: Any) -> Any:
        nonlocal room
        if (kind := type(part)) not in (*_DICTS, list, deque, set, np.ndarray):
            return part
        if (room := room - (part.size if kind is np.ndarray else len(part))) < 0:
            raise _NotPlain
        new = copy.copy(part)
        if kind in _DICTS or (kind in (list, deque) and not set(map(type, part)) <= _SCALARS):
            for key, item in part.items() if kind in _DICTS else enumerate(part):
                new[key] = copied(item)
        return new

    try:
        return copied(value)
    except (_NotPlain, RecursionError):
        return value


def rewind(callback: Callback) -> None:
    """Gives the attributes that its last run has changed the values with which that run began."""
    first, added = vars(callback).get(_AT_FIRST, ({}, ()))
    assign(callback, {name: _copied(value) for name, value in first.items()})
    for name in added:
        vars(callback).pop(name, None)


def assign(callback: Callback, values: Mapping[str, Any]) -> None:
    """Fills a container or an array in place, since the script may hold it too."""
    for name, value in values.items():
        old: Any = vars(callback).get(name)
        if type(old) is not type(value) or old is value:
            vars(callback)[name] = value
        elif isinstance(old, dict | set):
            old.clear()
            old.update(value)
        elif isinstance(old, list | deque):
            old.clear()
            old.extend(value)
        elif isinstance(old, np.ndarray) and _can_take(old, value):
            old[...] = value
        else:
            vars(callback)[name] = value


def _can_take(old: Any, new: Any) -> bool:
    return bool(old.flags.writeable and (old.shape, old.dtype) == (new.shape, new.dtype))


class Attributes:
    """Watches one callback.

    Attributes:
        settings: A digest of the numbers and texts that it was made with, which tells it from
            others of its class.
    """

    def __init__(self, callback: Callback) -> None:
        self._callback = callback
        self._marks: dict[str, Any] | None = None
        self._kept: set[str] = set()  # those that have been saved or restored
        self._first = {name: _copied(vars(callback)[name]) for name in marks_of(callback)}
        self._first_names = set(vars(callback))
        self._before_hook: dict[str, Any] = {}
        self._copies: dict[str, Any] | None = None
        scalars = [item for item in vars(callback).items() if type(item[1]) in _SCALARS]
        self.settings = digest(sorted(item for item in scalars if not secrets.is_secret(*item)))

    def watch(self, is_on: bool) -> None:
        self.save()  # so that what has changed so far stays state
        self._marks = marks_of(self._callback) if is_on else None
        first = {name: value for name, value in self._first.items() if name in self._kept}
        vars(self._callback)[_AT_FIRST] = first, self._kept - self._first_names

    def before_hook(self, with_copies: bool) -> None:
        self._before_hook = before = vars(self._callback).copy()
        self._copies = {name: _copied(x) for name, x in before.items()} if with_copies else None

    def undo_hook(self) -> bool:
        """Returns False if the hook may have changed, in place, something that was not copied."""
        before, copies = self._before_hook, self._copies
        is_exact = all(
            isinstance(value, Hashable | jax.Array)
            or (copies is not None and (name not in before or copies[name] is not before[name]))
            for name, value in self.changed().items()
        )
        self._callback.__dict__ = before
        if copies is not None:
            assign(self._callback, {name: copies[name] for name in marks_of(self._callback)})
        return is_exact

    def changed(self) -> dict[str, Any]:
        if self._marks is None and not self._kept:
            return {}
        marks, values = marks_of(self._callback), vars(self._callback)
        first = marks if self._marks is None else self._marks
        names = [name for name in marks if name in self._kept or first.get(name) != marks[name]]
        return {name: values[name] for name in names if not self._is_secret(name, values[name])}

    def save(self) -> dict[str, Any]:
        self._kept |= (changed := self.changed()).keys()
        return changed

    def restore(self, values: Mapping[str, Any]) -> None:
        self._kept |= values.keys()
        assign(self._callback, values)

    def _is_secret(self, name: str, value: Any) -> bool:
        if not isinstance(value, str):
            return False
        return secrets.is_secret(name, value) or secrets.is_held(value, secrets_of(self._callback))
