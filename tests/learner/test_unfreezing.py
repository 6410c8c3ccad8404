"""Unfreezing within one run, and holding BatchNorm still."""

import contextlib
import gc
import re
from pathlib import Path

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

from flowtrain import FunctionalModel, SaverRestore, ShardedTrainer, SyncMultiDeviceTrainer
from flowtrain.callbacks import LayerStats, MinSaver, ModelSaver, Unfreeze
from tests.helpers import (
    Mlp,
    Terminate,
    arrays,
    assert_close,
    assert_identical,
    classify,
    config,
    flow,
    history,
    hooks,
    injected,
    numpy_loss,
    stats_rows,
    trained,
    trainer,
    validation,
)

rng = np.random.default_rng(0)
LAYERS = {
    name: rng.normal(size=(4, n)).astype(np.float32) / 2
    for name, n in [("a", 4), ("b", 4), ("c", 3)]
}


def forward(params, batch, ctx):
    return {"logits": jnp.tanh(batch["x"] @ params["a"] @ params["b"]) @ params["c"]}


def stack(optimizer, **params):
    return FunctionalModel({**LAYERS, **params}, forward, classify, optimizer)


@jax.jit
@jax.grad
def gradient(params, batch):
    return classify(forward(params, batch, None), batch, None)["loss"].mean()


def by_hand(make, begins, clip=np.inf, schedule=lambda step: 1):
    """Each parameter has an optimizer of its own, made at the step where its training begins."""
    params, states, update_of = dict(LAYERS), {}, jax.jit(make().update)
    for step, batch in enumerate([*flow()] * 3):
        all_grads = jax.device_get(gradient(params, batch))
        grads = {name: g for name, g in all_grads.items() if step >= begins[name]}
        scale = min(1, clip / np.sqrt(sum((g**2).sum() for g in grads.values())))
        for name, grad in grads.items():
            state = states[name] if name in states else make().init(params[name])
            update, states[name] = update_of(grad * scale, state, params[name])
            params[name] = params[name] + np.asarray(update) * float(schedule(step))
    return params


GRADUAL = {"a": 8, "b": 4, "c": 0}


@pytest.mark.parametrize(
    "make",
    [
        lambda: optax.sgd(0.1, momentum=0.9),
        lambda: optax.adamw(0.02, weight_decay=0.1),
        pytest.param(lambda: optax.amsgrad(0.02), marks=pytest.mark.slow),
        pytest.param(lambda: optax.adabelief(0.02), marks=pytest.mark.slow),
        pytest.param(lambda: optax.novograd(0.02), marks=pytest.mark.slow),
        lambda: optax.adafactor(0.02),
        lambda: optax.MultiSteps(optax.adam(0.02), 2),
        lambda: injected(0.02, optax.adam),
    ],
)
def test_each_parameter_moves_as_if_its_optimizer_began_with_it(make):
    callbacks = Unfreeze("a", 2), Unfreeze("b", after_epoch=1)
    run = trained(*callbacks, model=stack(make()), freeze="a|b", max_epoch=3, devices=2)
    assert_close(run.params, by_hand(make, GRADUAL), 2e-5)
    assert not run.frozen
    assert [row["global_step"] for row in stats_rows() if "loss" in row][-1] == 12
    assert len(history(run, "loss")) == 12


@pytest.mark.slow
def test_clipping_and_the_schedule_stay_those_of_the_whole_run():
    schedule = optax.linear_schedule(1, 0.1, 12)
    parts = optax.clip_by_global_norm(0.3), optax.adam(0.02), optax.scale_by_schedule(schedule)
    model = stack(optax.chain(*parts))
    run = trained(Unfreeze("a", 2), Unfreeze("b", 1), model=model, freeze="a|b", max_epoch=3)
    assert_close(run.params, by_hand(lambda: optax.adam(0.02), GRADUAL, 0.3, schedule), 2e-5)


def test_one_of_several_optimizers_may_wait_for_its_parameters():
    model = stack({"a|b": injected(0.02, optax.adam), "c": injected(0.02, optax.adam)})
    run = trained(Unfreeze("a", 2), Unfreeze("b", 1), model=model, freeze="a|b", max_epoch=3)
    assert_close(run.params, by_hand(lambda: optax.adam(0.02), GRADUAL), 2e-5)


def test_the_moving_average_is_that_of_the_whole_run():
    seen = []
    noting = hooks(trigger_step=lambda self, _: seen.append(self.trainer.params))
    run = trained(Unfreeze("a", 1), noting, model=stack(optax.sgd(0.3)), freeze="a", ema_decay=0.8)
    expected = jax.tree.map(lambda *x: np.average(x, 0, 0.8 ** np.arange(7, -1, -1)), *seen)
    assert_close(run.state.average, expected)


def rich(kind, *callbacks, log_dir="run"):
    """A 16-bit backbone that becomes float32, with all that depends on the state's form."""
    model = stack(injected(0.02, optax.adam), a=jnp.bfloat16(LAYERS["a"]))
    listed = (
        Unfreeze("a", 1),
        ModelSaver(),
        LayerStats(2),
        validation(),
        MinSaver("validation_loss"),
    )
    options = {"precision": "bf16", "ema_decay": 0.8, "max_epoch": 3, "steps_per_call": 2}
    made = config(*listed, *callbacks, model=model, freeze="a|b", log_dir=log_dir, **options)
    return kind(made, 2, **({"fsdp": 2} if kind is ShardedTrainer else {}))


@pytest.mark.parametrize(("kind", "cut"), [(SyncMultiDeviceTrainer, 4), (ShardedTrainer, 6)])
@pytest.mark.slow
def test_it_is_exact_across_a_resume(kind, cut):
    """One is cut just before the unfreezing, and the other after it."""
    whole = rich(kind, Terminate(99), log_dir="whole")
    whole.train()
    for step in (cut, 99):
        with contextlib.suppress(SystemExit):
            (run := rich(kind, Terminate(step))).train()
    assert_identical(run.state, whole.state)
    assert stats_rows() == stats_rows("whole")
    assert (run.state.params["a"].dtype, run.frozen) == (np.float32, {"b"})
    assert [step for step, _ in run.monitors.get_history("grad_norm/a")] == [6, 8, 10, 12]
    assert "WARNING" not in Path("whole/log.log").read_text()


@pytest.mark.slow
def test_a_rollback_freezes_again():
    seen, at_step_10 = [], []

    def trigger_step(self, metrics):
        if self.global_step == 10:
            at_step_10.append(jax.tree.map(np.array, self.trainer.state))
        seen.append((self.global_step, "a" in self.trainer.frozen))
        if len(seen) == 10:
            self.trainer.request_rollback(5)

    def on_event(self, event):
        assert self.trainer.state.params["a"].dtype == jnp.bfloat16
        assert "a" in self.trainer.frozen

    run = rich(SyncMultiDeviceTrainer, hooks(trigger_step=trigger_step, on_event=on_event))
    run.train()
    assert seen == [(step, step <= 4) for step in [*range(1, 11), *range(5, 13)]]
    assert_identical(*at_step_10)


@pytest.mark.slow
def test_a_callback_may_unfreeze_between_a_validation_and_its_checkpoint():
    def make(*callbacks, **options):
        model = stack(optax.adam(0.02), a=jnp.bfloat16(LAYERS["a"]))
        thaw = hooks(trigger=lambda self: self.trainer.unfreeze("a"))
        options |= {"freeze": "a", "precision": "bf16", "ema_decay": 0.5}
        return trained(thaw, validation(), *callbacks, model=model, **options)

    make(MinSaver("validation_loss"), max_epoch=1, log_dir="first")
    run = make(session_init=SaverRestore("first/min-validation_loss"))
    assert_identical(run.state, make(log_dir="whole").state)


@pytest.mark.parametrize(
    ("pattern", "optimizer", "message"),
    [
        ("d", optax.sgd(0.1), "'d' matches nothing"),
        ("b", optax.sgd(0.1), "List it in the config's freeze"),
        ("a", {"b|c": optax.sgd(0.1)}, r"No pattern that optimizer\(\) returned matches \['a'\]"),
    ],
)
def test_mistakes_fail_before_step_1(pattern, optimizer, message):
    run = trainer(Unfreeze(pattern, 1), model=stack(optimizer), freeze="a")
    with pytest.raises(ValueError, match=message):
        run.train()
    assert run.global_step == 0


def test_an_epoch_that_never_comes_gets_a_warning():
    options = {"model": stack(optax.sgd(0.1)), "freeze": "a|b", "max_epoch": None, "max_steps": 8}
    assert trained(Unfreeze("a", 1), Unfreeze("b", 2), **options).frozen == {"b"}
    assert re.findall(r"(\S+) does nothing", Path("run/log.log").read_text()) == ["Unfreeze(2)"]


def test_settings_that_would_not_do_what_they_say_are_refused():
    model = stack(optax.flatten(optax.sgd(0.1, momentum=0.9)))
    with pytest.raises(ValueError, match=r"trace, as under optax\.flatten"):
        trained(Unfreeze("a", 1), model=model, freeze="a")
    with pytest.raises(ValueError, match="holds no layer"):
        trained(model=Mlp(), freeze="head", freeze_batch_norm=True)


def stats_of(run):
    return jax.tree.map(np.array, run.state.model_state)


@pytest.mark.parametrize("kind", ["linen", "nnx"])
def test_a_held_layer_uses_its_running_statistics_until_it_is_unfrozen(kind):
    seen = []
    noting = hooks(trigger=lambda self: seen.append(stats_of(self.trainer)))
    options = {"model": Mlp(kind, dropout=0), "freeze": "hidden|norm", "devices": 2}
    run = trainer(noting, Unfreeze("norm", 1), freeze_batch_norm=True, **options)
    first, params, data = stats_of(run), run.params, arrays()
    run.train()
    hidden = data["x"][:16] @ params["hidden"]["kernel"] / np.sqrt(1 + 1e-5)
    logits = np.maximum(hidden, 0) @ params["head"]["kernel"]
    assert_close(history(run, "loss")[0], numpy_loss(logits, data["label"][:16]).mean())
    assert_identical(seen[0], first)
    assert all(map(np.any, jax.tree.leaves(jax.tree.map(np.subtract, seen[1], first))))


@pytest.mark.parametrize("kind", ["linen", "nnx"])
def test_patterns_hold_a_layer_that_is_trained(kind):
    run = trainer(model=Mlp(kind), freeze_batch_norm="^norm/")
    first = stats_of(run)
    run.train()
    assert_identical(stats_of(run), first)
    assert (run.params["norm"]["scale"] != 1).all()


@pytest.mark.parametrize("lift", [nn.remat, nn.jit])
@pytest.mark.slow
def test_a_lifted_layer_without_parameters_goes_by_its_module(lift):
    class Block(nn.Module):
        @nn.compact
        def __call__(self, x):
            return nn.BatchNorm(False, use_scale=False, use_bias=False)(nn.Dense(4)(x))

    lifted = lift(Block)  # for `nn.jit`, all three are the same function

    class Net(nn.Module):
        @nn.compact
        def __call__(self, x, training):
            return lifted(name="c")(lifted(name="b")(lifted(name="a")(x)))[:, :3]

    def trigger(self):
        stats = stats_of(self.trainer)["batch_stats"]
        moved.append({name for name in stats if stats[name]["BatchNorm_0"]["mean"].any()})

    model, moved = Mlp(optimizer=optax.sgd(0.1)), []
    model.build = lambda rngs: Net()
    options = {"model": model, "freeze": "^[bc]/", "freeze_batch_norm": True}
    trained(hooks(trigger=trigger), Unfreeze("^b/", 1), **options)
    assert moved == [{"a"}, {"a", "b"}]


def test_what_cannot_be_held_is_refused():
    with pytest.raises(ValueError, match=r"no BatchNorm layer.*ctx\.frozen"):
        trained(freeze_batch_norm=True)


def test_an_nnx_layer_is_held_inside_a_transform_whatever_its_call_says():
    class Norm(nnx.BatchNorm):
        def __call__(self, x, training):
            return super().__call__(x, use_running_average=not training)

    class Net(nnx.Module):
        def __init__(self, rngs):
            self.held, self.free = Norm(4, rngs=rngs), Norm(4, rngs=rngs)

        @nnx.remat
        def __call__(self, x):
            return self.free(self.held(x, True), True)[:, :3]

    model = Mlp("nnx", optimizer=optax.sgd(0.1))
    model.build = Net
    stats = stats_of(trained(model=model, freeze="held", freeze_batch_norm=True))
    assert not stats["held"]["mean"].any()
    assert stats["free"]["mean"].all()


def test_forward_can_follow_what_is_frozen():
    def counting(params, batch, ctx):
        ctx.state = {"calls": ctx.state["calls"] + ("a" not in ctx.frozen)}
        return forward(params, batch, ctx)

    model = FunctionalModel(LAYERS, counting, classify, optax.sgd(0.1), state={"calls": 0.0})
    assert trained(Unfreeze("a", 1), model=model, freeze="a").state.model_state["calls"] == 4


@pytest.mark.parametrize("kind", ["linen", "nnx"])
@pytest.mark.slow
def test_no_tracer_outlives_the_models_creation(kind):
    with jax.checking_leaks():
        assert trainer(model=Mlp(kind), freeze="norm", freeze_batch_norm=True).frozen


@pytest.mark.slow
def test_the_devices_hold_a_weight_once_before_and_after_it_is_unfrozen():
    class Loading(nnx.Module):
        def __init__(self, rngs):
            with jax.ensure_compile_time_eval():
                self.base = nnx.Param(jnp.ones((4, 777), jnp.bfloat16))
            self.gain = nnx.Param(jnp.ones(3))

        def __call__(self, x):
            return x @ self.base[:, :3] * self.gain[...]

    def trigger(self):
        gc.collect()
        alive = [x for x in jax.live_arrays() if x.shape == (4, 777)]
        copies.append(len({x.unsafe_buffer_pointer() for x in alive}))

    model, copies = Mlp("nnx", optimizer=optax.sgd(0.1)), []
    model.build = Loading
    trained(
        hooks(trigger=trigger), Unfreeze("base", 1), model=model, freeze="base", precision="bf16"
    )
    assert copies == [1, 1]
