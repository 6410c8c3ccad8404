"""Finding a job's tasks, and requeueing it. This is the only module that knows Slurm."""

import os
import re
import signal
import subprocess
from collections.abc import Collection

from .._util.log import logger


def job_id() -> str | None:
    """In an array, SLURM_JOB_ID can stand for every task, so the task's own form is used."""
    if "SLURM_ARRAY_JOB_ID" in os.environ and "SLURM_ARRAY_TASK_ID" in os.environ:
        return f"{os.environ['SLURM_ARRAY_JOB_ID']}_{os.environ['SLURM_ARRAY_TASK_ID']}"
    return os.environ.get("SLURM_JOB_ID")


def is_restart_of(job: str | None) -> bool:
    return job is not None and job == job_id() and "SLURM_RESTART_COUNT" in os.environ


def step_of_several_tasks() -> tuple[str, int, int, list[int] | None] | None:
    """Under `srun`: the coordinator's address, the number of tasks, and this one's id and GPUs.

    SLURM_NTASKS would not do: the batch script's shell has that too.
    """
    env = os.environ
    if int(env.get("SLURM_STEP_NUM_TASKS", 1)) == 1:
        return None
    host = _scontrol("show", "hostnames", env["SLURM_STEP_NODELIST"]).split()[0]
    port = 61440 + (int(env["SLURM_JOB_ID"]) * 7 + int(env.get("SLURM_STEP_ID", 0))) % 4096
    return f"{host}:{port}", int(env["SLURM_STEP_NUM_TASKS"]), int(env["SLURM_PROCID"]), _own_gpus()


def _own_gpus() -> list[int] | None:
    """This task's equal part of its node's GPUs; None for all that it can see."""
    env = os.environ
    groups = re.findall(r"(\d+)(?:\(x(\d+)\))?", env["SLURM_STEP_TASKS_PER_NODE"])  # "4(x2),3"
    tasks = [int(count) for count, nodes in groups for _ in range(int(nodes or 1))]
    visible = env.get("CUDA_VISIBLE_DEVICES") or env.get("ROCR_VISIBLE_DEVICES") or ""
    seen, here = len(re.findall("[^,]+", visible)), tasks[int(env["SLURM_NODEID"])]
    if here == 1 or seen < here or "SLURM_GPUS_PER_TASK" in env:
        return None
    first = int(env["SLURM_LOCALID"]) * (seen // here)
    return list(range(first, first + seen // here))


def requeue_if_due(received: Collection[signal.Signals]) -> None:
    """Requeues after the time warning, the time limit or preemption, but never after `scancel`.

    Slurm signals the job within a moment of this, so the checkpoint must be finished first.
    """
    if (job := job_id()) is None or signal.SIGINT in received:
        return
    try:
        fields = dict(re.findall(r"(?<!\S)(\w+)=(\S*)", _scontrol("show", "job", job))[::-1])
        preempted = fields.get("PreemptTime", "None") != "None"
        if fields.get("Reason") == "TimeLimit":
            _scontrol("requeue", job)  # only this form works now; it would revive a cancelled job
        elif fields.get("JobState") == "RUNNING" and (preempted or signal.SIGUSR1 in received):
            _scontrol("requeue", "Incomplete", job)
        else:
            return
        logger.info("Requeued Slurm job %s.", job)
    except (OSError, subprocess.SubprocessError) as error:
        reason = str(getattr(error, "stderr", None) or error).strip()
        logger.warning(
            "Could not requeue Slurm job %s (%s). Submit it again to resume.", job, reason
        )


def _scontrol(*args: str) -> str:
    return subprocess.run(
        ["scontrol", *args],
        capture_output=True,
        text=True,
        errors="replace",
        check=True,
        timeout=60,
        start_new_session=True,  # out of reach of the signals that Slurm sends to the job
    ).stdout
