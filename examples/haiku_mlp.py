"""Train a Haiku network on scikit-learn's digits, with settings from a YAML file and flags.

    flowtrain run examples/haiku_mlp.py --config examples/haiku_mlp.yaml --lr 0.003
    cd examples && sbatch train.sbatch flowtrain run haiku_mlp.py --config haiku_mlp.yaml

Expect a validation error of 2.5% with the file's settings, after some seconds.
"""

from typing import Any

import haiku as hk
import jax
import numpy as np
import optax
from sklearn.datasets import load_digits

from flowtrain import FunctionalModel, TrainConfig
from flowtrain.callbacks import ClassificationError, InferenceRunner, ModelSaver
from flowtrain.dataflow import BatchData, DataFromArrays


def loss(logits: jax.Array, batch: Any, ctx: Any) -> dict[str, jax.Array]:
    return {
        "loss": optax.softmax_cross_entropy_with_integer_labels(logits, batch["label"]),
        "wrong": logits.argmax(-1) != batch["label"],
    }


def get_config(
    hidden: tuple[int, ...] = (64,),
    dropout: float = 0.0,
    lr: float = 1e-2,
    epochs: int = 10,
    log_dir: str = "train_log/haiku_mlp",
) -> TrainConfig:
    """A Haiku network on scikit-learn's digits."""

    @hk.transform
    def net(pixels: jax.Array, training: bool) -> jax.Array:
        mlp = hk.nets.MLP([*hidden, 10])
        return mlp(pixels / 16, dropout if training else 0.0, hk.next_rng_key())

    def forward(params: Any, batch: Any, ctx: Any) -> jax.Array:
        return net.apply(params, ctx.rng(), batch["pixels"], ctx.training)

    pixels, labels = load_digits(return_X_y=True)
    held_out = np.arange(len(labels)) % 5 == 0
    train = DataFromArrays({"pixels": pixels[~held_out], "label": labels[~held_out]}, shuffle=True)
    test = DataFromArrays({"pixels": pixels[held_out], "label": labels[held_out]})
    params = net.init(jax.random.key(0), np.float32(pixels[:1]), False)
    return TrainConfig(
        model=FunctionalModel(params, forward, loss, optax.adam(lr)),
        dataflow=BatchData(train, 48),
        callbacks=[
            ModelSaver(),
            InferenceRunner(BatchData(test, 120), ClassificationError("wrong", "val-error")),
        ],
        max_epoch=epochs,
        log_dir=log_dir,
    )
