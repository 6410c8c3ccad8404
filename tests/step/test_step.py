"""The compiled step against hand-written loops."""

import functools

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

from flowtrain import ModelDesc, Weighted
from flowtrain.callbacks import InferenceRunner, ModelSaver, ScalarStats, ScheduledHyperParamSetter
from flowtrain.dataflow import BatchData, DataFromArrays
from tests.helpers import (
    LinenNet,
    Mlp,
    arrays,
    assert_close,
    assert_identical,
    classify,
    first_weights,
    flow,
    history,
    hooks,
    injected,
    linear,
    numpy_loss,
    trained,
    trainer,
    validation,
)


@pytest.mark.parametrize("kind", ["linen", "nnx"])
def test_twenty_steps_on_four_devices_equal_a_pmap_loop(kind):
    run = trainer(
        model=Mlp(kind, dropout=0), dataflow=flow(160, 32), max_epoch=4, devices=4, per_device=True
    )
    net, optimizer = LinenNet(0), optax.adam(1e-2)
    stats = {"norm": {"mean": jnp.zeros(8), "var": jnp.ones(8)}}
    state = run.params, stats, optimizer.init(run.params)

    @functools.partial(jax.pmap, axis_name="i", devices=jax.devices()[:4])
    def step(state, x, label):
        params, stats, opt_state = state

        def loss(params):
            variables = {"params": params, "batch_stats": stats}
            logits, new = net.apply(variables, x, True, mutable="batch_stats")
            return optax.softmax_cross_entropy_with_integer_labels(logits, label).mean(), new

        (value, new), grads = jax.lax.pmean(jax.value_and_grad(loss, has_aux=True)(params), "i")
        updates, opt_state = optimizer.update(grads, opt_state)
        return (optax.apply_updates(params, updates), new["batch_stats"], opt_state), value

    state, data, losses = jax.tree.map(lambda x: np.stack([x] * 4), state), arrays(160), []
    for number in range(20):
        rows = slice(number % 5 * 32, number % 5 * 32 + 32)
        state, value = step(
            state, data["x"][rows].reshape(4, 8, 4), data["label"][rows].reshape(4, 8)
        )
        losses.append(np.asarray(value)[0])
    params, stats, _ = jax.tree.map(lambda x: np.asarray(x)[0], state)

    run.train()
    assert run.global_step == 20
    assert_close(run.params, params)
    assert_close(run.state.model_state.get("batch_stats", run.state.model_state), stats)
    assert_close(history(run, "loss"), losses)


@pytest.mark.parametrize("seed", range(3))
def test_weighted_terms_give_the_update_of_one_big_batch(seed):
    data = arrays(16, seed)
    data["mask"] = np.random.default_rng(seed).random((16, 3)) < 0.6
    data["mask"][:4] = False  # one device has no weight at all

    def loss(outputs, batch, ctx):
        squares = outputs["logits"] ** 2
        return {"loss": [Weighted(squares, batch["mask"]), squares[:, 0], ctx.params["w"].sum()]}

    def by_hand(params):
        squares = (data["x"] @ params["w"]) ** 2
        masked = (squares * data["mask"]).sum() / data["mask"].sum()
        return masked + squares[:, 0].mean() + params["w"].sum()

    run = trained(
        model=linear(loss), dataflow=BatchData(DataFromArrays(data), 16), max_epoch=1, devices=4
    )
    value, grads = jax.value_and_grad(by_hand)(first_weights())
    assert_close(run.params["w"], first_weights()["w"] - 0.1 * grads["w"])
    assert_close(history(run, "loss"), [value])


def test_no_weight_at_all_is_a_zero_and_masked_values_do_not_count():
    def loss(outputs, batch, ctx):
        ignored = Weighted(jnp.where(batch["id"] > 0, 2.0, jnp.nan), batch["id"] > 0)
        return {"loss": Weighted(outputs["logits"], 0), "ignored": ignored}

    run = trained(model=linear(loss), devices=2)
    assert set(history(run, "loss")) == {0}
    assert set(history(run, "ignored")) == {2}
    assert_identical(run.params, first_weights())


def test_a_contrastive_loss_is_equal_on_one_and_four_devices():
    def contrastive(outputs, batch, ctx):
        mine = outputs["logits"]
        others = jax.lax.all_gather(jnp.tanh(mine), "batch", tiled=True)
        partner = jax.lax.axis_index("batch") * len(mine) + jnp.arange(len(mine))
        return {"loss": optax.softmax_cross_entropy_with_integer_labels(mine @ others.T, partner)}

    one, four = (
        trained(InferenceRunner(flow(21), ScalarStats()), model=linear(contrastive), devices=n)
        for n in (1, 4)
    )
    logits = arrays()["x"][:16] @ first_weights()["w"]
    assert_close(
        history(four, "loss")[0], numpy_loss(logits @ np.tanh(logits).T, np.arange(16)).mean()
    )
    assert_close(four.params, one.params)
    assert_close(history(four, "validation_loss"), history(one, "validation_loss"))


def test_a_vae_with_noise_in_the_loss_and_an_annealed_weight():
    class Vae(nn.Module):
        def setup(self):
            self.encoder, self.decoder = nn.Dense(4), nn.Dense(4)

        def encode(self, x):
            return jnp.split(self.encoder(x), 2, axis=-1)

        def decode(self, z):
            return self.decoder(z)

    class Model(ModelDesc):
        def build(self, rngs):
            return Vae()

        def forward(self, net, batch, ctx):
            mean, log_std = net.encode(batch["x"])
            z = mean + jnp.exp(log_std) * jax.random.normal(ctx.rng(), mean.shape)
            return {"x": net.decode(z), "mean": mean, "log_std": log_std}

        def loss(self, out, batch, ctx):
            noise = jax.random.normal(ctx.rng(), batch["x"].shape)
            error = ((out["x"] - batch["x"] - 0.01 * noise) ** 2).sum(-1)
            kl = ((out["mean"] ** 2 + jnp.exp(2 * out["log_std"]) - 1) / 2 - out["log_std"]).sum(-1)
            beta = jnp.minimum(ctx.step / 20, 1)
            return {
                "loss": error + beta * kl,
                "error": error,
                "kl": kl,
                "beta": beta,
                "noise": noise,
            }

        def optimizer(self):
            return optax.adam(0.05)

    run = trained(model=Model(), max_epoch=10, devices=2)
    loss, error, kl, beta = (np.array(history(run, n)) for n in ("loss", "error", "kl", "beta"))
    assert_close(beta, np.minimum(np.arange(40) / 20, 1))
    assert_close(loss, error + beta * kl, 1e-4)
    assert len(set(history(run, "noise"))) == 40
    assert error[-4:].mean() < error[:4].mean() / 2


@pytest.mark.parametrize("kind", ["linen", "nnx"])
@pytest.mark.as_for_users
def test_the_step_compiles_once_and_donates_its_state(kind, caplog):
    kept = []

    def meddle(self):
        self.trainer.params = jax.tree.map(lambda x: x.astype(np.float64), self.trainer.params)
        kept.append(self.trainer.state.params["head"]["kernel"])

    setter = ScheduledHyperParamSetter("learning_rate", [(1, 0.01), (2, 0.001)])
    model = Mlp(kind, optimizer=injected(0.1, optax.adam))
    with jax.log_compiles():
        trained(hooks(trigger=meddle), setter, ModelSaver(), model=model, max_epoch=3, devices=2)
    compiled = [r.getMessage() for r in caplog.records if r.getMessage().startswith("Compiling")]
    assert sum("train_step" in message for message in compiled) == 1
    assert [array.is_deleted() for array in kept] == [True, True, False]


def test_with_default_callbacks_the_loop_never_waits_for_the_newest_step(monkeypatch):
    """Every way to wait for or read an array is watched, and each read is matched to its step."""
    from flowtrain.loop.stats import stats
    from flowtrain.loop.timer import Timer

    monkeypatch.setattr(stats, "_SECONDS", 0)  # deliver as eagerly as possible

    def loss(outputs, batch, ctx):
        return {**classify(outputs, batch, ctx), "number": ctx.step + 1}

    run = trainer(model=linear(loss), max_epoch=10, devices=2, steps_per_call=1)
    assert run.global_step == 0
    kind, lags = type(jnp.zeros(1)), []
    plain_value = kind._value

    def note(array):
        if 1 < run.global_step < 40:  # the clock starts when the first call has ended
            assert array.shape == (1, 3), "something other than metrics was read"
            lags.append(run.global_step - plain_value.fget(array)[0, 1])

    def watched(method):
        return lambda self, *args, **kwargs: (note(self), method(self, *args, **kwargs))[1]

    fetch = Timer.fetch  # NumPy reads a CPU array through the buffer protocol, unseen by the rest
    monkeypatch.setattr(Timer, "fetch", lambda self, array: (note(array), fetch(self, array))[1])
    for name in ("block_until_ready", "copy_to_host_async", "__array__"):
        monkeypatch.setattr(kind, name, watched(getattr(kind, name)))
    monkeypatch.setattr(kind, "_value", property(watched(plain_value.fget)))
    run.train()
    assert len(lags) > 60
    assert 3 <= min(lags) <= max(lags) <= 8


def test_frozen_weights_keep_their_bits_through_fifty_adamw_steps():
    optimizer = injected(0.01, optax.adamw, weight_decay=0.1)
    run = trainer(
        model=Mlp(optimizer=optimizer),
        freeze=["^hidden/", "norm/bias"],
        steps_per_epoch=50,
        max_epoch=1,
        devices=2,
    )
    before = run.params
    before["hidden"]["kernel"][0, 0] = -0.0
    run.params = before
    run.train()
    assert_identical(run.params["hidden"], before["hidden"])
    assert_identical(run.params["norm"]["bias"], before["norm"]["bias"])
    assert (run.params["norm"]["scale"] != before["norm"]["scale"]).all()
    assert history(run, "learning_rate") == [pytest.approx(0.01)] * 50


def test_the_moving_average_equals_numpys_and_is_what_validation_sees():
    seen = []
    watch = hooks(trigger_step=lambda self, _: seen.append(self.trainer.params["w"]))
    run = trained(
        watch, validation(), validation(prefix="raw", averaged=False), ema_decay=0.9, devices=2
    )
    average = np.average(seen, axis=0, weights=0.9 ** np.arange(8)[::-1])
    assert_close(run.state.average["w"], average)
    data = arrays(21, 9)
    for name, weights in (("validation_loss", average), ("raw_loss", seen[-1])):
        assert_close(history(run, name)[-1], numpy_loss(data["x"] @ weights, data["label"]).mean())
