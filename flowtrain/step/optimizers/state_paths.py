"""Recognising an array of one optimizer's state in another's, by its path alone."""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Mapping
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


def counterparts(new: Mapping[str, Role], old: Mapping[str, Role]) -> dict[str, str]:
    """For each path in `new`, the path in `old` that has the same role, if there is one.

    A group whose parameters were all in one old group takes over from it, whatever their labels.
    """
    old_groups = defaultdict[object, set[tuple[str, ...]]](set)
    for role in old.values():
        if role.param is not None:
            old_groups[role.fields, role.occurrence, role.param].add(role.labels)
    origins = defaultdict[object, set[tuple[str, ...]]](set)
    for role in new.values():
        kind = role.fields, role.occurrence
        origins[role.labels, *kind] |= old_groups[*kind, role.param]
    by_role, found = {role: path for path, role in old.items()}, {}
    for path, role in new.items():
        groups = origins[role.labels, role.fields, role.occurrence]
        labels = next(iter(groups)) if len(groups) == 1 else role.labels
        if (source := by_role.get(role._replace(labels=labels))) is not None:
            found[path] = source
    return found
