"""One process of a job that saves shards to a bucket and resumes from them.

It leaves in rank-<n>.json how many bytes its resume downloaded.
"""

import json
import sys
from pathlib import Path

import numpy as np
import optax

from flowtrain import FunctionalModel, ShardedTrainer, init_distributed
from flowtrain.callbacks import ModelSaver
from flowtrain.rundir.storage.bucket import Bucket
from tests.helpers import classify, config


def forward(params, batch, ctx):
    return {"logits": batch["x"] @ params["first"] @ params["large"] @ params["last"]}


def build(folder, epochs, fsdp):
    rng = np.random.default_rng(0)
    shapes = {"first": (4, 1024), "large": (1024, 1024), "last": (1024, 3)}
    params = {name: rng.normal(0, 0.03, shape).astype("f4") for name, shape in shapes.items()}
    params["zeros"] = np.zeros((64, 64), np.float32)  # a store may leave out such chunks
    model = FunctionalModel(params, forward, classify, optax.sgd(0.01, momentum=0.9))
    settings = config(ModelSaver(), model=model, max_epoch=epochs, log_dir=folder)
    return ShardedTrainer(settings, 4, fsdp=fsdp)


def main(rank, port, url, fsdp):
    init_distributed(f"127.0.0.1:{port}", 2, rank)
    build(url, 1, fsdp).train()
    sizes, download = [], Bucket.download

    def counted(self, source, target):
        download(self, source, target)
        sizes.append(target.stat().st_size)

    Bucket.download = counted
    build(url, 2, fsdp).train()
    Path(f"rank-{rank}.json").write_text(json.dumps(sum(sizes)))


if __name__ == "__main__":
    main(**json.loads(sys.argv[1]))
