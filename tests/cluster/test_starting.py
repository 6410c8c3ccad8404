"""What `train` says before step 1 about a job that will not work as meant."""

import subprocess
import sys
from pathlib import Path

import jax
import pytest

from flowtrain.callbacks import ModelSaver
from flowtrain.cluster import unjoined
from tests.cluster.launches import DECLARED, INDEXED_JOB, OPEN_MPI_5, SRUN, mpirun, run
from tests.helpers import (
    ROOT,
    environment,
    free_ports,
    hooks,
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

    monkeypatch.setattr(unjoined, "_end_of_wait", lambda: 0)
    return set_variables


@pytest.mark.parametrize(
    ("variables", "launcher"), [(INDEXED_JOB, "A Kubernetes Job"), (DECLARED, "JAX_NUM_PROCESSES")]
)
def test_a_declared_job_that_has_not_joined_is_refused(launched, variables, launcher):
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
    ("variables", "rank", "launcher"),
    [(SRUN, "SLURM_PROCID", "srun"), (OPEN_MPI_5, "OMPI_COMM_WORLD_RANK", "mpirun")],
)
def test_a_task_is_warned_and_one_that_comes_to_its_folder_is_refused(
    launched, capsys, variables, rank, launcher
):
    def come_late(self):
        launched({rank: "0"})
        with pytest.raises(RuntimeError, match=f"{launcher} started 4 .* processes 0 and 3 would"):
            trained()

    launched(variables)
    assert trained(hooks(after_train=come_late)).global_step == 8
    assert f"WARNING: {launcher} started 4 processes, but" in capsys.readouterr().out
    launched({rank: "3", "SLURM_STEP_ID": "1", "PMIX_NAMESPACE": "prterun-gpu-a-9@1"})
    assert trained(max_epoch=3).global_step == 12  # the clash was another launch's
    assert not [*Path("run").glob(".task*")]


def test_a_task_whose_folder_cannot_be_made_is_told_that(launched):
    Path("file").touch()
    launched(SRUN)
    with pytest.raises(OSError, match="Cannot write to log_dir"):
        trained(log_dir="file/run")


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
@pytest.mark.parametrize(("first", "independent"), [("", ""), ("init_distributed()", "1")])
def test_ranks_may_train_independent_runs(first, independent):
    script = write_script(f"""
        from flowtrain import init_distributed
        {first}
        rank = int(os.environ["OMPI_COMM_WORLD_RANK"])
        trained(log_dir="ab"[rank], max_epoch=rank + 1)
    """)
    done = mpirun(script, FLOWTRAIN_INDEPENDENT=independent)
    assert done.returncode == 0, done.stdout
    assert [stats_rows(folder)[-1]["global_step"] for folder in "ab"] == [4, 8]
    assert done.stdout.count("have not joined") == (0 if independent else 2)


@pytest.mark.mpi
def test_ranks_that_joined_through_jax_train_and_hear_if_their_folders_differ():
    address = f"127.0.0.1:{free_ports(1)[0]}"
    script = write_script(f"""
        rank = int(os.environ["OMPI_COMM_WORLD_RANK"])
        jax.distributed.initialize(
            {address!r}, 2, rank,
            coordinator_bind_address={address!r}, cluster_detection_method="deactivate",
        )
        trained(devices=None, log_dir="ab"[rank])
    """)
    done = mpirun(script)
    assert done.returncode == 0, done.stdout
    assert "4 cpu devices in 2 processes" in done.stdout
    assert done.stdout.count("their log_dirs differ") == 1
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
    assert run("srun", "-n2", sys.executable, script).count("so this one trains alone") == 2
    assert [stats_rows(folder)[-1]["global_step"] for folder in "ab"] == [4, 8]
    assert not [*Path().glob("*/.task*")]


@pytest.mark.slurm
@pytest.mark.usefixtures("cluster")
@pytest.mark.parametrize("option", ["--requeue", "--no-requeue"])
def test_only_a_job_that_slurm_will_not_requeue_is_warned(option):
    script = write_script("from flowtrain.callbacks import *\ntrained(ModelSaver())")
    run("sbatch", "--wait", option, ROOT / "examples/train.sbatch", sys.executable, script)
    assert ("cannot requeue" in Path("run/log.log").read_text()) == (option == "--no-requeue")
