"""What must outlive a rollback, and a kill in the middle of one."""

import json
import time
from pathlib import Path

import numpy as np
import pytest

from flowtrain.callbacks import (
    DivergenceGuard,
    MinSaver,
    ModelSaver,
    ScheduledHyperParamSetter,
)
from flowtrain.cli.main import main
from tests.helpers import (
    Crash,
    assert_identical,
    flow,
    history,
    hooks,
    injected,
    linear,
    trained,
)


def spoilt(step):
    data = list(flow(16 * 20))
    data[step - 1]["x"] = data[step - 1]["x"] * np.nan
    return data


def steered(*more, log_dir="run", command="set learning_rate=0.001"):
    """The command comes at step 7. Step 8 is NaN, so the guard goes back to step 4."""

    def trigger_step(self, metrics):
        if self.global_step == 7 and not self.trainer.progress.rollbacks:
            self.trainer.send_command(command)
            time.sleep(1.5)

    callbacks = ModelSaver(), DivergenceGuard(), hooks(trigger_step=trigger_step), *more
    options = {"dataflow": spoilt(8), "steps_per_epoch": 4, "max_epoch": 3, "log_dir": log_dir}
    return trained(*callbacks, model=linear(optimizer=injected()), **options)


@pytest.mark.slow
def test_a_set_outlives_a_kill_between_a_rollback_and_its_checkpoint():
    def halve(crash):
        def on_event(self, event):
            if event.kind == "rollback":
                if crash:
                    raise Crash
                self.trainer.hyperparams["learning_rate"] /= 2

        return hooks(on_event=on_event)

    with pytest.raises(Crash):
        steered(halve(crash=True))
    assert not Path("run/checkpoints/step-7").exists()
    resumed, whole = steered(halve(False)), steered(halve(False), log_dir="whole")
    assert history(resumed, "learning_rate") == pytest.approx([0.1] * 4 + [0.0005] * 8)
    assert resumed.progress.rollbacks == 1
    assert_identical(resumed.params, whole.params)


@pytest.mark.slow
def test_a_schedule_that_the_rollback_repeats_does_not_undo_a_later_set():
    schedule = ScheduledHyperParamSetter("learning_rate", [(6, 0.05), (10, 0.02)], step_based=True)
    rates = history(steered(schedule), "learning_rate")
    assert rates == pytest.approx([0.1] * 4 + [0.001] * 6 + [0.02] * 2)


@pytest.mark.parametrize("value", ["-0.1", "1e39"])
@pytest.mark.slow
def test_a_rate_that_cannot_be_meant_is_refused(value, capsys):
    run = steered(command=f"set learning_rate={value}")
    assert history(run, "learning_rate") == pytest.approx([0.1] * 12)
    [answer] = Path("run/control").iterdir()
    assert not json.loads(answer.read_text())["done"]
    assert main(["ctl", "run", "set", f"learning_rate={value}"]) == 1
    assert "learning_rate" in capsys.readouterr().err


def test_the_best_checkpoint_outlives_a_rollback():
    scores = {4: [0.3], 8: [0.29, 0.5], 12: [0.6, 0.6]}

    def trigger(self):
        self.trainer.monitors.put_scalar("err", scores[self.global_step].pop(0))

    callbacks = ModelSaver(), DivergenceGuard(), hooks("evaluate", ["err"], trigger=trigger)
    trained(*callbacks, MinSaver("err"), dataflow=spoilt(9), steps_per_epoch=4, max_epoch=3)
    [best] = Path("run/min-err").glob("*/checkpoint.json")
    assert not scores[8]
    assert json.loads(best.read_text())["best"]["value"] == 0.29
