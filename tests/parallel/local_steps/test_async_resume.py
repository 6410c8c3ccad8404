"""Checkpoints of `AsyncMultiDeviceTrainer`: in mid-round, under other trainers, and rolled back."""

import random
from pathlib import Path

import numpy as np
import optax
import pytest

from flowtrain import Branch, ParamRestore, Predictor, SaverRestore, ShardedTrainer
from flowtrain.callbacks import DivergenceGuard, MinSaver, ModelSaver, PeriodicTrigger, Unfreeze
from tests.helpers import (
    Mlp,
    Terminate,
    arrays,
    assert_close,
    assert_identical,
    config,
    flow,
    hooks,
    injected,
    stats_rows,
    trainer,
    validation,
)
from tests.model.carrying import Carrying
from tests.parallel.local_steps.test_async import NESTEROV, adamw, finished, local, reference


def log(folder="run"):
    return Path(folder, "log.log").read_text()


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.slow
def test_any_options_resume_exactly_wherever_they_are_cut(seed):
    draw = random.Random(seed)
    options = {
        "sync_every": draw.choice([3, 5]),
        "group": draw.choice([1, 2]),
        "outer": [NESTEROV, None, optax.adam(optax.linear_schedule(0.1, 0.01, 3))][seed % 3],
        "ema_decay": draw.choice([None, 0.8]),
        "precision": draw.choice(["fp32", "bf16", "fp16"]),
        "steps_per_call": draw.choice([1, 3]),
        "dataflow": flow(shuffle=True),
        "max_epoch": None,
    }
    unfreezes, cut, end = seed % 2 == 0, draw.randrange(1, 7), draw.randrange(7, 11)

    def build(stop=99, **more):
        model = Mlp(optimizer=injected(0.02, optax.adamw)) if unfreezes else Carrying()
        callbacks = [ModelSaver(), Terminate(stop), *[Unfreeze("hidden", 1)] * unfreezes]
        return local(*callbacks, model=model, freeze=["hidden"] * unfreezes, **options, **more)

    whole = build(max_steps=13, log_dir="whole")
    whole.train()
    with pytest.raises(SystemExit):
        build(cut, max_steps=end).train()
    resumed = build(max_steps=end)
    assert resumed.global_step == cut
    resumed.train()
    resumed.config.max_steps = 13  # a run that ended in mid-round goes on
    resumed.train()
    assert_identical((resumed.state, stats_rows()), (whole.state, stats_rows("whole")))
    assert log().count("WARNING") == log().count("WARNING Stopped by") + log("whole").count("WARN")


def test_a_checkpoint_opens_under_other_trainers_and_on_other_devices():
    first = finished(ModelSaver(), model=adamw(), outer=NESTEROV, max_epoch=1)
    mean, start = first.state._replace(), {"model": adamw(), "session_init": SaverRestore("run")}
    others = [
        trainer(log_dir="sync", devices=2, **start),
        ShardedTrainer(config(log_dir="sharded", **start), 2, fsdp=2),
        local(log_dir="two", devices=2, outer=NESTEROV, **start),
        local(log_dir="branch", outer=NESTEROV, model=adamw(), session_init=Branch("run")),
    ]
    for other in others:
        assert_identical(other.state._replace(), mean)
        other.train()
    assert "the device layout was 4 cpu devices, as 4 replicas" in log("sync")
    assert "all 2 replicas start from their mean" in log("two")
    assert "outer optimizer's state" not in log("two")
    assert "Kept 1 arrays of the outer optimizer's state" in log("branch")
    logits = Predictor(adamw(), ParamRestore("run"))(arrays())["logits"]
    assert_close(logits, arrays()["x"] @ first.params["w"])

    regrouped = finished(log_dir="eight", devices=8, group=2, outer=NESTEROV, **start)
    assert_close(regrouped.params["w"], reference([*flow()] * 2, nesterov=True)[-1]["w"], 2e-5)


def test_replicas_start_from_a_synchronous_checkpoint():
    trainer(ModelSaver(), max_epoch=1).train()
    run = finished(ModelSaver(), sync_every=1, outer=optax.sgd(1.0, momentum=0.0))
    assert "all 4 replicas start from it" in log()
    assert "0 of the 1 arrays of the outer" in log()
    whole = trainer(log_dir="whole")
    whole.train()
    assert_close(run.params, whole.params)


def test_a_rollback_into_mid_round_is_exact():
    data = [*flow(16 * 14)]
    data[6]["x"][-1] = np.nan
    saver = PeriodicTrigger(ModelSaver(), every_k_steps=4)
    options = {"model": adamw(), "outer": NESTEROV, "max_epoch": None, "max_steps": 11}
    run = finished(saver, DivergenceGuard(), dataflow=data, **options)
    assert "Went back to step 4" in log()
    clean = finished(dataflow=data[:5] + data[7:], log_dir="clean", **options)
    assert_identical(run.state, clean.state)


def test_a_best_checkpoint_has_the_replicas_that_were_measured():
    def wreck(self):
        self.trainer.params = {"w": self.trainer.params["w"] + 1}

    options = {"model": adamw(), "outer": NESTEROV}
    callbacks = validation(), hooks(trigger_epoch=wreck), MinSaver("validation_loss")
    finished(*callbacks, max_epoch=1, **options)
    best = SaverRestore("run/min-validation_loss")
    run = finished(session_init=best, log_dir="next", **options)
    assert_close(run.params["w"], reference([*flow()] * 2, nesterov=True)[-1]["w"], 2e-5)
