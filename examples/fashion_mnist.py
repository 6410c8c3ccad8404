"""Train a small CNN on Fashion-MNIST, and send the validation error after each epoch.

    JAX_NUM_CPU_DEVICES=2 python examples/fashion_mnist.py --notify ntfy://my-topic

Expect 93.1% test accuracy, after six minutes on two CPU cores.
Run the same command again to resume.
"""

import argparse

import flax.linen as nn
import optax

from flowtrain import ModelDesc, SyncMultiDeviceTrainer, TrainConfig
from flowtrain.callbacks import (
    ClassificationError,
    InferenceRunner,
    MinSaver,
    ModelSaver,
    ScalarStats,
    SendStat,
)
from flowtrain.dataflow import AugmentImageComponent, BatchData, PrefetchData, dataset, imgaug


class CNN(nn.Module):
    @nn.compact
    def __call__(self, x):
        for channels in (32, 64):
            x = nn.relu(nn.Conv(channels, (3, 3))(x))
            x = nn.avg_pool(x, (2, 2), strides=(2, 2))
        x = nn.relu(nn.Dense(256)(x.reshape(len(x), -1)))
        return nn.Dense(10)(x)


class Model(ModelDesc):
    def __init__(self, steps):
        self.steps = steps

    def build(self, rngs):
        return CNN()

    def forward(self, net, batch, ctx):
        return {"logits": net(batch["image"] / 255)}

    def loss(self, outputs, batch, ctx):
        logits, label = outputs["logits"], batch["label"]
        return {
            "loss": optax.softmax_cross_entropy_with_integer_labels(logits, label),
            "wrong-top1": logits.argmax(-1) != label,
        }

    def optimizer(self):
        schedule = optax.cosine_decay_schedule(2e-3, self.steps)
        return optax.inject_hyperparams(optax.adam)(learning_rate=schedule)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--notify", metavar="URL", help="a webhook, or ntfy://<topic>")
    parser.add_argument("--epochs", type=int, default=10)
    parser.add_argument("--data", metavar="DIR", help="a folder with the four IDX files")
    parser.add_argument("--log-dir", default="train_log/fashion_mnist")
    args = parser.parse_args()

    train = dataset.FashionMnist("train", dir=args.data)
    train = AugmentImageComponent(train, [imgaug.Flip(horiz=True)])
    train = PrefetchData(BatchData(train, 128, remainder=False))
    test = BatchData(dataset.FashionMnist("test", dir=args.data), 256)

    config = TrainConfig(
        model=Model(steps=args.epochs * len(train)),
        dataflow=train,
        callbacks=[
            ModelSaver(),
            InferenceRunner(test, [ClassificationError("wrong-top1", "val-error"), ScalarStats()]),
            MinSaver("val-error"),
        ],
        max_epoch=args.epochs,
        log_dir=args.log_dir,
    )
    if args.notify:
        config.callbacks.append(SendStat(args.notify, "val-error"))
    SyncMultiDeviceTrainer(config).train()


if __name__ == "__main__":
    main()
