"""A `ModelDesc` as a `Trainable`: its weights, and its step with the config's options."""

from collections.abc import Callable, Collection, Mapping, Sequence
from functools import partial
from operator import attrgetter
from typing import Any, Protocol

import jax
import jax.numpy as jnp
import numpy as np
from optax import contrib

from .._util.classes import overrides
from .._util.text import some
from .._util.trees import (
    describe,
    matching,
    named,
    nodes_of,
    partition,
    typed_like,
    with_named,
)
from ..dataflow.core.batches import size_of
from ..model.desc import ModelDesc
from ..model.inputs import check_inputs, numeric_part
from ..model.networks import network_of
from ..model.networks.batch_norm import held_layers
from ..model.networks.network import Pretrained, Wanted, check_like_params
from ..model.precision import PRECISIONS, at_least_float32
from ..model.state import (
    Batch,
    Params,
    TrainState,
    Treatment,
    Tree,
    merge_constants,
    split_constants,
    unwrap_extra,
)
from ..parallel import transfer
from ..parallel.creation import Creation, Plan, place, placeholders
from ..parallel.layout import Layout
from ..parallel.processes import to_host
from ..step.evaluation import EvalStep, Job, ModelEvaluation
from ..step.gradients import Gradients
from ..step.optimizers import hyperparams
from ..step.optimizers.optimizers import Optimizers
from ..step.train_step import INIT, key_for
from ..step.update import FIRST_LOSS_SCALE, ModelUpdater, first_average
from .trainable import Trainable


class StepOptions(Protocol):
    """The fields of a `TrainConfig` that shape the state and the step of a `ModelDesc`."""

    seed: int
    freeze: str | Sequence[str]
    freeze_batch_norm: bool | str | Sequence[str]
    ema_decay: float | None
    accumulate: Any  # a count, where the config has "auto" too
    precision: str
    remat: bool | Callable[..., Any]
    log_grad_norm: bool


class DescribedWeights(Trainable):
    """The half that prediction needs too. `dtype` is the 16-bit type to compute in, if any.

    Attributes:
        may_lack_extra: Whether inference may take an array of the extra state from `init_extra`.
    """

    def __init__(self, model: ModelDesc, layout: Layout, seed: int, dtype: Any = None) -> None:
        super().__init__(layout, seed)
        self.model, self.network = model, network_of(model, dtype, seed)
        self.may_lack_extra: Callable[[str], bool] = lambda name: False

    def create_weights(
        self,
        creation: Creation,
        batch: Batch,
        pretrained: Pretrained,
        training: bool,
        freeze: str | Sequence[str] = (),
    ) -> TrainState:
        """Plans the weights. A Linen module is initialised by running `forward`.

        Those that `pretrained` offers are loaded one at a time, and never drawn at random first.
        If the network `widens`, the parameters that are not frozen become float32. Frozen are those
        that `freeze` matches, those that the network marks, and integers.
        """
        layout, network = self.layout, self.network

        def init(inputs: Batch) -> Tree:
            with layout.tracing():
                key = key_for(self.seed, INIT)
                return network.init(
                    self.model.forward, transfer.received(layout, inputs), key, training
                )

        plan = Plan(
            init, transfer.send(layout, batch) if layout.share.parts > 1 else numeric_part(batch)
        )
        params, model_state = plan.shapes
        arrays = named(params)
        matched = matching("freeze", freeze, list(arrays))
        integers = {n for n, x in arrays.items() if not jnp.issubdtype(x.dtype, jnp.inexact)}
        self.treatment = Treatment(untrained=network.fixed | matched | integers)
        loaded = pretrained(self.weights(TrainState(None, params, model_state)))
        # Any other integer array may be used as a constant, such as a list of sizes.
        quantised = {name for name in matched if arrays[name].dtype.itemsize == 1}
        constants = {name for name in network.optional - quantised if name not in loaded}
        network.leave_out(constants)
        self.treatment = Treatment(untrained=self.treatment.untrained - constants)
        trained = arrays.keys() - self.treatment.untrained if network.widens else ()
        params = with_named(params, {name: _widened(arrays[name]) for name in trained})
        params = partition(params, constants)[0]
        places = (
            layout.for_params(params, network.layers, network.annotations),
            layout.shard_like_params(model_state, {}),
        )
        params, model_state = creation.add(plan, places, (params, model_state), loaded)
        self.optional, self.origins = network.optional, network.origins
        return TrainState(place(np.int32(0), layout.replicated), params, model_state)

    def weights(self, state: TrainState) -> Wanted:
        arrays, network = {**named(state.params), **named(state.model_state)}, self.network
        optional = network.optional.intersection(arrays)
        return Wanted(arrays, optional, self.treatment.untrained, network.aliases, network.layers)

    def module(self, state: TrainState) -> Any:
        return self.network.module(*jax.tree.map(to_host, (state.params, state.model_state)))

    def check_inputs(self, batch: Batch, allow_missing: bool = False) -> None:
        check_inputs(self.model, batch, allow_missing)

    def eval_step(self, job: Job) -> EvalStep:
        return ModelEvaluation(self.network, self._extra_for, job)

    def _extra_for(self, state: TrainState, batch: Batch) -> Tree:
        """The extra state for inference. `PerExample` arrays start afresh for each batch."""
        fresh, per_example = unwrap_extra(self.model.init_extra(state.params, batch))
        kept = {name: x for name, x in named(state.extra).items() if name not in per_example}
        missing = sorted(named(fresh).keys() - per_example - kept.keys())
        if missing := [name for name in missing if not self.may_lack_extra(name)]:
            raise ValueError(
                f"The model reads ctx.extra, but its weights came without the extra state "
                f"{some(missing)}. Restore from a checkpoint, or from a file that export_weights "
                'wrote with it. To do without its trained values, pass ignore="^extra_state/" to '
                "ParamRestore."
            )
        return jax.tree.map(typed_like, jax.tree.map(jnp.asarray, fresh), with_named(fresh, kept))


class Described(DescribedWeights):
    """A model with its optimizer and the config's options."""

    optimizers: Optimizers

    def __init__(self, model: ModelDesc, layout: Layout, options: StepOptions) -> None:
        super().__init__(model, layout, int(options.seed), PRECISIONS[options.precision])
        self._options = options

    def create_state(self, creation: Creation, batch: Batch, pretrained: Pretrained) -> TrainState:
        model, options = self.model, self._options
        state = self.create_weights(creation, batch, pretrained, True, options.freeze)
        self._creation, self._optimizer = creation, model.optimizer()
        inputs = transfer.send(self.layout, batch)
        self._example = placeholders(inputs)
        self.optimizers = self.optimizers_for(state.params, self.treatment.untrained)
        state = self._with_training_state(state, inputs, size_of(batch))
        self._is_schedule_free = bool(nodes_of(state.opt_state, contrib.ScheduleFreeState))
        state = self.prepare_step(state, self.treatment.untrained, {})
        if options.freeze_batch_norm and not self.network.held:
            raise ValueError(
                "freeze_batch_norm=True holds no layer, since no BatchNorm has all its parameters "
                'frozen. Add them to freeze, name the layers as in freeze_batch_norm="^backbone/", '
                "or leave it out."
            )
        if self._is_schedule_free:  # which refuses an optimizer whose weights cannot be evaluated
            whole = merge_constants(*split_constants(state, self.treatment.constant))
            jax.eval_shape(self.evaluation_params, placeholders(whole))
        return state

    def weights(self, state: TrainState) -> Wanted:
        """The statistics that `freeze_batch_norm` holds are frozen too."""
        wanted, params = super().weights(state), list(named(state.params))
        layers = held_layers(self._options.freeze_batch_norm, self.network, params, wanted.frozen)
        held = {
            name
            for name in named(state.model_state)
            if name.removeprefix("batch_stats/").rpartition(self.network.separator)[0] in layers
        }
        return wanted._replace(frozen=wanted.frozen | held)

    def optimizers_for(self, params: Params, untrained: Collection[str]) -> Optimizers:
        return Optimizers(self._optimizer, params, untrained)

    def like_params(self, fn: Callable[[Params], Tree], params: Params) -> Tree:
        """Creates `fn(params)`, split as the parameters are."""
        return self._creation.of(fn, params, lambda x: self.layout.shard_like_params(x, params))

    def _with_training_state(self, state: TrainState, inputs: Batch, size: int) -> TrainState:
        """Adds the optimizer's state, the loss scale and the extra state."""
        layout, params = self.layout, state.params

        def create(arguments: tuple[Params, Batch]) -> dict[str, Tree]:
            params, batch = arguments[0], transfer.received(layout, arguments[1])
            with layout.tracing():
                extra, marked = unwrap_extra(self.model.init_extra(params, batch))
            self.treatment = self.treatment._replace(per_example=marked)
            return {
                "opt_state": self.optimizers.init(params),
                "loss_scale": FIRST_LOSS_SCALE if self._options.precision == "fp16" else None,
                "extra": jax.tree.map(jnp.copy, extra),  # it may hold the parameters themselves
            }

        def shardings(shapes: dict[str, Tree]) -> dict[str, Tree]:
            for name, array in named(shapes["extra"]).items():
                if name in self.treatment.per_example and array.shape[:1] != (size,):
                    raise ValueError(
                        f"The PerExample state {name!r} is {describe(array)}, but its first axis "
                        f"must have the batch's size, {size}."
                    )
            found: dict[str, Tree] = layout.shard_like_params(shapes, params)
            rows = dict.fromkeys(
                self.treatment.per_example,
                layout.replicated if size % layout.slices else layout.split,
            )
            return {**found, "extra": with_named(found["extra"], rows)}

        state = state._replace(**self._creation.of(create, (params, inputs), shardings))
        hyperparams.check_precision(state.opt_state)
        return state

    def prepare_step(
        self, state: TrainState, untrained: frozenset[str], averages: Mapping[str, Any]
    ) -> TrainState:
        """Sets the `treatment`, and gives the state the form that its step needs.

        A parameter's moving average starts at its value, unless `averages` has one for it.
        """
        network, held = self.network, self._options.freeze_batch_norm
        network.frozen = untrained
        network.held = held_layers(held, network, list(named(state.params)), untrained)
        self.treatment = self.treatment._replace(untrained=untrained, constant=untrained)
        if untrained and overrides(self.model, "train_step", ModelDesc):
            with self.layout.tracing():
                batch = jax.eval_shape(partial(transfer.received, self.layout), self._example)
                written = self.updater().written_params(self.layout.spread, state, batch)
            self.treatment = self.treatment._replace(constant=untrained - written)
            if network.widens:  # they are updated after all, so they need the precision
                narrow = {name: named(state.params)[name] for name in untrained & written}
                widen = partial(jax.tree.map, at_least_float32)
                shardings = jax.tree.map(attrgetter("sharding"), narrow)
                wide = self._creation.of(widen, narrow, lambda _: shardings)
                state = state._replace(params=with_named(state.params, wide))
        if self._options.ema_decay is not None:
            changing = partition(state.params, self.treatment.constant)[0]
            new = self.like_params(first_average, partition(changing, averages)[0])
            state = state._replace(average=with_named(changing, {**named(new), **averages}))
        return state

    def updater(self) -> ModelUpdater:
        layout, options = self.layout, self._options
        gradients = Gradients(
            network=self.network,
            accumulate=options.accumulate,
            remat=options.remat,
            on_cpu=layout.devices[0].platform == "cpu",
            constant=self.treatment.constant,
            per_example=self.treatment.per_example,
            replica_axes=layout.replica_axes,
            slices=1 if layout.shows_slices else layout.slices,
            by_device=layout.for_micro_batches(),
        )
        decay = options.ema_decay and float(options.ema_decay)
        return ModelUpdater(
            self.model, gradients, self.optimizers, self.seed, decay, options.log_grad_norm
        )

    def _extra_for(self, state: TrainState, batch: Batch) -> Tree:
        is_whole = state.extra is not None and not self.treatment.per_example
        return state.extra if is_whole else super()._extra_for(state, batch)

    def for_evaluation(self, state: TrainState, params: Params) -> TrainState:
        shared = partition(state.extra, self.treatment.per_example)[0]
        return TrainState(state.step, params, state.model_state, extra=shared)

    def evaluation_params(self, state: TrainState) -> Params:
        if not (self._is_schedule_free or overrides(self.model, "evaluation_params", ModelDesc)):
            # Reading the optimizer's state may cost an exchange between devices.
            state = TrainState(state.step, state.params, None, average=state.average)
        params = self.model.evaluation_params(state)
        check_like_params("evaluation_params returned", params, state.params)
        return with_named(state.params, named(params))


def _widened(like: Any) -> jax.ShapeDtypeStruct:
    wide: jax.ShapeDtypeStruct = jax.eval_shape(at_least_float32, like)
    return wide
