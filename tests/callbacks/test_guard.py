"""Surviving a poisoned batch."""

import os

import jax.numpy as jnp
import numpy as np
import pytest

from flowtrain.callbacks import DivergenceGuard, MinSaver, ModelSaver, PeriodicTrigger, SendStat
from tests.helpers import (
    Crash,
    assert_identical,
    crash_at,
    flow,
    history,
    linear,
    stats_rows,
    tensorboard,
    trained,
    trainer,
    validation,
)


def batches(poison=None, at=(37,), without=()):
    data = [batch for batch in flow(16 * 200)]
    for number in at if poison else ():
        data[number - 1]["x"] = data[number - 1]["x"] * np.float32(poison)
    return [batch for number, batch in enumerate(data, 1) if number not in without]


def guarded(*callbacks, every=10, **options):
    options = {"steps_per_epoch": 20, "max_epoch": 5, **options}
    return trained(PeriodicTrigger(ModelSaver(), every_k_steps=every), *callbacks, **options)


@pytest.mark.parametrize("poison", [np.nan, -1e4])
@pytest.mark.slow
def test_a_poisoned_batch_is_skipped_and_the_run_converges(poison, server):
    best = [validation(), MinSaver("validation_loss")]
    run = guarded(DivergenceGuard(), SendStat(server.url, "loss"), *best, dataflow=batches(poison))
    clean = guarded(validation(), dataflow=batches(without=(36, 37)), log_dir="clean")
    assert_identical(run.params, clean.params)
    assert stats_rows() == stats_rows("clean")
    assert [event.step for event in tensorboard().Scalars("loss")] == list(range(1, 101))
    assert history(run, "validation_error")[-1] < 0.15
    (alert,) = server.posted("diverged")
    assert "at step 37. Went back to step 30" in alert["text"]


@pytest.mark.parametrize("step", [1, 11, 100])
@pytest.mark.slow
def test_at_the_first_step_after_a_checkpoint_and_at_the_last(step):
    run = guarded(DivergenceGuard(), dataflow=batches(np.nan, [step]))
    clean = guarded(dataflow=batches(without=(step - 1, step)), log_dir="clean")
    assert_identical(run.params, clean.params)


@pytest.mark.slow
def test_it_gives_up_and_remembers_its_tries_after_a_restart():
    data = batches(np.nan, [5, 25, 55])
    with pytest.raises(Crash):
        guarded(DivergenceGuard(max_tries=2), crash_at(45), dataflow=data)
    with pytest.raises(FloatingPointError, match=r"at step 51\. Giving up after 2"):
        guarded(DivergenceGuard(max_tries=2), dataflow=data)
    assert np.isfinite(trainer(dataflow=data).params["w"]).all()


def test_weights_that_are_not_finite_never_displace_a_healthy_checkpoint():
    def loss(outputs, batch, ctx):  # finite, with a gradient that is not
        return {"loss": jnp.sqrt(jnp.where(ctx.step == 7, 0, 1) * (outputs["logits"] ** 2).sum())}

    with pytest.raises(FloatingPointError, match="not finite after step 8"):
        trained(ModelSaver(1), model=linear(loss), default_callbacks=[])
    assert os.listdir("run/checkpoints") == ["step-4"]


@pytest.mark.parametrize("savers", [[], [ModelSaver(max_to_keep=1)]])
def test_it_needs_a_saver_that_keeps_two(savers):
    with pytest.raises(ValueError, match="Add a ModelSaver"):
        trained(DivergenceGuard(), *savers, crash_at(1))
