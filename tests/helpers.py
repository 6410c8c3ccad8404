"""Small models and data that many tests share."""

import contextlib
import json
import os
import signal
import socket
import subprocess
import sys
import textwrap
import time
from pathlib import Path

import flax.linen as nn
import jax
import numpy as np
import optax
from flax import nnx

from flowtrain import FunctionalModel, ModelDesc, SyncMultiDeviceTrainer, TrainConfig
from flowtrain.callbacks import Callback, ClassificationError, InferenceRunner, ScalarStats
from flowtrain.dataflow import BatchData, DataFromArrays

ROOT = Path(__file__).parents[1]


def arrays(count=64, seed=0):
    rng = np.random.default_rng(seed)
    x = rng.normal(size=(count, 4)).astype(np.float32)
    return {"x": x, "label": x[:, :3].argmax(-1).astype(np.int32), "id": np.arange(count)}


def flow(count=64, batch=16, seed=0, shuffle=False):
    return BatchData(DataFromArrays(arrays(count, seed), shuffle=shuffle), batch)


def classify(outputs, batch, ctx):
    logits, label = outputs["logits"], batch["label"]
    loss = optax.softmax_cross_entropy_with_integer_labels(logits, label)
    return {"loss": loss, "wrong": logits.argmax(-1) != label}


def numpy_loss(logits, label):
    logits = np.asarray(logits, np.float64)
    return np.log(np.exp(logits).sum(-1)) - logits[np.arange(len(label)), label]


def first_weights():
    return {"w": np.random.default_rng(1).normal(size=(4, 3)).astype(np.float32)}


def linear_forward(params, batch, ctx):
    return {"logits": batch["x"] @ params["w"]}


def linear(loss=classify, optimizer=None, forward=linear_forward):
    return FunctionalModel(first_weights(), forward, loss, optimizer or optax.sgd(0.1))


def injected(rate=0.1, optimizer=optax.sgd, **more):
    return optax.inject_hyperparams(optimizer)(learning_rate=rate, **more)


class LinenNet(nn.Module):
    dropout: float
    width: int = 8

    @nn.compact
    def __call__(self, x, training):
        x = nn.Dense(self.width, use_bias=False, name="hidden")(x)
        x = nn.BatchNorm(use_running_average=not training, momentum=0.9, name="norm")(x)
        x = nn.Dropout(self.dropout, deterministic=not training)(nn.relu(x))
        return nn.Dense(3, name="head")(x)


class NnxNet(nnx.Module):
    def __init__(self, dropout, width, rngs):
        self.hidden = nnx.Linear(4, width, use_bias=False, rngs=rngs)
        self.norm = nnx.BatchNorm(width, momentum=0.9, rngs=rngs)
        self.dropout = nnx.Dropout(dropout, rngs=rngs)
        self.head = nnx.Linear(width, 3, rngs=rngs)

    def __call__(self, x):
        return self.head(self.dropout(nnx.relu(self.norm(self.hidden(x)))))


class Mlp(ModelDesc):
    """The same network, with BatchNorm and dropout, in "linen" or "nnx"."""

    def __init__(self, kind="linen", dropout=0.2, width=8, optimizer=None):
        self.kind, self.dropout, self.width, self._optimizer = kind, dropout, width, optimizer

    def build(self, rngs):
        if self.kind == "linen":
            return LinenNet(self.dropout, self.width)
        return NnxNet(self.dropout, self.width, rngs)

    def forward(self, net, batch, ctx):
        return {
            "logits": net(batch["x"], ctx.training) if self.kind == "linen" else net(batch["x"])
        }

    def loss(self, outputs, batch, ctx):
        return classify(outputs, batch, ctx)

    def optimizer(self):
        return self._optimizer or optax.adam(1e-2)


class Enormous(Mlp):
    """One of its matrices takes 400 TB, which is more than any process can address."""

    def build(self, rngs):
        sizes = 4, 10**7, 10**7, 3
        return nnx.Sequential(
            *(nnx.Linear(*sizes[i : i + 2], use_bias=False, rngs=rngs) for i in range(3))
        )

    def forward(self, net, batch, ctx):
        return {"logits": net(batch["x"])}


def config(*callbacks, **options):
    defaults = {"model": linear(), "dataflow": flow(), "max_epoch": 2, "log_dir": "run"}
    return TrainConfig(callbacks=list(callbacks), **{**defaults, **options})


def trainer(*callbacks, devices=1, per_device=False, **options):
    return SyncMultiDeviceTrainer(config(*callbacks, **options), devices, per_device=per_device)


def trained(*callbacks, **options):
    result = trainer(*callbacks, **options)
    result.train()
    return result


def validation(count=21, batch=8, **options):
    inferencers = [ClassificationError("wrong"), ScalarStats("loss")]
    return InferenceRunner(flow(count, batch, seed=9), inferencers, **options)


def hooks(phase="act", provides=None, **functions):
    """A user's callback, from functions that take `self`."""
    return type("Mine", (Callback,), {"phase": phase, "provides": provides, **functions})()


def scripted(name, values):
    """Logs `values[epoch - 1]` after each epoch, in the phase of validation."""

    def trigger(self):
        self.trainer.monitors.put_scalar(name, values[self.epoch_num - 1])

    return hooks("evaluate", [name], trigger=trigger)


class Crash(Exception):
    pass


def crash_at(step):
    """It loses the steps since the last checkpoint, as a kill does, by first changing a list."""

    def trigger_step(self, metrics):
        if self.global_step == step:
            self.trainer.monitors.get_latest("loss")
            self.crashes = [step]
            raise Crash

    return hooks(provides=(), trigger_step=trigger_step)


class Terminate(Callback):
    """Sends this process SIGTERM after one step, and leaves the other steps fused."""

    provides = ()

    def __init__(self, step):
        self.step = step

    def next_trigger_step(self):
        return self.step if self.global_step < self.step else np.inf

    def trigger_step(self, metrics):
        signal.raise_signal(signal.SIGTERM)


def history(trainer, name):
    return [value for _, value in trainer.monitors.get_history(name)]


def stats_rows(folder="run"):
    lines = Path(folder, "stats.jsonl").read_text().splitlines()
    return [json.loads(line, parse_constant=lambda name: 1 / 0) for line in lines]


def tensorboard(folder="run"):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    sizes = dict.fromkeys(("scalars", "images", "histograms", "tensors"), 0)
    return EventAccumulator(str(folder), size_guidance=sizes).Reload()


def assert_close(actual, expected, tolerance=1e-5):
    assert jax.tree.structure(actual) == jax.tree.structure(expected)
    for a, b in zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True):
        np.testing.assert_allclose(a, b, atol=tolerance, rtol=0)


def assert_identical(actual, expected):
    def bits(tree):
        leaves, structure = jax.tree.flatten(tree)
        return structure, [(str(x.dtype), x.tobytes()) for x in map(np.asarray, leaves)]

    assert bits(actual) == bits(expected)


def free_ports(count):
    with contextlib.ExitStack() as stack:
        probes = [stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)]
        return [probe.getsockname()[1] for probe in probes]


def environment(**more):
    path = os.pathsep.join([str(ROOT), *filter(None, [os.environ.get("PYTHONPATH")])])
    devices = {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": "2"}
    return {**os.environ, "PYTHONPATH": path, **devices, **more}


def write_script(text, name="script.py"):
    Path(name).write_text("from tests.helpers import *\n" + textwrap.dedent(text))
    return name


def python(*args, check=True, timeout=300, **env):
    done = subprocess.run(
        [sys.executable, *map(str, args)],
        env=environment(**env),
        capture_output=True,
        text=True,
        timeout=timeout,
    )
    assert not (check and done.returncode), done.stdout + done.stderr
    return done


def wait_until(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "waited in vain"
        time.sleep(0.005)
    return result


def idx_bytes(array):
    shape = np.array(array.shape, ">u4").tobytes()
    return bytes([0, 0, 8, array.ndim]) + shape + array.astype(np.uint8).tobytes()


def is_alive(pid):
    try:
        return "\nState:\tZ" not in Path(f"/proc/{pid}/status").read_text()
    except (FileNotFoundError, ProcessLookupError):
        return False
