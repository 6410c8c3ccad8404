"""Helpers for the tests of pretrained weights."""

import json
from pathlib import Path

import numpy as np
import optax
from safetensors.numpy import save_file

from flowtrain import ModelDesc, ParamRestore, Predictor


class Net(ModelDesc):
    """Whichever module `build` makes, called on the batch's "x"."""

    def __init__(self, build):
        self.build = build

    def forward(self, net, batch, ctx):
        return net(batch["x"])

    def loss(self, outputs, batch, ctx):
        return {"loss": (outputs**2).mean(-1)}

    def optimizer(self):
        return optax.sgd(0.1)


def predict(build, x, source, **options):
    return Predictor(Net(build), ParamRestore(source, **options), devices=1)({"x": x})


def normal(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).normal(size=shape).astype(np.float32)


def random(**shapes):
    """Arrays by name, in which two underscores stand for a dot."""
    items = enumerate(shapes.items())
    return {name.replace("__", "."): normal(*shape, seed=i) for i, (name, shape) in items}


def write_shards(folder, weights):
    """One file for each array, and their index."""
    Path(folder).mkdir(parents=True)
    count = len(weights)
    files = {name: f"model-{i:05}-of-{count:05}.safetensors" for i, name in enumerate(weights, 1)}
    for name, file in files.items():
        save_file({name: weights[name]}, Path(folder, file))
    Path(folder, "model.safetensors.index.json").write_text(json.dumps({"weight_map": files}))
    return Path(folder)
