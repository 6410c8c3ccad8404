"""A notebook's habits: trainers, configs and callbacks that are used again."""

from pathlib import Path

import pytest

from flowtrain import SyncMultiDeviceTrainer
from flowtrain.callbacks import (
    EarlyStopping,
    MinSaver,
    ModelSaver,
    PeriodicTrigger,
    ScheduledHyperParamSetter,
)
from tests.helpers import (
    config,
    flow,
    hooks,
    injected,
    linear,
    stats_rows,
    trained,
    trainer,
    validation,
)


def stateful():
    return [
        PeriodicTrigger(ModelSaver(), every_k_steps=3),
        validation(),
        MinSaver("validation_loss"),
        EarlyStopping("validation_loss", 1),
        ScheduledHyperParamSetter("learning_rate", [(1, 0.05)]),
    ]


@pytest.mark.slow
def test_one_config_trains_alike_each_time():
    shared = config(*stateful(), model=linear(optimizer=injected()), resume=False, max_epoch=3)
    runs = []
    for _ in range(2):
        SyncMultiDeviceTrainer(shared, 1).train()
        runs.append(stats_rows())
    assert runs[0] == runs[1]
    assert len(runs[0]) == 12


@pytest.mark.slow
def test_trainers_that_share_callbacks_can_take_turns():
    shared, slow = stateful(), {"model": linear(optimizer=injected(0.01))}
    first = trained(*shared, **slow)
    scores = first.evaluate()
    second = trained(*shared, model=linear(optimizer=injected(1.0)), log_dir="second")
    assert first.evaluate() == scores != second.evaluate()
    first.config.max_epoch = 4
    first.train()
    trained(*stateful(), **slow, max_epoch=4, log_dir="whole")
    assert stats_rows() == stats_rows("whole")
    assert Path("run/min-validation_loss/step-16").is_dir()


def test_a_callback_cannot_serve_two_trainers_at_once():
    shared = validation()
    with pytest.raises(RuntimeError, match="Another trainer is training with this InferenceRunner"):
        trained(shared, hooks(trigger=lambda self: trained(shared, log_dir="inner")))


def test_training_on_keeps_what_before_train_would_reset():
    counter = hooks(
        before_train=lambda self: setattr(self, "count", 0),
        trigger=lambda self: setattr(self, "count", self.count + 1),
        state_dict=lambda self: self.count,
        load_state_dict=lambda self, count: setattr(self, "count", count),
    )
    run = trained(counter)
    run.config.max_epoch = 5
    run.train()
    assert counter.count == 5


@pytest.mark.parametrize(
    ("name", "edit"),
    [
        ("dataflow", lambda config: setattr(config, "dataflow", flow())),
        ("log_dir", lambda config: setattr(config, "log_dir", "other")),
        ("resume", lambda config: setattr(config, "resume", False)),
    ],
)
def test_an_edit_that_could_have_no_effect_is_refused(name, edit):
    run = trained(validation())
    edit(run.config)
    for use in (run.train, run.evaluate):
        with pytest.raises(RuntimeError, match=f"config.{name} has changed.*new trainer"):
            use()


def test_a_trainer_whose_folder_has_moved_on_is_refused():
    stale = trained(ModelSaver())
    trained(ModelSaver(), max_epoch=5)
    stale.config.max_epoch = 3
    for callbacks in (stale.config.callbacks, []):
        stale.config.callbacks = callbacks
        with pytest.raises(RuntimeError, match="changed after this trainer"):
            stale.train()
    assert len(stats_rows()) == 20


def test_evaluating_untrained_weights_says_so(capsys):
    run = trainer(validation())
    run.evaluate()
    run.train()
    run.evaluate()
    assert capsys.readouterr().out.count("neither trained nor restored") == 1
