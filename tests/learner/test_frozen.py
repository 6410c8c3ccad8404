"""Frozen weights are set apart once: never donated, differentiated, averaged or cast."""

import json
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

from flowtrain import FunctionalModel, ShardedTrainer, SyncMultiDeviceTrainer
from flowtrain.callbacks import ModelSaver
from tests.helpers import assert_close, assert_identical, classify, config, first_weights, trained


@jax.custom_vjp
def undifferentiable(x):
    return x


undifferentiable.defvjp(lambda x: 1 / 0, lambda _, g: 1 / 0)


@pytest.mark.parametrize("kind", [SyncMultiDeviceTrainer, ShardedTrainer])
def test_they_stay_the_same_arrays_in_their_own_dtype(kind):
    def forward(params, batch, ctx):
        return {"logits": batch["x"] @ undifferentiable(params["base"]) @ params["w"]}

    params = {**first_weights(), "base": jnp.eye(4, dtype=jnp.bfloat16)}
    model = FunctionalModel(params, forward, classify, optax.adamw(0.1))
    options = {"freeze": "base", "precision": "bf16", "ema_decay": 0.9, "accumulate": 2}
    for epochs in (1, 2):
        run = kind(config(ModelSaver(), model=model, max_epoch=epochs, **options), 2)
        base = run.state.params["base"]
        run.train()
        assert run.state.params["base"] is run.state.average["base"] is base
        assert_identical(base, params["base"])
    assert not np.allclose(run.params["w"], params["w"])
    index = json.loads(Path("run/checkpoints/step-8/checkpoint.json").read_text())["arrays"]
    assert index["params/base"] == index["average/base"] == index["evaluation/base"]


@pytest.mark.parametrize("steps_per_call", [1, 4])
def test_a_custom_step_may_still_write_to_some(steps_per_call):
    class Counting(FunctionalModel):
        def train_step(self, state, batch, ctx):
            state, values = super().train_step(state, batch, ctx)
            return state._replace(
                params={**state.params, "count": state.params["count"] + 1}
            ), values

    params = {"w": 0.0, "count": jnp.bfloat16(256), "base": 2.0}
    loss = lambda p, *_: {"loss": p["w"] * p["base"] + p["count"]}  # noqa: E731
    model = Counting(params, lambda p, *_: p, loss, optax.sgd(1.0))
    run = trained(
        model=model,
        freeze="count|base",
        steps_per_call=steps_per_call,
        ema_decay=0.5,
        precision="bf16",
        log_grad_norm=True,
    )
    assert_close(run.params, {"w": -16, "count": 264, "base": 2})
    average = np.average(range(257, 265), weights=2.0 ** np.arange(8))
    assert_close(run.state.average["count"], average, 1e-4)
    assert run.monitors.get_latest("grad_norm") == 2
