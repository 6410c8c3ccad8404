"""The `net` that `forward` gets for a PyTorch module: it takes JAX arrays and returns them."""

import dataclasses
import inspect
import sys
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ...unusable import Unusable


class BoundModule:
    """A module with the current weights. Its submodules, methods and tensors are converted too."""

    _module: Any
    _conversion: Any

    def __init__(self, module: Any, conversion: Any) -> None:
        vars(self).update(_module=module, _conversion=conversion)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return _call(self._conversion, self._module, *args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        if inspect.isroutine(found := getattr(self._module, name)):
            return partial(_call, self._conversion, found)
        return _to_jax(self._conversion, found)

    def __setattr__(self, name: str, value: Any) -> None:
        _call(self._conversion, setattr, self._module, name, value)

    def __getitem__(self, key: Any) -> Any:
        return _to_jax(self._conversion, self._module[key])

    def __iter__(self) -> Iterator[Any]:
        return (_to_jax(self._conversion, layer) for layer in self._module)

    def __len__(self) -> int:
        return len(self._module)

    def __bool__(self) -> bool:
        return True


def in_torch(net: BoundModule, fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Runs `fn(module, *args, **kwargs)` as PyTorch code, with tensors in place of the arrays."""
    return _call(net._conversion, fn, net, *args, **kwargs)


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


def _call(conversion: Any, fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    args, kwargs = _to_torch(conversion, (args, kwargs))
    with conversion:
        result = fn(*args, **kwargs)
    return _to_jax(conversion, result)


def _to_torch(conversion: Any, value: Any) -> Any:
    if isinstance(value, Unusable):
        value.refuse()
    if isinstance(value, BoundModule):
        return value._module
    if isinstance(value, jax.Array | np.ndarray):
        return conversion.tensor(value)
    return _mapped(partial(_to_torch, conversion), value)


def _to_jax(conversion: Any, value: Any) -> Any:
    torch, convert = sys.modules["torch"], partial(_to_jax, conversion)
    if isinstance(value, torch.Tensor):
        return jnp.asarray(conversion.array(value))
    if isinstance(value, torch.nn.Module):
        return BoundModule(value, conversion)
    if inspect.isgenerator(value):  # such as parameters()
        return iter(convert(list(value)))
    if dataclasses.is_dataclass(value) and isinstance(value, Mapping):
        # Any other object, such as a key-value cache, could not leave a compiled function.
        fields = {name: convert(x) for name, x in value.items()}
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
