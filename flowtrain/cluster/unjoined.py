"""Refusing to train in processes that were started together and have not joined."""

import jax

from ..parallel import processes
from ..rundir.storage.locations import Location
from . import launchers

_TO_JOIN = "call flowtrain.init_distributed() at the top of the script"
_TO_PART = f"For independent runs, give each its own log_dir and set {launchers.INDEPENDENT}=1."


def refuse_unjoined(folder: Location) -> None:
    """Raises unless this process is meant to be alone, or shares one run with all of its job's.

    All of a job's processes must call it.
    """
    if jax.distributed.is_initialized():
        launchers.mark_joined()  # the user may have joined through JAX
        first, *others = dict.fromkeys(processes.gather(str(folder)))
        if others:
            raise RuntimeError(
                f"The processes have joined to train one model, but their log_dirs differ: {first} "
                f"and {others[0]}. Give them the same one. {_TO_PART}"
            )
    elif not processes.is_alone():  # the hosts of a TPU pod see each other's chips regardless
        raise RuntimeError(
            f"This job has {jax.process_count()} processes, but they have not joined, so they "
            f"cannot save or fail together. Leave {launchers.INDEPENDENT} unset, and {_TO_JOIN}."
        )
    elif (job := launchers.find_job()) is not None:
        raise RuntimeError(
            f"{job.launcher} started {job.size} processes, but they have not joined, so each would "
            f"train alone. To train one model, {_TO_JOIN}. {_TO_PART}"
        )
