"""What trains under a plain `jax.jit` loop trains the same here, or is refused by name."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

from flowtrain import FunctionalModel, ModelDesc
from flowtrain.callbacks import ModelSaver
from tests.helpers import (
    arrays,
    assert_close,
    classify,
    first_weights,
    history,
    linear_forward,
    trained,
    validation,
)


class Module(ModelDesc):
    """`make(rngs)` gives a module that returns logits and more values to log."""

    def __init__(self, make):
        self.build = make

    def forward(self, net, batch, ctx):
        logits, more = net(batch["x"])
        return {"logits": logits, "more": more}

    def loss(self, outputs, batch, ctx):
        return {**classify(outputs, batch, ctx), **outputs["more"]}

    def optimizer(self):
        return optax.sgd(0.1)


def test_complex_weights_descend():
    x = arrays(32)["x"]
    z = (x + 1j * np.roll(x, 1, 0)).astype(np.complex64)
    y, w = z @ np.array([1 + 2j, -1j, 0.5, 0], np.complex64), np.zeros(4, np.complex64)
    model = FunctionalModel(
        {"w": w},
        lambda params, batch, ctx: batch["z"] @ params["w"],
        lambda outputs, batch, ctx: {"loss": jnp.abs(outputs - batch["y"]) ** 2},
        optax.sgd(0.05),
    )
    run = trained(model=model, dataflow=[{"z": z, "y": y}], max_epoch=9, devices=2, accumulate=2)
    for _ in range(9):
        w = w - 0.05 * 2 * z.conj().T @ (z @ w - y) / 32
    assert_close(run.params["w"], w)


@pytest.mark.parametrize("container", [tuple, list, lambda pair: dict(enumerate(pair))])
def test_a_linen_variable_of_any_shape_is_kept_and_a_sown_value_is_not(container):
    class Counting(nn.Module):
        @nn.compact
        def __call__(self, x):
            pair = self.variable("notes", "pair", lambda: container([jnp.zeros(()), jnp.ones(2)]))
            if not self.is_initializing():
                pair.value = container([pair.value[0] + 1, pair.value[1]])
            self.sow("notes", "inputs", x)
            (inputs,) = self.get_variable("notes", "inputs")
            sown = (inputs == x).all(-1)
            return nn.Dense(3)(x), {"count": pair.value[0], "sown": sown}

    for epochs in (1, 2):
        run = trained(ModelSaver(), model=Module(lambda _: Counting()), max_epoch=epochs, devices=2)
    assert history(run, "count") == [1, 2, 3, 4, 5, 6, 7, 8]
    assert history(run, "sown") == [1] * 8


@pytest.mark.parametrize(
    ("start", "update", "message"),
    [
        (lambda x: jnp.zeros((), int), lambda old, x: old + 0.5, r"starts as int32\[\].*float32"),
        (jnp.zeros_like, lambda old, x: x, r"float32\[16, 4\].*float32\[8, 4\].*PerExample"),
    ],
)
def test_state_that_a_step_would_truncate_or_mix_up_is_refused(start, update, message):
    class Keeping(nn.Module):
        @nn.compact
        def __call__(self, x):
            kept = self.variable("notes", "kept", start, x)
            if not self.is_initializing():
                kept.value = update(kept.value, x)
            return nn.Dense(3)(x), {}

    with pytest.raises(ValueError, match=f"notes/kept.*{message}"):
        trained(model=Module(lambda _: Keeping()), devices=2, per_device=True)


def test_large_finite_numbers_are_no_divergence():
    mask = np.full((4, 4), np.finfo(np.float32).min, np.float32)

    def forward(params, batch, ctx):
        ctx.state = {"kept": ctx.state["kept"] + 1}
        return linear_forward(params, batch, ctx)

    params = {**first_weights(), "mask": mask}
    model = FunctionalModel(params, forward, classify, optax.sgd(0.1), state={"kept": mask})
    run = trained(ModelSaver(), model=model, devices=2, ema_decay=0.5)
    for found in (run.params["mask"], run.state.average["mask"], run.state.model_state["kept"]):
        np.testing.assert_array_equal(found, mask)


def test_a_part_left_in_evaluation_mode_stays_so_and_the_rest_trains():
    class Net(nnx.Module):
        def __init__(self, rngs):
            self.fixed = nnx.Sequential(nnx.Dropout(0.5, rngs=rngs), nnx.BatchNorm(4, rngs=rngs))
            self.fixed.eval()
            self.dropout, self.head = nnx.Dropout(0.5, rngs=rngs), nnx.Linear(4, 3, rngs=rngs)

        def __call__(self, x):
            return self.head(x), {"drift": abs(self.fixed(x) - x), "zeros": self.dropout(x) == 0}

    run = trained(model=Module(Net))
    assert max(history(run, "drift")) < 1e-4
    assert np.mean(history(run, "zeros")) == pytest.approx(0.5, abs=0.1)


@pytest.mark.parametrize(("kind", "devices"), [("linen", 1), ("nnx", 2)])
@pytest.mark.slow
def test_without_jit_the_numbers_are_the_same(kind, devices):
    class Dense(Module):
        def forward(self, net, batch, ctx):
            return {"logits": net(batch["x"]), "more": {}}

    model = Dense(lambda rngs: nn.Dense(3) if kind == "linen" else nnx.Linear(4, 3, rngs=rngs))
    options = {"model": model, "devices": devices, "max_epoch": 1}
    compiled = trained(validation(8), **options, steps_per_epoch=2, log_dir="compiled")
    with jax.disable_jit():
        eager = trained(validation(8), ModelSaver(), **options, steps_per_epoch=2)
    assert_close(eager.params, compiled.params)
    assert_close(history(eager, "validation_loss"), history(compiled, "validation_loss"))
