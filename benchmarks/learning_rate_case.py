"""The range test's suggestion for an MLP on Fashion-MNIST, against a grid of rates.

python benchmarks/learning_rate_case.py [FOLDER FOR THE PLOTS]
"""

import logging
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import flax.linen as nn
import optax

from flowtrain import ModelDesc, SyncMultiDeviceTrainer, TrainConfig, find_learning_rate
from flowtrain.callbacks import ClassificationError
from flowtrain.dataflow import BatchData, dataset

GRID = [scale * 10.0**power for power in range(-4, 1) for scale in (1, 3)]
OPTIMIZERS = {"adam": optax.adam, "sgd": optax.sgd}


class Mlp(ModelDesc):
    def __init__(self, optimizer: Any) -> None:
        self._optimizer = optimizer

    def build(self, rngs: Any) -> nn.Module:
        return nn.Sequential([nn.Dense(256), nn.relu, nn.Dense(10)])

    def forward(self, net: Any, batch: Any, ctx: Any) -> Any:
        return net(batch["image"].reshape(-1, 784) / 255)

    def loss(self, logits: Any, batch: Any, ctx: Any) -> dict[str, Any]:
        loss = optax.softmax_cross_entropy_with_integer_labels(logits, batch["label"])
        return {"loss": loss, "wrong": logits.argmax(-1) != batch["label"]}

    def optimizer(self) -> Any:
        return self._optimizer


def config(make: Callable[..., Any], rate: float, **options: Any) -> TrainConfig:
    model = Mlp(optax.inject_hyperparams(make)(learning_rate=rate))
    data = BatchData(dataset.FashionMnist("train"), 128)
    return TrainConfig(model=model, dataflow=data, default_callbacks=[], max_epoch=2, **options)


def error(make: Callable[..., Any], rate: float) -> float:
    with tempfile.TemporaryDirectory() as folder:
        trainer = SyncMultiDeviceTrainer(config(make, rate, log_dir=folder))
        trainer.train()
        test = BatchData(dataset.FashionMnist("test"), 1000)
        return trainer.evaluate(test, ClassificationError("wrong"))["validation_error"]


def main() -> None:
    logging.getLogger("flowtrain").setLevel(logging.WARNING)
    for name, make in OPTIMIZERS.items():
        results = [find_learning_rate(config(make, 1.0, seed=seed)) for seed in range(5)]
        print(f"{name}: suggestions for five seeds:", *(one.suggestion for one in results))
        for folder in sys.argv[1:]:
            results[0].plot(Path(folder, f"{name}.png"))
        for rate in sorted([*GRID, results[0].suggestion]):
            print(f"  rate {rate:<8.2g} test error {error(make, rate):.2%}", flush=True)


if __name__ == "__main__":
    main()
