"""A model's weights on the devices, and the compiled programs that predict with them."""

from collections.abc import Mapping
from functools import lru_cache
from typing import Any

from .._util.trees import named, with_named
from ..model.state import TrainState
from ..model.wanted import Wanted
from ..step.evaluation import Job
from .inference import Inference
from .trainable import Trainable


class LiveModel:
    """An initialised model that can predict. `inference(job)` gives the program for a `Job`."""

    def __init__(self, trainable: Trainable, state: TrainState) -> None:
        self.trainable, self.layout, self.seed = trainable, trainable.layout, trainable.seed
        self.inference = lru_cache(maxsize=16)(self._inference)
        self.state = state

    def _inference(self, job: Job) -> Inference:
        if job.carry and not self.trainable.per_example:
            raise ValueError(
                "carry=True carries PerExample state from batch to batch, but the model has none. "
                "Mark it in the init_extra of a ModelDesc."
            )
        by_device = self.layout.per_device and not job.carry
        return Inference(self.trainable.eval_step(job), self.layout, by_device)

    def weights(self) -> Wanted:
        """The parameters and the model's state, for a source that is to replace them."""
        return self.trainable.weights(self.state)

    def with_values(self, state: TrainState, values: Mapping[str, Any], *parts: str) -> TrainState:
        """A state with copies of `values` in the named arrays of some of its fields.

        The arrays keep their dtypes and shardings.
        """
        changed = {}
        for part in parts:
            tree = getattr(state, part)
            like = named(tree)
            placed = {
                name: self.layout.place(values[name], like[name].sharding, like[name].dtype)
                for name in values
                if name in like
            }
            changed[part] = with_named(tree, placed)
        return state._replace(**changed)

    def load(self, values: Mapping[str, Any], *parts: str) -> None:
        self.state = self.with_values(self.state, values, *parts)
