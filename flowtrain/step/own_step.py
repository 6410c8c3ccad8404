"""The update and the evaluation of a `StepModel`, which only call the user's own functions."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax

from ..model import losses
from ..model.axis import AXIS
from ..model.own_state import Roles
from ..model.state import Batch, TrainState, Tree
from ..model.step_model import StepModel
from ..model.unusable import Unusable
from .draws import evaluation_key
from .evaluation import Evaluated, Job
from .optimizers import hyperparams
from .train_step import TRAINING, Seen, Update, Updater, key_for

_NO_GRADS = Unusable(
    "A StepModel keeps its gradients inside train_step, so there is no step.grads. Leave out what "
    "reads them, such as LayerStats, or return their norms among train_step's metrics."
)
_NO_OUTPUTS = Unusable(
    "A StepModel has no step.outputs. What its train_step returns as metrics is in step.values."
)


def take_step(
    model: StepModel, seed: int, step: Any, state: Tree, batch: Batch
) -> tuple[Tree, dict[str, Any]]:
    """Calls the user's `train_step`. Returns their next state, and the metrics by name."""
    keys = [key_for(seed, TRAINING, step, jax.lax.axis_index(AXIS))] if model._keyed else []
    result = model._train_step(state, batch, *keys)
    if not (isinstance(result, tuple) and len(result) == 2):
        raise TypeError(
            "train_step must return the next state and the metrics. If yours returns something "
            'else, call it from a function that ends with: return state, {"loss": loss}'
        )
    return result[0], result[1]


def _values(metrics: Any, source: str) -> dict[str, Any]:
    """Each metric by its path, such as "train/loss". One that stands alone is the loss."""
    flat = jax.tree.leaves_with_path(metrics, lambda x: isinstance(x, losses.Weighted | list))
    if not flat or type(metrics) is tuple:
        raise TypeError(
            f"{source} must return its metrics by name, but they are {metrics!r:.80}. Call it from "
            'a function that names them, as in {"loss": loss, "accuracy": accuracy}.'
        )
    named = {jax.tree_util.keystr(p, simple=True, separator="/") or "loss": x for p, x in flat}
    return losses.checked(named, None, source)


@dataclass(eq=False)
class OwnUpdater(Updater):
    model: StepModel
    roles: Roles
    seed: int

    def __call__(self, state: TrainState, batch: Batch, observed: bool) -> tuple[Update, Seen]:
        form, old = self.roles.form, self.roles.gathered(state)
        returned, metrics = take_step(self.model, self.seed, state.step, form.state(old), batch)
        new = self.roles.sorted(state.step + 1, form.next_arrays(old, returned))
        values = _values(metrics, "train_step")
        settings = hyperparams.logged_each_step(new.opt_state)
        update = Update(new, losses.means_over_devices(values), settings, _NO_GRADS, {}, True)
        return update, Seen(_NO_OUTPUTS, values if observed else {})


@dataclass(frozen=True, eq=False)
class OwnEvaluation:
    """The `EvalStep` of a `StepModel`. What `fn` returns is both its outputs and its values."""

    fn: Callable[..., Any]
    keyed: bool
    roles: Roles
    job: Job

    def __call__(self, state: TrainState, draws: jax.Array, batch: Batch, _: Tree) -> Evaluated:
        keys = [evaluation_key(draws)] if self.keyed else []
        result = self.fn(self.roles.form.state(self.roles.gathered(state)), batch, *keys)
        values = _values(result, "eval_step") if self.job.with_loss else {}
        return Evaluated(result if self.job.keep_outputs else None, values)
