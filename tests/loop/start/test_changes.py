"""Resuming when the data, the settings or the place are not quite what they were."""

import collections
import os
import signal
from pathlib import Path

import numpy as np
import optax
import pytest

from flowtrain import ParamRestore, SaverRestore, export_weights
from flowtrain.callbacks import EarlyStopping, MinSaver, ModelSaver, ScheduledHyperParamSetter
from flowtrain.dataflow import BatchData, DataFlow, DataFromArrays, MapData
from tests.helpers import (
    arrays,
    assert_close,
    assert_identical,
    classify,
    history,
    hooks,
    injected,
    linear,
    trained,
    trainer,
    validation,
)


@pytest.mark.parametrize("kind", [list, np.array])
def test_a_stream_may_shuffle_its_items_in_place(kind):
    class Stream(DataFlow):
        def __init__(self):
            self.order, self.data = kind(range(64)), arrays()

        def __iter__(self):
            self.rng.shuffle(self.order)
            return ({name: x[i] for name, x in self.data.items()} for i in self.order)

    def run(**options):
        return trained(ModelSaver(), dataflow=BatchData(Stream(), 16), steps_per_epoch=3, **options)

    run()
    assert_identical(run(max_epoch=5).params, run(max_epoch=5, log_dir="whole").params)


def mapped(drops=True):
    return BatchData(MapData(DataFromArrays(arrays(160)), lambda point: point, drops=drops), 16)


@pytest.mark.parametrize("drops", [True, False])
def test_a_promise_not_to_drop_does_not_move_the_position(drops):
    model = linear(lambda o, batch, ctx: {**classify(o, batch, ctx), "first": batch["id"].min()})
    for epochs, promise in ((4, drops), (5, not drops)):
        options = {"model": model, "steps_per_epoch": 3, "max_epoch": epochs}
        run = trained(ModelSaver(), dataflow=mapped(promise), **options)
    assert history(run, "first") == [16 * step % 160 for step in range(15)]


def test_an_epoch_is_a_pass_again_once_steps_per_epoch_is_removed():
    trained(ModelSaver(), dataflow=mapped(), steps_per_epoch=2, max_epoch=1)
    assert trained(ModelSaver(), dataflow=mapped()).global_step == 12


@pytest.mark.parametrize("restore", [SaverRestore, ParamRestore])
def test_a_moved_project_resumes_its_own_run(restore):
    trained(ModelSaver(), log_dir="old/base", max_epoch=1)
    trained(ModelSaver(), log_dir="old/run", session_init=restore("old/base"), max_epoch=5)
    os.rename("old", "new")
    run = trainer(ModelSaver(), log_dir="new/run", session_init=restore("new/base"), max_epoch=6)
    assert run.global_step == 20
    run.train()
    assert "Restored step 20" in Path("new/run/log.log").read_text()


def test_kinds_of_dict_come_back_with_their_keys():
    def keeper():
        def trigger(self):
            self.state["lists"][self.epoch_num].append(1)
            self.state["order"].move_to_end("a")

        state = {"lists": collections.defaultdict(list), "order": collections.OrderedDict(a=1, b=2)}
        load = {"load_state_dict": lambda self, state: setattr(self, "state", state)}
        return hooks(state=state, trigger=trigger, state_dict=lambda self: self.state, **load)

    trained(ModelSaver(), keeper())
    trained(ModelSaver(), resumed := keeper(), max_epoch=3)
    assert resumed.state["lists"] == {1: [1], 2: [1], 3: [1]}
    assert [*resumed.state["order"].items()] == [("b", 2), ("a", 1)]


def test_a_new_initial_rate_does_not_undo_a_schedule(capsys):
    for epochs, rate in ((2, 0.1), (3, 0.05)):
        schedule = ScheduledHyperParamSetter("learning_rate", [(1, 0.001)])
        model = linear(optimizer=injected(rate))
        run = trained(ModelSaver(), schedule, model=model, max_epoch=epochs, resume="anyway")
    assert_close(history(run, "learning_rate"), [0.1] * 4 + [0.001] * 8)
    assert "its schedule has taken over" in capsys.readouterr().out


@pytest.mark.parametrize("averaged", [True, False])
def test_the_best_checkpoint_gives_the_weights_that_were_scored(averaged):
    run = trained(validation(averaged=averaged), MinSaver("validation_loss"), ema_decay=0.9)
    export_weights("run/min-validation_loss", "best.npz")
    best = trainer(validation(), log_dir="other", session_init=ParamRestore("best.npz"))
    assert_close(best.evaluate()["validation_loss"], min(history(run, "validation_loss")))


def test_a_signal_in_the_last_hook_finishes_the_run_and_ends_the_script():
    with pytest.raises(SystemExit) as ending:
        trained(
            ModelSaver(), hooks(trigger=lambda _: signal.raise_signal(signal.SIGTERM)), max_epoch=1
        )
    assert ending.value.code == 143
    assert Path("run/finished.json").exists()


def log():
    return Path("run/log.log").read_text()


def fold(seed=0):
    return BatchData(DataFromArrays(arrays(64, seed), shuffle=True), 16)


def test_a_finished_run_does_not_pass_for_another_experiment():
    first = trained(ModelSaver(), dataflow=fold())
    for change in ({"dataflow": fold(seed=1)}, {"model": linear(optimizer=optax.sgd(0.5))}):
        with pytest.raises(ValueError, match="another experiment"):
            trained(ModelSaver(), **{"dataflow": fold(), "max_epoch": 1, **change})
    assert_identical(trained(ModelSaver(), dataflow=fold()).params, first.params)
    assert "WARNING Nothing was trained" in log()


def test_a_stopped_run_that_had_no_limit_goes_on_once_it_is_given_one():
    def run(patience, **limits):
        stop = EarlyStopping("loss", patience, min_delta=100)
        return trained(ModelSaver(), stop, **{"max_epoch": None, **limits}).global_step

    assert run(1) == run(9) == run(9, max_epoch=2) == 8
    assert "Set max_epoch above 2" in log()
    assert run(9, max_epoch=3) == 12


def test_a_script_of_two_stages_with_their_own_data_can_be_run_again():
    for last in (2, 3):
        trained(ModelSaver(), dataflow=fold(), max_epoch=1, resume="anyway")
        run = trained(ModelSaver(), dataflow=fold(seed=1), max_epoch=last, resume="anyway")
    assert run.global_step == 12


def test_data_that_a_callback_fills_in_is_no_change():
    for epochs in (1, 2):
        data = {**arrays(), "guess": np.zeros(64)}
        fill = hooks(before_train=lambda self, data=data: data["guess"].fill(1))
        trained(ModelSaver(), fill, dataflow=BatchData(DataFromArrays(data), 16), max_epoch=epochs)
    assert "WARNING" not in log()
