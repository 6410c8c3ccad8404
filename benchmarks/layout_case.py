"""Traffic and memory on each device: layout_case.py traffic, validation or outputs.

The figures are MB, read from the compiled programs, so 8 CPU devices stand in for accelerators:
set JAX_NUM_CPU_DEVICES=8. Nothing is timed.
"""

import json
import math
import re
import sys
import tempfile

import flax.linen as nn
import numpy as np
import optax
from jax.sharding import PartitionSpec as P

from flowtrain import ModelDesc, ShardedTrainer, SyncMultiDeviceTrainer, TrainConfig
from flowtrain.evaluation.inference import Programs
from flowtrain.parallel import transfer
from flowtrain.step.evaluation import Job

WIDTH, HEADS, TOKENS, VOCABULARY = 512, 8, 1024, 32_000
MEGATRON = [
    ("(query|key|value)/kernel", P(None, "tensor")),
    ("(query|key|value|up)/bias|(out|down)/kernel", P("tensor")),
    ("up/kernel", P(None, "tensor")),
    (".", P()),
]
LAST_DIMENSION = [("(query|key|value|out)/kernel", P(None, None, "tensor"))]
LAST_DIMENSION += [("kernel|(query|key|value)/bias", P(None, "tensor")), (".", P())]
COLLECTIVE = r"= (.*?) (?:all-reduce|all-gather|all-to-all|reduce-scatter|collective-permute)\("


class Block(nn.Module):
    classes: int = 0

    @nn.compact
    def __call__(self, x):
        x += nn.MultiHeadDotProductAttention(HEADS)(nn.LayerNorm()(x))
        hidden = nn.gelu(nn.Dense(4 * WIDTH, name="up")(nn.LayerNorm()(x)))
        x += nn.Dense(WIDTH, name="down")(hidden)
        return nn.Dense(self.classes)(x) if self.classes else x


class Model(ModelDesc):
    def __init__(self, classes):
        self.classes = classes

    def build(self, rngs):
        return Block(self.classes)

    def forward(self, net, batch, ctx):
        return net(batch["x"])

    def loss(self, outputs, batch, ctx):
        return {"loss": (outputs**2).mean((1, 2))}

    def optimizer(self):
        return optax.sgd(0.1)


def examples(count, tokens):
    return {"x": np.zeros((count, tokens, WIDTH), np.float32)}


def learner_of(trainer, batch, classes=0, **options):
    with tempfile.TemporaryDirectory() as folder:
        config = TrainConfig(model=Model(classes), dataflow=[batch], log_dir=folder)
        return trainer(config, **options)._run.learner


def collective_bytes(compiled):
    """The results of a program's collectives. One inside a loop counts once."""
    shapes = re.findall(r"(\d+)\[([\d,]*)\]", " ".join(re.findall(COLLECTIVE, compiled.as_text())))
    return sum(int(n) * math.prod(map(int, re.findall(r"\d+", shape))) for n, shape in shapes) / 8


def traffic():
    """The results of all collectives in a training step, for 16 sequences on 2 devices."""
    figures = {}
    layouts = {"Default": [], "Megatron": MEGATRON, "Last dimension": LAST_DIMENSION}
    for name, rules in layouts.items():
        learner = learner_of(ShardedTrainer, examples(16, TOKENS), devices=2, tensor=2, rules=rules)
        figures[name] = collective_bytes(learner.compiled.traced.lower().compile()) / 1e6
    return figures


def memory(learner, batch, keep_outputs):
    inference = Programs(learner.trainable)[Job(None, not keep_outputs, keep_outputs)]
    state = learner.trainable.for_evaluation(learner.state, learner.state.params)
    traced = inference.trace(state, transfer.send(learner.layout, batch))
    return traced.lower().compile().memory_analysis()


def validation():
    """Arguments, temporaries and results, for a batch that divides and one that does not."""
    figures = {}
    for trainer in (SyncMultiDeviceTrainer, ShardedTrainer):
        learner = learner_of(trainer, examples(64, TOKENS))
        for count in (64, 63):
            used = memory(learner, examples(count, TOKENS), keep_outputs=False)
            total = used.argument_size_in_bytes + used.temp_size_in_bytes
            figures[f"{trainer.__name__}, {count}"] = (total + used.output_size_in_bytes) / 1e6
    return figures


def outputs():
    """A language model's logits, kept for an inferencer."""
    figures = {"All 64": 64 * 128 * VOCABULARY * 4 / 1e6}
    for trainer in (SyncMultiDeviceTrainer, ShardedTrainer):
        learner = learner_of(trainer, examples(64, 128), VOCABULARY)
        for count in (64, 63):
            used = memory(learner, examples(count, 128), keep_outputs=True)
            figures[f"{trainer.__name__}, {count}"] = used.output_size_in_bytes / 1e6
    return figures


if __name__ == "__main__":
    cases = {case.__name__: case for case in (traffic, validation, outputs)}
    print("result:", json.dumps(cases[sys.argv[1]]()))
