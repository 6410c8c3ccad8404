"""A loader's worker processes, which get the signals that are sent to the whole job."""

import contextlib
import os
import re
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from tests.helpers import environment, is_alive, python, wait_until, write_script

pytestmark = pytest.mark.slow

SCRIPT = """
    import multiprocessing, os, sys, time
    from flowtrain.callbacks import InferenceRunner, ModelSaver, ScalarStats

    DATA, (kind, steps) = arrays(24), sys.argv[1:]

    def example(number):
        time.sleep(0.005)
        Path(f"worker-{os.getpid()}").touch()
        return {name: column[number % 24] for name, column in DATA.items()}

    class Examples:
        __len__, __getitem__ = lambda self: 24, lambda self, number: example(number)

    def batch_of(start):
        return jax.tree.map(lambda *rows: np.stack(rows), *map(example, range(start, start + 8)))

    def pooled():
        while True:
            with multiprocessing.get_context("fork").Pool(2) as pool:
                yield from pool.imap(batch_of, range(0, 48, 8))

    def loader():
        if kind == "pool":
            return pooled()
        import torch
        return torch.utils.data.DataLoader(
            Examples(), 8, num_workers=2, persistent_workers=kind == "torch-persistent"
        )

    def with_ids(outputs, batch, ctx):
        return {**classify(outputs, batch, ctx), "id": batch["id"]}

    callbacks = [ModelSaver()]
    if kind != "pool":
        callbacks.append(InferenceRunner(loader(), ScalarStats("id")))
    limits = {"steps_per_epoch": 5, "max_epoch": None, "max_steps": int(steps)}
    run = trainer(*callbacks, model=linear(with_ids), dataflow=loader(), **limits)
    run.state  # which opens the loader before `train` catches signals
    run.train()
    assert history(run, "id") == [3.5 + 8 * (step % 3) for step in range(int(steps))]
"""


@contextlib.contextmanager
def training(kind):
    if kind != "pool":
        pytest.importorskip("torch")
    command = [sys.executable, write_script(SCRIPT), kind, "100000"]
    with (
        open("output", "w") as output,
        subprocess.Popen(
            command, env=environment(), stdout=output, stderr=output, start_new_session=True
        ) as process,
    ):
        try:
            wait_until(
                lambda: process.poll() is not None or [*Path().glob("run/checkpoints/step-*0")]
            )
            assert process.poll() is None, Path("output").read_text()
            yield process
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)


def workers():
    return [pid for path in Path().glob("worker-*") if is_alive(pid := int(path.name[7:]))]


@pytest.mark.parametrize(
    ("kind", "number", "status"),
    [
        ("pool", signal.SIGTERM, 143),
        ("torch", signal.SIGTERM, 143),
        ("torch-persistent", signal.SIGINT, -signal.SIGINT),
        ("torch-persistent", signal.SIGUSR1, 138),
    ],
)
def test_a_signal_to_the_whole_job_leaves_the_workers_until_the_run_is_saved(kind, number, status):
    with training(kind) as process:
        os.killpg(process.pid, number)
        assert process.wait(60) == status, Path("output").read_text()
        wait_until(lambda: not workers(), 20)
    step = int(re.search(r"Stopped by \w+ at step (\d+)", Path("output").read_text())[1])
    assert f"Restored step {step} " in python("script.py", kind, step + 7).stdout


@pytest.mark.parametrize("kind", ["pool", "torch-persistent"])
def test_the_workers_of_a_killed_run_end_and_it_resumes(kind):
    with training(kind) as process:
        process.kill()
        wait_until(lambda: not workers(), 20)
    saved = max(int(path.name[5:]) for path in Path().glob("run/checkpoints/step-*[0-9]"))
    assert "Restored step" in python("script.py", kind, saved + 7).stdout
