"""LoRA adapters keep their effect when they are loaded, exported and averaged."""

import json
from pathlib import Path

import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from safetensors.numpy import load_file, save_file

from flowtrain import FunctionalModel, ParamRestore, Predictor, export_weights
from flowtrain.callbacks import ModelSaver
from tests.helpers import assert_close, assert_identical, trained
from tests.weights.pretrained import Net, normal, predict

X, FILE = normal(3, 4), "adapter_model.safetensors"
LAYERS = "0.q_proj", "0.v_proj", "10.v_proj"


def write_peft(folder, layers=LAYERS, rank=2, seed=0, **config):
    """Returns each layer's B @ A, unscaled."""
    Path(folder).mkdir()
    arrays = {}
    for i, layer in enumerate(layers, 10 * seed):
        arrays[f"base_model.model.{layer}.lora_A.weight"] = normal(rank, 4, seed=i)
        arrays[f"base_model.model.{layer}.lora_B.weight"] = normal(4, rank, seed=i)
    save_file(arrays, Path(folder, FILE))
    config = {"peft_type": "LORA", "r": rank, "lora_alpha": 6, **config}
    Path(folder, "adapter_config.json").write_text(json.dumps(config))
    return effects(Path(folder, FILE))


def effects(file):
    arrays = load_file(file)
    names = sorted(name for name in arrays if "lora_A" in name)
    return np.stack([arrays[name.replace("lora_A", "lora_B")] @ arrays[name] for name in names])


def adapted(rank):
    return lambda rngs: nnx.LoRALinear(4, 4, lora_rank=rank, use_bias=False, rngs=rngs)


def on_a_base(source, rank=2, **options):
    rename = {r".*\.lora_A\.weight": "lora/lora_a", r".*\.lora_B\.weight": "lora/lora_b"}
    base = ParamRestore({"kernel": np.zeros((4, 4), np.float32)})
    return predict(adapted(rank), X, source, layout="torch", rename=rename, base=base, **options)


@pytest.mark.parametrize(
    ("config", "scales"),
    [
        ({}, [3, 3, 3]),
        ({"use_rslora": True}, [6 / 2**0.5] * 3),
        ({"alpha_pattern": {"0.v_proj": 1, "proj": 9, "v_pro.": 4}}, [3, 0.5, 2]),
        ({"r": 8, "rank_pattern": {"^0.q_proj": 2, "v_proj": 2}}, [3, 3, 3]),
    ],
)
def test_each_layer_gets_its_scale_once(config, scales):
    expected = write_peft("peft", **config) * np.reshape(scales, (3, 1, 1))
    for source in ("peft", f"peft/{FILE}"):
        export_weights(source, "once.safetensors")
        export_weights("once.safetensors", "twice.safetensors")
        assert_close(effects("twice.safetensors"), expected)


def test_flaxs_layer_is_given_the_scale_and_any_other_model_must_say():
    (effect,) = write_peft("peft", ["fc"])
    assert_close(on_a_base("peft"), 3 * X @ effect.T)
    params = {"A": np.zeros((2, 4), np.float32), "B": np.zeros((4, 2), np.float32)}
    own = FunctionalModel(params, lambda p, x, ctx: 3 * x @ (p["B"] @ p["A"]).T, None, None)
    options = {"rename": {r".*lora_(.)\.weight": r"\1"}, "transform": {"A|B": np.asarray}}
    with pytest.raises(ValueError, match=r"lora_alpha.*scaled by 3.*scale_adapter=True"):
        Predictor(own, ParamRestore("peft", **options), devices=1)(X)
    for is_scaled, scale in ((False, 3), (True, 9)):
        weights = ParamRestore("peft", scale_adapter=is_scaled, **options)
        assert_close(Predictor(own, weights, devices=1)(X), scale * X @ effect.T, 1e-4)


def test_an_export_that_a_config_may_scale_again_must_say():
    write_peft("peft")
    for target in (f"copy/{FILE}", "peft/copy.safetensors"):
        with pytest.raises(ValueError, match="would scale it again"):
            export_weights("peft", target)
    export_weights("peft", f"copy/{FILE}", scale_adapter=False)
    assert_identical(load_file(f"copy/{FILE}"), load_file(f"peft/{FILE}"))
    for source in ("copy", f"copy/{FILE}"):
        with pytest.raises(FileNotFoundError, match=r"not the adapter_config\.json"):
            export_weights(source, "w.npz")


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"use_dora": True}, "has use_dora"),
        ({"peft_type": "ADALORA"}, "has peft_type=ADALORA"),
        ({"init_lora_weights": "pissa_niter_4"}, "has init_lora_weights=pissa"),
        ({"r": 4}, "has rank 2, but .* says 4"),
        ({"lora_alpha": None}, "Cannot read .*adapter_config.json"),
        ({"alpha_pattern": {"(": 1}}, "Cannot read .*adapter_config.json"),
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name(config, message):
    write_peft("peft", **config)
    with pytest.raises(ValueError, match=message):
        export_weights("peft", "w.npz")
    export_weights("peft", "w.npz", scale_adapter=False)


@pytest.mark.parametrize("name", ["adapter_config.json", "model.safetensors.index.json"])
def test_deeply_nested_json_is_refused_by_name(name):
    write_peft("peft")
    Path("peft", name).write_text("[" * 100_000)
    with pytest.raises(ValueError, match=f"Cannot read .*{name}.*more than 100 deep"):
        export_weights("peft", "w.npz")


def test_an_average_has_the_mean_effect_and_the_sum_of_the_ranks():
    one = 3 * write_peft("one", ["fc"])
    two = 5 * write_peft("two", ["fc"], rank=1, seed=1, lora_alpha=5)
    export_weights(["one", "two"], "mean.safetensors")
    assert_close(effects("mean.safetensors"), (one + two) / 2)
    assert_close(on_a_base(["one", "two"], rank=3), X @ (one + two)[0].T / 2)
    with pytest.raises(ValueError, match="sum of their ranks: build the model with that rank"):
        on_a_base(["one", "two"])


def test_the_checkpoints_of_a_run_average_to_their_mean_prediction():
    trained(ModelSaver(), model=Net(adapted(2)), freeze="kernel")
    steps = sorted(Path("run/checkpoints").glob("step-*"))
    first, second = (predict(adapted(2), X, step) for step in steps)
    assert_close(predict(adapted(4), X, steps), (first + second) / 2)


def averaged(*sources, **options):
    files = [f"{i}.safetensors" for i in range(len(sources))]
    for file, arrays in zip(files, sources, strict=True):
        save_file(arrays, file)
    export_weights(files, "mean.safetensors", **options)
    return load_file("mean.safetensors")


def test_stacked_layers_in_bfloat16_and_a_shared_factor():
    a, b = (normal(3, 5, *shape).astype(jnp.bfloat16) for shape in ((4, 1), (1, 4)))
    mean = averaged(*({"lora_a": a[i], "lora_b": b[i]} for i in range(3)))
    assert_close(
        np.float32(mean["lora_a"]) @ mean["lora_b"], (np.float32(a) @ np.float32(b)).mean(0)
    )
    mean = averaged(*({"lora_a": a[0], "lora_b": np.float32(b[i])} for i in range(3)))
    assert_close(mean["lora_b"], np.float32(b).mean(0))


@pytest.mark.parametrize(
    "names",
    [("lora_down.weight", "lora_up.weight"), ("lora/q/a", "lora/q/b"), ("lora_a", "lora_b")],
)
def test_factors_of_an_unknown_layout_are_not_averaged(names):
    sources = [
        {names[0]: normal(1, 4, seed=i), names[1]: normal(4, 1), "exploration_a": normal(2, seed=i)}
        for i in range(2)
    ]
    with pytest.raises(ValueError, match=f"Cannot average '{names[0]}'.*LoRA"):
        averaged(*sources)
    mean = averaged(*sources, only="exploration")["exploration_a"]
    assert_close(mean, (normal(2) + normal(2, seed=1)) / 2)
