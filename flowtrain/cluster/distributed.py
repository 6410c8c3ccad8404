"""Joining a job of several processes."""

import os
from collections.abc import Sequence

import jax

from .._util.checks import whole_number
from ..rundir.record.launch import CHECK_VARIABLE, EVAL_VARIABLE
from . import kubernetes, launchers
from .failures import exit_at_once_on_error
from .job import Job, number

_JOIN_VARIABLE = "FLOWTRAIN_JOIN_SECONDS"


def init_distributed(
    coordinator: str | None = None,
    num_processes: int | None = None,
    process_id: int | None = None,
    *,
    local_devices: Sequence[int] | None = None,
    heartbeat_seconds: int = 30,
) -> None:
    """Joins this process to its job. Call it at the top of the script, before JAX does any work.

    It needs no arguments under `srun` or Open MPI's `mpirun`, on a TPU pod, or in a Kubernetes
    Indexed Job that sets JAX_NUM_PROCESSES. In a single process it does nothing, and nor does it
    if FLOWTRAIN_INDEPENDENT is 1. Anywhere else, give the first three arguments, or set
    JAX_COORDINATOR_ADDRESS, JAX_NUM_PROCESSES and JAX_PROCESS_ID.

    The coordinator listens on a port from 61440 to 65535, unless JAX_COORDINATOR_PORT is set. The
    three JAX_ variables win over a launcher, and the arguments over both. It does nothing if you
    have called `jax.distributed.initialize` yourself. In a JobSet of several Jobs, set
    JAX_COORDINATOR_ADDRESS too, and a JAX_PROCESS_ID that is unique among all of them. Without
    `--bind-to none`, `mpirun` may confine a rank and its data workers to one core.

    The processes have 300 seconds to join, or 1,800 under Kubernetes, which starts each pod when it
    has a node for it. FLOWTRAIN_JOIN_SECONDS changes that.

    Args:
        coordinator: Where process 0 listens, as "host:port".
        num_processes: The number of processes in the job.
        process_id: This one's number, from 0.
        local_devices: The numbers of the GPUs that this process should use. By default, under
            `srun` and `mpirun`, its part of the host's.
        heartbeat_seconds: A process that is silent for so long counts as dead.

    Examples:
        >>> init_distributed()  # on a laptop there is nothing to join
        >>> jax.process_count()
        1
    """
    given = [value is not None for value in (coordinator, num_processes, process_id)]
    if any(given) and not all(given):
        raise ValueError("Give all of coordinator, num_processes and process_id, or none of them.")
    if not any(given):
        if jax.distributed.is_initialized():
            launchers.mark_joined()
            return
        if (job := _job_to_join()) is None:
            return
        coordinator, num_processes, process_id = job.coordinator(), job.size, job.rank
        if local_devices is None and not os.environ.get("JAX_LOCAL_DEVICE_IDS"):
            local_devices = job.gpus()
    count = whole_number("num_processes", num_processes)
    if whole_number("process_id", process_id, minimum=0) >= count:
        raise ValueError(f"process_id must be from 0 to {count - 1}, but it is {process_id}.")
    if count == 1 or jax.distributed.is_initialized():
        return
    host, _, port = str(coordinator).rpartition(":")
    if not host or not port.isdecimal():
        raise ValueError(f"coordinator must be 'host:port', but it is {coordinator!r}.")
    jax.config.update("jax_enable_preemption_service", False)  # it would swallow SIGTERM
    jax.distributed.initialize(
        coordinator,
        count,
        process_id,
        local_devices,
        cluster_detection_method="deactivate",  # some detectors call cloud metadata servers
        coordinator_bind_address=coordinator if host in ("localhost", "127.0.0.1") else None,
        initialization_timeout=number(_JOIN_VARIABLE, 1800 if kubernetes.is_indexed_pod() else 300),
        heartbeat_timeout_seconds=heartbeat_seconds,
    )
    launchers.mark_joined()
    exit_at_once_on_error()


def _job_to_join() -> Job | None:
    if any(variable in os.environ for variable in (CHECK_VARIABLE, EVAL_VARIABLE)):
        # `flowtrain eval` or `check`, typed in one pod of a live job, must not take its place.
        job = launchers.find_job()
        return job if job is not None and job.is_per_command else None
    job = launchers.find_job(may_ask_tpu_vm=True)
    if job is None and not launchers.is_excused():
        _refuse_if_half_declared()
    return job


def _refuse_if_half_declared() -> None:
    count = os.environ.get("JAX_NUM_PROCESSES")
    if count and count != "1":
        missing = "JAX_PROCESS_ID"
    elif not count and (kubernetes.is_indexed_pod() or os.environ.get("JAX_COORDINATOR_ADDRESS")):
        missing = "JAX_NUM_PROCESSES"
    else:
        return
    raise RuntimeError(
        f"This process may be one of several, but it can join no others, because {missing} is not "
        f"set. Set it to train one model, or set {launchers.INDEPENDENT}=1 for independent runs."
    )
