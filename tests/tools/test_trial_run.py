"""`flowtrain check --run`."""

import os

import pytest

from tests.helpers import write_script

SCRIPT = """
    from flowtrain.callbacks import *

    class Late(Callback):
        def trigger(self):
            print("late at", self.global_step)
            {line}

    class Inside(StepCallback):
        every = 1000

        def inside_step(self, step):
            return step.global_step

        def after_step(self, global_step, result):
            print("inside", result)

    class Seldom(Callback):
        def next_trigger_step(self):
            return 1000

        def trigger_step(self, metrics):
            print("seldom")

    def get_config():
        seen = Inferencer()
        seen.reset = lambda: None
        seen.result = lambda: seen.trainer.monitors.put_text("note", "fine") or {{}}
        seen.update = lambda *arguments: print("a validation batch")
        callbacks = [
            InferenceRunner(flow(800, 8), [ScalarStats("loss"), seen]),
            MinSaver("validation_loss"),
            PeriodicTrigger(Late(), every_k_epochs=50),
            Inside(),
            Seldom(),
            {more}
        ]
        return trainer(*callbacks, dataflow=flow(6400, seed={seed}), max_epoch=1, resume=False)
"""


def script(line="pass", more="", seed=0):
    return write_script(SCRIPT.format(line=line, more=more, seed=seed))


def test_every_callback_has_its_turn_and_nothing_is_sent_or_kept(cli, server):
    url = f"http://{server.host}/"
    more = f"SendStat('{url}', ['validation_loss', 'note']), Heartbeat('{url}', end_url='{url}')"
    status, out = cli("check", "--run", script(more=more))
    assert status == 0, out
    assert [line for line in out.splitlines() if line.startswith(("late", "inside"))] == [
        *["inside 1", "inside 2", "inside 3", "late at 3"],
        *["inside 4", "inside 5", "inside 6", "late at 6"],
    ]
    assert out.count("seldom") == 6
    assert out.count("a validation batch") == 4  # of 100 in each pass
    assert "Resumed and finished at step 6: loss " in out
    assert ("WARNING" in out, server.requests, os.listdir()) == (False, [], ["script.py"])


@pytest.mark.parametrize(
    ("edit", "error", "message"),
    [
        ({"line": "self.trainer.monitors.get_latest('val_loss')"}, KeyError, "val_loss"),
        ({"seed": "int.from_bytes(os.urandom(4))"}, ValueError, "the training data has changed"),
    ],
)
def test_a_mistake_at_an_epochs_end_or_in_a_resume_shows(cli, server, edit, error, message):
    with pytest.raises(error, match=message):
        cli("check", "--run", script(**edit, more=f"SendStat('http://{server.host}/', 'loss')"))
    assert (server.requests, os.listdir()) == ([], ["script.py"])


def test_the_flag_after_the_script_is_pointed_out(cli):
    assert "Put --run before the script" in cli("check", script(), "--run")[1]
