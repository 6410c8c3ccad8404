"""Naming the arrays of a pytree by their paths, choosing among them, and comparing them."""

import re
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from flowtrain._util.checks import choices


def named(tree: Any) -> dict[str, Any]:
    """Each leaf by its path, such as "Dense_0/kernel", in the order of `jax.tree.leaves`."""
    flat, _ = jax.tree.flatten_with_path(tree)
    leaves = {jax.tree_util.keystr(path, simple=True, separator="/"): x for path, x in flat}
    if len(leaves) != len(flat):
        raise ValueError("Two arrays have the same path once joined with '/'. Rename one of them.")
    return leaves


def with_named(tree: Any, changes: Mapping[str, Any]) -> Any:
    """`tree` with the leaves that `changes` names replaced."""
    leaves = [changes.get(name, leaf) for name, leaf in named(tree).items()]
    return jax.tree.unflatten(jax.tree.structure(tree), leaves)


def by_layer(paths: Iterable[str], depth: int | None = None) -> dict[str, list[str]]:
    """Groups parameters by the module that has them, or by the first `depth` parts of the path."""
    layers: dict[str, list[str]] = {}
    for path in paths:
        parts = re.split("(?=[/.])", path)
        layers.setdefault("".join(parts[: depth or -1]) or path or "params", []).append(path)
    return layers


def nodes_of(tree: Any, classes: Any) -> list[Any]:
    """The parts of a tree that are instances of `classes`, however deep they lie."""
    nodes = jax.tree.leaves(tree, is_leaf=lambda node: isinstance(node, classes))
    return [node for node in nodes if isinstance(node, classes)]


def partition(tree: Any, names: Collection[str]) -> tuple[Any, Any]:
    """Splits a tree into the other leaves and the named ones. Each half has None for the rest.

    With no names, the second half is None.
    """
    if not names:
        return tree, None
    others = [name for name in named(tree) if name not in names]
    return with_named(tree, dict.fromkeys(names)), with_named(tree, dict.fromkeys(others))


def combine(first: Any, second: Any) -> Any:
    """Joins the two halves that `partition` made."""
    if first is None or second is None:
        return second if first is None else first
    return jax.tree.map(
        lambda a, b: b if a is None else a, first, second, is_leaf=lambda leaf: leaf is None
    )


def typed_like(old: Any, new: Any) -> Any:
    """Casts `new` to the dtype of `old`. A state whose dtypes changed would compile again."""
    is_key = jnp.issubdtype(old.dtype, jax.dtypes.prng_key)
    return new if is_key else jnp.asarray(new, old.dtype)


def compile_patterns(what: str, patterns: str | Iterable[str]) -> list[re.Pattern[str]]:
    try:
        return [re.compile(p) for p in ([patterns] if isinstance(patterns, str) else patterns)]
    except re.error as error:
        raise ValueError(
            f"The {what} pattern {error.pattern!r} is no regular expression: {error.msg}. "
            "A pattern is searched for in paths like 'Dense_0/kernel': try '^Dense_0/' or 'bias$'."
        ) from None


def matching(what: str, patterns: str | Iterable[str], names: Sequence[str]) -> set[str]:
    """The names in which any pattern is found. A pattern that finds nothing is an error."""
    found: set[str] = set()
    for pattern in compile_patterns(what, patterns):
        if not (hits := set(filter(pattern.search, names))):
            raise ValueError(
                f"The {what} pattern {pattern.pattern!r} matches nothing. "
                + choices(pattern.pattern, names)
            )
        found |= hits
    return found


def describe(array: Any) -> str:
    return f"{getattr(array, 'dtype', '')}{list(np.shape(array))}"


class Difference(NamedTuple):
    """An array that is not as it should be. Each side reads like "float32[3, 4]", or "absent"."""

    name: str
    wanted: str
    found: str


TypeRule = Callable[[Any, Any], bool]
"""Says whether an array of the second dtype may stand for one of the first."""


def same_type(wanted: Any, found: Any) -> bool:
    return str(wanted) == str(found)


def same_but_for_precision(wanted: Any, found: Any) -> bool:
    are_floats = all(str(dtype).startswith(("float", "bfloat")) for dtype in (wanted, found))
    return are_floats or same_type(wanted, found)


def no_wider_kind(wanted: Any, found: Any) -> bool:
    """An integer may become a float, and a float a complex number, but not the other way."""
    kinds = jnp.number, jnp.inexact, jnp.complexfloating
    return all(jnp.issubdtype(wanted, kind) for kind in kinds if jnp.issubdtype(found, kind))


def diff(
    wanted: Mapping[str, Any], found: Mapping[str, Any], types: TypeRule | None = None
) -> list[Difference]:
    """The arrays that only one side has, or whose shapes differ, or whose dtypes break the rule."""

    def fits(name: str) -> bool:
        if name not in wanted or name not in found:
            return False
        if np.shape(wanted[name]) != np.shape(found[name]):
            return False
        return types is None or types(wanted[name].dtype, found[name].dtype)

    def shown(arrays: Mapping[str, Any], name: str) -> str:
        return describe(arrays[name]) if name in arrays else "absent"

    names = [name for name in {**wanted, **found} if not fits(name)]
    return [Difference(name, shown(wanted, name), shown(found, name)) for name in names]


def fitting(
    wanted: Mapping[str, Any], found: Mapping[str, Any], types: TypeRule | None = None
) -> list[str]:
    """The wanted names in which `diff` finds no fault."""
    different = {difference.name for difference in diff(wanted, found, types)}
    return [name for name in wanted if name not in different]


def check_fits(what: str, old: Any, new: Any, fix: str = "") -> None:
    """Refuses a step that would change an array's shape, or whose result a cast would spoil."""
    for name, start, end in diff(named(old), named(jax.tree.map(jax.typeof, new)), no_wider_kind):
        raise ValueError(
            f"The {what} {name!r} starts as {start}, but a step makes it {end}. Start it with the "
            f"shape and type that it will have, such as 0.0 and not 0.{fix}"
        )
