"""The training state on the devices: reading it and assigning to it."""

import math
from collections.abc import Mapping
from typing import Any, Protocol

import jax
import jax.numpy as jnp
import numpy as np

from .._util.trees import diff, named, with_named
from ..model.state import Params, TrainState, Treatment, Tree, merge_constants, split_constants
from ..step.optimizers import hyperparams
from ..step.train_step import StepResults
from .creation import Creation, place
from .processes import to_host

_ARRAYS_IN_FLIGHT = 16  # with 64, JAX 0.10 deadlocks in CPU collectives


class SavedArrays(Protocol):
    """What a `LiveState` needs of a checkpoint."""

    def shapes(self, part: str) -> Mapping[str, Any]: ...

    def load_into(
        self, tree: Tree, part: str, sources: Mapping[str, str] | None = None, cast: bool = True
    ) -> tuple[Tree, list[str]]: ...


class LiveState:
    """Holds the state, with the constant parameters apart. It has placeholders until `allocate`.

    Attributes:
        donated: What a step takes and returns. Each step reuses its memory.
        constants: The parameters that a step only reads, or None.
        revision: Grows whenever the state changes.
        readable_step: The last step whose metrics this process can read without the others.
    """

    donated: TrainState
    constants: Params

    def __init__(self, planned: TrainState, treatment: Treatment, creation: Creation) -> None:
        self.revision, self.readable_step = 0, math.inf
        self._creation = creation
        self._whole: TrainState | None = None
        self.replace(planned, treatment)

    def allocate(self) -> None:
        self.state = self._creation.allocate(self.state)

    def release(self) -> None:
        """Frees the arrays for good. The constants may be the user's own, and are only let go."""
        for array in jax.tree.leaves(self.donated):
            array.delete()
        self.constants = None
        self._changed()

    def replace(self, state: TrainState, treatment: Treatment) -> None:
        """Takes a state of another form, for another step."""
        self.treatment = treatment
        self.state = state

    @property
    def state(self) -> TrainState:
        if self._whole is None:
            self._whole = merge_constants(self.donated, self.constants)
        return self._whole

    @state.setter
    def state(self, state: TrainState) -> None:
        self.donated, self.constants = split_constants(state, self.treatment.constant)
        self._changed()

    def _changed(self) -> None:
        self._whole = None
        self.revision += 1

    def stepped(self, new: TrainState, results: StepResults, rows: slice, step: int) -> StepResults:
        """Takes what a call after `step` has returned, of whose results it filled `rows`."""
        self.donated = new
        self._changed()
        return results

    def share_metrics(self) -> None:
        """Brings `readable_step` up to date. All processes must call it."""

    def without_constants(self, part: str) -> Tree:
        """One field of the state, with None for each constant parameter."""
        return getattr(self.donated, part)

    def stored(self, part: str) -> Tree:
        """One field of the state, as it is loaded. A constant has no average of its own."""
        return self.without_constants(part) if part == "average" else getattr(self.state, part)

    def assign(self, part: str, values: Mapping[str, Any]) -> None:
        """Copies `values` into the arrays of those names, in one field of the state."""
        self.state = self.state._replace(**{part: with_values(getattr(self.state, part), values)})

    def load(
        self,
        saved: SavedArrays,
        part: str,
        sources: Mapping[str, str] | None = None,
        cast: bool = True,
    ) -> list[str]:
        """Loads one field of the state, as `Checkpoint.load_into` does. Returns the names."""
        tree, names = saved.load_into(self.stored(part), part, sources, cast)
        if names:
            self.state = self.state._replace(**{part: tree})
        return names

    def assign_params(self, params: Params) -> None:
        new = named(params)
        for name, wanted, found in diff(named(self.state.params), new):
            raise ValueError(
                f"The parameter {name!r} is {wanted}, but in the assigned params it is {found}. "
                "Change trainer.params, keep its shapes, and assign all of it."
            )
        same = self.equal_constants(new)
        self._set_params({name: value for name, value in new.items() if name not in same})

    def _set_params(self, values: Mapping[str, Any]) -> None:
        self.assign("params", values)

    def equal_constants(self, arrays: Mapping[str, Any]) -> dict[str, Any]:
        """The constant parameters that have the same values as the `arrays` of their names.

        Using them in place of those arrays spares a checkpoint from writing them again.
        """
        return {
            name: own
            for name, own in named(self.constants).items()
            if own is arrays[name] or np.array_equal(to_host(own), to_host(arrays[name]))
        }

    @property
    def local_opt_state(self) -> Tree:
        """The optimizer's state, for its hyperparameters. One process may read it alone."""
        return self.state.opt_state

    def set_hyperparam(self, name: str, value: float) -> None:
        self.assign("opt_state", {hyperparams.settable(self.local_opt_state, name).path: value})

    def hidden_arrays(self, state: TrainState) -> dict[str, Any]:
        """What a resume needs that `state`, which was read at this step, does not show."""
        return {}

    def resume_hidden(self, saved: SavedArrays) -> None:
        """Loads the `hidden_arrays`. The state itself must have been loaded."""

    def inherit_hidden(self, saved: SavedArrays) -> None:
        """Loads those of another run's `hidden_arrays` that a new run can use."""

    def beside_the_step(self) -> dict[str, Tree]:
        """The arrays that training needs and that the step does not take, by what they are."""
        return {}


def with_values(tree: Tree, values: Mapping[str, Any]) -> Tree:
    """`tree` with copies of `values` in the arrays of those names. Dtypes and shardings stay."""
    like = named(tree)
    names = [name for name in values if name in like]
    return with_named(tree, {n: place(values[n], like[n].sharding, like[n].dtype) for n in names})


def is_finite(state: TrainState) -> bool:
    """True if no array has NaN, and no parameter infinity.

    Outside the parameters, infinity may be meant: the best loss so far starts as that.

    A model has few distinct shapes, so a call for each array compiles far less than one for all.
    """
    others = state.model_state, state.opt_state, state.extra
    # Times zero, infinity is NaN, and no finite weight can overflow the sum.
    scaled = [(x, 0.0) for x in jax.tree.leaves(state.params)]
    scaled += [(x, 1.0) for x in jax.tree.leaves(others)]
    floats = [(x, scale) for x, scale in scaled if jnp.issubdtype(x.dtype, jnp.inexact)]
    for start in range(0, len(floats), _ARRAYS_IN_FLIGHT):
        totals = [_total(*pair) for pair in floats[start : start + _ARRAYS_IN_FLIGHT]]
        if np.isnan(jax.device_get(totals)).any():
            return False
    return True


@jax.jit
def _total(array: jax.Array, scale: float) -> jax.Array:
    """A sum carries NaN, and is several times quicker than testing each entry."""
    return jnp.abs(array * scale).sum(dtype=jnp.float32)
