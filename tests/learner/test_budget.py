"""`accumulate="auto"`, and the settings that `check` finds, against the compiler's own figures."""

import functools
import json
import re
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

from flowtrain import (
    AsyncMultiDeviceTrainer,
    FunctionalModel,
    ShardedTrainer,
    StepModel,
    SyncMultiDeviceTrainer,
)
from flowtrain.callbacks import (
    InferenceRunner,
    JSONWriter,
    ModelSaver,
    ScalarStats,
    StepCallback,
    Unfreeze,
)
from flowtrain.dataflow import BucketByLength, CacheData, MapData, PaddedBatchData
from flowtrain.learner import memory
from tests.helpers import assert_identical, config, hooks
from tests.parallel.test_processes import launch

WIDTH, LENGTH = 32, 512


def model(width=WIDTH, layers=3, reduce=lambda x: x):
    """Its activations are far larger than its batch, which has a number for each position."""
    rng = np.random.default_rng(0)
    params = {f"w{i}": rng.normal(0, 0.2, (width, width)).astype("f4") for i in range(layers)}

    def forward(params, batch, ctx):
        x = jnp.sin(batch["x"][..., None] * jnp.arange(width))
        for weights in params.values():
            x = jnp.tanh(x @ weights)
        return x.mean((1, 2))

    def loss(outputs, batch, ctx):
        return {"loss": reduce((outputs - 1) ** 2)}

    return FunctionalModel(params, forward, loss, optax.adam(1e-2))


def batches(size=12, length=LENGTH, count=2):
    rng = np.random.default_rng(1)
    return [{"x": rng.normal(size=(size, length)).astype("f4")} for _ in range(count)]


def make(*callbacks, on=lambda settings: SyncMultiDeviceTrainer(settings, 1), **options):
    defaults = {"model": model(), "dataflow": batches(), "max_epoch": 1, "steps_per_call": 1}
    return on(config(*callbacks, **{**defaults, "default_callbacks": [JSONWriter()], **options}))


def trained(*callbacks, **options):
    trainer = make(*callbacks, **options)
    trainer.train()
    return trainer


def recorded(folder="run"):
    launches = json.loads(Path(folder, "run.json").read_text())["flowtrain_launches"]
    return [launch["config"]["accumulate"] for launch in launches]


def gigabytes(size):
    """The GPU of which JAX takes so many bytes."""
    return size / 0.75e9


def need(count, **options):
    """The bytes with a count that is set by hand: XLA's for the step, and the waiting batches."""
    step = make(accumulate=count, log_dir="unused", **options)._run.learner.compiled
    used = step.traced.lower().compile().memory_analysis()
    results = used.output_size_in_bytes - used.alias_size_in_bytes
    (x,) = jax.tree.leaves(step.example[2])
    batch = np.prod(x.sharding.shard_shape(x.shape)) * 4
    waiting = 4 * batch + 3 * min(32 * batch, 2**20 + batch)
    return int(used.argument_size_in_bytes + used.temp_size_in_bytes + results + waiting)


@functools.cache
def room_for(count):
    return gigabytes(need(count) + 1000)


def two(settings):
    return SyncMultiDeviceTrainer(settings, 2)


CASES = {
    "a whole batch": (6, 1, {}),
    "two halves": (6, 2, {}),
    "examples left over": (11, 3, {}),
    "single examples": (7, 7, {}),
    "a gradient that outweighs the activations": (8, 4, {"model": model(256), "length": 48}),
    "remat and bf16": (12, 4, {"remat": True, "precision": "bf16", "ema_decay": 0.9}),
    "two devices": (20, 4, {"on": two}),
    "a batch that does not divide among them": (11, 3, {"on": two}),
    "FSDP": (16, 4, {"on": lambda settings: ShardedTrainer(settings, 2, fsdp=2)}),
    "per device": (12, 3, {"on": lambda x: SyncMultiDeviceTrainer(x, 2, per_device=True)}),
}


@pytest.mark.parametrize(
    "case",
    [x if x == "examples left over" else pytest.param(x, marks=pytest.mark.slow) for x in CASES],
)
def test_auto_takes_the_smallest_count_that_fits_and_trains_as_that_count_does(case, caplog):
    size, near, options = CASES[case]
    options = {**options}
    options["dataflow"] = batches(size, options.pop("length", LENGTH))
    needs = {count: need(count, **options) for count in range(1, size + 1)}
    limit = needs[near] + 1000
    expected = min(count for count in needs if needs[count] <= limit)
    auto = trained(accumulate="auto", device_memory=gigabytes(limit), **options)
    assert recorded() == [expected] == [near]
    assert f'accumulate="auto" takes {expected},' in Path("run/log.log").read_text()
    by_hand = trained(accumulate=expected, log_dir="by-hand", **options)
    assert_identical(auto.state, by_hand.state)


@pytest.mark.slow
def test_auto_is_right_at_every_limit_although_memory_is_not_monotone(capsys):
    options = {"model": model(256), "dataflow": batches(20, 8)}
    needs = {count: need(count, **options) for count in range(1, 21)}
    assert any(needs[count + 1] > needs[count] for count in range(1, 20))
    for limit in {size + 1000 for size in needs.values()}:
        assert make(accumulate="auto", **options).check(gigabytes(limit))
        expected = min(count for count in needs if needs[count] <= limit)
        assert f'"auto" takes {expected},' in capsys.readouterr().out


@pytest.mark.as_for_users
@pytest.mark.parametrize("steps_per_call", [1, pytest.param(2, marks=pytest.mark.slow)])
def test_few_steps_are_compiled_and_the_chosen_one_only_once(steps_per_call):
    limit, names = room_for(4) * (1, 1.3)[steps_per_call - 1], []

    def note(event, seconds, fun_name="", **_):
        if event.endswith("backend_compile_duration") and "train_step" in fun_name:
            names.append(fun_name)

    jax.monitoring.register_event_duration_secs_listener(note)
    try:
        trained(accumulate="auto", device_memory=limit, steps_per_call=steps_per_call)
    finally:
        jax.monitoring.unregister_event_duration_listener(note)
    assert [len(names)] == recorded()  # every count up to it divides the batch


def test_a_resume_and_a_replay_keep_the_count_and_other_devices_choose_again():
    options = {"accumulate": "auto", "device_memory": room_for(4)}
    trained(ModelSaver(), **options)
    roomy = {**options, "device_memory": 80}
    resumed = trained(ModelSaver(), max_epoch=2, **roomy)
    assert_identical(resumed.state, trained(accumulate=4, max_epoch=2, log_dir="by-hand").state)
    assert make(**roomy).replay(2).matches_log  # from before the first checkpoint
    assert "goes on, and accumulate" not in Path("run/log.log").read_text()
    trained(ModelSaver(), max_epoch=3, on=two, **roomy)
    trained(ModelSaver(), max_epoch=4, on=two, **options)
    assert recorded() == [4, 4, 1, 1]


def test_a_count_that_was_set_by_hand_is_not_kept():
    trained(ModelSaver())
    trained(ModelSaver(), max_epoch=2, accumulate="auto", device_memory=room_for(4))
    assert recorded() == [1, 4]


@pytest.mark.slow
def test_processes_take_the_count_that_fits_in_all():
    from tests.learner import budget_job

    limits = [
        80,
        gigabytes(need(2, on=lambda x: SyncMultiDeviceTrainer(x, 4), **budget_job.DATA) + 999),
    ]
    for status, output in zip(*launch(budget_job, limits=limits), strict=True):
        assert status == 0, output
    assert recorded() == [2]
    assert Path("weights-0").read_bytes() == Path("weights-1").read_bytes()


def test_a_limit_that_nothing_fits_is_refused_before_the_folder_is_touched():
    with pytest.raises(ValueError, match="With 12, which needs the least") as caught:
        trained(accumulate="auto", device_memory=room_for(12) * 0.99)
    assert re.search(
        r"kB  the step's activations.*101% of.*flowtrain check", str(caught.value), re.S
    )
    assert not Path("run/run.json").exists()
    with pytest.raises(ValueError, match="Even without the step"):
        trained(accumulate="auto", device_memory=1e-5)


def test_a_count_with_which_the_compiler_runs_out_does_not_fit(monkeypatch):
    compile_program, failed = jax.stages.Lowered.compile, []

    def running_out_once(lowered):
        if "train_step" in lowered.as_text()[:100] and not failed:
            failed.append(lowered)
            raise jax.errors.JaxRuntimeError("RESOURCE_EXHAUSTED: Ran out of memory in hbm.")
        return compile_program(lowered)

    monkeypatch.setattr(jax.stages.Lowered, "compile", running_out_once)
    trained(accumulate="auto")
    assert recorded() == [2]


def test_what_a_step_callback_needs_is_counted():
    class Large(StepCallback):
        def on_setup(self):
            self.size = 100_000

        def inside_step(self, step):
            return jnp.arange(self.size) * step.values["loss"].mean()

    trained(Large(), accumulate="auto", device_memory=room_for(2))
    assert recorded()[0] > 2


@pytest.mark.parametrize(
    "on",
    [
        lambda settings: SyncMultiDeviceTrainer(settings, 1),
        pytest.param(lambda x: AsyncMultiDeviceTrainer(x, 2, sync_every=3), marks=pytest.mark.slow),
    ],
    ids=["one device", "local steps"],
)
def test_room_is_left_for_what_will_be_unfrozen(on):
    options = {"freeze": "w[01]", "max_epoch": 2, "ema_decay": 0.9, "on": on}
    limit = gigabytes(need(1, **options) * 1.1)
    auto = trained(Unfreeze("w", after_epoch=1), accumulate="auto", device_memory=limit, **options)
    (count,) = recorded()
    assert count > 1
    by_hand = trained(Unfreeze("w", after_epoch=1), accumulate=count, log_dir="by-hand", **options)
    assert_identical(auto.state, by_hand.state)


def sequences():
    return [{"x": np.ones(length, "f4"), "name": "text"} for length in [8] * 12 + [LENGTH] * 12]


def buckets():
    return BucketByLength(sequences(), 12, [8, LENGTH], pad={"x": 0})


@pytest.mark.parametrize(
    "flow",
    [
        buckets,
        lambda: CacheData(buckets()),
        lambda: PaddedBatchData(sequences(), 12, {"x": [(8,), (LENGTH,)]}),
    ],
    ids=["buckets", "cached", "padded"],
)
def test_the_largest_declared_shape_decides(flow):
    ds = MapData(flow(), lambda batch: {"x": batch["x"] * 2, "name": batch["name"]})
    trained(dataflow=ds, accumulate="auto", device_memory=room_for(3))
    assert recorded() == [3]
    assert [batch["x"].shape[1] for batch in ds] == [8, LENGTH]


def test_a_larger_batch_that_nothing_declared_is_refused():
    with pytest.raises(ValueError, match=r"at most \(12, 8\), but one has \(12, 512\). Declare"):
        trained(dataflow=[*batches(length=8), *batches()], accumulate="auto")


def test_a_validation_that_does_not_fit_is_refused_and_check_finds_its_batch_size(capsys):
    def with_validation(size):
        runner = InferenceRunner(batches(size), ScalarStats("loss"))
        return make(runner, accumulate="auto", device_memory=room_for(1))

    with pytest.raises(ValueError, match="MB  validation, in batches of 1024"):
        with_validation(1024).train()
    assert not with_validation(1024).check()
    size = int(re.search(r"fits with batches of (\d+) for valid", capsys.readouterr().out)[1])
    assert with_validation(size).check()
    assert not with_validation(2 * size).check()


def test_check_gives_the_count_that_fits(capsys):
    assert not make().check(room_for(3))
    assert "It fits with accumulate=3: " in capsys.readouterr().out
    assert make(accumulate=3, device_memory=room_for(3)).check()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("options", "fix", "fixed"),
    [
        ({"model": model(layers=16), "dataflow": batches(1)}, "remat=True", {"remat": True}),
        ({"model": model(layers=16, reduce=jnp.mean)}, "remat=True", {"remat": True}),
        (
            {"model": model(512, 8), "dataflow": batches(2, 2), "on": two},
            "a ShardedTrainer's fsdp=2",
            {"on": lambda settings: ShardedTrainer(settings, 2, fsdp=2)},
        ),
    ],
    ids=["one example", "a loss that cannot be cut", "a large state"],
)
def test_check_goes_on_to_other_settings(options, fix, fixed, capsys):
    limit = gigabytes(need(1, **{**options, **fixed}) + 1000)
    if "remat" in fixed and jax.__version_info__ < (0, 11):
        pytest.skip("on a CPU, this version's compiler undoes the recomputing")
    assert not make(**options).check(limit)
    assert f"It fits with {fix}: " in capsys.readouterr().out
    assert make(**{**options, **fixed}).check(limit)


def test_check_says_so_if_there_is_no_setting(capsys):
    assert not make().check(1e-5)
    assert "No count of micro-batches fits, even with remat" in capsys.readouterr().out
    own = StepModel(
        {"w": np.ones(9, "f4")}, lambda state, batch: (state, {"loss": batch["x"].sum()})
    )
    assert not make(model=own).check(1e-5)
    assert "no setting that shrinks a StepModel's step" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("variables", "taken"),
    [
        ({}, "60.0"),
        ({"XLA_PYTHON_CLIENT_MEM_FRACTION": ".9"}, "72.0"),
        ({"XLA_CLIENT_MEM_FRACTION": "0.5"}, "40.0"),
    ],
)
def test_jax_takes_only_a_part_of_a_gpu(variables, taken, monkeypatch, capsys):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    assert make().check(80)
    assert f"of the {taken} GB that JAX takes of 80.0 GB" in capsys.readouterr().out


def test_a_real_devices_own_limit_is_taken_as_it_is():
    class Gpu:
        platform = "gpu"

        def memory_stats(self):
            return {"bytes_limit": 123}

    assert memory.limit_of(Gpu(), None).size == 123


@pytest.mark.parametrize("value", [0, -1, "80GB", True, float("nan")])
def test_device_memory_must_be_a_number_of_gigabytes(value):
    with pytest.raises(ValueError, match="device_memory must be in gigabytes"):
        make(device_memory=value)


def test_no_more_batches_wait_on_the_device_than_are_counted(monkeypatch):
    monkeypatch.setattr("flowtrain.dataflow.core.pool._GROUP_SECONDS", 60)  # as if all were quick
    shape, seen = (2, 2**17), []

    def count_batches(self, metrics):
        seen.append(sum(x.shape == shape for x in jax.live_arrays()))

    one = FunctionalModel(
        {"w": 0.0},
        lambda params, batch, ctx: params["w"] * batch["x"][:, 0],
        lambda outputs, batch, ctx: {"loss": outputs},
        optax.sgd(0.1),
    )
    trained(hooks(trigger_step=count_batches), model=one, dataflow=batches(*shape, 1) * 40)
    assert 1 <= max(seen) <= 8
