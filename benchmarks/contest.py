"""flowtrain and a bare loop on one network, taking turns in one process."""

import tempfile

import jax.numpy as jnp
import numpy as np
import optax
from bare import BareLoop, cross_entropy
from step_case import Turns

from flowtrain import ModelDesc, ShardedTrainer, SyncMultiDeviceTrainer, TrainConfig

DTYPES = {"fp32": None, "bf16": jnp.bfloat16}


class Model(ModelDesc):
    """Trains one of the networks in networks.py."""

    def __init__(self, net, optimizer):
        self.net, self._optimizer = net, optimizer

    def build(self, rngs):
        return self.net

    def forward(self, net, batch, ctx):
        return net(batch["x"], ctx.training)

    def loss(self, logits, batch, ctx):
        return {"loss": cross_entropy(logits, batch["y"])}

    def optimizer(self):
        return self._optimizer


def compiled_bytes(compiled):
    """All that one device holds while a compiled step runs."""
    used = compiled.memory_analysis()
    outputs = used.output_size_in_bytes - used.alias_size_in_bytes
    return used.argument_size_in_bytes + used.temp_size_in_bytes + outputs


def race(
    net,
    batches,
    blocks,
    accumulate=1,
    precision="fp32",
    fsdp=1,
    devices=None,
    memory=False,
    steps_per_call=None,
):
    """Seconds a step in each pass over `batches` but the first, and perhaps the compiled bytes."""
    optimizer = optax.adamw(1e-4)
    typed = net.clone(dtype=DTYPES[precision])
    bare = BareLoop(typed, optimizer, batches[0], accumulate, fsdp > 1, devices)
    turns = Turns({"bare": lambda: bare.train(batches)})
    with tempfile.TemporaryDirectory() as folder:
        config = TrainConfig(
            model=Model(net, optimizer),
            dataflow=batches,
            callbacks=[turns],
            max_epoch=1 + blocks,
            accumulate=accumulate,
            precision=precision,
            steps_per_call=steps_per_call,
            log_dir=folder,
        )
        trainer = (
            ShardedTrainer(config, devices, fsdp=fsdp)
            if fsdp > 1
            else SyncMultiDeviceTrainer(config, devices)
        )
        trainer.train()
    found = {name: list(np.divide(s[1:], len(batches))) for name, s in turns.seconds.items()}
    if memory:
        steps = trainer._run.learner.compiled.traced, bare.traced(batches[0])
        found["bytes"] = [compiled_bytes(step.lower().compile()) for step in steps]
    return found
