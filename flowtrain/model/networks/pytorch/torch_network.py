"""The `Network` of a `torch.nn.Module`. Its arrays have their names in `state_dict()`."""

import contextlib
import copy
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import torch

from ...._util.text import some
from ...context import Context, Forward
from ...desc import ModelDesc
from ...state import Batch, Params, Tree
from ..network import Network
from .bound import BoundModule
from .conversion import Conversion, from_numpy, to_numpy
from .values import Value


class TorchNetwork(Network):
    """The module sees every float as float32, and a 16-bit `dtype` is PyTorch's autocast.

    The module that `build` made is never run or changed: each use gets a copy of it.
    """

    separator = "."

    def __init__(self, model: ModelDesc, dtype: Any, module: Any) -> None:
        super().__init__(model, dtype)
        self._module, self.widens = module, True
        self._params, self._buffers = dict(module.named_parameters()), dict(module.named_buffers())
        self._tensors = self._params | self._buffers
        if empty := [
            n for n, x in self._tensors.items() if torch.nn.parameter.is_lazy(x) or x.is_meta
        ]:
            raise ValueError(
                f"build() returned a module in which {some(empty)} have no values yet. Call a lazy "
                "module once, and build the module on the CPU, without a device_map."
            )
        self.fixed = frozenset(name for name, x in self._params.items() if not x.requires_grad)
        saved, first_names = module.state_dict(keep_vars=True), _names_by_id(self._tensors)
        self.optional = frozenset(self._buffers.keys() - saved.keys())
        self.aliases = {
            name: first_names[id(x)]
            for name, x in saved.items()
            if name not in self._tensors and id(x) in first_names
        }

    @property
    def batch_norms(self) -> list[str]:
        kind = torch.nn.modules.batchnorm._BatchNorm
        return [path for path, layer in self._module.named_modules() if isinstance(layer, kind)]

    def init(
        self, fn: Forward, batch: Batch, key: jax.Array, training: bool
    ) -> tuple[Params, Tree]:
        buffers = {name: to_numpy(x.to(_wide_type(x))) for name, x in self._buffers.items()}
        return {name: to_numpy(x) for name, x in self._params.items()}, buffers

    def _apply(
        self, fn: Forward, model_state: Tree, batch: Batch, ctx: Context
    ) -> tuple[Any, Tree]:
        conversion, arrays = Conversion(ctx.rng), {**ctx.params, **model_state}

        def fake(name: str, dtype: Any) -> Any:
            is_float = dtype.is_floating_point
            array = (
                arrays[name].astype(str(dtype).removeprefix("torch.")) if is_float else arrays[name]
            )
            tensor = conversion.tensor(array, dtype)
            if name not in self._params:
                return tensor
            value = _Parameter(name, array)
            conversion.bind(self._params[name], value)  # which a hook's closure may still hold
            return conversion.bind(torch.nn.Parameter(tensor, requires_grad=False), value)

        with _computing_in(self.dtype):
            module = self._copy(fake)
            module.train(ctx.training)
            for path in self.held:
                module.get_submodule(path).eval()
            outputs = fn(BoundModule(module, conversion), batch, ctx)
        after = dict(module.named_buffers(remove_duplicate=False))
        return outputs, {
            name: jnp.asarray(conversion.array(after[name]), old.dtype)
            for name, old in model_state.items()
        }

    def module(self, params: Params, model_state: Tree) -> Any:
        arrays = {**params, **model_state}

        def real(name: str, dtype: Any) -> Any:
            tensor = from_numpy(arrays[name], dtype)
            if name not in self._params:
                return tensor
            return torch.nn.Parameter(tensor, self._params[name].requires_grad)

        module = self._copy(real)
        module.eval()
        return module

    def _copy(self, tensor_for: Callable[[str, Any], Any]) -> Any:
        copied = {id(x): tensor_for(name, _wide_type(x)) for name, x in self._tensors.items()}
        return copy.deepcopy(self._module, copied)


class _Parameter(Value):
    def __init__(self, name: str, array: Any) -> None:
        super().__init__(array)
        self._name = name

    def write(self, array: Any, is_tracked: bool) -> None:
        raise NotImplementedError(
            f"The module changes its parameter {self._name!r} in place, but only the optimizer "
            "may. Compute a changed copy of it instead, or keep such state in a buffer."
        )


def _names_by_id(tensors: dict[str, Any]) -> dict[int, str]:
    return {id(tensor): name for name, tensor in tensors.items()}


def _wide_type(tensor: Any) -> Any:
    return torch.float32 if tensor.is_floating_point() and tensor.itemsize < 4 else tensor.dtype


@contextlib.contextmanager
def _computing_in(dtype: Any) -> Iterator[None]:
    """With gradients, whatever the script has set, and without the fused kernels for CPUs."""
    narrow = dtype and getattr(torch, np.dtype(dtype).name)
    attention, kernels = torch.backends.mha, torch.backends.mkldnn
    had_fast_path, had_kernels = attention.get_fastpath_enabled(), kernels.enabled
    attention.set_fastpath_enabled(False)
    kernels.enabled = False
    try:
        with (
            torch.inference_mode(False),
            torch.enable_grad(),
            torch.autocast("cpu", narrow, enabled=bool(dtype), cache_enabled=False),
        ):
            yield
    finally:
        attention.set_fastpath_enabled(had_fast_path)
        kernels.enabled = had_kernels
