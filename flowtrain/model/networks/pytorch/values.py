"""The JAX array behind a traced tensor, with PyTorch's rules for views and for gradients."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

Function = Callable[[Any], Any]


class Value:
    """An array that an operation in place may replace. It is in NumPy if it is a known constant."""

    def __init__(self, array: Any) -> None:
        self._array = array

    def read(self) -> Any:
        return self._array

    def write(self, array: Any, is_tracked: bool) -> None:
        """A change that autograd does not track leaves the gradient as it was."""
        old = self.read()
        has_gradient = jnp.issubdtype(array.dtype, jnp.inexact) and not is_constant(old, array)
        self._array = _with_gradient_of(old, array) if has_gradient and not is_tracked else array


class View(Value):
    """`view(base)`, such as a slice, which follows its base and writes through to it.

    Args:
        array: Its value at present.
        base: What it is a view of.
        view: A linear function.
        is_tracked: False if the two share their data and not their gradient, as after `detach`.
    """

    def __init__(self, array: Any, base: Value, view: Function, is_tracked: bool) -> None:
        super().__init__(array)
        self._base, self._view, self._is_tracked, self._seen = base, view, is_tracked, base.read()

    def read(self) -> Any:
        if (base := self._base.read()) is not self._seen:
            self._seen = base
            super().write(self._view(base), self._is_tracked)
        return self._array

    def write(self, array: Any, is_tracked: bool) -> None:
        super().write(array, is_tracked)
        base = self._base.read()
        if jnp.issubdtype(base.dtype, jnp.inexact):  # which compiles to less than a scatter
            put_back = jax.linear_transpose(self._view, jnp.asarray(base))
            whole = put_back(jnp.conj(array))[0].conj()
            if array.size < base.size:
                whole = jnp.where(put_back(jnp.ones_like(array))[0] != 0, whole, base)
        else:
            places = self._view(jnp.arange(base.size).reshape(base.shape))
            whole = jnp.ravel(base).at[places].set(array).reshape(base.shape)
        self._base.write(whole, is_tracked and self._is_tracked)
        self._seen = self._base.read()


def is_constant(*arrays: Any) -> bool:
    return all(isinstance(array, np.ndarray) for array in arrays)


@jax.custom_jvp
def _with_gradient_of(old: Any, new: Any) -> Any:
    return new


_with_gradient_of.defjvp(lambda arrays, changes: (arrays[1], changes[0]))


@jax.custom_jvp
def with_custom_gradient(array: Any) -> Any:
    """Marks what a `torch.autograd.Function` computes, and refuses to differentiate it."""
    return array


@with_custom_gradient.defjvp
def _refuse_gradient(*_: Any) -> Any:
    raise NotImplementedError(
        "The gradient has to pass through a torch.autograd.Function, whose backward cannot be "
        "converted to JAX. Write it with ordinary operations, as in x + (x.round() - x).detach(). "
        "If it is gradient checkpointing, turn that off and set remat=True in the config."
    )
