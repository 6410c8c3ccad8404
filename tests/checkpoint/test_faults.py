"""Real processes, killed at random moments. FLOWTRAIN_KILLS sets how many kills each test makes."""

import collections
import itertools
import os
import random
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

from flowtrain.callbacks import Inferencer, InferenceRunner, ModelSaver
from tests.checkpoint import experiment
from tests.helpers import environment, flow, hooks, trained, trainer, wait_until

KILLS = int(os.environ.get("FLOWTRAIN_KILLS", 4))
SIGNALS = [signal.SIGKILL, signal.SIGTERM, signal.SIGKILL, signal.SIGINT]


def launch(folder, kind, pause=0.02):
    command = [sys.executable, "-m", experiment.__name__, folder, kind, str(pause)]
    return subprocess.Popen(
        command, env=environment(), stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
    )


def read_until(process, text):
    return any(text in line for line in iter(process.stdout.readline, ""))


def aim(process, folder, moment, rng):
    read_until(process, "<training>")
    if moment == "validation":
        for _ in range(rng.randint(1, 2)):
            read_until(process, "<validating>")
        time.sleep(rng.uniform(0, 0.06))
    elif moment == "save":
        for _ in range(rng.randint(0, 2)):
            read_until(process, "Saved")
        wait_until(lambda: any(Path(folder).glob("*/.partial-*")) or process.poll() is not None)
        time.sleep(rng.uniform(0, 0.03))
    else:
        time.sleep(rng.uniform(0, 2))


@pytest.mark.parametrize("kind", ["linen", "nnx"])
def test_a_run_killed_anywhere_ends_with_the_same_bits(kind):
    experiment.build("whole", kind).train()
    expected = experiment.outcome("whole")
    assert len({row.get("learning_rate") for row in expected["stats"]}) > 3
    assert len(expected["stats"]) < 12 * 7  # patience ran out
    rng, kills, runs = random.Random(kind), collections.Counter(), 0
    plan = itertools.cycle(itertools.product(range(3), range(4)))
    while kills.total() < KILLS:
        runs += 1
        folder = f"broken{runs}"
        while not Path(folder, "finished.json").exists():
            turn, index = next(plan)
            number, moment = SIGNALS[index], ["save", "validation", "any"][(turn + index) % 3]
            with launch(folder, kind) as process:
                if kills.total() < KILLS:
                    aim(process, folder, moment, rng)
                    process.send_signal(number)
                output = process.communicate(timeout=200)[0]
            if not Path(folder, "finished.json").exists():
                assert process.returncode in (-number, 128 + number), output
                kills[number.name, moment] += 1
        assert experiment.outcome(folder) == expected
        assert not list(Path(folder).glob("*/damaged-*"))
    print(f"{kills.total()} kills in {runs} runs: {dict(kills)}", file=sys.stderr)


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
    with pytest.raises(RuntimeError, match="Make a new one"):
        run.train()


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
