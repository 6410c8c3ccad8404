"""One process of a job with extra state, a StepCallback, a rollback and a pause.

python -m tests.parallel.open_job '{"rank": 0, "port": 1234, "sharded": true}'
"""

import json
import sys
from pathlib import Path

import jax
import numpy as np
from jax.experimental import multihost_utils

from flowtrain import PauseTraining, ShardedTrainer, SyncMultiDeviceTrainer, init_distributed
from flowtrain.callbacks import (
    DivergenceGuard,
    Inferencer,
    InferenceRunner,
    LayerStats,
    ModelSaver,
    Monitor,
    PeriodicTrigger,
    StepCallback,
)
from flowtrain.dataflow import BatchData, DataFromArrays
from tests.helpers import arrays, config, flow, hooks, injected
from tests.model.carrying import Carrying


class Model(Carrying):
    def optimizer(self):
        return injected(0.5, momentum=0.0)


class Hardest(StepCallback):
    every, provides = 8, ("hardest",)

    def inside_step(self, step):
        return step.batch["id"][step.values["loss"].argmax()]

    def after_step(self, global_step, result):
        self.trainer.monitors.put_scalar("hardest", result)


class OnlyInChief(Inferencer):
    def update(self, outputs, values, batch):
        self.last = values["loss"].sum() if self.trainer.is_chief else 0

    def result(self):
        return {"last": self.last}


class Guesses(Inferencer):
    def update(self, outputs, values, batch):
        self.last = outputs.sum()

    def result(self):
        return {"guesses": self.last}


class SetAgain(Monitor):
    """It runs in the chief alone, and between the steps at which the processes compare notes."""

    def process_scalars(self, records):
        self.trainer.hyperparams["momentum"] = 1e-6 * records[-1].step


def lower_rate_in_chief(self):
    if self.trainer.is_chief:
        self.trainer.hyperparams["learning_rate"] = 0.1


def pause_in_one(self):
    if self.global_step == 6 and jax.process_index() == 1:
        raise PauseTraining


def build(folder, sharded, devices=None):
    data = arrays(16 * 14)
    data["x"][16 * 9] = np.nan
    unsuited_to_loss = InferenceRunner(flow(21, 8), Guesses(), "ids", lambda n, b, c: b["id"])
    settings = config(
        ModelSaver(),
        DivergenceGuard(max_tries=1),
        Hardest(),
        LayerStats(8),
        PeriodicTrigger(InferenceRunner(flow(21, 8), OnlyInChief()), every_k_steps=8),
        PeriodicTrigger(unsuited_to_loss, every_k_steps=8),
        SetAgain(),
        hooks(before_train=lower_rate_in_chief),
        PeriodicTrigger(hooks(trigger=pause_in_one), every_k_steps=6),
        model=Model(),
        dataflow=BatchData(DataFromArrays(data), 16),
        accumulate=2,
        steps_per_epoch=4,
        max_epoch=3,
        log_dir=folder,
    )
    if sharded:
        return ShardedTrainer(settings, devices, fsdp=4)
    return SyncMultiDeviceTrainer(settings, devices)


def main(rank, port, sharded):
    init_distributed(f"127.0.0.1:{port}", 2, rank, heartbeat_seconds=10)
    steps = []
    for _ in range(2):
        run = build("run", sharded)
        run.train()
        steps.append(run.global_step)
    state = multihost_utils.process_allgather((run.state.params, run.state.extra), tiled=True)
    seen = {"steps": steps, "state": jax.tree.map(np.ndarray.tolist, state)}
    Path(f"rank-{rank}.json").write_text(json.dumps(seen))


if __name__ == "__main__":
    main(**json.loads(sys.argv[1]))
