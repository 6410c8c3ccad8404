"""The training step as the devices run it: alone, or several in one call."""

from collections.abc import Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from functools import lru_cache
from typing import Any

import jax
import numpy as np

from ..model.state import Batch, Params, TrainState
from ..step import fusing
from ..step.flops import count_flops
from ..step.train_step import Observer, StepResults, TrainStep
from . import transfer
from .layout import Layout


class CompiledStep:
    """Traces the step, which finds mistakes now. XLA compiles it ahead, or at its first call.

    `example` has placeholders for the state to donate, the constant parameters and a batch.

    Attributes:
        every: The period of each observer, by its callback's key.
        step: As it was given.
        example: Likewise.
        traced: One step, with every observer in it.
    """

    def __init__(
        self,
        step: TrainStep,
        layout: Layout,
        observers: Mapping[str, Observer],
        example: tuple[TrainState, Params, Batch],
    ) -> None:
        self.step, self.example = step, example
        self.every = {key: observer.every for key, observer in observers.items()}
        self._periods = set(self.every.values()) - {1}

        def train_step(
            state: TrainState, frozen: Params, batch: Batch, periodic: bool
        ) -> tuple[TrainState, StepResults]:
            chosen = {key: one for key, one in observers.items() if periodic or one.every == 1}

            def on_batch(own: tuple[TrainState, Params], batch: Batch) -> Any:
                return step(own[0], own[1], batch, chosen)

            with layout.tracing():
                new, results = transfer.receiving(layout, on_batch)((state, frozen), batch)
            return new, results

        shardings = jax.tree.map(lambda x: x.sharding, example[0])
        self._one_step = layout.jit_steps(train_step, shardings, static_argnums=3, donate_argnums=0)
        fused = fusing.fuse(jax.jit(train_step, static_argnums=3), self.every)
        self._fused_steps = layout.jit_steps(fused, shardings, donate_argnums=0)
        self.traced = self._one_step.trace(*example, bool(self._periods))
        self._span = lru_cache(maxsize=1024)(
            lambda *span: layout.place(np.array(span, np.int32), layout.replicated)
        )
        self._ahead: Future[Any] | None = None

    def compile_ahead(self) -> None:
        """Compiles `traced` on another thread. Its first call finds the program in JAX's cache."""
        compiler = ThreadPoolExecutor(1, "flowtrain-compile")
        self._ahead = compiler.submit(self.traced.lower().compile)
        compiler.shutdown(wait=False)

    def flops(self, batch: Batch) -> float:
        """The operations in a step on a batch of these shapes, on all devices together."""
        return count_flops(self._one_step.trace(*self.example[:2], batch, False).jaxpr.jaxpr)

    def one(
        self, state: TrainState, constants: Params, batch: Batch, global_step: int
    ) -> tuple[TrainState, StepResults]:
        """Starts the step that follows `global_step`."""
        if self._ahead is not None:
            self._ahead.result()
        periodic = any((global_step + 1) % period == 0 for period in self._periods)
        result: tuple[TrainState, StepResults] = self._one_step(state, constants, batch, periodic)
        return result

    def several(
        self, state: TrainState, constants: Params, stack: Batch, start: int, stop: int
    ) -> tuple[TrainState, StepResults]:
        """Starts a step for each batch of the stack from `start` up to `stop`."""
        span = self._span(start, stop)
        result: tuple[TrainState, StepResults] = self._fused_steps(state, constants, stack, span)
        return result
