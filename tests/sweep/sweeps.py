"""What the tests of sweeps and of tables share."""

import json
import subprocess
import sys
from pathlib import Path

from tests.helpers import environment, python, write_script

# A trial's score is a formula of its settings, so that a test knows the winner. If a file is named
# "hold-LR", that trial waits in its second epoch, after a checkpoint, until it is told to stop.
SCRIPT = """
    from flowtrain.callbacks import ModelSaver, SendStat

    def get_config(
        lr: float = 0.1, seed: int = 0, epochs: int = 3, name: str = "a", phone: str = "",
        layers: tuple[int, ...] = (), untyped=0.5, token: str = "", saver: bool = True,
    ):
        if lr == 13 and not Path("fixed").exists():
            raise RuntimeError("unlucky \\x1b[31m")
        if lr == 14 and not Path("fixed").exists():
            os.kill(os.getpid(), signal.SIGKILL)

        def hold(self, metrics):
            with open("steps", "a") as file:
                print(lr, seed, self.global_step, file=file)
            if self.global_step == 6 and (flag := Path(f"hold-{lr}")).exists():
                wait_until(lambda: any(self.trainer.log_dir.glob("checkpoints/step-*")))
                stop, handle = [], signal.getsignal(signal.SIGTERM)
                for number in (signal.SIGTERM, signal.SIGINT, signal.SIGUSR1):
                    signal.signal(number, lambda *args: (stop.append(1), handle(*args)))
                flag.rename(f"held-{lr}")
                wait_until(lambda: stop)
                wait_until(lambda: not Path("linger").exists())

        score = [(lr - 0.2) ** 2 + seed * (0.3 - lr) + 1 / (1 + i) for i in range(epochs)]
        made = config(
            validation(),
            scripted("score", score),
            hooks(provides=(), trigger_step=hold),
            *[ModelSaver()] * saver,
            *([SendStat(phone, "score")] if phone else []),
            model=linear(optimizer=optax.sgd(float("nan") if lr == 99 else lr)),
            dataflow=flow(shuffle=True),
            max_epoch=epochs,
            seed=seed,
            resume=False,
        )
        return SyncMultiDeviceTrainer(made) if seed else made
"""


def score(lr, seed=0, epochs=3):
    return (lr - 0.2) ** 2 + seed * (0.3 - lr) + 1 / epochs


def words(*settings, folder="sweep", goal=("--minimize", "score")):
    if not Path("script.py").exists():
        write_script(SCRIPT)
    return ["sweep", "script.py", *map(str, settings), *goal, "--dir", folder]


def sweep(*settings, devices=1, check=True, **options):
    command = words(*settings, **options)
    return python("-m", "flowtrain", *command, check=check, JAX_NUM_CPU_DEVICES=str(devices))


def start(*settings, **options):
    """A sweep in a process group of its own, as a terminal's job is."""
    with open("sweep.log", "a") as log:
        return subprocess.Popen(
            [sys.executable, "-m", "flowtrain", *words(*settings, **options)],
            env=environment(JAX_NUM_CPU_DEVICES="1"),
            stdout=log,
            stderr=log,
            start_new_session=True,
        )


def table(cli, folder="sweep", *options):
    status, text = cli("status", folder, "--format", "json", *options)
    assert status == 0, text
    return json.loads(text, parse_constant=lambda name: 1 / 0)["runs"]


def steps_taken(lr, seed=0):
    rows = [line.split() for line in Path("steps").read_text().splitlines()]
    return [int(row[2]) for row in rows if row[:2] == [str(lr), str(seed)]]
