"""The training state on the devices: reading it and assigning to it."""

import contextlib
from collections.abc import Iterator, Mapping
from typing import Any

import jax
import numpy as np

from .._util.log import logger
from .._util.trees import describe, named, typed_like
from ..model.state import Params, TrainState, Tree
from ..step import hyperparams
from ..step.frozen import merge_frozen, split_frozen
from .finite import is_finite
from .live_model import LiveModel
from .processes import to_host


class LiveState(LiveModel):
    """A model with the rest of a training state, of which the constant parameters are kept apart.

    Attributes:
        revision: Grows whenever the state changes.
        donated: The state without the constant parameters. Each step reuses its memory.
    """

    revision = 0
    _merged: TrainState | None = None
    _borrowed: TrainState | None = None
    saved_evaluation_params: Params | None = None  # those of a checkpoint that is being scored

    @property
    def frozen(self) -> frozenset[str]:
        return self.trainable.frozen

    @property
    def state(self) -> TrainState:
        if self._merged is None:
            self._merged = merge_frozen(self.donated, self._constants)
        return self._merged

    @state.setter
    def state(self, state: TrainState) -> None:
        self.donated, self._constants = split_frozen(state, self.trainable.constant)
        self._merged = None
        self.revision += 1

    def without_constants(self, part: str) -> Tree:
        """One field of the state, with None for each constant parameter."""
        return getattr(self.donated, part)

    def stored(self, part: str) -> Tree:
        """One field of the state, as it is loaded. A frozen parameter has no average of its own."""
        return self.without_constants(part) if part == "average" else getattr(self.state, part)

    @property
    def local_opt_state(self) -> Tree:
        """The optimizer's state, for its hyperparameters. One process may read it alone."""
        return self.state.opt_state

    def constants(self) -> dict[str, Any]:
        """The parameters that no step changes, by name."""
        return named(self._constants)

    def equal_constants(self, arrays: Mapping[str, Any]) -> dict[str, Any]:
        """The constant parameters that have the same values as the `arrays` of their names.

        Using them in place of those arrays spares a checkpoint from writing them again.
        """
        return {
            name: own
            for name, own in self.constants().items()
            if own is arrays[name] or np.array_equal(to_host(own), to_host(arrays[name]))
        }

    def is_finite(self) -> bool:
        """True if the state is fit to be saved."""
        return is_finite(self.donated)

    def evaluation_params(self, state: TrainState) -> Params:
        if self.saved_evaluation_params is not None:
            return self.saved_evaluation_params
        return self.trainable.evaluation_params(state)

    def inference_state(self, averaged: bool) -> TrainState:
        """What inference needs of the state. With `averaged`, it has the evaluation weights."""
        if self._borrowed is not None:
            return self._borrowed
        state = self.state
        params = self.evaluation_params(state) if averaged else state.params
        return self.trainable.for_evaluation(state, jax.tree.map(typed_like, state.params, params))

    @contextlib.contextmanager
    def evaluating(self, weights: Mapping[str, Any], extra: Mapping[str, Any]) -> Iterator[None]:
        """In this context, inference uses these arrays in place of the live ones."""
        state = self.with_values(self.inference_state(False), weights, "params", "model_state")
        if missing := sorted(named(state.extra).keys() - extra.keys()):
            logger.warning("The weights lack the extra state %s, so the live one is used.", missing)
        outer, self._borrowed = self._borrowed, self.with_values(state, extra, "extra")
        try:
            yield
        finally:
            self._borrowed = outer

    def assign_params(self, params: Params) -> None:
        old, new = named(self.state.params), named(params)
        if old.keys() != new.keys():
            raise ValueError(
                f"The assigned params lack {sorted(old.keys() - new.keys())} and add "
                f"{sorted(new.keys() - old.keys())}. Change trainer.params and assign all of it."
            )
        for name, value in new.items():
            if np.shape(value) != old[name].shape:
                raise ValueError(
                    f"The parameter {name!r} is {describe(old[name])}, but the assigned value "
                    f"has shape {list(np.shape(value))}."
                )
        same = self.equal_constants(new)
        self._set_params({name: value for name, value in new.items() if name not in same})

    def _set_params(self, values: Mapping[str, Any]) -> None:
        self.load(values, "params")

    def set_hyperparam(self, name: str, value: float) -> None:
        self.load({hyperparams.settable(self.state.opt_state, name).path: value}, "opt_state")
