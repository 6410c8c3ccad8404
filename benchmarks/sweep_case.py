"""Sweeps of a small MLP on Fashion-MNIST: unbroken, killed twice, and searched with pruning.

    python benchmarks/sweep_case.py FOLDER SEARCH_SEED...

This file is also the script that the sweeps train.
"""

import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import flax.linen as nn
import optax

from flowtrain import ModelDesc, TrainConfig
from flowtrain.callbacks import ClassificationError, InferenceRunner, ModelSaver, ScalarStats
from flowtrain.dataflow import BatchData, dataset, random_split

GRID = ["--lr", "1e-5,1e-4,1e-3,1e-2,1e-1,1", "--width", "32,128"]
SEARCHES = {"the grid's values": GRID, "a range": ["--lr", "1e-5:1:log", "--width", "32,128"]}


class Mlp(ModelDesc):
    def __init__(self, lr, width):
        self.lr, self.width = lr, width

    def build(self, rngs):
        return nn.Sequential([nn.Dense(self.width), nn.relu, nn.Dense(10)])

    def forward(self, net, batch, ctx):
        return net(batch["image"].reshape(-1, 784) / 255)

    def loss(self, logits, batch, ctx):
        return {
            "loss": optax.softmax_cross_entropy_with_integer_labels(logits, batch["label"]),
            "error": logits.argmax(-1) != batch["label"],
        }

    def optimizer(self):
        return optax.inject_hyperparams(optax.adam)(learning_rate=self.lr)


def get_config(lr: float = 1e-3, width: int = 128, seed: int = 0, epochs: int = 10):
    train, held_out = random_split(dataset.FashionMnist("train"), [5 / 6, 1 / 6])
    scores = [ClassificationError("error", "val-error"), ScalarStats("loss")]
    return TrainConfig(
        model=Mlp(lr, width),
        dataflow=BatchData(train, 128),
        callbacks=[ModelSaver(1), InferenceRunner(BatchData(held_out, 1000), scores)],
        max_epoch=epochs,
        seed=seed,
    )


def start(folder, settings):
    command = ["sweep", __file__, *settings, "--minimize", "val-error", "--dir", folder]
    return subprocess.Popen([sys.executable, "-m", "flowtrain", *command], start_new_session=True)


def finish(folder, settings):
    if start(folder, settings).wait():
        raise SystemExit(f"The sweep in {folder} failed.")
    command = [sys.executable, "-m", "flowtrain", "status", folder, "--format", "json"]
    return json.loads(subprocess.check_output(command))["runs"]


def killed(folder):
    """First only the sweep's own process is killed, and then all its processes, in mid-trial."""
    for trial, kill in (("lr=0.0001,width=128", os.kill), ("lr=0.01,width=32", os.killpg)):
        process = start(folder, GRID)
        while not any((folder / trial / "checkpoints").glob("step-*")):
            if process.poll() is not None:
                raise SystemExit(f"The sweep in {folder} ended before it could be killed.")
            time.sleep(0.01)
        kill(process.pid, signal.SIGKILL)
        process.wait()
        if json.loads((folder / trial / "trial.json").read_text())["state"] != "unfinished":
            raise SystemExit(f"The kill came after {trial} had ended. Use a new folder.")
    return finish(folder, GRID)


def described(runs):
    best, steps = runs[0], sum(run["steps"] for run in runs)
    return {"settings": best["settings"], "error": best["value"], "steps": steps}


def main(scratch, seeds):
    grid = finish(scratch / "grid", GRID)
    searches = {name: [] for name in SEARCHES}
    for number, (name, settings) in enumerate(SEARCHES.items()):
        for seed in seeds:
            search = [*settings, "--trials", "12", "--search-seed", seed]
            searches[name].append(described(finish(scratch / f"search-{number}-{seed}", search)))
    is_same = killed(scratch / "killed") == grid
    print("result:", json.dumps({"grid": described(grid), "searches": searches, "same": is_same}))


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2:])
