"""Pairing a source's arrays with a model's weights, and refusing the pairs that do not fit."""

import re
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from .._util.text import some
from .._util.trees import describe, matching
from ..model.networks.network import Wanted
from .adapters import rank_hint
from .conversion import Entry, check_cast, two_arrays
from .lazy import Lazy, joined
from .torch_layout import TorchLayout, as_flax, has_unknown_axes

_QUANTISATION = re.compile(r"scale|absmax|zero_?point|SCB")


class Match(NamedTuple):
    """The arrays to load, and the model's names that are `ignored`. `unused` are the source's."""

    arrays: dict[str, Lazy]
    ignored: set[str]
    unused: list[str]


class Matcher:
    """Pairs one source's arrays with a model's weights. Messages call the source `owner`."""

    def __init__(self, owner: object, model: Wanted, from_torch: bool) -> None:
        self._owner, self._model = owner, model
        self._torch = TorchLayout(model) if from_torch else None

    def match(self, entries: list[Entry], ignore: list[str]) -> Match:
        model, offered = self._model, self._offered(entries)
        copies: dict[str, list[str]] = {}  # a tied weight may be there under several names
        for name in sorted(offered, key=lambda name: name in model.aliases):
            copies.setdefault(model.aliases.get(name, name), []).append(name)
        wanted = [name for name in model.arrays if name in copies or name not in model.optional]
        hits = matching("ignore", ignore, [*dict.fromkeys([*wanted, *model.aliases, *offered])])
        ignored = {name for name in copies if hits.issuperset(copies[name])}
        ignored |= hits - model.aliases.keys()
        unused = [name for name in copies if name not in model.arrays and name not in ignored]
        chosen = {
            name: {copy: offered[copy] for copy in copies[name] if copy not in hits}
            for name in wanted
            if name in copies and name not in ignored
        }
        if not chosen:
            raise ValueError(
                f"{self._owner} has none of the model's weights. It has {some(list(offered))}; the "
                f"model has {some(wanted)}. Map one to the other with rename={{pattern: new}}."
                + layout_hint(unused, self._torch is not None)
            )
        scales = [name for name in unused if _QUANTISATION.search(name)]
        arrays = {name: self._loadable(name, found, scales) for name, found in chosen.items()}
        if self._torch is None:
            loaded = {n: entry for found in chosen.values() for n, entry in found.items()}
            _refuse_squares(self._owner, loaded)
        return Match(arrays, ignored, unused)

    def _offered(self, entries: list[Entry]) -> dict[str, Entry]:
        """The entries under the model's names, where they have one."""
        plain = {n.replace(".", "/"): n for n in (*self._model.arrays, *self._model.aliases)}
        offered: dict[str, Entry] = {}
        for whole in entries:
            found = next((plain[name] for name in _short_forms(whole.name) if name in plain), None)
            pairs = self._torch.matches(whole) if self._torch and not found else [(found, whole)]
            for name, entry in pairs:
                if (name := name or entry.name) in offered:
                    raise two_arrays(self._owner, name, offered[name], entry)
                offered[name] = entry
        return offered

    def _loadable(self, name: str, copies: dict[str, Entry], scales: list[str]) -> Lazy:
        like = self._model.arrays[name]
        parts = [self._shaped(copy, entry, like) for copy, entry in copies.items()]
        layer = re.sub(r"[^./]*$", "", next(iter(copies.values())).name)
        own_scales = [scale for scale in scales if scale.startswith(layer)]
        return joined(parts, partial(self._read, name, copies, parts, own_scales), like.shape)

    def _shaped(self, name: str, entry: Entry, like: Any) -> Lazy:
        array = self._torch.turned(name, entry) if self._torch else entry.array
        if array.shape == like.shape:
            return array
        shape, transpose = entry.array.shape, f"transform={{{entry.name!r}: np.transpose}}"
        hint = rank_hint(name)
        if self._torch and shape == like.shape:
            hint = (
                ' It would fit if layout="torch" had not transposed it, as is so with GPT-2\'s '
                f"Conv1D: undo that for all such layers, the square ones too, with {transpose}."
            )
        elif like.shape in (as_flax(array.shape), array.shape[::-1]):
            option = "" if self._torch else 'layout="torch" if it is PyTorch\'s, or else '
            hint = f" It would fit if transposed: pass {option}{transpose}."
        turned = "" if array.shape == shape else f', which layout="torch" makes {list(array.shape)}'
        raise ValueError(
            f"{name!r} has shape {list(shape)} in {self._owner}{turned}, but the model needs "
            f"{describe(like)}.{hint} To train it afresh, pass ignore=[{name!r}]."
        )

    def _read(
        self, name: str, copies: dict[str, Entry], parts: list[Lazy], scales: list[str]
    ) -> Any:
        value, dtype = parts[0].read(), self._model.arrays[name].dtype
        entries = list(copies.values())
        for (alias, entry), part in zip(list(copies.items())[1:], parts[1:], strict=True):
            if not np.array_equal(value, part.read(), equal_nan=True):
                raise ValueError(
                    f"The model ties {entries[0].original!r} to {entry.original!r}, but they "
                    f"differ in {self._owner}. Untie them, or load only the first with "
                    f"ignore=[{alias!r}]."
                )
        if scales and getattr(value, "itemsize", None) == 1 < dtype.itemsize:
            raise ValueError(
                f"{entries[0].original!r} is quantised in {self._owner}, and the model has no "
                f"place for its {scales[0]!r}. Give both one name with rename=, and multiply them "
                "with transform=. To load the bare values, ignore= the scale."
            )
        fix = f"Change the model's dtype, or convert it with transform= in {self._owner}."
        check_cast(name, value, dtype, fix)
        return value


def _short_forms(name: str) -> list[str]:
    """A name, and then that name without what Flax puts around a weight's path.

    A `TrainState` adds "params/", and so do Linen's variables in it. An NNX variable adds "/value".
    """
    whole = name.replace(".", "/")
    inner = whole.removeprefix("params/")
    forms = [whole, inner, inner.removeprefix("params/")]
    return forms + [form.removesuffix("/value") for form in forms]


def layout_hint(unused: list[str], from_torch: bool) -> str:
    is_torch = any(
        name.endswith((".weight", ".running_mean")) or name == "weight" for name in unused
    )
    return ' These look like PyTorch\'s names: pass layout="torch".' * (is_torch and not from_torch)


def _refuse_squares(owner: object, entries: dict[str, Entry]) -> None:
    """Refuses square kernels from PyTorch, whose shape cannot show a missing transpose."""
    square = [
        name
        for name, entry in entries.items()
        if has_unknown_axes(name, entry)
        and as_flax(entry.array.shape) == entry.array.shape
        and not entry.is_transformed
    ]
    if square:
        raise ValueError(
            f"These square kernels have PyTorch's names in {owner}, and would be loaded without a "
            f"transpose: {some(square)}. If they are from its Linear or Conv layers, pass "
            'layout="torch". If their axes are right as they are, say so: '
            f"transform={{{entries[square[0]].name!r}: lambda x: x}}."
        )
