"""Python values and array trees as strict JSON plus named arrays, with no pickling."""

import copy
import enum
import math
from collections import Counter, OrderedDict, deque
from typing import Any

import jax
import numpy as np

_DICTS = {kind.__name__: kind for kind in (Counter, OrderedDict)}


class NothingLike(ValueError):
    """A saved object's class is not at hand."""


def encode(
    value: Any, arrays: dict[str, Any], where: str, classes: dict[str, Any] | None = None
) -> Any:
    """The JSON form of `value`. Its arrays are added to `arrays`, under names starting `where`.

    What JSON cannot hold, and `decode` must take from `like`, is added to `classes`.
    """
    classes = {} if classes is None else classes

    def items(values: Any) -> list[Any]:
        return [encode(item, arrays, f"{where}/{i}", classes) for i, item in enumerate(values)]

    if is_plain_array(value):
        arrays[where] = np.asarray(value) if isinstance(value, np.generic) else value
        kind = "jax" if isinstance(value, jax.Array) else "numpy"
        return {"scalar" if isinstance(value, np.generic) else kind: where}
    if isinstance(value, float) and not math.isfinite(value):
        return {"float": str(value)}
    if isinstance(value, enum.Enum) and isinstance(value, int | str):
        classes[where] = type(value)
        return {"enum": value.value, "type": type(value).__name__}
    if value is None or isinstance(value, bool | int | float | str):
        return value
    if type(value) is list:
        return items(value)
    if type(value) is tuple:
        return {"tuple": items(value)}
    if type(value) in (set, frozenset):
        return {type(value).__name__: items(value)}
    if type(value) is deque:
        return {"deque": items(value), "maxlen": value.maxlen}
    if isinstance(value, dict):
        if type(value) not in (dict, *_DICTS.values()):
            classes[where] = type(value)
        kind_of_dict = {} if type(value) is dict else {"type": type(value).__name__}
        return {"dict": items([item for pair in value.items() for item in pair]), **kind_of_dict}
    leaves, structure = jax.tree.flatten(value)
    if jax.tree_util.treedef_is_leaf(structure) and leaves:
        raise TypeError(
            f"Cannot save a {type(value).__name__} in a checkpoint (at {where}). A state_dict may "
            "hold numbers, strings, None, numeric arrays, and containers or pytrees of them."
        )
    classes[where] = structure
    return {"tree": items(leaves), "type": type(value).__name__, "paths": _paths(value)}


def _paths(tree: Any) -> list[str]:
    return [jax.tree_util.keystr(path) for path, _ in jax.tree.leaves_with_path(tree)]


def is_plain_array(value: Any) -> bool:
    """A masked array, a matrix and their kin would come back as something else."""
    if type(value) in (np.ndarray, np.memmap) or isinstance(value, np.generic):
        return value.dtype.kind not in "USMm" and not value.dtype.hasobject
    return isinstance(value, jax.Array)


def decode(data: Any, arrays: dict[str, Any], like: Any = None) -> Any:
    """Undoes `encode`. A custom pytree takes its classes from the same place in `like`."""
    match data:
        case list():
            return [decode(item, arrays, _part(like, i)) for i, item in enumerate(data)]
        case {"tuple": items}:
            return tuple(decode(items, arrays, like))
        case {"set": items}:
            return set(decode(items, arrays))
        case {"frozenset": items}:
            return frozenset(decode(items, arrays))
        case {"deque": items, "maxlen": most}:
            return deque(decode(items, arrays), most)
        case {"dict": items}:
            keys = decode(items[::2], arrays)
            pairs = zip(keys, items[1::2], strict=True)
            plain = {key: decode(item, arrays, _part(like, key)) for key, item in pairs}
            if type(like).__name__ != data.get("type"):
                return _DICTS.get(data.get("type"), dict)(plain)
            rebuilt = copy.copy(like)  # a defaultdict keeps its factory
            rebuilt.clear()
            rebuilt.update(plain)
            return rebuilt
        case {"tree": leaves, "type": name, "paths": paths}:
            if type(like).__name__ != name or _paths(like) != paths:
                raise NothingLike(
                    f"Cannot rebuild the saved {name}: state_dict() must return one of the same "
                    "structure before loading too. Create it in __init__, or save its leaves."
                )
            return jax.tree.unflatten(jax.tree.structure(like), decode(leaves, arrays))
        case {"enum": value, "type": name}:
            return type(like)(value) if type(like).__name__ == name else value
        case {"numpy": name}:
            return np.array(arrays[name])
        case {"jax": name}:
            return jax.numpy.array(arrays[name])
        case {"scalar": name}:
            return arrays[name][()]
        case {"float": text}:
            return float(text)
    return data


def _part(like: Any, key: Any) -> Any:
    try:
        return like[key] if isinstance(like, dict | list | tuple) else None
    except (LookupError, TypeError):
        return None


def has_custom_tree(data: Any) -> bool:
    """Whether `decode` needs `like` for this."""
    if isinstance(data, dict):
        is_custom = "type" in data and not ("dict" in data and data["type"] in _DICTS)
        return is_custom or any(map(has_custom_tree, data.values()))
    return isinstance(data, list) and any(map(has_custom_tree, data))
