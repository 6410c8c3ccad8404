"""One training step as it is compiled: an update that is not looked into, and its observers."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from .._util.trees import combine
from ..model.context import Step
from ..model.state import Batch, Params, TrainState, Tree, merge_constants, merge_rows, split_rows
from ..model.unusable import Unusable
from .parts import Spread, joining, only_arrays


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


INIT, TRAINING, EVALUATION = range(3)


def key_for(seed: Any, use: Any, *counters: Any) -> jax.Array:
    key = jax.random.key(seed)
    for counter in (use, *counters):
        key = jax.random.fold_in(key, counter)
    return key


class Observer(NamedTuple):
    """The traced half of a `StepCallback`."""

    every: int
    inside_step: Callable[[Step], Tree]


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class StepResults:
    """What a call to the devices hands back besides the state. Each array has a row per step.

    The metrics share one array, so that they cost one buffer and one transfer.
    """

    metrics: jax.Array
    observed: dict[str, Tree]  # what each `inside_step` returned, by its callback's key
    names: tuple[str, ...] = field(metadata={"static": True})


class Update(NamedTuple):
    """What an update has made. It is the same on all devices that share the weights."""

    state: TrainState  # without the constant parameters
    means: dict[str, Any]
    settings: dict[str, Any]  # the hyperparameters and the loss scale, to log
    grads: Params  # if the step is observed
    fractions: dict[str, Any]  # under local steps, the `losses.fractions` of some means
    is_kept: Any  # False if fp16 has overflowed, and the weights are as they were


class Seen(NamedTuple):
    """What observers may see of the examples that an update was given."""

    outputs: Tree = None
    values: Mapping[str, Any] = {}


class Updater:
    """Takes a state one step on. A `ModelDesc` makes one, and so does a `StepModel`.

    Attributes:
        per_example: The paths of the extra state's arrays that are split as the batch is.
        reads_step: Whether `finish` is needed.
    """

    per_example: Collection[str] = frozenset()
    reads_step = False

    def __call__(self, state: TrainState, batch: Batch, observed: bool) -> tuple[Update, Seen]:
        """Runs with the axis "batch" bound, on the whole batch or on one device's slice."""
        raise NotImplementedError

    def finish(self, update: Update, step: Step) -> TrainState:
        """The next state, given the step as its observers see it."""
        return update.state


@dataclass(frozen=True, eq=False)
class TrainStep:
    """The function that is compiled. `spread` is the layout's."""

    updater: Updater
    spread: Spread

    def __call__(
        self, state: TrainState, constants: Params, batch: Batch, observers: Mapping[str, Observer]
    ) -> tuple[TrainState, StepResults]:
        update, observed = self.run(state, constants, batch, observers)
        return update.state, step_results(update, observed)

    def run(
        self, state: TrainState, constants: Params, batch: Batch, observers: Mapping[str, Observer]
    ) -> tuple[Update, dict[str, Tree]]:
        """Returns the step's update, and what each observer has made of it."""
        updater, old = self.updater, merge_constants(state, constants)
        observed = bool(observers) or updater.reads_step

        def on_device(shared: TrainState, sliced: tuple[Batch, Tree]) -> tuple[Update, Tree]:
            batch, rows = sliced
            update, seen = updater(merge_rows(shared, rows), batch, observed)
            new, rows = split_rows(update.state, updater.per_example)
            return update._replace(state=new), (rows, seen)

        shared, rows = split_rows(old, updater.per_example)
        update, (rows, seen) = joining(self.spread, on_device)(shared, (batch, rows))
        update = update._replace(state=merge_rows(update.state, rows))
        if not observed:
            return update, {}
        step = finished(update, seen, old.params, constants, batch)
        return update._replace(state=updater.finish(update, step)), observe(step, observers)


def finished(
    update: Update, seen: Seen, old_params: Params, constants: Params, batch: Batch
) -> FinishedStep:
    return FinishedStep(
        global_step=update.state.step,
        batch=batch,
        params=combine(update.state.params, constants),
        values={**update.means, **seen.values},
        _old_params=old_params,
        _grads=update.grads,
        _outputs=seen.outputs,
    )


def step_results(update: Update, observed: dict[str, Tree]) -> StepResults:
    """One step's row of results."""
    means, metrics = update.means, {**update.settings, **update.means}
    names = tuple(sorted(metrics, key=lambda name: (name != "loss", name not in means, name)))
    row = jnp.stack([jnp.float32(metrics[name]) for name in names])
    results: StepResults = jax.tree.map(lambda x: x[None], StepResults(row, observed, names))
    return results


def observe(step: FinishedStep, observers: Mapping[str, Observer]) -> dict[str, Tree]:
    """Runs each `inside_step`. The caller has chosen a step at which at least one is due."""
    several_periods = len({observer.every for observer in observers.values()} - {1}) > 1

    def result_of(key: str, observer: Observer) -> Tree:
        def run() -> Tree:
            return _checked_result(key, observer.inside_step(step))

        if observer.every == 1 or not several_periods:
            return run()
        shapes = jax.eval_shape(run)
        due = step.global_step % observer.every == 0
        return jax.lax.cond(due, run, lambda: jax.tree.map(jnp.zeros_like, shapes))

    return {key: result_of(key, observer) for key, observer in observers.items()}


def _checked_result(key: str, result: Any) -> Tree:
    arrays = only_arrays(result)
    numeric = [
        x for x in jax.tree.leaves(arrays) if not jnp.issubdtype(x.dtype, jax.dtypes.prng_key)
    ]
    if len(numeric) != len(jax.tree.leaves(result)):
        raise TypeError(
            f"{key}.inside_step must return arrays of numbers, or dicts and tuples of them, but "
            f"it returned {result!r:.80}. Make text and other objects in after_step."
        )
    return arrays
