"""What the engine needs of a model: a state, a step to train it, and a step to evaluate it."""

from collections.abc import Mapping, Sequence
from typing import Any

from ..model.state import Batch, Params, TrainState
from ..model.wanted import Pretrained, Wanted
from ..step.evaluation import EvalStep, Job
from ..step.train_step import Updater
from .creation import Creation
from .layout import Layout


class Trainable:
    """A model, made ready for a layout. `Described` is a `ModelDesc`, and `OwnSteps` a `StepModel`.

    Attributes:
        frozen: The parameters that are not trained at present.
        frozen_at_first: What `frozen` was before anything was unfrozen.
        constant: The frozen parameters that the step takes as read-only arguments. That is all of
            them, unless a custom `train_step` writes to some.
        optional: The parameters that an earlier run may have had as constants of its script.
        per_example: The arrays of the extra state that have a row for each example of a batch.
    """

    frozen = frozen_at_first = constant = optional = per_example = frozenset[str]()

    def __init__(self, layout: Layout, seed: int) -> None:
        self.layout, self.seed = layout, seed

    def create_state(self, creation: Creation, batch: Batch, pretrained: Pretrained) -> TrainState:
        """Plans the state for training. It has placeholders until `creation` is allocated."""
        raise NotImplementedError

    def updater(self) -> Updater:
        """The update of the state that was last created or refrozen."""
        raise NotImplementedError

    def eval_step(self, job: Job) -> EvalStep:
        raise NotImplementedError

    def for_evaluation(self, state: TrainState, params: Params) -> TrainState:
        """What an `eval_step` needs of the state, with these parameters."""
        return state._replace(params=params)

    def evaluation_params(self, state: TrainState) -> Params:
        """The weights to validate and export."""
        return state.params

    def weights(self, state: TrainState) -> Wanted:
        """The parameters and the model's state, for a source that is to replace them."""
        raise NotImplementedError

    def users_state(self, state: TrainState) -> Any:
        """The state in the types that the user knows it by."""
        return state

    def check_inputs(self, batch: Batch, allow_missing: bool = False) -> None:
        """Compares a batch with what the model declares."""

    def unfreezable(self, state: TrainState, patterns: str | Sequence[str]) -> frozenset[str]:
        """The frozen parameters that the patterns match, checked for being fit to train."""
        raise NotImplementedError

    def refrozen(
        self, state: TrainState, frozen: frozenset[str], averages: Mapping[str, Any]
    ) -> TrainState:
        """Changes what is trained. `averages` are those of the parameters that have their own."""
        raise NotImplementedError

    @property
    def late_starts(self) -> Mapping[str, int]:
        """For each parameter that joined its optimizer late, that optimizer's count at the time."""
        return {}

    def set_late_starts(self, starts: Mapping[str, int]) -> None:
        raise NotImplementedError
