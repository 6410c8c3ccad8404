"""The same answer on any mesh, and state that stays in its shards."""

import itertools
import os
import re
from pathlib import Path

import flax.linen as nn
import jax
import optax
import pytest
from flax import nnx
from jax.sharding import PartitionSpec as P

from flowtrain import ParamRestore, Predictor, ShardedTrainer, SyncMultiDeviceTrainer
from flowtrain.callbacks import ModelSaver
from tests.helpers import (
    Mlp,
    arrays,
    assert_close,
    config,
    first_weights,
    flow,
    history,
    linear,
    trained,
    validation,
)

RULES = [
    ("hidden/kernel", P("fsdp", "tensor")),
    ("head/kernel", P("tensor", None)),
    ("norm", P("tensor")),
]
MESHES = {
    "one": {"devices": 1},
    "data": {"devices": 4},
    "fsdp": {"devices": 4, "fsdp": 4},
    "2x2": {"devices": 4, "fsdp": 2, "tensor": 2, "rules": RULES},
}


def sharded(*callbacks, mesh, **options):
    return ShardedTrainer(config(*callbacks, **options), **mesh)


def specs(tree):
    return jax.tree.map(lambda array: array.sharding.spec, tree)


@pytest.mark.parametrize("kind", ["linen", "nnx"])
@pytest.mark.slow
def test_every_mesh_gives_the_same_weights_with_dropout_and_batchnorm(kind):
    runs = [
        sharded(validation(), mesh=mesh, model=Mlp(kind), log_dir=name)
        for name, mesh in MESHES.items()
    ]
    for run in runs:
        run.train()
        assert_close(run.state, runs[0].state)
        assert_close(history(run, "validation_loss"), history(runs[0], "validation_loss"))
    assert specs(runs[2].state.params)["hidden"]["kernel"] == P(None, "fsdp")
    assert specs(runs[3].state.params)["hidden"]["kernel"] == P("fsdp", "tensor")
    assert specs(runs[3].state.opt_state[0].mu) == specs(runs[3].state.params)
    log = Path("fsdp/log.log").read_text()
    assert re.search(r"hidden/kernel .*\[None, 'fsdp'\]", log)
    assert "(data=1, fsdp=4, tensor=1)" in log
    assert "Each device holds 468 bytes of the state's 972 bytes" in log


class Plain(Mlp):
    def build(self, rngs):
        return nn.Sequential([nn.Dense(8), nn.tanh, nn.Dense(3)])

    def forward(self, net, batch, ctx):
        return {"logits": net(batch["x"])}


@pytest.mark.slow
def test_without_them_the_pmap_trainer_agrees_and_checkpoints_move_freely():
    options = {"model": Plain(), "dataflow": flow(80, shuffle=True), "ema_decay": 0.9}
    whole = trained(max_epoch=5, log_dir="whole", devices=4, **options)
    for epochs, mesh in enumerate(
        [{"fsdp": 4}, None, {"devices": 2, "tensor": 2}, {"devices": 1}, None], 1
    ):
        settings = config(ModelSaver(), max_epoch=epochs, **options)
        run = ShardedTrainer(settings, **mesh) if mesh else SyncMultiDeviceTrainer(settings, 2)
        assert run.global_step == 5 * (epochs - 1)
        run.train()
    assert_close(run.state, whole.state)
    assert_close(history(run, "loss"), history(whole, "loss"))


@pytest.mark.parametrize("kind", ["linen", "nnx"])
def test_flaxs_annotations_are_honoured_unless_a_rule_matches(kind):
    class Annotated(Plain):
        def build(self, rngs):
            start = nn.initializers.lecun_normal()
            if kind == "linen":
                start = nn.with_partitioning(start, ("embed", "model"))
                return nn.Sequential(
                    [nn.Dense(8, kernel_init=start), nn.Dense(4, kernel_init=start)]
                )
            start = nnx.with_partitioning(start, ("embed", "model"))
            return nnx.Sequential(
                *(nnx.Linear(*n, kernel_init=start, rngs=rngs) for n in ((4, 8), (8, 4)))
            )

        def forward(self, net, batch, ctx):
            return {"logits": net(batch["x"])}

    mesh = {"devices": 4, "fsdp": 2, "tensor": 2, "rules": [("1/kernel", P("tensor"))]}
    with pytest.raises(ValueError, match=r"0/kernel.*no axis 'embed'.*axis_names="):
        sharded(mesh=mesh, model=Annotated()).train()
    run = sharded(mesh={**mesh, "axis_names": {"embed": None, "model": "fsdp"}}, model=Annotated())
    run.train()
    assert [spec for spec in jax.tree.leaves(specs(run.state.params)) if spec] == [
        P(None, "fsdp"),
        P("tensor"),
    ]
    assert_close(run.params, trained(model=Annotated(), log_dir="plain", devices=2).params)


def test_a_model_may_constrain_its_activations_and_use_the_batch_axis():
    def forward(params, batch, ctx):
        x = jax.lax.with_sharding_constraint(batch["x"], P("data", "tensor"))
        return {"logits": (x - jax.lax.pmean(x.mean(0), "batch")) @ params["w"]}

    run = sharded(mesh={"devices": 4, "tensor": 2}, model=linear(forward=forward))
    run.train()
    x = arrays(6)["x"]
    assert_close(run.predict({"x": x})["logits"], (x - x.mean(0)) @ run.params["w"])


BAD = {
    "rule pattern 'body' matches nothing.*hidden/kernel": {"rules": [("body", P())]},
    r"'head/kernel', float32\[8, 3\].*3 does not divide into 2": {
        "tensor": 2,
        "rules": [("head/k", P(None, "tensor"))],
    },
    "'head/bias'.*one entry a dimension": {"rules": [("head", P(None, "tensor"))]},
    "does not divide the 8 devices": {"fsdp": 3},
    "PartitionSpec": {"rules": [("head", "fsdp")]},
}


@pytest.mark.parametrize("message", BAD)
def test_a_bad_layout_is_an_error_that_names_the_parameter(message):
    with pytest.raises((ValueError, TypeError), match=message):
        sharded(mesh=BAD[message], model=Mlp()).train()


@pytest.mark.parametrize("kind", ["linen", "nnx"])
@pytest.mark.slow
def test_under_fsdp_each_device_holds_an_eighth_when_made_trained_and_restored(kind):
    """FLOWTRAIN_WIDTH=4096 makes this a model of 100 million parameters."""
    width = int(os.environ.get("FLOWTRAIN_WIDTH", 256))
    sizes = [4, *[width] * 7, 3]

    class Wide(Plain):
        def build(self, rngs):
            if kind == "linen":
                return nn.Sequential([nn.Dense(size) for size in sizes[1:]])
            return nnx.Sequential(
                *(nnx.Linear(*pair, rngs=rngs) for pair in itertools.pairwise(sizes))
            )

    def check(run):
        state = jax.tree.leaves(run.state)
        held = [sum(a.addressable_shards[i].data.nbytes for a in state) for i in range(8)]
        share = max(held) / sum(array.nbytes for array in state)
        print(
            f"{sum(p.size for p in jax.tree.leaves(run.state.params))} weights: {8 * share:.4f}/8"
        )
        assert share <= 1.1 / 8
        assert not [
            a for a in jax.live_arrays() if a.addressable_shards[0].data.shape == (width, width)
        ]

    for epochs in (1, 2):
        model = Wide(optimizer=optax.adam(1e-5))
        run = sharded(
            ModelSaver(1), mesh={"fsdp": 8}, model=model, steps_per_epoch=1, max_epoch=epochs
        )
        check(run)
        run.train()
        check(run)


@pytest.mark.parametrize("count", [1, 8])
def test_a_predictor_runs_a_model_that_has_constraints(count):
    def forward(params, batch, ctx):
        return jax.lax.with_sharding_constraint(batch["x"] @ params["w"], P(("data", "fsdp")))

    weights, batch = first_weights(), arrays(count)
    predictor = Predictor(linear(forward=forward), ParamRestore(weights))
    assert_close(predictor(batch), batch["x"] @ weights["w"])
