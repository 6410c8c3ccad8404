"""`AsyncMultiDeviceTrainer` against NumPy, the synchronous trainer and hand-written loops."""

from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

from flowtrain import AsyncMultiDeviceTrainer, FunctionalModel, Weighted
from flowtrain.callbacks import LayerStats, ModelSaver, StepCallback, Throughput, Unfreeze
from tests.helpers import (
    Mlp,
    arrays,
    assert_close,
    assert_identical,
    classify,
    config,
    first_weights,
    flow,
    history,
    hooks,
    injected,
    linear,
    linear_forward,
    numpy_loss,
    stats_rows,
    trained,
    validation,
)
from tests.model.carrying import Carrying, train_by_hand
from tests.parallel import programs

NESTEROV = optax.sgd(0.7, momentum=0.9, nesterov=True)


def local(*callbacks, devices=4, sync_every=3, outer=None, group=1, **options):
    settings = config(*callbacks, **options)
    return AsyncMultiDeviceTrainer(
        settings, devices, sync_every=sync_every, outer=outer, devices_per_replica=group
    )


def finished(*callbacks, **options):
    run = local(*callbacks, **options)
    run.train()
    return run


def adamw():
    return linear(optimizer=injected(0.05, optax.adamw, weight_decay=0.1))


def reference(batches, replicas=4, sync_every=3, nesterov=False, after_step=None):
    """DiLoCo in NumPy, with `adamw` inside. Returns each step's mean weights, gradient and loss."""
    anchor = first_weights()["w"].astype(np.float64)
    w, velocity = np.stack([anchor] * replicas), 0
    first = second = 0
    rate, steps = 0.05, []
    for step, batch in enumerate(batches, 1):
        x, label = batch["x"].reshape(replicas, -1, 4), batch["label"].reshape(replicas, -1)
        logits = x @ w
        error = np.exp(logits) / np.exp(logits).sum(-1, keepdims=True) - np.eye(3)[label]
        grad = x.swapaxes(1, 2) @ error / x.shape[1]
        first, second = 0.9 * first + 0.1 * grad, 0.999 * second + 0.001 * grad**2
        direction = first / (1 - 0.9**step) / (np.sqrt(second / (1 - 0.999**step)) + 1e-8)
        update = -rate * (direction + 0.1 * w)
        w = w + update
        if step % sync_every == 0:
            change = anchor - w.mean(0)
            velocity = 0.9 * velocity + change
            anchor = anchor - 0.7 * (change + 0.9 * velocity) if nesterov else w.mean(0)
            w = np.stack([anchor] * replicas)
        loss = numpy_loss(logits.reshape(-1, 3), batch["label"])
        steps.append({"w": w.mean(0), "grad": grad.mean(0), "update": update.mean(0), "loss": loss})
        rate = (after_step and after_step(step, w, anchor)) or rate
    return steps


@pytest.mark.parametrize(
    ("devices", "group", "outer", "steps_per_call"),
    [(4, 1, None, 1), (4, 1, NESTEROV, None), (4, 2, NESTEROV, 2)],
)
def test_it_equals_numpy(devices, group, outer, steps_per_call):
    options = {"devices": devices, "group": group, "steps_per_call": steps_per_call}
    run = finished(validation(), model=adamw(), outer=outer, **options)
    steps = reference([*flow()] * 2, devices // group, nesterov=outer is not None)
    assert_close(run.params["w"], steps[-1]["w"], 2e-5)  # it ends in mid-round
    assert_close(history(run, "loss"), [step["loss"].mean() for step in steps], 2e-5)
    assert history(run, "learning_rate") == [np.float32(0.05)] * 8
    data = arrays(21, 9)
    scores = [numpy_loss(data["x"] @ steps[i]["w"], data["label"]).mean() for i in (3, 7)]
    assert_close(history(run, "validation_loss"), scores, 2e-5)


@pytest.mark.parametrize(("kind", "group", "accumulate"), [("linen", 1, 1), ("nnx", 2, 2)])
def test_with_sgd_and_rounds_of_one_step_it_equals_the_synchronous_trainer(kind, group, accumulate):
    def options():
        model = Mlp(kind, optimizer=optax.sgd(0.1, momentum=0.9))  # with dropout and BatchNorm
        more = {"ema_decay": 0.8, "accumulate": accumulate, "remat": accumulate > 1}
        return {"model": model, "devices": 4, "dataflow": flow(128, 32), **more}

    run = finished(validation(), sync_every=1, group=group, **options())
    expected = trained(validation(), log_dir="sync", per_device=True, **options())
    assert_close(run.state._replace(), expected.state)
    assert_close(stats_rows(), stats_rows("sync"))


@pytest.mark.parametrize("steps_per_call", [1, 4])
def test_only_the_exchange_holds_a_collective_and_it_sends_the_weights_once(steps_per_call):
    class Everything(Carrying):
        def optimizer(self):
            return optax.chain(optax.clip_by_global_norm(1), optax.adam(0.1))

    options = {"precision": "fp16", "ema_decay": 0.9, "log_grad_norm": True, "accumulate": 2}
    callbacks = Throughput(), LayerStats(100)
    run = finished(
        *callbacks, model=Everything(), outer=NESTEROV, steps_per_call=steps_per_call, **options
    )
    learner = run._run.learner
    step, batches = learner.compiled, learner.put_batches([*flow()][:steps_per_call])
    arguments = *step.example[:2], batches
    if steps_per_call == 1:
        assert programs.traffic(step._one_step.lower(*arguments, True).compile()) > 0
        assert programs.traffic(step._one_step.lower(*arguments, False).compile()) == 0
        exchange = learner.live.end_round.lower(*learner.live.round_arguments()).compile()
        assert programs.traffic(exchange) == 4 * 15
    else:
        learner = local(model=Mlp(), steps_per_call=4, log_dir="other")._run.learner
        arguments = *learner.compiled.example[:2], batches, np.array([0, 4], np.int32)
        text = learner.compiled._fused_steps.lower(*arguments).compile().as_text()
        assert not any(name in text for name in ("all-", "collective-", "reduce-scatter"))


@pytest.mark.parametrize("group", [1, 2])
def test_extra_state_is_each_replicas_own(group):
    run = local(model=Carrying(), sync_every=100, group=group)
    start, size = run.params, 4 * group
    run.train()
    parts = [
        train_by_hand(start, [{k: x[i : i + size] for k, x in b.items()} for b in [*flow()] * 2])
        for i in range(0, 16, size)
    ]
    params, extra = jax.tree.map(lambda *x: np.mean(x, 0), *parts)
    carry = np.concatenate([extra["carry"] for _, extra in parts])
    assert_close((run.params, run.state.extra), (params, {**extra, "carry": carry}))


@pytest.mark.parametrize(("group", "accumulate"), [(1, 1), (2, 2)])
def test_a_weighted_metric_is_exact_where_some_replicas_have_no_weight(group, accumulate):
    def loss(outputs, batch, ctx):
        rare = Weighted(batch["x"][:, 0], (batch["id"] % 16 < 5) * batch["id"])
        more = {"rare": rare, "sum": [rare, batch["x"][:, 1]], "none": Weighted(rare.values, 0)}
        return {**classify(outputs, batch, ctx), **more}

    class Logging(FunctionalModel):
        def train_step(self, state, batch, ctx):
            state, values = super().train_step(state, batch, ctx)
            return state, {**values, "own": Weighted(batch["id"], batch["id"] % 16 == 2)}

    model = Logging(first_weights(), linear_forward, loss, optax.sgd(0.1))
    run = finished(model=model, group=group, accumulate=accumulate, max_epoch=1)
    x, ids = (np.stack([batch[name] for batch in flow()]) for name in ("x", "id"))
    rare = np.average(x[:, :5, 0], 1, ids[:, :5])
    expected = {"rare": rare, "sum": rare + x[..., 1].mean(1), "none": 0 * rare, "own": ids[:, 2]}
    assert_close({name: np.array(history(run, name)) for name in expected}, expected)


def test_a_step_callback_sees_the_whole_batch_and_the_means():
    class Watch(StepCallback):
        seen = []  # noqa: RUF012

        def inside_step(self, step):
            arrays = step.grads["w"], step.updates["w"], step.params["w"], step.values["loss"]
            return step.batch["id"], arrays

        def after_step(self, global_step, result):
            self.seen.append(result)

    run = finished(Watch(), model=adamw(), group=2)
    expected = reference([*flow()] * 2, replicas=2)
    assert_close([ids for ids, _ in Watch.seen], [batch["id"] for batch in flow()] * 2)
    assert_close(
        [arrays for _, arrays in Watch.seen],
        [(step["grad"], step["update"], step["w"], step["loss"]) for step in expected],
        2e-5,
    )
    assert_close(run.params["w"], expected[-1]["w"], 2e-5)


def test_reading_the_mean_and_assigning_it_back_changes_nothing():
    def trigger_step(self, metrics):
        jax.block_until_ready(self.trainer.state)
        self.trainer.params = self.trainer.params
        self.trainer.hyperparams["learning_rate"] *= 1

    options = {"model": adamw(), "outer": NESTEROV}
    run = finished(hooks(trigger_step=trigger_step), **options)
    assert_identical(run.state, finished(log_dir="plain", **options).state)
    assert "WARNING" not in Path("run/log.log").read_text()


def test_assignments_reach_all_replicas_and_the_rounds_start():
    def trigger_epoch(self):
        params = self.trainer.params
        params["w"][0] = 0.25
        self.trainer.params = params
        assert_identical(self.trainer.params, params)
        self.trainer.hyperparams["learning_rate"] = 0.02

    def after_step(step, w, anchor):
        if step % 4 == 0:
            w[:, 0] = anchor[0] = 0.25
            return 0.02
        return None

    run = finished(hooks(trigger_epoch=trigger_epoch), model=adamw(), outer=NESTEROV, max_epoch=3)
    expected = reference([*flow()] * 3, nesterov=True, after_step=after_step)
    assert_close(history(run, "loss"), [step["loss"].mean() for step in expected], 2e-5)
    assert Path("run/log.log").read_text().count("in mid-round") == 1


def test_the_mean_is_exact_where_replicas_agree():
    odd = np.float32([0.1, 1e-30, 3e38, np.inf, -np.inf])

    class Keeping(FunctionalModel):
        def init_extra(self, params, batch):
            return {"odd": odd, "big": np.int32(2**30 + 1), "key": jax.random.key(5), "on": True}

    def forward(params, batch, ctx):
        return {"logits": batch["x"] @ params["w"]}

    weights = {**first_weights(), "unused": odd[:3]}
    model = Keeping(weights, forward, classify, injected(0.1))
    state = finished(ModelSaver(), model=model, devices=7, dataflow=flow(56, 14)).state
    assert_identical((state.params["unused"], state.extra["odd"]), (odd[:3], odd))
    assert (state.extra["big"], state.extra["on"], state.step) == (2**30 + 1, True, 8)
    assert state.extra["key"] == jax.random.key(5)
    assert state.opt_state.hyperparams["learning_rate"] == np.float32(0.1)


def test_a_custom_step_has_its_replicas_batch_size_and_keys():
    class Noisy(Mlp):
        def train_step(self, state, batch, ctx):
            state, values = super().train_step(state, batch, ctx)
            noise = jax.random.normal(ctx.rng())
            spread = jax.lax.pmax(noise, "batch") - jax.lax.pmin(noise, "batch")
            more = {"noise": noise, "square": noise**2, "spread": spread, "size": ctx.batch_size}
            return state, {**values, **more}

    last = finished(model=Noisy(), group=2, max_epoch=1).monitors.peek()
    assert (last["size"], last["spread"]) == (8, 0)
    assert last["square"] - last["noise"] ** 2 > 1e-4


def test_unfreezing_keeps_each_replicas_state_and_the_outer_momentum():
    def model():
        def forward(params, batch, ctx):  # "late" changes nothing, so "w" must train as if alone
            return {"logits": batch["x"] @ params["w"] + 0 * params["late"]}

        weights = {**first_weights(), "late": np.ones(3, np.float32)}
        return FunctionalModel(weights, forward, classify, optax.adamw(0.05, weight_decay=0.1))

    run = finished(Unfreeze("late", 1), model=model(), freeze="late", outer=NESTEROV)
    assert_close(run.params["w"], reference([*flow()] * 2, nesterov=True)[-1]["w"], 2e-5)
    decay = 1 - 0.05 * 0.1  # two steps of it, the outer step, and two more
    assert_close(run.params["late"], np.full(3, (1 - 0.7 * 1.9 * (1 - decay**2)) * decay**2))


def test_an_overflow_in_fp16_skips_the_step_of_its_replica_alone():
    def loss(outputs, batch, ctx):
        return {"loss": classify(outputs, batch, ctx)["loss"] * jnp.where(batch["id"] == 0, 1e9, 1)}

    run = finished(model=linear(loss), precision="fp16", devices=2, sync_every=2, max_steps=3)
    assert history(run, "loss_scale")[:2] == [2**15, (2**14 + 2**15) / 2]
    assert np.isfinite(run.params["w"]).all()


def test_a_nan_in_one_replica_ends_the_run_and_is_never_saved():
    data = [*flow()]
    data[1]["x"][-1] = np.nan
    with pytest.raises(FloatingPointError, match="at step 2"):
        finished(dataflow=data, sync_every=100)
    with pytest.raises(FloatingPointError, match="state is not finite"):
        finished(ModelSaver(), dataflow=data, sync_every=100, default_callbacks=[])
    assert not list(Path("run").glob("checkpoints/step-*"))


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"sync_every": 0}, ValueError, "sync_every"),
        ({"sync_every": 2.5}, (TypeError, ValueError), "sync_every"),
        ({"group": 3}, ValueError, r"devices_per_replica to one of \[1, 2, 4\]"),
        ({"outer": optax.sgd}, TypeError, "outer must be an Optax optimizer"),
        ({"outer": optax.lbfgs()}, ValueError, "needs the loss too"),
        ({"dataflow": flow(60, 6)}, ValueError, "does not divide among 4 devices"),
    ],
)
def test_mistakes_fail_before_the_first_step(options, error, message):
    with pytest.raises(error, match=message):
        _ = local(**options).global_step
