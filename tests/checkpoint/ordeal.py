"""The experiment at its hardest: with bad batches to roll back from, commands and extra state.

The kill test forks each launch from a process that has imported this module.
"""

import gc
import json
import os
import sys

import jax
import jax.numpy as jnp
import numpy as np
import optax

from flowtrain import PerExample, init_distributed
from flowtrain.callbacks import Callback, DivergenceGuard, Unfreeze
from flowtrain.loop.stats import history
from tests.checkpoint import experiment


class Model(experiment.Model):
    def init_extra(self, params, batch):
        return {"carry": PerExample(jnp.zeros((len(batch["x"]), 3))), "seen": 0}

    def forward(self, net, batch, ctx):
        return {"logits": super().forward(net, batch, ctx)["logits"] + 0.1 * ctx.extra["carry"]}

    def loss(self, outputs, batch, ctx):
        """A metric takes the dial's name, or each command would add its value to the stats."""
        return {**super().loss(outputs, batch, ctx), "dial": jnp.zeros(len(batch["x"]))}

    def update_extra(self, extra, step):
        return {"carry": jnp.tanh(step.outputs["logits"]), "seen": extra["seen"] + 8}


def adam(learning_rate, dial):
    """Commands come at random steps, so they set a value that changes no other number."""
    return optax.adam(learning_rate)


class CheckDial(Callback):
    """The test only ever turns the dial up, so it must be at least where any answer has put it."""

    provides = ()

    def trigger_step(self, metrics):
        answers = [json.loads(p.read_text()) for p in self.trainer.log_dir.glob("control/*.answer")]
        values = [float(a["command"].partition("=")[2] or 0) for a in answers if a["done"]]
        assert self.trainer.hyperparams["dial"] >= max(values, default=0)


def spoil(point, rng):
    point = experiment.jitter(point, rng)
    return point and {**point, "x": point["x"] * np.float32(np.nan if rng.random() < 0.012 else 1)}


def launch(folder, kind, pause, rank, count, port, prepare=None):
    """One process of one launch. If the run is finished, the chief writes ending.json."""
    with open(f"out-{rank}", "ab") as output:
        for descriptor in (1, 2):
            os.dup2(output.fileno(), descriptor)
    if prepare:
        prepare()
    gc.disable()  # a launch is short, and collecting would copy the pages that it shares
    history._LONGEST_TAIL = 10  # so that this short run needs its history file
    jax.config.update("jax_num_cpu_devices", 2 // count)
    try:
        init_distributed(f"127.0.0.1:{port}", count, rank)
        model = Model(kind, optimizer=optax.inject_hyperparams(adam)(0.05, 0.0))
        more = [DivergenceGuard(max_tries=99, spike=None), CheckDial()]
        options = {"keep": 4, "model": model, "change": spoil}
        if kind == "nnx":  # this one fine-tunes
            more.append(Unfreeze("norm", 3))
            options |= {"freeze": "hidden|norm", "freeze_batch_norm": True}
        run = experiment.build(folder, kind, pause, more=more, **options)
        run.train()
        if run.progress.finished and run.is_chief:
            ending = {name: run.monitors.get_history(name) for name in run.monitors.peek()}
            (run.log_dir / "ending.json").write_text(json.dumps(ending))
        status = 0
    except (SystemExit, KeyboardInterrupt) as end:
        status = getattr(end, "code", 130)
    jax.distributed.shutdown()
    sys.exit(status)
