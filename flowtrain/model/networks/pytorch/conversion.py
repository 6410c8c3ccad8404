"""Doing in JAX each operation that PyTorch code asks for."""

import contextlib
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import torch
from torch._decomp import decomposition_table
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves, tree_map_only

from .operations import NAMES, PRIMITIVES, in_jax
from .values import Function, Value, View, is_constant, with_custom_gradient

_LARGEST_CONSTANT = 1 << 16  # elements. JAX computes a larger one, or it would bloat the program
_DEEPEST = 20
aten = torch.ops.aten


def to_numpy(tensor: Any) -> np.ndarray:
    """Through its bytes, since PyTorch gives NumPy no bfloat16."""
    memory = tensor.detach().cpu().contiguous().view(-1)[:, None].view(torch.uint8)
    array: np.ndarray = memory.numpy().view(_numpy_type(tensor.dtype)).reshape(tensor.shape)
    return array


def from_numpy(array: np.ndarray, dtype: Any) -> Any:
    memory = np.array(array, _numpy_type(dtype), order="C").reshape(-1).view(np.uint8)
    return torch.from_numpy(memory).view(dtype).reshape(array.shape)


def _numpy_type(dtype: Any) -> Any:
    return jnp.dtype(str(dtype).removeprefix("torch."))


def _like(tensor: Any) -> jax.ShapeDtypeStruct:
    dtype = jax.dtypes.canonicalize_dtype(_numpy_type(tensor.dtype))
    return jax.ShapeDtypeStruct(tuple(tensor.shape), dtype)


class Conversion(TorchDispatchMode):  # type: ignore[misc]
    """In this context, each tensor is a fake one, and stands for a JAX array.

    PyTorch works out each result's shape and type from the fakes, and raises its usual errors.
    Libraries know a fake as a sign of tracing, and then skip their checks of the data.
    """

    def __init__(self, next_key: Callable[[], jax.Array]) -> None:
        super().__init__()
        self._next_key, self._fakes = next_key, FakeTensorMode(allow_non_fake_inputs=True)
        self._values: dict[int, tuple[Any, Any, Value]] = {}  # the tensor, its storage and value
        self._chances: set[Value] = set()
        self._under_way: list[Any] = []

    def tensor(self, array: Any, dtype: Any = None) -> Any:
        """A new tensor for an array. JAX's usual integers become PyTorch's usual ones."""
        name = str(jnp.result_type(array))
        dtype = dtype or getattr(torch, "int64" if name == "int32" else name)
        with self._fakes:
            return self.bind(torch.empty(array.shape, dtype=dtype), Value(array))

    def bind(self, tensor: Any, value: Value) -> Any:
        self._values[id(tensor)] = tensor, tensor.untyped_storage(), value
        return tensor

    def array(self, tensor: Any) -> Any:
        array = self._value(tensor).read()
        is_frozen = isinstance(tensor, torch.nn.Parameter) and not tensor.requires_grad
        return jax.lax.stop_gradient(array) if is_frozen and not is_constant(array) else array

    def tensors(self) -> list[Any]:
        return [tensor for tensor, _, _ in self._values.values()]

    def _value(self, tensor: Any) -> Value:
        if id(tensor) not in self._values and not isinstance(tensor, FakeTensor):
            with _disable_current_modes():
                self.bind(tensor, Value(to_numpy(tensor)))
        _, storage, value = self._values.get(id(tensor), (None, None, None))
        if value is None or storage is not tensor.untyped_storage():
            raise NotImplementedError(
                "The module uses a tensor whose data was replaced, as by x.data = y, or that it "
                "kept from an earlier step. Use x.copy_(y), and keep state in a buffer."
            )
        return value

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, op.overloadpacket.__name__
        if op.namespace == "prim":  # it asks for a tensor's device, say
            return op(*args, **kwargs)
        if name.startswith("_assert") or name == "_is_all_true":  # checks of the data are skipped
            return None if name.startswith("_assert") else self.tensor(np.array(True))
        if name == "lift_fresh":  # torch.tensor(...)
            return self.tensor(self.array(args[0]), args[0].dtype)
        if self._is_never_drawn(op, *args):
            return self.tensor(np.zeros(args[0].shape, bool))
        if name.endswith("_") and not name.endswith("__") and op._schema.is_mutable:
            return self._in_place(op, args, kwargs)
        if "out" in kwargs:
            with self:
                others = {key: x for key, x in kwargs.items() if key != "out"}
                return kwargs["out"].copy_(op.overloadpacket(*args, **others))
        if _selects_by_mask(name, *args):
            with self:
                places = [p for x in args[1] for p in (x.nonzero().T if _is_mask(x) else [x])]
                return op(args[0], places, *args[2:])
        if op is aten.bmm.default and args[1].stride(0) == 0:  # XLA would copy the one matrix
            with self:
                return (args[0].flatten(0, 1) @ args[1][0]).unflatten(0, args[0].shape[:2])
        if _has_counterpart(op, *args):
            return self._converted(op, args, kwargs)
        if {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape} & {*op.tags}:
            return self._of_constants(op, args, kwargs)
        return self._broken_down(op, args, kwargs)

    def _is_never_drawn(self, op: Any, *args: Any) -> bool:
        """`if torch.rand([]) < rate` branches on a draw, but not if the rate is 0."""
        return op is aten.lt.Scalar and args[1] <= 0 and self._value(args[0]) in self._chances

    def _in_place(self, op: Any, args: Any, kwargs: Any) -> Any:
        target, name = args[0], op.overloadpacket.__name__[:-1]
        if not (anew := getattr(aten, f"{name}_functional", None) or getattr(aten, name, None)):
            return self._broken_down(op, args, kwargs)
        left_out = [x.default_value for x in op._schema.arguments[len(args) :] if not x.kwarg_only]
        with self:  # whose own defaults may be others
            result = anew(*args, *left_out, **kwargs)
        if torch.Tag.inplace_view in op.tags:  # it changes the shape, and not the data
            return self.bind(op(*args, **kwargs), self._value(result))
        with self:
            result = result.to(target.dtype)
        self._value(target).write(self.array(result), _untracked(op) is not jax.lax.stop_gradient)
        return target

    def _broken_down(self, op: Any, args: Any, kwargs: Any) -> Any:
        in_parts = op.decompose if _is_composite(op) else decomposition_table.get(op)
        result = NotImplemented
        if in_parts and len(self._under_way) < _DEEPEST:  # some are defined by each other
            with self._doing(op), self:
                result = in_parts(*args, **kwargs)
        if result is NotImplemented:
            raise NotImplementedError(
                f"The module uses PyTorch's operation {[*self._under_way, op][0]}, which flowtrain "
                "cannot convert to JAX. The traceback shows where. Write that part with other "
                "operations, or do it in JAX, in forward() or loss()."
            )
        return result

    @contextlib.contextmanager
    def _doing(self, op: Any) -> Iterator[None]:
        self._under_way.append(op)
        try:
            yield
        finally:
            self._under_way.pop()

    def _are_constants(self, *arguments: Any) -> bool:
        tensors = (x for x in tree_leaves(arguments) if isinstance(x, torch.Tensor))
        return is_constant(*(self._value(x).read() for x in tensors))

    def _of_constants(self, op: Any, args: Any, kwargs: Any) -> Any:
        """Has PyTorch itself compute a result that no input, weight or draw has a part in."""
        if not self._are_constants(args, kwargs):
            raise NotImplementedError(
                f"The module's control flow or shapes depend on the numbers in a tensor, through "
                f"{op}, but a compiled step must do the same for every batch. The traceback shows "
                "where. Use torch.where in place of `if` or x[mask], or turn off the option that "
                "asks for it, such as layerdrop or BatchNorm's momentum=None."
            )
        args, kwargs = tree_map_only(
            torch.Tensor, lambda x: from_numpy(self.array(x), x.dtype), (args, kwargs)
        )
        return op(*args, **kwargs)

    def _converted(self, op: Any, args: Any, kwargs: Any) -> Any:
        with self._fakes:
            # PyTorch works out the shape of a grouped product only for bfloat16.
            is_grouped = op.overloadpacket.__name__ == "_grouped_mm"
            results = args[0] @ args[1][0] if is_grouped else op(*args, **kwargs)
        tensors, untracked = tree_leaves(results), _untracked(op)
        arrays, options = tree_map_only(torch.Tensor, self.array, (args, kwargs))
        likes = tree_map_only(torch.Tensor, _like, results)
        compute = partial(in_jax, op.overloadpacket.__name__, likes, self._next_key, options)
        is_small = all(tensor.numel() <= _LARGEST_CONSTANT for tensor in tensors)
        if is_small and _is_repeatable(op) and self._are_constants(args, kwargs):
            found = list(map(to_numpy, tree_leaves(self._of_constants(op, args, kwargs))))
        else:
            found = compute(*arrays)
        for index, (tensor, array) in enumerate(zip(tensors, found, strict=True)):
            if not is_constant(array):
                array = array.astype(_like(tensor).dtype)
                array = untracked(array) if untracked else array
            if op.is_view:
                view = partial(lambda index, base: compute(base, *arrays[1:])[index], index)
                self.bind(tensor, View(array, self._value(args[0]), view, not untracked))
            else:
                self.bind(tensor, Value(array))
        if op.overloadpacket is aten.rand or (
            op is aten.detach.default and self._value(args[0]) in self._chances
        ):
            self._chances.add(self._value(results))
        return results


def _has_counterpart(op: Any, *args: Any) -> bool:
    name = op.overloadpacket.__name__
    if name == "as_strided":
        return bool(
            args[0].is_contiguous() and args[0].nbytes == args[0].untyped_storage().nbytes()
        )
    if op.namespace != "aten":
        return op.namespace == "prims" and name in PRIMITIVES
    # Under the same name, these have other arguments or another meaning.
    is_other = op is aten.view.dtype or op._schema.is_mutable or _is_composite(op)
    return name in NAMES and not is_other


def _is_composite(op: Any) -> Any:
    return torch._C._dispatch_has_kernel_for_dispatch_key(op.name(), "CompositeImplicitAutograd")


def _is_repeatable(op: Any) -> bool:
    """Not so a draw, or memory that is left as it was found."""
    return torch.Tag.nondeterministic_seeded not in op.tags and "empty" not in op.name()


def _is_mask(index: Any) -> bool:
    return index is not None and index.dtype in (torch.bool, torch.uint8)


def _selects_by_mask(name: str, *args: Any) -> bool:
    """Whether a shape depends on a mask's numbers. In `x[mask] = 0` none does."""
    if name not in ("index", "index_put") or not any(map(_is_mask, args[1])):
        return False
    return name == "index" or args[2].numel() > 1 or any(x is not None for x in args[1][:-1])


def _untracked(op: Any) -> Function | None:
    """What to apply to a result that autograd would not differentiate as it is computed."""
    if torch.is_grad_enabled():
        return jax.lax.stop_gradient if op is aten.detach.default else None
    # Unlike no_grad, the forward of a torch.autograd.Function turns off forward mode too.
    is_custom = not (torch._C._is_fwd_grad_enabled() or torch.is_inference_mode_enabled())
    return with_custom_gradient if is_custom else jax.lax.stop_gradient
