import time
import types

import flax.linen as nn
import jax
import numpy as np
import optax
import pytest

from flowtrain import FunctionalModel, ShardedTrainer
from flowtrain.callbacks import ModelSaver, PeriodicTrigger, Throughput
from tests.helpers import Mlp, config, history, hooks, linear, trained, validation

LINEAR_FLOPS = 2 * 2 * 4 * 3  # an example's product, and the one for the weights' gradient


def language_model():
    return FunctionalModel(
        {"table": np.ones((8, 4), np.float32), "w": np.ones((4, 8), np.float32)},
        lambda params, batch, ctx: params["table"][batch["ids"]] @ params["w"],
        lambda logits, batch, ctx: {"loss": (logits**2).mean((1, 2))},
        optax.sgd(0.01),
    )


def sentences(*lengths):
    return [
        {"ids": np.ones((4, length), np.int32), "mask": np.tile(np.arange(length) < 3, (4, 1))}
        for length in lengths
    ]


@pytest.fixture
def clock(monkeypatch):
    """The trainer's clock, which moves only when a test moves it."""
    clock = types.SimpleNamespace(now=1.0)
    fake = types.SimpleNamespace(perf_counter=lambda: clock.now, monotonic=time.monotonic)
    monkeypatch.setattr("flowtrain.loop.timer.time", fake)
    return clock


def ticking(clock, step=0.5, epoch=100):
    def trigger_step(self, metrics):
        # The first step is not timed, so the time passes at each of the others.
        clock.now += step * (self.trainer.timings.steps > 0)

    def trigger(self):
        clock.now += epoch

    return hooks("evaluate", (), trigger_step=trigger_step, trigger=trigger)


@pytest.mark.parametrize("devices", [1, 4])
def test_rates_leave_out_the_time_between_epochs(clock, devices):
    run = trained(ticking(clock), Throughput(peak_flops=2e6), max_epoch=3, devices=devices)
    flops = 32 * LINEAR_FLOPS / devices
    assert history(run, "examples_per_second") == pytest.approx([32] * 3)
    assert history(run, "tflops_per_device") == pytest.approx([flops / 1e12] * 3)
    assert history(run, "flops_utilization") == pytest.approx([flops / 2e6] * 3)


def test_it_can_be_triggered_within_epochs_and_after_a_resume(clock):
    for epochs in (2, 4):
        periodic = PeriodicTrigger(Throughput(), every_k_steps=3)
        run = trained(ticking(clock), periodic, ModelSaver(), max_epoch=epochs)
    rates = dict(run.monitors.get_history("examples_per_second"))
    assert rates == pytest.approx({3: 32, 6: 32, 12: 32, 15: 32})


@pytest.mark.parametrize(
    ("count", "each_step"), [(None, 4 * 6), (lambda batch: batch["mask"].sum(), 4 * 3)]
)
def test_tokens_and_operations_follow_each_batchs_shape(clock, count, each_step):
    callbacks = ticking(clock), Throughput("tokens", count=count)
    run = trained(*callbacks, model=language_model(), dataflow=sentences(4, 4, 10))
    assert history(run, "tokens_per_second")[-1] == pytest.approx(each_step / 0.5)
    flops = 3 * 2 * (4 * 6) * 4 * 8
    assert history(run, "tflops_per_device")[-1] == pytest.approx(flops / 0.5 / 1e12)
    assert "flops_utilization" not in run.monitors.peek()


@pytest.mark.parametrize("options", [{}, {"accumulate": 4}, {"precision": "bf16"}], ids=str)
@pytest.mark.slow
def test_the_operations_do_not_depend_on_how_a_batch_is_split(options):
    settings = config(model=Mlp(width=8), steps_per_call=1, **options)
    run = ShardedTrainer(settings, 4, fsdp=2, tensor=2)
    run.train()
    assert run.flops == run.timings.steps * 16 * 2 * (2 * 4 * 8 + 3 * 8 * 3)


def test_a_strided_convolution_costs_the_same_in_each_direction():
    class Convolutions(Mlp):
        def build(self, rngs):
            return nn.Sequential([nn.Conv(4, (1, 1)), nn.Conv(6, (3, 3), 2)])

        def forward(self, net, batch, ctx):
            return {"logits": net(batch["x"]).mean((1, 2))}

    batch = {"x": np.ones((2, 8, 8, 3), np.float32), "label": np.zeros(2, np.int32)}
    run = trained(model=Convolutions(), dataflow=[batch])
    first, second = 2 * 2 * 64 * 3 * 4, 2 * 2 * 16 * 9 * 4 * 6
    assert run.flops == 2 * first + 3 * second


def test_it_changes_no_number_and_is_not_taken_for_validation():
    plain, watched = trained(log_dir="plain"), trained(Throughput(), validation())
    assert history(watched, "loss") == history(plain, "loss")
    assert not any("second" in name for name in watched.evaluate())


def test_each_devices_peak_memory_is_logged(monkeypatch):
    def on_setup(self):
        devices = [
            types.SimpleNamespace(
                id=i, memory_stats=lambda i=i: {"peak_bytes_in_use": 2e9 + i * 1e9}
            )
            for i in range(2)
        ]
        monkeypatch.setattr(jax, "local_devices", lambda: devices)

    run = trained(hooks("evaluate", on_setup=on_setup), Throughput(), devices=2)
    assert [run.monitors.get_latest(f"peak_memory_gb/{i}") for i in range(2)] == [2, 3]
    assert "2.00, 3.00 GB on its devices" in (run.log_dir / "log.log").read_text()


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: Throughput("frames"), "count="),
        (lambda: Throughput("tokens", count="ids"), "function of the batch"),
        (lambda: Throughput(peak_flops=312), "312e12"),
        (lambda: trained(Throughput("tokens"), model=linear()), "cannot tell"),
        (lambda: trained(Throughput(count=lambda batch: batch["x"])), r"Add \.sum"),
    ],
)
def test_mistakes_name_their_fix(make, message):
    with pytest.raises((ValueError, TypeError), match=message):
        make()
