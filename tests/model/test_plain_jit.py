"""What trains under a plain `jax.jit` loop trains the same here, or is refused by name."""

from pathlib import Path

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

from flowtrain import FunctionalModel, ModelDesc, Weighted
from flowtrain.callbacks import Inferencer, InferenceRunner, ModelSaver
from tests.helpers import (
    arrays,
    assert_close,
    classify,
    first_weights,
    flow,
    history,
    linear,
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
        trained(model=Module(lambda _: Keeping()), devices=2)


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


def summaries(outputs, batch, ctx):
    values, label = classify(outputs, batch, ctx), batch["label"]
    return {
        **values,
        "mean": values["loss"].mean(),
        "total": values["loss"].sum(),
        "worst": values["loss"].max(),
        "of_class_0": (values["loss"] * (label == 0)).sum() / jnp.maximum((label == 0).sum(), 1),
        "counts": jnp.bincount(label, length=3),
        "time_major": batch["x"].T,
    }


class Collect(Inferencer):
    def reset(self):
        self.seen = []

    def update(self, outputs, values, batch):
        self.seen.append(dict(values))

    def result(self):
        return {}


@pytest.mark.parametrize(("devices", "accumulate"), [(4, 1), (1, 2), (2, 4)])
def test_a_value_that_is_not_per_example_is_what_one_device_gives(devices, accumulate):
    def run(**options):
        runner = InferenceRunner(flow(24, 16, seed=9), collect := Collect())
        done = trained(runner, model=linear(summaries), max_epoch=1, **options)
        return {name: history(done, name) for name in done.monitors.step_metrics}, collect.seen

    logged, validated = run(devices=devices, accumulate=accumulate)
    batch = next(iter(flow()))
    first = summaries(linear_forward(first_weights(), batch, None), batch, None)
    assert_close({n: x[0] for n, x in logged.items()}, {n: x.mean() for n, x in first.items()})
    assert_close((logged, validated), run(log_dir="alone"), 1e-4)


def test_arrays_without_a_batch_axis_reach_an_inferencer_whole():
    def shares(outputs, batch, ctx):
        one_hot = jax.nn.one_hot(batch["label"], 3)
        return {**classify(outputs, batch, ctx), "shares": one_hot.mean(0), "columns": one_hot.T}

    trained(InferenceRunner(flow(16), collect := Collect()), model=linear(shares), devices=4)
    one_hot = np.eye(3)[arrays(16)["label"]]
    assert_close(collect.seen[0]["shares"], one_hot.mean(0))
    assert_close(collect.seen[0]["columns"], one_hot.T)


@pytest.mark.parametrize("options", [{"devices": 2}, {"accumulate": 2}])
def test_a_summed_loss_is_refused_where_the_batch_is_split(options):
    def summed(outputs, batch, ctx, wrap=lambda total: total):
        return {"loss": wrap(classify(outputs, batch, ctx)["loss"].sum())}

    with pytest.raises(ValueError, match=r"'loss' as neither per example nor a mean.*Weighted"):
        trained(model=linear(summed), **options)
    accepted = linear(lambda *arguments: summed(*arguments, lambda total: Weighted(total, 1)))
    halves = trained(model=accepted, **options, log_dir="accepted")
    whole = trained(ModelSaver(), model=linear(summed), max_epoch=1)
    assert history(halves, "loss")[0] == pytest.approx(history(whole, "loss")[0] / 2)
    assert trained(ModelSaver(), model=linear(summed), **options).global_step == 8
    assert "neither per example" in Path("run/log.log").read_text()


def test_a_mean_that_is_gathered_or_random_or_regularised_is_not_refused():
    def loss(outputs, batch, ctx):
        nats = classify(outputs, batch, ctx)["loss"]
        noisy = (nats * jax.random.uniform(ctx.rng(), nats.shape)).mean()
        total = jax.lax.psum(nats.sum(), "batch") / 16
        return {"loss": [noisy, optax.tree.norm(ctx.params)], "total": total, "nats": nats}

    run = trained(model=linear(loss), devices=4)
    assert_close(history(run, "total"), history(run, "nats"))


def test_a_mean_over_two_stacked_views_is_left_alone():
    def forward(params, batch, ctx):
        return jnp.concatenate([batch["x"], batch["x"] ** 2]) @ params["w"]

    def loss(outputs, batch, ctx):
        distances = jnp.square(jnp.subtract(*jnp.split(outputs, 2))).mean(-1)
        return {"loss": distances.mean(), "again": distances.mean(), "each": distances}

    run = trained(model=linear(loss, optax.sgd(0.01), forward), devices=2)
    assert_close([history(run, "loss"), history(run, "again")], [history(run, "each")] * 2, 1e-4)


def test_a_masked_mean_is_not_refused_if_every_mask_has_the_same_size():
    def forward(params, batch, ctx):
        return batch["x"] @ params["w"], jax.nn.one_hot(batch["label"], 3)

    model = linear(lambda o, *_: {"loss": (o[0] ** 2 * o[1]).sum() / o[1].sum()}, None, forward)
    assert_close(trained(model=model, devices=2).params, trained(model=model, log_dir="one").params)
    assert "only if each counts equally" in Path("run/log.log").read_text()


@pytest.mark.parametrize("inside", [True, False])
def test_a_key_that_a_scan_in_forward_would_repeat_is_reported(inside):
    def forward(params, batch, ctx):
        def one(_, key):
            return None, jax.random.normal(ctx.rng() if inside else key)

        noise = jax.lax.scan(one, None, jax.random.split(ctx.rng(), 3))[1]
        return {"logits": batch["x"] @ params["w"] + noise}

    trained(validation(), model=linear(forward=forward), accumulate=2, remat=True, max_epoch=1)
    assert Path("run/log.log").read_text().count("get the same key") == inside
