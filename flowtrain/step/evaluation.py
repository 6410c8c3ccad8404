"""Running the model on a batch in evaluation mode."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax

from .._util.log import logger
from .._util.trees import named
from ..model import losses
from ..model.axis import AXIS
from ..model.context import Forward
from ..model.networks import Network
from ..model.state import Batch, TrainState, Tree
from .keys import EVALUATION, key_for


@dataclass(frozen=True, eq=False)
class EvaluationStep:
    """Computes the outputs and, with `with_loss`, the values of one device's slice of a batch."""

    network: Network
    seed: int
    extra_for: Callable[[TrainState, Batch], Tree]
    forward: Forward
    with_loss: bool
    keep_outputs: bool

    def __call__(self, state: TrainState, index: jax.Array, batch: Batch) -> tuple[Tree, Any]:
        """`index` is the batch's number in its pass, on which the random keys depend."""
        key = key_for(self.seed, EVALUATION, index, jax.lax.axis_index(AXIS))
        ctx = self.network.context(state, key, False, lambda: self.extra_for(state, batch))
        outputs, after = self.network.apply(self.forward, state.model_state, batch, ctx)
        _warn_of_training_mode(state.model_state, after)
        values = self.network.model.loss(outputs, batch, ctx) if self.with_loss else {}
        return outputs if self.keep_outputs else None, losses.checked(values, required=None)


def _warn_of_training_mode(before: Tree, after: Tree) -> None:
    old, new = named(before), named(after)
    if any(name.startswith("batch_stats/") and new[name] is not old[name] for name in old):
        logger.warning(
            "BatchNorm is in training mode during evaluation, so results depend on the batch. "
            "Pass ctx.training on to your module: use_running_average=not training."
        )
