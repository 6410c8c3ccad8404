"""Several steps a call change the speed and nothing else."""

import os
import random
import signal
import subprocess
import sys
import time

import flax.linen as nn
import jax
import numpy as np
import pytest

from flowtrain.callbacks import MinSaver, ModelSaver, PeriodicTrigger, ScheduledHyperParamSetter
from flowtrain.dataflow import MapData
from tests.helpers import (
    Mlp,
    arrays,
    assert_close,
    assert_identical,
    environment,
    flow,
    hooks,
    injected,
    linear,
    stats_rows,
    trained,
    trainer,
    validation,
    write_script,
)

pytestmark = pytest.mark.as_for_users


@pytest.mark.parametrize("seed", range(4))
def test_however_the_steps_are_cut_the_bits_and_every_metric_are_the_same(seed, calls):
    rng = random.Random(seed)
    options = {
        "model": Mlp(rng.choice(["linen", "nnx"])),
        "dataflow": flow(100, 8, shuffle=True),
        "steps_per_epoch": rng.randint(9, 30),
        "devices": rng.choice([1, 2]),
        "steps_per_call": 8,
    }
    seen, fired, period = [], [], rng.randint(3, 11)

    def watch(self, metrics):
        seen.append((self.global_step, metrics["loss"], int(self.trainer.state.step)))

    each = trained(hooks(trigger_step=watch), log_dir="each", **options)
    assert set(calls) == {1}
    note = hooks(
        trigger=lambda self: fired.append((self.global_step, int(self.trainer.state.step)))
    )
    cut = trained(PeriodicTrigger(note, every_k_steps=period), **options)
    assert max(calls) > 2
    assert_identical(cut.state, each.state)
    assert stats_rows() == stats_rows("each")
    assert seen == [(step, loss, step) for step, loss in cut.monitors.get_history("loss")]
    assert fired == [(step, step) for step in range(period, cut.global_step + 1, period)]
    assert_close(trained(**{**options, "steps_per_call": 1}).params, cut.params)


def test_a_call_is_cut_only_where_something_is_due(calls):
    setter = ScheduledHyperParamSetter("learning_rate", [(7, 0.5)], step_based=True)
    best = [MinSaver("validation_loss"), PeriodicTrigger(validation(), every_k_steps=30)]
    trained(setter, *best, model=linear(optimizer=injected()), steps_per_epoch=100)
    assert np.cumsum(calls).tolist() == [7, 30, 60, 90, 100, 120, 128, 150, 180, 200]


def test_a_subclass_of_a_stock_callback_keeps_steps_fused_unless_it_needs_every_step(calls):
    class Best(MinSaver):
        pass

    class Schedule(ScheduledHyperParamSetter):
        pass

    class Every(PeriodicTrigger):
        pass

    class Chatty(MinSaver):
        def trigger_step(self, metrics):
            seen.append(self.global_step)
            super().trigger_step(metrics)

    mine = Best("validation_loss"), Every(validation(), every_k_steps=30)
    schedule = Schedule("learning_rate", [(7, 0.5)], step_based=True)
    trained(schedule, *mine, model=linear(optimizer=injected()), steps_per_epoch=50, max_epoch=1)
    assert calls == [7, 23, 20]
    seen = []
    trained(Chatty("loss"))
    assert seen == [*range(1, 9)]


def test_trigger_step_runs_at_just_the_steps_that_it_asks_for(calls):
    seen, wanted = [], [3, 4, 17]
    mine = hooks(
        trigger_step=lambda self, metrics: seen.append((self.global_step, metrics["loss"])),
        next_trigger_step=lambda self: next((s for s in wanted if s > self.global_step), np.inf),
    )
    run = trained(mine, PeriodicTrigger(ModelSaver(), every_k_steps=7), steps_per_epoch=10)
    assert seen == [pair for pair in run.monitors.get_history("loss") if pair[0] in wanted]
    assert np.cumsum(calls).tolist() == [3, 4, 7, 10, 14, 17, 20]


class Convolving(Mlp):
    def build(self, rngs):
        return nn.Conv(3, (2,))

    def forward(self, net, batch, ctx):
        return {"logits": net(batch["x"][..., None]).mean(1)}


def test_the_automatic_choice_spares_convolutions_large_steps_and_large_batches(calls):
    padded = [{**arrays(16), "big": np.zeros((16, 1 << 15), np.float32)}]
    for options in ({"model": Convolving()}, {"dataflow": padded}):
        trained(steps_per_epoch=6, max_epoch=1, **options)
    assert calls == [1] * 12

    def heavy(params, batch, ctx):
        return {
            "logits": jax.lax.scan(lambda x, _: (x @ x.T @ x, None), batch["x"], length=10**7)[0]
            @ params["w"]
        }

    assert trainer(model=linear(forward=heavy))._run.learner.steps_per_call == 1


def test_a_slow_loader_does_not_hold_back_steps_or_a_signal():
    def load(number):
        time.sleep(0.1)
        if number == 3:
            os.kill(os.getpid(), signal.SIGTERM)
        return arrays(16)

    run = trainer(
        ModelSaver(), dataflow=MapData(range(500), load, drops=False), steps_per_epoch=400
    )
    with pytest.raises(SystemExit):
        run.train()
    assert run.global_step <= 5


@pytest.mark.slow
def test_a_relaunch_compiles_nothing_large_again_and_two_cpu_devices_are_easy():
    script = write_script("""
        import logging
        from flowtrain.callbacks import ModelSaver
        logging.basicConfig()
        logging.getLogger("jax._src.compiler").setLevel(logging.DEBUG)
        settings = TrainConfig(model=Mlp(), dataflow=flow(), callbacks=[ModelSaver()])
        settings.max_epoch = int(sys.argv[1])
        SyncMultiDeviceTrainer(settings, devices=2).train()
        assert not jax.config.jax_compilation_cache_dir
    """)
    env = {name: value for name, value in environment().items() if not name.startswith("JAX_")}
    cold, warm = (
        subprocess.run(
            [sys.executable, script, n],
            env={**env, "JAX_PLATFORMS": "cpu"},
            capture_output=True,
            text=True,
            check=True,
        )
        for n in "12"
    )
    assert "on 2 cpu devices" in cold.stdout
    assert ["cache hit for 'jit_train_steps'" in done.stderr for done in (cold, warm)] == [
        False,
        True,
    ]
