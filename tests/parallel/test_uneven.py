"""A batch that does not divide among the devices: the same numbers, in little memory."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

from flowtrain import (
    FunctionalModel,
    ParamRestore,
    Predictor,
    ShardedTrainer,
    SyncMultiDeviceTrainer,
    Weighted,
)
from flowtrain.callbacks import Inferencer
from tests.helpers import assert_close, config
from tests.parallel.programs import inference, memory, traffic

TRAINERS = {
    "replicas": SyncMultiDeviceTrainer,
    "sharded": lambda settings: ShardedTrainer(settings, fsdp=2, tensor=2),
}


def examples(count, tokens=6):
    return {"x": np.random.default_rng(count).normal(size=(count, tokens, 4)).astype(np.float32)}


def weights(width=8):
    return {"w": np.random.default_rng(0).normal(size=(4, width)).astype(np.float32) / 2}


def coupled(params, batch, ctx):
    """Operations across examples, any of which would show padding."""
    y = jnp.tanh(batch["x"] @ params["w"])
    rows, flat = y.mean(1), y.reshape(-1, y.shape[-1])
    order = jnp.argsort(rows[:, 0])
    return {
        "rows": rows,
        "normalised": (rows - rows.mean(0)) / (rows.std(0) + 1),
        "similar": jax.nn.softmax(rows @ rows.T),
        "gram": flat.T @ flat / len(flat),
        "flat": flat - flat.max(0),
        "time_major": y.swapaxes(0, 1),
        "neighbours": jnp.roll(rows, 1, 0) + rows[::-1] + rows[-1],
        "running": jnp.cumsum(rows, 0),
        "scanned": jax.lax.scan(lambda c, row: (c / 2 + row,) * 2, rows[0], rows)[1],
        "sorted": rows[order],
        "top": jax.lax.top_k(rows[:, 1], min(2, len(rows)))[1],
        "least": rows.argmin(0),
        "counts": jnp.bincount(rows.argmax(-1), length=8),
        "segments": jax.ops.segment_sum(rows, order % 3, 3),
        "highest": jnp.full(8, -9.0).at[rows.argmax(-1)].max(rows[:, 0] - 3),
        "product": jnp.ones(8).at[rows.argmax(-1)].multiply(1.1),
        "pairs": jnp.zeros((8, 8)).at[rows.argmax(-1), rows.argmin(-1)].add(1),
        "token_counts": jnp.zeros(8).at[y.argmax(-1)].add(1),
        "flat_counts": jax.jit(lambda x: jnp.bincount(x.argmax(-1), length=8))(flat),
        "marked": rows.at[jnp.arange(len(rows)), rows.argmax(-1)].add(1),
        "picked": jnp.take_along_axis(y, y.argmax(1, keepdims=True), 1),
        "two_views": jnp.concatenate([rows, -rows]),
        "smoothed": jnp.convolve(rows[:, 0], jnp.ones(3)),
        "convolved": jax.lax.conv(y[:, None], jnp.ones((2, 1, 2, 2)), (1, 1), "SAME"),
        "noise": jax.random.normal(jax.random.key(1), rows.shape),
        "large": jnp.tile(y, (1, 1, 128)),
        "large_time_major": jnp.tile(y.swapaxes(0, 1), (1, 1, 128)),
        "size": jnp.int32(len(rows)),
    }


def losses(outputs, batch, ctx):
    rows = outputs["rows"]
    each = (rows**2).mean(-1)
    return {
        "loss": each,
        "sum": each.sum(),
        "weighted": Weighted(each, rows[:, 0] > 0),
        "contrastive": -jnp.diag(jax.nn.log_softmax(rows @ rows.T)).mean(),
    }


class Collect(Inferencer):
    def reset(self):
        self.seen = []

    def update(self, outputs, values, batch):
        self.seen.append((outputs, dict(values)))

    def result(self):
        return {}


def trainer_of(kind, forward, loss, params, batch):
    model = FunctionalModel(params, forward, loss, optax.sgd(0.1))
    return TRAINERS[kind](config(model=model, dataflow=[batch]))


@pytest.mark.parametrize("kind", TRAINERS)
@pytest.mark.parametrize(
    "size", [13, *(pytest.param(size, marks=pytest.mark.slow) for size in (1, 2, 3, 7, 9, 63))]
)
def test_validation_gives_what_plain_jit_gives(kind, size):
    trainer, batch = trainer_of(kind, coupled, losses, weights(), examples(16)), examples(size)
    outputs = jax.jit(coupled)(weights(), batch, None)
    trainer.evaluate([batch], [collect := Collect()])
    ((found, values),) = collect.seen
    assert_close((found, values), (outputs, losses(outputs, batch, None)))
    assert jax.tree.map(np.shape, found) == jax.tree.map(np.shape, outputs)


@pytest.mark.parametrize("form", [np.asarray, jnp.asarray])
def test_a_predictor_takes_text_and_device_arrays_and_works_without_jit(form):
    def forward(params, batch, ctx):
        return jnp.tile(batch["x"] - batch["x"].mean(0), (1, 1, 64)) * params["w"][0, 0]

    predictor = Predictor(FunctionalModel(weights(), forward, None, None), ParamRestore(weights()))
    batches = [{"x": form(examples(n)["x"]), "name": ["a"] * n} for n in (16, 11, 1)]
    expected = [forward(weights(), batch, None) for batch in batches]
    assert_close(list(predictor.map(batches)), expected)
    with jax.disable_jit():
        assert_close(predictor(batches[1]), expected[1])


def wide(params, batch, ctx):
    return jax.nn.softmax(jnp.tanh(batch["x"] @ params["w"]))


@jax.jit
def flattened(params, batch):
    rows = jax.checkpoint(lambda x: x.reshape(-1, 4))(batch["x"])
    return wide(params, {"x": rows}, None).reshape(*batch["x"].shape[:2], -1)


def wide_and_flattened(params, batch, ctx):
    return flattened(params, batch)


def summed(outputs, batch, ctx):
    return {"loss": outputs.max((1, 2)), "sum": outputs.max(-1).sum()}


@pytest.mark.parametrize("kind", [*TRAINERS, "predictor"])
@pytest.mark.parametrize("keep_outputs", [False, True])
@pytest.mark.parametrize(("forward", "limit"), [(wide, 1.25), (wide_and_flattened, 2.1)])
def test_each_device_holds_only_its_share(kind, keep_outputs, forward, limit):
    """Flattening moves rows between neighbours, which takes one more copy of a device's share."""
    params, even, odd = weights(1024), examples(64, 32), examples(63, 32)
    if kind == "predictor":
        model = FunctionalModel(params, forward, summed, None)
        live = Predictor(model, ParamRestore(params))._loaded_for(even)
    else:
        live = trainer_of(kind, forward, summed, params, even)._run.learner
    programs = [inference(live, batch, not keep_outputs, keep_outputs) for batch in (even, odd)]
    activations = 64 * 32 * 1024 * 4
    assert memory(programs[1]) <= limit * memory(programs[0])
    for program in programs:
        assert memory(program) < activations / 2
        assert program.memory_analysis().output_size_in_bytes < 1.01 * activations / 8
        assert traffic(program) < activations / 25


@pytest.mark.parametrize("seed", range(4))
def test_flattening_keeps_every_row_in_its_place(seed):
    rng = np.random.default_rng(seed)

    def forward(params, batch, ctx):
        flat = (batch["x"] * params["w"][0, 0]).reshape(-1, 4)
        numbered = flat + jnp.arange(len(flat))[:, None]
        return {"flat": flat, "back": numbered.reshape(batch["x"].shape), "all": flat.ravel()}

    predictor = Predictor(FunctionalModel(weights(), forward, None, None), ParamRestore(weights()))
    for size, tokens in zip(rng.integers(2, 40, 4), rng.integers(2, 12, 4), strict=True):
        batch = examples(size + (size % 8 == 0), tokens)
        assert_close(predictor(batch), forward(weights(), batch, None))
