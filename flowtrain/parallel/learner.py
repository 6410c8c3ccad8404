"""Running the training step of a `Trainable`, which it knows nothing about."""

import contextlib
import math
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cache, partial
from typing import Protocol

import jax

from .._util.trees import named
from ..dataflow.core import batches
from ..model.state import Batch, Tree
from ..model.step_model import Model, StepModel
from ..model.wanted import Pretrained
from ..step import fusing
from ..step.train_step import Observer, StepResults
from . import memory, processes, transfer
from .compiled import CompiledStep
from .creation import Creation, placeholders
from .described import Described, StepOptions
from .layout import Layout
from .live_state import LiveState
from .own_steps import OwnSteps
from .trainable import Trainable

IN_FLIGHT = 4
"""The most calls that the host runs ahead. With 64, JAX 0.10 deadlocks in CPU collectives."""


class Settings(StepOptions, Protocol):
    """The fields of a `TrainConfig` that shape the state and the step."""

    model: Model
    steps_per_call: int | None


def _trainable(settings: Settings, layout: Layout) -> Trainable:
    if not isinstance(settings.model, StepModel):
        return Described(settings.model, layout, settings)
    if layout.replica_axes:
        raise TypeError(
            "A StepModel cannot take local steps, since flowtrain cannot tell which of its state "
            "to average. Use SyncMultiDeviceTrainer, or describe the model with a ModelDesc."
        )
    return OwnSteps(settings.model, layout, int(settings.seed))


class Learner(LiveState):
    """A training state, with the compiled step that updates it.

    Args:
        settings: The run's config.
        layout: Where the arrays lie.
        batch: The first batch, which gives the shapes.
        pretrained: Chooses the weights to load in place of the initial ones.
        is_dry: Traces the step and allocates nothing. The state then has only placeholders.
        compile_ahead: Has XLA compile the step while the state is created or loaded.

    Attributes:
        compiled: The step for what is frozen at present.
        every: The period of each observer, by its callback's key.
    """

    def __init__(
        self,
        settings: Settings,
        layout: Layout,
        batch: Batch,
        pretrained: Pretrained,
        is_dry: bool = False,
        compile_ahead: bool = False,
    ) -> None:
        self.batch_size, self._accumulate = batches.size_of(batch), settings.accumulate
        self._precision, self._has_remat = settings.precision, bool(settings.remat)
        self._observers: Mapping[str, Observer] = {}
        self._creation = Creation(layout, is_dry)
        layout.check_batch(batch, self._accumulate)
        self._example = placeholders(transfer.send(layout, batch))
        with _noting_lengths(batch):
            trainable = _trainable(settings, layout)
            trainable.check_inputs(batch)
            planned = trainable.create_state(self._creation, batch, pretrained)
            super().__init__(trainable, planned)
            self._compile()
        jaxpr, platform = self.compiled.traced.jaxpr.jaxpr, layout.devices[0].platform
        self.steps_per_call = settings.steps_per_call or fusing.automatic_steps(
            jaxpr, self._example, platform
        )
        if not jax.tree.leaves(self._example):  # there is nothing to stack
            self.steps_per_call = 1
        # Several processes tune a GPU's kernels together, so they must compile in one order.
        if compile_ahead and self.steps_per_call == 1 and processes.is_alone():
            self.compiled.compile_ahead()
        if not is_dry:
            with self.explaining_out_of_memory():
                self.state = self._creation.allocate(planned)
        self.metric_names: tuple[str, ...] = self.compiled.traced.out_info[1].names
        self._in_flight: deque[jax.Array] = deque()

    def _compile(self) -> None:
        step = self.layout.train_step(self.trainable.updater())
        example = placeholders((self.donated, self._constants, self._example))
        self.compiled = CompiledStep(step, self.layout, self._observers, example)
        self.every = self.compiled.every

    def explaining_out_of_memory(self) -> contextlib.AbstractContextManager[None]:
        """Adds to an out-of-memory error what holds the memory, and what to try."""

        def explain() -> str:
            arrays = self.donated, self._constants
            return memory.explanation(self.compiled, arrays, self._precision, self._has_remat)

        return memory.explaining(explain)

    def held_between_steps(self) -> dict[str, Tree]:
        """The arrays that training needs and that the step does not take, by what they are."""
        return {}

    def flop_counter(self, sent: Batch) -> Callable[[], float]:
        """A function that counts the operations in one step on what `put_batches` returned."""
        first = int(self.steps_per_call > 1)
        batch = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape[first:], x.dtype), sent)
        return cache(partial(self.compiled.flops, batch))

    def set_frozen(self, frozen: frozenset[str]) -> None:
        """Changes what is trained, for which the step is built again."""
        if frozen != self.frozen:
            averages = named(self.without_constants("average"))
            self.state = self.trainable.refrozen(self.state, frozen, averages)
            self.inference.cache_clear()
            self._compile()

    def set_late_starts(self, starts: Mapping[str, int]) -> None:
        if starts != self.trainable.late_starts:
            self.trainable.set_late_starts(starts)
            self._compile()

    def observe(self, observers: Mapping[str, Observer]) -> None:
        """Adds the traced half of each `StepCallback` to the step, unless it has them already."""
        if observers and not self.every:
            self._observers = observers
            self._compile()
            observed = self.compiled.traced.out_info[1].observed
            self.steps_per_call = fusing.steps_within_memory(
                self.steps_per_call, observed, self.every
            )

    def put_batches(self, loaded: Sequence[Batch]) -> Batch:
        """Sends up to `steps_per_call` batches of one shape to the devices, for `update`."""
        self.layout.check_batch(loaded[0], self._accumulate)
        if self.trainable.per_example and (size := batches.size_of(loaded[0])) != self.batch_size:
            raise ValueError(
                f"A batch has {size} examples, but the model's PerExample state has rows for "
                f"{self.batch_size}. Make all training batches the same size."
            )
        if self.steps_per_call == 1:
            return transfer.send(self.layout, loaded[0])
        return transfer.send_stack(self.layout, loaded, self.steps_per_call)

    def check_replicas(self) -> None:
        """Refuses a state on which devices that run the step apart have come to disagree."""
        self.layout.check_replicas(self.donated)

    @property
    def pooled_step(self) -> float:
        """The last step whose metrics this process can read without the others."""
        return math.inf

    def pool_metrics(self) -> None:
        """Makes the metrics of all steps so far readable. All processes must call it."""

    def update(self, sent: Batch, start: int, stop: int, global_step: int) -> StepResults:
        """Starts the steps that follow `global_step`, on the batches from `start` up to `stop`.

        It does not wait for them, but only for the call that is `IN_FLIGHT` calls back.
        """
        arguments = self.donated, self._constants, sent
        if self.steps_per_call > 1:
            self.donated, results = self.compiled.several(*arguments, start, stop)
        else:
            self.donated, results = self.compiled.one(*arguments, global_step)
        self._merged = None
        self.revision += 1
        self._in_flight.append(results.metrics)
        if len(self._in_flight) > IN_FLIGHT:
            self._in_flight.popleft().block_until_ready()
        return results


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
