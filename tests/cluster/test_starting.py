"""What `train` says before step 1 about a job that will not work as meant."""

import subprocess
import sys
from pathlib import Path

import jax
import pytest

from flowtrain.callbacks import ModelSaver
from tests.cluster.launches import DECLARED, INDEXED_JOB, OPEN_MPI_5, SRUN, mpirun, run
from tests.helpers import (
    ROOT,
    environment,
    free_ports,
    stats_rows,
    trained,
    trainer,
    write_script,
)


@pytest.fixture
def launched(monkeypatch):
    def set_variables(variables):
        for name, value in variables.items():
            monkeypatch.setenv(name, value)

    return set_variables


@pytest.mark.parametrize(
    ("variables", "launcher"),
    [
        (INDEXED_JOB, "A Kubernetes Job"),
        (DECLARED, "JAX_NUM_PROCESSES"),
        (SRUN, "srun"),
        (OPEN_MPI_5, "mpirun"),
    ],
)
def test_a_job_that_has_not_joined_is_refused(launched, variables, launcher):
    launched(variables)
    with pytest.raises(RuntimeError, match=rf"{launcher} started 4 .*init_distributed\(\)"):
        trained()
    assert not Path("run").exists()
    launched({"FLOWTRAIN_INDEPENDENT": "1"})
    assert trained().global_step == 8


def test_the_hosts_of_a_pod_that_have_not_joined_are_refused(monkeypatch):
    made = trainer()
    monkeypatch.setattr(jax, "process_count", lambda: 4)
    with pytest.raises(RuntimeError, match="4 processes, but they have not joined"):
        made.train()


@pytest.mark.parametrize(
    ("scontrol", "reason"),
    [
        (None, "scontrol is not on the PATH"),
        ("echo no munge socket >&2; exit 1", "no munge socket"),
        ("echo JobId=812 Requeue=0 BatchFlag=1", "it was submitted without --requeue"),
        ("echo JobId=812 Requeue=1 BatchFlag=1", None),
    ],
)
def test_a_job_that_cannot_requeue_is_told_at_its_start(launched, scontrol, reason):
    if scontrol:
        Path("scontrol").write_text(f"#!/bin/sh\n{scontrol}\n")
        Path("scontrol").chmod(0o755)
    launched({"SLURM_JOB_ID": "812", "PATH": str(Path.cwd())})
    trained(ModelSaver(), max_epoch=1)
    start = Path("run/log.log").read_text().partition("Batches of")[0]
    assert (f"812 cannot requeue itself ({reason})" in start) if reason else "requeue" not in start


@pytest.mark.mpi
def test_ranks_that_have_not_joined_do_not_train_in_one_folder():
    done = mpirun(write_script("trained()"))
    assert done.returncode != 0
    assert "RuntimeError: mpirun started 2 processes, but they have not joined" in done.stdout
    assert not Path("run/log.log").exists()


@pytest.mark.mpi
def test_ranks_may_train_independent_runs():
    script = write_script("""
        from flowtrain import init_distributed
        init_distributed()
        rank = int(os.environ["OMPI_COMM_WORLD_RANK"])
        trained(log_dir="ab"[rank], max_epoch=rank + 1)
    """)
    done = mpirun(script, FLOWTRAIN_INDEPENDENT="1")
    assert done.returncode == 0, done.stdout
    assert [stats_rows(folder)[-1]["global_step"] for folder in "ab"] == [4, 8]


@pytest.mark.mpi
def test_ranks_that_joined_through_jax_train_but_only_in_one_folder():
    address = f"127.0.0.1:{free_ports(1)[0]}"
    script = write_script(f"""
        rank = int(os.environ["OMPI_COMM_WORLD_RANK"])
        jax.distributed.initialize(
            {address!r}, 2, rank,
            coordinator_bind_address={address!r}, cluster_detection_method="deactivate",
        )
        trained(devices=None)
        trained(devices=None, log_dir="ab"[rank])
    """)
    done = mpirun(script)
    assert done.returncode != 0
    assert "4 cpu devices in 2 processes" in done.stdout
    assert "RuntimeError: The processes have joined to train one model, but their" in done.stdout
    assert "have not joined" not in done.stdout


@pytest.mark.slurm
@pytest.mark.usefixtures("cluster")
def test_tasks_that_have_not_joined_all_fail():
    """Unlike mpirun, srun does not end the other tasks when one fails."""
    command = ["srun", "-n2", sys.executable, write_script("trained()")]
    done = subprocess.run(command, env=environment(), capture_output=True, text=True)
    assert done.stderr.count("RuntimeError: srun started 2 processes, but they have not") == 2
    assert not Path("run/log.log").exists()


@pytest.mark.slurm
@pytest.mark.usefixtures("cluster")
def test_tasks_with_a_folder_each_train_independent_runs():
    script = write_script("""
        rank = int(os.environ["SLURM_PROCID"])
        trained(log_dir="ab"[rank], max_epoch=rank + 1)
    """)
    run("srun", "-n2", sys.executable, script, FLOWTRAIN_INDEPENDENT="1")
    assert [stats_rows(folder)[-1]["global_step"] for folder in "ab"] == [4, 8]


@pytest.mark.slurm
@pytest.mark.usefixtures("cluster")
@pytest.mark.parametrize("option", ["--requeue", "--no-requeue"])
def test_only_a_job_that_slurm_will_not_requeue_is_warned(option):
    script = write_script("from flowtrain.callbacks import *\ntrained(ModelSaver())")
    run("sbatch", "--wait", option, ROOT / "examples/train.sbatch", sys.executable, script)
    assert ("cannot requeue" in Path("run/log.log").read_text()) == (option == "--no-requeue")
