"""Doing in JAX each operation that PyTorch code asks for."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import torch
from torch._decomp import decomposition_table
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from .operations import PLAIN, RANDOM, SHAPED
from .values import Function, Value, View, with_custom_gradient

_LARGEST_CONSTANT = 1 << 16  # elements. JAX computes a larger one, or it would bloat the program
_DEEPEST = 20
_PLACEMENT = {"dtype", "device", "layout", "memory_format", "non_blocking", "pin_memory"}
aten = torch.ops.aten


def to_numpy(tensor: Any) -> np.ndarray:
    """Through its bytes, since PyTorch gives NumPy no bfloat16."""
    memory = tensor.detach().cpu().contiguous().view(-1).view(torch.uint8)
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
        return self._value(tensor).read()

    def _value(self, tensor: Any) -> Value:
        if id(tensor) not in self._values and not isinstance(tensor, FakeTensor):
            with torch.utils._python_dispatch._disable_current_modes():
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
        if op.namespace == "prim" or name.startswith("_assert"):  # such as a tensor's device
            return op(*args, **kwargs)
        if self._is_never_drawn(op, *args):
            return self.tensor(np.zeros(args[0].shape, bool))
        if name.endswith("_") and op._schema.is_mutable:
            return self._in_place(op, args, kwargs)
        is_listed = name in PLAIN or name in SHAPED or name in RANDOM
        is_basic = is_listed and op.namespace == "aten" and not op._schema.is_mutable
        if is_basic or (is_listed and name in ("convert_element_type", "broadcast_in_dim")):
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
        with self:
            result = anew(*args, **kwargs)
        if torch.Tag.inplace_view in op.tags:  # it changes the shape, and not the data
            return self.bind(op(*args, **kwargs), self._value(result))
        with self:
            result = result.to(target.dtype)
        untracked = _untracked(op)
        array = self.array(result)
        self._value(target).write(array, is_tracked=untracked is not _stop_gradient)
        return target

    def _broken_down(self, op: Any, args: Any, kwargs: Any) -> Any:
        result = NotImplemented
        if len(self._under_way) < _DEEPEST:  # some are defined by each other
            with self._doing(op), self:
                result = decomposition_table.get(op, op.decompose)(*args, **kwargs)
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
        return all(isinstance(self.array(x), np.ndarray) for x in tensors)

    def _of_constants(self, op: Any, args: Any, kwargs: Any) -> Any:
        """Has PyTorch itself compute a result that no input, weight or draw has a part in."""
        if not self._are_constants(args, kwargs):
            raise NotImplementedError(
                f"The module's control flow or shapes depend on the numbers in a tensor, through "
                f"{op}, but a compiled step must do the same for every batch. The traceback shows "
                "where. Use torch.where in place of `if` or x[mask], or turn off the option that "
                "asks for it, such as layerdrop."
            )
        args, kwargs = tree_map_only(
            torch.Tensor, lambda x: from_numpy(self.array(x), x.dtype), (args, kwargs)
        )
        return op(*args, **kwargs)

    def _converted(self, op: Any, args: Any, kwargs: Any) -> Any:
        name = op.overloadpacket.__name__
        if name == "lift_fresh":  # torch.tensor(...)
            return self.tensor(self.array(args[0]), args[0].dtype)
        if name in ("index", "index_put") and _has_masks(*args[1]):
            if name == "index" or args[2].numel() > 1:
                with self:
                    places = [p for x in args[1] for p in _unmasked(x)]
                args = args[0], places, *args[2:]
        if op is aten.view.dtype or (name == "as_strided" and not _fills_memory(args[0])):
            return self._broken_down(op, args, kwargs)
        with self._fakes:
            # PyTorch works out the shape of a grouped product only for bfloat16.
            results = args[0] @ args[1][0] if name == "_grouped_mm" else op(*args, **kwargs)
        is_one = isinstance(results, torch.Tensor)
        tensors = [results] if is_one else results
        likes, untracked = list(map(_like, tensors)), _untracked(op)
        options = {key: x for key, x in kwargs.items() if key not in _PLACEMENT and x is not None}
        others, options = tree_map_only(torch.Tensor, self.array, (args, options))

        def compute(*operands: Any) -> list[Any]:
            if name in RANDOM:
                found = RANDOM[name](self._next_key(), likes[0].shape, *operands, **options)
            elif name in SHAPED:
                found = SHAPED[name](likes[0] if is_one else likes, *operands, **options)
            else:
                found = PLAIN[name](*operands, **options)
            pairs = zip([found] if is_one else found, likes, strict=True)
            return [x if x is None else jnp.asarray(x, like.dtype) for x, like in pairs]

        is_small = all(like.size <= _LARGEST_CONSTANT for like in likes)
        if (
            is_small
            and name not in RANDOM
            and "empty" not in name
            and self._are_constants(args, kwargs)
        ):
            real = self._of_constants(op, args, kwargs)
            arrays = list(map(to_numpy, [real] if is_one else real))
        else:
            if kwargs.get("dtype") and name in PLAIN:  # as in x.sum(dtype=torch.float32)
                others = others[0].astype(likes[0].dtype), *others[1:]
            arrays = compute(*others)
        for index, (tensor, array) in enumerate(zip(tensors, arrays, strict=True)):
            if array is None:
                value: Value = _Missing(op)
            elif op.is_view:

                def view(base: Any, index: int = index) -> Any:
                    return compute(base, *others[1:])[index]

                value = View(self._value(args[0]), view, array, untracked)
            else:
                value = Value(untracked(array) if untracked else array)
            self.bind(tensor, value)
        if op.overloadpacket is aten.rand:
            self._chances.add(self._value(results))
        return results


class _Missing(Value):
    def read(self) -> Any:
        raise NotImplementedError(f"flowtrain converts only the first result of {self._array}.")


def _has_masks(*indices: Any) -> bool:
    return any(x is not None and x.dtype == torch.bool for x in indices)


def _unmasked(index: Any) -> Any:
    return index.nonzero(as_tuple=True) if _has_masks(index) else [index]


def _fills_memory(tensor: Any) -> bool:
    return bool(tensor.is_contiguous() and tensor.nbytes == tensor.untyped_storage().nbytes())


def _stop_gradient(array: Any) -> Any:
    return array if isinstance(array, np.ndarray) else jax.lax.stop_gradient(array)


def _mark_custom(array: Any) -> Any:
    return array if isinstance(array, np.ndarray) else with_custom_gradient(array)


def _untracked(op: Any) -> Function | None:
    """What to apply to a result that autograd would not differentiate as it is computed."""
    if torch.is_grad_enabled():
        return _stop_gradient if op is aten.detach.default else None
    # Unlike no_grad, the forward of a torch.autograd.Function turns off forward mode too.
    is_custom = not (torch._C._is_fwd_grad_enabled() or torch.is_inference_mode_enabled())
    return _mark_custom if is_custom else _stop_gradient
