"""The training loop, and the parts of a run that it drives."""

import contextlib
from collections.abc import Mapping
from typing import Any

from ..dataflow.reader import Reader
from ..device import processes
from ..device.learner import Learner
from ..storage.folder import RunFolder
from . import snapshot
from .callback import Callback, StopTraining
from .feed import Feed
from .hooks import Hooks
from .monitors import Monitors
from .rollback import Diverged
from .saving import Saving
from .stats import Stats
from .steering import Steering
from .timer import COMPILING, DATA, DEVICE, SAVING


class Run:
    def __init__(self, learner: Learner, reader: Reader, hooks: Hooks, folder: RunFolder) -> None:
        self.learner, self.reader, self.hooks, self.folder = learner, reader, hooks, folder
        self.clock, self.consensus, self.timer = hooks.clock, hooks.consensus, hooks.timer
        self.is_chief = processes.is_chief()
        self.stats = Stats(hooks, learner)
        self.monitors = Monitors(self.stats)
        self.saving = Saving()
        self.steering = Steering(self)
        self.experiment = snapshot.experiment(learner, reader)
        self.origin: dict[str, Any] = {}
        self.parked: dict[int, Any] = {}  # states of its callbacks while another run has them
        self.guard: tuple[int, int] | None = None  # batches to skip and tries, if it may roll back

    def loop(self) -> None:
        clock, timer = self.clock, self.timer
        shapes: set[Any] = set()
        if clock.owed:  # a signal came during this step's validation
            self._boundary({n: self.monitors.get_latest(n) for n in self.learner.metric_names})
        self._obey_and_save()
        with contextlib.closing(Feed(self.reader, self.learner, clock.position)) as feed:
            while not clock.end_reason:
                self.check()
                if clock.epoch_over:
                    clock.begin_epoch()
                    self.saving.unsaved = True
                    self.hooks.fire("before_epoch")
                    continue
                timer.switch(DATA)
                for _ in range(clock.batches_to_skip):
                    feed.take(1)
                stack, start, stop = feed.take(clock.steps_until(self.hooks.next_step()))
                timer.switch(DEVICE if stack.shape in shapes else COMPILING)
                metrics = self.learner.update(stack.batches, start, stop)
                clock.step, clock.position = clock.step + stop - start, stack.positions[stop - 1]
                if not shapes:
                    timer.start()
                shapes.add(stack.shape)
                self._boundary(self.stats.put_steps(metrics, start, stop))

    def _boundary(self, metrics: Mapping[str, float]) -> None:
        self.saving.unsaved = True
        self.timer.switch(DEVICE)
        self.hooks.boundary(metrics)
        self.stats.deliver_finished()
        self._obey_and_save()

    def _obey_and_save(self) -> None:
        self.saving.raise_if_failed()
        for order in self.consensus.take("command"):
            self.steering.obey(*order)
        self._save_requested()
        self.steering.send_answers()

    def check(self) -> None:
        """Leaves the loop if the processes have agreed on a divergence or a signal."""
        self._check_health()
        self.consensus.check_signals()

    def diverged(self, problem: str, step: int) -> None:
        if self.guard is None:
            raise FloatingPointError(
                f"{problem} Try a lower learning rate or gradient clipping, and look for NaN in "
                "the data. JAX_DEBUG_NANS=1 finds the operation; DivergenceGuard rolls back."
            )
        self.consensus.post("diverged", problem, step)

    def _check_health(self) -> None:
        if self.guard is not None and (found := self.consensus.take("diverged")):
            raise Diverged(*found[0])

    def _save_requested(self) -> None:
        if not self.saving.requests:
            return
        self.stats.flush()
        self.timer.switch(SAVING)
        if not self.learner.is_finite():
            self.diverged(f"The state is not finite after step {self.clock.step}.", self.clock.step)
        self.consensus.settle()
        self._check_health()
        self.saving.start(self.clock.step, self.learner.state, snapshot.take(self))

    def save_and_wait(self) -> None:
        """With a `ModelSaver`, makes sure that the run as it stands is on the disk."""
        self.stats.flush()
        self.saving.request_if_unsaved()
        self._save_requested()
        self.saving.wait()
        processes.barrier()

    def evaluate(self, kind: type[Callback] = Callback) -> dict[str, float]:
        """Runs the validation callbacks of a kind. Returns their stats without logging them."""
        leaves = [c for c in self.hooks.of_type(kind) if not getattr(c, "_wrapped", None)]
        if not (evaluators := [callback for callback in leaves if callback.phase == "evaluate"]):
            raise ValueError("There is nothing to evaluate: add an InferenceRunner to callbacks.")
        results: dict[str, float] = {}
        self.stats.capture = results
        try:
            for callback in evaluators:
                with contextlib.suppress(StopTraining):
                    callback.trigger_epoch()
        finally:
            self.stats.capture = None
        return results
