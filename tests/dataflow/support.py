"""Resuming through a real checkpoint, with a model whose weight depends on every batch's order."""

import jax.numpy as jnp
import numpy as np
import optax
import pytest

from flowtrain import FunctionalModel
from flowtrain.callbacks import ModelSaver
from tests.helpers import Crash, crash_at, history, trained


def losses(ds, field, *callbacks, log_dir, steps):
    def forward(params, batch, ctx):
        values = batch[field].reshape(len(batch[field]), -1)
        return params["w"] - jnp.sin(values.astype(float) @ (1.0 + jnp.arange(values.shape[1])))

    model = FunctionalModel(
        {"w": np.float32(0)}, forward, lambda error, batch, ctx: {"loss": error**2}, optax.sgd(0.01)
    )
    options = {"steps_per_epoch": steps // 4, "max_epoch": 4, "log_dir": log_dir}
    return history(trained(ModelSaver(), *callbacks, model=model, dataflow=ds, **options), "loss")


def assert_resumes_from_a_checkpoint(build, field, steps):
    """`build` makes the dataflow anew for each launch, as a script would."""
    expected = losses(build(), field, log_dir="whole", steps=steps)
    with pytest.raises(Crash):
        losses(build(), field, crash_at(steps * 3 // 4 + 1), log_dir="run", steps=steps)
    assert losses(build(), field, log_dir="run", steps=steps) == expected
    assert len(set(expected)) > 1
