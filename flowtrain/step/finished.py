"""The `step` that `update_extra` and `inside_step` see."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp

from ..model.state import Batch, Params, Tree
from ..model.unusable import Unusable


@dataclass(frozen=True, eq=False)
class FinishedStep:
    """Implements `Step`. What the step has not shown is an `Unusable`, and is refused if read."""

    global_step: jax.Array
    batch: Batch
    params: Params
    values: Mapping[str, Any]
    _old_params: Params
    _grads: Params
    _outputs: Tree

    @property
    def has_grads(self) -> bool:
        return not isinstance(self._grads, Unusable)

    @property
    def grads(self) -> Params:
        return _usable(self._grads)

    @property
    def outputs(self) -> Tree:
        return _usable(self._outputs)

    @property
    def updates(self) -> Params:
        return jax.tree.map(jnp.subtract, self.params, self._old_params)


def _usable(tree: Tree) -> Tree:
    if isinstance(tree, Unusable):
        tree.refuse()
    return tree
