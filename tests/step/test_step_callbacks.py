"""Looking inside the compiled step."""

import random
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

from flowtrain import FunctionalModel, ShardedTrainer, SyncMultiDeviceTrainer, Weighted
from flowtrain.callbacks import ModelSaver, PeriodicTrigger, StepCallback
from tests.helpers import (
    Mlp,
    assert_close,
    assert_identical,
    classify,
    config,
    first_weights,
    flow,
    history,
    hooks,
    linear,
    linear_forward,
    stats_rows,
    trained,
)


class Look(StepCallback):
    provides = ()

    def __init__(self, fn, every=1):
        self.inside_step, self.every, self.seen = fn, every, {}

    def after_step(self, global_step, result):
        assert global_step > max(self.seen, default=0)
        self.seen[global_step] = result


def varied_outputs(params, batch, ctx):
    logits = batch["x"] @ params["w"]
    return {
        "logits": logits,
        "time_major": logits.T,
        "flat": logits.ravel(),
        "count": (logits > 0).sum(),
        "pairs": logits @ logits.T,
        "note": "text",
    }


def varied_values(outputs, batch, ctx):
    each = classify(outputs, batch, ctx)["loss"]
    return {
        "loss": each,
        "norm": optax.tree.norm(ctx.params),
        "both": [Weighted(each, batch["id"] % 2), each],
    }


@pytest.mark.parametrize("seed", range(8))
def test_a_step_is_seen_whole_and_in_order_however_it_was_split(seed):
    rng, every = random.Random(seed), seed % 3 + 1
    accumulate, per_device = rng.choice([1, 2, 4]), seed % 4 == 2

    def shown(outputs):
        """Of a batch in parts, only what has the examples first."""
        return outputs["logits"] if accumulate > 1 or per_device else outputs

    look = Look(
        lambda s: (s.batch, shown(s.outputs), s.values, s.grads, s.updates, s.params), every
    )
    settings = config(
        look,
        model=linear(varied_values, forward=varied_outputs),
        accumulate=accumulate,
        steps_per_call=rng.choice([1, 3, 8]),
        remat=rng.random() < 0.3,
    )
    if seed % 2:
        ShardedTrainer(settings, 4, fsdp=2).train()
    else:
        SyncMultiDeviceTrainer(settings, rng.choice([1, 2, 4, 4]), per_device=per_device).train()

    def values(params, batch):
        ctx = SimpleNamespace(params=params)
        return varied_values(varied_outputs(params, batch, None), batch, ctx)

    params, expected = first_weights(), {}
    for step, batch in enumerate([*flow(), *flow()], 1):
        grads = jax.grad(lambda p, b: values(p, b)["loss"].mean())(params, batch)
        updates, outputs = {"w": -0.1 * grads["w"]}, varied_outputs(params, batch, None)
        before = batch, shown({**outputs, "note": None}), values(params, batch)
        params = optax.apply_updates(params, updates)
        expected[step] = *before, grads, updates, params
    assert_close(look.seen, {step: x for step, x in expected.items() if step % every == 0}, 2e-5)
    assert isinstance(look.seen[every][0]["x"], np.ndarray)


@pytest.mark.parametrize("steps_per_call", [1, 7, 64])
def test_several_periods_change_neither_the_bits_nor_the_calls(steps_per_call, calls):
    options = {
        "model": Mlp(),
        "steps_per_epoch": 20,
        "steps_per_call": steps_per_call,
        "devices": 2,
    }
    plain = trained(log_dir="plain", **options)
    plain_calls, calls[:] = list(calls), []
    looks = [Look(lambda s: (s.global_step, s.values["loss"].mean()), k) for k in (1, 3, 4, 50)]
    assert_identical(trained(*looks, **options).state, plain.state)
    assert calls == plain_calls
    for look in looks:
        pairs = plain.monitors.get_history("loss")[look.every - 1 :: look.every]
        assert_close(look.seen, {pair[0]: pair for pair in pairs})


@pytest.mark.parametrize("steps_per_call", [1, 8])
def test_other_steps_and_unread_arrays_cost_nothing(steps_per_call):
    computed = []

    def noted(label, x):
        return jax.pure_callback(lambda x: computed.append(label) or x, x, x)

    def forward(params, batch, ctx):
        return {**linear_forward(params, batch, ctx), "unread": noted("unread", batch["x"])}

    looks = [Look(lambda s, k=k: noted(k, s.outputs["logits"]), k) for k in (2, 3)]
    trained(*looks, model=linear(forward=forward), accumulate=2, steps_per_call=steps_per_call)
    assert sorted(computed) == [2, 2, 2, 2, 3, 3]


def test_results_arrive_before_triggers_and_their_stats_belong_to_their_own_step():
    class Relay(Look):
        provides = None

        def after_step(self, global_step, result):
            super().after_step(global_step, result)
            monitors = self.trainer.monitors
            monitors.put_scalar("gap", result - monitors.get_latest("loss"))

    relay, newest = Relay(lambda step: step.values["loss"].mean(), 2), []
    note = hooks(trigger=lambda self: newest.append(max(relay.seen)))
    run = trained(relay, note, PeriodicTrigger(note, every_k_steps=7), steps_per_epoch=10)
    assert newest == [6, 10, 14, 20]
    assert_close(run.monitors.get_history("gap"), [(step, 0) for step in range(2, 21, 2)])
    assert [(row["global_step"], "gap" in row) for row in stats_rows()] == [
        (step, step % 2 == 0) for step in range(1, 21)
    ]


def test_a_custom_step_shows_the_gradient_that_each_part_was_given():
    class TwoParts(FunctionalModel):
        def train_step(self, state, batch, ctx):
            def inner(state, _):
                grads, _, state = ctx.gradient(state, batch, of="other")
                return ctx.apply(state, grads, "a"), None

            state, _ = jax.lax.scan(inner, state, length=2)
            grads, values, state = ctx.gradient(state, batch)
            return ctx.apply(state, grads, "b"), {**values, "mine": 5.0}

    def loss(p, batch, ctx):
        return {"loss": p["a"] + 2 * p["b"] + p["c"], "other": 3 * p["a"] + 4 * p["b"]}

    optimizers = {"a": optax.sgd(1.0), "b": optax.sgd(1.0)}
    model = TwoParts(dict.fromkeys("abc", 0.0), lambda p, *_: p, loss, optimizers)
    look = Look(lambda step: (step.grads, step.updates, step.values["mine"]), 8)
    trained(look, model=model, freeze="c", devices=2, log_grad_norm=True)
    assert_close(look.seen[8], ({"a": 3, "b": 2, "c": 0}, {"a": -6, "b": -2, "c": 0}, 5))


def test_a_custom_step_may_enlarge_the_batch_and_build_its_state_anew():
    class TwoViews(FunctionalModel):
        def train_step(self, state, batch, ctx):
            both = jax.tree.map(lambda x: jnp.concatenate([x, x]), batch)
            state, values = super().train_step(type(state)(*state[:4]), both, ctx)
            return type(state)(*state[:4]), values

    look = Look(lambda step: step.outputs["logits"])
    model = TwoViews(first_weights(), linear_forward, classify, optax.sgd(1))
    trained(look, model=model, accumulate=2)
    assert_close(look.seen[1], np.tile(next(iter(flow()))["x"] @ first_weights()["w"], (2, 1)))


def test_with_per_example_gradients_the_outputs_are_still_whole():
    class Private(FunctionalModel):
        def train_step(self, state, batch, ctx):
            grads, values, state = ctx.gradient(state, batch, per_example=lambda g: g)
            return ctx.apply(state, grads), values

    look = Look(lambda step: step.outputs["logits"])
    trained(look, model=Private(first_weights(), linear_forward, classify, optax.sgd(1)), devices=2)
    assert_close(look.seen[1], next(iter(flow()))["x"] @ first_weights()["w"])


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
def test_gradients_inside_a_scan_draw_fresh_keys_and_an_overflow_there_is_caught(precision):
    class Inner(FunctionalModel):
        def train_step(self, state, batch, ctx):
            def one(state, _):
                grads, values, state = ctx.gradient(state, batch)
                return ctx.apply(state, grads), values["noise"]

            state, noise = jax.lax.scan(one, state, length=3)
            return state, {"loss": 0.0, **dict(zip("abc", noise, strict=True))}

    def loss(w, batch, ctx):
        return {"loss": w * jnp.where(ctx.step == 1, 8, 1), "noise": jax.random.normal(ctx.rng())}

    model = Inner({"w": 0.0}, lambda params, *_: params["w"], loss, optax.sgd(1.0))
    run = trained(ModelSaver(), model=model, precision=precision, max_epoch=1)
    assert len({x for name in "abc" for x in history(run, name)}) == 12
    assert run.params["w"] == (-9 if precision == "fp16" else -33)


def test_large_results_shorten_a_call_but_keep_it_fused(calls):
    look = Look(lambda step: jnp.full(1 << 23, step.global_step))
    trained(look, steps_per_epoch=4, max_epoch=1)
    assert calls == [2, 2]
    assert [result[-1] for result in look.seen.values()] == [1, 2, 3, 4]


MISTAKES = {
    "Look.every must be at least 1": lambda: Look(lambda step: 0, every=0),
    "Look.inside_step must return arrays": lambda: Look(lambda step: "text", every=500),
    "arrays of numbers": lambda: Look(lambda step: jax.random.key(0)),
    "must define inside_step": StepCallback,
    "Subclass StepCallback": lambda: hooks(inside_step=lambda self, step: 0),
}


@pytest.mark.parametrize("message", MISTAKES)
def test_a_mistake_fails_before_the_first_step(message, calls):
    with pytest.raises((TypeError, ValueError, NotImplementedError), match=message):
        trained(MISTAKES[message]())
    assert not calls
