"""The two fine-tuning examples on tiny made-up models. test_transformers.py has the real ones."""

import json
import re
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file

from flowtrain import ParamRestore, Predictor, export_weights
from flowtrain.callbacks import TimeLimit
from tests.examples import support
from tests.examples.support import load, run_with_a_break
from tests.helpers import assert_close, assert_identical


@pytest.mark.slow
def test_lora_learns_and_exports_the_adapter_alone(capsys):
    Path("text.txt").write_text("a very good day " * 100)
    options = ["text.txt", "--model", support.write_llama("llama"), "--length", 8, "--lr", 0.02]
    options += ["--steps-per-epoch", 3, "--rank", 2, "--export", "adapter"]
    rows = run_with_a_break(load("lora"), *options)
    before = re.search(r"before training: ([\d.]+)", capsys.readouterr().out)[1]
    assert rows[-1]["validation_loss"] < float(before)
    layer = "base_model.model.model.layers.0.self_attn"
    assert {n: x.shape for n, x in load_file("adapter/adapter_model.safetensors").items()} == {
        f"{layer}.q_proj.lora_A.weight": (2, 8),
        f"{layer}.q_proj.lora_B.weight": (8, 2),
        f"{layer}.v_proj.lora_A.weight": (2, 8),
        f"{layer}.v_proj.lora_B.weight": (4, 2),
    }
    export_weights("adapter", "scaled.safetensors")  # its config must ask for no further scale
    assert_identical(*map(load_file, ["scaled.safetensors", "adapter/adapter_model.safetensors"]))


def test_lora_refuses_a_model_that_it_would_compute_wrongly():
    config = Path(support.write_llama("llama"), "config.json")
    config.write_text(json.dumps(json.loads(config.read_text()) | {"rope_scaling": {"factor": 8}}))
    with pytest.raises(SystemExit, match="rope_scaling"):
        load("lora").Model(Path("llama"), 2, 0.0)


@pytest.mark.slow
def test_transfer_tests_and_exports_its_best_weights(capsys):
    example = load("transfer")
    example.Model.width = 4
    images, labels = support.shades(24, np.random.default_rng(0), (32, 32, 3))
    data = support.write_image_folders("data", dict.fromkeys(support.SPLITS, (images, labels)))
    options = [data, "--model", support.write_resnet("resnet"), "--size", 32, "--batch", 12]
    options += ["--head-epochs", 1, "--export", "model.jax"]
    rows = run_with_a_break(example, *options)
    assert "also training layer4" in Path("run/log.log").read_text()
    tested = re.search(r"best weights: ([\d.]+)%", capsys.readouterr().out)[1]
    best = max(row.get("validation_accuracy", 0) for row in rows)  # on the same images
    assert float(tested) == pytest.approx(100 * best, abs=0.06)
    predictor = Predictor(example.Model(3), ParamRestore("run/max-validation_accuracy"), devices=1)
    assert_close(support.served("model.jax", images), predictor({"image": images}))


@pytest.mark.slow
def test_transfer_tests_nothing_of_a_paused_run(monkeypatch):
    example = load("transfer")
    example.Model.width = 4
    monkeypatch.setattr(example, "ModelSaver", lambda max_to_keep: TimeLimit(1e-9))
    split = support.shades(24, np.random.default_rng(0), (32, 32, 3))
    data = support.write_image_folders("data", dict.fromkeys(support.SPLITS, split))
    options = [data, "--model", support.write_resnet("resnet"), "--size", 32, "--batch", 8]
    support.run(example, *options, "--log-dir", "run", "--export", "model.jax")
    assert json.loads(Path("run/status.json").read_text())["state"] == "stopped"
    assert not Path("model.jax").exists()
