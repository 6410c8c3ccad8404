"""Random combinations of the options, against one plain loop. FLOWTRAIN_COMBINATIONS: how many."""

import functools
import os
import random

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

from flowtrain import (
    FunctionalModel,
    ModelDesc,
    ParamRestore,
    ShardedTrainer,
    SyncMultiDeviceTrainer,
    Weighted,
)
from flowtrain.callbacks import InferenceRunner, ModelSaver, ScalarStats
from tests.helpers import arrays, config, flow, history

STEPS, BATCH = 8, 16
DTYPES = {"fp32": jnp.float32, "bf16": jnp.bfloat16, "fp16": jnp.float16}
# Adam's large epsilon keeps it from magnifying the rounding of a gradient that is all but zero.
OPTIMIZERS = {
    "sgd": lambda: optax.sgd(0.1),
    "nesterov": lambda: optax.sgd(0.05, 0.9, nesterov=True),
    "adam": lambda: optax.adam(0.02, eps=1e-2),
    "adamw": lambda: optax.inject_hyperparams(optax.adamw)(
        optax.linear_schedule(0.03, 0.01, STEPS), eps=1e-2, weight_decay=0.3
    ),
    "clipped": lambda: optax.chain(optax.clip_by_global_norm(0.3), optax.sgd(0.3)),
    "multi_steps": lambda: optax.MultiSteps(optax.sgd(0.3), 3),
    "schedule_free": lambda: optax.contrib.schedule_free_sgd(0.2),
    "polyak": lambda: optax.polyak_sgd(0.2),
}
CHOICES = {
    "kind": ["linen", "nnx", "pytree"],
    "optimizer": list(OPTIMIZERS),
    "trainer": ["sync", "sync", "sharded", "tensor"],
    "devices": [1, 2, 4, 8],
    "accumulate": [1, 2],
    "precision": ["fp32", "fp32", "bf16", "fp16"],
    "freeze": [(), "^hidden", "bias"],
    "ema_decay": [None, 0.7],
    "steps_per_call": [None, 1, 3],
    "remat": [False, True],
    "resume_at": [None, None, 3],
    "mixes": [False, True, True],
}
_rng = np.random.default_rng(0)
START = {
    f"{layer}/{name}": _rng.normal(0, 0.4, shape).astype(np.float32)
    for layer, sizes in {"hidden": (4, 8), "head": (8, 3)}.items()
    for name, shape in {"kernel": sizes, "bias": sizes[1:]}.items()
}


FRESH = {"mean": np.zeros(8, np.float32), "var": np.ones(8, np.float32)}
NORM = {"use_scale": False, "use_bias": False, "momentum": 0.5}


def with_neighbours(hidden):
    return hidden + 0.5 * jnp.roll(hidden, 3, 0)


def plain(params, x, stats=None, seed=None):
    """With `stats` it has BatchNorm. With a `seed` too it is training, and mixes the examples."""
    # Right before BatchNorm a bias would have no gradient but rounding, which Adam magnifies.
    hidden = jnp.tanh(x @ params["hidden/kernel"] + params["hidden/bias"])
    if stats is not None:
        wide = hidden.astype(jnp.float32)
        now = stats if seed is None else {"mean": wide.mean(0), "var": wide.var(0)}
        hidden = ((wide - now["mean"]) / jnp.sqrt(now["var"] + 1e-5)).astype(hidden.dtype)
        stats = jax.tree.map(lambda old, new: (old + new) / 2, stats, now)
    if seed is not None:
        kept = jax.random.bernoulli(jax.random.key(seed), 0.75, hidden.shape)
        hidden = with_neighbours(jnp.where(kept, hidden / 0.75, 0))
    return hidden @ params["head/kernel"] + params["head/bias"], stats


def nats(logits, batch):
    """Each example's loss, and a weight by which the devices' slices count unequally."""
    values = optax.softmax_cross_entropy_with_integer_labels(logits, batch["label"])
    return values, batch["id"] % 5 * (batch["id"] % 16 > 2)


class LinenNet(nn.Module):
    mixes: bool

    @nn.compact
    def __call__(self, x, seed):
        x = jnp.tanh(nn.Dense(8, name="hidden")(x))
        x = nn.BatchNorm(seed is None, **NORM)(x) if self.mixes else x
        if seed is not None:
            x = with_neighbours(nn.Dropout(0.25)(x, False, jax.random.key(seed)))
        return nn.Dense(3, name="head")(x)


class NnxNet(nnx.Module):
    def __init__(self, mixes, rngs):
        self.hidden, self.head = nnx.Linear(4, 8, rngs=rngs), nnx.Linear(8, 3, rngs=rngs)
        self.norm = nnx.BatchNorm(8, **NORM, rngs=rngs) if mixes else lambda x: x
        self.dropout = nnx.Dropout(0.25)

    def __call__(self, x, seed):
        x = self.norm(jnp.tanh(self.hidden(x)))
        if seed is not None:
            x = with_neighbours(self.dropout(x, rngs=jax.random.key(seed)))
        return self.head(x)


class Model(ModelDesc):
    """It logs the seed of each step's dropout, so that the plain loop can draw the same masks."""

    def __init__(self, kind, optimizer, mixes):
        self.kind, self.optimizer, self.mixes = kind, optimizer, mixes

    def build(self, rngs):
        return LinenNet(self.mixes) if self.kind == "linen" else NnxNet(self.mixes, rngs)

    def forward(self, net, batch, ctx):
        seed = jax.random.randint(ctx.rng(), (), 0, 2**16) if self.mixes and ctx.training else None
        if self.kind != "pytree":
            return net(batch["x"], seed), seed
        logits, ctx.state = plain(net, batch["x"], ctx.state, seed)
        return logits, seed

    def loss(self, outputs, batch, ctx):
        (values, weights), seed = nats(outputs[0], batch), outputs[1]
        if seed is None:
            return {"loss": Weighted(values, weights), "seed": 0}
        return {"loss": (values * weights).sum() / weights.sum(), "seed": seed}


def flowtrain_run(kind, optimizer, trainer, devices, resume_at, mixes, **options):
    model = Model(kind, OPTIMIZERS[optimizer], mixes)
    if kind == "pytree":
        state = FRESH if mixes else None
        model = FunctionalModel(START, model.forward, model.loss, model.optimizer, state)
    for last in [resume_at, STEPS] if resume_at else [STEPS]:
        callbacks = [InferenceRunner(flow(19, BATCH, seed=9), ScalarStats())]
        callbacks += [ModelSaver()] if resume_at else []
        more = {"model": model, "max_steps": last, "session_init": ParamRestore(START)}
        made = config(*callbacks, **more, **options, steps_per_epoch=STEPS, max_epoch=None)
        if trainer == "sync":
            run = SyncMultiDeviceTrainer(made, devices)
        else:
            run = ShardedTrainer(made, devices, tensor=min(devices, 1 + (trainer == "tensor")))
        run.train()
    flat = jax.tree.leaves_with_path(run.params)
    params = {jax.tree_util.keystr(path, simple=True, separator="/"): x for path, x in flat}
    return params, history(run, "loss"), history(run, "validation_loss"), history(run, "seed")


@functools.cache
def plain_run(optimizer, precision, freeze, ema_decay, seeds):
    frozen = {name: x for name, x in START.items() if freeze and freeze.strip("^") in name}
    params = {name: x for name, x in START.items() if name not in frozen}

    def loss(params, batch, stats, seed=None):
        cast = jax.tree.map(lambda x: x.astype(DTYPES[precision]), (params | frozen, batch["x"]))
        logits, stats = plain(*cast, stats, seed)
        values, weights = nats(logits.astype(jnp.float32), batch)
        return (values * weights).sum() / weights.sum(), stats

    transform = optax.with_extra_args_support(OPTIMIZERS[optimizer]())

    @jax.jit
    def step(params, state, batch, stats, seed):
        (value, stats), grads = jax.value_and_grad(loss, has_aux=True)(params, batch, stats, seed)
        updates, state = transform.update(grads, state, params, value=value)
        return optax.apply_updates(params, updates), state, stats, value

    state, losses, visited = transform.init(params), [], []
    stats = FRESH if seeds else None
    for batch, seed in zip([*flow(), *flow()], seeds or [None] * STEPS, strict=True):
        params, state, stats, value = step(params, state, batch, stats, seed)
        losses.append(float(value))
        visited.append(params)
    scored = params
    if ema_decay:
        shares = ema_decay ** np.arange(STEPS)[::-1]
        scored = jax.tree.map(lambda *each: np.average(each, 0, shares), *visited)
    elif optimizer == "schedule_free":
        scored = optax.contrib.schedule_free_eval_params(state, params)
    return params | frozen, losses, [float(jax.jit(loss)(scored, arrays(19, 9), stats)[0])], frozen


@pytest.mark.parametrize("seed", range(int(os.environ.get("FLOWTRAIN_COMBINATIONS", 8))))
def test_any_combination_equals_the_plain_loop(seed):
    rng = random.Random(seed)
    options = {name: rng.choice(values) for name, values in CHOICES.items()}
    options["devices"] = CHOICES["devices"][seed % 4]
    if options["mixes"]:  # micro-batches would show it parts of the batch
        options["accumulate"] = 1
    params, losses, validation, seeds = flowtrain_run(**options)
    seeds = tuple(map(int, seeds)) if options["mixes"] else None
    assert not seeds or len(set(seeds)) == STEPS
    shared = [options[name] for name in ("optimizer", "precision", "freeze", "ema_decay")]
    wanted, wanted_losses, wanted_validation, frozen = plain_run(*shared, seeds)
    tolerance = {"fp32": 1e-4, "fp16": 5e-3, "bf16": 4e-2}[options["precision"]]
    moved = max(np.abs(wanted[name] - START[name]).max() for name in START)
    for name, value in wanted.items():
        limit = 0 if name in frozen else tolerance * moved
        assert np.abs(params[name] - value).max() <= limit, (name, options)
    assert losses == pytest.approx(wanted_losses, rel=tolerance / 4), options
    assert validation == pytest.approx(wanted_validation, rel=tolerance / 4), options
