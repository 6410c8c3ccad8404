"""What check_accelerator.py times: sizes and synthetic data, for JAX and PyTorch alike."""

from typing import NamedTuple

import numpy as np
from step_common import MODELS


class Workload(NamedTuple):
    network: str
    options: dict
    example: tuple[int, ...]  # the shape of an image, or of a sequence of tokens
    batch_size: int
    steps: int  # in one timed block
    precision: str = "fp32"
    steps_per_call: int | None = None
    devices: int = 1

    def batches(self):
        if self.network == "Transformer":
            sizes = self.batch_size, *self.example, self.options["vocabulary"]
            return token_batches(self.steps, *sizes)
        return image_batches(self.steps, self.batch_size, self.example, classes=10)


def workloads(size, devices):
    """By their names in the table. `size` is "full", or "small" for a CPU."""
    found = {
        name: Workload("Classifier", {"hidden": hidden}, (28, 28, 1), batch_size, steps)
        for name, (hidden, batch_size, steps) in MODELS.items()
    }
    found["tiny, 32 steps a call"] = found["tiny"]._replace(steps_per_call=32)
    if size == "full":
        found["cnn"] = found["cnn"]._replace(steps=100)
        gpt2 = {"layers": 12, "width": 768, "heads": 12, "vocabulary": 50_304}
        found["ResNet-18"] = Workload("ResNet18", {"width": 64}, (224, 224, 3), 128, 10, "bf16")
        found["GPT-2"] = Workload("Transformer", gpt2, (1024,), 4, 10, "bf16")
    else:
        gpt2 = {"layers": 2, "width": 128, "heads": 4, "vocabulary": 1024}
        found["ResNet-18"] = Workload("ResNet18", {"width": 8}, (128, 128, 3), 8, 3)
        found["GPT-2"] = Workload("Transformer", gpt2, (64,), 8, 5)
    if devices > 1:
        one = found["ResNet-18"]
        spread = one._replace(devices=devices, batch_size=one.batch_size * devices)
        found[f"ResNet-18 on {devices} devices"] = spread
    return found


def token_batches(count, size, length, vocabulary):
    ids = np.random.default_rng(0).integers(vocabulary, size=(count, size, length + 1), dtype="i4")
    return [{"x": rows[:, :-1].copy(), "y": rows[:, 1:].copy()} for rows in ids]


def image_batches(count, size, shape, classes):
    rng = np.random.default_rng(0)
    return [
        {
            "x": rng.integers(256, size=(size, *shape), dtype="u1"),
            "y": rng.integers(classes, size=size, dtype="i4"),
        }
        for _ in range(count)
    ]
