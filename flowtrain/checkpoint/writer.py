"""Writing checkpoints in the background."""

import shutil
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any

from .._util import durable
from .._util.log import logger
from ..parallel import processes
from . import checkpoint
from .store import Store


class Save:
    """One checkpoint on its way to the disk. Making it copies the arrays off the devices.

    `tag` names its temporary folder, and must be the same in every process. Once it is written,
    `store` keeps its last `keep` checkpoints and one for every so many `hours`.
    """

    def __init__(
        self,
        store: Store,
        tag: str,
        contents: dict[str, Any],
        arrays: dict[str, Any],
        keep: int | None,
        hours: float | None,
    ) -> None:
        self._store, self._step, self._retention = store, contents["step"], (keep, hours)
        self._partial = durable.partial_name(store.path, tag)
        self._finish: Callable[[Path], None] = self._guarded(
            checkpoint.start_writing, self._partial, contents, arrays
        )

    def finish(self) -> None:
        store = self._store
        target = store.name_for(self._step)
        self._guarded(self._finish, target)
        if not processes.is_chief():
            return
        durable.sync(store.path.parent)
        logger.info("Saved %s/%s.", store.path.name, target.name)
        store.retain(target, *self._retention)

    def _guarded(self, fn: Callable[..., Any], *args: Any) -> Any:
        try:
            return fn(*args)
        except Exception as error:  # TensorStore reports a full disk as a ValueError
            shutil.rmtree(self._partial, ignore_errors=True)
            raise OSError(
                f"Could not save step {self._step} in {self._store.path}: {error!s:.300}. "
                "Earlier checkpoints are untouched. Free some space or mend the disk, then run "
                "the same command to resume."
            ) from error


class Writer:
    """A thread that finishes saves in order. After one fails, it does none of the later work."""

    def __init__(self) -> None:
        self._thread = ThreadPoolExecutor(1, thread_name_prefix="flowtrain-checkpoint")
        self._latest: Future[None] | None = None

    def finish(self, saves: Sequence[Save]) -> None:
        for save in saves:
            self.then(save.finish)

    def then(self, fn: Callable[[], None]) -> None:
        """Calls `fn` in the background once what is being written is on the disk."""
        before = self._latest

        def after() -> None:
            if before is not None:
                before.result()
            fn()

        self._latest = self._thread.submit(after)

    def wait(self) -> None:
        """Returns when everything is on the disk, and raises if it could not be written."""
        if self._latest is not None:
            self._latest.exception()  # an abort here leaves the save to be waited for again
            latest, self._latest = self._latest, None
            latest.result()

    def raise_if_failed(self) -> None:
        if self._latest is not None and self._latest.done():
            self.wait()
