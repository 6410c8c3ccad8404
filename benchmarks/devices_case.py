"""flowtrain against a hand-written jax.pmap loop: devices_case.py NETWORK [ACCUMULATE].

All contestants take turns in one process, on the same batches.
"""

import sys
import tempfile
import time
from functools import partial
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
from bare import BareLoop, cross_entropy
from contest import Model
from layout_case import collective_bytes
from networks import Classifier, Lstm, Transformer
from step_case import Turns
from step_common import MODELS, report
from workloads import image_batches, token_batches

from flowtrain import StepModel, SyncMultiDeviceTrainer, TrainConfig

OPTIMIZER, ROUNDS = optax.adam(1e-3), 12
NETWORKS = {
    "MLP": (Classifier(MODELS["medium"][0]), partial(image_batches, 40, 512, (28, 28, 1), 10)),
    "CNN": (Classifier(None), partial(image_batches, 8, 128, (28, 28, 1), 10)),
    "transformer": (Transformer(), partial(token_batches, 2, 8, 64, 2048)),
    "tied": (Transformer(layers=2, vocabulary=16384), partial(token_batches, 2, 8, 64, 16384)),
    "RNN": (Lstm(), partial(token_batches, 4, 32, 64, 256)),
}


class PmapLoop:
    """It logs nothing, and waits only for a block's last loss."""

    def __init__(self, net, batch, accumulate):
        def gradient(params, batch):
            def objective(params):
                return cross_entropy(net.apply(params, batch["x"]), batch["y"]).mean()

            return jax.value_and_grad(objective)(params)

        def accumulated(params, batch):
            def add(sums, micro):
                return jax.tree.map(
                    lambda a, b: a + b / accumulate, sums, gradient(params, micro)
                ), None

            micro = jax.tree.map(lambda x: x.reshape(accumulate, -1, *x.shape[1:]), batch)
            return jax.lax.scan(add, (0.0, jax.tree.map(jnp.zeros_like, params)), micro)[0]

        def step(state, batch):
            own = (accumulated if accumulate > 1 else gradient)(state[0], batch)
            loss, grads = jax.lax.pmean(own, "i")
            updates, opt_state = OPTIMIZER.update(grads, state[1])
            return (optax.apply_updates(state[0], updates), opt_state), loss

        params = jax.jit(net.init)(jax.random.key(0), batch["x"])
        state = params, OPTIMIZER.init(params)
        self.state = jax.tree.map(lambda x: np.stack([x] * jax.device_count()), state)
        self.step = jax.pmap(step, "i", donate_argnums=0)

    @staticmethod
    def sliced(batch):
        return {name: x.reshape(jax.device_count(), -1, *x.shape[1:]) for name, x in batch.items()}

    def train(self, batches):
        for batch in batches:
            self.state, loss = self.step(self.state, self.sliced(batch))
        loss.block_until_ready()


def seconds_of_loop(loop, batches):
    began = time.perf_counter()
    loop.train(batches)
    return time.perf_counter() - began


def seconds_of_epoch(trainer):
    trainer.config.max_epoch = (trainer.config.max_epoch or 0) + 1
    trainer.train()
    return trainer.config.callbacks[0].seconds["flowtrain"][-1]


def race(name, accumulate, folder):
    """Seconds a step in each round but the first, and the bytes through collectives in a step."""
    net, batches = NETWORKS[name][0], NETWORKS[name][1]()

    def trainer(label, model, per_device=False):
        options = {"dataflow": batches, "callbacks": [Turns({})], "log_dir": folder / label}
        config = TrainConfig(model=model, accumulate=accumulate, **options)
        return SyncMultiDeviceTrainer(config, per_device=per_device)

    loops = {"pmap": PmapLoop(net, batches[0], accumulate)}
    trainers = {
        "default": trainer("default", Model(net, OPTIMIZER)),
        "per_device": trainer("per_device", Model(net, OPTIMIZER), per_device=True),
    }
    if accumulate == 1:
        loops["own loop"] = own = BareLoop(net, OPTIMIZER, batches[0])
        trainers["StepModel"] = trainer("own", StepModel(jax.device_get(own.state), own.step))
    turns = {label: partial(seconds_of_loop, loop, batches) for label, loop in loops.items()}
    turns |= {label: partial(seconds_of_epoch, each) for label, each in trainers.items()}
    rounds = [{label: turn() for label, turn in turns.items()} for _ in range(1 + ROUNDS)]
    seconds = {label: [one[label] / len(batches) for one in rounds[1:]] for label in turns}
    pmap = loops["pmap"]
    programs = {
        "pmap": pmap.step.lower(pmap.state, pmap.sliced(batches[0])),
        "default": trainers["default"]._run.learner.compiled.traced.lower(),
    }
    return {
        "seconds": seconds,
        "bytes": {k: collective_bytes(x.compile()) for k, x in programs.items()},
    }


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        report(race(sys.argv[1], int(sys.argv[2]), Path(scratch)))
