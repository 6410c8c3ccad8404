"""The `step` that `update_extra` and `inside_step` see: the devices' slices, joined again."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import jax
import jax.numpy as jnp

from ..model.state import Batch, Params, Tree
from .context import ForwardSlices


@dataclass(eq=False)
class FinishedStep:
    """Implements `Step`. Anything that costs time to trace is made when it is first read.

    `_slices` has the outputs and values of each micro-batch on each device, along two first axes.
    `_run_whole` computes them again from the whole batch, for those that cannot be joined.
    """

    global_step: jax.Array
    batch: Batch
    grads: Params
    params: Params
    _old_params: Params
    _means: Mapping[str, Any]
    _whole_values: Collection[str]  # the names whose `_means` come from the whole batch
    _slices: ForwardSlices | None
    _run_whole: Callable[[], tuple[Tree, dict[str, Any]]] | None

    @property
    def updates(self) -> Params:
        return jax.tree.map(jnp.subtract, self.params, self._old_params)

    @cached_property
    def outputs(self) -> Tree:
        return self._joined(0)

    @cached_property
    def values(self) -> Mapping[str, Any]:
        joined = self._joined(1) if self._run_whole else {}
        whole = {
            n: self._means[n] for n in self._whole_values if getattr(joined[n], "ndim", 1) == 0
        }
        return {**self._means, **joined, **whole}

    def _joined(self, index: int) -> Tree:
        """The outputs (0) or the values (1)."""
        if (run_whole := self._run_whole) is None or self._slices is None:
            raise ValueError(
                "This step has no outputs: train_step calls ctx.gradient only inside a scan or "
                "the like, or not at all. Make its last ctx.gradient call outside."
            )
        if self._slices.results is None:  # each example ran alone
            return run_whole()[index]
        slices, structure = jax.tree.flatten(self._slices.results[index])
        if all(x.shape[:2] == (1, 1) for x in slices):
            return jax.tree.unflatten(structure, [x[0, 0] for x in slices])
        shapes = [x.shape for x in jax.tree.leaves(jax.eval_shape(run_whole)[index])]
        size = len(jax.tree.leaves(self._slices.batch)[0])
        joined = [
            # By the rule of `loss`, a scalar is its slice's mean.
            x.mean(dtype=jnp.float32) if index == 1 and x.ndim == 2 else _join(x, shape, size)
            for x, shape in zip(slices, shapes, strict=True)
        ]
        if any(x is None for x in joined):
            whole = jax.tree.leaves(run_whole()[index])
            joined = [again if x is None else x for x, again in zip(joined, whole, strict=True)]
        return jax.tree.unflatten(structure, joined)


def _batch_axis(part: tuple[int, ...], whole: tuple[int, ...], parts: int) -> int | None:
    """The one axis along which an array grows with the batch, or None if there is no such axis."""
    if len(part) != len(whole):
        return None
    grown = [axis for axis, size in enumerate(whole) if size != part[axis]]
    return grown[0] if len(grown) == 1 and whole[grown[0]] == parts * part[grown[0]] else None


def _join(slices: jax.Array, whole: tuple[int, ...], batch_size: int) -> jax.Array | None:
    """Puts the examples back in the batch's order. Micro-batches are interleaved on a device."""
    devices, micro, *part = slices.shape
    axis = _batch_axis(tuple(part), whole, devices * micro)
    if axis is None or whole[axis] % batch_size:
        return None
    moved = jnp.moveaxis(slices, axis + 2, 2)
    by_example = moved.reshape(devices, micro, batch_size // (devices * micro), -1)
    return jnp.moveaxis(by_example.swapaxes(1, 2).reshape(whole[axis], *moved.shape[3:]), 0, axis)
