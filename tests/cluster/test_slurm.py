"""Against a real one-node Slurm cluster on loopback: `make test-slurm`."""

import itertools
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import pytest

from tests.checkpoint import experiment
from tests.helpers import ROOT, assert_close, environment, stats_rows, wait_until, write_script
from tests.parallel import job as two_ranks

pytestmark = pytest.mark.slurm
LOCAL_SLURM = Path(__file__).with_name("local-slurm")


def run(*command, **env):
    done = subprocess.run(command, env=environment(**env), capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout.strip()


@pytest.fixture
def cluster(request, monkeypatch):
    """The parameter is the preemption grace time. Sockets need a shorter path than tmp_path."""
    with tempfile.TemporaryDirectory() as folder:
        run(LOCAL_SLURM, "start", folder, LOCAL_SLURM_GRACE=str(getattr(request, "param", 0)))
        monkeypatch.setenv("SLURM_CONF", f"{folder}/slurm.conf")
        yield
        run(LOCAL_SLURM, "stop", folder)


def submit(*options, pause=0.2, script=None):
    """The first launch takes at least 84 pauses, and more for validation."""
    command = [script] if script else ["-m", experiment.__name__, "run", "nnx", str(pause)]
    sbatch = ["sbatch", "--parsable", "--exclusive", "--output=job.log", *options]
    return run(*sbatch, ROOT / "examples/train.sbatch", sys.executable, *command)


def field(job, name):
    return re.search(rf"\b{name}=(\S+)", run("scontrol", "show", "job", job))[1]


def wait_for_end(job):
    wait_until(lambda: time.sleep(0.5) or not run("squeue", "--noheader", "--jobs", job), 600)


def wait_for_checkpoint():
    wait_until(lambda: any(Path("run/checkpoints").glob("step-*")))


def assert_requeued_and_whole(job, signal_name):
    wait_for_end(job)
    log = Path("run/log.log").read_text()  # Slurm drops the output of a job that it is ending
    assert field(job, "JobState") == "COMPLETED", log
    assert int(field(job, "Restarts")) >= 1
    assert f"Stopped by {signal_name}" in log
    experiment.build("whole", "nnx").train()
    assert experiment.outcome("run") == experiment.outcome("whole")


def test_a_job_requeues_on_the_time_warning(cluster):
    job = submit("--time=4", pause=0.6)
    assert_requeued_and_whole(job, "SIGUSR1")


def test_a_job_requeues_at_the_time_limit_itself(cluster):
    job = submit("--time=1", "--signal=CONT@1", pause=1)
    assert_requeued_and_whole(job, "SIGTERM")


@pytest.mark.parametrize("cluster", [0, 30], indirect=True)
def test_a_preempted_job_requeues(cluster):
    job = submit()
    wait_for_checkpoint()
    run("sbatch", "--partition=urgent", "--exclusive", "--output=urgent.log", "--wrap=sleep 2")
    assert_requeued_and_whole(job, "SIGTERM")


def test_only_the_warned_task_of_an_array_requeues_and_it_does_not_start_over(cluster):
    script = write_script("""
        from flowtrain.callbacks import ModelSaver
        import signal
        task = os.environ["SLURM_ARRAY_TASK_ID"]
        def warn(self, metrics):
            print("step", task, self.global_step)
            if task == "1" and self.global_step == 3:
                signal.raise_signal(signal.SIGUSR1)
        trained(ModelSaver(), hooks(trigger_step=warn), log_dir=task, resume=False)
    """)
    wait_for_end(submit("--array=0-1", script=script))
    steps = re.findall(r"^step (\d) (\d)", Path("job.log").read_text(), re.MULTILINE)
    assert sorted(steps) == list(itertools.product("01", "12345678"))


@pytest.mark.parametrize("options", [[], ["--signal=TERM"]])
def test_a_cancelled_job_saves_and_stays_cancelled(cluster, options):
    job = submit()
    wait_for_checkpoint()
    run("scancel", *options, job)
    wait_for_end(job)
    assert field(job, "JobState") in (["FAILED", "CANCELLED"] if options else ["CANCELLED"])
    assert field(job, "Restarts") == "0"
    assert "Run the same command to resume" in Path("run/log.log").read_text()


def test_a_job_that_raises_is_not_requeued(cluster):
    job = submit(
        script=write_script("from flowtrain.callbacks import *\ntrained(ModelSaver(), crash_at(5))")
    )
    wait_for_end(job)
    assert (field(job, "JobState"), field(job, "Restarts")) == ("FAILED", "0")


def test_the_haiku_example_runs_from_its_yaml_file(cluster):
    files = [ROOT / f"examples/haiku_mlp.{kind}" for kind in ("py", "yaml")]
    command = [Path(sys.executable).with_name("flowtrain"), "run", files[0], "--config", files[1]]
    run("sbatch", "--wait", ROOT / "examples/train.sbatch", *command)
    last = stats_rows("train_log/haiku_mlp")[-1]
    assert last["epoch_num"] == 20
    assert last["val-error"] < 0.05


def test_srun_with_two_tasks_trains_as_one_job(cluster):
    output = run("srun", "-n", "2", sys.executable, "-m", two_ranks.__name__, "{}")
    assert output.count("4 cpu devices in 2 processes") == 1
    two_ranks.build("whole", devices=2)[0].train()
    assert_close(stats_rows(), stats_rows("whole"), 2e-4)
