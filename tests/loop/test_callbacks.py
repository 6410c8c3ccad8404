import itertools
import os
from pathlib import Path

import numpy as np
import pytest

from flowtrain import ParamRestore, Predictor, StopTraining
from flowtrain.callbacks import (
    Callback,
    EarlyStopping,
    MaxSaver,
    ModelSaver,
    Monitor,
    PeriodicTrigger,
    SendStat,
)
from flowtrain.dataflow import DataFromList, MapData
from tests.helpers import (
    arrays,
    assert_close,
    assert_identical,
    classify,
    flow,
    history,
    hooks,
    linear,
    numpy_loss,
    scripted,
    stats_rows,
    trained,
    validation,
)


def recorder(calls, label="", phase="act"):
    def hook(name):
        return lambda self, *_: calls.append((label + name, self.epoch_num, self.global_step))

    names = "before_train before_epoch trigger_step after_epoch trigger after_train on_error"
    return hooks(phase, **{name: hook(name) for name in names.split()})


def test_every_hook_fires_in_order():
    calls = []
    trained(recorder(calls), steps_per_epoch=2)
    epochs = [
        [
            ("before_epoch", e, s - 2),
            ("trigger_step", e, s - 1),
            ("trigger_step", e, s),
            ("after_epoch", e, s),
            ("trigger", e, s),
        ]
        for e, s in ((1, 2), (2, 4))
    ]
    assert calls == [("before_train", 0, 0), *epochs[0], *epochs[1], ("after_train", 2, 4)]


def test_phases_run_in_turn_and_a_wrapper_takes_the_phase_of_what_it_wraps():
    calls = []
    phases = ["save", "report", "decide", "act", "act", "evaluate"]
    callbacks = [recorder(calls, f"{phase}{i} ", phase) for i, phase in enumerate(phases)]
    callbacks[0] = PeriodicTrigger(callbacks[0], every_k_steps=4)
    callbacks[-1] = PeriodicTrigger(callbacks[-1], every_k_epochs=1)
    trained(*callbacks, max_epoch=1)
    order = [name.split()[0] for name, *_ in calls if name.endswith("trigger")]
    assert order == ["evaluate5", "act3", "act4", "decide2", "report1", "save0"]


@pytest.mark.slow
def test_every_order_of_saver_runner_callback_and_sendstat_gives_one_result(server):
    def shrink(self):
        loss = self.trainer.monitors.get_latest("validation_loss")
        self.trainer.params = {"w": self.trainer.params["w"] / (1 + loss)}
        self.trainer.monitors.put_scalar("size", abs(self.trainer.params["w"]).sum())

    results, model = [], linear()
    for number, order in enumerate(itertools.permutations(range(4))):
        server.requests.clear()
        sender = SendStat(server.url, ["validation_loss", "size"])
        callbacks = [ModelSaver(), validation(8), hooks(trigger=shrink), sender]
        folder = f"{number}/run"
        run = trained(*[callbacks[i] for i in order], model=model, log_dir=folder)
        saved = Predictor(model, ParamRestore(folder), lambda net, *_: net["w"], devices=1)(
            arrays(1)
        )
        assert_identical(saved, run.params["w"])
        results.append((saved.tolist(), stats_rows(folder), [m["stats"] for m in server.posted()]))
    assert len(results[0][2]) == 2
    assert results == [results[0]] * 24


def test_periodic_triggers(monkeypatch):
    from flowtrain.loop import actions

    now, fired = [0.0], {"steps": [], "epochs": [], "both": [], "seconds": []}
    monkeypatch.setattr(actions, "time", type("Clock", (), {"monotonic": lambda: now[0]}))

    def note(key):
        return hooks(trigger=lambda self: fired[key].append(self.global_step))

    trained(
        hooks("evaluate", trigger_step=lambda self, _: now.__setitem__(0, self.global_step)),
        PeriodicTrigger(note("steps"), every_k_steps=3),
        PeriodicTrigger(note("epochs"), every_k_epochs=2),
        PeriodicTrigger(note("both"), every_k_steps=6, every_k_epochs=1),
        PeriodicTrigger(note("seconds"), every_seconds=4.5),
        max_epoch=4,
    )
    assert fired == {
        "steps": [3, 6, 9, 12, 15],
        "epochs": [8, 16],
        "both": [4, 6, 8, 12, 16],
        "seconds": [6, 12],  # steps 6 and 12 are the first to begin 4.5 s after the last trigger
    }


@pytest.mark.parametrize(
    ("hook", "last_step"),
    [
        ("before_train", 0),
        ("before_epoch", 0),
        ("trigger_step", 1),
        ("after_epoch", 4),
        ("trigger", 4),
    ],
)
def test_stop_training_ends_normally_after_reports_and_saves(hook, last_step, server):
    def stop(self, *_):
        raise StopTraining("enough")

    calls, sender = [], SendStat(server.url, "validation_loss")
    run = trained(
        hooks(**{hook: stop}), ModelSaver(), validation(), sender, recorder(calls), max_epoch=None
    )
    assert run.global_step == last_step
    assert calls[-1][0] == "after_train"
    assert len(server.posted()) == (last_step == 4)
    assert "enough" in Path("run/log.log").read_text()
    if last_step:
        assert os.listdir("run/checkpoints") == [f"step-{last_step}"]


def test_epochs_are_only_a_period_and_no_batch_is_short():
    def loss(outputs, batch, ctx):
        return {**classify(outputs, batch, ctx), "first": batch["id"][0], "size": len(batch["id"])}

    for data in (flow(40), DataFromList([batch for batch in flow(40)])):
        run = trained(model=linear(loss), dataflow=data, steps_per_epoch=3)
        assert history(run, "first") == [0, 16, 0, 16, 0, 24]  # the tail takes its turn
        assert set(history(run, "size")) == {16}
        assert trained(dataflow=data).global_step == 4
    assert trained(dataflow=MapData(flow(64), lambda b: b if b["id"][0] else None)).global_step == 6


def test_a_callback_prunes_weights_and_validation_sees_them_pruned():
    class Prune(Callback):
        def trigger_step(self, metrics):
            params = self.trainer.params
            params["w"][abs(params["w"]) < np.median(abs(params["w"]))] = 0
            self.trainer.params = params

    run = trained(Prune(), validation(), devices=4)
    data, weights = arrays(21, 9), run.params["w"]
    assert (weights == 0).sum() == 6
    assert_close(
        history(run, "validation_loss")[-1], numpy_loss(data["x"] @ weights, data["label"]).mean()
    )


def test_a_callback_runs_the_live_model_and_keeps_copies():
    seen = []

    def look(self):
        seen.append((self.trainer.params, self.trainer.predict({"x": arrays(5)["x"]})))

    trained(hooks(trigger=look), devices=4)
    for params, outputs in seen:
        assert_close(outputs["logits"], arrays(5)["x"] @ params["w"])
    assert not np.allclose(seen[0][0]["w"], seen[1][0]["w"])


def test_trigger_step_and_monitors_see_each_value_once():
    class Collect(Monitor):
        def __init__(self):
            self.records, self.images = [], []

        def process_scalars(self, records):
            self.records += records

        def process_image(self, name, step, image):
            self.images.append((name, step, image.tolist()))

    def log(self, metrics):
        assert list(metrics) == ["loss", "wrong"]
        self.trainer.monitors.put_scalar("twice", 2 * metrics["loss"])
        self.trainer.monitors.put_scalar("on device", self.trainer.state.step)
        self.trainer.monitors.put_image("dot", [[0.5]])

    monitor = Collect()
    run = trained(hooks(trigger_step=log), monitor)
    assert history(run, "twice") == [2 * loss for loss in history(run, "loss")]
    assert run.monitors.get_history("on device") == [(step, step) for step in range(1, 9)]
    losses = [(r.step, r.scalars["loss"]) for r in monitor.records if "loss" in r.scalars]
    assert losses == run.monitors.get_history("loss")
    assert monitor.images == [("dot", step, [[[128]]]) for step in range(1, 9)]


def test_training_again_goes_on_as_one_longer_run():
    run = trained(validation(), max_epoch=1)
    run.config.max_epoch = 3
    run.train()
    whole = trained(validation(), max_epoch=3, log_dir="whole")
    assert_identical(run.params, whole.params)
    assert stats_rows() == stats_rows("whole")


@pytest.mark.parametrize("maximize", [False, True])
def test_early_stopping(maximize):
    values = np.array([5, 4, 3.95, 3, np.nan, 2.95, 3.5, 0]) * (-1 if maximize else 1)
    stopper = EarlyStopping("score", patience=3, min_delta=0.1, maximize=maximize)
    assert trained(stopper, scripted("score", values), max_epoch=8).epoch_num == 7


def test_early_stopping_counts_only_fresh_values():
    rare = PeriodicTrigger(scripted("score", [1] * 9), every_k_epochs=2)
    assert trained(EarlyStopping("score", 2, maximize=False), rare, max_epoch=9).epoch_num == 6


def test_early_stopping_sees_values_from_mid_epoch():
    values = iter([5, 1, 5, 5, 5, 0.5, 5, 6, 5, 0.1, 5, 7] + [3] * 20)
    put = hooks(
        "evaluate", ["v"], trigger=lambda self: self.trainer.monitors.put_scalar("v", next(values))
    )
    assert (
        trained(
            PeriodicTrigger(put, every_k_steps=1),
            EarlyStopping("v", 2, maximize=False),
            max_epoch=8,
        ).epoch_num
        == 5
    )


@pytest.mark.parametrize(
    ("name", "options", "saver", "epochs"),
    [
        ("val-accuracy", {}, False, 4),
        ("val-accuracy", {"maximize": False}, False, 2),
        ("score", {}, True, 4),
    ],
)
def test_early_stopping_knows_which_way_is_better(name, options, saver, epochs):
    callbacks = [scripted(name, [1, 2, 3, 2, 1]), EarlyStopping(name, 1, **options)]
    assert trained(*callbacks, *[MaxSaver(name)] * saver, max_epoch=5).epoch_num == epochs
