"""Megatron's tensor parallelism, read from the types, shapes and order of a model's Flax layers.

A block's first layers are split by their outputs (columns) and its last by its inputs (rows), so
that the devices exchange nothing inside it and all-reduce only its result. A wrong guess about a
block costs traffic, and never changes a number.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import flax.linen as nn
import numpy as np
from flax import nnx

Shape = tuple[int, ...]
SMALL = 1 << 16  # below this many entries, gathering a vector costs more than its copies do
_SMALL_TABLE = 8  # a table this many times smaller than the largest matrix is not worth splitting


class Role(NamedTuple):
    """What is known about a parameter's dimensions.

    Attributes:
        tensor: The dimensions that "tensor" may split, the best first.
        stacked: How many leading dimensions count layers, as `scan` makes them.
        fsdp: False for a small vector, such as a bias, even with a dimension for the heads.
    """

    tensor: Sequence[int]
    stacked: int = 0
    fsdp: bool = True


class _Dense(NamedTuple):
    """A dense layer. `inputs` and `outputs` are dimensions of its kernel, counted from the end."""

    path: str
    shape: Shape
    inputs: Sequence[int]
    outputs: Sequence[int]

    @property
    def fan_in(self) -> int:
        return math.prod(self.shape[i] for i in self.inputs)

    @property
    def fan_out(self) -> int:
        return math.prod(self.shape[i] for i in self.outputs)

    @property
    def stack(self) -> Shape:
        return self.shape[: -len(self.inputs) - len(self.outputs)]


def role_by_shape(shape: Shape, stacked: int = 0) -> Role:
    """The role of an array of which nothing else is known: its last dimension is the best."""
    if len(shape) - stacked < 2 and math.prod(shape[stacked:]) < SMALL:
        return Role([], stacked, fsdp=False)
    return Role(range(len(shape) - 1, stacked - 1, -1), stacked)


def roles(shapes: Mapping[str, Shape], layers: Mapping[str, Any]) -> dict[str, Role]:
    """The roles of the parameters of dense layers and embeddings, and of stacked parameters."""
    found = (_dense(path, layer, shapes) for path, layer in layers.items())
    dense = [layer for layer in found if layer]
    result = _stacked(shapes, dense)
    result |= _tables({n: x for n, x in shapes.items() if n not in result}, layers, dense)
    modules: dict[str, list[_Dense]] = {}
    for layer in dense:
        modules.setdefault(_parent(layer.path), []).append(layer)
    for path, children in modules.items():
        module = layers.get(path)
        is_chain = isinstance(module, nn.Sequential | nnx.List)
        for layer, dimension in _splits(_in_order(children, module), is_chain):
            stacked, bias = len(layer.stack), _child(layer.path, "bias")
            result[_child(layer.path, "kernel")] = Role([dimension], stacked)
            if shapes.get(bias) == layer.stack + tuple(layer.shape[i] for i in layer.outputs):
                at = [stacked + n for n, i in enumerate(layer.outputs) if i == dimension]
                result[bias] = Role(at, stacked, fsdp=layer.fan_out >= SMALL)
    return result


def _dense(path: str, layer: Any, shapes: Mapping[str, Shape]) -> _Dense | None:
    if isinstance(layer, nn.Dense | nnx.Linear):
        contracted = [True, False]
    elif isinstance(layer, nn.DenseGeneral | nnx.LinearGeneral):
        features = "features" if isinstance(layer, nn.DenseGeneral) else "out_features"
        sizes = (np.size(getattr(layer, name, 1)) for name in ("axis", features))
        contracted = [True] * next(sizes) + [False] * next(sizes)
    elif isinstance(layer, nn.Einsum | nnx.Einsum) and "->" in (layer.einsum_str or ""):
        operands, result = str(layer.einsum_str).replace(" ", "").split("->")
        contracted = [letter not in result for letter in operands.split(",")[-1]]
    else:
        return None
    shape = shapes.get(_child(path, "kernel"), ())
    inputs = [i for i in range(-len(contracted), 0) if contracted[i]]
    outputs = [i for i in range(-len(contracted), 0) if not contracted[i]]
    is_usual = inputs and outputs and len(shape) >= len(contracted)
    return _Dense(path, shape, inputs, outputs) if is_usual else None


def _in_order(children: list[_Dense], module: Any) -> list[_Dense]:
    """Linen lists layers as they are called. NNX sorts them, but notes how they were assigned."""
    assigned = {str(name): i for i, name in enumerate(getattr(module, "_pytree__nodes", ()))}
    return sorted(children, key=lambda layer: assigned.get(layer.path.rpartition("/")[2], 0))


def _splits(layers: list[_Dense], is_chain: bool) -> Iterator[tuple[_Dense, int]]:
    """Each of one module's dense layers, with the dimension of its kernel to split."""
    # Four layers of one width that follow a layer of another are an MLP's hidden ones.
    width = layers[0].fan_in
    while layers:
        most = 2 if is_chain else 4 if layers[0].fan_in == width else 3
        blocks = (layers[:count] for count in range(min(most, len(layers)), 1, -1))
        block = next(filter(_is_block, blocks), layers[:1])
        for layer in block:
            if len(layer.inputs) > 1 or (layer is block[-1] and len(block) > 1):
                yield layer, layer.inputs[0]
            elif len(layer.outputs) == 1 or (
                len(block) > 1 and layer.shape[layer.outputs[-1]] == block[-1].fan_in
            ):
                yield layer, layer.outputs[-1]
            else:  # (heads, head_dim). Splitting head_dim would all-reduce the attention scores
                yield layer, layer.outputs[-2]
        layers = layers[len(block) :]


def _is_block(layers: Sequence[_Dense]) -> bool:
    """True if all but the last can read one input side by side, and the last their results.

    Two layers are an MLP, three a gated MLP, and four the query, key, value and output.
    """
    *columns, row = layers
    width, hidden = columns[0].fan_in, columns[0].fan_out
    if len(row.outputs) > 1 or any(x.fan_in != width or len(x.inputs) > 1 for x in columns):
        return False
    if len(columns) == 2 and all(x.fan_out == width for x in columns):
        return False  # more likely one after the other
    if row.fan_out == width:
        return hidden >= row.fan_in  # wider if it is fused, as a query, key and value may be
    return hidden == row.fan_in and (len(columns) == 1 or hidden != width)


def _tables(
    shapes: Mapping[str, Shape], layers: Mapping[str, Any], dense: Sequence[_Dense]
) -> dict[str, Role]:
    """Embeddings, and a module's own matrices as wide as a dense layer's input, such as positions.

    They are split by rows. By features, a tied output layer would all-reduce its logits, and every
    block would have to gather its input.
    """
    widths = {layer.fan_in for layer in dense}

    def is_table(name: str, shape: Shape) -> bool:
        if isinstance(layers.get(_parent(name)), nn.Embed | nnx.Embed):
            return True
        is_layers = name.rpartition("/")[2] in ("kernel", "bias", "scale")
        return not is_layers and math.prod(shape[:-2]) == 1 and shape[-1] in widths

    tables = {n: shape for n, shape in shapes.items() if len(shape) > 1 and is_table(n, shape)}
    sizes = {name: math.prod(shape[-2:]) for name, shape in tables.items()}
    largest = max([*sizes.values(), *(x.fan_in * x.fan_out for x in dense)], default=0)
    return {
        name: Role([-2] if sizes[name] * _SMALL_TABLE > largest else [], len(shape) - 2)
        for name, shape in tables.items()
    }


def _stacked(shapes: Mapping[str, Shape], dense: Sequence[_Dense]) -> dict[str, Role]:
    """A parameter, such as a norm's scale, is stacked if the nearest dense layers all are."""
    stacks: dict[str, set[Shape]] = {}
    for layer in dense:
        for module in _ancestors(layer.path):
            stacks.setdefault(module, set()).add(layer.stack)
    result = {}
    for name, shape in shapes.items():
        nearest = next((stacks[module] for module in _ancestors(name) if module in stacks), {()})
        stack = min(nearest, key=len)
        if stack and shape[: len(stack)] == stack:
            result[name] = role_by_shape(shape, len(stack))
    return result


def _ancestors(path: str) -> Iterator[str]:
    while path:
        yield (path := _parent(path))


def _parent(path: str) -> str:
    return path.rpartition("/")[0]


def _child(path: str, name: str) -> str:
    return f"{path}/{name}" if path else name
