"""A user's own state and steps give what their own loop gives."""

import itertools
from pathlib import Path

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx, serialization
from flax.training import train_state

from flowtrain import (
    AsyncMultiDeviceTrainer,
    Branch,
    ParamRestore,
    Predictor,
    ShardedTrainer,
    StepModel,
    SyncMultiDeviceTrainer,
    Weighted,
    export_weights,
    find_learning_rate,
)
from flowtrain.callbacks import (
    DivergenceGuard,
    InferenceRunner,
    LayerStats,
    MinSaver,
    ModelSaver,
    ScalarStats,
    StepCallback,
    Throughput,
    Unfreeze,
)
from tests.helpers import (
    Crash,
    LinenNet,
    NnxNet,
    arrays,
    assert_close,
    assert_identical,
    config,
    crash_at,
    flow,
    history,
    hooks,
    injected,
    trained,
    trainer,
)

BATCHES = [*flow()]
cross_entropy = optax.softmax_cross_entropy_with_integer_labels


class State(train_state.TrainState):
    batch_stats: dict
    key: jax.Array


NET, ADAM = LinenNet(0.2), injected(0.02, optax.adam, eps=1e-2)


def linen_state(net=NET):
    variables = net.init(jax.random.key(0), np.zeros((1, 4)), False)
    return State.create(apply_fn=net.apply, tx=ADAM, key=jax.random.key(1), **variables)


def train_step(state, batch):
    def objective(params):
        logits, new = state.apply_fn(
            {"params": params, "batch_stats": state.batch_stats},
            batch["x"],
            True,
            rngs={"dropout": jax.random.fold_in(state.key, state.step)},
            mutable="batch_stats",
        )
        return cross_entropy(logits, batch["label"]).mean(), new

    (loss, new), grads = jax.value_and_grad(objective, has_aux=True)(state.params)
    return state.apply_gradients(grads=grads, **new), {"loss": loss, "seen": batch["id"].sum()}


def eval_step(state, batch):
    variables = {"params": state.params, "batch_stats": state.batch_stats}
    logits = state.apply_fn(variables, batch["x"], False)
    return {"loss": cross_entropy(logits, batch["label"]).mean(), "logits": logits}


JITTED = jax.jit(train_step)


def model():
    return StepModel(linen_state(), train_step, eval_step)


def by_hand(batches, state=None):
    state, losses = state or linen_state(), []
    for batch in batches:
        state, metrics = JITTED(state, batch)
        losses.append(float(metrics["loss"]))
    return state, losses


def numbers(state):
    return state.step, state.params, state.batch_stats, state.opt_state


def runner():
    return InferenceRunner(flow(21, 8, seed=9), ScalarStats())


TRAINERS = {
    "one": lambda made: SyncMultiDeviceTrainer(made, 1),
    "uneven": lambda made: SyncMultiDeviceTrainer(made, 3),
    "sharded": lambda made: ShardedTrainer(
        made, 4, fsdp=2, tensor=2, rules=[("hidden/kernel", jax.P("fsdp"))]
    ),
}


@pytest.mark.parametrize(
    ("layout", "state", "step", "fused"),
    [
        ("one", linen_state, train_step, 1),
        ("uneven", None, jax.jit(train_step, donate_argnums=0), None),
        ("sharded", linen_state, JITTED, 3),
    ],
)
def test_a_train_state_gives_what_its_own_loop_gives(layout, state, step, fused):
    given = state or linen_state()
    own = StepModel(given, step, eval_step)
    run = TRAINERS[layout](config(runner(), Throughput(), model=own, steps_per_call=fused))
    run.train()
    wanted, losses = by_hand(BATCHES * 2)
    assert type(run.state) is State
    assert_close(numbers(run.state), numbers(wanted))
    assert_close(run.params, wanted.params)
    assert history(run, "loss") == pytest.approx(losses, abs=1e-5)
    assert history(run, "seen")[:2] == [sum(range(16)), sum(range(16, 32))]
    scored = eval_step(wanted, arrays(21, 9))
    assert history(run, "validation_loss")[-1] == pytest.approx(float(scored["loss"]), abs=1e-5)
    assert_close(run.predict(arrays(21, 9))["logits"], scored["logits"])
    if layout == "sharded":
        moments = run.state.opt_state.inner_state[0].mu
        assert not moments["hidden"]["kernel"].is_fully_replicated
    if state is None:
        assert_identical(given.params, linen_state().params)


def test_a_resume_is_exact_and_the_best_checkpoint_has_batch_norms_statistics():
    def callbacks():
        return ModelSaver(), runner(), MinSaver("validation_loss")

    unbroken = trained(*callbacks(), model=model(), max_epoch=3, log_dir="unbroken", devices=2)
    with pytest.raises(Crash):
        trained(*callbacks(), crash_at(6), model=model(), max_epoch=3, devices=2)
    run = trained(*callbacks(), model=model(), max_epoch=3, devices=2)
    assert "Restored step 4" in Path("run/log.log").read_text()
    assert_identical(numbers(run.state), numbers(unbroken.state))
    best, batch = ParamRestore("run/min-validation_loss"), arrays(5)
    assert run.evaluate(weights=best)["validation_loss"] == min(history(run, "validation_loss"))
    export_weights("run", "weights.npz")
    with np.load("weights.npz") as file:
        assert {"head/kernel", "batch_stats/norm/mean"} < set(file)
        assert len(file) == 7
    predicted = Predictor(model(), ParamRestore("weights.npz"))(batch)
    assert_close(predicted, eval_step(run.state, batch))
    assert_close(run.replay(6).state.params, by_hand([*BATCHES, BATCHES[0]])[0].params)


@pytest.mark.parametrize("source", ["state", "msgpack", "branch"])
def test_a_state_that_has_trained_goes_on(source):
    begun = by_hand(BATCHES)[0]
    options = {"model": model(), "max_epoch": 1}
    if source == "state":
        options["model"] = StepModel(begun, train_step)
    elif source == "msgpack":
        saved = begun.replace(key=jax.random.key_data(begun.key))
        Path("old.msgpack").write_bytes(serialization.to_bytes(saved))
        options["session_init"] = ParamRestore("old.msgpack")
    else:
        trained(ModelSaver(), **options, log_dir="parent")
        options |= {"session_init": Branch("parent"), "max_epoch": 2}
    assert_close(numbers(trained(**options).state), numbers(by_hand(BATCHES * 2)[0]))


def test_a_callback_sets_an_injected_rate():
    def stop_learning(self):
        self.trainer.hyperparams["learning_rate"] = 0.0

    run = trained(hooks(trigger=stop_learning), model=model())
    assert_close(run.params, by_hand(BATCHES)[0].params)
    assert history(run, "learning_rate") == pytest.approx([0.02] * 4 + [0] * 4)


def test_a_command_sets_it_too():
    begun = trained(ModelSaver(), model=model(), max_epoch=1)
    begun.send_command("set learning_rate=0")
    run = trained(ModelSaver(), model=model())
    assert (run.global_step, run.hyperparams["learning_rate"]) == (8, 0)
    assert_identical(run.params, begun.params)


def spoilt():
    return [*BATCHES[:2], {**BATCHES[2], "x": BATCHES[2]["x"] * np.nan}, BATCHES[3]]


def test_a_nan_is_rolled_back():
    guard = DivergenceGuard(skip_batches=1)
    run = trained(ModelSaver(), guard, model=model(), dataflow=spoilt(), max_steps=3, devices=2)
    assert_close(numbers(run.state), numbers(by_hand([*BATCHES[:2], BATCHES[3]])[0]))


def test_a_nan_is_explained(capsys):
    run = trainer(model=model(), dataflow=spoilt())
    with pytest.raises(FloatingPointError, match=r"trainer\.explain\(3\)"):
        run.train()
    run.explain()
    assert "It arose in the data: the batch's field 'x'" in capsys.readouterr().out


class Watch(StepCallback):
    provides = ()

    def __init__(self, read):
        self.read, self.seen = read, []

    def inside_step(self, step):
        return self.read(step)

    def after_step(self, global_step, result):
        self.seen.append(result)


def test_a_step_callback_sees_the_batch_the_metrics_and_the_updates():
    watch = Watch(lambda step: (step.batch["id"], step.values["loss"], step.updates))
    trained(watch, model=model(), max_epoch=1, devices=2)
    state, losses = by_hand(BATCHES[:1])
    updates = jax.tree.map(jnp.subtract, state.params, linen_state().params)
    assert_close(watch.seen[0], (BATCHES[0]["id"], losses[0], updates))


def test_nnx_objects_that_a_step_changes_in_place_keep_their_ties():
    def make():
        net = NnxNet(0.2, 8, nnx.Rngs(0))
        net.again = net.head
        return net, nnx.Optimizer(net, injected(0.1, momentum=0.9), wrt=nnx.Param)

    @nnx.jit
    def step(net, optimizer, batch):
        def objective(net):
            return cross_entropy(net(batch["x"]), batch["label"]).mean() + net.again.bias.sum() ** 2

        loss, grads = nnx.value_and_grad(objective)(net)
        optimizer.update(net, grads)
        return loss

    wanted = make()
    losses = [float(step(*wanted, batch)) for batch in BATCHES * 2]
    for epochs, state in ((1, make), (2, make())):
        own = StepModel(state, lambda state, batch: (state, step(*state, batch)))
        run = trained(ModelSaver(), model=own, max_epoch=epochs, devices=4)
    net = run.state[0]
    assert history(run, "loss") == pytest.approx(losses, abs=1e-5)
    assert run.hyperparams["learning_rate"] == pytest.approx(0.1)
    assert net.again.bias is net.head.bias
    weights = nnx.Param, nnx.BatchStat
    assert_close(nnx.state(net, weights), nnx.state(wanted[0], weights))
    assert len(jax.tree.leaves(run.params)) == 5


def test_an_equinox_model_keeps_its_functions_and_settings_and_gets_fresh_keys():
    layers = eqx.nn.Dropout(0.5), eqx.nn.MLP(4, 3, 8, 1, key=jax.random.key(0))
    net, optimizer = eqx.nn.Sequential(layers), optax.sgd(0.1, 0.9)

    @eqx.filter_jit
    def step(state, batch, key):
        def objective(net):
            keys = jax.random.split(key, len(batch["x"]))
            logits = jax.vmap(lambda x, key: net(x, key=key))(batch["x"], keys)
            return cross_entropy(logits, batch["label"]).mean()

        loss, grads = eqx.filter_value_and_grad(objective)(state[0])
        updates, opt_state = optimizer.update(grads, state[1])
        metrics = {"loss": loss, "more": {"draw": jax.random.uniform(key)}}
        return (eqx.apply_updates(state[0], updates), opt_state), metrics

    state = net, optimizer.init(eqx.filter(net, eqx.is_array))
    own = StepModel(state, step, keyed=True, params=lambda state: state[0])
    one, four = (trained(model=own, devices=n, log_dir=f"on-{n}") for n in (1, 4))
    assert_close(four.params, one.params)
    assert len(set(history(four, "more/draw"))) == 8
    dropout, mlp = four.state[0].layers
    assert (type(dropout.p), dropout.inference, mlp.activation) == (float, False, jax.nn.relu)
    assert not np.allclose(mlp.layers[0].weight, layers[1].layers[0].weight)


def descend(state, batch, average=lambda grads: grads):
    def objective(w):
        return cross_entropy(batch["x"] @ w, batch["label"]).mean()

    loss, grads = jax.value_and_grad(objective)(state["w"])
    return {**state, "w": state["w"] - 0.1 * average(grads)}, loss


def plain(step=descend, eval_step=None, **more):
    return StepModel({"w": np.zeros((4, 3), np.float32), **more}, step, eval_step)


def test_a_step_written_for_pmap_runs_either_way_and_one_that_is_not_is_caught():
    averaged = plain(lambda *given: descend(*given, lambda g: jax.lax.pmean(g, "batch")))
    wanted = trained(model=plain(), log_dir="one")
    for per_device in (False, True):
        run = SyncMultiDeviceTrainer(config(model=averaged), 4, per_device=per_device)
        run.train()
        assert_close((run.params, history(run, "loss")), (wanted.params, history(wanted, "loss")))
    with pytest.raises(ValueError, match=r"come to differ in params/w.*pmean"):
        SyncMultiDeviceTrainer(config(ModelSaver(), model=plain()), 4, per_device=True).train()
    assert not list(Path("run").glob("checkpoints/step-*"))


def test_python_numbers_that_the_step_changes_are_kept_and_the_others_stay_python():
    def step(state, batch):
        state, loss = descend(state, batch)
        assert type(state["depth"]) is int
        return {
            **state,
            "count": state["count"] + 1,
            "last": state["count"],
            "sum": state["sum"] + loss,
        }, loss

    for epochs in (1, 2):
        run = trained(
            ModelSaver(), model=plain(step, count=0, last=0, sum=0, depth=3), max_epoch=epochs
        )
    assert (run.state["count"], run.state["last"], run.state["depth"]) == (8, 7, 3)
    assert float(run.state["sum"]) == pytest.approx(sum(history(run, "loss")))


def test_validation_takes_exact_means_of_scalars_arrays_and_weighted_values():
    def scores(state, batch):
        x = batch["x"][:, 0]
        return {"scalar": x.mean(), "each": x, "masked": Weighted(x, x > 0)}

    data = [{**batch, "scale": 2.0} for batch in flow(21, 8)]
    found = trainer(model=plain(eval_step=scores), devices=4).evaluate(
        data, ScalarStats(["scalar", "each", "masked"], prefix="")
    )
    x = arrays(21)["x"][:, 0]
    assert_close(found, {"scalar": x.mean(), "each": x.mean(), "masked": x[x > 0].mean()})


def test_a_scalar_is_refused_before_step_1_if_its_batchs_size_is_not_known():
    def scores(state, batch):
        return {
            "scalar": batch["y"].mean(),
            "counted": Weighted(batch["y"].mean(), len(batch["y"])),
        }

    def run(name, *sizes):
        graphs = [{"nodes": np.ones(nodes), "y": np.full(count, nodes)} for nodes, count in sizes]
        runner = InferenceRunner(graphs, ScalarStats(name))
        return trainer(runner, model=plain(eval_step=scores), max_epoch=1)

    assert run("counted", (8, 3), (16, 1)).evaluate() == {"validation_counted": 10}
    assert run("scalar", (8, 3), (8, 3)).evaluate() == {"validation_scalar": 8}
    with pytest.raises(ValueError, match=r"'scalar' is a scalar.*Weighted\(mean, count\)"):
        (refused := run("scalar", (8, 3), (16, 1))).train()
    assert refused.global_step == 0


def test_a_step_needs_neither_data_nor_a_metric_named_loss():
    own = StepModel({"w": 1.0}, lambda state, batch: ({"w": state["w"] / 2}, {"size": state["w"]}))
    run = trained(model=own, dataflow=itertools.repeat(None), steps_per_epoch=2)
    assert history(run, "size") == [1, 0.5, 0.25, 0.125]
    assert "size 0.1875" in Path("run/log.log").read_text()


def test_a_range_test_sets_the_states_rate():
    assert 1e-3 < find_learning_rate(config(model=model()), steps=60).suggestion < 10


@pytest.mark.parametrize(
    ("option", "value"),
    [
        ("accumulate", 2),
        ("precision", "bf16"),
        ("remat", True),
        ("freeze", "w"),
        ("freeze_batch_norm", True),
        ("ema_decay", 0.9),
        ("log_grad_norm", True),
    ],
)
def test_an_option_that_needs_the_inside_of_the_step_is_refused(option, value):
    with pytest.raises(ValueError, match=f"StepModel cannot have {option}="):
        config(model=plain(), **{option: value})


@pytest.mark.parametrize(
    ("attempt", "message"),
    [
        (lambda: trained(LayerStats(), model=plain()), "gradients.*LayerStats"),
        (lambda: trained(Watch(lambda step: step.outputs), model=plain()), "no step.outputs"),
        (lambda: trained(Unfreeze("w", 1), model=plain()), "nothing to unfreeze"),
        (lambda: trained(runner(), model=plain()), "need an eval_step"),
        (lambda: AsyncMultiDeviceTrainer(config(model=plain()), 2, sync_every=2).train(), "local"),
        (lambda: find_learning_rate(config(model=plain()), optax.sgd), "cannot be replaced"),
        (lambda: trained(model=plain(lambda s, b: descend(s, b)[0])), "next state and the metrics"),
        (lambda: trained(model=plain(lambda s, b: descend(s, b)[::-1])), "return state, metrics"),
        (lambda: trained(model=plain(lambda s, b: (s, (1.0, 2.0)))), "metrics by name"),
        (lambda: trained(model=plain(lambda s, b: ({"w": s["w"][0]}, 0.0))), r"'w' starts as"),
        (
            lambda: trained(model=plain(lambda s, b: ({**s, "on": "b"}, 0.0), on="a")),
            "changes 'on'",
        ),
        (
            lambda: trained(model=StepModel(plain()._state, descend, params=lambda s: s["w"] * 2)),
            "only pick arrays",
        ),
    ],
)
def test_what_cannot_work_is_refused_by_name(attempt, message):
    with pytest.raises((TypeError, ValueError), match=message):
        attempt()
