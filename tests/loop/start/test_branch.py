"""A new run from another's checkpoint, with changes that a resume refuses."""

import contextlib
import json
import shutil
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

from flowtrain import Branch, FunctionalModel, ShardedTrainer, StopTraining
from flowtrain.callbacks import EarlyStopping, ModelSaver, PeriodicTrigger, StepCallback, Unfreeze
from flowtrain.dataflow import BatchData, DataFromArrays, DataFromGenerator, MapData
from tests.helpers import (
    ROOT,
    Mlp,
    Terminate,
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
    stats_rows,
    trained,
    trainer,
    validation,
)
from tests.learner.test_unfreezing import LAYERS, stack
from tests.model.carrying import Carrying

BATCHES = [*flow()] * 3
COOLDOWN = optax.linear_schedule(0.05, 0, 6, transition_begin=6)


def parent(*callbacks, **options):
    return trained(ModelSaver(), *callbacks, **{"log_dir": "parent", "max_steps": 6, **options})


def branch(*callbacks, **options):
    return trained(*callbacks, **{"session_init": Branch("parent"), "max_epoch": 3, **options})


def save_at(step):
    return PeriodicTrigger(
        hooks(trigger=lambda self: self.trainer.request_save()), every_k_steps=step
    )


@jax.jit
@jax.grad
def gradient(params, batch):
    return classify(linear_forward(params, batch, None), batch, None)["loss"].mean()


def by_hand(optimizer_at):
    """Twelve steps. `optimizer_at(step, gradient)` returns the update."""
    params = first_weights()
    for step, batch in enumerate(BATCHES):
        params = {"w": params["w"] + optimizer_at(step, gradient(params, batch)["w"])}
    return params


def adam(rate, clip=lambda step: np.inf, begins=0):
    moments = [0, 0]

    def update(step, grad):
        grad, age = grad * min(1, clip(step) / np.linalg.norm(grad)), step + 1 - begins
        moments[:] = 0.9 * moments[0] + 0.1 * grad, 0.999 * moments[1] + 0.001 * grad**2
        mean, square = moments[0] / (1 - 0.9**age), moments[1] / (1 - 0.999**age)
        return -rate(step) * mean / (np.sqrt(square) + 1e-8)

    return update


@pytest.mark.parametrize(
    ("first", "second"),
    [
        (optax.adam(0.05), injected(COOLDOWN, optax.adam)),
        (injected(0.05, optax.adam), optax.adam(COOLDOWN)),
    ],
)
def test_a_cooldown_with_added_clipping(first, second):
    parent(model=linear(optimizer=first))
    run = branch(model=linear(optimizer=optax.chain(optax.clip_by_global_norm(0.1), second)))
    assert_close(run.params, by_hand(adam(COOLDOWN, lambda step: 0.1 if step >= 6 else np.inf)))
    assert [step for step, _ in run.monitors.get_history("loss")] == [*range(7, 13)]


def test_another_optimizer_starts_afresh_and_its_schedule_does_not():
    parent(model=linear(optimizer=optax.sgd(0.1)))
    run = branch(model=linear(optimizer=optax.adam(COOLDOWN)))
    later = adam(COOLDOWN, begins=6)
    assert_close(run.params, by_hand(lambda step, g: later(step, g) if step >= 6 else -0.1 * g))
    afresh = ["opt_state/0/count", "opt_state/0/mu/w", "opt_state/0/nu/w"]
    assert run.config.session_init.report.afresh == afresh
    assert "Afresh: 0/count, 0/mu/w, 0/nu/w" in Path("run/log.log").read_text()


@pytest.mark.parametrize("model", [Mlp(), Mlp("nnx"), Carrying()])
def test_with_no_change_it_equals_the_unbroken_run(model):
    options = {"model": model, "dataflow": flow(shuffle=True), "ema_decay": 0.9, "devices": 2}
    whole = parent(save_at(6), max_steps=None, **options)
    run = branch(session_init=Branch("parent/checkpoints/step-6"), max_epoch=2, **options)
    assert_identical(run.state, whole.state)
    assert not run.config.session_init.report.afresh


@pytest.mark.slow
def test_it_keeps_the_weights_and_moments_of_what_the_parent_had_unfrozen():
    model = stack(injected(COOLDOWN, optax.adam), a=jnp.bfloat16(LAYERS["a"]))
    options = {"model": model, "freeze": "a", "ema_decay": 0.9, "precision": "bf16"}
    whole = parent(Unfreeze("a", 1), save_at(6), max_steps=None, max_epoch=3, **options)
    options["session_init"] = init = Branch("parent/checkpoints/step-6")
    assert_identical(branch(Unfreeze("a", 1), **options).state, whole.state)
    assert not init.report.afresh
    assert_close(branch(log_dir="thawed", **{**options, "freeze": ()}).params, whole.params)
    assert branch(log_dir="frozen", **options).frozen == {"a"}
    assert "WARNING The parent had unfrozen a," in Path("frozen/log.log").read_text()


def test_it_may_unfreeze_as_the_callback_does():
    model = stack(optax.adam(0.02))
    whole = parent(Unfreeze("a", 1), model=model, freeze="a", max_steps=None, max_epoch=3)
    run = branch(model=model, session_init=Branch("parent/checkpoints/step-4"))
    assert_close(run.params, whole.params)


def test_groups_that_are_split_off_keep_their_moments():
    whole = parent(model=stack(optax.adam(0.02)), max_steps=None, max_epoch=3)
    groups = stack({"a": optax.adam(0.02), "b|c": optax.adam(0.02)})
    run = branch(model=groups, session_init=Branch("parent/checkpoints/step-4"))
    assert_close(run.params, whole.params)


def test_a_schedule_counts_steps_once_it_is_outside_multi_steps():
    parent(model=linear(optimizer=optax.MultiSteps(injected(0.05), 2)))
    run = branch(model=linear(optimizer=injected(COOLDOWN)))
    assert_close(np.array(history(run, "learning_rate")), COOLDOWN(np.arange(6, 12)))
    assert run.state.opt_state.count == 12


@pytest.mark.slow
def test_what_no_longer_fits_is_reported():
    first = parent(model=Mlp())
    init = Branch("parent")
    run = ShardedTrainer(config(model=Mlp(width=6), session_init=init), 2, fsdp=2)
    assert_identical(run.params["head"]["bias"], first.params["head"]["bias"])
    run.train()
    assert {"params/head/bias", "opt_state/0/mu/head/bias"} < set(init.report.kept)
    assert {"params/head/kernel", "opt_state/0/mu/head/kernel"} < set(init.report.afresh)
    assert "WARNING Kept 1 of 5 arrays of the parameters" in Path("run/log.log").read_text()


def test_parameters_may_be_named_as_an_optimizers_fields_are():
    def model(optimizer):
        params = {"mu": first_weights(), "w": np.ones(3, np.float32), "count": 0.5, "b1": 0.1}

        def forward(p, batch, ctx):
            return {"logits": (batch["x"] @ p["mu"]["w"] * p["count"] + p["b1"]) * p["w"]}

        return FunctionalModel(params, forward, classify, optimizer)

    parent(model=model(injected(0.05, optax.adam)))
    run = branch(model=model(optax.chain(optax.clip(1e9), optax.adam(0.05))))
    assert_close(
        run.params, trained(model=model(optax.adam(0.05)), max_epoch=3, log_dir="w").params
    )


@pytest.mark.parametrize(("rate", "expected"), [(0.1, 0.025), (0.3, 0.3)])
def test_a_rate_that_was_set_stays_unless_the_script_has_another(rate, expected):
    setter = hooks(
        trigger=lambda self: self.trainer.hyperparams.__setitem__("learning_rate", 0.025)
    )
    parent(setter, model=linear(optimizer=injected(0.1)))
    run = branch(model=linear(optimizer=injected(rate)))
    assert history(run, "learning_rate") == pytest.approx([expected] * 6)


class Ids(StepCallback):
    def __init__(self):
        self.seen, self.epoch_ends = [], []

    def inside_step(self, step):
        return step.batch["id"]

    def after_step(self, global_step, result):
        self.seen += result.tolist()

    def trigger(self):
        self.epoch_ends.append(len(self.seen))


def shuffled(size, seed=0):
    return flow(batch=size, seed=seed, shuffle=True)


def filtered(size, seed=0):
    examples = DataFromArrays(arrays(80, seed), shuffle=True)
    return BatchData(MapData(examples, lambda x: x if x["id"] < 64 else None), size)


def streamed(size, seed=0):
    return BatchData(DataFromGenerator(lambda: iter(DataFromArrays(arrays(64, seed))), 64), size)


@pytest.mark.parametrize("make", [shuffled, filtered, streamed])
def test_the_data_goes_on_only_if_it_is_the_same(make):
    trained(whole := Ids(), dataflow=make(16), max_epoch=3, log_dir="whole")
    parent(dataflow=make(16))
    for size in (8, 32) if make is shuffled else (8, 16):
        branch(ids := Ids(), dataflow=make(size), log_dir=f"same-{size}")
        assert (ids.seen, ids.epoch_ends) == (whole.seen[96:], [32, 96])
    run = branch(ids := Ids(), dataflow=make(8, seed=1))
    assert (ids.seen, ids.epoch_ends) == (whole.seen[:128], [64, 128])
    assert run.config.session_init.report.afresh == ["data_position"]


def test_an_epoch_may_end_in_the_middle_of_a_pass():
    trained(whole := Ids(), dataflow=shuffled(16), max_epoch=4, log_dir="whole")
    parent(dataflow=shuffled(16), steps_per_epoch=5, max_steps=5, log_dir="first")
    parent(dataflow=shuffled(16), session_init=Branch("first"), max_steps=None)
    branch(ids := Ids(), dataflow=shuffled(8))
    assert ids.seen == whole.seen[144:208]


def test_another_seed_shuffles_anew():
    parent(dataflow=shuffled(16), max_steps=4)
    branch(ids := Ids(), dataflow=shuffled(16), seed=1)
    trained(fresh := Ids(), dataflow=shuffled(16), seed=1, log_dir="fresh")
    assert ids.seen == fresh.seen


def test_data_without_a_length_runs_to_max_steps():
    def endless():
        while True:
            yield from flow()

    options = {"dataflow": DataFromGenerator(endless), "max_epoch": None}
    parent(**options)
    whole = trained(max_steps=9, log_dir="whole", **options)
    assert_close(branch(max_steps=9, **options).params, whole.params)


def test_it_is_a_new_run_that_records_and_outlives_its_parent():
    def stop(self):
        raise StopTraining

    calls = []
    noting = hooks(
        on_event=lambda self, event: calls.append(event.kind),
        before_epoch=lambda self: calls.append(self.epoch_num),
    )

    def run(*callbacks, **options):
        listed = ModelSaver(), validation(), EarlyStopping("validation_loss", 5)
        return branch(*listed, *callbacks, dataflow=flow(batch=8), seed=3, **options)

    parent(PeriodicTrigger(hooks(trigger=stop), every_k_steps=5))
    whole = run(noting, log_dir="whole")
    assert calls == ["branch", 2, 3]
    with contextlib.suppress(SystemExit):
        run(Terminate(7))
    shutil.rmtree("parent")
    assert_identical(run(Terminate(99)).state, whole.state)
    assert stats_rows() == stats_rows("whole")
    saved = json.loads(
        Path(f"run/checkpoints/step-{whole.global_step}/checkpoint.json").read_text()
    )
    path = str(Path("parent/checkpoints/step-5").absolute())
    assert saved["run"]["origin"]["dict"][:2] == ["parent", {"dict": ["path", path, "step", 5]}]


@pytest.mark.parametrize("version", [1, 3])
def test_an_older_formats_run_can_be_a_parent(version):
    name = "nnx" if version == 1 else "long_history"
    shutil.unpack_archive(ROOT / f"tests/checkpoint/format-{version}-runs.tar.gz", filter="data")
    options = {"model": Mlp("nnx"), "devices": 2, "seed": 7} if version == 1 else {}
    options["per_device"] = True  # as they were recorded
    run = branch(session_init=Branch(f"{name}/run"), dataflow=flow(shuffle=True), **options)
    expected = json.loads(Path(name, "ending.json").read_text())["state"]
    for path, array in jax.tree.leaves_with_path(run.state):
        np.testing.assert_allclose(array, expected[jax.tree_util.keystr(path)], atol=1e-5)


def test_the_oldest_formats_data_is_known_by_its_length():
    shutil.unpack_archive(ROOT / "tests/checkpoint" / "format-1-runs.tar.gz", filter="data")
    init = Branch("fp16/run")
    branch(ids := Ids(), session_init=init, dataflow=flow(96), max_epoch=2)
    assert ids.seen == [*range(96)]
    branch(session_init=init, dataflow=flow(batch=8), log_dir="same")
    assert "data_position" in init.report.kept
    assert "too old to show" in Path("same/log.log").read_text()


def test_mistakes():
    parent()
    with pytest.raises(ValueError, match="give it another log_dir"):
        branch(log_dir="parent")
    with pytest.raises(ValueError, match="log_dir of its own"):
        branch(log_dir="parent", resume=False)
    with pytest.raises(ValueError, match=r"nothing to train.*max_steps=5.*parent's beginning"):
        branch(max_steps=5)
    with pytest.raises(ValueError, match=r"No parameter of .* ParamRestore"):
        branch(model=Mlp())
    wider = FunctionalModel({**first_weights(), "new": 0.0}, linear_forward, classify, optax.sgd(1))
    with pytest.raises(ValueError, match="lacks the frozen new"):
        branch(model=wider, freeze="new")
    with pytest.raises(ValueError, match=r"batch size was 16.*Branch"):
        trainer(log_dir="parent", dataflow=flow(batch=8)).train()
