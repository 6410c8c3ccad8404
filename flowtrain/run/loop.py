"""The training loop, and the parts of a run that it drives."""

import contextlib
from collections.abc import Iterator, Mapping
from typing import Any

from ..dataflow.core.pool import map_ahead
from ..dataflow.reader import Position, Reader
from ..device import processes
from ..device.learner import Learner
from ..storage.folder import RunFolder
from . import distributed, snapshot
from .hooks import Hooks
from .log import logger
from .monitors import Monitors
from .saving import Saving
from .stats import Stats


class Run:
    def __init__(self, learner: Learner, reader: Reader, hooks: Hooks, folder: RunFolder) -> None:
        self.learner, self.reader, self.hooks, self.folder = learner, reader, hooks, folder
        self.consensus, self.clock, self.is_chief = (
            hooks.consensus,
            hooks.clock,
            processes.is_chief(),
        )
        self.stats = Stats(hooks, learner)
        self.monitors = Monitors(self.stats)
        self.saving = Saving()
        self.experiment = snapshot.experiment(learner)
        self.origin: dict[str, Any] = {}

    def loop(self) -> None:
        clock, hooks = self.clock, self.hooks
        if clock.owed:  # a signal came during this step's validation
            self._boundary(
                {name: self.monitors.get_latest(name) for name in self.learner.metric_names}
            )
        with contextlib.closing(self._feed()) as feed:
            while not clock.end_reason:
                self.consensus.check_signals()
                if clock.epoch_over:
                    clock.begin_epoch()
                    self.saving.unsaved = True
                    hooks.fire("before_epoch")
                    continue
                batch, position = next(feed)
                metrics = self.learner.update(batch)
                clock.step, clock.position = clock.step + 1, position
                self._boundary(self.stats.put_step(metrics))

    def _boundary(self, metrics: Mapping[str, float]) -> None:
        self.saving.unsaved = True
        self.hooks.boundary(metrics)
        self.stats.deliver_finished()
        self.saving.raise_if_failed()
        self.save_requested()

    def _feed(self) -> Any:
        """Batches on their way to the devices, read and sent by another thread."""

        def send(item: tuple[Any, Position]) -> tuple[Any, Position]:
            return self.learner.put_batch(item[0]), item[1]

        return map_ahead(send, self.reader.training_batches(self.clock.position), threads=1)

    def save_requested(self) -> None:
        if self.saving.requests:
            self.saving.start(self.clock.step, self.learner.state, snapshot.take(self))

    def save_and_wait(self) -> None:
        """With a `ModelSaver`, makes sure that the run as it stands is on the disk."""
        self.stats.flush()
        self.saving.request_if_unsaved()
        self.save_requested()
        self.saving.wait()
        processes.barrier()

    @contextlib.contextmanager
    def finishing_saves(self) -> Iterator[None]:
        """After a failure, lets the last stats and the save under way reach the disk."""
        try:
            yield
        except Exception as failure:
            distributed.report_failure(self.folder.path, failure)
            for finish in (self.stats.flush, self.saving.wait):
                try:
                    finish()
                except Exception as error:
                    logger.error("While ending the run: %s", error)
            raise
