"""Checkpoints: asked for by savers, taken when the boundary is over, written in the background."""

import shutil
import uuid
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

from ..device import processes
from ..device.spare import Spare
from ..device.state import TrainState, named
from ..remote import durable
from ..storage import checkpoint
from ..storage.store import Store
from .log import logger

Snapshot = tuple[dict[str, Any], dict[str, Any]]
"""The JSON and the named arrays that a checkpoint holds besides the device state."""


class Request(NamedTuple):
    store: Store
    keep: int | None
    hours: float | None = None
    best: dict[str, Any] | None = None  # the stat and value for which a best checkpoint is kept
    weights: TrainState | None = None  # to save in place of the current weights
    weights_only: bool = False


class Saving:
    def __init__(self) -> None:
        self.regular: Request | None = None  # the ModelSaver's, also used for signals and the end
        self.requests: dict[Path, Request] = {}
        self.unsaved = False  # whether the run has moved on since the last regular checkpoint
        self._spare: Spare | None = None
        self._writer = ThreadPoolExecutor(1, thread_name_prefix="flowtrain-checkpoint")
        self._writing: Future[None] | None = None

    def reserve_memory(self, state: TrainState) -> None:
        if self.regular is not None and self._spare is None:
            self._spare = Spare(state)

    def request(self, request: Request) -> None:
        self.requests[request.store.path] = request

    def request_if_unsaved(self) -> None:
        if self.regular is not None and self.unsaved:
            self.request(self.regular)

    def start(self, step: int, state: TrainState, snapshot: Snapshot) -> None:
        """Begins every requested checkpoint. Only the copy off the devices holds training up."""
        self.wait()
        # Best ones go first: a regular checkpoint must not get ahead of them.
        requests = sorted(self.requests.values(), key=lambda request: request.best is None)
        self.unsaved &= requests[-1].best is not None
        self.requests = {}
        # Weights that are the current ones may come from the spare too.
        requests = [r._replace(weights=None) if r.weights is state else r for r in requests]
        state = self._spare.holding(state) if self._spare else state
        tag = processes.gather(uuid.uuid4().hex)[0]
        jobs = [_Job(r, f"{tag}-{i}", step, state, snapshot) for i, r in enumerate(requests)]
        self._writing = self._writer.submit(_finish_all, jobs)

    def then(self, fn: Callable[[], None]) -> None:
        """Calls `fn` in the background once what is being written is on the disk."""
        before = self._writing

        def after() -> None:
            if before is not None:
                before.result()
            fn()

        self._writing = self._writer.submit(after)

    def wait(self) -> None:
        """Returns when all is on the disk, and raises if it could not be written."""
        if self._writing is not None:
            self._writing.exception()  # an abort here leaves the save to be waited for again
            writing, self._writing = self._writing, None
            writing.result()

    def raise_if_failed(self) -> None:
        if self._writing is not None and self._writing.done():
            self.wait()


class _Job:
    def __init__(
        self, request: Request, tag: str, step: int, state: TrainState, snapshot: Snapshot
    ) -> None:
        self.request, self.step = request, step
        self.partial = durable.partial_name(request.store.path, tag)
        if (weights := request.weights) is not None:
            state = weights._replace(opt_state=state.opt_state)
        if request.weights_only:
            state, snapshot = state._replace(opt_state=None, loss_scale=None), ({}, {})
        contents = {"step": step, **snapshot[0], **({"best": request.best} if request.best else {})}
        arrays = {**named(state._replace(step=None)), **snapshot[1]}
        self._finish: Callable[[Path], None] = self._guarded(
            checkpoint.start_writing, self.partial, contents, arrays
        )

    def finish(self) -> None:
        store = self.request.store
        target = store.name_for(self.step)
        self._guarded(self._finish, target)
        if not processes.is_chief():
            return
        durable.sync(store.path.parent)
        logger.info("Saved %s/%s.", store.path.name, target.name)
        store.retain(target, self.request.keep, self.request.hours)

    def _guarded(self, fn: Callable[..., Any], *args: Any) -> Any:
        try:
            return fn(*args)
        except Exception as error:  # TensorStore reports a full disk as a ValueError
            shutil.rmtree(self.partial, ignore_errors=True)
            raise OSError(
                f"Could not save step {self.step} in {self.request.store.path}: {error!s:.300}. "
                "Earlier checkpoints are untouched. Free some space or mend the disk, then run "
                "the same command to resume."
            ) from error


def _finish_all(jobs: list[_Job]) -> None:
    for job in jobs:
        job.finish()
