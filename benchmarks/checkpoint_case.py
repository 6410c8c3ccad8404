"""Times checkpoints.

checkpoint_case.py stall FOLDER, restore FOLDER ROUNDS, or resume FOLDER STEPS.
"""

import json
import shutil
import sys
import time
from functools import partial
from pathlib import Path

import jax
import numpy as np
import optax
import orbax.checkpoint as ocp
from harness import interleave

from flowtrain import FunctionalModel, SyncMultiDeviceTrainer, TrainConfig
from flowtrain.callbacks import Callback, ModelSaver, PeriodicTrigger, StopTraining
from flowtrain.checkpoint.store import open_checkpoint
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


def gibibyte():
    """Random weights, which compression hardly shrinks."""
    rng = np.random.default_rng(0)
    return {f"layer{i}": rng.standard_normal((4096, 4096), np.float32) for i in range(16)}


def stall(folder):
    params = gibibyte()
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


def seconds(fn):
    began = time.perf_counter()
    result = jax.block_until_ready(fn())  # noqa: F841 (freeing it is not timed)
    return time.perf_counter() - began


def restore(folder, rounds):
    """The seconds of each round to bring 1 GiB from the page cache to a device, and to verify it.

    "flowtrain" finds, verifies and reads a checkpoint as a resume does. "orbax" has its defaults.
    """
    run = trainer(gibibyte(), folder / "run", [ModelSaver()], max_steps=1)
    run.train()
    params = run.state.params
    shardings = {name: array.sharding for name, array in params.items()}
    like = {
        n: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=x.sharding) for n, x in params.items()
    }
    for name, compressed in (("orbax", True), ("uncompressed", False)):
        with ocp.Checkpointer(ocp.PyTreeCheckpointHandler(use_compression=compressed)) as saver:
            saver.save(folder / name, params)

    def with_orbax(name):
        with ocp.Checkpointer(ocp.StandardCheckpointHandler()) as checkpointer:
            return checkpointer.restore(folder / name, like)

    contestants = {
        "flowtrain": lambda: open_checkpoint(folder / "run").read("params", shardings),
        "orbax": partial(with_orbax, "orbax"),
        "uncompressed": partial(with_orbax, "uncompressed"),
        "verify": partial(open_checkpoint, folder / "run"),
    }
    timed = {name: partial(seconds, fn) for name, fn in contestants.items()}
    results = interleave(timed, 1 + int(rounds))  # the first round fills the cache
    shutil.rmtree(folder)
    return {name: times[1:] for name, times in results.items()}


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
    cases = {"stall": stall, "restore": restore, "resume": resume}
    print("result:", json.dumps(cases[case](Path(folder).absolute(), *rest)))
