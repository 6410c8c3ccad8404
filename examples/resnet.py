"""Train a ResNet (He, Zhang, Ren and Sun), in Flax NNX, on Fashion-MNIST, CIFAR-10 or ILSVRC12.

    JAX_NUM_CPU_DEVICES=2 python examples/resnet.py fashion
    python examples/resnet.py cifar10
    python examples/resnet.py ilsvrc12 --data /datasets/ilsvrc12

Expect 94.2% test accuracy on Fashion-MNIST, after 35 minutes on two CPU cores. CIFAR-10 and
ILSVRC12 were run only for a few steps, on small folders in their layouts.
"""

import argparse
from typing import Any

import jax
import optax
from flax import nnx

from flowtrain import ModelDesc, SyncMultiDeviceTrainer, TrainConfig
from flowtrain.callbacks import ClassificationError, InferenceRunner, MinSaver, ModelSaver, SendStat
from flowtrain.dataflow import AugmentImageComponent, BatchData, PrefetchData, dataset, imgaug

# The blocks in each stage. Depths of 6n + 2, with three stages, are for small images.
SMALL = {6 * n + 2: [n] * 3 for n in (1, 2, 3, 5, 7, 9, 18)}
LARGE = {18: [2, 2, 2, 2], 34: [3, 4, 6, 3], 50: [3, 4, 6, 3], 101: [3, 4, 23, 3]}
RECIPES = {
    "fashion": {"depth": 14, "width": 16, "epochs": 12, "batch": 128, "lr": 0.2, "decay": 5e-4},
    "cifar10": {"depth": 20, "width": 16, "epochs": 200, "batch": 128, "lr": 0.1, "decay": 5e-4},
    "ilsvrc12": {"depth": 50, "width": 64, "epochs": 90, "batch": 256, "lr": 0.1, "decay": 1e-4},
}


def conv_norm(before: int, after: int, size: int, stride: int, rngs: nnx.Rngs) -> nnx.Module:
    init = nnx.initializers.he_normal()
    conv = nnx.Conv(
        before,
        after,
        (size, size),
        stride,
        padding=size // 2,
        use_bias=False,
        kernel_init=init,
        rngs=rngs,
    )
    return nnx.Sequential(conv, nnx.BatchNorm(after, momentum=0.9, rngs=rngs))


class Block(nnx.Module):
    def __init__(self, before: int, width: int, stride: int, narrow: bool, rngs: nnx.Rngs) -> None:
        self.channels = after = 4 * width if narrow else width
        if narrow:  # a bottleneck
            shapes = [(before, width, 1, 1), (width, width, 3, stride), (width, after, 1, 1)]
        else:
            shapes = [(before, width, 3, stride), (width, after, 3, 1)]
        self.convs = nnx.List([conv_norm(*shape, rngs) for shape in shapes])
        self.shortcut = conv_norm(before, after, 1, stride, rngs) if before != after else None

    def __call__(self, x: jax.Array) -> jax.Array:
        y = self.convs[0](x)
        for conv in self.convs[1:]:
            y = conv(nnx.relu(y))
        return nnx.relu(y + (self.shortcut(x) if self.shortcut else x))


class ResNet(nnx.Module):
    def __init__(self, data: str, depth: int, width: int, rngs: nnx.Rngs) -> None:
        self.large = data == "ilsvrc12"
        size, stride = (7, 2) if self.large else (3, 1)
        self.stem = conv_norm(1 if data == "fashion" else 3, width, size, stride, rngs)
        self.blocks, channels = nnx.List(), width
        for stage, count in enumerate((LARGE if self.large else SMALL)[depth]):
            for index in range(count):
                stride = 2 if stage > 0 and index == 0 else 1
                block = Block(channels, width << stage, stride, self.large and depth >= 50, rngs)
                self.blocks.append(block)
                channels = block.channels
        self.head = nnx.Linear(channels, 1000 if self.large else 10, rngs=rngs)

    def __call__(self, x: jax.Array) -> jax.Array:
        x = nnx.relu(self.stem(x))
        if self.large:
            x = nnx.max_pool(x, (3, 3), strides=(2, 2), padding="SAME")
        for block in self.blocks:
            x = block(x)
        return self.head(x.mean(axis=(1, 2)))


class Model(ModelDesc):
    def __init__(self, args: argparse.Namespace, steps: int) -> None:
        self.args, self.steps = args, steps

    def build(self, rngs: nnx.Rngs) -> ResNet:
        return ResNet(self.args.dataset, self.args.depth, self.args.width, rngs)

    def forward(self, net: ResNet, batch: Any, ctx: Any) -> dict[str, jax.Array]:
        return {"logits": net(batch["image"] / 64 - 1.8)}

    def loss(self, outputs: Any, batch: Any, ctx: Any) -> dict[str, jax.Array]:
        logits, label = outputs["logits"], batch["label"]
        target = optax.smooth_labels(jax.nn.one_hot(label, logits.shape[1]), 0.1)
        return {
            "loss": optax.softmax_cross_entropy(logits, target),
            "wrong-top1": logits.argmax(-1) != label,
        }

    def optimizer(self) -> optax.GradientTransformation:
        rate = optax.warmup_cosine_decay_schedule(0, self.args.lr, self.steps // 20, self.steps)
        return optax.chain(
            optax.add_decayed_weights(self.args.decay, lambda p: jax.tree.map(is_kernel, p)),
            optax.inject_hyperparams(optax.sgd)(rate, momentum=0.9, nesterov=True),
        )


def is_kernel(array: jax.Array) -> bool:
    return array.ndim > 1


def dataflows(name: str, folder: str | None) -> tuple[Any, Any]:
    if name == "ilsvrc12":
        train, test = (dataset.ILSVRC12(folder, split) for split in ("train", "val"))
        test = AugmentImageComponent(test, [imgaug.ResizeShortestEdge(256), imgaug.CenterCrop(224)])
        crops = [imgaug.GoogleNetRandomCropAndResize(target_shape=224)]
    else:
        source = dataset.FashionMnist if name == "fashion" else dataset.Cifar10
        side, margin = (28, 1) if name == "fashion" else (32, 4)
        train, test = (source(split, dir=folder) for split in ("train", "test"))
        crops = [imgaug.CenterPaste(side + 2 * margin), imgaug.RandomCrop(side)]
    return AugmentImageComponent(train, [*crops, imgaug.Flip(horiz=True)]), test


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("dataset", choices=RECIPES)
    parser.add_argument("--data", metavar="DIR", help="the dataset's folder")
    for name, value in RECIPES["fashion"].items():
        defaults = ", ".join(f"{recipe[name]} for {data}" for data, recipe in RECIPES.items())
        parser.add_argument(f"--{name}", type=type(value), help=f"by default {defaults}")
    parser.add_argument("--notify", metavar="URL", help="a webhook, or ntfy://<topic>")
    parser.add_argument("--log-dir", help="by default train_log/resnet-<dataset>")
    parser.set_defaults(**RECIPES[parser.parse_args().dataset])
    args = parser.parse_args()
    if args.depth not in (depths := LARGE if args.dataset == "ilsvrc12" else SMALL):
        parser.error(f"--depth must be one of {list(depths)} for {args.dataset}")
    if args.dataset == "ilsvrc12" and not args.data:
        parser.error("ilsvrc12 needs --data, a folder with train/ and val/")

    train, test = dataflows(args.dataset, args.data)
    train = PrefetchData(BatchData(train, args.batch, remainder=False))
    test = PrefetchData(BatchData(test, args.batch))
    config = TrainConfig(
        model=Model(args, steps=args.epochs * len(train)),
        dataflow=train,
        callbacks=[
            ModelSaver(),
            InferenceRunner(test, ClassificationError("wrong-top1", "val-error")),
            MinSaver("val-error"),
        ],
        max_epoch=args.epochs,
        log_dir=args.log_dir or f"train_log/resnet-{args.dataset}",
    )
    if args.notify:
        config.callbacks.append(SendStat(args.notify, "val-error"))
    SyncMultiDeviceTrainer(config).train()


if __name__ == "__main__":
    main()
