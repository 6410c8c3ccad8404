"""What a compiled program sends and holds. CPU devices show it as accelerators would."""

import math
import re

from flowtrain.evaluation.inference import Programs
from flowtrain.parallel import transfer
from flowtrain.step.evaluation import Job

_COLLECTIVE = r"= (.*?) (?:all-reduce|all-gather|all-to-all|reduce-scatter|collective-permute)\("


def training_step(trainer):
    return trainer._run.learner.compiled.traced.lower().compile()


def inference(live, batch, with_loss=False, keep_outputs=True):
    program = Programs(live.trainable)[Job(None, with_loss, keep_outputs)]
    return program.trace(live.state, transfer.send(live.trainable.layout, batch)).lower().compile()


def traffic(compiled):
    """The bytes of all collectives' results. One in a loop counts once."""
    results = " ".join(re.findall(_COLLECTIVE, compiled.as_text()))
    shapes = re.findall(r"(\d+)\[([\d,]*)\]", results)
    return sum(int(bits) // 8 * math.prod(map(int, re.findall(r"\d+", s))) for bits, s in shapes)


def memory(compiled):
    """The bytes on each device."""
    used = compiled.memory_analysis()
    return used.argument_size_in_bytes + used.temp_size_in_bytes + used.output_size_in_bytes
