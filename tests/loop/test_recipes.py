"""What users should be able to write on the public API alone, each against a hand-written loop."""

import contextlib
import os
import signal

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

from flowtrain import FunctionalModel, ParamRestore
from flowtrain.callbacks import Callback, ModelSaver, ScalarStats, StepCallback
from tests.helpers import (
    Crash,
    Terminate,
    arrays,
    assert_close,
    assert_identical,
    classify,
    crash_at,
    first_weights,
    flow,
    history,
    linear_forward,
    numpy_loss,
    stats_rows,
    trained,
    trainer,
)

pytestmark = pytest.mark.parametrize("devices", [1, 4])
BATCHES = [*flow(), *flow()]


def mean_loss(params, batch):
    return classify(linear_forward(params, batch, None), batch, None)["loss"].mean()


def descend(params, grads, rate=0.1):
    return jax.tree.map(lambda p, g: p - rate * g, params, grads)


def weights_by_hand():
    """The linear model's weights at the start and after each step."""
    weights = [first_weights()]
    for batch in BATCHES:
        weights.append(descend(weights[-1], jax.grad(mean_loss)(weights[-1], batch)))
    return weights


def resumed(*kinds, **options):
    """Trains with a signal at step 3 and a resume, which must equal an unbroken run."""
    whole = trained(*(kind() for kind in kinds), log_dir="whole", **options)
    with contextlib.suppress(SystemExit):
        trained(ModelSaver(), Terminate(3), *(kind() for kind in kinds), **options)
    run = trainer(ModelSaver(), *(kind() for kind in kinds), **options)
    assert run.global_step == 3
    run.train()
    assert_identical(run.state, whole.state)
    assert stats_rows() == stats_rows("whole")
    return run


@pytest.mark.slow
def test_a_saver(devices):
    class Saver(Callback):
        phase = "save"

        def on_setup(self):
            self.trainer.checkpoints.keep(last=2)

        def next_trigger_step(self):
            return (self.global_step // 3 + 1) * 3

        def trigger_step(self, metrics):
            self.trainer.request_save()

    with pytest.raises(Crash):
        trained(Saver(), crash_at(5), devices=devices)
    assert os.listdir("run/checkpoints") == ["step-3"]
    run = trained(Saver(), devices=devices)
    assert_identical(run.state, trained(log_dir="whole", devices=devices).state)
    assert sorted(os.listdir("run/checkpoints")) == ["step-6", "step-8"]
    for step in (6, 8):
        saved = trainer(session_init=ParamRestore(f"run/checkpoints/step-{step}"), log_dir="new")
        assert_close(saved.params, weights_by_hand()[step])


def test_a_validation_runner_that_a_signal_can_interrupt(devices):
    class Losses(ScalarStats):
        def update(self, outputs, values, batch):
            super().update(outputs, values, batch)
            seen.append(batch)
            if len(seen) == 2:
                signal.raise_signal(signal.SIGTERM)

    class Validate(Callback):
        phase = "evaluate"

        def trigger(self):
            stats = self.trainer.evaluate(ds, Losses("loss"))
            self.trainer.monitors.put_scalar("val", stats["validation_loss"])

    seen, ds, data = [], flow(37, 8, seed=9), arrays(37, 9)
    with pytest.raises(SystemExit):
        trained(ModelSaver(), Validate(), devices=devices)
    assert len(seen) == 2
    run = trained(ModelSaver(), Validate(), devices=devices)
    assert_identical(run.state, trained(Validate(), log_dir="whole", devices=devices).state)
    assert stats_rows() == stats_rows("whole")
    assert_close(history(run, "val"), [mean_loss(w, data) for w in weights_by_hand()[4::4]])


def test_a_hard_example_miner(devices):
    class Miner(StepCallback):
        every, hardest = 2, ()

        def inside_step(self, step):
            return step.batch["id"][jax.lax.top_k(step.values["loss"], 3)[1]]

        def after_step(self, global_step, result):
            self.hardest += ((global_step, result.tolist()),)

        def state_dict(self):
            return self.hardest

        def load_state_dict(self, state):
            self.hardest = state

    expected = []
    for step, (params, batch) in enumerate(zip(weights_by_hand(), BATCHES, strict=False), 1):
        losses = numpy_loss(batch["x"] @ params["w"], batch["label"])
        expected.append((step, batch["id"][np.argsort(-losses)[:3]].tolist()))
    run = resumed(Miner, devices=devices, accumulate=2)
    assert list(run.config.callbacks[-1].hardest) == expected[1::2]


def test_a_mean_teacher(devices):
    class MeanTeacher(FunctionalModel):
        def init_extra(self, params, batch):
            return {"teacher": params}

        def update_extra(self, extra, step):
            return {"teacher": optax.incremental_update(step.params, extra["teacher"], 0.3)}

    def forward(params, batch, ctx):
        target = ctx.call(ctx.extra["teacher"], lambda params: 0.9 * batch["x"] @ params["w"])
        return {"logits": batch["x"] @ params["w"], "target": target}

    def loss(out, batch, ctx):
        return {"loss": [classify(out, batch, ctx)["loss"], (out["logits"] - out["target"]) ** 2]}

    def by_hand(params, teacher, batch):
        gap = batch["x"] @ (params["w"] - 0.9 * teacher["w"])
        return mean_loss(params, batch) + (gap**2).mean()

    params = teacher = first_weights()
    for batch in BATCHES:
        params = descend(params, jax.grad(by_hand)(params, teacher, batch))
        teacher = {"w": 0.7 * teacher["w"] + 0.3 * params["w"]}
    run = resumed(
        model=MeanTeacher(first_weights(), forward, loss, optax.sgd(0.1)), devices=devices
    )
    assert_close((run.params, run.state.extra["teacher"]), (params, teacher))


def test_a_gan_with_an_inner_scan_of_critic_steps(devices):
    class Gan(FunctionalModel):
        def train_step(self, state, batch, ctx):
            def critic_step(state, _):
                grads, _, state = ctx.gradient(state, batch, of="critic")
                return ctx.apply(state, grads, "critic"), None

            state, _ = jax.lax.scan(critic_step, state, length=3)
            grads, values, state = ctx.gradient(state, batch)
            return ctx.apply(state, grads, "generator"), values

    def losses(p, batch, ctx=None):
        real, fake = (batch["x"] + 2) @ p["critic"], batch["x"] @ p["generator"] @ p["critic"]
        return {"critic": jax.nn.softplus(-real) + jax.nn.softplus(fake), "loss": -fake}

    params = {"generator": jnp.eye(4) / 2, "critic": jnp.linspace(-1, 1, 4)}
    optimizers = {name: optax.sgd(0.1) for name in params}
    run = resumed(model=Gan(params, lambda p, *_: p, losses, optimizers), devices=devices)
    for batch in BATCHES:
        for part, value in [*[("critic", "critic")] * 3, ("generator", "loss")]:
            grads = jax.grad(lambda p, b, v: losses(p, b)[v].mean())(params, batch, value)
            params = {**params, part: params[part] - 0.1 * grads[part]}
    assert_close(run.params, params)


@pytest.mark.slow
def test_equinox_batchnorm(devices):
    def make(axes):
        linear = eqx.nn.Linear(4, 3, use_bias=False, key=jax.random.key(0))
        norm = eqx.nn.BatchNorm(3, axes, mode="batch", momentum=0.9)
        return eqx.nn.make_with_state(eqx.nn.Sequential)([linear, norm])

    def apply(net, state, batch):
        return jax.vmap(net, (0, None), (0, None), axis_name="examples")(batch["x"], state)

    def forward(net, batch, ctx):
        logits, ctx.state = apply(eqx.nn.inference_mode(net, not ctx.training), ctx.state, batch)
        return {"logits": logits}

    @eqx.filter_grad(has_aux=True)
    def by_hand(net, state, batch):
        logits, state = apply(net, state, batch)
        return classify({"logits": logits}, batch, None)["loss"].mean(), state

    net, state = make(("examples", "batch"))  # its statistics are those of all devices
    run = resumed(
        model=FunctionalModel(net, forward, classify, optax.sgd(0.1), state), devices=devices
    )
    net, state = make("examples")
    for batch in BATCHES:
        grads, state = by_hand(net, state, batch)
        net = eqx.apply_updates(net, jax.tree.map(lambda g: -0.1 * g, grads))
    assert_close(jax.tree.leaves(run.state.model_state), jax.tree.leaves(state))
    logits, _ = apply(eqx.nn.inference_mode(net), state, arrays(5))
    assert_close(run.predict(arrays(5))["logits"], logits)
