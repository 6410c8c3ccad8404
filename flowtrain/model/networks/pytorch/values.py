"""The JAX array behind a traced tensor, with PyTorch's rules for views and for gradients."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

Function = Callable[[Any], Any]


class Value:
    """An array that an operation in place may replace. It is in NumPy if it is a known constant."""

    def __init__(self, array: Any) -> None:
        self._array = array

    def read(self) -> Any:
        return self._array

    def write(self, array: Any, is_tracked: bool) -> None:
        """A change that autograd does not track leaves the gradient as it was."""
        keeps_gradient = not is_tracked and isinstance(self._array, jax.Array)
        self._array = _with_gradient_of(self._array, array) if keeps_gradient else array


class View(Value):
    """`view(base)`, such as a slice, which follows its base and writes through to it.

    Args:
        base: What it is a view of.
        view: A linear function.
        array: What that gives at present.
        untracked: Is applied to what is read, if no gradient may pass.
    """

    def __init__(self, base: Value, view: Function, array: Any, untracked: Function | None) -> None:
        super().__init__(array)
        self._base, self._view, self._untracked, self._seen = base, view, untracked, base.read()

    def read(self) -> Any:
        if (base := self._base.read()) is not self._seen:
            self._array, self._seen = self._view(base), base
        return self._untracked(self._array) if self._untracked else self._array

    def write(self, array: Any, is_tracked: bool) -> None:
        base = self._base.read()
        dtype = base.dtype if jnp.issubdtype(base.dtype, jnp.inexact) else jnp.int32

        def put_back(part: Any) -> Any:
            like = jax.ShapeDtypeStruct(base.shape, jax.dtypes.canonicalize_dtype(dtype))
            transposed = jax.linear_transpose(lambda x: self._view(x).astype(like.dtype), like)
            return transposed(jnp.asarray(part, like.dtype))[0]

        whole = put_back(array).astype(jnp.result_type(base))
        if array.size != base.size:
            whole = jnp.where(put_back(jnp.ones(array.shape)) != 0, whole, base)
        self._base.write(whole, is_tracked and not self._untracked)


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
