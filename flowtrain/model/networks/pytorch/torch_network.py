"""The `Network` of a `torch.nn.Module`. Its arrays have their names in `state_dict()`."""

import contextlib
import copy
import types
from collections import Counter
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np
import torch
from jax.experimental import multihost_utils

from ...._util.text import some
from ...context import Context, Forward
from ...desc import ModelDesc
from ...state import Batch, Params, Tree
from ..network import Network
from .binding import HOOK_REFUSAL, Binding, wide_type
from .bound import BoundModule
from .conversion import from_numpy, to_numpy


class TorchNetwork(Network):
    """The module sees every float as float32, and a 16-bit `dtype` is PyTorch's autocast."""

    separator = "."

    def __init__(self, model: ModelDesc, dtype: Any, module: Any) -> None:
        super().__init__(model, dtype)
        self._module, self.widens = module, True
        self._params, self._buffers = dict(module.named_parameters()), dict(module.named_buffers())
        self._attributes = {layer: vars(layer) for layer in module.modules()}
        self._tensors = self._params | self._buffers
        _check(module, self._tensors)
        if jax.process_count() > 1:
            _check_alike_in_all_processes(self._tensors)
        self.fixed = frozenset(name for name, x in self._params.items() if not x.requires_grad)
        self.frozen = self.fixed
        self.origins = frozenset(vars(x).get("name_or_path", "") for x in module.modules()) - {""}
        saved = module.state_dict(keep_vars=True)
        first_names = {id(tensor): name for name, tensor in self._tensors.items()}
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
        buffers = {name: to_numpy(x.to(wide_type(x))) for name, x in self._buffers.items()}
        for name, x in buffers.items():
            if x.dtype.kind == "i" and (x.astype(jax.typeof(x).dtype) != x).any():
                raise ValueError(f"The buffer {name!r} needs 64 bits. Set JAX_ENABLE_X64=1.")
        return {name: to_numpy(x) for name, x in self._params.items()}, buffers

    def _apply(
        self, fn: Forward, model_state: Tree, batch: Batch, ctx: Context
    ) -> tuple[Any, Tree]:
        with _computing_in(self.dtype):
            arrays = {**ctx.params, **model_state}
            binding = Binding(self._attributes, self._tensors, arrays, self.frozen, ctx.rng)
            with binding.in_place(), _restoring_containers(self._attributes):
                self._module.train(ctx.training)
                for path in self.held:
                    self._module.get_submodule(path).eval()
                outputs = fn(BoundModule(self._module, binding), batch, ctx)
        return outputs, binding.final_buffers()

    def module(self, params: Params, model_state: Tree) -> Any:
        arrays = {**params, **model_state}
        copies: dict[int, Any] = {}
        for layer in self._module.modules():  # such as the weight that weight_norm computes
            computed = (x for x in vars(layer).values() if torch.is_tensor(x) and not x.is_leaf)
            copies |= {id(x): x.detach().clone() for x in computed}
        for name, old in self._tensors.items():
            new = from_numpy(arrays[name], wide_type(old))
            copies[id(old)] = torch.nn.Parameter(new, old.requires_grad) if name in params else new
        module = copy.deepcopy(self._module, copies)
        for layer in module.modules():
            for holder in (vars(layer), layer._forward_hooks, layer._forward_pre_hooks):
                holder.update({key: _closed_over(copies, x) for key, x in holder.items()})
        module.eval()
        return module


def _check(module: Any, tensors: dict[str, Any]) -> None:
    if empty := [n for n, x in tensors.items() if torch.nn.parameter.is_lazy(x) or x.is_meta]:
        raise ValueError(
            f"build() returned a module in which {some(empty)} have no values yet. Call a lazy "
            "module once, and build the module on the CPU, without a device_map."
        )
    trained = {n: x.data_ptr() for n, x in tensors.items() if x.requires_grad and x.numel()}
    uses = Counter(trained.values())
    if shared := [name for name, place in trained.items() if uses[place] > 1]:
        raise ValueError(
            f"The parameters {some(shared)} share their memory. To tie them, make them one, as in "
            "b.weight = a.weight. Otherwise give each a clone."
        )
    for path, layer in module.named_modules():
        if isinstance(layer, torch.jit.ScriptModule):
            raise TypeError(
                f"The module {path!r} is TorchScript. Use the one that it was made from."
            )
        if layer._backward_hooks or layer._backward_pre_hooks:
            raise NotImplementedError(HOOK_REFUSAL)


def _check_alike_in_all_processes(tensors: dict[str, Any]) -> None:
    """Each process puts its own copy on its devices, and none is sent to the others."""
    norms = np.array([x.detach().float().norm().item() for x in tensors.values()], np.float32)
    everyones = multihost_utils.process_allgather(norms)
    are_alike = np.isclose(everyones, everyones[0], 1e-5, 0, equal_nan=True).all(0)
    if names := [name for name, is_alike in zip(tensors, are_alike, strict=True) if not is_alike]:
        raise ValueError(
            f"The processes of this job have different values for {some(names)}. Create the module "
            "inside build(), where PyTorch's random numbers come from the run's seed."
        )


@contextlib.contextmanager
def _restoring_containers(attributes: dict[Any, dict[str, Any]]) -> Iterator[None]:
    """Or traced tensors would stay in a dict or a list, such as the one that a hook fills."""
    found = (x for own in attributes.values() for x in own.values() if type(x) in (dict, list))
    contents = [(x, x.copy()) for x in found]
    try:
        yield
    finally:
        for container, old in contents:
            container.clear()
            (container.update if isinstance(old, dict) else container.extend)(old)


def _closed_over(copies: dict[int, Any], fn: Any) -> Any:
    """`deepcopy` leaves a lambda that mentions `self` with the original module."""
    if not isinstance(fn, types.FunctionType) or not fn.__closure__:
        return fn
    cells = [
        types.CellType(copies.get(id(x.cell_contents), x.cell_contents)) for x in fn.__closure__
    ]
    new = types.FunctionType(fn.__code__, fn.__globals__, fn.__name__, fn.__defaults__, (*cells,))
    new.__kwdefaults__ = fn.__kwdefaults__
    return new


@contextlib.contextmanager
def _computing_in(dtype: Any) -> Iterator[None]:
    """With gradients, whatever the script has set, and without the fused kernels for CPUs."""
    attention, kernels = torch.backends.mha, torch.backends.mkldnn
    with contextlib.ExitStack() as stack:
        stack.callback(attention.set_fastpath_enabled, attention.get_fastpath_enabled())
        stack.callback(setattr, kernels, "enabled", kernels.enabled)
        stack.callback(torch.set_autocast_enabled, "cuda", torch.is_autocast_enabled("cuda"))
        attention.set_fastpath_enabled(False)
        kernels.enabled = False
        torch.set_autocast_enabled("cuda", bool(dtype))
        stack.enter_context(torch.inference_mode(False))
        stack.enter_context(torch.enable_grad())
        narrow = dtype and getattr(torch, np.dtype(dtype).name)
        stack.enter_context(torch.autocast("cpu", narrow, bool(dtype), cache_enabled=False))
        if dtype:
            stack.enter_context(_FollowingCudaAutocast())
        yield


class _FollowingCudaAutocast(torch.overrides.TorchFunctionMode):  # type: ignore[misc]
    """Code that was written for GPUs keeps a part in float32 by turning off CUDA's autocast."""

    def __torch_function__(self, fn: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        is_off = not torch.is_autocast_enabled("cuda")
        with torch.autocast("cpu", enabled=False) if is_off else contextlib.nullcontext():
            return fn(*args, **kwargs or {})
