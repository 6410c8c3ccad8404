"""The verdict and the profiler. Planted delays dwarf any noise."""

import logging
import re
import time
from pathlib import Path

import jax
import pytest

from flowtrain import SyncMultiDeviceTrainer
from flowtrain.callbacks import Callback, Profiler, Verdict
from flowtrain.dataflow import MapData
from flowtrain.loop.timer import Timings
from tests.helpers import arrays, hooks, linear, trained


def verdicts():
    return re.findall(
        r"Verdict: \d+% of the time goes to (.*?)\. ", Path("run/log.log").read_text()
    )


def judged(*callbacks, min_seconds=0, **options):
    trained(*callbacks, default_callbacks=[Verdict(min_seconds=min_seconds)], **options)


def test_short_epochs_get_figures_but_no_advice():
    trained(hooks(trigger=lambda self: time.sleep(0.05)), max_epoch=3)
    assert not verdicts()
    assert "examples/s" in Path("run/log.log").read_text()
    with pytest.raises(ValueError, match="at least 0"):
        Verdict(min_seconds=-1)


@pytest.mark.parametrize(("epochs", "expected"), [(7, []), (8, ["waiting for data"])])
def test_short_epochs_are_added_up_without_the_first(epochs, expected, monkeypatch):
    def timings(self):
        epochs = self.epoch_num
        return Timings(4 * epochs, {"Compiles once": 8, "data": epochs, "device": epochs / 2})

    monkeypatch.setattr(SyncMultiDeviceTrainer, "timings", property(timings))
    trained(max_epoch=epochs)
    assert verdicts() == expected


@pytest.mark.slow
def test_a_slow_loader_and_then_a_slow_callback():
    def load(number):
        time.sleep(0.1 * (number < 20))
        return arrays(16)

    class Dawdle(Callback):
        def trigger_step(self, metrics):
            time.sleep(0.05 * (self.epoch_num > 2))

    judged(
        Dawdle(), dataflow=MapData(range(99), load, drops=False), steps_per_epoch=10, max_epoch=4
    )
    assert verdicts() == ["waiting for data", "the callback Dawdle"]
    assert (
        len(
            re.findall(
                r"INFO \S+ examples/s; .*peak memory [\d.]+ GB", Path("run/log.log").read_text()
            )
        )
        == 4
    )


def test_the_verdict_does_not_blame_its_own_printing(monkeypatch):
    def slow(record):
        time.sleep(0.3 * record.getMessage().startswith("Verdict"))
        return True

    monkeypatch.setattr(logging.getLogger("flowtrain"), "filters", [slow])
    judged(max_epoch=3)
    assert verdicts()
    assert "the callback Verdict" not in verdicts()


@pytest.mark.slow
def test_a_shape_that_keeps_changing():
    judged(dataflow=[arrays(size) for size in range(4, 16)], max_epoch=1)
    assert verdicts() == ["compiling again"]


def test_a_callback_that_waits_for_a_slow_step_is_not_blamed():
    def forward(params, batch, ctx):
        x = jax.pure_callback(lambda x: time.sleep(0.1) or x, batch["x"], batch["x"])
        return {"logits": x @ params["w"]}

    reader = hooks(trigger_step=lambda self, metrics: (metrics["loss"], self.trainer.params))
    judged(reader, model=linear(forward=forward))
    assert verdicts() == ["the step itself"]


def test_the_profiler_traces_its_window():
    def mark(self, metrics):
        with jax.profiler.TraceAnnotation(f"marked-{self.global_step}"):
            pass

    trained(hooks("evaluate", trigger_step=mark), Profiler(start=2, steps=3))
    (trace,) = Path("run/plugins/profile").glob("*/*.xplane.pb")
    assert set(re.findall(rb"marked-(\d)", trace.read_bytes())) == {b"3", b"4", b"5"}
