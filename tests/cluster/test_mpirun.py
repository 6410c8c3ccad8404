"""Against Open MPI's real mpirun on loopback: `make test-mpi`.

Version 5 uses loopback only where there is no other interface, so run it in a network namespace.
"""

import json
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from tests.cluster.launches import LOOPBACK, MPIRUN, mpirun
from tests.helpers import (
    assert_close,
    environment,
    free_ports,
    stats_rows,
    wait_until,
    write_script,
)
from tests.parallel import job

pytestmark = pytest.mark.mpi


@pytest.mark.one_per_server
def test_two_ranks_give_the_answer_of_one_process():
    done = mpirun("-m", job.__name__, "{}")
    assert done.returncode == 0, done.stdout
    assert done.stdout.count("4 cpu devices in 2 processes") == 1
    job.build("whole", devices=2)[0].train()
    assert_close(stats_rows(), stats_rows("whole"), 2e-4)


def test_flowtrain_run_joins_and_a_child_of_a_rank_does_not():
    child = "import flowtrain, jax; flowtrain.init_distributed(); print(jax.process_count())"
    script = write_script(f"""
        def get_config():
            assert python("-c", {child!r}, timeout=60).stdout == "1\\n"
            return config()
    """)
    done = mpirun("-m", "flowtrain", "run", script)
    assert done.returncode == 0, done.stdout
    assert "4 cpu devices in 2 processes" in done.stdout


@pytest.mark.parametrize("number", [signal.SIGUSR1, signal.SIGTERM])
def test_a_signal_to_mpirun_saves_the_run(number):
    version = subprocess.run(["mpirun", "--version"], capture_output=True, text=True).stdout
    if number == signal.SIGTERM and "(Open MPI) 4." not in version:
        pytest.skip("from version 5 on, mpirun kills its ranks within a second")
    script = write_script("""
        from flowtrain import init_distributed
        from flowtrain.callbacks import ModelSaver, PeriodicTrigger
        init_distributed()
        def linger(self, metrics):
            Path("started").touch()
            time.sleep(2)  # longer than mpirun waits by default
        saver = PeriodicTrigger(ModelSaver(), every_k_steps=1000)
        trained(saver, hooks(trigger_step=linger), devices=None, max_epoch=25)
    """)
    grace = ["--mca", "odls_base_sigkill_timeout", "10"] if number == signal.SIGTERM else []
    command = [*MPIRUN, *grace, sys.executable, script]
    with subprocess.Popen(command, env=environment(**LOOPBACK)) as launcher:
        try:
            wait_until(Path("started").exists)
            launcher.send_signal(number)
            assert launcher.wait(100) != 0
        finally:
            launcher.terminate()
    step = json.loads(Path("run/status.json").read_text())["global_step"]
    assert f"Stopped by {number.name} at step {step}." in Path("run/log.log").read_text()
    assert [path.name for path in Path("run/checkpoints").glob("step-*")] == [f"step-{step}"]


def test_ctl_stops_both_ranks_and_saves_the_run():
    script = write_script("""
        from flowtrain import init_distributed
        from flowtrain.callbacks import ModelSaver, PeriodicTrigger
        init_distributed()
        def stop(self, metrics):
            if self.trainer.is_chief and self.global_step == 2:
                self.ctl = subprocess.Popen([sys.executable, *"-m flowtrain ctl run stop".split()])
            time.sleep(0.2)
        saver = PeriodicTrigger(ModelSaver(), every_k_steps=1000)
        trained(saver, hooks(trigger_step=stop), devices=None, max_epoch=100)
    """)
    done = mpirun(script)
    assert done.returncode == 0, done.stdout
    step = json.loads(Path("run/status.json").read_text())["global_step"]
    assert 2 <= step < 400
    assert [path.name for path in Path("run/checkpoints").glob("step-*")] == [f"step-{step}"]


def test_variables_join_processes_that_no_known_launcher_started():
    address = f"127.0.0.1:{free_ports(1)[0]}"
    script = write_script("""
        from flowtrain import init_distributed
        os.environ["JAX_PROCESS_ID"] = str(1 - int(os.environ["OMPI_COMM_WORLD_RANK"]))
        del os.environ["OMPI_COMM_WORLD_SIZE"]
        init_distributed()
        assert (jax.process_count(), jax.process_index()) == (2, int(os.environ["JAX_PROCESS_ID"]))
    """)
    done = mpirun(script, JAX_COORDINATOR_ADDRESS=address, JAX_NUM_PROCESSES="2")
    assert done.returncode == 0, done.stdout
