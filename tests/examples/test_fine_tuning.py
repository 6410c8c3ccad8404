"""examples/transfer.py on a tiny made-up model. test_transformers.py has the real one."""

import json
import re
from pathlib import Path

import numpy as np
import pytest

from flowtrain import ParamRestore, Predictor
from flowtrain.callbacks import TimeLimit
from tests.examples import support
from tests.examples.support import load, run_with_a_break
from tests.helpers import assert_close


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
