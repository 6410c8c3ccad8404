"""`Predictor.export`: the file gives the predictor's outputs, with JAX alone."""

from pathlib import Path
from typing import NamedTuple

import flax.linen as nn
import flax.struct
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import PartitionSpec

from flowtrain import FunctionalModel, ParamRestore, PerExample, Predictor
from flowtrain.callbacks import ModelSaver
from tests.helpers import Mlp, arrays, assert_close, first_weights, python, trained

X, W = arrays(8)["x"], first_weights()["w"]


def loaded(path="model.jax"):
    return jax.export.deserialize(bytearray(Path(path).read_bytes()))


def predictor(forward):
    model = FunctionalModel(first_weights(), forward, None, None)
    return Predictor(model, ParamRestore(first_weights()), devices=2)


class Synced(nn.Module):
    @nn.compact
    def __call__(self, x, training):
        norm = nn.BatchNorm(use_running_average=not training, axis_name="batch", momentum=0.5)
        return nn.Dense(3)(norm(x))


class Counting(Mlp):
    def build(self, rngs):
        return Synced()

    def init_extra(self, params, batch):
        return {"count": jnp.zeros(()), "rows": PerExample(jnp.ones((batch["x"].shape[0], 3)))}

    def forward(self, net, batch, ctx):
        logits = super().forward(net, batch, ctx)["logits"] * ctx.extra["rows"]
        return {"logits": logits, "shifted": logits + ctx.extra["count"]}

    def update_extra(self, extra, step):
        return {**extra, "count": extra["count"] + 1}


def test_trained_models_run_in_a_process_without_flowtrain():
    expected = {}
    for name, model in [("linen", Counting()), ("nnx", Mlp("nnx"))]:
        trained(ModelSaver(), model=model, max_epoch=1, log_dir=name, ema_decay=0.5)
        predict = Predictor(model, ParamRestore(name), devices=4)
        predict.export(f"out/{name}.jax", {"x": X, "text": np.array(["a"] * 8)})
        expected |= {f"{name} {key}": value for key, value in predict({"x": X}).items()}
    np.testing.assert_allclose(expected["linen shifted"], expected["linen logits"] + 4)
    np.savez("expected.npz", x=X, **expected)
    code = """
import sys, jax, numpy as np
saved = dict(np.load("expected.npz"))
x = saved.pop("x")
for key, wanted in saved.items():
    name, output = key.split()
    model = jax.export.deserialize(bytearray(open(f"out/{name}.jax", "rb").read()))
    assert model.platforms == ("cpu", "cuda", "tpu")
    for size in (1, 7):
        np.testing.assert_allclose(model.call({"x": x[:size]})[output], wanted[:size], atol=1e-6)
assert not {"flowtrain", "flax"} & sys.modules.keys()
"""
    python("-c", code, JAX_NUM_CPU_DEVICES="1")


class Pair(NamedTuple):
    z: np.ndarray
    a: np.ndarray


@flax.struct.dataclass
class Answer:
    top: jax.Array


def test_containers_become_plain_and_wide_numbers_are_taken():
    ids = np.arange(8) % 4
    predictor(lambda p, b, ctx: Pair(b.z @ p["w"], Answer(p["w"][b.a]))).export("a", Pair(X, ids))
    found = loaded("a").call({"z": X[:3].astype(float), "a": ids[:3]})
    assert_close(found, {"z": X[:3] @ W, "a": {"top": W[ids[:3]]}})
    predictor(lambda p, b, ctx: b[1] @ p["w"]).export("b", (list("abcdefgh"), X))
    assert_close(loaded("b").call((None, X[:5])), X[:5] @ W)


def test_a_function_with_collectives_constraints_and_random_draws():
    def fn(params, x, ctx):
        y = jax.lax.with_sharding_constraint(x @ params["w"], PartitionSpec(("data", "fsdp")))
        return y - jax.lax.pmean(y.mean(0), "batch"), jax.random.normal(ctx.rng(), y.shape)

    model = FunctionalModel(first_weights(), lambda p, x, ctx: x, None, None)
    predict = Predictor(model, ParamRestore(first_weights()), fn, devices=2)
    predict.export("model.jax", X[:2], platforms="cpu")
    centred, noise = loaded().call(X)
    assert_close(centred, X @ W - (X @ W).mean(0))
    assert_close(noise, predict(X, seed=0)[1])


def test_a_model_that_needs_the_size_is_told_and_can_have_it():
    predict = predictor(lambda p, x, ctx: jnp.stack([row @ p["w"] for row in x]))
    with pytest.raises(ValueError, match="any_batch_size=False"):
        predict.export("model.jax", X)
    assert not list(Path().iterdir())
    predict.export("model.jax", X, any_batch_size=False)
    assert_close(loaded().call(X), X @ W)


def test_mistakes_name_their_fix():
    predict = predictor(lambda p, x, ctx: x @ p["w"])
    with pytest.raises(ValueError, match="does not write ONNX"):
        predict.export("model.onnx", X)
    with pytest.raises(ValueError, match="cpu, cuda, rocm, tpu"):
        predict.export("model.jax", X, platforms=["gpu"])
    with pytest.raises(TypeError, match="dot_general"):
        predict.export("model.jax", X[:, :2])
    with pytest.raises((NotImplementedError, TypeError, ValueError), match="Python callback"):
        predictor(lambda p, x, ctx: (jax.debug.print("{}", x), x)[1]).export("model.jax", X)
