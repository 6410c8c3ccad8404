"""Runs on packed text, mixed images and live data, alone or as one rank of two."""

import json
import sys
from pathlib import Path

import jax
import numpy as np
import optax

from flowtrain import FunctionalModel, init_distributed
from flowtrain import dataflow as df
from flowtrain.callbacks import LayerStats, ModelSaver
from tests.helpers import history, trained


def pipelines():
    texts = [f"{n} " * (n % 7 + 1) for n in range(300)]
    parts = df.random_split(df.TokenizeData(texts, str.encode, shuffle=True), [0.7, 0.3])
    weights = 1, lambda drawn: drawn / 20
    mixture = [(df.PackSequences(part, 16), w) for part, w in zip(parts, weights, strict=True)]
    images = [{"image": np.full((n % 3 + 2, 4), n, np.uint8), "label": n % 3} for n in range(40)]
    padded = df.PaddedBatchData(df.DataFromList(images, shuffle=True), 8, {"image": (4, 4)})
    return {
        "text": df.BatchData(df.RandomChooseData(mixture, size=24), 8),
        "images": df.CutMix(df.Mixup(df.SelectComponent(padded, ["image", "label"]), 3), 3),
        "live": df.LiveData(lambda rng: {"x": rng.normal(size=(8, 3))}),
    }


def checksum(params, batch, ctx):
    rows = [x.reshape(len(x), -1) for x in jax.tree.leaves(batch)]
    return params["w"] + sum((x * np.arange(1, x.shape[1] + 1)).mean(1) for x in rows)


def seen(folder):
    """A checksum of each step's batch, over two launches."""
    found = {}
    for steps in (4, 9):
        for name, data in pipelines().items():
            model = FunctionalModel({"w": 0.0}, checksum, lambda x, *_: {"loss": x}, optax.sgd(0))
            options = {"max_epoch": None, "max_steps": steps, "steps_per_epoch": 3, "devices": 4}
            run = trained(
                ModelSaver(), model=model, dataflow=data, log_dir=f"{folder}/{name}", **options
            )
            found[name] = history(run, "loss")
            assert run.replay(steps - 1).matches_log
        again = run.rerun([LayerStats(1)], 1).get_history("grad_norm/w")
        assert again == [(step, 1) for step in range(2, steps + 1)]
    return found


def main(rank, port):
    init_distributed(f"127.0.0.1:{port}", 2, rank, heartbeat_seconds=10)
    Path(f"rank-{rank}.json").write_text(json.dumps(seen("run")))


if __name__ == "__main__":
    main(**json.loads(sys.argv[1]))
