"""Frozen weights are written once for a run, and no checkpoint is ever left without them."""

import errno
import os
import shutil
import subprocess
from pathlib import Path

import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

from flowtrain import FunctionalModel, ParamRestore, Predictor, SaverRestore, export_weights
from flowtrain.callbacks import MinSaver, ModelSaver, Unfreeze
from tests.helpers import (
    Mlp,
    arrays,
    assert_close,
    assert_identical,
    classify,
    first_weights,
    hooks,
    scripted,
    trained,
)

BASE = jnp.bfloat16(np.random.default_rng(0).normal(size=(512, 1024)))


def forward(params, batch, ctx):
    return {"logits": batch["x"] @ (params["w"] + params["base"][:4, :3] * params["gain"])}


def adapted(*callbacks, base=BASE, kind=FunctionalModel, **options):
    params = {**first_weights(), "base": base, "gain": np.float32(0.5)}
    model = kind(params, forward, classify, optax.adam(0.1))
    return trained(
        *callbacks, **{"model": model, "freeze": "base|gain", "ema_decay": 0.9, **options}
    )


def copies(folder="run"):
    """How many times the base's size the checkpoints take on the disk."""
    files = {file.stat().st_ino: file.stat().st_size for file in Path(folder).glob("*/step-*/**/*")}
    return round(sum(files.values()) / BASE.nbytes)


def base_file(checkpoint):
    return max(Path(checkpoint).rglob("*"), key=lambda file: file.stat().st_size)


@pytest.mark.slow
def test_all_checkpoints_of_all_launches_share_one_copy():
    def trigger(self):
        self.trainer.params = self.trainer.params
        if self.epoch_num == 4 and not self.trainer.progress.rollbacks:
            self.trainer.request_rollback(self.global_step - 1)

    for epochs in (2, 5):
        callbacks = scripted("error", [5, 4, 3, 2, 6]), MinSaver("error"), hooks(trigger=trigger)
        run = adapted(ModelSaver(3), Unfreeze("gain", 3), *callbacks, max_epoch=epochs)
    assert len(list(Path("run").glob("*/step-*"))) == 4
    assert run.progress.rollbacks == copies() == 1
    subprocess.run(["sha256sum", "-c", "SHA256SUMS"], cwd="run/checkpoints/step-20", check=True)
    export_weights("run/checkpoints/step-20", "all.safetensors")  # which verifies the linked files


@pytest.mark.parametrize(
    ("folder", "carry"), [("run", shutil.copytree), ("run/checkpoints/step-12", shutil.move)]
)
def test_retention_and_a_move_orphan_nothing(folder, carry):
    adapted(ModelSaver(1), max_epoch=3)
    carry(folder, "elsewhere")
    shutil.rmtree("run", ignore_errors=True)
    options = {"max_epoch": 5, "log_dir": "new", "session_init": SaverRestore("elsewhere")}
    run = adapted(ModelSaver(), base=BASE * 0, **options)
    assert_identical(run.state, adapted(max_epoch=5, log_dir="whole").state)
    assert copies("new") == 1


def test_evaluation_weights_that_are_computed_share_the_copy():
    class Halfway(FunctionalModel):
        def evaluation_params(self, state):
            return optax.incremental_update(state.params, state.average, 0.5)

    adapted(ModelSaver(), kind=Halfway)
    assert copies() == 1


def test_a_frozen_weight_that_is_assigned_is_written_again():
    def trigger(self):
        if self.epoch_num == 2:
            self.trainer.params = {**self.trainer.params, "base": BASE * 2}

    adapted(ModelSaver(), hooks(trigger=trigger), max_epoch=3)
    assert copies() == 2
    assert_identical(adapted(max_epoch=3).params["base"], BASE * 2)


@pytest.mark.parametrize("harm", [Path.unlink, lambda file: file.write_bytes(b"")])
def test_a_live_run_does_not_link_to_a_file_that_was_harmed(harm):
    def trigger(self):
        if self.epoch_num == 2:
            self.trainer.checkpoints.best_value("none")  # which waits for the first checkpoint
            harm(base_file("run/checkpoints/step-4"))

    adapted(ModelSaver(), hooks(trigger=trigger))
    assert_identical(adapted(base=BASE * 0).params["base"], BASE)


def test_without_hard_links_each_checkpoint_gets_a_copy(monkeypatch):
    def refuse(*_):
        raise OSError(errno.EPERM, "Operation not permitted")

    monkeypatch.setattr(os, "link", refuse)
    adapted(ModelSaver())
    assert copies() == 2
    assert "refuses hard links" in Path("run/log.log").read_text()
    assert_identical(adapted(base=BASE * 0).params["base"], BASE)


def test_damage_is_found_and_spares_the_trained_weights():
    run = adapted(ModelSaver())
    with base_file("run/checkpoints/step-8").open("r+b") as file:
        file.seek(5000)
        file.write(b"flipped")
    with pytest.raises(ValueError, match=r"is damaged.*frozen weights.*only="):
        Predictor(run.config.model, ParamRestore("run"))(arrays())
    export_weights("run", "rescued.npz", averaged=False, only="^w$")
    with np.load("rescued.npz") as rescued:
        assert_identical(dict(rescued), {"w": run.params["w"]})


def test_an_integer_parameter_is_frozen_without_being_listed():
    class Quantised(nnx.Module):
        def __init__(self, rngs):
            self.base = nnx.Param(jnp.full((4, 3), 50, jnp.int8))
            self.adapter = nnx.Param(jnp.zeros((4, 3)))

        def __call__(self, x):
            return x @ (self.base[...] / 100 + self.adapter[...])

    model = Mlp("nnx")
    model.build = Quantised
    for epochs in (1, 2):
        run = trained(ModelSaver(), model=model, precision="bf16", ema_decay=0.9, max_epoch=epochs)
    assert run.frozen == {"base"}
    assert_identical(run.params["base"], np.full((4, 3), 50, np.int8))
    assert run.params["adapter"].all()


def test_a_functional_models_restored_integers_survive_a_resume():
    def forward(params, batch, ctx):
        first, _ = jnp.split(batch["x"], params["cuts"], axis=1)  # which needs a constant
        return {"logits": first @ (params["w"][:3] + params["packed"] / 10)}

    def run(packed, **options):
        params = {**first_weights(), "packed": packed, "cuts": np.array([3])}
        model = FunctionalModel(params, forward, classify, optax.sgd(0.1))
        return trained(ModelSaver(), model=model, **options)

    packed = np.arange(9, dtype=np.int32).reshape(3, 3)
    for epochs in (1, 2):
        source = ParamRestore({**first_weights(), "packed": packed})
        resumed = run(packed * 0, session_init=source, max_epoch=epochs)
    assert_close(resumed.params["w"], run(packed, log_dir="whole").params["w"])
    assert_identical(resumed.params["packed"], packed)
