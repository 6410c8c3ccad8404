"""From PyTorch's names and order of axes to Flax's."""

import math
import operator
import re
from collections import Counter
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import flax.linen as nn
import numpy as np
from flax import nnx

from ..model.networks.network import Wanted
from .conversion import Entry
from .lazy import Lazy

# What Flax may call each of PyTorch's arrays, if the model has none of that very name.
_LEAVES = {
    "weight": ("kernel", "embedding", "scale"),
    "gamma": ("scale", "weight"),
    "beta": ("bias",),
    "running_mean": ("mean",),
    "running_var": ("var",),
}
_LINEN_STATISTICS = "batch_stats/"
_ATTENTION = nn.MultiHeadDotProductAttention, nnx.MultiHeadAttention

Turn = Callable[[Any], Any]


class TorchLayout:
    """Finds the model's name for each array, and turns the array as its layer needs."""

    def __init__(self, model: Wanted) -> None:
        self._model = model
        names = [*model.arrays, *model.aliases]
        counts = Counter(map(_loose, names))
        self._exact = {name.replace(".", "/"): name for name in names}
        self._loose = {_loose(name): name for name in names if counts[_loose(name)] == 1}

    def matches(self, entry: Entry) -> Iterator[tuple[str | None, Entry]]:
        """The model's name for it, or None. It may be several arrays, or none that Flax keeps."""
        layer, leaf = _split(entry.name)
        if name := self._find(layer, leaf):
            yield name, entry
        elif leaf.startswith("in_proj_") and entry.array.shape[:1]:
            yield from self._unfused(entry, layer, leaf.removeprefix("in_proj_"))
        elif leaf != "num_batches_tracked":
            yield self._in_attention(re.sub("out_proj/$", "out/", layer), leaf), entry

    def _find(self, layer: str, leaf: str) -> str | None:
        names = [layer + option for option in (leaf, *_LEAVES.get(leaf, ()))]
        found = [self._exact.get(name) for name in names]
        return next(filter(None, [*found, *(self._loose.get(_loose(n)) for n in names)]), None)

    def _in_attention(self, layer: str, leaf: str) -> str | None:
        name = self._find(layer, leaf)
        parent = self._model.layers.get("/".join(name.split("/")[:-2])) if name else None
        return name if isinstance(parent, _ATTENTION) else None

    def _unfused(self, entry: Entry, layer: str, leaf: str) -> Iterator[tuple[str | None, Entry]]:
        """`torch.nn.MultiheadAttention` keeps its three projections in one array."""
        names = [self._in_attention(f"{layer}{part}/", leaf) for part in ("query", "key", "value")]
        rows, extra = divmod(entry.array.shape[0], 3)
        if extra or not all(names):
            yield None, entry
            return
        for i, name in enumerate(names):
            third = operator.itemgetter(slice(i * rows, (i + 1) * rows))
            yield name, entry._replace(array=entry.array.map(third, (rows, *entry.array.shape[1:])))

    def turned(self, name: str, entry: Entry) -> Lazy:
        """The array with the axes of the model's `name`. If it cannot fit, its shape shows that."""
        path, leaf = _split(name)
        layer, shape = self._model.layers.get(path.rstrip("/")), entry.array.shape
        target = self._model.arrays[self._model.aliases.get(name, name)].shape
        if (turn := _turn(layer, leaf, shape, target)) is not None:
            return entry.array.map(turn, turn(np.broadcast_to(False, shape)).shape)
        if not entry.is_transformed and has_unknown_axes(name, entry):
            kind = "" if layer is None else f" of a {type(layer).__name__}"
            raise ValueError(
                f'layout="torch" does not know the axes of {name!r}{kind}, into which '
                f"{entry.original!r} would go. Pass transform={{{entry.name!r}: fn}}, where fn "
                f"makes the model's {list(target)} from PyTorch's {list(shape)}."
            )
        return entry.array


def has_unknown_axes(name: str, entry: Entry) -> bool:
    """True if a PyTorch layer's matrix goes into an array that need not have the same axes."""
    was, now = _split(entry.original)[1], _split(name)[1]
    is_same = now in (was, "weight", "embedding")
    return len(entry.array.shape) > 1 and "weight" in was and not is_same


def as_flax(shape: tuple[int, ...]) -> tuple[int, ...]:
    """The shape that a PyTorch dense or convolution kernel has in Flax."""
    return (*shape[2:], *shape[1::-1])


def _turn(layer: Any, leaf: str, shape: tuple[int, ...], target: tuple[int, ...]) -> Turn | None:
    """The function from PyTorch's axes to Flax's. Extra leading axes are a `scan`'s layers."""
    swap = operator.methodcaller("swapaxes", -1, -2)
    if isinstance(layer, nn.DenseGeneral | nnx.LinearGeneral) and leaf in ("kernel", "bias"):
        return _general(layer, leaf, shape, target)
    if isinstance(layer, nnx.LoRA) and len(shape) > 1:
        return swap
    if leaf != "kernel" or len(shape) < 2:
        return None
    if isinstance(layer, nn.Conv | nnx.Conv | nn.ConvTranspose | nnx.ConvTranspose):
        space = np.size(layer.kernel_size)
        is_flipped = not getattr(layer, "transpose_kernel", True)
        return partial(_convolution, space, is_flipped) if len(shape) >= space + 2 else None
    if isinstance(layer, nn.Einsum | nnx.Einsum | nn.ConvLocal):
        return None
    # In a layer that is not Flax's own, a matrix that is called a kernel follows Flax's convention.
    return swap if isinstance(layer, nn.Dense | nnx.Linear) or len(target) == 2 else None


def _convolution(space: int, is_flipped: bool, kernel: Any) -> Any:
    """PyTorch's ConvTranspose is Flax's with `transpose_kernel`. Without, it must be flipped."""
    kernel = np.moveaxis(kernel, (-space - 2, -space - 1), (-2, -1) if is_flipped else (-1, -2))
    return np.flip(kernel, tuple(range(-space - 2, -2))) if is_flipped else kernel


def _general(layer: Any, leaf: str, shape: tuple[int, ...], target: tuple[int, ...]) -> Turn | None:
    """PyTorch merges the input axes, and the output axes, such as (heads, head_dim)."""
    is_linen = isinstance(layer, nn.DenseGeneral)
    if layer.batch_dims if is_linen else layer.batch_axis:
        return None
    outputs = np.size(layer.features if is_linen else layer.out_features)
    inputs = np.size(layer.axis) if leaf == "kernel" else 0
    stack, own = target[: -outputs - inputs], target[-outputs - inputs :]
    merged = (*stack, math.prod(own[inputs:]), *[math.prod(own[:inputs])] * bool(inputs))
    if len(shape) != len(merged):
        return None
    result = target if shape == merged else (*shape[:-2], *shape[-2:][::-1]) if inputs else shape
    return lambda array: (array.swapaxes(-1, -2) if inputs else array).reshape(result)


def _split(name: str) -> tuple[str, str]:
    """The layer's path, with a slash at its end, and the array's own name."""
    layer, slash, leaf = name.replace(".", "/").rpartition("/")
    return layer + slash, leaf


def _loose(name: str) -> str:
    """One spelling for PyTorch's `a.0`, Linen's `a_0`, and `a/layers/0` in a Flax Sequential."""
    name = re.sub(r"_(\d+)(?=[_/])", r"/\1", name.replace(".", "/").removeprefix(_LINEN_STATISTICS))
    return re.sub(r"(^|/)layers/(?=\d+/)", r"\1", name)
