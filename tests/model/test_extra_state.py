"""State of the user's own: teachers, carries, evaluation weights and a functional model's state."""

import random
from functools import partial
from pathlib import Path

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import safetensors.numpy
from flax import nnx

from flowtrain import (
    FunctionalModel,
    ModelDesc,
    ParamRestore,
    PerExample,
    Predictor,
    ShardedTrainer,
    SyncMultiDeviceTrainer,
    export_weights,
)
from flowtrain.callbacks import DivergenceGuard, InferenceRunner, MinSaver, ModelSaver, ScalarStats
from tests.helpers import (
    Terminate,
    arrays,
    assert_close,
    assert_identical,
    classify,
    config,
    first_weights,
    flow,
    history,
    linear_forward,
    numpy_loss,
    trained,
    trainer,
    validation,
)
from tests.model.carrying import Carrying, logits_by_hand, train_by_hand

TRAINERS = [
    lambda settings: SyncMultiDeviceTrainer(settings, 1),
    lambda settings: SyncMultiDeviceTrainer(settings, 4),
    lambda settings: ShardedTrainer(settings, 4, fsdp=2),
    lambda settings: ShardedTrainer(settings, 4, fsdp=2, tensor=2),
]


@pytest.mark.parametrize("seed", range(8))
def test_it_equals_a_hand_written_loop_through_a_resume_and_a_rollback(seed):
    rng, data = random.Random(seed), [batch for batch in flow(16 * 14)]
    options = {
        "model": Carrying(["linen", "nnx"][seed // 4]),
        "accumulate": rng.choice([1, 2, 4]),
        "steps_per_call": rng.choice([1, 5]),
        "steps_per_epoch": 4,
        "max_epoch": 3,
    }

    def build(*callbacks, **more):
        return TRAINERS[seed % 4](config(*callbacks, **options, **more))

    clean = [*data[:8], *data[10:]]
    whole = build(dataflow=clean, log_dir="whole")
    expected = train_by_hand(whole.params, clean)
    whole.train()
    assert_close((whole.params, whole.state.extra), expected)
    data[9] = {**data[9], "x": data[9]["x"] * np.nan}
    with pytest.raises(SystemExit):
        build(ModelSaver(), DivergenceGuard(), Terminate(6), dataflow=data).train()
    run = build(ModelSaver(), DivergenceGuard(), dataflow=data)
    run.train()
    assert run.progress.rollbacks == 1
    assert_identical(run.state, whole.state)


def test_it_is_sharded_and_moves_between_trainers():
    start = trainer(model=Carrying()).params
    for epochs, make in enumerate(TRAINERS[::-1], 1):
        run = make(config(ModelSaver(), model=Carrying(), max_epoch=epochs))
        run.train()
        specs = jax.tree.map(lambda x: x.sharding.spec, (run.state.params, run.state.extra))
        assert specs[1]["teacher"] == specs[0]
        assert (
            run.state.extra["carry"].addressable_shards[0].data.shape[0]
            == [8, 4, 4, 16][epochs - 1]
        )
    assert_close((run.params, run.state.extra), train_by_hand(start, [*flow()] * 4))


@pytest.mark.parametrize("make", TRAINERS[1:3])
def test_inference_sees_the_live_teacher_and_a_fresh_carry(make, capsys):
    run = make(config(ModelSaver(), validation(), model=Carrying()))
    run.train()
    data, extra = arrays(21, 9), jax.device_get(run.state.extra)
    logits = logits_by_hand(run.params, extra["teacher"], 0, data["x"])
    assert_close(history(run, "validation_loss")[-1], numpy_loss(logits, data["label"]).mean())
    assert_close(run.predict(data)["logits"], logits)
    assert_close(Predictor(Carrying(), ParamRestore("run"))(data)["logits"], logits)
    fresh = make(config(validation(), model=Carrying(), log_dir="other"))
    assert_close(fresh.evaluate(weights=ParamRestore("run")), run.evaluate())
    assert_identical(run.state.extra, extra)
    assert "WARNING" not in capsys.readouterr().out
    export_weights("run", "w.npz")
    assert_close(Predictor(Carrying(), ParamRestore("w.npz"))(data)["logits"], logits)
    assert_close(fresh.evaluate(weights=ParamRestore("w.npz")), run.evaluate())
    assert "WARNING" not in capsys.readouterr().out
    export_weights("run", "bare.npz", only="^(?!extra_state/)")
    with pytest.raises(ValueError, match="without the extra state seen, teacher/bias"):
        Predictor(Carrying(), ParamRestore("bare.npz"))(data)
    with pytest.raises(ValueError, match="without the extra state seen, teacher/bias"):
        run.evaluate(weights=ParamRestore("bare.npz"))
    accepted = ParamRestore("bare.npz", ignore="^extra_state/")
    without = Predictor(Carrying(), accepted)(data)["logits"]
    assert_close(without, logits_by_hand(run.params, run.params, 0, data["x"]))
    assert run.evaluate(weights=accepted) == run.evaluate()


def test_a_random_key_in_the_extra_state_is_exported_too():
    class Noisy(Carrying):
        def init_extra(self, params, batch):
            return {"key": jax.random.key(0)}

        def update_extra(self, extra, step):
            return {"key": jax.random.key(step.global_step)}

        def forward(self, net, batch, ctx):
            return {"logits": net(batch["x"]), "noise": jax.random.normal(ctx.extra["key"], (4,))}

    trained(ModelSaver(), model=Noisy(), max_epoch=1)
    export_weights("run", "w.safetensors", "float16")
    found = Predictor(Noisy(), ParamRestore("w.safetensors"), devices=1)(arrays(4))["noise"]
    assert_close(found, jax.random.normal(jax.random.key(4), (4,)))


def test_extra_state_that_inference_does_not_read_may_be_missing():
    class Plain(Carrying):
        def forward(self, net, batch, ctx):
            return {"logits": net(batch["x"])}

    weights = {"kernel": np.ones((4, 3)), "bias": np.zeros(3)}
    data = arrays(21, 9)
    found = Predictor(Plain(), ParamRestore(weights), devices=1)(data)["logits"]
    assert_close(found, data["x"] @ weights["kernel"])


@pytest.mark.parametrize("scale", [None, 2])
def test_evaluation_params_are_validated_kept_and_exported(scale):
    class Chosen(Carrying):
        def evaluation_params(self, state):
            teacher = state.extra["teacher"]
            return teacher if scale is None else optax.tree.scale(scale, teacher)

    run = trained(
        ModelSaver(), validation(), MinSaver("validation_loss"), model=Chosen(), devices=2
    )
    data, teacher = arrays(21, 9), jax.device_get(run.state.extra["teacher"])
    chosen = optax.tree.scale(scale or 1, teacher)
    logits = logits_by_hand(chosen, teacher, 0, data["x"])
    assert_close(history(run, "validation_loss")[-1], numpy_loss(logits, data["label"]).mean())
    assert_close(run.predict(data, averaged=True)["logits"], logits)
    assert_close(run.predict(data)["logits"], logits_by_hand(run.params, teacher, 0, data["x"]))
    for averaged, expected in ((True, chosen), (False, run.params)):
        export_weights("run", "w.safetensors", averaged=averaged, only="^(kernel|bias)")
        assert_identical(safetensors.numpy.load_file("w.safetensors"), expected)
    best = run.evaluate(weights=ParamRestore("run/min-validation_loss"))
    assert_close(best["validation_loss"], min(history(run, "validation_loss")))


@pytest.mark.parametrize("make", TRAINERS[1:3])
def test_a_functional_models_state_passes_through_micro_batches_and_is_exported(make):
    def forward(params, batch, ctx):
        centred = batch["x"] - ctx.state["mean"]
        ctx.state = {
            "mean": ctx.state["mean"] + centred.mean(0) / 2,
            "calls": ctx.state["calls"] + 1,
        }
        return {"logits": centred @ params["w"]}

    state = {"mean": np.zeros(4), "calls": 0}
    model = FunctionalModel(first_weights(), forward, classify, optax.sgd(0.1), state=state)
    run = make(config(ModelSaver(), validation(), model=model, accumulate=2))
    run.train()
    mean = 0
    for batch in [*flow(), *flow()]:
        for micro in (batch["x"][::2], batch["x"][1::2]):
            mean = (mean + micro.mean(0)) / 2
    assert_close(run.state.model_state, {"mean": mean, "calls": 16})
    export_weights("run", "w.npz")
    logits = Predictor(model, ParamRestore("w.npz"))(arrays(5))["logits"]
    assert_close(logits, (arrays(5)["x"] - mean) @ run.params["w"])


def test_keys_as_state_and_extra_state_that_is_first_read_inside_a_scan():
    class Keyed(FunctionalModel):
        def init_extra(self, params, batch):
            return {"key": jax.random.key(3), "row": PerExample(jnp.ones(len(batch["x"])))}

    def forward(params, batch, ctx):
        rows, _ = jax.lax.scan(
            lambda x, _: (x + ctx.extra["row"], None), batch["x"][:, 0], length=1
        )
        noise = jax.random.normal(ctx.extra["key"]) + jax.random.normal(ctx.state["own"])
        return {**linear_forward(params, batch, ctx), "sum": rows + ctx.extra["row"] + noise}

    model = Keyed(first_weights(), forward, classify, optax.sgd(0.1), {"own": jax.random.key(4)})
    for epochs in (1, 2):
        run = trained(ModelSaver(), validation(), model=model, max_epoch=epochs, devices=2)
    expected = arrays(4)["x"][:, 0] + 2 + sum(jax.random.normal(jax.random.key(n)) for n in (3, 4))
    for predict in (run.predict, Predictor(model, ParamRestore("run"))):
        assert_close(predict(arrays(4))["sum"], expected)


def changed(**methods):
    return type("Changed", (Carrying,), methods)()


def stateful(state, forward=linear_forward):
    return FunctionalModel(first_weights(), forward, classify, optax.sgd(0.1), state=state)


MISTAKES = {
    r"'carry' was float32\[16, 3\] and is now absent": lambda: trained(
        model=changed(update_extra=lambda self, extra, step: {"teacher": step.params, "seen": 0})
    ),
    "PerExample state 'c' is float32\\[3\\].*batch's size, 16": lambda: trained(
        model=changed(
            init_extra=lambda self, params, batch: {"c": PerExample(jnp.zeros(3))},
            forward=lambda self, net, batch, ctx: {"logits": net(batch["x"])},
        )
    ),
    "has 32 examples.*rows for 16": lambda: trained(
        model=Carrying(), dataflow=[arrays(16), arrays(32)]
    ),
    "ctx.call was given a tree in which 'bias' is absent": lambda: trained(
        model=changed(forward=lambda self, net, b, ctx: ctx.call({}, lambda net: net(b["x"])))
    ),
    "evaluation_params returned a tree in which 'bias' is absent": lambda: trained(
        ModelSaver(),
        model=changed(evaluation_params=lambda self, state: state.extra),
        max_epoch=None,
        steps_per_epoch=10**9,
    ),
    "extra state has changed: carry was float32\\[16, 3\\] and is now absent": lambda: (
        trained(ModelSaver(), model=Carrying()),
        trained(
            model=changed(
                init_extra=lambda *_: None,
                update_extra=lambda *_: None,
                forward=lambda self, net, batch, ctx: {"logits": net(batch["x"])},
            )
        ),
    ),
    "both have an array at 'w'": lambda: trained(model=stateful({"w": 0.0})),
    "Assign the whole state": lambda: trained(
        model=stateful({"n": 0}, lambda p, b, ctx: setattr(ctx, "state", 1))
    ),
}


@pytest.mark.parametrize("message", MISTAKES)
def test_a_mistake_names_its_cause(message):
    with pytest.raises(ValueError, match=message):
        MISTAKES[message]()


class Maml(ModelDesc):
    """Each example is a task, with points to adapt on and points to be scored on."""

    def __init__(self, kind, differentiable=True):
        self.kind, self.differentiable = kind, differentiable

    def build(self, rngs):
        return nn.Dense(1) if self.kind == "linen" else nnx.Linear(2, 1, rngs=rngs)

    def forward(self, net, batch, ctx):
        if ctx.params is None:
            return net(batch["x"])

        def error(params, x, y):
            guess = ctx.call(params, lambda net: net(x), differentiable=self.differentiable)
            return ((guess - y) ** 2).mean()

        return jax.vmap(partial(adapted_error, error, ctx.params))(batch["x"], batch["y"])

    def loss(self, outputs, batch, ctx):
        return {"loss": outputs}

    def optimizer(self):
        return optax.sgd(0.1)


def adapted_error(error, params, x, y):
    grads = jax.grad(error)(params, x[:3], y[:3])
    return error(jax.tree.map(lambda p, g: p - 0.3 * g, params, grads), x[3:], y[3:])


@pytest.mark.parametrize("kind", ["linen", "nnx"])
def test_gradients_pass_through_a_call_when_asked(kind):
    x, y = np.split(np.random.default_rng(0).normal(size=(8, 6, 3)).astype(np.float32), [2], -1)
    options = {"dataflow": [{"x": x, "y": y}], "max_epoch": 1, "devices": 2}
    start = trainer(model=Maml(kind), **options).params

    def error(params, x, y):
        return ((x @ params["kernel"] + params["bias"] - y) ** 2).mean()

    grads = jax.grad(lambda p: jax.vmap(partial(adapted_error, error, p))(x, y).mean())(start)
    run = trained(model=Maml(kind), **options)
    assert_close(run.params, jax.tree.map(lambda p, g: p - 0.1 * g, start, grads))
    assert "WARNING" not in Path("run/log.log").read_text()
    assert_close(trained(model=Maml(kind, False), **options).params, start)


class Summing(FunctionalModel):
    """Each row's state is a decaying sum of its inputs."""

    def init_extra(self, params, batch):
        return {"sum": PerExample(jnp.ones(len(batch["x"]))), "steps": 0}

    def update_extra(self, extra, step):
        return {"sum": step.outputs, "steps": extra["steps"] + 1}


@pytest.mark.parametrize(
    "options", [{"devices": 1}, {"devices": 4}, {"devices": 2, "per_device": True}]
)
def test_rows_are_carried_through_a_validation_pass_if_asked(options):
    def forward(params, batch, ctx):
        return 0.5 * ctx.extra["sum"] + batch["x"] + params["w"] * ctx.extra["steps"]

    model = Summing({"w": 0.25}, forward, lambda out, *_: {"loss": out}, optax.sgd(0.0))
    pieces = [{"x": np.arange(size, dtype=np.float32) * size} for size in (6, 6, 6, 3)]
    runners = [
        InferenceRunner(pieces, ScalarStats(), f"{carry}", carry=carry) for carry in (True, False)
    ]
    run = trained(*runners, model=model, dataflow=[{"x": np.zeros(4)}], **options)

    def by_hand(steps, carry):
        rows, outputs = np.ones(6), []
        for piece in pieces:
            outputs.append(0.5 * rows[: len(piece["x"])] + piece["x"] + 0.25 * steps)
            rows = outputs[-1] if carry else rows
        return np.concatenate(outputs).mean()

    for carry in (True, False):
        assert_close(history(run, f"{carry}_loss"), [by_hand(steps, carry) for steps in (1, 2)])
    with pytest.raises(ValueError, match="6 examples follows one of 3"):
        run.evaluate(pieces[::-1], ScalarStats(), carry=True)
    with pytest.raises(ValueError, match=r"carry=True.*has none"):
        trainer(log_dir="plain").evaluate(flow(), ScalarStats(), carry=True)
