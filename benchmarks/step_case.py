"""Microseconds a step, flowtrain against hand-written loops: step_case.py CASE DATA FOLDER.

The loops run between flowtrain's epochs, in the same process, so that each pair of blocks meets the
same machine. Each block ends by waiting for its last loss.
"""

import resource
import statistics
import sys
import time
from functools import partial
from pathlib import Path

import jax
import numpy as np
import optax
from flax import nnx
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P
from step_common import MODELS, linen, load, report, shuffled_batches

from flowtrain import ModelDesc, SyncMultiDeviceTrainer, TrainConfig
from flowtrain.callbacks import Callback, LayerStats, StepCallback
from flowtrain.dataflow import BatchData, DataFromArrays

cross_entropy = optax.softmax_cross_entropy_with_integer_labels


class Model(ModelDesc):
    def __init__(self, build):
        self.build = build

    def forward(self, net, batch, ctx):
        return net(batch["image"] / 255)

    def loss(self, logits, batch, ctx):
        return {"loss": cross_entropy(logits, batch["label"])}

    def optimizer(self):
        return optax.adam(1e-3)


def hand_written(hidden, size, steps, data, notebook=False):
    """A bare jit loop that logs nothing; or a tutorial's pmap, which reads each loss."""
    net, optimizer, count = linen(hidden), optax.adam(1e-3), jax.device_count()
    params = net.init(jax.random.key(0), data[0][:1] / 255)
    state, batches = (params, optimizer.init(params)), shuffled_batches(*data, size)

    def step(state, images, labels):
        def objective(params):
            return cross_entropy(net.apply(params, images / 255), labels).mean()

        loss, grads = jax.value_and_grad(objective)(state[0])
        if notebook or count > 1:
            loss, grads = jax.lax.pmean((loss, grads), "i")
        updates, opt_state = optimizer.update(grads, state[1])
        return (optax.apply_updates(state[0], updates), opt_state), loss

    if notebook:
        step = jax.pmap(step, "i", donate_argnums=0)
        state = jax.tree.map(lambda x: np.stack([x] * count), state)
    elif count > 1:
        mesh = Mesh(np.array(jax.devices()), ("i",))
        specs = {"in_specs": (P(), P("i"), P("i")), "out_specs": P(), "check_vma": False}
        step = jax.jit(jax.shard_map(step, mesh=mesh, **specs), donate_argnums=0)
        state = jax.device_put(state, NamedSharding(mesh, P()))
    else:
        step = jax.jit(step, donate_argnums=0)

    def block():
        nonlocal state
        for _ in range(steps):
            batch = next(batches)
            if notebook:
                state, loss = step(state, *(x.reshape(count, -1, *x.shape[1:]) for x in batch))
                loss = np.asarray(loss)
            else:
                state, loss = step(state, *batch)
        jax.block_until_ready(loss)

    return block


class Turns(Callback):
    """Times each epoch up to its last written stat, and then each of the other blocks."""

    phase, provides = "save", ()

    def __init__(self, others):
        self.others, self.seconds = others, {name: [] for name in ("flowtrain", *others)}

    def before_epoch(self):
        self.began = time.perf_counter()

    def trigger(self):
        self.trainer.monitors.get_latest("loss")
        self.seconds["flowtrain"].append(time.perf_counter() - self.began)
        for name, block in self.others.items():
            began = time.perf_counter()
            block()
            self.seconds[name].append(time.perf_counter() - began)


def trainer(build, size, data, folder, **options):
    flow = BatchData(DataFromArrays({"image": data[0], "label": data[1]}, shuffle=True), size)
    return SyncMultiDeviceTrainer(
        TrainConfig(model=Model(build), dataflow=flow, log_dir=folder, **options)
    )


def timed(build, size, steps, data, folder, others, callbacks=(), blocks=6):
    """Microseconds a step in each block but the first, which compiles."""
    turns = Turns(others)
    options = {"steps_per_epoch": steps, "max_epoch": 1 + blocks, "callbacks": [turns, *callbacks]}
    trainer(build, size, data, folder, **options).train()
    return {name: [1e6 * s / steps for s in seconds[1:]] for name, seconds in turns.seconds.items()}


class Hook(Callback):
    def __init__(self, reads):
        self.reads = reads

    def trigger_step(self, metrics):
        self.loss = metrics["loss"] if self.reads else None


class HardestExample(StepCallback):
    def inside_step(self, step):
        return step.values["loss"].argmax()

    def after_step(self, global_step, result):
        self.hardest = int(result)


def models(data, folder):
    """With several CPU devices, only the CNN."""
    result = {}
    for name, (hidden, size, steps) in MODELS.items():
        if jax.device_count() == 1 or jax.default_backend() != "cpu" or name == "cnn":
            loop = partial(hand_written, hidden, size, steps, data)
            others = {"bare": loop(), "notebook": loop(notebook=True)}
            result[name] = timed(lambda _, h=hidden: linen(h), size, steps, data, folder, others)
    return result


def hooks(data, folder):
    hidden, size, steps = MODELS["tiny"]
    run = partial(timed, lambda _: linen(hidden), size, steps, data, folder)
    bare = {"bare": hand_written(hidden, size, steps, data)}
    callbacks = {
        "A StepCallback that reads a value": HardestExample(),
        "A trigger_step that does nothing": Hook(reads=False),
        "A trigger_step that reads the loss": Hook(reads=True),
    }
    return {name: run(bare, [callback]) for name, callback in callbacks.items()}


def layer_stats(data, folder, every=100, steps=200):
    """The medium model with and without LayerStats, in alternate blocks."""
    hidden, size, _ = MODELS["medium"]
    build = partial(trainer, lambda _: linen(hidden), size, data, steps_per_epoch=steps)
    trainers = {
        "without": build(folder / "without", callbacks=[Turns({})]),
        "with": build(folder / "with", callbacks=[Turns({}), LayerStats(every)]),
    }
    return in_turns(trainers, 21, steps)


def layer_stats_always(data, folder):
    """At every step, where its cost stands clear of the noise."""
    return layer_stats(data, folder, every=1, steps=20)


def in_turns(trainers, epochs, steps):
    """Trains each for one more epoch in turn. Microseconds a step in all but the first."""
    for epoch in range(1, epochs + 1):
        for each in trainers.values():
            each.config.max_epoch = epoch
            each.train()
    return {
        name: [1e6 * s / steps for s in each.config.callbacks[0].seconds["flowtrain"][1:]]
        for name, each in trainers.items()
    }


def deep(data, folder):
    """100 layers, one step a call, where any cost of handling an NNX module would show."""

    def in_nnx(rngs):
        layers = [x for n in (784, *[16] * 98) for x in (nnx.Linear(n, 16, rngs=rngs), nnx.relu)]
        return nnx.Sequential(
            lambda x: x.reshape(len(x), -1), *layers, nnx.Linear(16, 10, rngs=rngs)
        )

    options = {"steps_per_epoch": 100, "max_epoch": 1, "steps_per_call": 1}
    trainers = {
        name: trainer(build, 32, data, folder / name, callbacks=[Turns({})], **options)
        for name, build in (("Linen", lambda _: linen([16] * 99)), ("NNX", in_nnx))
    }
    return in_turns(trainers, 10, 100)


def million(data, folder):
    """For each tenth of 1,000,000 steps: microseconds a step, and the peak megabytes so far."""
    peaks = []
    note = {"peak": lambda: peaks.append(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e3)}
    times = timed(lambda _: linen([32]), 32, 10_000, data, folder, note, blocks=100)["flowtrain"]
    return [[statistics.median(times[i : i + 10]), peaks[i + 10]] for i in range(0, 100, 10)]


def launch(data, folder):
    """The clock when the CNN's first step is done."""
    trainer(lambda _: linen(None), 128, data, folder, steps_per_epoch=1, max_epoch=1).train()
    return time.time()


if __name__ == "__main__":
    report(globals()[sys.argv[1]](load(sys.argv[2]), Path(sys.argv[3])))
