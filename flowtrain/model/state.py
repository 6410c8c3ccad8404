"""The training state, as models and callbacks see it."""

from collections.abc import Collection
from typing import Any, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp

from .._util.trees import combine, named, partition

Batch: TypeAlias = Any
"""A dict, tuple or other pytree of arrays. Usually their first axis counts the examples."""

Params: TypeAlias = Any
"""A tree of parameters, or a tree of the same structure such as their gradients."""

Tree: TypeAlias = Any
"""Any pytree of arrays."""


class TrainState(NamedTuple):
    """Everything that a run keeps on the devices.

    Each step reuses the memory of these arrays, so copy the ones that you want to keep.

    Attributes:
        step: The number of finished updates.
        params: The parameters, frozen ones included.
        model_state: What the network keeps besides, such as BatchNorm's statistics.
        opt_state: The optimizer's state.
        average: The moving average of `params` if the config has `ema_decay`, else None.
        loss_scale: With fp16, the loss scale and the steps since it last changed.
        extra: What the model's `init_extra` returned, as `update_extra` has changed it since.
    """

    step: Any
    params: Params
    model_state: Tree
    opt_state: Tree = None
    average: Params = None
    loss_scale: Tree = None
    extra: Tree = None
    scratch: Any = None  # not public: what a step's context must carry through a user's `scan`


class Treatment(NamedTuple):
    """The paths of the arrays that a step treats apart from the others.

    Attributes:
        untrained: The parameters that no optimizer updates.
        constant: Those of them that the step only reads: all, unless a `train_step` writes to some.
        per_example: The arrays of the extra state that have a row for each example of a batch.
    """

    untrained: frozenset[str] = frozenset()
    constant: frozenset[str] = frozenset()
    per_example: frozenset[str] = frozenset()


class PerExample:
    """Marks extra state that has one row for each example of the batch, such as an RNN's carry.

    The rows are split as the batch is, over devices and micro-batches, and are never averaged.
    Only `init_extra` needs the marker: everywhere else you get the plain arrays.

    The state runs on across epochs and passes. To start a new sequence from zeros, put a flag in
    the batch and reset those rows in `forward`.

    Args:
        value: An array, or a tree of arrays, whose first axis has the batch's size.

    Examples:
        >>> import jax.numpy as jnp
        >>> from flowtrain import ModelDesc
        >>> class Recurrent(ModelDesc):
        ...     def init_extra(self, params, batch):
        ...         return {"carry": PerExample(jnp.zeros((len(batch["x"]), 64)))}
        ...
        ...     def update_extra(self, extra, step):
        ...         return {"carry": step.outputs["carry"]}
        >>> Recurrent().init_extra(None, {"x": jnp.ones((8, 3))})["carry"].value.shape
        (8, 64)
    """

    def __init__(self, value: Tree) -> None:
        self.value = value


def unwrap_extra(extra: Tree) -> tuple[Tree, frozenset[str]]:
    """Returns the tree as plain arrays, and the paths of those that were marked `PerExample`."""

    def contents(leaf: Any) -> Tree:
        return leaf.value if isinstance(leaf, PerExample) else leaf

    def marks(leaf: Any) -> Tree:
        return jax.tree.map(lambda _: isinstance(leaf, PerExample), contents(leaf))

    marked = frozenset(name for name, mark in named(jax.tree.map(marks, extra)).items() if mark)
    return jax.tree.map(jnp.asarray, jax.tree.map(contents, extra)), marked


def split_rows(state: TrainState, per_example: Collection[str]) -> tuple[TrainState, Tree]:
    """Returns the state without its `PerExample` arrays, and those arrays."""
    shared, rows = partition(state.extra, per_example)
    return state._replace(extra=shared), rows


def merge_rows(state: TrainState, rows: Tree) -> TrainState:
    """Undoes `split_rows`."""
    return state._replace(extra=combine(state.extra, rows))


def split_constants(state: TrainState, names: Collection[str]) -> tuple[TrainState, Params]:
    """Returns the state with None in place of the named parameters, and those parameters."""
    params, constants = partition(state.params, names)
    return state._replace(params=params, average=partition(state.average, names)[0]), constants


def merge_constants(state: TrainState, constants: Params) -> TrainState:
    """Undoes `split_constants`. A constant parameter is its own moving average."""
    if constants is None:
        return state
    average = None if state.average is None else combine(state.average, constants)
    return state._replace(params=combine(state.params, constants), average=average)
