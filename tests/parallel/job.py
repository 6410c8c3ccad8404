"""One process of a job: python -m tests.parallel.job '{"rank": 0, "port": 1234, ...}'.

Without "rank" it joins through Slurm, if at all. It leaves what it saw in rank-<n>.json.
"""

import json
import signal
import sys
from pathlib import Path

import jax
import numpy as np
import optax

from flowtrain import ShardedTrainer, StopTraining, SyncMultiDeviceTrainer, init_distributed
from flowtrain.callbacks import (
    ClassificationError,
    DivergenceGuard,
    Inferencer,
    InferenceRunner,
    MaxSaver,
    MinSaver,
    ModelSaver,
    PeriodicTrigger,
    ScalarStats,
    SendStat,
)
from flowtrain.dataflow import BatchData, PrefetchData
from tests.helpers import Crash, Mlp, arrays, config, flow, hooks, wait_until


class Rows:
    """Notes which examples this process loads."""

    def __init__(self, count, seed):
        self.data, self.loaded = arrays(count, seed), set()

    def __len__(self):
        return len(self.data["id"])

    def __getitem__(self, index):
        self.loaded.add(index)
        return {name: column[index] for name, column in self.data.items()}


class Ids(Inferencer):
    def reset(self):
        self.total = 0

    def update(self, outputs, values, batch):
        self.total += (batch["id"] * outputs["logits"][:, 0]).sum()

    def result(self):
        return {"by_id": self.total}


def put_in_one_process(callback):
    if jax.process_index() == 0:
        callback.trainer.monitors.put_scalar("lone", callback.global_step)


def build(folder="run", sharded=True, devices=None, more=(), epochs=3):
    train, test = Rows(64, 0), Rows(43, 9)
    settings = config(
        PeriodicTrigger(ModelSaver(), every_k_steps=6),
        InferenceRunner(BatchData(test, 8), [ScalarStats("loss"), ClassificationError("wrong")]),
        InferenceRunner(flow(21, 8), Ids(), prefix="whole"),
        MinSaver("validation_loss"),
        PeriodicTrigger(hooks(provides=["lone"], trigger=put_in_one_process), every_k_steps=5),
        MaxSaver("lone"),
        *more,
        model=Mlp("nnx", optimizer=optax.sgd(0.1, momentum=0.9)),
        dataflow=PrefetchData(BatchData(train, 16), 1),
        max_epoch=epochs,
        log_dir=folder,
    )
    run = (
        ShardedTrainer(settings, devices, fsdp=2)
        if sharded
        else SyncMultiDeviceTrainer(settings, devices)
    )
    return run, train, test


def main(rank=None, port=None, fault=None, url=None, **options):
    init_distributed(*[] if rank is None else [f"127.0.0.1:{port}", 2, rank], heartbeat_seconds=10)
    me, fired, wrecked = jax.process_index(), [], []

    def misbehave(self):
        if fault == "diverge" and not wrecked:
            wrecked.append(self.global_step)
            self.trainer.params = jax.tree.map(lambda x: x * np.nan, self.trainer.params)
        if me == 1 and fault == "stop":
            raise StopTraining("one rank has had enough")
        if me == 1 and fault == "raise":
            raise Crash("only here")
        if me == 1 and fault in ("SIGTERM", "SIGKILL"):
            wait_until(lambda: Path("run/checkpoints/step-6").exists())
            signal.raise_signal(getattr(signal, fault))

    more = [
        PeriodicTrigger(hooks(trigger=misbehave), every_k_steps=7),
        PeriodicTrigger(
            hooks(trigger=lambda self: fired.append(self.global_step)), every_seconds=0.05
        ),
        *[DivergenceGuard()] * (fault == "diverge"),
        *([SendStat(url, "validation_loss")] if url else []),
    ]
    run, train, test = build(more=more, **options)
    try:
        run.train()
    except SystemExit:
        Path(f"rank-{me}.json").write_text(json.dumps({"step": run.global_step}))
        raise
    seen = {
        "step": run.global_step,
        "params": jax.tree.map(np.ndarray.tolist, run.params),
        "fired": fired,
        "loaded": [sorted(train.loaded), sorted(test.loaded)],
    }
    Path(f"rank-{me}.json").write_text(json.dumps(seen))


if __name__ == "__main__":
    main(**json.loads(sys.argv[1]))
