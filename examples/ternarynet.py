"""Trained Ternary Quantization (Zhu, Han, Mao and Dally): networks with three weights a layer.

    JAX_NUM_CPU_DEVICES=2 python examples/ternarynet.py fashion --export fashion.npz
    JAX_NUM_CPU_DEVICES=2 python examples/ternarynet.py fashion --full-precision
    python examples/ternarynet.py alexnet --data /datasets/ilsvrc12 --notify ntfy://my-topic
    python examples/ternarynet.py alexnet --load train_log/ternarynet-alexnet --run cat.jpg

On Fashion-MNIST, expect a test error of 6.3%, and 6.1% at full precision, each in under ten minutes
on two CPU cores. The export takes 229 kB and predicts the same.

AlexNet was not run on the whole of ILSVRC12. On 167 of its files, one a class, with
`--batch 32 --lr 3e-4 --epochs 10`, the error on those same files falls to 14%, and 4% in the top 5.
"""

import argparse
import functools
from pathlib import Path
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax.traverse_util import flatten_dict

from flowtrain import ModelDesc, ParamRestore, Predictor, SyncMultiDeviceTrainer, TrainConfig
from flowtrain.callbacks import (
    ClassificationError,
    InferenceRunner,
    MinSaver,
    ModelSaver,
    ScheduledHyperParamSetter,
    SendStat,
)
from flowtrain.dataflow import (
    AugmentImageComponent,
    BatchData,
    ImageFromFile,
    PrefetchData,
    dataset,
    imgaug,
)

RECIPES = {
    "fashion": {"epochs": 8, "batch": 128, "lr": 3e-3, "width": 32},
    "alexnet": {"epochs": 70, "batch": 256, "lr": 1e-4, "width": 128},
}
CENTRE = [imgaug.ResizeShortestEdge(256), imgaug.CenterCrop(224)]


def signs(latent: Any) -> jax.Array:
    return jnp.sign(latent) * (abs(latent) > 0.05 * abs(latent).max())


def ternarize(latent: jax.Array, wp: jax.Array, wn: jax.Array) -> jax.Array:
    """+wp, 0 or -wn for each weight, whose gradient is then scaled by wp, 1 or wn."""
    fixed = jax.lax.stop_gradient(latent)
    sign = signs(fixed)
    scale = jnp.select([sign > 0, sign < 0], [wp, wn], 1.0)
    # The second term is zero, and only carries the latent weights' gradient.
    return sign * scale + jax.lax.stop_gradient(scale) * (latent - fixed)


class Layer(nn.Module):
    """A convolution or, without `size`, a dense layer; then BatchNorm and ReLU."""

    ternary: bool
    features: int
    size: int = 0
    stride: int = 1
    groups: int = 1

    @nn.compact
    def __call__(self, x: jax.Array, training: bool) -> jax.Array:
        x = x if self.size else x.reshape(len(x), -1)
        window = (self.size, self.size) if self.size else ()
        shape = *window, x.shape[-1] // self.groups, self.features
        kernel = self.param("kernel", nn.initializers.he_normal(), shape)
        if self.ternary:
            wp, wn = (self.param(name, nn.initializers.ones, ()) for name in ("wp", "wn"))
            kernel = ternarize(kernel, wp, wn)
        if self.size:
            convolve = functools.partial(
                jax.lax.conv_general_dilated,
                window_strides=(self.stride, self.stride),
                padding="SAME" if self.stride == 1 else "VALID",
                dimension_numbers=("NHWC", "HWIO", "NHWC"),
            )
            # On a CPU, this is three times as fast as `feature_group_count`.
            groups = (jnp.split(array, self.groups, axis=-1) for array in (x, kernel))
            x = jnp.concatenate(list(map(convolve, *groups)), axis=-1)
        else:
            x = x @ kernel
        return nn.relu(nn.BatchNorm(use_running_average=not training, momentum=0.9)(x))


class AlexNet(nn.Module):
    """As in the paper, the first and last layers keep full precision."""

    ternary: bool
    width: int

    @nn.compact
    def __call__(self, image: jax.Array, training: bool) -> jax.Array:
        x = (image - jnp.array([124, 116, 104])) / 58
        x = Layer(False, self.width * 3 // 4, 12, stride=4)(x, training)
        x = Layer(self.ternary, 2 * self.width, 5, groups=2)(x, training)
        x = nn.max_pool(x, (3, 3), (2, 2), "SAME")
        x = Layer(self.ternary, 3 * self.width, 3)(x, training)
        x = nn.max_pool(x, (3, 3), (2, 2), "SAME")
        x = Layer(self.ternary, 3 * self.width, 3, groups=2)(x, training)
        x = Layer(self.ternary, 2 * self.width, 3, groups=2)(x, training)
        x = nn.max_pool(x, (3, 3), (2, 2))
        for _ in range(2):
            x = Layer(self.ternary, 32 * self.width)(x, training)
        return nn.Dense(1000)(x)


class FashionNet(AlexNet):
    @nn.compact
    def __call__(self, image: jax.Array, training: bool) -> jax.Array:
        x = image.mean(axis=-1, keepdims=True) / 255  # image files come as RGB
        x = nn.avg_pool(Layer(False, self.width, 3)(x, training), (2, 2), (2, 2))
        x = nn.avg_pool(Layer(self.ternary, 2 * self.width, 3)(x, training), (2, 2), (2, 2))
        return nn.Dense(10)(Layer(self.ternary, 8 * self.width)(x, training))


class Model(ModelDesc):
    def __init__(self, args: argparse.Namespace) -> None:
        self.args = args

    def build(self, rngs: Any) -> nn.Module:
        network = AlexNet if self.args.network == "alexnet" else FashionNet
        return network(not self.args.full_precision, self.args.width)

    def forward(self, net: nn.Module, batch: Any, ctx: Any) -> jax.Array:
        return net(batch["image"], ctx.training)

    def loss(self, logits: jax.Array, batch: Any, ctx: Any) -> dict[str, Any]:
        label = batch["label"]
        right = jax.lax.top_k(logits, 5)[1] == label[:, None]
        dense = [array for array in jax.tree.leaves(ctx.params) if array.ndim == 2]
        decay = 5e-6 * sum(optax.l2_loss(array).sum() for array in dense)
        return {
            "loss": [optax.softmax_cross_entropy_with_integer_labels(logits, label), decay],
            "wrong-top1": ~right[:, 0],
            "wrong-top5": ~right.any(axis=1),
        }

    def optimizer(self) -> optax.GradientTransformation:
        return optax.inject_hyperparams(optax.adam)(learning_rate=self.args.lr, eps=1e-5)


def dataflows(args: argparse.Namespace) -> list[Any]:
    if args.network == "fashion":
        train, test = (dataset.FashionMnist(split, dir=args.data) for split in ("train", "test"))
        augmentors = []
    else:
        train = dataset.ILSVRC12(args.data, "train")
        test = AugmentImageComponent(dataset.ILSVRC12(args.data, "val"), CENTRE)
        colours = [
            imgaug.BrightnessScale((0.6, 1.4)),
            imgaug.Contrast((0.6, 1.4)),
            imgaug.Saturation(0.4),
            imgaug.Lighting(0.1),
        ]
        augmentors = [imgaug.GoogleNetRandomCropAndResize(), imgaug.RandomOrderAug(colours)]
    train = AugmentImageComponent(train, [*augmentors, imgaug.Flip(horiz=True)])
    return [PrefetchData(BatchData(ds, args.batch)) for ds in (train, test)]


def pack(weights: dict[str, Any], path: Path) -> None:
    """Writes an .npz in which a ternary kernel is two planes of bits: above zero, and below."""
    arrays = dict(weights)
    for layer in (name.removesuffix("/wp") for name in weights if name.endswith("/wp")):
        sign = np.asarray(signs(arrays.pop(f"{layer}/kernel")))
        arrays[f"{layer}/bits"] = np.packbits([sign > 0, sign < 0])
        arrays[f"{layer}/shape"] = sign.shape
    path.parent.mkdir(parents=True, exist_ok=True)
    np.savez(path, **arrays)


def unpack(path: Path) -> dict[str, np.ndarray]:
    """Latent weights of 1, 0 and -1 ternarize to just what the trained ones did."""
    with np.load(path) as archive:
        weights = dict(archive)
    for layer in [name.removesuffix("/bits") for name in weights if name.endswith("/bits")]:
        shape = 2, *weights.pop(f"{layer}/shape")
        bits = np.unpackbits(weights.pop(f"{layer}/bits"), count=np.prod(shape)).reshape(shape)
        weights[f"{layer}/kernel"] = bits[0].astype(np.float32) - bits[1]
    return weights


def train(args: argparse.Namespace) -> None:
    train_data, test_data = dataflows(args)
    errors = [ClassificationError(f"wrong-top{k}", f"val-error-top{k}") for k in (1, 5)]
    rates = [(args.epochs * 0.8, args.lr / 5), (args.epochs * 0.92, args.lr / 25)]
    kind = "-full" if args.full_precision else ""
    config = TrainConfig(
        model=Model(args),
        dataflow=train_data,
        callbacks=[
            ModelSaver(max_to_keep=2),
            InferenceRunner(test_data, errors),
            MinSaver("val-error-top1", weights_only=True),
            ScheduledHyperParamSetter("learning_rate", list({int(e): x for e, x in rates}.items())),
        ],
        max_epoch=args.epochs,
        log_dir=args.log_dir or f"train_log/ternarynet-{args.network}{kind}",
    )
    if args.notify:
        config.callbacks.append(SendStat(args.notify, ["val-error-top1", "val-error-top5"]))
    trainer = SyncMultiDeviceTrainer(config)
    trainer.train()
    if args.export:
        pack(flatten_dict({**trainer.params, **trainer.state.model_state}, sep="/"), args.export)


def classify(args: argparse.Namespace) -> None:
    """Prints each file's five likeliest labels. ILSVRC12's number its sorted synsets."""
    weights = ParamRestore(unpack(args.load) if args.load.suffix == ".npz" else args.load)
    crop = CENTRE if args.network == "alexnet" else [imgaug.Resize(28, "area")]
    images = BatchData(AugmentImageComponent(ImageFromFile(args.run), crop), 32)
    chances = jax.nn.softmax(np.concatenate(list(Predictor(Model(args), weights).map(images))))
    for path, row in zip(args.run, np.asarray(chances), strict=True):
        print(
            f"{path}:", ", ".join(f"{label} ({row[label]:.1%})" for label in np.argsort(-row)[:5])
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("network", choices=RECIPES)
    parser.add_argument("--data", metavar="DIR", help="the dataset's folder")
    parser.add_argument("--full-precision", action="store_true", help="trains the baseline")
    for name, value in RECIPES["fashion"].items():
        defaults = ", ".join(f"{recipe[name]} for {net}" for net, recipe in RECIPES.items())
        parser.add_argument(f"--{name}", type=type(value), help=f"by default {defaults}")
    parser.add_argument("--export", type=Path, metavar="NPZ", help="writes 2 bits a weight")
    parser.add_argument("--load", type=Path, help="a run's folder or an export, for --run")
    parser.add_argument("--run", nargs="+", metavar="IMAGE", help="classifies these files")
    parser.add_argument("--notify", metavar="URL", help="a webhook, or ntfy://<topic>")
    parser.add_argument("--log-dir", help="by default train_log/ternarynet-<network>")
    parser.set_defaults(**RECIPES[parser.parse_args().network])
    args = parser.parse_args()
    if bool(args.load) != bool(args.run):
        parser.error("--load and --run go together; training resumes from --log-dir by itself")
    if args.export and args.export.suffix != ".npz":
        parser.error("--export must end in .npz")
    if args.network == "alexnet" and not (args.data or args.run):
        parser.error("alexnet needs --data, a folder with ILSVRC12's train/ and val/")
    (classify if args.run else train)(args)


if __name__ == "__main__":
    main()
