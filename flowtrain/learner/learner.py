"""A model's state on the devices, with the compiled step that updates it."""

import contextlib
import copy
import operator
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cache, partial
from typing import Protocol

import jax

from .._util.trees import named
from ..dataflow.core import batches
from ..model.inputs import numeric_part
from ..model.networks.network import Pretrained
from ..model.state import Batch, TrainState
from ..model.step_model import Model, StepModel
from ..parallel import processes, transfer
from ..parallel.creation import Creation, placeholders
from ..parallel.layout import Layout
from ..parallel.live_state import LiveState, is_finite
from ..step import fusing
from ..step.train_step import Observer, StepResults
from . import memory
from .compiled import CompiledStep
from .described import Described, StepOptions
from .own_steps import OwnSteps
from .trainable import Trainable

IN_FLIGHT = 4
"""The most calls that the host runs ahead. With 64, JAX 0.10 deadlocks in CPU collectives."""


class Settings(StepOptions, Protocol):
    """The fields of a `TrainConfig` that shape the state and the step."""

    model: Model
    steps_per_call: int | None
    deterministic: bool


class Learner:
    """Runs the step of a `Trainable`, which it knows nothing about.

    Attributes:
        settings: A copy of the config, which the `trainable` shares. Its `accumulate` is a count.
        live: The state.
        compiled: The step for the state's present form.
        metric_names: What each step logs.
        steps_per_call: The most steps in one call to the devices.
    """

    def __init__(
        self, settings: Settings, trainable: Trainable, live: LiveState, batch: Batch
    ) -> None:
        self.trainable, self.layout, self.live = trainable, trainable.layout, live
        self.batch_size, self.settings = batches.size_of(batch), settings
        self.parameter_count: int = sum(x.size for x in jax.tree.leaves(live.state.params))
        self._example = placeholders(transfer.send(self.layout, batch))
        self._observers: Mapping[str, Observer] = {}
        self._in_flight: deque[jax.Array] = deque()
        self._largest: dict[str, tuple[int, ...]] | None = None
        self.plan_step(settings.accumulate)
        self.metric_names: tuple[str, ...] = self.compiled.traced.out_info[1].names

    @property
    def state(self) -> TrainState:
        return self.live.state

    def plan_step(self, accumulate: int) -> None:
        """Builds the step with so many micro-batches, and chooses the steps in a call for it."""
        self.settings.accumulate = accumulate
        observers, self._observers = self._observers, {}
        self.build_step()
        jaxpr, platform = self.compiled.traced.jaxpr.jaxpr, self.layout.devices[0].platform
        self.steps_per_call: int = self.settings.steps_per_call or fusing.automatic_steps(
            jaxpr, self._example, platform
        )
        if not jax.tree.leaves(self._example):  # there is nothing to stack
            self.steps_per_call = 1
        self.observe(observers)

    def build_step(self) -> None:
        step = self.layout.train_step(self.trainable.updater())
        example = placeholders((self.live.donated, self.live.constants, self._example))
        self.compiled = CompiledStep(step, self.layout, self._observers, example)

    def observe(self, observers: Mapping[str, Observer]) -> None:
        """Gives the step the traced half of each `StepCallback`, unless it has them already."""
        self._observers = observers
        if observers != self.compiled.observers:
            self.build_step()
            observed = self.compiled.traced.out_info[1].observed
            self.steps_per_call = fusing.steps_within_memory(
                self.steps_per_call, observed, self.compiled.every
            )

    def refuse_larger_than(self, batch: Batch) -> None:
        """For a count of micro-batches that is known to fit only up to this batch's shapes."""
        self._largest = _shapes(batch)

    def put_batches(self, loaded: Sequence[Batch]) -> Batch:
        """Sends up to `steps_per_call` batches of one shape to the devices, for `update`."""
        self.layout.check_batch(loaded[0], self.settings.accumulate)
        if self._largest is not None:
            _check_no_larger(_shapes(loaded[0]), self._largest)
        has_rows = self.live.treatment.per_example
        if has_rows and (size := batches.size_of(loaded[0])) != self.batch_size:
            raise ValueError(
                f"A batch has {size} examples, but the model's PerExample state has rows for "
                f"{self.batch_size}. Make all training batches the same size."
            )
        if self.steps_per_call == 1:
            return transfer.send(self.layout, loaded[0])
        return transfer.send_stack(self.layout, loaded, self.steps_per_call)

    def update(self, sent: Batch, start: int, stop: int, global_step: int) -> StepResults:
        """Starts the steps that follow `global_step`, on the batches from `start` up to `stop`.

        It does not wait for them, but only for the call that is `IN_FLIGHT` calls back.
        """
        arguments = self.live.donated, self.live.constants, sent
        if self.steps_per_call > 1:
            new, results = self.compiled.several(*arguments, start, stop)
        else:
            new, results = self.compiled.one(*arguments, global_step)
        self._in_flight.append(results.metrics)
        results = self.live.stepped(new, results, slice(start, stop), global_step)
        if len(self._in_flight) > IN_FLIGHT:
            self._in_flight.popleft().block_until_ready()
        return results

    def flop_counter(self, sent: Batch) -> Callable[[], float]:
        """A function that counts the operations in one step on what `put_batches` returned."""
        first = int(self.steps_per_call > 1)
        batch = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape[first:], x.dtype), sent)
        return cache(partial(self.compiled.flops, batch))

    def is_finite(self) -> bool:
        """True if the state is fit to be saved."""
        return is_finite(self.live.donated)

    def check_replicas(self) -> None:
        """Refuses a state on which devices that run the step apart have come to disagree."""
        self.layout.check_replicas(self.live.donated)

    def explaining_out_of_memory(self) -> contextlib.AbstractContextManager[None]:
        """Adds to an out-of-memory error what holds the memory."""
        return memory.explaining(
            lambda: memory.explanation(self.compiled, (self.live.donated, self.live.constants))
        )


def _shapes(batch: Batch) -> dict[str, tuple[int, ...]]:
    return {name: x.shape for name, x in named(numeric_part(batch)).items()}


def _check_no_larger(
    shapes: Mapping[str, tuple[int, ...]], largest: Mapping[str, tuple[int, ...]]
) -> None:
    for name, shape in shapes.items():
        if any(map(operator.gt, shape, largest.get(name, shape))):
            raise ValueError(
                f'accumulate="auto" has made room for batches whose {name or "array"} is at most '
                f"{largest[name]}, but one has {shape}. Declare the shapes, by batching with one "
                "BucketByLength or PaddedBatchData, or set accumulate to a number."
            )


def plan_learner(
    settings: Settings, layout: Layout, batch: Batch, pretrained: Pretrained, is_dry: bool
) -> Learner:
    """Traces the state and the step from shapes, which finds most mistakes. It allocates nothing.

    Args:
        settings: The run's config.
        layout: Where the arrays will lie.
        batch: The first batch, which gives the shapes.
        pretrained: Chooses the weights to load in place of the initial ones.
        is_dry: Whether the arrays will never be made.
    """
    settings = copy.copy(settings)  # the step may be built again after the config is edited
    layout.check_batch(batch, settings.accumulate)
    layout = layout.deterministic() if settings.deterministic else layout
    creation = Creation(layout.jit, is_dry)
    with _noting_lengths(batch):
        trainable = _trainable(settings, layout)
        trainable.check_inputs(batch)
        planned = trainable.create_state(creation, batch, pretrained)
        live = layout.hold(planned, trainable.treatment, creation)
        return Learner(settings, trainable, live, batch)


def create_learner(
    settings: Settings, layout: Layout, batch: Batch, pretrained: Pretrained, compile_ahead: bool
) -> Learner:
    """Plans a learner and allocates its state. With `compile_ahead`, XLA compiles meanwhile."""
    learner = plan_learner(settings, layout, batch, pretrained, is_dry=False)
    # Several processes tune a GPU's kernels together, so they must compile in one order.
    if compile_ahead and learner.steps_per_call == 1 and processes.is_alone():
        learner.compiled.compile_ahead()
    with learner.explaining_out_of_memory():
        learner.live.allocate()
    return learner


def _trainable(settings: Settings, layout: Layout) -> Trainable:
    if not isinstance(settings.model, StepModel):
        return Described(settings.model, layout, settings)
    if layout.replica_axes:
        raise TypeError(
            "A StepModel cannot take local steps, since flowtrain cannot tell which of its state "
            "to average. Use SyncMultiDeviceTrainer, or describe the model with a ModelDesc."
        )
    return OwnSteps(settings.model, layout, int(settings.seed))


@contextlib.contextmanager
def _noting_lengths(batch: Batch) -> Iterator[None]:
    """One example looks like a batch whose fields differ in length, until the model fails on it."""
    try:
        yield
    except Exception as error:
        if batches.fields_of(batch) and not batches.has_rows(batch):
            error.add_note(
                f"The first batch has the lengths {batches.describe_lengths(batch)}. If the "
                "dataflow gives single examples, wrap it: BatchData(ds, batch_size)."
            )
        raise
