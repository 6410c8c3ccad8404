"""Recognising an array of one optimizer's state in another's, by its path alone."""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterable
from typing import NamedTuple


def _is_nesting(part: str) -> bool:
    """True for a place in a chain, and for the parts that Optax's wrappers add to a path."""
    return part.isdigit() or part.startswith("inner_")


def split_path(path: str, params: Collection[str]) -> tuple[str, str | None]:
    """Splits "0/mu/head/bias" into "0/mu" and the parameter, which is None for a count, say."""
    parts = path.split("/")
    for at in range(1, len(parts)):
        if parts[at - 1] in ("hyperparams", "hyperparams_states"):
            break
        if not _is_nesting(parts[at - 1]) and (param := "/".join(parts[at:])) in params:
            return "/".join(parts[:at]), param
    return path, None


class Role(NamedTuple):
    """What an array is for. It stays the same if a transformation is added to the chain."""

    labels: tuple[str, ...]  # those of the groups of parameters that its optimizer is for
    fields: frozenset[str]  # of its transformation's state, which tell Adam from a schedule
    occurrence: int  # among the transformations that are alike in those two
    field: str
    param: str | None


def roles(paths: Iterable[str], params: Collection[str]) -> dict[str, Role]:
    """The role of each array of an optimizer's state."""
    places, fields = {}, defaultdict[str, set[str]](set)
    for path in paths:
        slot, param = split_path(path, params)
        node, _, field = slot.rpartition("/")
        places[path] = node, field, param
        fields[node].add(field)
    kinds, seen = {}, Counter[object]()
    for node, own in fields.items():
        labels = tuple(part for part in node.split("/") if part and not _is_nesting(part))
        kind = labels, frozenset(own)
        kinds[node] = *kind, seen[kind]
        seen[kind] += 1
    return {path: Role(*kinds[node], field, param) for path, (node, field, param) in places.items()}
