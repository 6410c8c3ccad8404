"""Checkpoints that Orbax and Flax wrote themselves, as a user's own loop leaves them."""

import json
import shutil
from pathlib import Path

import flax
import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
import pytest
from flax import nnx, serialization
from flax.training import checkpoints, train_state
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from safetensors.flax import load_file

from flowtrain import ParamRestore, Predictor, SmartInit, export_weights
from flowtrain.callbacks import ModelSaver
from tests.helpers import LinenNet, Mlp, NnxNet, arrays, assert_close, python, trained, trainer


class State(train_state.TrainState):
    batch_stats: dict
    key: jax.Array


def weights(value):
    return {"w": np.full((4, 3), value, np.float32)}


def save(tree, name="saved"):
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(Path(name).absolute(), tree)
    return name


def save_msgpack(tree, name="saved.msgpack"):
    Path(name).write_bytes(serialization.to_bytes(tree))
    return name


def save_steps(*steps, **options):
    options = ocp.CheckpointManagerOptions(**options)
    with ocp.CheckpointManager(Path("steps").absolute(), options=options) as manager:
        for step in steps:
            manager.save(step, args=ocp.args.StandardSave(weights(step)))


def exported(source):
    export_weights(source, "out.npz")
    with np.load("out.npz") as file:
        return dict(file)


def step_of(source):
    return exported(source)["w"][0, 0]


def perturbed(tree):
    """Unlike any initial values, the statistics too."""
    rng = np.random.default_rng(0)
    return jax.tree.map(lambda x: x + rng.uniform(size=x.shape).astype(x.dtype), tree)


@pytest.mark.parametrize("write", [save, save_msgpack])
@pytest.mark.parametrize("form", ["variables", "state", "state of variables"])
def test_a_linen_model_predicts_as_flax_does(write, form):
    net, batch = LinenNet(0.0), arrays(8)
    variables = perturbed(net.init(jax.random.key(0), batch["x"], False))
    params = variables["params"] if form == "state" else {"params": variables["params"]}
    more = {"batch_stats": variables["batch_stats"], "key": jax.random.PRNGKey(1)}
    state = State.create(apply_fn=net.apply, params=params, tx=optax.adam(0.1), **more)
    restore = SmartInit(write(variables if form == "variables" else state))
    logits = Predictor(Mlp("linen"), restore, devices=1)(batch)["logits"]
    assert_close(logits, net.apply(variables, batch["x"], False))


def test_an_nnx_model_predicts_as_flax_does():
    net, batch = NnxNet(0.5, 8, nnx.Rngs(3)), arrays(8)
    nnx.update(net, perturbed(nnx.state(net, (nnx.Param, nnx.BatchStat))))
    logits = Predictor(Mlp("nnx"), ParamRestore(save(nnx.state(net))), devices=1)(batch)["logits"]
    net.eval()
    assert_close(logits, net(batch["x"]))


@pytest.mark.parametrize("write", [save, save_msgpack])
def test_every_array_of_a_train_state_is_offered_under_its_path(write):
    params = {"Dense_0": {"kernel": jnp.full((2, 3), 1.5, jnp.bfloat16)}}
    key = (
        jax.random.key(7) if write is save else jax.random.PRNGKey(7)
    )  # msgpack takes no typed key
    state = State.create(apply_fn=None, params=params, tx=optax.adam(0.1), batch_stats={}, key=key)
    state = state.apply_gradients(grads=params)
    export_weights(write(state), "out.safetensors")
    adam = state.opt_state[0]
    expected = {
        "step": jnp.int32(1),
        "key": jnp.uint32([0, 7]),
        "params/Dense_0/kernel": state.params["Dense_0"]["kernel"],
        "opt_state/0/count": adam.count,
        "opt_state/0/mu/Dense_0/kernel": adam.mu["Dense_0"]["kernel"],
        "opt_state/0/nu/Dense_0/kernel": adam.nu["Dense_0"]["kernel"],
    }
    found = load_file("out.safetensors")
    assert {n: (x.dtype, x.tolist()) for n, x in found.items()} == {
        n: (x.dtype, x.tolist()) for n, x in expected.items()
    }


@pytest.mark.parametrize("options", [{}, {"use_ocdbt": False}, {"use_zarr3": True}])
def test_numbers_become_arrays_and_the_rest_is_left_out(options):
    tree = {"a.b": [1.5, True, np.arange(2)], "name": "mlp", "none": None, "empty": {}}
    with ocp.Checkpointer(ocp.PyTreeCheckpointHandler(**options)) as checkpointer:
        checkpointer.save(Path("saved").absolute(), tree)
    for source in (Path("saved").rename("saved [1]"), save_msgpack(tree)):
        found = {name: x.tolist() for name, x in exported(source).items()}
        assert found == {"a.b/0": 1.5, "a.b/1": True, "a.b/2": [0, 1]}


@pytest.mark.slow
def test_training_starts_from_shards_of_devices_that_are_not_there():
    w = np.arange(12, dtype=np.float32).reshape(4, 3)
    sharding = NamedSharding(Mesh(np.array(jax.devices()[4:]), "rows"), PartitionSpec("rows"))
    save({"w": jax.device_put(w, sharding)}, "step-5")  # which is also how flowtrain names its own
    assert_close(trainer(devices=2, session_init=SmartInit("step-5")).params, {"w": w})
    python("-m", "flowtrain", "export", "step-5", "out.npz")  # with two devices in all
    with np.load("out.npz") as file:
        assert file["w"].tolist() == w.tolist()


@pytest.mark.parametrize("options", [{}, {"step_prefix": "run2", "step_format_fixed_length": 4}])
def test_a_managers_folder_gives_its_newest_step(options):
    save_steps(9, 10, **options)
    older = "steps/run2_0009" if options else "steps/9"
    assert [step_of(source) for source in ("steps", older, f"{older}/default")] == [10, 9, 9]
    assert step_of([older, "steps"]) == 9.5


def test_several_pytree_items_get_their_names_and_others_are_left_out():
    others = {"config": ocp.args.JsonSave({"lr": 1}), "rng": ocp.args.ArraySave(np.ones(2))}
    model, ema = ocp.args.StandardSave(weights(1)), ocp.args.PyTreeSave(weights(2))
    with ocp.CheckpointManager(Path("steps").absolute()) as manager:
        manager.save(0, args=ocp.args.Composite(**others))
        manager.save(1, args=ocp.args.Composite(model=model, **others))
        manager.save(2, args=ocp.args.Composite(model=model, ema=ema, **others))
    assert_close(exported("steps/1"), weights(1))
    assert_close(exported("steps"), {"model/w": weights(1)["w"], "ema/w": weights(2)["w"]})
    with pytest.raises(ValueError, match="none was saved as a pytree"):
        exported("steps/0")
    shutil.rmtree("steps/2/ema")
    with pytest.raises(ValueError, match="ema: it is incomplete"):
        exported("steps")


@pytest.mark.parametrize("with_orbax", [True, False])
def test_flaxs_own_checkpoints(with_orbax):
    with flax.config.temp_flip_flag("use_orbax_checkpointing", with_orbax):
        for step in (9, 10):
            checkpoints.save_checkpoint(Path("old").absolute(), weights(step), step, keep=2)
    assert Path("old/checkpoint_9").is_dir() == with_orbax
    assert [step_of("old"), step_of("old/checkpoint_9")] == [10, 9]
    save(weights(0), "old/best_3")
    with pytest.raises(ValueError, match=r"several series.*best_<step>.*checkpoint_<step>"):
        exported("old")


def test_unfinished_steps_are_passed_over_or_refused():
    save_steps(1, 2, 3)
    Path("steps/4").mkdir()
    renamed = Path("steps/3").rename("steps/3.orbax-checkpoint-tmp")
    record = Path("steps/2/_CHECKPOINT_METADATA")  # as in a bucket, where nothing is renamed
    record.write_text(json.dumps(json.loads(record.read_text()) | {"commit_timestamp_nsecs": None}))
    assert step_of("steps") == 1
    for source in (renamed, "steps/2"):
        with pytest.raises(ValueError, match="has not finished writing"):
            exported(source)
    shutil.rmtree("steps/1")
    with pytest.raises(ValueError, match="finished no step"):
        exported("steps")


@pytest.mark.parametrize("use_ocdbt", [True, False])
def test_a_lost_or_short_file_is_refused_unless_it_is_not_needed(use_ocdbt):
    w = np.random.default_rng(0).normal(size=(64, 64))
    with ocp.PyTreeCheckpointer(use_ocdbt=use_ocdbt) as checkpointer:
        checkpointer.save(Path("saved").absolute(), {"w": w})
    refusals = []
    for path in [path for path in Path("saved").rglob("*") if path.is_file()]:
        data = path.read_bytes()
        for is_lost in (True, False):
            path.unlink() if is_lost else path.write_bytes(data[: len(data) // 2])
            try:
                assert exported("saved")["w"].tolist() == w.tolist(), path
            except ValueError as error:
                refusals.append(str(error))
            path.write_bytes(data)
    assert len(refusals) >= 6
    assert all("Cannot read" in text and "Copy it again" in text for text in refusals)


def test_a_damaged_or_misnamed_msgpack_file_is_refused():
    data = serialization.to_bytes(weights(1))
    for damaged in (b"", data[:-5], data + data, b"1"):
        Path("saved.msgpack").write_bytes(damaged)
        with pytest.raises(ValueError, match=r"Cannot read .*saved\.msgpack"):
            exported("saved.msgpack")
    with pytest.raises(ValueError, match=r"end its name with \.msgpack"):
        exported(save_msgpack(weights(1), "weights.flax"))
    with pytest.raises(FileNotFoundError, match=r"absent\.msgpack"):
        exported("absent.msgpack")


def test_a_run_in_the_old_loops_folder_has_its_own_checkpoints_read():
    save_steps(100)
    run = trained(ModelSaver(), log_dir="steps", session_init=SmartInit("steps/100"), max_epoch=1)
    assert_close(exported("steps"), run.params)
    assert type(SmartInit("steps")).__name__ == "SaverRestore"


def test_a_folder_without_checkpoints_is_still_taken_for_a_run():
    Path("run/1").mkdir(parents=True)
    with pytest.raises(FileNotFoundError, match="holds no checkpoint"):
        exported("run")
    with pytest.raises(FileNotFoundError, match="no run or checkpoint folder"):
        exported("run/checkpoint_3")
