"""What the engine needs of a model: a state, a step to train it, and a step to evaluate it."""

from typing import Any

from ..model.networks.network import Pretrained, Wanted
from ..model.state import Batch, Params, TrainState, Treatment
from ..parallel.creation import Creation
from ..parallel.layout import Layout
from ..step.evaluation import EvalStep, Job
from ..step.train_step import Updater


class Trainable:
    """A model, made ready for a layout. `Described` is a `ModelDesc`, and `OwnSteps` a `StepModel`.

    Attributes:
        treatment: The arrays that its step treats apart.
        optional: The parameters that an earlier run may have had as constants of its script.
    """

    treatment = Treatment()
    optional = frozenset[str]()

    def __init__(self, layout: Layout, seed: int) -> None:
        self.layout, self.seed = layout, seed

    def create_state(self, creation: Creation, batch: Batch, pretrained: Pretrained) -> TrainState:
        """Plans the state for training. It has placeholders until `creation` is allocated."""
        raise NotImplementedError

    def updater(self) -> Updater:
        """The update for the present `treatment`."""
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

    def module(self, state: TrainState) -> Any:
        """A copy of the network, in its library's own form."""
        raise TypeError(
            "A StepModel has no module that flowtrain knows of. trainer.state is your own state, "
            "with the trained weights."
        )

    def check_inputs(self, batch: Batch, allow_missing: bool = False) -> None:
        """Compares a batch with what the model declares."""
