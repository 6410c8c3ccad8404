"""A `StepModel` as a `Trainable`."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from .._util.trees import named
from ..model.networks.network import Pretrained, Wanted
from ..model.own_state import Arrays, Form, Roles
from ..model.state import Batch, TrainState, Tree
from ..model.step_model import StepModel
from ..parallel import transfer
from ..parallel.creation import Creation, Plan, abstract, place, placeholders
from ..parallel.layout import Layout
from ..step.evaluation import EvalStep, Job
from ..step.own_step import OwnEvaluation, OwnUpdater, take_step
from ..step.train_step import Updater
from .trainable import Trainable


class OwnSteps(Trainable):
    _roles: Roles

    def __init__(self, model: StepModel, layout: Layout, seed: int) -> None:
        super().__init__(layout, seed)
        self._model = model

    def create_state(self, creation: Creation, batch: Batch, pretrained: Pretrained) -> TrainState:
        """A source that has the rest of the state too, such as Adam's moments, supplies that."""
        inputs = placeholders(transfer.send(self.layout, batch))

        def with_rest(wanted: Wanted, rest: Arrays) -> Any:
            arrays = {**wanted.arrays, **rest}
            return pretrained(wanted._replace(arrays=arrays, optional=frozenset(rest)))

        changing = functools.partial(self._changing_numbers, inputs)
        return self._created(creation, changing, with_rest)

    def create_weights(self, creation: Creation, pretrained: Pretrained) -> TrainState:
        """Plans a state that is only to be evaluated."""
        return self._created(
            creation, lambda form, arrays: {}, lambda wanted, rest: pretrained(wanted)
        )

    def _created(
        self,
        creation: Creation,
        changing: Callable[[Form, Arrays], Arrays],
        load: Callable[[Wanted, Arrays], Any],
    ) -> TrainState:
        layout, given = self.layout, self._model._state

        def make(_: None) -> tuple[Tree, ...]:
            is_function = callable(given) and jax.tree_util.all_leaves([given])
            with layout.tracing():
                form = Form(state := given() if is_function else given)
                arrays = form.arrays(state)
                while more := changing(form, arrays):
                    arrays |= more
                    form.constants = {n: x for n, x in form.constants.items() if n not in more}
                self._roles = Roles(form, arrays, self._model._params)
            return self._roles.sorted(None, arrays)[1:4]

        plan = Plan(make, None)
        planned = TrainState(None, *plan.shapes)
        loaded = load(self.weights(planned), planned.opt_state)
        places = layout.for_params(planned.params, {}, {})
        params = jax.tree.map(abstract, planned.params, places)
        shardings = places, *(layout.shard_like_params(rest, params) for rest in plan.shapes[1:])
        step = place(np.int32(0), layout.replicated)
        return TrainState(step, *creation.add(plan, shardings, given=loaded))

    def _changing_numbers(self, inputs: Batch, form: Form, arrays: Arrays) -> Arrays:
        """A Python number stays one, as a dropout rate must, unless the step changes it."""
        found: Arrays = {}

        def step(arrays: Arrays, batch: Batch) -> tuple[None, None]:
            returned = take_step(self._model, self.seed, 0, form.state(arrays), batch)[0]
            found.update(form.changing_numbers(returned))
            return None, None

        if form.numbers():
            on_all = transfer.receiving(self.layout, self.layout.spread(step))
            jax.eval_shape(on_all, jax.tree.map(abstract, arrays), inputs)
        return found

    def updater(self) -> Updater:
        return OwnUpdater(self._model, self._roles, self.seed)

    def eval_step(self, job: Job) -> EvalStep:
        if (fn := job.fn or self._model._eval_step) is None:
            raise TypeError(
                "Validation and prediction need an eval_step: StepModel(state, train_step, "
                "eval_step), where eval_step(state, batch) returns the metrics."
            )
        return OwnEvaluation(fn, self._model._keyed, self._roles, job)

    def weights(self, state: TrainState) -> Wanted:
        arrays = {**named(state.params), **state.model_state}
        aliases = {path: name for path, name in self._roles.aliases.items() if path not in arrays}
        return Wanted(arrays, frozenset(), frozenset(), aliases, {})

    def users_state(self, state: TrainState) -> Any:
        return self._roles.form.state(self._roles.gathered(state))
