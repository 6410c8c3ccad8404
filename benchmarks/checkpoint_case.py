"""Times checkpoints: checkpoint_case.py stall FOLDER, or checkpoint_case.py resume FOLDER STEPS."""

import json
import shutil
import sys
import time
from pathlib import Path

import jax
import numpy as np
import optax
import orbax.checkpoint as ocp

from flowtrain import FunctionalModel, SyncMultiDeviceTrainer, TrainConfig
from flowtrain.callbacks import Callback, ModelSaver, PeriodicTrigger, StopTraining
from flowtrain.dataflow import BatchData, DataFromArrays


def trainer(params, folder, callbacks, **options):
    def forward(params, batch, ctx):
        return sum(leaf.ravel()[0] for leaf in jax.tree.leaves(params)) * batch["x"]

    model = FunctionalModel(params, forward, lambda out, *_: {"loss": out**2}, optax.sgd(1e-3))
    data = BatchData(DataFromArrays({"x": np.linspace(0, 1, 60_000)}, shuffle=True), 32)
    config = TrainConfig(model=model, dataflow=data, callbacks=callbacks, log_dir=folder, **options)
    return SyncMultiDeviceTrainer(config, devices=1)


class Stopwatch(Callback):
    """The time between the ends of steps. The last gap holds a save, and the step after it."""

    def __init__(self):
        self.gaps, self.last = [], None

    def trigger_step(self, metrics):
        jax.block_until_ready(self.trainer.state)
        if self.last is not None:
            self.gaps.append(time.perf_counter() - self.last)
        self.last = time.perf_counter()


def stall(folder):
    """1 GiB of random weights, which no compression shrinks."""
    rng = np.random.default_rng(0)
    params = {f"layer{i}": rng.standard_normal((4096, 4096), np.float32) for i in range(16)}
    watch = Stopwatch()
    saver = PeriodicTrigger(ModelSaver(1), every_k_steps=10)
    run = trainer(params, folder / "run", [watch, saver], steps_per_epoch=11, max_epoch=1)
    run.train()
    held_up = watch.gaps[-1] - min(watch.gaps[:-1])  # the first steps are slow for other reasons
    with ocp.Checkpointer(ocp.StandardCheckpointHandler()) as checkpointer:
        began = time.perf_counter()
        checkpointer.save(folder / "orbax", run.state.params)
        synchronous = time.perf_counter() - began
    shutil.rmtree(folder)
    return {"flowtrain": held_up, "orbax": synchronous}


class FirstStep(Callback):
    def trigger_step(self, metrics):
        self.loss, self.time = metrics["loss"], time.perf_counter()
        raise StopTraining


def resume(folder, steps):
    """From making the trainer to the end of the first step, in a copy of a run of `steps` steps."""
    params, steps = {"w": np.ones(1, np.float32)}, int(steps)
    if not folder.exists():
        trainer(params, folder, [ModelSaver()], steps_per_epoch=steps, max_epoch=1).train()
        return None
    copy, first = shutil.copytree(folder, folder.with_name("copy")), FirstStep()
    began = time.perf_counter()
    trainer(params, copy, [first], steps_per_epoch=steps, max_epoch=2).train()
    shutil.rmtree(copy)
    return first.time - began


if __name__ == "__main__":
    case, folder, *rest = sys.argv[1:]
    print(
        "result:",
        json.dumps({"stall": stall, "resume": resume}[case](Path(folder).absolute(), *rest)),
    )
