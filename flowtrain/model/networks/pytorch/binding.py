"""Lending a module traced tensors in place of its own."""

import contextlib
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import torch

from ...._util.text import some
from ...precision import at_least_float32
from ...tracing import Trace
from .conversion import Conversion
from .values import Value

HOOK_REFUSAL = (
    "The module has a hook that changes or reads a gradient, and JAX would not call it. Remove it. "
    "To change the gradients, chain a transformation in optimizer(), or use detach()."
)


def wide_type(tensor: Any) -> Any:
    return torch.float32 if tensor.is_floating_point() and tensor.itemsize < 4 else tensor.dtype


class Binding:
    """A second set of attributes for a module and each of its layers, with `arrays` as tensors.

    They are swapped in, so whatever the module does to them leaves its own unchanged. A copy of the
    module would not do, since its lambdas and hooks would still run the original.

    Args:
        attributes: The `vars` of the module, and then of each layer.
        tensors: Its parameters and buffers, by name.
        arrays: What they stand for.
        frozen: The parameters that require no gradient.
        next_key: Gives a key for each random operation.
    """

    def __init__(
        self,
        attributes: Mapping[Any, dict[str, Any]],
        tensors: Mapping[str, Any],
        arrays: Mapping[str, Any],
        frozen: Collection[str],
        next_key: Callable[[], jax.Array],
    ) -> None:
        self.conversion, self._trace = Conversion(next_key), Trace()
        self._module = next(iter(attributes))
        lent = {
            id(x): self._lend(name, x, arrays[name], name in frozen) for name, x in tensors.items()
        }
        self._buffers = [name for name, x in tensors.items() if not _is_parameter(x)]
        self._attributes = {layer: dict(own) for layer, own in attributes.items()}
        for own in self._attributes.values():
            for kind in ("_parameters", "_buffers"):
                own[kind] = {name: lent.get(id(x), x) for name, x in own[kind].items()}

    def _lend(self, name: str, own: Any, array: Any, is_frozen: bool) -> Any:
        tensor = self.conversion.tensor(array, wide_type(own))
        array = at_least_float32(array) if own.is_floating_point() else array
        value = _Parameter(name, array) if _is_parameter(own) else Value(array)
        self.conversion.bind(own, value)  # which a closure may hold
        return self.conversion.bind(
            torch.nn.Parameter(tensor, not is_frozen) if _is_parameter(own) else tensor, value
        )

    @contextlib.contextmanager
    def in_place(self) -> Iterator[None]:
        before = {layer: vars(layer) for layer in self._attributes}
        _swap_in(self._attributes)
        try:
            yield
        finally:
            _swap_in(before)

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        """In this context, the module's code is converted."""
        before = self._buffer_arrays() if self._trace.may_repeat() else {}
        with self.in_place(), self.conversion:
            yield
        after = self._buffer_arrays() if before else {}
        if changed := [name for name, array in before.items() if after[name] is not array]:
            raise ValueError(
                f"The module changes {some(changed)} inside a vmap, a scan, a checkpoint or the "
                "like, from which the new values cannot be kept. Call it outside of that, or in "
                "evaluation mode. To recompute activations, set remat=True in the config."
            )

    def _buffer_arrays(self) -> dict[str, Any]:
        with self.in_place():
            return {name: self.conversion.array(x) for name, x in self._module.named_buffers()}

    def final_buffers(self) -> dict[str, jax.Array]:
        if any(tensor._backward_hooks for tensor in self.conversion.tensors()):
            raise NotImplementedError(HOOK_REFUSAL)
        arrays = self._buffer_arrays()
        if others := sorted(arrays.keys() ^ set(self._buffers)):
            raise ValueError(
                f"The module creates or removes the buffer {some(others)} as it runs, so it would "
                "start afresh at each step. Register it with its final shape in __init__."
            )
        return {name: jnp.asarray(arrays[name]) for name in self._buffers}


def _swap_in(attributes: Mapping[Any, dict[str, Any]]) -> None:
    for layer, own in attributes.items():
        object.__setattr__(layer, "__dict__", own)


def _is_parameter(tensor: Any) -> bool:
    return isinstance(tensor, torch.nn.Parameter)


class _Parameter(Value):
    def __init__(self, name: str, array: Any) -> None:
        super().__init__(array)
        self._name = name

    def write(self, array: Any, is_tracked: bool) -> None:
        raise NotImplementedError(
            f"The module changes its parameter {self._name!r} in place, but only the optimizer "
            "may. Compute a changed copy of it instead, or keep such state in a buffer."
        )
