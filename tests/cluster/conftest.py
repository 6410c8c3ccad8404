import os
import socket
import tempfile
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import jax
import pytest

from flowtrain import init_distributed
from flowtrain.cluster import gpus
from tests.cluster.launches import run

LOCAL_SLURM = Path(__file__).with_name("local-slurm")


class Joined(NamedTuple):
    host: str
    port: int
    size: int
    rank: int
    gpus: list[int] | None


@pytest.fixture
def joining(monkeypatch):
    """Runs init_distributed with only these variables, and returns what it asked of JAX, if
    anything. It can reach no network.
    """

    def join(variables, platforms="", installed=0, **options):
        with (
            mock.patch.dict(os.environ, variables, clear=True),
            mock.patch.object(type(jax.config), "values", {"jax_platforms": platforms}),
            mock.patch.object(jax.config, "update"),
            mock.patch.object(jax.distributed, "initialize") as initialize,
            mock.patch.object(gpus, "installed", return_value=installed),
            mock.patch.object(socket, "getaddrinfo", side_effect=AssertionError("a lookup")),
            mock.patch.object(socket.socket, "connect", side_effect=AssertionError("a connection")),
            mock.patch("sys.excepthook"),
        ):
            init_distributed(**options)
            join.environment = dict(os.environ)
        if not initialize.called:
            return None
        (address, size, rank, devices), keywords = initialize.call_args
        assert keywords["cluster_detection_method"] == "deactivate"
        join.seconds = keywords["initialization_timeout"]
        host, port = address.rsplit(":", 1)
        return Joined(host, int(port), size, rank, devices)

    monkeypatch.setattr(socket, "getfqdn", lambda: "my-job-3.pods.lab.svc.cluster.local")
    return join


@pytest.fixture
def cluster(request, monkeypatch):
    """The parameter is the preemption grace time. Sockets need a shorter path than tmp_path."""
    with tempfile.TemporaryDirectory() as folder:
        grace = str(getattr(request, "param", 0))
        run(LOCAL_SLURM, "start", folder, LOCAL_SLURM_GRACE=grace, LOCAL_SLURM_GPUS="4")
        monkeypatch.setenv("SLURM_CONF", f"{folder}/slurm.conf")
        yield
        run(LOCAL_SLURM, "stop", folder)
