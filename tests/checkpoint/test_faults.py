"""Signals, and a second process in the same folder."""

import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from flowtrain.callbacks import Inferencer, InferenceRunner, ModelSaver
from tests.checkpoint import experiment
from tests.helpers import environment, flow, history, hooks, trained, trainer


def launch(folder, kind, pause=0.02):
    command = [sys.executable, "-m", experiment.__name__, folder, kind, str(pause)]
    return subprocess.Popen(
        command, env=environment(), stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
    )


def read_until(process, text):
    return any(text in line for line in iter(process.stdout.readline, ""))


@pytest.mark.slow
def test_a_second_process_is_refused_and_a_dead_ones_lock_is_no_obstacle():
    with launch("run", "linen", pause=0.5) as process:
        try:
            assert read_until(process, "<training>")
            with pytest.raises(RuntimeError, match=rf"Another live process \({process.pid} on "):
                trained(resume=False)
            assert not Path("run/previous").exists()
        finally:
            process.kill()
    assert trained(resume=False).global_step == 8


def signal_at(step, *numbers):
    def trigger_step(self, metrics):
        for number in numbers if self.global_step == step else ():
            signal.raise_signal(number)

    return hooks(provides=(), trigger_step=trigger_step)


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGUSR1, signal.SIGINT])
def test_a_signal_saves_at_the_next_step_boundary(number):
    before, errors = signal.getsignal(number), []
    listener = hooks(on_error=lambda self, error: errors.append(error))
    repeats = [number] if number == signal.SIGINT else [number, number]
    with pytest.raises(KeyboardInterrupt if number == signal.SIGINT else SystemExit) as caught:
        trained(ModelSaver(), signal_at(6, *repeats), listener)
    assert number == signal.SIGINT or caught.value.code == 128 + number
    assert errors == [caught.value]
    assert sorted(os.listdir("run/checkpoints")) == ["step-4", "step-6"]
    assert signal.getsignal(number) is before


def test_only_a_second_ctrl_c_aborts():
    run = trainer(ModelSaver(), signal_at(3, signal.SIGINT, signal.SIGINT))
    with pytest.raises(KeyboardInterrupt):
        run.train()
    assert not Path("run/checkpoints").exists()
    run.config.callbacks.pop()
    run.train()
    assert history(run, "loss") == history(trained(log_dir="unbroken"), "loss")


@pytest.mark.slow
def test_a_signal_between_validation_batches_saves_at_once_and_the_validation_is_redone():
    batches = []

    class Signal(Inferencer):
        def update(self, outputs, values, batch):
            batches.append(batch["id"][0])
            if len(batches) == 1 + 6 + 2:  # the trial, one pass and two batches
                signal.raise_signal(signal.SIGTERM)

        def result(self):
            return {"batches": 6}

    def launch(folder):
        runner = InferenceRunner(flow(48, 8), Signal(), prefix="last")
        experiment.build(folder, "nnx", epochs=4, more=[runner]).train()

    with pytest.raises(SystemExit):
        launch("broken")
    assert len(batches) == 9
    assert "step-14" in os.listdir("broken/checkpoints")
    launch("broken")
    launch("whole")
    assert experiment.outcome("broken") == experiment.outcome("whole")
