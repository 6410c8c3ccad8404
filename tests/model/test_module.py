"""`trainer.module()` gives the trained network in its library's own form."""

import equinox as eqx
import jax
import numpy as np
import optax
import pytest
from flax import nnx

from flowtrain import FunctionalModel, ParamRestore, Predictor, StepModel
from flowtrain.callbacks import ModelSaver
from tests.helpers import LinenNet, Mlp, NnxNet, arrays, assert_close, classify, trained, trainer


@pytest.mark.parametrize(("kind", "cls"), [("linen", LinenNet), ("nnx", NnxNet)])
def test_a_flax_module_predicts_as_validation_does_and_outlives_further_training(kind, cls):
    def logits(module):
        return module(batch["x"], False) if kind == "linen" else module(batch["x"])

    run, batch = trained(ModelSaver(), model=Mlp(kind), devices=2, ema_decay=0.9), arrays(5)
    module, expected = run.module(), run.predict(batch, averaged=True)["logits"]
    assert type(module) is cls
    assert_close(logits(run.module(averaged=False)), run.predict(batch)["logits"])
    restored = Predictor(Mlp(kind), ParamRestore("run"), example=batch if kind == "linen" else None)
    assert_close(logits(restored.module()), expected)
    run.config.max_epoch = 3
    run.train()
    assert_close(logits(module), expected)
    if kind == "nnx":
        module.train()
        assert (logits(module) != logits(module)).any()  # its dropout has keys
        assert nnx.state(module, nnx.BatchStat)["norm"]["mean"][...].any()


def test_an_equinox_module_keeps_its_class_and_its_functions():
    def forward(net, batch, ctx):
        return {"logits": jax.vmap(net)(batch["x"])}

    net, batch = eqx.nn.MLP(4, 3, 8, 1, key=jax.random.key(0)), arrays(5)
    run = trained(model=FunctionalModel(net, forward, classify, optax.sgd(0.1)))
    assert_close(forward(run.module(), batch, None), run.predict(batch))
    assert (run.module().layers[0].weight != net.layers[0].weight).any()


def test_a_functional_models_state_comes_with_it():
    def forward(params, batch, ctx):
        ctx.state = {"calls": ctx.state["calls"] + 1}
        return {"logits": batch["x"][:, :3] * params["w"]}

    run = trained(model=FunctionalModel({"w": 1.0}, forward, classify, optax.sgd(0), {"calls": 0}))
    assert run.module() == ({"w": 1}, {"calls": 8})


def test_what_has_no_module_says_what_to_do():
    with pytest.raises(TypeError, match=r"trainer\.state"):
        trainer(
            model=StepModel({"w": np.ones(2)}, lambda state, batch: (state, {"loss": 0.0}))
        ).module()
    with pytest.raises(TypeError, match="example=batch"):
        Predictor(Mlp("linen"), ParamRestore({"w": 1.0})).module()
