"""A model with every kind of extra state, and the same training written by hand."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import optax
from flax import nnx

from flowtrain import ModelDesc, PerExample
from tests.helpers import classify


class Carrying(ModelDesc):
    """A linear classifier with a teacher, a count of its examples and a memory for each row."""

    def __init__(self, kind="linen"):
        self.kind = kind

    def build(self, rngs):
        return nn.Dense(3) if self.kind == "linen" else nnx.Linear(4, 3, rngs=rngs)

    def init_extra(self, params, batch):
        return {"teacher": params, "seen": 0, "carry": PerExample(jnp.zeros((len(batch["x"]), 3)))}

    def forward(self, net, batch, ctx):
        target = ctx.call(ctx.extra["teacher"], lambda net: net(batch["x"]))
        return {"logits": net(batch["x"]) + ctx.extra["carry"] - 0.5 * target}

    def loss(self, outputs, batch, ctx):
        return classify(outputs, batch, ctx)

    def update_extra(self, extra, step):
        return {
            "teacher": optax.incremental_update(step.params, extra["teacher"], 0.25),
            "seen": extra["seen"] + len(step.batch["x"]),
            "carry": jnp.tanh(step.outputs["logits"]),
        }

    def optimizer(self):
        return optax.sgd(0.1)


def logits_by_hand(params, teacher, carry, x):
    student, target = (x @ p["kernel"] + p["bias"] for p in (params, teacher))
    return student + carry - 0.5 * target


def train_by_hand(params, batches):
    """Returns the parameters and the extra state at the end."""

    def loss(params, teacher, carry, batch):
        logits = logits_by_hand(params, teacher, carry, batch["x"])
        return classify({"logits": logits}, batch, None)["loss"].mean(), logits

    teacher, carry = params, 0
    for batch in batches:
        grads, logits = jax.grad(loss, has_aux=True)(params, teacher, carry, batch)
        params = jax.tree.map(lambda p, g: p - 0.1 * g, params, grads)
        teacher = jax.tree.map(lambda t, p: 0.75 * t + 0.25 * p, teacher, params)
        carry = jnp.tanh(logits)
    return params, {"teacher": teacher, "seen": sum(len(b["x"]) for b in batches), "carry": carry}
