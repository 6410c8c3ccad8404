"""Naming the arrays of a pytree by their paths, and choosing among them by name."""

import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp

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


def check_fits(what: str, old: Any, new: Any, fix: str = "") -> None:
    """Refuses a step that would change an array's shape, or whose result a cast would spoil."""
    before = named(old)
    for name, value in named(new).items():
        was, now = before.get(name), jax.typeof(value)
        if was is None or was.shape != now.shape or _rank(now.dtype) > _rank(was.dtype):
            start = "absent" if was is None else describe(was)
            raise ValueError(
                f"The {what} {name!r} starts as {start}, but a step makes it "
                f"{describe(now)}. Start it with the shape and type that it will have, such as 0.0 "
                f"and not 0.{fix}"
            )


def _rank(dtype: Any) -> int:
    return sum(
        jnp.issubdtype(dtype, kind) for kind in (jnp.number, jnp.inexact, jnp.complexfloating)
    )


def describe(array: Any) -> str:
    return f"{array.dtype}{list(array.shape)}"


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
