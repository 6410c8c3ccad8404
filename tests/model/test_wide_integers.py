"""Integers that do not fit in 32 bits are an error if the model reads them, and else harmless."""

from pathlib import Path

import jax
import numpy as np
import pytest

from flowtrain import (
    AsyncMultiDeviceTrainer,
    ParamRestore,
    Predictor,
    ShardedTrainer,
    StepModel,
    SyncMultiDeviceTrainer,
)
from flowtrain.callbacks import InferenceRunner, ScalarStats
from flowtrain.dataflow import BatchData, DataFromArrays
from tests.helpers import arrays, assert_identical, config, first_weights, linear, trained, trainer

REFUSAL = r"reads field 'stamp'.*32 bits"


def data(shift=40):
    """Only its last batch is too wide."""
    return BatchData(DataFromArrays({**arrays(), "stamp": (np.arange(64) // 48) << shift}), 16)


def reading(params, batch, ctx):
    return {"logits": batch["x"] @ params["w"] + 0.0 * batch["stamp"][:, None]}


TRAINERS = {
    "one step": lambda **more: SyncMultiDeviceTrainer(config(steps_per_call=1, **more), 1),
    "uneven": lambda **more: SyncMultiDeviceTrainer(config(**more), 3),
    "in parts": lambda **more: SyncMultiDeviceTrainer(config(accumulate=2, remat=True, **more), 2),
    "per device": lambda **more: SyncMultiDeviceTrainer(config(**more), 2, per_device=True),
    "sharded": lambda **more: ShardedTrainer(config(**more), 2, fsdp=2),
    "local": lambda **more: AsyncMultiDeviceTrainer(config(**more), 2, sync_every=2),
}


@pytest.mark.parametrize("kind", TRAINERS)
def test_training_stops_at_the_first_batch_that_would_wrap(kind):
    run = TRAINERS[kind](model=linear(forward=reading), dataflow=data())
    with pytest.raises(ValueError, match=REFUSAL):
        run.train()
    assert run.global_step == 3
    unread = TRAINERS[kind](dataflow=data(), log_dir="unread", max_epoch=1)
    unread.train()
    assert unread.global_step == 4


def test_unread_ids_change_nothing_and_are_not_mentioned():
    wide = trained(InferenceRunner(data(), ScalarStats()), dataflow=data())
    assert_identical(wide.params, trained(dataflow=data(0), log_dir="narrow").params)
    assert "stamp" not in Path("run/log.log").read_text()


def test_evaluation_and_prediction_refuse_them_too():
    model = linear(forward=reading)
    with pytest.raises(ValueError, match=REFUSAL):
        trainer(model=model, dataflow=data(0)).evaluate(data(), [ScalarStats()])
    with pytest.raises(ValueError, match=REFUSAL):
        list(Predictor(model, ParamRestore(first_weights()), devices=3).map(data()))


def test_each_of_a_step_models_steps_is_judged_by_itself():
    def train_step(state, batch):
        batch = {name: jax.numpy.asarray(field) for name, field in batch.items()}
        return state + 1, {"loss": batch["x"].mean()}

    model = StepModel(np.zeros(1), train_step, lambda state, batch: {"loss": batch["stamp"] * 1.0})
    run = trained(model=model, dataflow=data(), max_epoch=1)
    assert run.state == 4
    with pytest.raises(ValueError, match=REFUSAL):
        run.evaluate(data(), [ScalarStats()])


@pytest.mark.parametrize("dtype", [np.int64, np.uint64])
def test_they_are_refused_if_and_only_if_jax_changes_them(dtype):
    model = linear(forward=lambda params, batch, ctx: batch["inner"]["n"])
    predictor = Predictor(model, ParamRestore(first_weights()), devices=1)
    for edge in (-1, 2**31 - 1, 2**31, -(2**31), -(2**31) - 1, 2**32 - 1, 2**32, 2**62):
        values = np.array([0, edge if dtype is np.int64 else abs(edge)], dtype)
        if jax.device_put(values).tolist() == values.tolist():
            assert predictor({"inner": {"n": values}}).tolist() == values.tolist()
        else:
            with pytest.raises(ValueError, match="reads field 'inner/n'"):
                predictor({"inner": {"n": values}})
