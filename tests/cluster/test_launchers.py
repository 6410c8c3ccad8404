"""What init_distributed asks of JAX under each launcher's variables. Nothing really joins."""

import os
import socket
from pathlib import Path
from unittest import mock

import pytest
from jax._src import cloud_tpu_init
from jax._src.clusters import GkeTpuCluster, cloud_tpu_cluster

from flowtrain._util.log import logger
from tests.cluster.launches import (
    DECLARED,
    GKE_TPU,
    INDEXED_JOB,
    OPEN_MPI_4,
    OPEN_MPI_5,
    POD,
    SRUN,
)

MULTISLICE = {
    "MEGASCALE_NUM_SLICES": "3",
    "MEGASCALE_SLICE_ID": "2",
    "MEGASCALE_COORDINATOR_ADDRESS": "first.svc:8080",
}
ALL = [SRUN, OPEN_MPI_4, OPEN_MPI_5, GKE_TPU, INDEXED_JOB, DECLARED]


@pytest.fixture
def warnings(monkeypatch):
    said = []
    monkeypatch.setattr(logger, "warning", lambda text, *values: said.append(text % values))
    return said


@pytest.fixture(autouse=True)
def metadata(monkeypatch):
    """Stands in for a TPU VM's metadata server, and lists what it was asked."""
    server = mock.Mock(answers={"agent-worker-number": "1", "tpu-env": "TYPE: 'V4'"})
    server.side_effect = lambda key: (server.answers[key], 200)
    monkeypatch.setattr(cloud_tpu_cluster, "get_metadata", server)
    monkeypatch.setattr(cloud_tpu_cluster.BaseTpuCluster, "wait_for_coordinator", lambda *_: None)
    monkeypatch.setattr(socket, "getaddrinfo", lambda *_, **__: pytest.fail("a real lookup"))
    monkeypatch.setattr(socket.socket, "connect", lambda *_: pytest.fail("a real connection"))
    return server


@pytest.fixture
def _tpu_chips(monkeypatch):
    for module in (cloud_tpu_init, cloud_tpu_cluster):
        monkeypatch.setattr(module, "running_in_cloud_tpu_vm", True)


@pytest.mark.parametrize(
    ("variables", "host", "size", "rank"),
    [
        (SRUN, "node07", 4, 3),
        ({**SRUN, "SLURM_STEP_NODELIST": "r[2-3]n[009,011-012]-ib,login"}, "r2n009-ib", 4, 3),
        (OPEN_MPI_4, "10.0.0.1", 4, 3),
        ({**OPEN_MPI_4, "OMPI_MCA_orte_hnp_uri": "1.0;tcp6://[fe80::1,fd::2]:9"}, "[fd::2]", 4, 3),
        (OPEN_MPI_5, "gpu-a", 4, 3),
        ({**OPEN_MPI_5, "OMPI_COMM_WORLD_RANK": "0", "PMIX_HOSTNAME": "gpu-a.lab"}, "gpu-a", 4, 0),
        ({**OPEN_MPI_5, "OMPI_COMM_WORLD_LOCAL_SIZE": "4"}, "127.0.0.1", 4, 3),
        ({**SRUN, "SLURM_STEP_NUM_TASKS": "2", "SLURM_PROCID": "0", **OPEN_MPI_5}, "gpu-a", 4, 3),
        (GKE_TPU, "t-0.svc", 2, 1),
        ({**INDEXED_JOB, **GKE_TPU, **MULTISLICE}, "first.svc", 6, 5),
        (INDEXED_JOB, "my-job-0.pods.lab.svc.cluster.local", 4, 3),
        ({**INDEXED_JOB, "JAX_COORDINATOR_ADDRESS": "boss.pods:1234"}, "boss.pods", 4, 3),
        ({**INDEXED_JOB, **DECLARED}, "h0", 4, 2),
        (DECLARED, "h0", 4, 2),
    ],
)
def test_a_process_finds_its_place(joining, metadata, variables, host, size, rank):
    joined = joining(variables)
    assert (joined.host, joined.size, joined.rank) == (host, size, rank)
    assert not metadata.called


@pytest.mark.parametrize(
    "variables",
    [
        {},
        POD,
        {**POD, "TPU_WORKER_HOSTNAMES": "localhost", "TPU_WORKER_ID": "0"},
        {**INDEXED_JOB, "JAX_NUM_PROCESSES": "1"},
        {**GKE_TPU, "TPU_PROCESS_BOUNDS": "1,1,1"},
        {"SLURM_JOB_ID": "812", "SLURM_NTASKS": "4"},
        {**SRUN, "OMPI_COMM_WORLD_SIZE": "1", "OMPI_COMM_WORLD_RANK": "0"},
        *({**variables, "FLOWTRAIN_INDEPENDENT": "1"} for variables in ALL),
        {**INDEXED_JOB, "FLOWTRAIN_EVAL": "run"},
        {**GKE_TPU, "FLOWTRAIN_CHECK": "1"},
    ],
)
def test_a_process_on_its_own_joins_nothing_and_asks_nobody(joining, metadata, warnings, variables):
    assert joining(variables) is None
    assert (metadata.call_count, warnings) == (0, [])


@pytest.mark.parametrize(
    ("variables", "seconds"),
    [(SRUN, 300), (INDEXED_JOB, 1800), ({**INDEXED_JOB, "FLOWTRAIN_JOIN_SECONDS": "7200"}, 7200)],
)
def test_pods_have_time_to_get_their_nodes(joining, variables, seconds):
    joining(variables)
    assert joining.seconds == seconds


@pytest.mark.parametrize(
    ("variables", "missing"),
    [
        ({**POD, "JOB_COMPLETION_INDEX": "3"}, "JAX_NUM_PROCESSES"),
        ({"JAX_COORDINATOR_ADDRESS": "h0:1234"}, "JAX_NUM_PROCESSES"),
        ({**POD, "JAX_NUM_PROCESSES": "4"}, "JAX_PROCESS_ID"),
    ],
)
def test_a_job_that_may_be_trials_must_say_what_it_is(joining, variables, missing):
    with pytest.raises(RuntimeError, match=f"because {missing} is not set"):
        joining(variables)
    assert joining({**variables, "FLOWTRAIN_INDEPENDENT": "1"}) is None


@pytest.mark.parametrize(
    ("variables", "message"),
    [
        ({**OPEN_MPI_4, "OMPI_COMM_WORLD_RANK": "0"}, "Rank 0 is on gpu-b.*host, 10.0.0.1"),
        ({**OPEN_MPI_5, "OMPI_COMM_WORLD_RANK": "0"}, "JAX_COORDINATOR_ADDRESS=gpu-b:1234"),
        ({**OPEN_MPI_5, "PMIX_NAMESPACE": "other"}, "mpirun -x JAX_COORDINATOR_ADDRESS"),
        ({**DECLARED, "JAX_COORDINATOR_ADDRESS": ""}, "but not JAX_COORDINATOR_ADDRESS"),
        ({**DECLARED, "JAX_COORDINATOR_ADDRESS": "h0"}, "must be 'host:port'"),
        ({**DECLARED, "JAX_PROCESS_ID": "$(RANK)"}, "JAX_PROCESS_ID must be a whole number"),
        ({**INDEXED_JOB, "JAX_NUM_PROCESSES": "3"}, "from 0 to 2, but it is 3"),
        ({**SRUN, "FLOWTRAIN_INDEPENDENT": "no"}, "INDEPENDENT must be 1 or 0, but it is 'no'"),
        ({"TPU_WORKER_HOSTNAMES": "a,b"}, "TPU_WORKER_ID must be a whole number.*not set"),
    ],
)
def test_a_job_that_cannot_meet_says_why(joining, variables, message):
    with pytest.raises((RuntimeError, ValueError), match=message):
        joining(variables)


def test_pods_with_no_subdomain_are_told_to_get_one(joining, monkeypatch):
    monkeypatch.setattr(socket, "getfqdn", lambda: "my-job-3")
    with pytest.raises(RuntimeError, match="headless Service"):
        joining(INDEXED_JOB)


def test_the_ranks_of_a_job_share_a_port_that_the_next_job_does_not(joining):
    for job, other_rank, other_job in [
        (SRUN, {"SLURM_PROCID": "1", "SLURM_NODEID": "0"}, {"SLURM_STEP_ID": "1"}),
        (OPEN_MPI_5, {"OMPI_COMM_WORLD_RANK": "1"}, {"PMIX_NAMESPACE": "prterun-gpu-a-31440@1"}),
    ]:
        assert joining(job).port == joining(job | other_rank).port != joining(job | other_job).port
        assert joining({**job, "JAX_COORDINATOR_PORT": "1234"}).port == 1234


@pytest.mark.parametrize("variables", ALL)
def test_a_child_does_not_join_in_its_parents_place(joining, monkeypatch, variables):
    assert joining(variables)
    inherited = joining.environment
    assert joining(inherited)  # as after exec
    monkeypatch.setattr(os, "getpid", lambda: 1)
    assert joining(inherited) is None


def test_a_job_that_a_joined_process_submits_joins(joining, monkeypatch):
    joining(SRUN)
    monkeypatch.setattr(os, "getpid", lambda: 1)
    assert joining({**joining.environment, "SLURM_JOB_ID": "813"}).size == 4


@pytest.mark.parametrize(
    "more",
    [
        {},
        MULTISLICE,
        {**MULTISLICE, "TPU_WORKER_HOSTNAMES": "localhost", "TPU_WORKER_ID": "0"},
        {"TPU_PROCESS_ADDRESSES": "a:8471,a:8472,b:8471,b:8472"},
    ],
)
def test_on_gke_it_agrees_with_jaxs_detector(joining, more):
    with mock.patch.dict(os.environ, GKE_TPU | more):
        host = GkeTpuCluster.get_coordinator_address(1, None).split(":")[0]
        expected = host, GkeTpuCluster.get_process_count(), GkeTpuCluster.get_process_id()
    joined = joining(GKE_TPU | more)
    assert (joined.host, joined.size, joined.rank) == expected


def test_gke_may_list_the_hosts_in_a_file(joining):
    Path("hosts").write_text("a:8471,b:8471,c:8471\n")
    joined = joining({**GKE_TPU, "TPU_PROCESS_ADDRESSES_PATH": "hosts"})
    assert (joined.host, joined.size) == ("a", 3)


@pytest.mark.usefixtures("_tpu_chips")
def test_a_tpu_vm_joins_the_hosts_that_its_metadata_lists(joining, metadata):
    metadata.answers["worker-network-endpoints"] = "w0:1:10.0.0.5,w1:2:10.0.0.6"
    joined = joining({})
    assert (joined.host, joined.size, joined.rank, joined.gpus) == ("10.0.0.5", 2, 1, None)
    metadata.answers["worker-network-endpoints"] = "w0:1:10.0.0.5"
    assert joining({}) is None


@pytest.mark.usefixtures("_tpu_chips")
@pytest.mark.parametrize(
    ("variables", "platforms"),
    [
        ({}, "cpu"),
        (GKE_TPU, "cpu"),
        ({"TPU_SKIP_MDS_QUERY": "1"}, "tpu,cpu"),
        ({"TPU_PROCESS_BOUNDS": "1,1,1"}, "tpu,cpu"),
        ({"TPU_WORKER_HOSTNAMES": "localhost"}, "tpu,cpu"),
    ],
)
def test_a_tpu_vm_that_works_alone_asks_nobody(joining, metadata, variables, platforms):
    assert joining(variables, platforms) is None
    assert not metadata.called


FOUR = {"CUDA_VISIBLE_DEVICES": "4,5,6,7"}
TWO_OF_FOUR = {**SRUN, "CUDA_VISIBLE_DEVICES": "2,3", "SLURM_GPUS_ON_NODE": "4"}
CLOSEST = {**SRUN, **FOUR, "SLURM_GPUS_ON_NODE": "8", "SLURM_GPU_BIND": "closest"}


@pytest.mark.parametrize(
    ("variables", "installed", "gpus"),
    [
        (OPEN_MPI_5, 8, [4, 5, 6, 7]),
        (OPEN_MPI_5, 0, [1]),
        ({**OPEN_MPI_5, **FOUR}, 8, [2, 3]),
        ({**OPEN_MPI_5, "CUDA_VISIBLE_DEVICES": "5"}, 8, None),
        ({**OPEN_MPI_5, "CUDA_VISIBLE_DEVICES": ""}, 8, None),
        ({**OPEN_MPI_5, "OMPI_COMM_WORLD_LOCAL_SIZE": "1"}, 8, None),
        ({**OPEN_MPI_5, "ROCR_VISIBLE_DEVICES": "0,1,2,3", "HIP_VISIBLE_DEVICES": "0,1"}, 0, [1]),
        ({**OPEN_MPI_5, "JAX_LOCAL_DEVICE_IDS": "7"}, 8, None),  # JAX reads it
        (SRUN, 0, None),
        (SRUN, 4, [2, 3]),
        ({**SRUN, **FOUR, **DECLARED}, 0, [2, 3]),
        ({**SRUN, "ROCR_VISIBLE_DEVICES": "0,1,2,3"}, 0, [2, 3]),
        ({**TWO_OF_FOUR, "SLURM_TRES_BIND": "gres/gpu:per_task:2"}, 0, None),
        ({**SRUN, **FOUR, "SLURM_GPUS_PER_TASK": "2", "SLURM_GPU_BIND": "none"}, 0, [2, 3]),
        (CLOSEST, 0, None),
        ({**CLOSEST, "SLURM_STEP_TASKS_PER_NODE": "4(x2)"}, 0, [1]),
    ],
)
def test_a_process_takes_its_own_gpus(joining, warnings, variables, installed, gpus):
    assert joining(variables, installed=installed).gpus == gpus
    assert warnings == []
    assert joining(variables, installed=installed, local_devices=[6]).gpus == [6]


@pytest.mark.parametrize(("count", "warning"), [(3, "leaves 1 idle"), (1, "2 processes for 1 GPU")])
def test_gpus_that_do_not_go_round_are_reported(joining, warnings, count, warning):
    joining({**SRUN, "SLURM_LOCALID": "0", "SLURM_GPUS_ON_NODE": str(count)})
    assert warning in warnings[0]


def test_tasks_that_share_a_sockets_gpus_are_refused(joining):
    with pytest.raises(RuntimeError, match="Use --gpus-per-task"):
        joining({**CLOSEST, "SLURM_STEP_TASKS_PER_NODE": "8(x2)"})
