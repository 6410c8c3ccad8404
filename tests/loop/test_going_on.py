"""A trainer in a notebook: its own folder, its summary, and `train()` after a mended callback."""

import sys
from pathlib import Path

import jax
import pytest

from flowtrain import SyncMultiDeviceTrainer, TrainConfig
from flowtrain.callbacks import Callback, EarlyStopping, ModelSaver, Monitor, StepCallback
from tests.helpers import (
    Crash,
    assert_identical,
    flow,
    hooks,
    injected,
    linear,
    scripted,
    stats_rows,
    trained,
    trainer,
    validation,
)


class Tally(Callback):
    """It fails at the end of the second epoch, until it is mended."""

    def __init__(self, is_broken=True):
        self.is_broken = is_broken

    def before_train(self):
        self.count, self.seen = 0, {"loss": []}

    def trigger(self):
        self.count += 1
        self.seen["loss"].append(self.trainer.monitors.get_latest("loss"))
        self.trainer.monitors.put_scalar("tally", self.count + sum(self.seen["loss"]))
        if self.is_broken and self.epoch_num == 2:
            raise Crash


def assert_as_unbroken(done, *callbacks, **options):
    unbroken = trained(*callbacks, log_dir="unbroken", **options)
    assert_identical(done.params, unbroken.params)
    assert stats_rows() == stats_rows("unbroken")


@pytest.mark.parametrize("resume", [True, False])
@pytest.mark.parametrize("is_replaced", [False, True])
def test_train_goes_on_from_the_hook_that_raised(is_replaced, resume, calls):
    run = trainer(validation(), tally := Tally(), max_epoch=3, resume=resume)
    with pytest.raises(Crash):
        run.train()
    assert "step 8 of 12, epoch 2; train() goes on" in repr(run)
    if is_replaced:
        run.config.callbacks[1] = Tally(is_broken=False)
    else:
        tally.is_broken = False
    run.train()
    assert (sum(calls), len(run.monitors.get_history("tally"))) == (12, 3)
    assert_as_unbroken(run, validation(), Tally(is_broken=False), max_epoch=3)


def fails_once(step):
    failed = []

    def check(at):
        if at == step and not failed:
            failed.append(at)
            raise Crash

    return check


class Looker(StepCallback):
    def __init__(self, check):
        self.check = check

    def inside_step(self, step):
        return step.values["loss"].max()

    def after_step(self, global_step, result):
        self.check(global_step)
        self.trainer.monitors.put_scalar("worst", result)


class Listener(Monitor):
    def __init__(self, check):
        self.check = check

    def process_scalars(self, records):
        for record in records:
            self.check(record.step)


class Halver(Callback):
    """Its state is an attribute that it does not have at first, and a list."""

    rate = 0.1

    def __init__(self):
        self.rates = []

    def trigger(self):
        self.rate /= 2
        self.rates.append(self.rate)
        self.trainer.hyperparams["learning_rate"] = sum(self.rates)


def filler(check):
    def trigger_step(self, metrics):
        self.steps.append(self.global_step)
        self.trainer.monitors.put_scalar("count", len(self.steps))
        check(self.global_step)

    (callback := hooks(trigger_step=trigger_step)).steps = []
    return callback


def changer(check):
    def trigger(self):
        self.trainer.params = jax.tree.map(lambda x: x / 2, self.trainer.params)
        self.trainer.hyperparams["learning_rate"] /= 2
        check(self.global_step)

    return hooks(trigger=trigger)


@pytest.mark.parametrize("savers", [[], [ModelSaver()]], ids=["no saver", "a saver"])
@pytest.mark.parametrize("make", [Looker, Listener, filler, changer])
def test_an_error_in_mid_change_goes_back_to_the_last_checkpoint(make, savers):
    options = {"model": linear(optimizer=injected()), "max_epoch": 3}
    run = trainer(make(fails_once(8)), Halver(), *savers, **options)
    with pytest.raises(Crash):
        run.train()
    assert "train() goes back to the last checkpoint" in repr(run)
    run.train()
    assert_as_unbroken(run, make(fails_once(None)), Halver(), **options)


def test_going_back_keeps_the_weights_that_were_assigned_before_the_launch():
    run, unbroken = trainer(Listener(fails_once(4))), trainer(log_dir="unbroken")
    run.params = unbroken.params = jax.tree.map(lambda x: 0 * x, run.params)
    with pytest.raises(Crash):
        run.train()
    run.train()
    unbroken.train()
    assert_identical(run.params, unbroken.params)


def test_weights_that_were_assigned_to_a_failed_run_are_not_dropped():
    run = trainer(Listener(fails_once(4)))
    with pytest.raises(Crash):
        run.train()
    run.params = jax.tree.map(lambda x: 0 * x, run.params)
    for _ in range(2):
        with pytest.raises(RuntimeError, match="its new weights would be lost"):
            run.train()


def test_a_stop_that_came_before_the_error_still_holds():
    def report(self):
        self.seen = [*getattr(self, "seen", []), 1]
        check(self.global_step)

    check, errors = fails_once(8), scripted("error", [1, 2, 0, 0])
    run = trainer(errors, EarlyStopping("error", 1), hooks("report", trigger=report), max_epoch=4)
    with pytest.raises(Crash):
        run.train()
    run.train()
    assert run.global_step == 8


def test_a_callback_may_be_added_to_a_finished_run_that_has_no_saver(calls):
    run = trained()
    run.config.callbacks.append(validation())
    with pytest.raises(RuntimeError, match="only train"):
        run.evaluate()
    run.config.max_epoch = 3
    run.train()
    assert (sum(calls), len(run.monitors.get_history("validation_loss"))) == (12, 1)


def test_a_generator_goes_on_but_cannot_go_back():
    def batches():
        yield from [*flow(160)]

    def make(*callbacks, **options):
        return trainer(*callbacks, dataflow=batches(), steps_per_epoch=4, **options)

    run = make(tally := Tally())
    with pytest.raises(Crash):
        run.train()
    run.config.callbacks = []
    with pytest.raises(RuntimeError, match="its data is an iterator"):
        run.train()
    run.config.callbacks, tally.is_broken = [tally], False
    run.train()
    assert_as_unbroken(run, Tally(is_broken=False), dataflow=batches(), steps_per_epoch=4)


def test_without_a_script_each_trainer_has_a_folder_of_its_own(monkeypatch):
    monkeypatch.setattr(sys, "argv", [""])
    config = TrainConfig(model=linear(), dataflow=flow(), callbacks=[ModelSaver()], max_epoch=1)
    first, second = SyncMultiDeviceTrainer(config, 1), SyncMultiDeviceTrainer(config, 1)
    assert "not started" in repr(second)
    first.train()
    assert (first.global_step, second.global_step) == (4, 0)
    assert [*Path("train_log").absolute().iterdir()] == [first.log_dir] != [second.log_dir]


def test_a_script_must_have_a_folder_that_it_can_find_again(monkeypatch):
    monkeypatch.setattr(sys, "argv", [__file__])
    with pytest.raises(TypeError, match="log_dir must be a path"):
        trainer(log_dir=None)


def test_the_summary():
    done = trained(ModelSaver(), scripted("error", [0.25, 0.5]))
    assert repr(done).splitlines()[1:] == [
        f"  folder     {done.log_dir}",
        "  model      FunctionalModel, 12 parameters",
        "  callbacks  ModelSaver, Mine",
        "  progress   finished at step 8 of 8, epoch 2: it reached max_epoch=2",
        f"  loss       {stats_rows()[-1]['loss']:.4g}",
        f"  wrong      {stats_rows()[-1]['wrong']:.4g}",
        "  error      0.5 (best 0.25)",
    ]
    done.config.max_epoch = 3
    assert "step 8 of 12, epoch 2; train() goes on" in repr(done)
