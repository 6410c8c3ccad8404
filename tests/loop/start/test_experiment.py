"""One folder holds one experiment: what a resume refuses, and what it must not."""

import json
import os
import shutil
import subprocess
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.sharding import PartitionSpec

from flowtrain import (
    AsyncMultiDeviceTrainer,
    Branch,
    FunctionalModel,
    ParamRestore,
    SaverRestore,
    ShardedTrainer,
    StepModel,
    SyncMultiDeviceTrainer,
)
from flowtrain.callbacks import (
    EarlyStopping,
    InferenceRunner,
    LayerStats,
    MinSaver,
    ModelSaver,
    PeriodicTrigger,
    ScalarStats,
    SendStat,
    StatMonitorParamSetter,
)
from flowtrain.dataflow import (
    BatchData,
    DataFromArrays,
    DataFromGenerator,
    LiveData,
    MapData,
    PrefetchData,
)
from tests.helpers import (
    Mlp,
    arrays,
    assert_close,
    assert_identical,
    classify,
    config,
    environment,
    first_weights,
    flow,
    history,
    hooks,
    injected,
    linear,
    numpy_loss,
    python,
    trained,
    trainer,
    validation,
    write_script,
)

TABLE = np.random.default_rng(2).normal(size=(50, 4)).astype(np.float32)


def model(
    activation=jnp.tanh,
    table=TABLE,
    keep=0.9,
    backward=1.0,
    length=2,
    decay=0.5,
    loss=classify,
    optimizer=None,
    logs=False,
    wrap=lambda fn: fn,
):
    """It has a constant, a loop, dropout and a gradient of its own."""

    @jax.custom_vjp
    def scaled_back(x):
        return x

    scaled_back.defvjp(lambda x: (x, None), lambda _, g: (backward * g,))

    def forward(params, batch, ctx):
        x = batch["x"] + jnp.asarray(table)[batch["label"]]
        x = x * jax.random.bernoulli(ctx.rng(), keep, x.shape)

        def body(carry, _):
            new = decay * carry[0] + x @ params["w"]
            return (new, *(total + jnp.abs(new).sum() for total in carry[1:])), None

        start = jnp.zeros((len(x), 3)), *[0.0] * logs
        (hidden, *totals), _ = jax.lax.scan(body, start, length=length)
        return {"logits": scaled_back(wrap(activation)(hidden)), "totals": totals}

    return FunctionalModel(first_weights(), forward, loss, optimizer or optax.adam(0.1))


def data(count=64, seed=0, shuffle=True, change=lambda point: point, size=16, **more):
    source = DataFromArrays({**arrays(count, seed), **more}, shuffle=shuffle)
    return BatchData(MapData(source, change), size)


def runner(ds=None, **options):
    return InferenceRunner(data(21, 9, False) if ds is None else ds, ScalarStats("loss"), **options)


def experiment(*more, make=lambda c: SyncMultiDeviceTrainer(c, 1), validations=None, **options):
    callbacks = ModelSaver(), *(validations or [runner()]), *more
    options = {"model": model(), "dataflow": data(), "max_epoch": 2, **options}
    return make(config(*callbacks, **options))


@pytest.fixture(scope="module")
def first_launch(tmp_path_factory):
    folder = tmp_path_factory.mktemp("first") / "run"
    experiment(log_dir=folder, max_epoch=1).train()
    return folder


@pytest.fixture
def _launched(first_launch):
    shutil.copytree(first_launch, "run")


def files():
    paths = [path for path in Path("run").rglob("*") if path.is_file()]
    return {path: path.read_bytes() for path in paths if not path.parts[1].startswith(".")}


def log():
    return Path("run/log.log").read_text()


def with_loss(fn):
    return model(loss=lambda *args: {**classify(*args), **fn(classify(*args), *args)})


def one_entry_changed():
    table = TABLE.copy()
    table[49, 3] += 0.1
    return table


def negated(point):
    return {**point, "x": -point["x"]}


STEP, TRAINING, VALIDATION = "computes something else", "training data", "validation data"
REFUSED = {
    "activation": (lambda: {"model": model(jax.nn.relu)}, "now has .*relu.*no longer has tanh"),
    "rate": (lambda: {"model": model(optimizer=optax.adam(10.0))}, "now has 10"),
    "optimizer": (lambda: {"model": model(optimizer=optax.adam(0.1, nesterov=True))}, STEP),
    "beta": (lambda: {"model": model(optimizer=optax.adam(0.1, b2=0.998))}, "0.998"),
    "optimizer's state": (lambda: {"model": model(optimizer=optax.sgd(0.1))}, "optimizer has"),
    "loss": (lambda: {"model": with_loss(lambda v, *_: {"loss": v["loss"] ** 2})}, STEP),
    "penalty": (
        lambda: {"model": with_loss(lambda v, o, b, c: {"loss": v["loss"] + c.params["w"].var()})},
        STEP,
    ),
    "dropout": (lambda: {"model": model(keep=0.8)}, "now has 0.8"),
    "one entry of a constant": (lambda: {"model": model(table=one_entry_changed())}, STEP),
    "a constant's order": (lambda: {"model": model(table=TABLE[::-1].copy())}, STEP),
    "backward pass": (lambda: {"model": model(backward=-1.0)}, STEP),
    "a loop's length": (lambda: {"model": model(length=3)}, STEP),
    "a loop's body": (lambda: {"model": model(decay=0.25)}, "now has 0.25"),
    "seed": (lambda: {"seed": 1}, "seed was 0 and is now 1"),
    "moving average": (lambda: {"ema_decay": 0.9}, "ema_decay was None and is now 0.9"),
    "batch size": (lambda: {"dataflow": data(size=8)}, "batch size was 16 and is now 8"),
    "more examples": (lambda: {"dataflow": data(74)}, "74 examples, and had 64"),
    "other examples": (lambda: {"dataflow": data(seed=1)}, TRAINING),
    "no shuffling": (lambda: {"dataflow": data(shuffle=False)}, TRAINING),
    "preprocessing": (lambda: {"dataflow": data(change=negated)}, "other values in x"),
    "a generator": (
        lambda: {"dataflow": DataFromGenerator(lambda: data(seed=1), size=4)},
        TRAINING,
    ),
    "validation examples": (lambda: {"validations": [runner(data(21, 8, False))]}, VALIDATION),
    "validation size": (lambda: {"validations": [runner(data(22, 9, False))]}, VALIDATION),
    "validation preprocessing": (
        lambda: {"validations": [runner(data(21, 9, False, negated))]},
        VALIDATION,
    ),
    "validation under a new name": (
        lambda: {"validations": [runner(data(21, 8), prefix="test")]},
        VALIDATION,
    ),
    "session_init": (lambda: {"session_init": ParamRestore(first_weights())}, "did not begin with"),
}


@pytest.mark.usefixtures("_launched")
@pytest.mark.parametrize("edit", REFUSED)
def test_an_edit_that_changes_the_result_is_refused_before_anything_is_written(edit):
    options, message = REFUSED[edit]
    before = files()
    with pytest.raises(ValueError, match=f'{message}.*resume="anyway".*Branch.*resume=False'):
        experiment(**options()).train()
    assert files() == before


def printing(fn):
    def printed(x):
        jax.debug.callback(lambda _: None, x.sum())
        return fn(x)

    return printed


def on_mesh(**axes):
    return lambda settings: ShardedTrainer(settings, **axes)


HARMLESS = {
    "nothing": dict,
    "a helper function": lambda: {"model": model(lambda x: (lambda y: jnp.tanh(y))(x))},
    "jit": lambda: {"model": model(wrap=jax.jit)},
    "unused code": lambda: {"model": model(lambda x: (jnp.exp(x), jnp.tanh(x))[1])},
    "a print": lambda: {"model": model(wrap=printing)},
    "a constant's last bits": lambda: {"model": model(table=np.nextafter(TABLE, np.float32(9)))},
    "a logged value": lambda: {"model": with_loss(lambda v, o, *_: {"top": o["logits"].max(1)})},
    "a value logged from a loop": lambda: {
        "model": model(loss=lambda o, *rest: {**classify(o, *rest), "sum": o["totals"][0]}, logs=1)
    },
    "the gradient's norm": lambda: {"log_grad_norm": True},
    "a callback": lambda: {"validations": [runner(), hooks(trigger=lambda self: None)]},
    "a step callback": lambda: {"validations": [runner(), LayerStats(every=2)]},
    "no default callbacks": lambda: {"default_callbacks": []},
    "a second validation set": lambda: {"validations": [runner(data(), prefix="all"), runner()]},
    "a second one in front, with no prefix": lambda: {
        "validations": [InferenceRunner(data(), ScalarStats("wrong")), runner()]
    },
    "no validation": lambda: {"validations": [hooks()]},
    "validation renamed": lambda: {"validations": [runner(prefix="dev")]},
    "validation's batch size": lambda: {"validations": [runner(data(21, 9, False, size=5))]},
    "validation's period": lambda: {"validations": [PeriodicTrigger(runner(), every_k_steps=3)]},
    "a limit in steps": lambda: {"max_epoch": None, "max_steps": 8},
    "the epoch's length": lambda: {"steps_per_epoch": 2, "max_epoch": 3},
    "steps in a call": lambda: {"steps_per_call": 1},
    "a field that is not read": lambda: {"dataflow": data(weight=np.ones(64))},
    "workers": lambda: {"dataflow": PrefetchData(data(), 3)},
    "two devices": lambda: {"make": lambda settings: SyncMultiDeviceTrainer(settings, 2)},
    "uneven devices": lambda: {"make": lambda settings: SyncMultiDeviceTrainer(settings, 3)},
    "per_device": lambda: {"make": lambda c: SyncMultiDeviceTrainer(c, 2, per_device=True)},
    "sharding": lambda: {"make": on_mesh(devices=4, fsdp=2)},
    "a sharding constraint": lambda: {
        "make": on_mesh(devices=2, fsdp=2),
        "model": model(lambda x: jax.lax.with_sharding_constraint(jnp.tanh(x), PartitionSpec())),
    },
    "local steps": lambda: {"make": lambda c: AsyncMultiDeviceTrainer(c, 2, sync_every=2)},
    "accumulate": lambda: {"accumulate": 2},
    "remat": lambda: {"remat": True},
    "bf16": lambda: {"precision": "bf16"},
    "fp16": lambda: {"precision": "fp16"},
}


@pytest.mark.usefixtures("_launched")
@pytest.mark.parametrize("edit", HARMLESS)
def test_a_harmless_edit_resumes(edit):
    run = experiment(**HARMLESS[edit]())
    run.train()
    assert run.global_step == 8
    assert "Restored step 4" in log()
    assert "cannot be compared" not in log()


@pytest.mark.parametrize("kind", ["linen", "nnx"])
def test_an_edit_is_found_beside_a_change_of_every_setting(kind):
    settings = {"devices": 2, "accumulate": 2, "remat": True, "precision": "bf16"}
    trained(ModelSaver(), model=Mlp(kind), max_epoch=1, **settings)
    with pytest.raises(ValueError, match=r"now has 0\.7"):
        trained(ModelSaver(), model=Mlp(kind, dropout=0.3))
    assert trained(ModelSaver(), model=Mlp(kind)).global_step == 8


def test_a_step_that_needs_its_precision_is_compared_under_that():
    def run(scale, **options):
        def forward(params, batch, ctx):
            assert params["w"].dtype.itemsize == 2
            return {"logits": scale * batch["x"] @ params["w"]}

        return trained(ModelSaver(), model=linear(forward=forward), **options)

    run(2, precision="bf16", max_epoch=1)
    with pytest.raises(ValueError, match=STEP):
        run(3, precision="bf16")
    assert run(2, precision="fp16").global_step == 8
    assert "cannot be compared" in log()


def test_an_own_step_is_compared_without_its_metrics():
    def run(rate, epochs, **logged):
        def step(w, batch):
            loss, grads = jax.value_and_grad(lambda w: ((batch["x"] @ w) ** 2).mean())(w)
            return w - rate * grads, {"loss": loss, **{n: f(grads) for n, f in logged.items()}}

        return trained(ModelSaver(), model=StepModel(np.ones(4, "f"), step), max_epoch=epochs)

    run(0.1, 1)
    with pytest.raises(ValueError, match=r"now has 0\.2"):
        run(0.2, 2)
    assert run(0.1, 2, norm=jnp.linalg.norm).global_step == 8


@pytest.mark.slow
def test_a_script_resumes_after_comments_and_not_after_an_edit_in_its_module():
    def launch(comment, activation, epochs):
        Path("net.py").write_text(f"{comment}\nfrom jax.nn import {activation} as activation")
        text = f"""
            {comment}
            import net
            from flowtrain.callbacks import ModelSaver
            nn.relu = net.activation
            trained(ModelSaver(), model=Mlp(), max_epoch={epochs})
        """
        return python("-B", write_script(text), check=False)

    assert launch("", "relu", 1).returncode == 0
    assert "Restored step 4" in launch("# a comment", "relu", 2).stdout
    assert STEP in launch("", "silu", 3).stderr


class Shuffling:
    """Its first batch has another order, size and width in each launch."""

    def __init__(self, launch):
        self.launch = launch

    def __iter__(self):
        rows = np.random.default_rng().permutation(64).reshape(-1, 8 * self.launch)
        return ({**{k: x[i] for k, x in arrays().items()}, "t": i[:, None] * i} for i in rows)


def noisy(point):
    return {**point, "x": point["x"] + np.random.default_rng().normal(size=4).astype("f")}


OWN_RANDOMNESS = {
    "loader": Shuffling,
    "generator": lambda _: DataFromGenerator(lambda: iter(Shuffling(2))),
    "augmentation": lambda _: data(change=noisy),
    "live": lambda launch: LiveData(lambda rng: arrays(16, seed=launch)),
}


@pytest.mark.parametrize("kind", OWN_RANDOMNESS)
def test_data_that_differs_by_itself_is_no_ground_for_a_refusal(kind):
    make = OWN_RANDOMNESS[kind]
    for launch in (1, 2):
        options = {"dataflow": make(launch), "steps_per_epoch": 2, "max_epoch": launch}
        assert trained(ModelSaver(), **options).global_step == 2 * launch
    assert "Restored step 2" in log()
    with pytest.raises(ValueError, match=STEP):
        trained(ModelSaver(), model=linear(optimizer=optax.sgd(0.5)), **options)


def test_a_loader_is_known_by_what_it_declares():
    def run(**declared):
        loader = type("Loader", (Shuffling,), {"dataset": range(64), "batch_size": 8, **declared})
        return trained(ModelSaver(), dataflow=loader(1), steps_per_epoch=1)

    run(data_version=1)
    for change in ({"data_version": 2}, {"dataset": range(65)}, {"batch_size": 16}):
        with pytest.raises(ValueError, match=TRAINING):
            run(**change)


def test_after_an_upgrade_the_step_is_recorded_afresh(monkeypatch):
    from flowtrain.rundir.record.provenance import packages

    trained(ModelSaver(), max_epoch=1)
    monkeypatch.setitem(packages(), "optax", "99")
    with pytest.raises(ValueError, match=TRAINING):
        trained(ModelSaver(), dataflow=flow(seed=1))
    trained(ModelSaver(), model=linear(optimizer=optax.sgd(0.2)))
    assert "cannot be compared, since the version of optax has changed" in log()
    with pytest.raises(ValueError, match=STEP):
        trained(ModelSaver(), max_epoch=3)


@pytest.mark.slow
def test_a_run_resumes_on_the_other_line_of_jax():
    other = os.environ.get("FLOWTRAIN_OTHER_PYTHON")
    if not other:
        pytest.skip("set FLOWTRAIN_OTHER_PYTHON to a Python with the other version of JAX")
    script = write_script("""
        from flowtrain.callbacks import ModelSaver
        trained(ModelSaver(), validation(), model=Mlp(dropout=0), max_epoch=2)
    """)
    trained(ModelSaver(), validation(), model=Mlp(dropout=0), max_epoch=1)
    subprocess.run([other, script], env=environment(), check=True)
    run = trained(ModelSaver(), validation(), model=Mlp(dropout=0), max_epoch=3)
    assert log().count("cannot be compared") == 2
    assert_close(run.params, trained(model=Mlp(dropout=0), max_epoch=3, log_dir="whole").params)


def test_a_refusal_reaches_the_phone(server):
    trained(ModelSaver(), model=linear(optimizer=injected(0.1)))
    with pytest.raises(ValueError, match="another experiment"):
        trained(ModelSaver(), SendStat(server.url, "loss"), model=linear(optimizer=injected(10.0)))
    assert "learning_rate was 0.1 and is now 10" in server.posted("crashed")[0]["text"]


def test_anyway_goes_on_with_the_change_and_records_it():
    def run(rate, epochs, **options):
        model = linear(optimizer=optax.sgd(rate))
        return trained(ModelSaver(), model=model, max_epoch=epochs, **options)

    first = run(0.1, 1)
    changed = run(0.5, 2, resume="anyway")
    branch = run(0.5, 2, session_init=Branch("run/checkpoints/step-4"), log_dir="branch")
    assert_identical(changed.params, branch.params)
    assert history(changed, "loss")[:4] == history(first, "loss")
    assert run(0.5, 3).global_step == 12
    with pytest.raises(ValueError, match=STEP):
        run(0.1, 4)


def test_two_validation_sets_may_not_swap_their_names():
    def run(*prefixes):
        runners = [runner(flow(seed=i), prefix=name) for i, name in enumerate(prefixes)]
        return trained(ModelSaver(), *runners)

    run("dev", "test")
    with pytest.raises(
        ValueError, match=r"InferenceRunner\(test\) has.*InferenceRunner\(dev\) has"
    ):
        run("test", "dev")


def test_a_changed_config_may_still_evaluate_the_folders_weights():
    run = trained(ModelSaver(), validation())
    other = trainer(ModelSaver(), validation(40), model=linear(optimizer=optax.sgd(9.0)))
    data = arrays(40, seed=9)
    losses = numpy_loss(data["x"] @ run.params["w"], data["label"])
    assert_close(other.evaluate()["validation_loss"], losses.mean())
    with pytest.raises(ValueError, match=VALIDATION):
        other.train()


@pytest.mark.parametrize("how", ["anyway", "elsewhere"])
def test_scores_from_other_validation_data_start_afresh(how):
    def run(ds, epochs, **options):
        watchers = [
            MinSaver("validation_loss"),
            EarlyStopping("validation_loss", 2),
            StatMonitorParamSetter("learning_rate", "validation_loss", lambda x: x / 2, 0, 2),
        ]
        options |= {"model": linear(optimizer=injected(0.1)), "max_epoch": epochs}
        return trained(ModelSaver(), runner(ds), *watchers, **options)

    easy = run(flow(), 2)
    hard = data(64, 0, False, lambda point: {**point, "x": 30 * point["x"]})
    options = {"session_init": SaverRestore("run"), "log_dir": "new"}
    later = run(hard, 5, **({"resume": "anyway"} if how == "anyway" else options))
    scores = history(later, "validation_loss")
    assert len(scores) == 3
    assert min(scores) > max(history(easy, "validation_loss"))
    assert later.hyperparams["learning_rate"] == pytest.approx(0.1)
    assert later.monitors.peek_best("validation_loss") == min(scores)
    (best,) = later.log_dir.glob("min-*/step-*/checkpoint.json")
    assert json.loads(best.read_text())["best"]["value"] == min(scores)
    assert list(Path("run").rglob("min-validation_loss/step-8"))


def test_the_path_that_session_init_names_is_part_of_the_experiment():
    for name in "ab":
        np.savez(name, **first_weights())

    def run(init, epochs=2, **options):
        return trained(ModelSaver(), session_init=init, max_epoch=epochs, **options)

    run(ParamRestore("a.npz"), 1)
    shutil.copytree("run", "copy")
    for init in (ParamRestore("b.npz"), SaverRestore("copy"), Branch("copy"), None):
        with pytest.raises(ValueError, match=r"(did not begin|began) with.*anyway"):
            run(init)
    assert run(None, resume="anyway").global_step == 8
    assert run(None, 3).global_step == 12
    run(SaverRestore("copy"), log_dir="moved")
    assert run(None, 3, log_dir="moved").global_step == 12
