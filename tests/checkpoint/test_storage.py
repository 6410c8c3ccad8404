"""Damage, retention, a full disk and best checkpoints."""

import errno
import hashlib
import itertools
import os
import random
import re
import resource
import shutil
import threading
from pathlib import Path

import google_crc32c
import numpy as np
import optax
import pytest

from flowtrain import FunctionalModel, ParamRestore, SaverRestore, SmartInit, export_weights
from flowtrain.callbacks import MaxSaver, MinSaver, ModelSaver, PeriodicTrigger
from tests.helpers import (
    Mlp,
    assert_identical,
    classify,
    first_weights,
    history,
    hooks,
    linear,
    linear_forward,
    scripted,
    stats_rows,
    trained,
    trainer,
    validation,
)


def truncate(path, rng):
    os.truncate(path, rng.randrange(path.stat().st_size))


def flip(path, rng):
    data = bytearray(path.read_bytes())
    data[rng.randrange(len(data))] ^= 1 << rng.randrange(8)
    path.write_bytes(data)


@pytest.mark.slow
def test_any_damage_to_any_file_is_caught():
    trained(ModelSaver(), model=Mlp(), max_epoch=1)
    rng, folder = random.Random(0), Path("run/checkpoints/step-4")
    paths = sorted(path for path in folder.rglob("*") if path.is_file() and path.stat().st_size)
    assert len(paths) > 5
    damages = [truncate, flip] * 20 + [
        lambda path, _: path.write_bytes(b""),
        lambda path, _: path.write_bytes(path.read_bytes() + b"\0"),
        lambda path, _: path.unlink(),
    ]
    for path, damage in itertools.product(paths, damages):
        whole = path.read_bytes()
        damage(path, rng)
        with pytest.raises(ValueError, match="is damaged"):
            export_weights(folder, "weights.npz")
        path.write_bytes(whole)
    (folder / ".DS_Store").touch()
    export_weights(folder, "weights.npz")


def biggest(folder):
    return max((p for p in Path(folder, "arrays").rglob("*") if p.is_file()), key=os.path.getsize)


DAMAGES = {
    "flipped": lambda folder: flip(biggest(folder), random.Random(0)),
    "truncated": lambda folder: truncate(biggest(folder), random.Random(0)),
    "half-written": lambda folder: os.remove(f"{folder}/SHA256SUMS"),
    "empty": lambda folder: (shutil.rmtree(folder), os.mkdir(folder)),
}


@pytest.mark.parametrize("damage", DAMAGES)
def test_a_damaged_newest_checkpoint_is_reported_and_kept_and_the_one_before_is_used(damage):
    trained(ModelSaver(2))
    DAMAGES[damage]("run/checkpoints/step-8")
    os.mkdir("run/checkpoints/.partial-abandoned")
    resumed = trained(ModelSaver(2), max_epoch=4)
    assert re.search("step-8 is damaged.*Using step-4", Path("run/log.log").read_text())
    assert sorted(os.listdir("run/checkpoints")) == ["damaged-step-8", "step-12", "step-16"]
    assert_identical(resumed.params, trained(max_epoch=4, log_dir="whole").params)
    assert stats_rows() == stats_rows("whole")


def test_with_no_good_checkpoint_it_refuses_to_start_over():
    trained(ModelSaver(1))
    DAMAGES["flipped"]("run/checkpoints/step-8")
    for _ in range(2):
        with pytest.raises(ValueError, match=r"No checkpoint .* is whole.*resume=False"):
            trained(ModelSaver())
    assert trained(ModelSaver(), resume=False).global_step == 8


def test_a_newer_format_is_not_taken_for_damage():
    trained(ModelSaver())
    folder = Path("run/checkpoints/step-8")
    old = (folder / "checkpoint.json").read_bytes()
    new = re.sub(rb'"format": \d+', b'"format": 99', old)
    (folder / "checkpoint.json").write_bytes(new)
    sums = (
        (folder / "SHA256SUMS")
        .read_text()
        .replace(*(hashlib.sha256(x).hexdigest() for x in (old, new)))
    )
    (folder / "SHA256SUMS").write_text(sums)
    with pytest.raises(ValueError, match=r"format 99.*Upgrade"):
        trained(ModelSaver())


def test_every_file_is_synced_before_a_checkpoint_gets_its_name(monkeypatch):
    synced, real = {}, os.fsync

    def fsync(descriptor):
        real(descriptor)
        synced[os.fstat(descriptor).st_ino] = Path("run/checkpoints/step-4").exists()

    monkeypatch.setattr(os, "fsync", fsync)
    trained(ModelSaver(), max_epoch=1)
    assert not any(synced[path.stat().st_ino] for path in Path("run/checkpoints").rglob("*"))
    assert synced[Path("run/checkpoints").stat().st_ino]


def test_training_goes_on_while_a_checkpoint_is_written(monkeypatch):
    later, real = threading.Event(), google_crc32c.extend
    monkeypatch.setattr(
        google_crc32c, "extend", lambda *args: real(*args) if later.wait(60) else 1 / 0
    )
    seen = []

    def watch(self, metrics):
        seen.append(self.trainer.params)
        if self.global_step == 7:
            later.set()

    trained(ModelSaver(), hooks(trigger_step=watch))
    assert_identical(
        trainer(session_init=ParamRestore("run/checkpoints/step-4"), log_dir="new").params, seen[3]
    )


def test_retention_keeps_the_last_few_and_one_every_so_many_hours(monkeypatch):
    from flowtrain.checkpoint import checkpoint

    hours = itertools.count(1)
    monkeypatch.setattr(checkpoint, "time", type("Clock", (), {"time": lambda: 3600 * next(hours)}))
    for epochs in (5, 10):
        trained(ModelSaver(2, keep_checkpoint_every_n_hours=3), steps_per_epoch=1, max_epoch=epochs)
    assert set(os.listdir("run/checkpoints")) == {f"step-{n}" for n in (1, 4, 7, 9, 10)}


@pytest.mark.parametrize("where", ["arrays", "sync"])
def test_a_full_disk_never_costs_the_last_good_checkpoint(where, monkeypatch):
    big = np.random.default_rng(0).normal(size=200_000).astype(np.float32)
    model = FunctionalModel(
        {**first_weights(), "big": big}, linear_forward, classify, optax.sgd(0.1)
    )
    limits, real = resource.getrlimit(resource.RLIMIT_FSIZE), os.fsync

    def fsync(descriptor):
        if ".partial" in os.readlink(f"/proc/self/fd/{descriptor}"):
            raise OSError(errno.ENOSPC, "No space left on device")
        real(descriptor)

    def fill(self):
        if where == "sync":
            monkeypatch.setattr(os, "fsync", fsync)
        else:
            resource.setrlimit(resource.RLIMIT_FSIZE, (400_000, limits[1]))

    trained(ModelSaver(1), model=model, max_epoch=1)
    try:
        with pytest.raises(OSError, match=r"(?s)Could not save step 8.*untouched"):
            trained(ModelSaver(1), hooks(before_epoch=fill), model=model, max_epoch=9)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        monkeypatch.setattr(os, "fsync", real)
    assert os.listdir("run/checkpoints") == ["step-4"]
    assert trained(ModelSaver(1), model=model, max_epoch=3).global_step == 12


@pytest.mark.parametrize(
    ("saver", "sign", "name"), [(MinSaver, 1, "min-a_b"), (MaxSaver, -1, "max-a_b")]
)
def test_the_best_is_never_nan_and_survives_restarts_and_retention(saver, sign, name):
    values = sign * np.array([np.nan, 3, 1, -np.inf, np.nan, 2, 1])
    for epochs in (1, 4, 7):
        trained(ModelSaver(1), saver("a/b"), scripted("a/b", values), max_epoch=epochs)
        assert [path.name for path in Path("run", name).glob("*")] == ["step-12"] * (epochs > 1)
    best = trainer(session_init=ParamRestore(f"run/{name}"), log_dir="new")
    assert_identical(best.params, trained(max_epoch=3, log_dir="whole").params)


def test_the_best_keeps_the_weights_that_were_evaluated_even_in_mid_epoch():
    def wreck(self, metrics):
        if self.global_step == 6:
            self.trainer.params = {"w": -self.trainer.params["w"]}

    runner = PeriodicTrigger(validation(), every_k_steps=3)
    options = {"model": linear(optimizer=optax.adam(0.3)), "max_epoch": 2}
    run = trained(
        MinSaver("validation_loss", weights_only=True), hooks(trigger_step=wreck), runner, **options
    )
    assert os.listdir("run/min-validation_loss") == ["step-6"]
    best = trainer(validation(), session_init=SmartInit("run/min-validation_loss"), log_dir="new")
    assert best.evaluate()["validation_loss"] == min(history(run, "validation_loss"))
    assert "opt_state" not in Path("run/min-validation_loss/step-6/checkpoint.json").read_text()
    with pytest.raises(ValueError, match="Use ParamRestore"):
        trained(session_init=SaverRestore("run/min-validation_loss"), log_dir="new")
