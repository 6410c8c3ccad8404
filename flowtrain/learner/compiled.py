"""The training step as the devices run it: alone or several in one call, and cached on disk."""

import contextlib
from collections.abc import Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from functools import lru_cache
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jax.experimental.compilation_cache import compilation_cache

from .._util.paths import plain_path
from ..model.state import Batch, Params, TrainState
from ..parallel import processes, transfer
from ..parallel.creation import place
from ..parallel.layout import Layout
from ..step import fusing
from ..step.jaxprs import count_flops
from ..step.train_step import Observer, StepResults, TrainStep

CACHE_FOLDER = ".compiled"


class CompiledStep:
    """Traces the step, which finds mistakes now. XLA compiles it ahead, or at its first call.

    `example` has placeholders for the state to donate, the constant parameters and a batch.

    Attributes:
        every: The period of each observer, by its callback's key.
        step: As it was given.
        observers: Likewise.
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
        self.step, self.observers, self.example = step, observers, example
        self.every = {key: observer.every for key, observer in observers.items()}
        self._periods = set(self.every.values()) - {1}

        def train_step(
            state: TrainState, constants: Params, batch: Batch, periodic: bool
        ) -> tuple[TrainState, StepResults]:
            chosen = {key: one for key, one in observers.items() if periodic or one.every == 1}

            def on_batch(own: tuple[TrainState, Params], batch: Batch) -> Any:
                return step(own[0], own[1], batch, chosen)

            with layout.tracing():
                new, results = transfer.receiving(layout, on_batch)((state, constants), batch)
            return new, results

        shardings = jax.tree.map(lambda x: x.sharding, example[0])
        self._one_step = layout.jit_steps(train_step, shardings, static_argnums=3, donate_argnums=0)
        fused = fusing.fuse(jax.jit(train_step, static_argnums=3), self.every)
        self._fused_steps = layout.jit_steps(fused, shardings, donate_argnums=0)
        self.traced = self._one_step.trace(*example, bool(self._periods))
        if len(self.traced.jaxpr.in_avals) > len(jax.tree.leaves(example)):
            raise ValueError(
                "The step uses a traced value outside the function that made it. Under remat, that "
                "happens if the rule of a custom_vjp or custom_jvp takes a value from an enclosing "
                "function. Pass the value as an argument instead."
            )
        self._span = lru_cache(maxsize=1024)(
            lambda *span: place(np.array(span, np.int32), layout.replicated)
        )
        self._ahead: Future[Any] | None = None

    def compile_ahead(self) -> None:
        """Compiles `traced` on another thread. Its first call finds the program in JAX's cache."""
        compiler = ThreadPoolExecutor(1, "flowtrain-compile")
        self._ahead = compiler.submit(self.traced.lower().compile)
        compiler.shutdown(wait=False)

    def trace(self, sent: Batch, fused: bool) -> Any:
        """The largest program that runs on such batches. If it is compiled, its calls use that."""
        if fused:
            return self._fused_steps.trace(*self.example[:2], sent, self._span(0, 1))
        return self._one_step.trace(*self.example[:2], sent, bool(self._periods))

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


@contextlib.contextmanager
def cache_kept_in(folder: Path) -> Iterator[None]:
    """Keeps compiled programs in `folder` for a relaunch, unless the user has chosen a place."""
    with plain_path(folder.parent) as path, _kept_in(path / folder.name):
        yield


@contextlib.contextmanager
def _kept_in(folder: Path) -> Iterator[None]:
    ours: dict[str, object] = {}
    if not processes.is_alone() and jax.default_backend() == "cpu":
        # Cached CPU collectives hang between processes.
        ours["jax_enable_compilation_cache"] = False
    elif not jax.config.jax_compilation_cache_dir:
        ours["jax_compilation_cache_dir"] = str(folder)
        ours["jax_persistent_cache_min_compile_time_secs"] = 0.05
    theirs = {name: getattr(jax.config, name) for name in ours}
    try:
        _use(ours)
        yield
    finally:
        _use(theirs)


def _use(settings: dict[str, object]) -> None:
    for name, value in settings.items():
        jax.config.update(name, value)
    compilation_cache.reset_cache()
