"""Reading what a plain Flax loop saves: Orbax's checkpoints and Flax's msgpack files.

Orbax writes a pytree as a folder. A `CheckpointManager` keeps a folder for each step, and in that
a folder for each item. `flax.training.checkpoints` keeps one pytree or one file for each step.
"""

import re
from functools import partial
from typing import Any

import numpy as np
from flax import serialization

from .._util.log import logger
from .._util.nesting import parse_json
from .._util.text import some
from .._util.trees import named
from ..checkpoint import arrays
from ..rundir.storage import files
from ..rundir.storage.locations import Location
from ..rundir.storage.working_copy import WorkingCopy
from .lazy import Lazy, read_in_groups
from .weight_files import MSGPACK, fetched

_TREE, _SAVE = "_METADATA", "_CHECKPOINT_METADATA"
_MARKS = (_TREE, _SAVE, "manifest.ocdbt", f"default/{_TREE}")
_TEMPORARY = ".orbax-checkpoint-tmp"
_STEP = re.compile(rf"(?P<prefix>.*?)(?P<number>\d+)({re.escape(_TEMPORARY)}.*)?")
_STEP_FILE = re.compile(r"checkpoint_\d+")
_TREE_HANDLERS = ("StandardCheckpointHandler", "PyTreeCheckpointHandler", "PyTreeHandler")
_FIX = "Copy it again, or pass the path of an earlier step."


def is_one_save(path: Location) -> bool:
    """True for a msgpack file, and for the folder of one Orbax save, whole or not."""
    if path.is_dir():
        return _TEMPORARY in path.name or any((path / mark).exists() for mark in _MARKS)
    return path.suffix.lower() == MSGPACK or (
        bool(_STEP_FILE.fullmatch(path.name)) and path.is_file()
    )


def holds_saves(folder: Location) -> bool:
    return any(map(is_one_save, _steps(folder)))


def open_saved(path: Location) -> dict[str, Lazy]:
    """The arrays of one save, or of the newest finished one in a folder of steps."""
    if not is_one_save(path):
        path = _newest(path)
    if not path.is_dir():
        return _open_msgpack(path)
    if not _is_finished(path):
        raise ValueError(
            f"Orbax has not finished writing {path}. Pass the path of an earlier step. A program "
            "must call wait_until_finished() or close() before it ends, or it loses its last save."
        )
    items = _items(path)
    if len(items) < 2:
        return _open_tree(path / items[0] if items else path)
    return {f"{item}/{name}": x for item in items for name, x in _open_tree(path / item).items()}


def _steps(folder: Location) -> dict[Location, re.Match[str]]:
    matches = {path: _STEP.fullmatch(path.name) for path in files.whole_entries(folder)}
    return {path: match for path, match in matches.items() if match}


def _newest(folder: Location) -> Location:
    steps = _steps(folder)
    prefix, *others = sorted({steps[path]["prefix"] for path in steps if is_one_save(path)})
    if others:
        series = some([f"{name}<step>" for name in (prefix, *others)])
        raise ValueError(f"{folder} has several series of steps: {series}. Pass the path of one.")
    paths = [path for path in steps if steps[path]["prefix"] == prefix]
    for path in sorted(paths, key=lambda path: (-int(steps[path]["number"]), path.name)):
        if is_one_save(path) and (path.is_file() or _is_finished(path)):
            logger.info("The newest finished step in %s is %s.", folder, path.name)
            return path
        logger.warning("%s is not a finished checkpoint, so it is passed over.", path)
    raise ValueError(
        f"Orbax has finished no step in {folder}. A program must call wait_until_finished() or "
        "close() before it ends, or it loses its last save."
    )


def _record(folder: Location) -> dict[str, Any]:
    """What Orbax noted about a save. An item's folder has no such file."""
    if not (folder / _SAVE).exists():
        return {}
    try:
        return dict(parse_json((folder / _SAVE).read_bytes()))
    except (ValueError, TypeError) as error:
        raise ValueError(f"Cannot read {folder}: its {_SAVE} is damaged. {_FIX}") from error


def _is_finished(folder: Location) -> bool:
    """On a disk Orbax renames a finished folder. In a bucket it only notes the time."""
    if _TEMPORARY in folder.name:
        return False
    record = _record(folder)
    return not record or record.get("commit_timestamp_nsecs") is not None


def _items(folder: Location) -> list[str]:
    """The names of a step's pytree items. A folder that is itself a pytree has none."""
    handlers = _record(folder).get("item_handlers")
    if not isinstance(handlers, dict):
        return sorted(path.name for path in folder.iterdir() if (path / _TREE).exists())
    items = sorted(name for name, handler in handlers.items() if handler.endswith(_TREE_HANDLERS))
    if not items:
        raise ValueError(
            f"{folder} has the items {some(list(handlers))}, and none was saved as a pytree. Save "
            "the weights with ocp.args.StandardSave, or pass the folder of the item that has them."
        )
    return items


def _open_tree(folder: Location) -> dict[str, Lazy]:
    if not (folder / _TREE).exists():
        raise ValueError(f"Cannot read {folder}: it is incomplete, with no {_TREE}. {_FIX}")
    copy = WorkingCopy(folder)
    if copy.is_temporary:
        copy.fetch(files.stamps(folder))

    def attempt(read: Any, *arguments: Any) -> Any:
        try:
            return read(copy.path, *arguments)
        except Exception as error:  # Orbax raises even the base class
            raise ValueError(
                f"Cannot read {folder}: it is damaged or incomplete ({error!s:.300}). {_FIX}"
            ) from error

    outline = attempt(arrays.outline)
    shapes = {name: tuple(x.shape) for name, x in named(outline).items() if hasattr(x, "shape")}
    return read_in_groups(shapes, partial(attempt, arrays.read_leaves, outline))


def _open_msgpack(path: Location) -> dict[str, Lazy]:
    copy = fetched(path)
    try:
        tree = serialization.msgpack_restore((copy.path / path.name).read_bytes())
    except (ValueError, TypeError) as error:
        raise ValueError(
            f"Cannot read {path}: it is damaged or incomplete, or flax.serialization did not write "
            f"it ({error!r:.100}). {_FIX}"
        ) from error
    if not isinstance(tree, dict):
        raise ValueError(
            f"Cannot read {path}: it holds no tree of arrays, but {tree!r:.40}. {_FIX}"
        )
    numbers = np.ndarray | np.generic | int | float | complex
    return {n: Lazy.of(np.asarray(x)) for n, x in named(tree).items() if isinstance(x, numbers)}
