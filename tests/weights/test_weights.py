"""Restoring, predicting and exporting."""

from pathlib import Path

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import safetensors.numpy

from flowtrain import Branch, ParamRestore, Predictor, SmartInit, export_weights
from flowtrain.callbacks import ModelSaver
from flowtrain.dataflow import PrefetchData, SelectComponent
from tests.helpers import (
    Mlp,
    arrays,
    assert_close,
    assert_identical,
    first_weights,
    flow,
    linear,
    linear_forward,
    trained,
    trainer,
)


def by_hand(weights, x):
    prefix = "batch_stats/" if "batch_stats/norm/mean" in weights else ""
    hidden = (x @ weights["hidden/kernel"] - weights[f"{prefix}norm/mean"]) / np.sqrt(
        weights[f"{prefix}norm/var"] + 1e-5
    )
    hidden = np.maximum(hidden * weights["norm/scale"] + weights["norm/bias"], 0)
    return hidden @ weights["head/kernel"] + weights["head/bias"]


@pytest.mark.parametrize("kind", ["linen", "nnx"])
def test_every_source_predicts_the_same_without_labels(kind):
    run = trained(ModelSaver(), model=Mlp(kind), devices=2)
    export_weights("run", "out/w.safetensors")
    export_weights("run", "out/w.npz")
    weights, x = safetensors.numpy.load_file("out/w.safetensors"), arrays(13)["x"]
    expected = by_hand(weights, x)
    assert_close(run.predict({"x": x})["logits"], expected)
    dotted = {name.replace("/", "."): array for name, array in weights.items()}
    sources = [ParamRestore(s) for s in ("run/checkpoints/step-8", "out/w.safetensors", dotted)]
    for source in (*sources, SmartInit("out/w.npz"), SmartInit("run")):
        assert_close(Predictor(Mlp(kind), source)({"x": x})["logits"], expected)


def test_a_dataflow_is_predicted_in_order_on_all_devices():
    shardings = []

    def forward(params, batch, ctx):
        jax.debug.inspect_array_sharding(batch["x"], callback=shardings.append)
        return linear_forward(params, batch, ctx)

    predictor = Predictor(linear(forward=forward), ParamRestore({"w": np.eye(4, 3)}))
    outputs = list(predictor.map(PrefetchData(SelectComponent(flow(99), ["x"]), 3)))
    assert_close(np.concatenate([out["logits"] for out in outputs]), arrays(99)["x"][:, :3])
    assert (2, 4) in [sharding.shard_shape((16, 4)) for sharding in shardings]


def test_a_function_of_the_users_generates():
    class Model(Mlp):
        def build(self, rngs):
            return nn.Embed(5, 5)

        def forward(self, net, batch, ctx):
            return net(batch["tokens"])

    def generate(net, batch, ctx):
        tokens = [batch["prompt"]]
        for _ in range(3):
            tokens.append(net(tokens[-1]).argmax(-1))
        return jnp.stack(tokens, axis=1)

    weights = ParamRestore({"params": {"embedding": np.roll(np.eye(5), 1, axis=1)}})
    with pytest.raises(KeyError, match="example=batch"):
        Predictor(Model(), weights, generate)({"prompt": [0, 3]})
    predict = Predictor(Model(), weights, generate, devices=2, example={"tokens": [0]})
    assert predict({"prompt": [0, 3]}).tolist() == [[0, 1, 2, 3], [3, 4, 0, 1]]


def test_rename_and_ignore_with_a_report(capsys):
    source = {
        "body.kernel": np.ones((4, 8)),
        "head.kernel": np.ones((8, 1000)),
        "pooler": np.ones(1),
    }
    restore = ParamRestore(source, rename={r"^body\.": "hidden/"}, ignore=["^head"])
    fresh, params = trainer(model=Mlp()).params, trainer(model=Mlp(), session_init=restore).params
    assert_close(params, {**fresh, "hidden": {"kernel": np.ones((4, 8))}})
    assert restore.report.loaded == ["hidden/kernel"]
    assert restore.report.ignored == ["head/bias", "head/kernel"]
    assert restore.report.unused == ["pooler"]
    assert "norm/scale" in restore.report.missing
    assert "Loaded 1 of the model's 7" in capsys.readouterr().out
    with pytest.raises(ValueError, match="random weights"):
        Predictor(Mlp(), restore)(arrays(1))


def test_the_average_is_exported_in_the_chosen_type():
    run = trained(ModelSaver(), ema_decay=0.9)
    for dtype, averaged in (("bfloat16", True), ("float16", False)):
        export_weights("run", "w.safetensors", dtype, averaged=averaged)
        expected = np.array((run.state.average if averaged else run.params)["w"]).astype(dtype)
        assert_identical(safetensors.numpy.load_file("w.safetensors"), {"w": expected})
        assert_close(
            trainer(session_init=ParamRestore("w.safetensors"), log_dir="new").params["w"],
            np.float32(expected),
            0,
        )
    export_weights(
        {"t": np.arange(6.0).reshape(2, 3).T, "n": np.int32(3)}, "w.safetensors", "float32"
    )
    assert_identical(
        safetensors.numpy.load_file("w.safetensors"),
        {"n": np.int32(3), "t": np.float32([[0, 3], [1, 4], [2, 5]])},
    )


def written(name, content=b"junk"):
    Path(name).write_bytes(content)
    return name


def restored(source, **options):
    return trainer(session_init=ParamRestore(source, **options)).params


BAD = {
    "none of the model's weights. It has v; the model has w": lambda: restored({"v": 1}),
    r"shape \[3\].*float32\[4, 3\].*ignore=": lambda: restored({"w": np.ones(3)}),
    "ignore pattern 'x' matches nothing": lambda: restored(first_weights(), ignore="x"),
    "two arrays for 'w'": lambda: restored({"a": 1, "b": 1}, rename={".": "w"}),
    "no run or checkpoint folder": lambda: restored("absent"),
    "holds no checkpoint": lambda: restored("."),
    "can run code": lambda: restored(written("w.pt")),
    "damaged or incomplete": lambda: restored(written("w.safetensors")),
    "never loaded": lambda: np.savez("w.npz", w=np.array([{}])) or restored("w.npz"),
    "cannot hold bfloat16": lambda: export_weights(first_weights(), "w.npz", "bfloat16"),
    "overflows float16": lambda: export_weights({"w": np.float32(1e6)}, "w.npz", "float16"),
}


@pytest.mark.parametrize("message", BAD)
def test_bad_input_names_the_cause(message):
    with pytest.raises((ValueError, FileNotFoundError), match=message):
        BAD[message]()


def test_a_predictor_takes_the_weights_that_a_branch_names():
    weights, x = trained(ModelSaver(), max_epoch=1).params, arrays(3)["x"]
    expected = linear_forward(weights, {"x": x}, None)
    assert_close(Predictor(linear(), Branch("run"))({"x": x}), expected)
