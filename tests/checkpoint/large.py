"""A model of 128 MiB, and a count of the bytes that a process reads."""

import contextlib
import re
from pathlib import Path

import numpy as np
import optax

from flowtrain import FunctionalModel
from tests.helpers import classify, first_weights

BYTES = 2**27


def forward(params, batch, ctx):
    corners = sum(layer[:4, :3] for layer in params["layers"])
    return {"logits": batch["x"] @ (params["w"] + corners / 8)}


def model(kind=FunctionalModel, rows=2048):
    layers = np.random.default_rng(0).random((8, rows, 2048), np.float32)
    return kind({**first_weights(), "layers": [*layers]}, forward, classify, optax.sgd(0.1))


def bytes_read():
    return int(re.search(r"rchar: (\d+)", Path("/proc/self/io").read_text())[1])


def times_read(fn):
    """What this process reads while `fn` runs, as a multiple of the model's size."""
    before = bytes_read()
    fn()
    return (bytes_read() - before) / BYTES


def largest_file(folder):
    return max(filter(Path.is_file, Path(folder).rglob("*")), key=lambda path: path.stat().st_size)


@contextlib.contextmanager
def flipped(path, offset=None):
    """Flips one bit for a while, by default in the middle of the file."""
    offset = path.stat().st_size // 2 if offset is None else offset

    def flip():
        with path.open("r+b") as file:
            file.seek(offset)
            byte = file.read(1)[0]
            file.seek(offset)
            file.write(bytes([byte ^ 1]))

    flip()
    try:
        yield
    finally:
        flip()
