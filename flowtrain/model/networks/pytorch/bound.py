"""The `net` that `forward` gets for a PyTorch module: it takes JAX arrays and returns them."""

import dataclasses
import inspect
import operator
import sys
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ...unusable import Unusable


class BoundModule:
    """A module with the current weights. Its submodules, methods and tensors are converted too."""

    _module: Any
    _binding: Any

    def __init__(self, module: Any, binding: Any) -> None:
        vars(self).update(_module=module, _binding=binding)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return _call(self._binding, self._module, *args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        with self._binding.running():  # a property may compute
            found = getattr(self._module, name)
        if inspect.isroutine(found):
            return partial(_call, self._binding, found)
        return _to_jax(self._binding, found)

    def __setattr__(self, name: str, value: Any) -> None:
        _call(self._binding, setattr, self._module, name, value)

    def __getitem__(self, key: Any) -> Any:
        return _call(self._binding, operator.getitem, self._module, key)

    def __iter__(self) -> Iterator[Any]:
        yield from _call(self._binding, list, self._module)

    def __len__(self) -> int:
        return len(self._module)

    def __bool__(self) -> bool:
        return True


def in_torch(net: BoundModule, fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Runs `fn(module, *args, **kwargs)` as PyTorch code, with tensors in place of the arrays."""
    return _call(net._binding, fn, net, *args, **kwargs)


@jax.tree_util.register_pytree_with_keys_class
class Outputs(dict[str, Any]):
    """A dataclass of results, such as transformers': `out.logits`, `out["logits"]` or `out[0]`."""

    def __getattr__(self, name: str) -> Any:
        if name not in self:
            raise AttributeError(f"The module's outputs have no {name!r}. They are {list(self)}.")
        return self[name]

    def __getitem__(self, key: Any) -> Any:
        return super().__getitem__(key) if isinstance(key, str) else tuple(self.values())[key]

    def tree_flatten_with_keys(self) -> tuple[Any, Any]:
        return [(jax.tree_util.DictKey(name), x) for name, x in self.items()], tuple(self)

    @classmethod
    def tree_unflatten(cls, names: Any, values: Any) -> "Outputs":
        return cls(zip(names, values, strict=True))


def _call(binding: Any, fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    args, kwargs = _to_torch(binding, (args, kwargs))
    with binding.running():
        result = fn(*args, **kwargs)
        if inspect.isgenerator(result):  # such as parameters()
            return iter(_to_jax(binding, list(result)))
    return _to_jax(binding, result)


def _to_torch(binding: Any, value: Any) -> Any:
    if isinstance(value, Unusable):
        value.refuse()
    if isinstance(value, BoundModule):
        return value._module
    if isinstance(value, jax.Array | np.ndarray):
        return binding.conversion.tensor(value)
    return _mapped(partial(_to_torch, binding), value)


def _to_jax(binding: Any, value: Any) -> Any:
    torch, convert = sys.modules["torch"], partial(_to_jax, binding)
    if isinstance(value, torch.Tensor):
        return jnp.asarray(binding.conversion.array(value))
    if isinstance(value, torch.nn.Module):
        return BoundModule(value, binding)
    given = vars(value) if dataclasses.is_dataclass(value) and hasattr(value, "__dict__") else {}
    if given and (isinstance(value, dict) or any(map(torch.is_tensor, given.values()))):
        # Any other object, such as a key-value cache, could not leave a compiled function.
        fields = {name: convert(x) for name, x in given.items() if x is not None}
        return Outputs({name: x for name, x in fields.items() if _has_only_arrays(x)})
    return _mapped(convert, value)


def _has_only_arrays(tree: Any) -> bool:
    return all(isinstance(leaf, jax.Array | int | float) for leaf in jax.tree.leaves(tree))


def _mapped(fn: Callable[[Any], Any], value: Any) -> Any:
    """Unlike `jax.tree.map`, it keeps the order of a dict, and enters any kind of one."""
    if isinstance(value, dict):
        return (Outputs if isinstance(value, Outputs) else dict)(
            (k, fn(x)) for k, x in value.items()
        )
    if isinstance(value, tuple) and hasattr(value, "_make"):
        return value._make(map(fn, value))
    return type(value)(list(map(fn, value))) if isinstance(value, tuple | list) else value
