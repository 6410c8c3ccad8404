"""Recognising a dataflow's data: between a run and its resume, and between two dataflows.

What a source holds in memory is digested in full. What lies on disk may be too large to read at
each launch, so it is spot-checked: a difference proves a change, and agreement proves nothing. No
code of the user's is run. A source of theirs may declare a `data_version` instead.

Checkpoints store the digests. Each has a key that says what it covers, and only digests with the
same key are compared. So a digest that is computed differently needs another key.
"""

import contextlib
import dataclasses
import hashlib
import itertools
import math
import mmap
import os
from collections.abc import Iterable, Iterator, Mapping, Set, Sized
from typing import Any

import numpy as np

from flowtrain._util.digests import digest_of_repr
from flowtrain._util.text import some

from .core import datapoints
from .core.checksums import evenly_spaced
from .core.flow import Stage, UserStream, has_length, is_loader, node_of
from .core.foreign import is_library_instance
from .core.node import Arrays, Classes, Context, Files, Items, Node, Records
from .core.primitives import Transform
from .core.warn import logger

_DISK_SOURCES = 16  # that are spot-checked; any others on disk are known by their length and names
_DISK_POSITIONS = 32  # rows, records or files of each
_DISK_BYTES = 1 << 22  # of each array
_BLOCK_BYTES = 1 << 24  # hashed at a time, so that no array is copied whole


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


def fingerprint(ds: Any) -> dict[str, Any]:
    """Describes which data `ds` reads, as JSON. Compare two descriptions with `differences`.

    It has each source's length and digests of its content. No stage is run, no stream is read and
    no `__getitem__` of the user's is called. Content that is not repeatable is left out.
    """
    if is_loader(ds):
        return {"sources": [_of_loader(ds)]}
    sources = _sources(ds)
    spot_checked = evenly_spaced(range(len(sources)), _DISK_SOURCES)
    return {
        "sources": [
            {"size": _known_size(source), "digests": _digests(source, number in spot_checked)}
            | _numbered_classes(source)
            for number, source in enumerate(sources)
        ]
    }


def _numbered_classes(source: Node) -> dict[str, list[int]]:
    """The range of a folder's class names, if they are numbers whose text sorts otherwise."""
    classes = source.origin.classes if isinstance(source.origin, Files) else None
    if not (classes and classes.names and str(classes.names[0]).isdecimal()):
        return {}
    first = int(classes.names[0])
    names = [str(first + number) for number in range(len(classes.names))]
    is_reordered = list(classes.names) == names != sorted(names)
    return {"numbered": [first, first + len(names)]} if is_reordered else {}


def _of_loader(loader: Any) -> dict[str, Any]:
    """It may shuffle and batch anew in each launch, so only what it declares counts."""
    dataset, size = getattr(loader, "dataset", None), getattr(loader, "batch_size", None)
    is_sized = isinstance(dataset, Sized) and has_length(dataset.__len__)
    digests = _declared_version(dataset) | _declared_version(loader)
    return {
        "size": len(dataset) if dataset is not None and is_sized else None,
        "digests": digests | ({"batch_size": str(size)} if isinstance(size, int) else {}),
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
        sources = "sources" if len(after) > 1 else "source"
        return [f"it has {len(after)} {sources}, and had {len(before)}"]
    found = []
    for number, (old, new) in enumerate(zip(before, after, strict=True), start=1):
        name = f"its source {number} of {len(after)}" if len(after) > 1 else "its source"
        if None not in (old["size"], new["size"]) and old["size"] != new["size"]:
            found.append(f"{name} has {new['size']:,} examples, and had {old['size']:,}")
        elif (was := old["digests"].get("batch_size")) and new["digests"].get(
            "batch_size", was
        ) != was:
            found.append(f"its batch size was {was}")
        elif keys := [key for key, x in new["digests"].items() if old["digests"].get(key, x) != x]:
            found.append(f"{name} {_other_content(keys, old, new)}")
    return found if len(found) <= 4 else [*found[:3], f"{len(found) - 3} more sources differ"]


def _other_content(keys: list[str], old: Mapping[str, Any], new: Mapping[str, Any]) -> str:
    if keys != ["labels"]:
        return "holds other examples"
    if "numbered" in new and "numbered" not in old:
        start, stop = new["numbered"]
        return (
            "takes its class folders as numbers, and so gives other labels. To keep the order of "
            f"their text, pass classes=sorted(map(str, range({start}, {stop})))"
        )
    return "gives its files other labels. Check its classes= or its labels"


def check_same_classes(train_ds: Any, other_ds: Any) -> None:
    """Checks that the image folders of two dataflows give each class the same label.

    A class that no training folder has is logged as a warning.

    Args:
        train_ds: The training data.
        other_ds: The data that the model is evaluated on.

    Raises:
        ValueError: If a class has one label in a training folder and another in `other_ds`.
    """
    trained, others = _folders(train_ds), _folders(other_ds)
    for first, second in itertools.product(trained, others):
        if problem := _disagreement(first, second):
            raise ValueError(problem)
    known = {name for folder in trained for name in folder.names}
    if not trained:
        return
    for folder in others:
        if unknown := [name for name in folder.names if name not in known]:
            logger.warning(
                "%s has classes that the training folder %s lacks: %s. Check their spelling.",
                folder.folder,
                trained[0].folder,
                _quoted(unknown),
            )


def _folders(ds: Any) -> list[Classes]:
    """The first folder with each list of classes."""
    found: dict[tuple[str, ...], Classes] = {}
    for source in _sources(ds):
        if isinstance(source.origin, Files) and (classes := source.origin.classes):
            found.setdefault(tuple(classes.names), classes)
    return list(found.values())


def _has_users_code(node: Node) -> bool:
    is_users = isinstance(node, UserStream) or (isinstance(node, Transform) and node.runs_user_code)
    return is_users or any(map(_has_users_code, node.parents))


def _disagreement(train: Classes, other: Classes) -> str | None:
    labels = {name: label for label, name in enumerate(train.names)}
    moved = [(name, i) for i, name in enumerate(other.names) if labels.get(name, i) != i]
    taken = [pair for pair in zip(train.names, other.names, strict=False) if pair[0] != pair[1]]
    if moved:
        name, label = moved[0]
        clash = f"{name!r} has label {labels[name]} in the first and {label} in the second"
    elif taken:
        first, second = taken[0]
        clash = f"label {labels[first]} is {first!r} in the first and {second!r} in the second"
    else:
        return None
    missing = sorted(labels.keys() - set(other.names))
    extra = sorted(set(other.names) - labels.keys())
    message = (
        f"The images of {train.folder} and {other.folder} disagree on their classes: {clash}. "
    )
    if missing:
        message += f"Only the first has {_quoted(missing)}. "
    if extra:
        message += f"Only the second has {_quoted(extra)}. "
        return message + "Give both one list of all the classes, as classes=[...]."
    return message + "Give the second the training set's, as classes=train.classes."


def _quoted(names: list[str]) -> str:
    return some(list(map(repr, names)), most=5)


def _digests(source: Node, spot_check: bool) -> dict[str, str]:
    """The digests of one source, by key. The disk is read only if `spot_check`."""
    match source.origin:
        case Arrays(columns):
            return _array_digests(datapoints.fields(columns), spot_check)
        case Items(range() as numbers):
            return {"range": digest_of_repr(numbers)}
        case Items(items) if isinstance(items, np.ndarray):
            return _array_digests({(): np.asarray(items)}, spot_check)
        case Items(items) if type(items) in (list, tuple) or _is_series(items):
            return {"items": _digest_each(items)}
        case Items(items):
            return _declared_version(items)
        case Records(records) if spot_check:
            return {"whole records": _digest_each(evenly_spaced(records, _DISK_POSITIONS))}
        case Files() as files:
            return _file_digests(files, spot_check)
    return _declared_version(source.flow) if isinstance(source, UserStream) else {}


def _is_series(items: Any) -> bool:
    return is_library_instance(items, "pandas.api.extensions", "ExtensionArray")


def _declared_version(dataset: Any) -> dict[str, str]:
    version = getattr(dataset, "data_version", None)
    if version is None:
        return {}
    if not isinstance(version, str | int | float):
        raise TypeError(
            f"{type(dataset).__name__}.data_version must be text or a number, but it is a "
            f"{type(version).__name__}. Set it as an attribute, as in self.data_version = 'fold 2'."
        )
    return {"data_version": digest_of_repr(str(version))}


def _array_digests(columns: Mapping[Any, Any], spot_check: bool) -> dict[str, str]:
    """Columns in memory are spot-checked too, so that they compare with the same on disk."""
    numeric = {path: x for path, x in columns.items() if not _has_objects(x.dtype)}
    others = {path: x for path, x in columns.items() if path not in numeric}
    found: dict[str, str] = {}
    for key, group in (("whole", numeric), ("whole objects", others)):
        in_memory = {path: _digest_array(x) for path, x in group.items() if _is_in_memory(x)}
        found |= _digest_fields(key, in_memory)
    if spot_check:
        for path, column in columns.items():
            found[f"rows of {_as_builtins(path)}"] = _digest_array(_some_rows(column))
    return found


def _some_rows(column: Any) -> Any:
    count = min(_DISK_POSITIONS, _rows_within(_DISK_BYTES, column))
    return column[np.array(evenly_spaced(range(column.shape[0]), count), np.int64)]


def _rows_within(size: int, column: Any) -> int:
    """How many rows fit in `size` bytes, or 1 if none does."""
    row_bytes: int = math.prod(column.shape[1:]) * column.dtype.itemsize
    return max(1, size // max(row_bytes, 1))


def _file_digests(files: Files, spot_check: bool) -> dict[str, str]:
    found = {}
    for prefix, paths in (("", files.paths), ("mask ", files.masks)):
        if paths is None:
            continue
        found[f"{prefix}all names"] = digest_of_repr([os.path.basename(path) for path in paths])
        if spot_check:
            with contextlib.suppress(OSError):  # the read that needs the file reports it
                heads = [_size_and_head(path) for path in evenly_spaced(paths, _DISK_POSITIONS)]
                found[f"{prefix}files"] = digest_of_repr(heads)
    if files.labels is not None:
        key = "label objects" if _has_objects(files.labels.dtype) else "labels"
        found[key] = _digest_array(files.labels)
    fields = {name: _digest_each(column) for name, column in (files.fields or {}).items()}
    return found | _digest_fields("whole fields", fields)


def _size_and_head(path: str) -> tuple[int, str]:
    with open(path, "rb") as file:
        return os.path.getsize(path), hashlib.sha256(file.read(1 << 16)).hexdigest()


def _digest_each(values: Iterable[Any], depth: int = 6) -> str:
    digest = hashlib.sha256()
    for value in values:
        digest.update(b"%a," % (_as_builtins(value, depth),))
    return digest.hexdigest()[:16]


def _digest_fields(method: str, fields: Mapping[Any, str]) -> dict[str, str]:
    """One digest of the fields' digests, under a key that depends on which fields they are."""
    pairs = sorted((ascii(_as_builtins(path)), ascii(value)) for path, value in fields.items())
    return (
        {f"{method} {digest_of_repr([path for path, _ in pairs])}": digest_of_repr(pairs)}
        if pairs
        else {}
    )


def _digest_array(array: Any, depth: int = 6) -> str:
    if array.dtype.names:  # field by field, because the padding between them is arbitrary
        return digest_of_repr([_digest_array(array[name], depth) for name in array.dtype.names])
    if _has_objects(array.dtype):
        return _digest_each(array.ravel().tolist(), depth)
    if array.dtype.char in "gG":  # a long double has padding too
        array = array.astype(np.complex128)
    digest, rows = hashlib.sha256(), np.atleast_1d(array)
    step = _rows_within(_BLOCK_BYTES, rows)
    for start in range(0, len(rows), step):
        digest.update(rows[start : start + step].ravel().view(np.uint8).data)
    return digest.hexdigest()[:16]


def _as_builtins(value: Any, depth: int = 6) -> Any:
    """Reduces a value to builtins whose repr is the same in every launch.

    Text may be a path, and a folder may be moved, so only what follows the last slash counts. An
    object of an unknown type gives None.
    """
    if value is None or type(value) in (int, float, bool):
        return value
    if isinstance(value, str):
        return str(value).rstrip("/").rpartition("/")[2]
    if isinstance(value, bytes):
        return hashlib.sha256(value).hexdigest()
    if not depth:
        return None
    if isinstance(value, Mapping):
        pairs = [(_as_builtins(k, depth - 1), _as_builtins(x, depth - 1)) for k, x in value.items()]
        return sorted(map(ascii, pairs))
    if isinstance(value, list | tuple):
        if set(map(type, value)) <= {int, float}:
            return len(value), list(value)
        return len(value), [_as_builtins(item, depth - 1) for item in value]
    if isinstance(value, np.generic) and value.dtype.kind in "biuf":
        return value.item()
    if isinstance(value, np.ndarray | np.generic):
        array = np.asarray(value)
        return array.shape, _digest_array(array, depth - 1) if _is_in_memory(array) else None
    if isinstance(value, os.PathLike):
        return _as_builtins(os.fsdecode(value))
    if isinstance(value, Set):
        return sorted(ascii(_as_builtins(item, depth - 1)) for item in value)
    if dataclasses.is_dataclass(value):
        values = [getattr(value, field.name, None) for field in dataclasses.fields(value)]
        return _as_builtins(values, depth)
    return None


def _has_objects(dtype: np.dtype[Any]) -> bool:
    """Whether its values are text or Python objects, and not numbers."""
    if dtype.names:
        return any(_has_objects(dtype[name].base) for name in dtype.names)
    return dtype.kind in "OSUT"


def _is_in_memory(array: Any) -> bool:
    """False for a memory map, and for a view such as sliding windows, which may be of any size."""
    if not isinstance(array, np.ndarray):
        return False
    if not array.flags.forc:
        low, high = np.lib.array_utils.byte_bounds(array)
        if array.nbytes > high - low:
            return False
    while isinstance(array, np.ndarray):
        array = array.base
    return not isinstance(array, mmap.mmap)
