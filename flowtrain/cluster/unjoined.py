"""Refusing to train in processes that were started together and have not joined."""

import contextlib
import functools
import time
from collections.abc import Iterator

import jax

from .._util.log import logger
from ..parallel import processes
from ..rundir.storage.locations import Location
from . import launchers
from .job import Job

_CLAIM = ".task"
_WAIT_SECONDS = 5.0
_TO_JOIN = "call flowtrain.init_distributed() at the top of the script"
_FIX = (
    f"To train one model, {_TO_JOIN}. For independent runs, give each its own log_dir and set "
    f"{launchers.INDEPENDENT}=1."
)


@contextlib.contextmanager
def refusing_unjoined(folder: Location) -> Iterator[None]:
    """Raises if this process would train alone by mistake. All of a job's processes must call it.

    The tasks of `srun` or `mpirun` may be meant as independent runs. They are refused only if they
    meet in one folder, and are warned otherwise.
    """
    if jax.distributed.is_initialized():
        launchers.mark_joined()  # the user may have joined through JAX
        _warn_of_different_folders(folder)
        yield
    elif not processes.is_alone():  # the hosts of a TPU pod see each other's chips regardless
        raise RuntimeError(
            f"This job has {jax.process_count()} processes, but they have not joined, so they "
            f"cannot save or fail together. Leave {launchers.INDEPENDENT} unset, and {_TO_JOIN}."
        )
    elif (job := launchers.find_job()) is None:
        yield
    elif not job.is_per_command:
        raise RuntimeError(f"{_problem(job)}, so each would train alone. {_FIX}")
    else:
        with _claiming(folder, job):
            logger.warning("%s, so this one trains alone. %s", _problem(job), _FIX)
            yield


def _problem(job: Job) -> str:
    return f"{job.launcher} started {job.size} processes, but they have not joined"


def _warn_of_different_folders(folder: Location) -> None:
    if len(folders := dict.fromkeys(processes.gather(str(folder)))) > 1:
        logger.warning(
            "The processes have joined and train one model, but their log_dirs differ: %s and %s. "
            "Give them the same one or, for independent runs, set %s=1.",
            *list(folders)[:2],
            launchers.INDEPENDENT,
        )


@contextlib.contextmanager
def _claiming(folder: Location, job: Job) -> Iterator[None]:
    """Leaves a file for the job's other processes. After a clash it stays, for latecomers."""
    prefix = f"{_CLAIM}-{job.digest:08x}-"
    mine = folder / f"{prefix}{job.rank}"
    other = None
    with contextlib.suppress(OSError):  # the lock explains a folder that cannot be written
        folder.mkdir(parents=True, exist_ok=True)
        mine.write_bytes(b"")
        for claim in folder.glob(f"{_CLAIM}-*"):
            if not claim.name.startswith(prefix):
                with contextlib.suppress(OSError):
                    claim.unlink()
        other = _wait_for_other_rank(folder, prefix, job.rank)
    if other is not None:
        raise RuntimeError(
            f"{_problem(job)}, and processes {job.rank} and {other} would each train alone in "
            f"{folder}. {_FIX}"
        )
    try:
        yield
    finally:
        with contextlib.suppress(OSError):
            mine.unlink()


def _wait_for_other_rank(folder: Location, prefix: str, rank: int) -> str | None:
    """The rank of another process that has left its file, or None if none does in time."""
    while True:
        ranks = {claim.name.removeprefix(prefix) for claim in folder.glob(f"{prefix}*")}
        if (others := ranks - {str(rank)}) or time.monotonic() >= _end_of_wait():
            return min(others, default=None)
        time.sleep(0.25)


@functools.cache
def _end_of_wait() -> float:
    """A process waits for the others once, however many runs it trains."""
    return time.monotonic() + _WAIT_SECONDS
