"""What the step benchmarks share: the models' sizes, and the data."""

import json

import numpy as np

# Hidden widths (None for the CNN), batch size, and the steps in one timed block.
MODELS = {"tiny": ([32], 32, 1875), "medium": ([512, 256], 512, 60), "cnn": (None, 128, 10)}


def load(path):
    with np.load(path) as data:
        return data["image"], data["label"]


def shuffled_batches(images, labels, size):
    rng = np.random.default_rng(0)
    while True:
        order = rng.permutation(len(labels))
        for rows in order[: len(order) // size * size].reshape(-1, size):
            yield images[rows], labels[rows]


def linen(hidden):
    import flax.linen as nn

    def flatten(x):
        return x.reshape(len(x), -1)

    def pool(x):
        return nn.avg_pool(x, (2, 2), strides=(2, 2))

    convolutions = (
        [] if hidden else [x for n in (32, 64) for x in (nn.Conv(n, (3, 3)), nn.relu, pool)]
    )
    dense = [x for n in hidden or [256] for x in (nn.Dense(n), nn.relu)]
    return nn.Sequential([*convolutions, flatten, *dense, nn.Dense(10)])


def report(result):
    print("result:", json.dumps(result), flush=True)
