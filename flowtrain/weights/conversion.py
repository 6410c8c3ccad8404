"""Changing arrays that have not been read yet: renaming, transforming, casting and averaging."""

import re
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from .._util import checks
from .._util.log import logger
from .._util.text import some
from .._util.trees import compile_patterns, diff, matching
from .adapters import averaged_factors
from .lazy import Lazy, joined

Transforms = Mapping[str, Callable[..., Any]]


_CHUNK = 2**20


class Entry(NamedTuple):
    """An array under its new `name`. The source calls it `original`."""

    name: str
    array: Lazy
    original: str
    is_transformed: bool = False


class Conversion:
    """Renames arrays, and then transforms them."""

    def __init__(self, rename: Mapping[str, str] | None, transform: Transforms | None) -> None:
        if not isinstance(transform, Mapping | None):
            raise TypeError(
                "transform must map regular expressions to functions of an array, such as "
                f"{{'kernel$': np.transpose}}, but it is {transform!r:.80}."
            )
        self._rename = _compiled("rename", rename or {})
        self._transform = _compiled("transform", transform or {})
        for pattern, fn in self._transform:
            checks.function(f"transform[{pattern.pattern!r}]", fn)

    def apply(self, arrays: Mapping[str, Lazy], owner: object) -> list[Entry]:
        """Returns the renamed and transformed arrays. Errors call their source `owner`."""
        entries = [Entry(self._renamed(name), array, name) for name, array in arrays.items()]
        for pattern, fn in self._transform:
            groups = _by_name(entries)
            hits = matching("transform", pattern.pattern, list(groups))
            entries = [
                entry
                for name, group in groups.items()
                for entry in (_transformed(group, pattern, fn) if name in hits else group)
            ]
        for name, group in _by_name(entries).items():
            if len(group) > 1:
                raise two_arrays(owner, name, *group[:2])
        return entries

    def _renamed(self, name: str) -> str:
        for pattern, replacement in self._rename:
            name = pattern.sub(replacement, name)
        return name


def two_arrays(owner: object, name: str, first: Entry, second: Entry) -> ValueError:
    return ValueError(
        f"{owner} has two arrays for {name!r}: {first.original!r} and {second.original!r}. "
        "Correct its rename patterns."
    )


def _compiled(what: str, rules: Mapping[str, Any]) -> list[tuple[re.Pattern[str], Any]]:
    return list(zip(compile_patterns(what, rules), rules.values(), strict=True))


def _by_name(entries: list[Entry]) -> dict[str, list[Entry]]:
    groups: dict[str, list[Entry]] = {}
    for entry in entries:
        groups.setdefault(entry.name, []).append(entry)
    return groups


def _natural_order(entry: Entry) -> list[Any]:
    return [int(x) if i % 2 else x for i, x in enumerate(re.split(r"(\d+)", entry.original))]


def _transformed(group: list[Entry], pattern: re.Pattern[str], fn: Any) -> Iterator[Entry]:
    """Calls `fn` now for the names and shapes, and again whenever one of its results is read."""
    group = sorted(group, key=_natural_order)
    name, parts, originals = group[0].name, [e.array for e in group], [e.original for e in group]

    def results() -> dict[str, Any]:
        inputs = [_read_only(part.read()) for part in parts]
        try:
            result = fn(*inputs)
        except Exception as error:
            error.add_note(f"It came from the transform {pattern.pattern!r} of {some(originals)}.")
            raise
        if result is None:
            raise TypeError(f"The transform {pattern.pattern!r} must return an array or a dict.")
        if not isinstance(result, Mapping):
            return {name: result}
        return {pattern.sub(key, name, count=1): array for key, array in result.items()}

    if len(group) > 1:
        logger.info("%s is made of %s, in that order.", name, some(originals, 4))
    for new, shape in {new: np.shape(array) for new, array in results().items()}.items():
        read = partial(lambda new: results()[new], new)
        yield Entry(new, joined(parts, read, shape), originals[0], True)


def _read_only(value: Any) -> Any:
    """Keeps a transform, which runs twice, from changing the user's array in place."""
    view = np.asarray(value).view()
    view.flags.writeable = False
    return view


def check_cast(name: str, value: Any, dtype: Any, fix: str) -> None:
    """An integer type must hold each value exactly, and a floating-point type its size."""
    if jnp.issubdtype(dtype, jax.dtypes.extended) or getattr(value, "dtype", None) == dtype:
        return
    if isinstance(value, jax.Array) and not value.is_fully_addressable:
        return  # other processes hold some of it
    array, dtype = np.asarray(value), np.dtype(dtype)
    if not (jnp.issubdtype(array.dtype, jnp.number) or array.dtype == bool):
        raise ValueError(f"{name!r} holds {array.dtype} values, which are no numbers.")
    is_float = jnp.issubdtype(dtype, jnp.inexact)
    if np.iscomplexobj(array) and dtype.kind != "c":
        raise ValueError(f"{name!r} is complex, which {dtype} cannot hold. {fix}")
    if dtype.kind in "fc" and np.can_cast(array.dtype, dtype):
        return
    flags: Any = ["external_loop", "buffered", "zerosize_ok"]
    with warnings.catch_warnings(action="ignore"), np.errstate(all="ignore"):
        for chunk in map(np.asarray, np.nditer(array, flags, buffersize=_CHUNK)):
            cast = chunk.astype(dtype)
            if is_float:
                lost = np.isfinite(chunk) & ~np.isfinite(cast)
            else:
                lost = (cast.astype(chunk.dtype) != chunk) | ((cast < 0) != (chunk < 0))
            if lost.any():
                what = f"overflows {dtype}" if is_float else f"does not fit in {dtype}"
                raise ValueError(f"{name!r} {what}: it holds {chunk[lost][0]}. {fix}")


def average(sources: Sequence[tuple[str, Mapping[str, Lazy]]]) -> dict[str, Lazy]:
    """`sources` has each one's description and its arrays, which must be alike."""
    factors = averaged_factors([arrays for _, arrays in sources])
    sources = [(text, {**arrays, **factors}) for text, arrays in sources]
    first, arrays = sources[0]
    for other, others in sources[1:]:
        for name, here, there in diff(arrays, others):
            raise ValueError(
                f"Cannot average {name!r}: it is {here} in {first}, but {there} in {other}. "
                "Only weights of the same model can be averaged."
            )
    parts = {name: [found[name] for _, found in sources] for name in arrays}
    return {n: joined(p, partial(_mean, n, p), p[0].shape) for n, p in parts.items()} | factors


def _mean(name: str, parts: list[Lazy]) -> Any:
    last = parts[-1].read()
    if not isinstance(last, np.ndarray):  # a random key
        return last
    wide = complex if np.iscomplexobj(last) else float
    mean, same = last.astype(wide) / len(parts), np.ones(last.shape, bool)
    for part in parts[:-1]:
        if (array := part.read()).dtype != last.dtype:
            raise ValueError(
                f"Cannot average {name!r}: it is {array.dtype} in one source and {last.dtype} in "
                "another. Export them with the same dtype first."
            )
        mean += array.astype(wide) / len(parts)
        same &= array == last
    if jnp.issubdtype(last.dtype, jnp.inexact):
        return np.where(same, last, mean.astype(last.dtype))
    if last.ndim and not same.all():  # a scalar is a counter, which is expected to differ
        raise ValueError(
            f"Cannot average {name!r}: it holds integers that differ, as quantised weights or ids "
            "do. Leave it out, with ignore= or only=, and take it from one source with base=."
        )
    return last
