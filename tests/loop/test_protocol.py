"""What any callback may do: set up, hear of events, pause, roll back, set values and log media."""

import contextlib
import io
import itertools
import json
import os
import re
import signal
from pathlib import Path

import numpy as np
import pytest
from matplotlib.figure import Figure
from PIL import Image

from flowtrain import ParamRestore, PauseTraining, SaverRestore, StopTraining
from flowtrain.callbacks import (
    Inferencer,
    InferenceRunner,
    JSONWriter,
    MinSaver,
    ModelSaver,
    Monitor,
    PeriodicTrigger,
    ScalarStats,
    SendStat,
    TimeLimit,
)
from flowtrain.dataflow import DataFromGenerator
from tests.helpers import (
    Crash,
    arrays,
    assert_close,
    assert_identical,
    crash_at,
    flow,
    history,
    hooks,
    injected,
    linear,
    numpy_loss,
    stats_rows,
    tensorboard,
    trained,
    trainer,
    validation,
)


def listener(heard):
    return hooks(
        provides=(),
        on_setup=lambda self: heard.append(("setup", (self.trainer.log_dir / "log.log").exists())),
        before_train=lambda self: heard.append("before_train"),
        on_event=lambda self, event: heard.append((event.kind, event.step)),
        on_close=lambda self: heard.append("close"),
        trigger=lambda self: None,
    )


@pytest.mark.parametrize("wrap", [lambda c: c, lambda c: PeriodicTrigger(c, every_k_steps=3)])
def test_setup_events_and_close_however_the_run_goes(wrap):
    def heard_in(*more, raises=None, **options):
        heard = []
        run = trainer(ModelSaver(), wrap(listener(heard)), *more, **options)
        with pytest.raises(raises) if raises else contextlib.nullcontext():
            run.train()
        return heard

    assert heard_in(crash_at(6), raises=Crash) == [("setup", False), "before_train", "close"]
    assert heard_in() == [("setup", True), ("resume", 4), "before_train", "close"]
    assert heard_in() == [("setup", True), "close"]
    assert ("branch", 8) in heard_in(log_dir="new", session_init=SaverRestore("run"), max_epoch=3)
    assert heard_in(seed=1, raises=ValueError) == [("failed_start", 0)]
    needy = hooks(provides=(), requires=["absent"])
    assert heard_in(needy, raises=KeyError) == [("setup", True), ("failed_start", 0), "close"]


def test_a_state_key_keeps_the_state_of_a_renamed_or_reordered_callback():
    def counter(key, start):
        load = {"load_state_dict": lambda self, state: setattr(self, "n", state)}
        callback = hooks(n=start, state_dict=lambda self: self.n, **load)
        callback.state_key = key
        return callback

    trained(ModelSaver(), counter("a", 1), counter("b", 2))
    trained(ModelSaver(), second := counter("b", 0), first := counter("a", 0), max_epoch=3)
    assert (first.n, second.n) == (1, 2)


def test_a_default_callback_that_is_listed_again_is_refused():
    with pytest.raises(ValueError, match="default_callbacks, remove the other"):
        trained(JSONWriter())
    trained(JSONWriter(), default_callbacks=[])
    assert [row["global_step"] for row in stats_rows()] == [*range(1, 9)]


@pytest.mark.parametrize("savers", [[], [ModelSaver()]])
@pytest.mark.slow
def test_a_time_limit_pauses_and_the_same_command_resumes(savers, server, monkeypatch):
    from flowtrain.loop import actions

    ticks = itertools.count()
    monkeypatch.setattr(actions, "time", type("Clock", (), {"monotonic": lambda: next(ticks)}))
    stops = []
    while not Path("run/finished.json").exists():
        callbacks = TimeLimit(minutes=0.1), validation(), SendStat(server.url, "loss"), *savers
        stops.append(trained(*callbacks, max_epoch=6).global_step)
        state = json.loads(Path("run/status.json").read_text())["state"]
        assert state == ("finished" if stops[-1] == 24 else "stopped")
    assert len(stops) > 2
    assert len(server.posted("stopped")) == len(stops) - 1
    assert "time limit of 6.0s" in server.posted("stopped")[0]["text"]
    whole = trained(validation(), max_epoch=6, log_dir="whole")
    assert_identical(trainer(resume="anyway").state, whole.state)
    assert stats_rows() == stats_rows("whole")


def test_a_pause_lets_the_steps_other_hooks_run_and_the_same_trainer_go_on():
    def pause(self):
        raise PauseTraining

    run = trained(hooks("evaluate", trigger=pause), validation())
    assert (run.global_step, len(history(run, "validation_loss"))) == (4, 1)
    assert not Path("run/finished.json").exists()
    run.train()
    assert Path("run/finished.json").exists()
    assert_identical(run.state, trained(log_dir="whole").state)


def test_a_paused_run_with_no_saver_resumes():
    def pause(self):
        if self.epoch_num == 1:
            raise PauseTraining

    assert [trained(hooks(trigger=pause)).global_step for _ in range(2)] == [4, 8]


def test_a_look_at_the_raw_weights_does_not_change_what_the_best_checkpoint_gives():
    look = hooks(trigger=lambda self: self.trainer.evaluate(flow(), ScalarStats(), averaged=False))
    run = trainer(validation(), look, MinSaver("validation_loss"), ema_decay=0.9)
    assert run.monitors.get_history("validation_loss") == []
    run.train()
    best = run.evaluate(weights=ParamRestore("run/min-validation_loss"))
    assert_close(best["validation_loss"], min(history(run, "validation_loss")))


def test_a_signal_while_the_callbacks_close_still_ends_the_script():
    with pytest.raises(SystemExit):
        trained(hooks(on_close=lambda self: signal.raise_signal(signal.SIGTERM)))
    assert Path("run/finished.json").exists()


def test_max_steps_ends_in_mid_epoch_and_raising_it_equals_one_longer_run(capsys):
    for steps in (6, 6, 11):
        run = trained(ModelSaver(), validation(), max_steps=steps, max_epoch=None)
        assert run.global_step == run.progress.last_step == steps
    assert "it reached max_steps=6. Raise max_steps" in capsys.readouterr().out
    assert os.path.isdir("run/checkpoints/step-11")
    whole = trained(validation(), max_steps=11, max_epoch=9, log_dir="whole")
    assert_identical(run.state, whole.state)
    assert stats_rows() == stats_rows("whole")
    assert trained(max_steps=11, max_epoch=2, log_dir="epochs").global_step == 8


def test_max_steps_needs_no_epoch_length_and_lets_a_stopped_run_go_on():
    endless = DataFromGenerator(lambda: itertools.cycle(flow()))
    for steps in (4, 10):
        options = {"dataflow": endless, "max_steps": steps, "max_epoch": None, "log_dir": "endless"}
        run = trained(ModelSaver(), validation(), **options)
    assert [step for step, _ in run.monitors.get_history("validation_loss")] == [4, 10]

    def stop(self):
        if self.epoch_num == 1:
            raise StopTraining

    ends = [trained(ModelSaver(), hooks(trigger=stop), max_steps=n).global_step for n in (6, 6, 7)]
    assert ends == [4, 4, 7]


def test_hyperparameters_are_read_and_assigned():
    def halve(self):
        self.trainer.hyperparams["learning_rate"] *= 0.5

    run = trained(hooks(trigger=halve), model=linear(optimizer=injected(0.5, momentum=0.25)))
    assert history(run, "learning_rate") == [0.5] * 4 + [0.25] * 4
    assert dict(run.hyperparams) == {"learning_rate": 0.125, "momentum": 0.25}
    assert "lr" not in run.hyperparams
    with pytest.raises(KeyError, match="Did you mean 'momentum'"):
        run.hyperparams["momentun"] = 0.1
    with pytest.raises(ValueError, match="not a finite number"):
        run.hyperparams["momentum"] = np.nan


def test_a_users_own_guard_rolls_back_with_a_lower_rate_and_sends_an_alert(server):
    def check(self):
        if self.global_step == 8 and not self.trainer.progress.rollbacks:
            self.trainer.request_rollback(7, reason="Not to my taste.")

    def on_event(self, event):
        if event.kind == "rollback":
            self.trainer.hyperparams["learning_rate"] = 0.25
            self.trainer.alert("Trying a lower rate.")

    def lower(self):
        self.trainer.hyperparams["learning_rate"] = 0.25

    options, guard = (
        {"model": linear(optimizer=injected(0.5))},
        hooks(trigger=check, on_event=on_event),
    )
    run = trained(ModelSaver(), guard, SendStat(server.url, "loss"), **options)
    assert_identical(run.state, trained(hooks(trigger=lower), log_dir="whole", **options).state)
    assert stats_rows() == stats_rows("whole")
    assert "Not to my taste. Went back to step 4" in server.posted("diverged")[0]["text"]
    assert "Trying a lower rate." in server.posted("alert")[0]["text"]
    for savers in ([], [PeriodicTrigger(ModelSaver(1), every_k_steps=7)]):
        with pytest.raises(RuntimeError, match="no checkpoint from before step 7"):
            trained(guard, *savers, log_dir=f"without{len(savers)}", **options)


def test_evaluate_takes_any_data_and_any_weights_and_keeps_none():
    run, data, other = trained(ema_decay=0.9), arrays(13, 5), {"w": np.ones((4, 3), np.float32)}
    before = run.params
    for options, weights in (
        ({}, run.state.average),
        ({"averaged": False}, before),
        ({"weights": ParamRestore(other)}, other),
    ):
        stats = run.evaluate(flow(13, 4, seed=5), ScalarStats(), prefix="test", **options)
        assert_close(
            stats, {"test_loss": numpy_loss(data["x"] @ weights["w"], data["label"]).mean()}
        )
    assert_identical(run.params, before)


def test_loss_runs_only_once_an_inferencer_reads_the_values():
    class Late(Inferencer):
        def reset(self):
            self.losses = []

        def update(self, outputs, values, batch):
            if batch["id"][0] >= 8:
                self.losses.extend(values["loss"])

        def result(self):
            return {"late": np.sum(self.losses)}

    run, data = trainer(devices=2), arrays(41, 5)
    expected = numpy_loss(data["x"] @ run.params["w"], data["label"])[8:].sum()
    assert_close(run.evaluate(flow(41, 4, seed=5), Late()), {"late": expected}, 1e-4)


def test_callbacks_and_inferencers_log_histograms_texts_and_figures():
    text, numbers = "<b>*not* markup</b>\n# é", np.array([0.0, 1, 1, 4, np.nan, np.inf])

    class Media(Inferencer):
        def update(self, outputs, values, batch):
            pass

        def result(self):
            figure = Figure((2, 1), dpi=50, facecolor="red")
            self.trainer.monitors.put_figure("figure", figure)
            self.trainer.monitors.put_text("text", text)
            self.trainer.monitors.put_histogram("numbers", numbers)
            return {}

    class Collect(Monitor):
        def process_text(self, name, step, text):
            texts.append((name, step, text))

    texts = []
    own = hooks(trigger=lambda s: s.trainer.monitors.put_histogram("own", [2, 3], edges=[0, 1, 5]))
    trained(InferenceRunner(flow(), Media()), Collect(), own)
    assert texts == [("text", 4, text), ("text", 8, text)]  # and none from the trial
    board = tensorboard()
    histogram = board.Histograms("numbers")[1].histogram_value
    counts, edges = np.histogram([0, 1, 1, 4], 32)
    assert (histogram.bucket, histogram.bucket_limit) == (counts.tolist(), edges[1:].tolist())
    assert board.Histograms("own")[0].histogram_value.bucket == [2, 3]
    picture = np.array(Image.open(io.BytesIO(board.Images("figure")[0].encoded_image_string)))
    assert (picture.shape, picture[0, 0].tolist()) == ((50, 100, 4), [255, 0, 0, 255])
    from tensorboard.plugin_util import markdown_to_safe_html

    page = markdown_to_safe_html(board.Tensors("text")[0].tensor_proto.string_val[0])
    assert re.fullmatch(r"<pre>&lt;b&gt;\*not\* markup&lt;/b&gt;\n# é</pre>", page)


def test_a_histogram_takes_values_that_are_too_close_for_its_bins():
    cases = {"rounding": [0.1 + 0.2, 0.3], "mask": [-1e30] * 3, "same": [2.0] * 2, "nan": [np.nan]}
    found = {}

    class Collect(Monitor):
        def trigger(self):
            for name, values in cases.items():
                self.trainer.monitors.put_histogram(name, values)

        def process_histogram(self, name, step, counts, edges):
            found[name] = counts, edges

    trained(Collect(), max_epoch=1)
    for name in ("rounding", "mask"):
        (counts, edges), values = found[name], cases[name]
        assert counts.sum() == len(values)
        assert edges[0] < min(values) <= max(values) < edges[-1]
    np.testing.assert_equal(found["same"], np.histogram([2, 2], 32))
    np.testing.assert_equal(found["nan"], np.histogram([], 32))


@pytest.mark.parametrize(
    ("message", "put"),
    [
        ("needs 3 rising edges", lambda m: m.put_histogram("h", [1, 2], edges=[0, 1])),
        ("takes a string", lambda m: m.put_text("t", b"bytes")),
        ("takes a name first", lambda m: m.put_text(None, "text")),
        ("use put_image", lambda m: m.put_figure("f", np.zeros((2, 2)))),
    ],
)
def test_bad_media_are_refused(message, put):
    with pytest.raises((TypeError, ValueError), match=message):
        put(trainer().monitors)
