"""Train a small GAN on Fashion-MNIST, with a custom step for its two optimizers.

    JAX_NUM_CPU_DEVICES=2 python examples/gan.py
    flowtrain plot train_log/gan -o report.html

Expect rough shirts, trousers, shoes and bags in about half of the last grid's cells, and blurs of
them in the rest, after nine minutes on two CPU cores.
"""

import argparse
from typing import Any

import flax.linen as nn
import jax
import numpy as np
import optax

from flowtrain import ModelDesc, SyncMultiDeviceTrainer, TrainConfig
from flowtrain.callbacks import Callback, ModelSaver, SendStat
from flowtrain.dataflow import BatchData, dataset

NOISE, GRID = 64, 8


class Generator(nn.Module):
    @nn.compact
    def __call__(self, noise: jax.Array, training: bool) -> jax.Array:
        x = nn.Dense(7 * 7 * 64, use_bias=False)(noise).reshape(-1, 7, 7, 64)
        for channels in (32, 1):
            x = nn.relu(nn.BatchNorm(use_running_average=not training, momentum=0.9)(x))
            x = nn.ConvTranspose(channels, (4, 4), strides=(2, 2))(x)
        return nn.sigmoid(x)


class Critic(nn.Module):
    @nn.compact
    def __call__(self, images: jax.Array) -> jax.Array:
        x = 2 * images - 1
        for channels in (32, 64):
            x = nn.leaky_relu(nn.Conv(channels, (4, 4), strides=2)(x), 0.2)
        return nn.Dense(1)(x.reshape(len(x), -1))[:, 0]


class GAN(nn.Module):
    def setup(self) -> None:
        self.generator, self.critic = Generator(), Critic()


class Model(ModelDesc):
    def build(self, rngs: Any) -> GAN:
        return GAN()

    def forward(self, net: GAN, batch: Any, ctx: Any) -> dict[str, jax.Array]:
        real = batch["image"] / 255
        fake = net.generator(jax.random.normal(ctx.rng(), (len(real), NOISE)), ctx.training)
        return {"real": net.critic(real), "fake": net.critic(fake)}

    def loss(self, scores: Any, batch: Any, ctx: Any) -> dict[str, jax.Array]:
        return {
            "loss": nn.softplus(-scores["fake"]),
            "critic_loss": nn.softplus(-scores["real"]) + nn.softplus(scores["fake"]),
        }

    def optimizer(self) -> dict[str, optax.GradientTransformation]:
        return {"generator": optax.adam(1e-3, b1=0.5), "critic": optax.adam(1e-3, b1=0.5)}

    def train_step(self, state: Any, batch: Any, ctx: Any) -> tuple[Any, Any]:
        grads, _, state = ctx.gradient(state, batch, of="critic_loss")
        state = ctx.apply(state, grads, "critic")
        grads, values, state = ctx.gradient(state, batch, of="loss")
        return ctx.apply(state, grads, "generator"), values


def generate(net: GAN, batch: Any, ctx: Any) -> jax.Array:
    return net.generator(batch["noise"], training=False)


class SampleGrid(Callback):
    """Logs what the generator makes of the same noise after each epoch."""

    provides = ("samples",)

    def trigger(self) -> None:
        noise = np.random.default_rng(0).standard_normal((GRID * GRID, NOISE), np.float32)
        images = self.trainer.predict({"noise": noise}, fn=generate)
        rows = images.reshape(GRID, GRID, 28, 28).swapaxes(1, 2)
        self.trainer.monitors.put_image("samples", rows.reshape(GRID * 28, GRID * 28))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--epochs", type=int, default=5)
    parser.add_argument("--data", metavar="DIR", help="a folder with the IDX files")
    parser.add_argument("--log-dir", default="train_log/gan")
    parser.add_argument("--notify", metavar="URL", help="where to send each grid")
    args = parser.parse_args()

    senders = [SendStat(args.notify, ["loss", "samples"])] if args.notify else []
    config = TrainConfig(
        model=Model(),
        dataflow=BatchData(dataset.FashionMnist("train", dir=args.data), 64),
        callbacks=[ModelSaver(), SampleGrid(), *senders],
        max_epoch=args.epochs,
        log_dir=args.log_dir,
    )
    SyncMultiDeviceTrainer(config).train()


if __name__ == "__main__":
    main()
