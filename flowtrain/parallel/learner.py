"""The training state on the devices, and the compiled step that updates it."""

import contextlib
import dataclasses
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp
import numpy as np

from .._util.classes import overrides
from .._util.log import logger
from .._util.trees import (
    combine,
    compile_patterns,
    describe,
    matching,
    named,
    partition,
    typed_like,
    with_named,
)
from ..dataflow.core import datapoints
from ..model.desc import ModelDesc
from ..model.held_stats import held_layers
from ..model.inputs import check_inputs
from ..model.networks import check_like_params
from ..model.precision import PRECISIONS, at_least_float32
from ..model.state import Batch, Params, TrainState, Tree, split_rows, unwrap_extra
from ..model.wanted import Pretrained
from ..step import ema, fusing, hyperparams, late_starts, loss_scale, splitting
from ..step.frozen import merge_frozen, split_frozen
from ..step.gradients import Gradients
from ..step.optimizers import Optimizers, unrestricted_path
from ..step.update import Observer, StepResults, TrainStep
from .compiled import CompiledStep
from .creation import Plan
from .layout import Layout, Replicas
from .live_model import LiveModel
from .processes import to_host

IN_FLIGHT = 4
"""The most calls that the host runs ahead. With 64, JAX 0.10 deadlocks in CPU collectives."""


class Settings(Protocol):
    """The fields of a `TrainConfig` that shape the state and the step."""

    model: ModelDesc
    seed: int
    freeze: str | Sequence[str]
    freeze_batch_norm: bool | str | Sequence[str]
    ema_decay: float | None
    accumulate: int
    precision: str
    remat: bool | Callable[..., Any]
    log_grad_norm: bool
    steps_per_call: int | None


class _StepSettings(NamedTuple):
    """What is needed to build the step again."""

    optimizer: Any
    remat: bool | Callable[..., Any]
    log_grad_norm: bool


class Learner(LiveModel):
    """A model that can also take training steps.

    Args:
        settings: The run's config.
        layout: Where the arrays lie.
        batch: The first batch, which gives the shapes.
        pretrained: Chooses the weights to load in place of the initial ones.

    Attributes:
        revision: Grows whenever the state changes.
        donated: The state without the constant parameters. Each step reuses its memory.
        every: The period of each observer, by its callback's key.
        frozen_at_first: What `frozen` was before anything was unfrozen.
        split_losses: The minimised values whose gradient depends on how the batch is split.
        constant: The frozen parameters that the step takes as read-only arguments. That is all of
            them, unless a custom `train_step` writes to some.
    """

    revision = 0
    _merged: TrainState | None = None
    _borrowed: TrainState | None = None
    constant: frozenset[str] = frozenset()

    def __init__(
        self,
        settings: Settings,
        layout: Layout,
        batch: Batch,
        pretrained: Pretrained,
    ) -> None:
        model, self.accumulate = settings.model, settings.accumulate
        self.batch_size, self.precision = datapoints.batch_size(batch), settings.precision
        self.ema_decay = settings.ema_decay and float(settings.ema_decay)
        layout.check_divides(self.batch_size, self.accumulate)
        check_inputs(model, batch)
        seed, dtype = int(settings.seed), PRECISIONS[self.precision]
        forward, freeze = model.forward, settings.freeze
        super().__init__(model, layout, seed, batch, forward, pretrained, True, dtype, freeze)
        self._settings = _StepSettings(model.optimizer(), settings.remat, settings.log_grad_norm)
        self.freeze_batch_norm = settings.freeze_batch_norm
        self.frozen_at_first, self._recomputed = self.frozen, frozenset[str]()
        self._own_dtypes = {n: x.dtype for n, x in named(self.state.params).items()}
        self._observers: Mapping[str, Observer] = {}
        inputs = layout.put_batch(batch)
        self._example = jax.tree.map(
            lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=x.sharding), inputs
        )
        self._optimizers = Optimizers(self._settings.optimizer, self.state.params, self.frozen)
        self._add_training_state(inputs)
        self._build_step(self.state, {})
        if self.freeze_batch_norm and not self.network.held:
            logger.warning("freeze_batch_norm holds no layer: none has all its parameters frozen.")
        split = self._check_split(inputs)
        if split.recomputed:
            self._recomputed = split.recomputed
            self._compile()
        self.whole_values, self.split_losses = split.not_means, split.losses
        traced = self._compiled.traced
        self.metric_names: tuple[str, ...] = traced.out_info[1].names
        self.steps_per_call = settings.steps_per_call or fusing.automatic_steps(
            traced.jaxpr.jaxpr, inputs, layout.devices[0].platform
        )
        self._in_flight: deque[jax.Array] = deque()

    @property
    def state(self) -> TrainState:
        if self._merged is None:
            self._merged = merge_frozen(self.donated, self._constants)
        return self._merged

    @state.setter
    def state(self, state: TrainState) -> None:
        self.donated, self._constants = split_frozen(state, self.constant)
        self._merged = None
        self.revision += 1

    def _create(
        self, fn: Callable[[Any], Tree], arg: Any, shardings: Callable[[Tree], Tree]
    ) -> Any:
        plan = Plan(lambda arg: (fn(arg),), arg)
        return plan.create(self.layout, (shardings(plan.shapes[0]),))[0]

    def _create_like(self, fn: Callable[[Params], Tree], params: Params) -> Tree:
        return self._create(fn, params, lambda tree: self.layout.shard_like_params(tree, params))

    def _add_training_state(self, inputs: Batch) -> None:
        layout, params = self.layout, self.state.params

        def create(arguments: tuple[Params, Batch]) -> dict[str, Tree]:
            with layout.tracing():
                extra, self.per_example = unwrap_extra(self.model.init_extra(*arguments))
            return {
                "opt_state": self._optimizers.init(arguments[0]),
                "loss_scale": loss_scale.INITIAL if self.precision == "fp16" else None,
                "extra": jax.tree.map(jnp.copy, extra),  # it may hold the parameters themselves
            }

        def shardings(shapes: dict[str, Tree]) -> dict[str, Tree]:
            for name, array in named(shapes["extra"]).items():
                if name in self.per_example and array.shape[:1] != (self.batch_size,):
                    raise ValueError(
                        f"The PerExample state {name!r} is {describe(array)}, but its first axis "
                        f"must have the batch's size, {self.batch_size}."
                    )
            found: dict[str, Tree] = layout.shard_like_params(shapes, params)
            rows = dict.fromkeys(self.per_example, layout.split)
            return {**found, "extra": with_named(found["extra"], rows)}

        self.state = self.state._replace(**self._create(create, (params, inputs), shardings))
        hyperparams.check_precision(self.state.opt_state)

    def _build_step(self, state: TrainState, averages: Mapping[str, Any]) -> None:
        """Makes the step for what is frozen now, and takes `state` with its constants set apart.

        A parameter's moving average starts at its value, unless `averages` has one for it.
        """
        network = self.network
        network.frozen = self.frozen
        names = list(named(state.params))
        network.held = held_layers(self.freeze_batch_norm, network.layers, names, self.frozen)
        self._step, self.constant = self._step_with(self.frozen), self.frozen
        if self.frozen and overrides(self.model, "train_step", ModelDesc):
            with self.layout.tracing():
                self.constant -= self._step.written_params(state, self._example)
            self._step = self._step_with(self.constant)
            if network.dtype:  # they are updated after all, so they need the precision
                changing, constants = partition(state.params, self.constant)
                wide = jax.tree.map(at_least_float32, changing)
                state = state._replace(params=combine(wide, constants))
        if self.ema_decay is not None:
            changing = partition(state.params, self.constant)[0]
            new = self._create_like(ema.init, partition(changing, averages)[0])
            state = state._replace(average=with_named(changing, {**named(new), **averages}))
        self.state = state
        self._compile()

    def _step_with(self, constant: frozenset[str]) -> TrainStep:
        on_cpu, settings = self.layout.devices[0].platform == "cpu", self._settings
        gradients = Gradients(
            self.network, self.accumulate, settings.remat, on_cpu, constant, self.per_example
        )
        spread, log_norm = self.layout.spread, settings.log_grad_norm
        return TrainStep(
            self.model, gradients, self._optimizers, spread, self.seed, self.ema_decay, log_norm
        )

    def _compile(self) -> None:
        step = dataclasses.replace(self._step, whole_values=self._recomputed)
        example = self.donated, self._constants, self._example
        self._compiled = CompiledStep(step, self.layout, self._observers, example)
        self.every = self._compiled.every

    def constants(self) -> dict[str, Any]:
        """The parameters that no step changes, by name."""
        return named(self._constants)

    def unfreezable(self, patterns: str | Sequence[str]) -> frozenset[str]:
        """The frozen parameters that the patterns match, checked for being fit to train."""
        params = named(self.state.params)
        floats = {name for name, x in params.items() if jnp.issubdtype(x.dtype, jnp.inexact)}
        found: set[str] = set()
        for pattern in compile_patterns("unfreeze", patterns):
            matched = matching("unfreeze", pattern.pattern, list(params)) & floats
            if not matched & self.frozen_at_first:
                raise ValueError(
                    f"There is nothing to unfreeze for {pattern.pattern!r}: it matches no frozen "
                    "floating-point parameter. List it in the config's freeze too."
                )
            found |= matched
        Optimizers(self._settings.optimizer, self.state.params, self.frozen - found)
        return self.frozen & found

    def set_frozen(self, frozen: frozenset[str]) -> None:
        """Changes what is trained. The optimizer keeps its state for all that it trained before."""
        if frozen == self.frozen:
            return
        state, arrays = self.state, named(self.state.params)
        widen = self.frozen - frozen if self.network.dtype else ()
        retyped = {name: at_least_float32(arrays[name]) for name in widen}
        retyped |= {n: arrays[n].astype(self._own_dtypes[n]) for n in frozen - self.frozen}
        params = with_named(state.params, retyped)
        optimizers = Optimizers(self._settings.optimizer, params, frozen)
        fresh = self._create_like(optimizers.init, params)
        old = {unrestricted_path(path): x for path, x in named(state.opt_state).items()}
        kept = {
            path: typed_like(new, array)
            for path, new in named(fresh).items()
            if (array := old.get(unrestricted_path(path))) is not None and array.shape == new.shape
        }
        opt_state, optimizers.late_starts = late_starts.settle(
            with_named(fresh, kept), kept, self.late_starts
        )
        self.frozen, self._optimizers = frozen, optimizers
        self.inference.cache_clear()
        state = state._replace(params=params, opt_state=opt_state, average=None)
        self._build_step(state, named(self.donated.average))

    @property
    def late_starts(self) -> Mapping[str, int]:
        """For each parameter that joined its optimizer late, that optimizer's count at the time."""
        return self._optimizers.late_starts

    @late_starts.setter
    def late_starts(self, starts: Mapping[str, int]) -> None:
        if starts != self.late_starts:
            self._optimizers.late_starts = starts
            self._compile()

    def _check_split(self, inputs: Batch) -> splitting.Findings:
        parts = self.accumulate * (self.layout.slices if isinstance(self.layout, Replicas) else 1)
        shared, rows = split_rows(self.state, self.per_example)
        with self.layout.tracing():
            return splitting.examine(self._step.gradients, shared, (inputs, rows), parts)

    def observe(self, observers: Mapping[str, Observer]) -> None:
        """Adds the traced half of each `StepCallback` to the step, unless it has them already."""
        if observers and not self.every:
            self._observers = observers
            self._compile()
            observed = self._compiled.traced.out_info[1].observed
            self.steps_per_call = fusing.steps_within_memory(
                self.steps_per_call, observed, self.every
            )

    def put_batches(self, batches: Sequence[Batch]) -> Batch:
        """Sends up to `steps_per_call` batches of one shape to the devices, for `update`."""
        size = datapoints.batch_size(batches[0])
        self.layout.check_divides(size, self.accumulate)
        if self.per_example and size != self.batch_size:
            raise ValueError(
                f"A batch has {size} examples, but the model's PerExample state has rows for "
                f"{self.batch_size}. Make all training batches the same size."
            )
        if self.steps_per_call == 1:
            return self.layout.put_batch(batches[0])
        return self.layout.put_stack(batches, self.steps_per_call)

    def update(self, batches: Batch, start: int, stop: int, global_step: int) -> StepResults:
        """Starts the steps that follow `global_step`, on the batches from `start` up to `stop`.

        It does not wait for them, but only for the call that is `IN_FLIGHT` calls back.
        """
        arguments = self.donated, self._constants, batches
        if self.steps_per_call > 1:
            self.donated, results = self._compiled.several(*arguments, start, stop)
        else:
            self.donated, results = self._compiled.one(*arguments, global_step)
        self._merged = None
        self.revision += 1
        self._in_flight.append(results.metrics)
        if len(self._in_flight) > IN_FLIGHT:
            self._in_flight.popleft().block_until_ready()
        return results

    def is_finite(self) -> bool:
        """True if the state is fit to be saved."""
        return bool(_is_finite(self.donated))

    def evaluation_params(self, state: TrainState) -> Params:
        params = self.model.evaluation_params(state)
        check_like_params("evaluation_params returned", params, state.params)
        return with_named(state.params, named(params))

    def inference_state(self, averaged: bool) -> TrainState:
        """What inference needs of the state. With `averaged`, it has the evaluation weights."""
        if self._borrowed is not None:
            return self._borrowed
        state = self.state
        params = self.evaluation_params(state) if averaged else state.params
        params = jax.tree.map(typed_like, state.params, params)
        shared = split_rows(state, self.per_example)[0].extra
        return TrainState(state.step, params, state.model_state, extra=shared)

    @contextlib.contextmanager
    def evaluating(self, weights: Mapping[str, Any], extra: Mapping[str, Any]) -> Iterator[None]:
        """For a while, inference uses these arrays in place of the live ones of the same names."""
        state = self.with_values(self.inference_state(False), weights, "params", "model_state")
        if missing := sorted(named(state.extra).keys() - extra.keys()):
            logger.warning("The weights lack the extra state %s, so the live one is used.", missing)
        outer, self._borrowed = self._borrowed, self.with_values(state, extra, "extra")
        try:
            yield
        finally:
            self._borrowed = outer

    def _extra_for(self, state: TrainState, batch: Batch) -> Tree:
        return super()._extra_for(state, batch) if self.per_example else state.extra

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
        # A frozen weight that is replaced would have to be written again.
        same = [
            n for n in sorted(self.constant) if np.array_equal(to_host(old[n]), to_host(new[n]))
        ]
        self.load({name: value for name, value in new.items() if name not in same}, "params")

    def set_hyperparam(self, name: str, value: float) -> None:
        self.load({hyperparams.settable(self.state.opt_state, name).path: value}, "opt_state")


@jax.jit
def _is_finite(state: TrainState) -> jax.Array:
    def total(tree: Tree, fn: Callable[[jax.Array], jax.Array]) -> jax.Array:
        """A sum carries NaN, and is several times quicker than testing each entry."""
        floats = [x for x in jax.tree.leaves(tree) if jnp.issubdtype(x.dtype, jnp.inexact)]
        return jnp.asarray(sum(jnp.abs(fn(x)).sum(dtype=jnp.float32) for x in floats))

    # Times zero, infinity is NaN and no finite weight can overflow the sum. Outside the
    # parameters, infinity may be meant: the best loss so far starts as that.
    others = state.model_state, state.opt_state, state.extra
    return ~jnp.isnan(total(state.params, lambda x: x * 0) + total(others, lambda x: x))
