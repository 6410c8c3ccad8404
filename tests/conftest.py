import gc
import os
import sys
from pathlib import Path

import pytest

# Before JAX starts. Tests choose among the devices, whatever their kind.
os.environ["JAX_NUM_CPU_DEVICES"] = "8"
os.environ.setdefault("JAX_PLATFORMS", "cpu")
# Tests compile many like programs, in many processes.
os.environ.setdefault("JAX_COMPILATION_CACHE_DIR", str(Path(__file__).parents[1] / ".jax_cache"))
os.environ.setdefault("JAX_DISABLE_MOST_OPTIMIZATIONS", "1")  # it halves the compiling
os.environ["JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS"] = "0"
for name in [name for name in os.environ if name.startswith("SLURM_")]:
    del os.environ[name]  # inside a real job, a signal test must not requeue it

gc.set_threshold(100_000)  # tracing makes millions of objects, and JAX's caches keep most of them

pytest.register_assert_rewrite("tests.helpers")

from flowtrain.step import fusing  # noqa: E402
from tests import shared_programs  # noqa: E402
from tests.server import Server  # noqa: E402


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call():
    """On an accelerator, a test that asks for more devices than the machine has is skipped."""
    try:
        return (yield)
    except ValueError as error:
        if os.environ["JAX_PLATFORMS"] != "cpu" and "devices, but JAX has" in str(error):
            pytest.skip("it needs more devices")
        raise


@pytest.fixture(autouse=True)
def _quick_steps(request, monkeypatch):
    """Tests share compiled programs, and a run of 8 steps does not read 400 batches ahead."""
    if not request.node.get_closest_marker("as_for_users"):
        monkeypatch.setattr("jax._src.pjit._pjit_lower", shared_programs.lower_once)
        monkeypatch.setattr(fusing, "_MOST_STEPS", 8)


@pytest.fixture(autouse=True)
def _own_folder(tmp_path, monkeypatch):
    """Each test runs in an empty folder, with an empty cache and no way to a real download."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("FLOWTRAIN_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("FLOWTRAIN_MIRROR", (tmp_path / "no-mirror").as_uri())
    monkeypatch.setenv("no_proxy", "127.0.0.1")


@pytest.fixture
def server():
    with Server() as running:
        yield running


@pytest.fixture
def cli(monkeypatch, capsys):
    """Runs a command in this process. Returns its status and output."""
    from flowtrain.cli.main import main

    monkeypatch.setattr(sys, "argv", [*sys.argv])
    monkeypatch.setattr(sys, "path", [*sys.path])

    def run(*arguments):
        capsys.readouterr()
        try:
            status = main(list(map(str, arguments)))
        except SystemExit as ending:
            status = ending.code
        return status, "".join(capsys.readouterr())

    return run


@pytest.fixture
def real_data():
    if not os.environ.get("FLOWTRAIN_TEST_DATA"):
        pytest.skip("set FLOWTRAIN_TEST_DATA to the folder of real data")
    return Path(os.environ["FLOWTRAIN_TEST_DATA"])


@pytest.fixture
def _fashion_mnist():
    if not Path("/usr/share/datasets/fashion-mnist").is_dir():
        pytest.skip("install Debian's dataset-fashion-mnist")


@pytest.fixture
def calls(monkeypatch):
    """The number of steps in each call to the devices."""
    from flowtrain.learner.learner import Learner
    from flowtrain.loop import feed

    sizes, update = [], Learner.update

    def counted(self, batches, start, stop, step):
        sizes.append(stop - start)
        return update(self, batches, start, stop, step)

    monkeypatch.setattr(feed, "_GATHERING_SECONDS", 60)
    monkeypatch.setattr(Learner, "update", counted)
    return sizes
