"""A script with one planted fault, on shuffled and augmented images. A mark tags each bad line."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax

from flowtrain import (
    AsyncMultiDeviceTrainer,
    ModelDesc,
    ShardedTrainer,
    SyncMultiDeviceTrainer,
    TrainConfig,
)
from flowtrain.callbacks import DivergenceGuard, ModelSaver, PeriodicTrigger
from flowtrain.dataflow import (
    AugmentImageComponent,
    BatchData,
    DataFromArrays,
    MapData,
    PrefetchData,
    imgaug,
)

COUNT, BATCH, CULPRIT = 1280, 32, 6


class Net(nn.Module):
    @nn.compact
    def __call__(self, x, training):
        x = nn.Dense(32, name="hidden")(x.reshape(len(x), -1))  # overflow
        x = nn.BatchNorm(not training, name="norm")(x)
        x = nn.Dropout(0.1, deterministic=not training)(nn.relu(x))
        return nn.Dense(4, name="head")(x)


class Model(ModelDesc):
    def __init__(self, fault):
        self.fault = fault

    def build(self, rngs):
        return Net()

    def forward(self, net, batch, ctx):
        # None of these is to blame, though each has NaN or infinity on its way.
        decoy = jnp.where(batch["size"] > 99, jnp.log(-batch["size"]), 0)
        mask = jnp.where(jnp.arange(4) > 9, -jnp.inf, 0) + jnp.array([0, 0, 0, -jnp.inf])
        x = batch["image"]
        if self.fault == "log":
            x = x + jnp.log(batch["size"])[:, None, None, None] / 100  # log
        logits = net(x, ctx.training)
        return {"logits": logits + decoy[:, None], "odds": jax.nn.softmax(logits + mask)}

    def loss(self, outputs, batch, ctx):
        logits = outputs["logits"]
        loss = optax.softmax_cross_entropy_with_integer_labels(logits, batch["label"])
        if self.fault == "gradient":
            loss += jnp.sqrt((logits**2).sum(-1) * batch["size"]) / 1000  # gradient
        return {"loss": loss + outputs["odds"][:, 3], "undefined": jnp.log(-loss)}

    def optimizer(self):
        if self.fault == "update":
            schedule = lambda step: 0.01 * jnp.sqrt(1 - step / 24.5)  # update  # noqa: E731
            return optax.adam(schedule)
        return optax.adam(0.01)


def columns(fault, mislabelled=()):
    rng = np.random.default_rng(0)
    label = rng.integers(4, size=COUNT)
    image = rng.normal(size=(COUNT, 8, 8, 1)).astype(np.float32) / 4
    image[np.arange(COUNT), 2 * label] += 1  # a bright row, which no flip moves
    size = np.ones(COUNT, np.float32)
    if fault == "pixel":
        image[CULPRIT, 3, 2] = np.nan
    if fault == "overflow":
        image[CULPRIT] = np.sign(image[CULPRIT]) * 60_000
    size[CULPRIT] = {"log": -2, "gradient": 0}.get(fault, 1)
    label[list(mislabelled)] = (label[list(mislabelled)] + 1) % 4
    return {"image": image, "label": label, "size": size, "id": np.arange(COUNT)}


def spoil(point):
    return {**point, "image": point["image"] * np.inf} if point["id"] == CULPRIT else point


def get_config(
    fault: str = "",
    mislabelled: tuple[int, ...] = (),
    trainer: str = "sync",
    guard: bool = False,
    accumulate: int = 1,
):
    ds = DataFromArrays(columns(fault, mislabelled), shuffle=True)
    ds = AugmentImageComponent(
        MapData(ds, spoil) if fault == "stage" else ds, [imgaug.Flip(horiz=True)]
    )
    config = TrainConfig(
        model=Model(fault),
        dataflow=PrefetchData(BatchData(ds, BATCH)),
        callbacks=[PeriodicTrigger(ModelSaver(), every_k_steps=16), *[DivergenceGuard()] * guard],
        max_steps=38,
        log_dir="run",
        steps_per_call=8,
        precision="fp16" if fault == "overflow" else "fp32",
        accumulate=accumulate,
        remat=accumulate > 1,
    )
    if trainer == "async":
        return AsyncMultiDeviceTrainer(config, 4, sync_every=4, devices_per_replica=2)
    if trainer == "sharded":
        return ShardedTrainer(config, 4, fsdp=2, tensor=2)
    return SyncMultiDeviceTrainer(config, 4, per_device=trainer == "per_device")
