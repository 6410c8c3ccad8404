"""Linen modules, NNX modules and plain pytrees: their keys, state and modes."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

from flowtrain import FunctionalModel
from flowtrain.dataflow import MapData
from tests.helpers import (
    Mlp,
    NnxNet,
    arrays,
    assert_close,
    assert_identical,
    classify,
    flow,
    history,
    trained,
)


@pytest.mark.parametrize("kind", ["linen", "nnx"])
def test_dropout_differs_by_call_device_step_and_seed_and_is_off_in_evaluation(kind):
    class Drop(nn.Module):
        @nn.compact
        def __call__(self, x, training):
            return nn.Dropout(0.5, deterministic=not training)(
                x * self.param("w", nn.initializers.ones, ())
            )

    class NnxDrop(nnx.Module):
        def __init__(self, rngs):
            self.w, self.drop = nnx.Param(jnp.ones(())), nnx.Dropout(0.5, rngs=rngs)

        def __call__(self, x, training):
            return self.drop(x * self.w)

    class Model(Mlp):
        def build(self, rngs):
            return Drop() if kind == "linen" else NnxDrop(rngs)

        def forward(self, net, batch, ctx):
            return [net(jnp.ones(22), ctx.training) for _ in range(2)]

        def loss(self, outputs, batch, ctx):
            codes = jax.lax.all_gather(jnp.stack(outputs) > 0, "batch") @ 2.0 ** jnp.arange(22)
            return {"loss": 0.0, **{str(i): code for i, code in enumerate(codes.ravel())}}

    def masks(seed):
        run = trained(model=Model(), devices=2, per_device=True, seed=seed, max_epoch=1)
        assert_close(run.predict(arrays(1)), [np.ones(22)] * 2)
        return [value for name in "0123" for value in history(run, name)]

    first = masks(0)
    assert len({*first, *masks(1)}) == 2 * 4 * 4
    assert masks(0) == first


def test_each_call_threads_batchnorm_state_and_the_batch_axis_is_bound():
    class Model(Mlp):
        def build(self, rngs):
            return nn.BatchNorm(momentum=0.5, axis_name="batch")

        def forward(self, net, batch, ctx):
            net(batch["x"], use_running_average=not ctx.training)
            return {"logits": net(batch["x"] + 1, use_running_average=not ctx.training)}

    run = trained(model=Model(), dataflow=flow(16), max_epoch=1, devices=4)
    mean = arrays(16)["x"].mean(0)
    assert_close(run.state.model_state["batch_stats"]["mean"], 0.25 * mean + 0.5 * (mean + 1))
    assert run.predict(arrays(5))["logits"].shape == (5, 4)


def test_an_nnx_module_of_the_users_is_untouched_and_a_frozen_batchnorm_stays_frozen():
    net = NnxNet(0.1, 8, nnx.Rngs(0))
    net.norm.use_running_average = True
    net.norm.mean[...] = jnp.linspace(0.1, 0.9, 8)
    before = jax.tree.map(np.array, nnx.to_pure_dict(nnx.state(net, nnx.Param)))

    class Model(Mlp):
        def build(self, rngs):
            return net

    run = trained(model=Model("nnx"), dataflow=flow(60, 12), devices=3)
    assert_identical(nnx.to_pure_dict(nnx.state(net, nnx.Param)), before)
    assert_identical(run.state.model_state["norm"]["mean"], net.norm.mean[...])
    assert not np.allclose(run.params["head"]["kernel"], before["head"]["kernel"])


def test_rnns_and_sown_values_work():
    class Net(nn.Module):
        @nn.compact
        def __call__(self, x):
            hidden = nn.RNN(nn.GRUCell(3))(x[..., None])[:, -1]
            self.sow("losses", "size", (hidden**2).mean())
            return hidden

    class Model(Mlp):
        def build(self, rngs):
            return Net()

        def forward(self, net, batch, ctx):
            return {"logits": net(batch["x"]), "sown": net.variables["losses"]["size"]}

        def loss(self, outputs, batch, ctx):
            (size,) = outputs["sown"]
            return {"loss": [classify(outputs, batch, ctx)["loss"], size]}

    one, two = (trained(model=Model(), devices=n, max_epoch=1) for n in (1, 2))
    assert_close(two.params, one.params)


def test_a_functional_model_takes_any_pytree_and_trains_only_its_floats():
    params = {
        "layers": [np.zeros((4, 3))],
        "bias": 0.0,
        "act": jnp.tanh,
        "order": np.array([2, 0, 1]),
    }

    def forward(p, batch, ctx):
        return {"logits": p["act"](batch[0] @ p["layers"][0] + p["bias"])[:, p["order"]]}

    data = MapData(flow(), lambda b: (b["x"], b["label"], ["text"] * 16), drops=False)
    model = FunctionalModel(
        params, forward, lambda o, b, c: classify(o, {"label": b[1]}, c), optax.sgd(0.5)
    )
    run = trained(model=model, dataflow=data, max_epoch=5, devices=2)
    assert history(run, "loss")[-1] < 0.8 < history(run, "loss")[0]
    assert run.params["order"] is None
    assert run.params["bias"] != 0
    assert_close(params["layers"], [np.zeros((4, 3))])  # not donated
