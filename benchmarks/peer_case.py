"""Microseconds a step in another framework: peer_case.py keras|lightning|redco DATA FOLDER.

Each runs with its defaults and with its best fair settings. The first epoch is not timed.
"""

import os
import sys
import time

import numpy as np
from step_common import MODELS, linen, load, report


def keras(hidden, size, steps, data, tuned):
    """Tuned: no progress bar, and 32 steps a call, but for the CNN, which is slow in a loop."""
    os.environ["KERAS_BACKEND"] = "jax"
    import keras
    from keras import layers

    convolutions = [
        layer
        for n in ([] if hidden else [32, 64])
        for layer in (
            layers.Conv2D(n, 3, padding="same", activation="relu"),
            layers.AveragePooling2D(2),
        )
    ]
    dense = [layers.Dense(n, "relu") for n in hidden or [256]]
    model = keras.Sequential(
        [layers.Rescaling(1 / 255), *convolutions, layers.Flatten(), *dense, layers.Dense(10)]
    )
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    model.compile(
        keras.optimizers.Adam(1e-3), loss, steps_per_execution=32 if tuned and hidden else 1
    )
    ends = []
    clock = keras.callbacks.LambdaCallback(on_epoch_end=lambda *_: ends.append(time.perf_counter()))
    model.fit(*data, batch_size=size, epochs=2, verbose=0 if tuned else "auto", callbacks=[clock])
    return ends[1] - ends[0]


def lightning(hidden, size, steps, data, tuned):
    """Tuned: barebones, whole batches indexed at once, fused Adam and channels last."""
    import lightning
    import torch
    from torch import nn
    from torch.utils.data import BatchSampler, DataLoader, RandomSampler, TensorDataset
    from torch_networks import small

    layout, ends = torch.channels_last if tuned else torch.contiguous_format, []

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.net = small(hidden)

        def training_step(self, batch):
            loss = nn.functional.cross_entropy(
                self.net((batch[0] / 255).to(memory_format=layout)), batch[1]
            )
            if not tuned:
                self.log("loss", loss)
            return loss

        def configure_optimizers(self):
            return torch.optim.Adam(self.parameters(), 1e-3, fused=tuned or None)

        def on_train_epoch_end(self):
            ends.append(time.perf_counter())

    rows = TensorDataset(torch.tensor(data[0].reshape(-1, 1, 28, 28)), torch.tensor(data[1]).long())
    loader = DataLoader(rows, size, shuffle=True)
    if tuned:
        loader = DataLoader(rows, None, sampler=BatchSampler(RandomSampler(rows), size, True))
    trainer = lightning.Trainer(
        max_epochs=2, devices=1, barebones=tuned, default_root_dir=sys.argv[3]
    )
    trainer.fit(Module().to(memory_format=layout), loader)
    return ends[1] - ends[0]


def redco(hidden, size, steps, data, tuned):
    """It has no setting for speed."""
    if tuned:
        return None
    import jax
    import optax
    from redco import Deployer, Trainer

    net = linen(hidden)

    def collate(examples):
        return {"x": np.stack([x for x, _ in examples]), "y": np.array([y for _, y in examples])}

    def loss(rng, state, params, batch, is_training):
        logits = net.apply({"params": params}, batch["x"] / 255)
        return optax.softmax_cross_entropy_with_integer_labels(logits, batch["y"]).mean()

    params = net.init(jax.random.key(0), data[0][:1] / 255)["params"]
    trainer = Trainer(
        Deployer(jax_seed=0, verbose=False), collate, net.apply, loss, params, optax.adam(1e-3)
    )
    examples, ends = list(zip(*data, strict=True)), []
    for _ in range(2):
        trainer.train(examples, per_device_batch_size=size)
        ends.append(time.perf_counter())
    return ends[1] - ends[0]


def main(library, path, folder):
    data, result = load(path), {}
    for name, (hidden, size, steps) in MODELS.items():
        steps = steps // 32 * 32 if hidden else 2 * steps  # whole calls for Keras
        part = [array[: size * steps] for array in data]
        for setting in ("defaults", "tuned"):
            if seconds := globals()[library](hidden, size, steps, part, setting == "tuned"):
                result.setdefault(setting, {})[name] = 1e6 * seconds / steps
    report(result)


if __name__ == "__main__":
    main(*sys.argv[1:])
