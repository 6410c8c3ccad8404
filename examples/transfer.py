"""Fine-tune timm's ResNet-18 on a folder of images, test the best weights and export them.

    python examples/transfer.py fashion --size 96 --export fashion.jax
    python examples/transfer.py samples --imagenet LOC_synset_mapping.txt

The folder has train/, val/ and test/, each with one subfolder of images for each class. A new head
is trained alone at first, and then the last stage with it.
On Fashion-MNIST's first 2,000 training images, with the next 500 to validate on and the first 1,000
test images, expect a test accuracy of 83.0%, in five minutes on two CPU cores. So few validation
images rank the epochs only roughly: the third ties with the last, whose weights score 86.5%.

With --imagenet, nothing is trained: it scores the model as it came, on files whose names begin with
their synset, such as n01440764_tench.JPEG. Expect a top-1 accuracy of 82.0% on the 167 samples.
"""

import argparse
import functools
from pathlib import Path
from typing import Any

import jax
import numpy as np
import optax
from flax import nnx

from flowtrain import ModelDesc, ParamRestore, Predictor, SyncMultiDeviceTrainer, TrainConfig
from flowtrain.callbacks import ConfusionMatrix, InferenceRunner, MaxSaver, ModelSaver, Unfreeze
from flowtrain.dataflow import (
    AugmentImageComponent,
    BatchData,
    ImageFolder,
    ImageFromFile,
    PrefetchData,
    imgaug,
)

MEAN, STD = np.float32([0.485, 0.456, 0.406]), np.float32([0.229, 0.224, 0.225])


def conv(before: int, after: int, size: int, stride: int, rngs: nnx.Rngs) -> nnx.Conv:
    """PyTorch pads both sides alike. At a stride of 2, Flax's default of "SAME" does not."""
    return nnx.Conv(
        before, after, (size, size), stride, padding=size // 2, use_bias=False, rngs=rngs
    )


class Block(nnx.Module):
    def __init__(self, before: int, after: int, rngs: nnx.Rngs) -> None:
        norm = functools.partial(nnx.BatchNorm, after, momentum=0.9, rngs=rngs)
        stride = after // before
        self.conv1, self.bn1 = conv(before, after, 3, stride, rngs), norm()
        self.conv2, self.bn2 = conv(after, after, 3, 1, rngs), norm()
        self.downsample = (
            nnx.Sequential(conv(before, after, 1, stride, rngs), norm()) if stride > 1 else None
        )

    def __call__(self, x: jax.Array) -> jax.Array:
        y = self.bn2(self.conv2(nnx.relu(self.bn1(self.conv1(x)))))
        return nnx.relu(y + (x if self.downsample is None else self.downsample(x)))


class ResNet18(nnx.Module):
    """Its layers have the names that they have in timm, so that none needs renaming."""

    def __init__(self, classes: int, width: int, rngs: nnx.Rngs) -> None:
        def stage(before: int, after: int) -> nnx.Sequential:
            return nnx.Sequential(Block(before, after, rngs), Block(after, after, rngs))

        self.conv1 = conv(3, width, 7, 2, rngs)
        self.bn1 = nnx.BatchNorm(width, momentum=0.9, rngs=rngs)
        self.layer1, self.layer2 = stage(width, width), stage(width, 2 * width)
        self.layer3, self.layer4 = stage(2 * width, 4 * width), stage(4 * width, 8 * width)
        self.fc = nnx.Linear(8 * width, classes, rngs=rngs)

    def __call__(self, x: jax.Array) -> jax.Array:
        x = nnx.max_pool(nnx.relu(self.bn1(self.conv1(x))), (3, 3), (2, 2), [(1, 1), (1, 1)])
        return self.fc(self.layer4(self.layer3(self.layer2(self.layer1(x)))).mean(axis=(1, 2)))


class Model(ModelDesc):
    width = 64

    def __init__(self, classes: int, rate: Any = 0.0) -> None:
        self.classes, self.rate = classes, rate

    def build(self, rngs: nnx.Rngs) -> ResNet18:
        return ResNet18(self.classes, self.width, rngs)

    def forward(self, net: ResNet18, batch: Any, ctx: Any) -> jax.Array:
        return net((batch["image"] / 255 - MEAN) / STD)

    def loss(self, logits: jax.Array, batch: Any, ctx: Any) -> dict[str, jax.Array]:
        return {"loss": optax.softmax_cross_entropy_with_integer_labels(logits, batch["label"])}

    def optimizer(self) -> optax.GradientTransformation:
        return optax.inject_hyperparams(optax.adam)(learning_rate=self.rate)


def batches(images: Any, args: argparse.Namespace, *augmentors: Any) -> PrefetchData:
    resize = imgaug.ResizeShortestEdge(int(args.size / 0.95), interp="area")
    images = AugmentImageComponent(
        images, [resize, *(augmentors or [imgaug.CenterCrop(args.size)])]
    )
    return PrefetchData(BatchData(images, args.batch))


def score_on_imagenet(args: argparse.Namespace) -> None:
    synsets = sorted(line[:9] for line in args.imagenet.read_text().splitlines() if line.strip())
    paths = sorted(path for path in args.data.glob("*") if path.name[:9] in synsets)
    if len(synsets) != 1000 or not paths:
        raise SystemExit(f"{args.imagenet} must list 1,000 synsets, and {args.data} use some.")
    predictor = Predictor(Model(1000), ParamRestore(args.model, layout="torch"))
    logits = np.concatenate(list(predictor.map(batches(ImageFromFile(paths), args))))
    right = sum(logits.argmax(-1) == [synsets.index(path.name[:9]) for path in paths])
    print(f"Top-1 accuracy: {right / len(paths):.1%}, {right} of {len(paths)}")


def fine_tune(args: argparse.Namespace) -> None:
    images = ImageFolder(args.data / "train", shuffle=True)
    classes = images.classes
    train = batches(images, args, imgaug.RandomCrop(args.size), imgaug.Flip(horiz=True))
    val, test = (
        batches(ImageFolder(args.data / x, classes=classes), args) for x in ("val", "test")
    )
    steps = args.epochs * max(1, len(images) // args.batch)
    model = Model(len(classes), optax.cosine_decay_schedule(args.lr, steps))
    config = TrainConfig(
        model=model,
        dataflow=train,
        callbacks=[
            ModelSaver(max_to_keep=2),
            InferenceRunner(val, ConfusionMatrix(classes)),
            MaxSaver("validation_accuracy"),
            Unfreeze(args.unfreeze, after_epoch=args.head_epochs),
        ],
        session_init=ParamRestore(args.model, layout="torch", ignore="^fc/", strict=True),
        freeze="^(?!fc/)",
        freeze_batch_norm=True,
        max_epoch=args.epochs,
        log_dir=args.log_dir,
    )
    trainer = SyncMultiDeviceTrainer(config)
    trainer.train()
    if not trainer.progress.finished:  # it was paused, and the same command resumes it
        return

    best = ParamRestore(f"{args.log_dir}/max-validation_accuracy")
    matrix = ConfusionMatrix(classes, prefix="test")
    accuracy = trainer.evaluate(test, matrix, weights=best)["test_accuracy"]
    print(f"Test accuracy of the best weights: {accuracy:.1%}. A row for each true class:")
    print(matrix.counts)
    if args.export:
        example = {"image": np.zeros((1, args.size, args.size, 3), np.uint8)}
        Predictor(model, best).export(args.export, example)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("data", type=Path, help="the folder of images")
    parser.add_argument(
        "--imagenet", type=Path, metavar="FILE", help="each line begins with a synset"
    )
    parser.add_argument("--model", default="hf://timm/resnet18.a1_in1k", help="or a file or folder")
    parser.add_argument("--size", type=int, default=224, help="of the square crops")
    parser.add_argument("--batch", type=int, default=32)
    parser.add_argument("--lr", type=float, default=2e-3)
    parser.add_argument("--epochs", type=int, default=5)
    parser.add_argument("--head-epochs", type=int, default=2, help="that train the head alone")
    parser.add_argument("--unfreeze", default="^layer4/", help="a pattern for what then joins it")
    parser.add_argument("--export", metavar="FILE", help="for a model that needs only JAX")
    parser.add_argument("--log-dir", default="train_log/transfer")
    args = parser.parse_args()
    (score_on_imagenet if args.imagenet else fine_tune)(args)


if __name__ == "__main__":
    main()
