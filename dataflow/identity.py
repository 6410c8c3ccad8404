"""Recognising a dataflow's data: between a run and its resume, and between two dataflows."""

import contextlib
import dataclasses
import hashlib
import itertools
import math
import mmap
import os
import random
import time
from collections.abc import Iterator, Mapping, Set
from typing import Any

import numpy as np

from flowtrain._util.text import some

from .core import datapoints
from .core.checksums import _positions, sample
from .core.flow import Stage, UserStream, is_loader, node_of
from .core.node import Arrays, Classes, Context, Files, Items, Node, Origin, Records
from .core.primitives import Transform
from .core.warn import logger

_MOST_DIGESTED = 16  # sources; the others are known by their length

_WHOLE_BYTES = 1 << 27  # of arrays in memory
_SAMPLE_BYTES = 1 << 22  # of each array
_FROM_MEMORY, _FROM_DISK, _FROM_USER = 1024, 32, 12  # positions to sample
_USER_SECONDS = 0.75


def sources_of(node: Node) -> Iterator[Node]:
    """Yields the sources of a pipeline in order, with those that a user's stream holds."""
    if not node.parents:
        yield node
    for parent in node.parents:
        yield from sources_of(parent)
    if isinstance(node, UserStream):
        for name, value in sorted(vars(node.flow).items()):
            if isinstance(value, Stage):
                yield from sources_of(node_of(value))
            elif name == "_node" and isinstance(node.flow, Stage):
                yield from sources_of(value)


def _sources(ds: Any) -> list[Node]:
    """Nothing is known of what a user's own loader reads."""
    return [] if is_loader(ds) else list(sources_of(node_of(ds)))


def gives_examples(node: Node) -> bool:
    """True if it reads a table or files, and has no stage that could have made batches of them."""
    reads_rows = all(not isinstance(x.origin, Items | None) for x in sources_of(node))
    return reads_rows and not node.batched and not _has_users_code(node)


def fingerprint(ds: Any, load_items: bool = True) -> dict[str, Any]:
    """Describes which data `ds` reads, as JSON. Compare two descriptions with `differences`.

    It has each source's length and digests of its content. No stage is run and no stream is read,
    so a stream is known only by its length. Content that is not repeatable is left out.

    Args:
        ds: A dataflow.
        load_items: Whether a user's `__getitem__` may be called for a few items.
    """
    sources = _sources(ds)
    digested = sample(range(len(sources)), _MOST_DIGESTED)
    return {
        "sources": [
            {
                "size": _known_size(source),
                "digests": digests(source.origin, len(digested), load_items)
                if number in digested
                else {},
            }
            for number, source in enumerate(sources)
        ]
    }


def _known_size(source: Node) -> int | None:
    return int(source.count(Context())) if source.finite and not source.counted else None


def differences(saved: Mapping[str, Any], now: Mapping[str, Any]) -> list[str]:
    """Says how a dataflow's data has changed, in phrases. The list is empty if it has not.

    Args:
        saved: The earlier `fingerprint`. What only one of the two knows is not compared.
        now: The current one.
    """
    before, after = saved.get("sources"), now.get("sources")
    if not before or not after:
        return []
    if len(before) != len(after):
        return [f"it has {len(after)} source{'s' * (len(after) > 1)}, and had {len(before)}"]
    found = []
    for number, (old, new) in enumerate(zip(before, after, strict=True), start=1):
        name = f"its source {number} of {len(after)}" if len(after) > 1 else "its source"
        if None not in (old["size"], new["size"]) and old["size"] != new["size"]:
            found.append(f"{name} has {new['size']:,} examples, and had {old['size']:,}")
        elif any(old["digests"].get(key, value) != value for key, value in new["digests"].items()):
            found.append(f"{name} holds other examples")
    return found if len(found) <= 4 else [*found[:3], f"{len(found) - 3} more sources differ"]


def check_same_classes(train_ds: Any, other_ds: Any) -> None:
    """Checks that the image folders of two dataflows give each class the same label.

    A class that no training folder has is logged as a warning. So is a disagreement that a user's
    own stage may have mended.

    Args:
        train_ds: The training data.
        other_ds: The data that the model is evaluated on.

    Raises:
        ValueError: If a class has one label in a training folder and another in `other_ds`.
    """
    trained, others = _folders(train_ds), _folders(other_ds)
    for first, second in itertools.product(trained, others):
        if problem := _disagreement(first, second):
            if not (_has_users_code(node_of(train_ds)) or _has_users_code(node_of(other_ds))):
                raise ValueError(problem)
            logger.warning("%s Ignore this if your own stage maps the labels.", problem)
    known = {name for folder in trained for name in folder.names}
    for folder in others if trained else ():
        if unknown := [name for name in folder.names if name not in known]:
            logger.warning(
                "%s has classes that the training folder %s lacks: %s. Check their spelling.",
                folder.folder,
                trained[0].folder,
                _quoted(unknown),
            )


def _folders(ds: Any) -> list[Classes]:
    origins = [source.origin for source in _sources(ds)]
    return [origin.classes for origin in origins if isinstance(origin, Files) and origin.classes]


def _has_users_code(node: Node) -> bool:
    is_users = isinstance(node, UserStream) or (isinstance(node, Transform) and node.by_user)
    return is_users or any(map(_has_users_code, node.parents))


def _disagreement(train: Classes, other: Classes) -> str | None:
    labels = {name: label for label, name in enumerate(train.names)}
    moved = [(name, i) for i, name in enumerate(other.names) if labels.get(name, i) != i]
    if not moved:
        return None
    name, label = moved[0]
    missing = sorted(labels.keys() - set(other.names))
    extra = sorted(set(other.names) - labels.keys())
    return (
        f"The images of {train.folder} and {other.folder} disagree on their classes: {name!r} "
        f"has label {labels[name]} in the first and {label} in the second. "
        + (f"Only the first has {_quoted(missing)}. " if missing else "")
        + (f"Only the second has {_quoted(extra)}. " if extra else "")
        + (
            "Give both one list of all the classes, as classes=[...]."
            if extra
            else "Give the second the training set's, as classes=train.classes."
        )
    )


def _quoted(names: list[str]) -> str:
    return some(list(map(repr, names)), most=5)


def digests(origin: Origin | None, sources: int, load_items: bool) -> dict[str, str]:
    """Digests one of a pipeline's `sources`, which share the budget of bytes and time."""
    match origin:
        case Arrays(columns):
            return _of_arrays(datapoints.fields(columns), _WHOLE_BYTES // sources)
        case Items(items) if type(items) in (list, tuple, range, np.ndarray) and _in_memory(items):
            count = max(_FROM_DISK, _FROM_MEMORY // sources)
            return {f"{count} items": _digest([_plain(x) for x in sample(items, count)])}
        case Items(items) if load_items:
            return _of_user_items(items, _USER_SECONDS / sources)
        case Records(records):
            return {"records": _digest([_plain(x) for x in sample(records, _FROM_DISK)])}
        case Files(paths, labels, _, masks, fields):
            of_masks = _of_files(masks, None) if masks else {}
            columns = {
                name: _digest([_plain(x) for x in sample(column, _FROM_MEMORY)])
                for name, column in (fields or {}).items()
            }
            return {
                **_of_files(paths, labels),
                **{f"mask {key}": digest for key, digest in of_masks.items()},
                **_covering("fields", columns),
            }
    return {}


def _digest(plain: Any) -> str:
    return hashlib.sha256(ascii(plain).encode()).hexdigest()[:16]


def _plain(value: Any, depth: int = 6) -> Any:
    """Reduces a value to builtins whose repr is repeatable, sampling it if it is large.

    A path is reduced to its last part, since a folder may be moved. An unknown object gives None.
    """
    if value is None or type(value) in (int, float, bool):
        return value
    if isinstance(value, str | os.PathLike):
        return os.fsdecode(value).rstrip("/").rpartition("/")[2][:4096]
    if isinstance(value, bytes):
        return len(value), hashlib.sha256(value[len(value) // 2 :][:4096]).hexdigest()
    if not depth:
        return None
    if isinstance(value, np.ndarray | np.generic):
        start = max(value.size // 2 - 2048, 0)
        return value.shape, _hash_array(np.asarray(value).flat[start : start + 4096], depth - 1)
    if isinstance(value, list | tuple):
        return len(value), [_plain(item, depth - 1) for item in sample(value, 32)]
    if isinstance(value, Mapping):
        return sorted(ascii(_plain(item, depth - 1)) for item in value.items())
    if isinstance(value, Set):
        return sorted(ascii(_plain(item, depth - 1)) for item in value)
    if dataclasses.is_dataclass(value):
        values = [getattr(value, field.name, None) for field in dataclasses.fields(value)]
        return _plain(values, depth)
    return None


def _hash_array(array: Any, depth: int = 6) -> str:
    if array.dtype.names:  # field by field, because the padding between them is arbitrary
        return _digest([_hash_array(array[name], depth) for name in array.dtype.names])
    if array.dtype.kind in "OSUT":
        return _digest([_plain(x, depth) for x in sample(array.ravel(), _FROM_MEMORY)])
    if array.dtype.char in "gG":  # a long double has padding too
        array = array.astype(np.complex128)
    return hashlib.sha256(np.ascontiguousarray(array).ravel().view(np.uint8).data).hexdigest()[:16]


def _in_memory(value: Any) -> bool:
    while isinstance(value, np.ndarray):
        value = value.base
    return not isinstance(value, mmap.mmap)


def _covering(method: str, fields: Mapping[Any, Any]) -> dict[str, str]:
    """One digest of some fields, under a key that depends on which fields they are."""
    pairs = sorted((ascii(_plain(path)), ascii(value)) for path, value in fields.items())
    return {f"{method} {_digest([path for path, _ in pairs])}": _digest(pairs)} if pairs else {}


def _of_arrays(columns: Mapping[Any, Any], budget: int) -> dict[str, str]:
    """Samples every column, and also hashes those in memory whole, the smallest first."""
    row_bytes = {
        path: math.prod(column.shape[1:]) * column.dtype.itemsize
        for path, column in columns.items()
    }
    samples, whole = {}, {}
    for path in sorted(columns, key=lambda path: (row_bytes[path], ascii(_plain(path)))):
        column, size = columns[path], columns[path].shape[0]
        count = max(1, min(_FROM_DISK, _SAMPLE_BYTES // max(row_bytes[path], 1)))
        samples[path] = _hash_array(column[np.array(_positions(size, count), np.int64)])
        budget -= size * row_bytes[path]
        if budget >= 0 and isinstance(column, np.ndarray) and _in_memory(column):
            whole[path] = _hash_array(column)
    return {"rows": _digest(sorted(samples.values())), **_covering("whole", whole)}


def _of_files(paths: Any, labels: Any) -> dict[str, str]:
    found = {"names": _digest([_plain(path) for path in sample(paths, _FROM_MEMORY)])}
    if labels is not None:
        found["labels"] = _hash_array(labels)
    with contextlib.suppress(OSError):  # the read that needs the file reports it
        found["files"] = _digest([_of_file(path) for path in sample(paths, _FROM_DISK)])
    return found


def _of_file(path: str) -> tuple[int, str]:
    with open(path, "rb") as file:
        return os.path.getsize(path), hashlib.sha256(file.read(1 << 16)).hexdigest()


def _of_user_items(items: Any, seconds: float) -> dict[str, str]:
    """Loads a few items several times, and digests the fields that never vary.

    `__getitem__` may augment at random. If it is slow or raises an error, there is no digest.
    """
    positions = _positions(len(items), _FROM_USER)
    seen: dict[Any, dict[int, set[str]]] = {}
    deadline = time.monotonic() + seconds
    with _random_state_kept(items):
        for position in positions * math.ceil(3 * _FROM_USER / max(len(positions), 1)):
            try:
                fields = datapoints.fields(items[position])
            except Exception:  # the read that needs the item reports it
                return {}
            if time.monotonic() > deadline:
                return {}
            for path, value in fields.items():
                seen.setdefault(path, {}).setdefault(position, set()).add(_digest(_plain(value)))
    steady = {
        path: list(values.values())
        for path, values in seen.items()
        if len(values) == len(positions) and all(len(one) == 1 for one in values.values())
    }
    return _covering("fields", steady)


@contextlib.contextmanager
def _random_state_kept(owner: Any) -> Iterator[None]:
    """Rewinds the global generators and those that `owner` holds, so later draws do not change."""
    with contextlib.ExitStack() as stack:
        stack.callback(random.setstate, random.getstate())
        stack.callback(np.random.set_state, np.random.get_state())
        for value in _held(owner, depth=4):
            if isinstance(value, np.random.Generator):
                stack.callback(setattr, value.bit_generator, "state", value.bit_generator.state)
            elif isinstance(value, np.random.RandomState):
                stack.callback(value.set_state, value.get_state(legacy=False))
            elif type(value) is random.Random:
                stack.callback(value.setstate, value.getstate())
        yield


def _held(owner: Any, depth: int) -> Iterator[Any]:
    """Yields the attributes of `owner` and the items of its short lists, and theirs in turn."""
    listed = isinstance(owner, list | tuple)
    values = owner if listed else getattr(owner, "__dict__", {}).values()
    for value in list(values) if depth and len(values) <= 64 else ():
        yield value
        yield from _held(value, depth - 1)
