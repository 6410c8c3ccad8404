"""`trainer.replay`, against what a callback saw while the run trained."""

import json
from pathlib import Path

import jax
import numpy as np
import optax
import pytest

from flowtrain import AsyncMultiDeviceTrainer, Branch, ParamRestore, ShardedTrainer
from flowtrain.callbacks import (
    Callback,
    DivergenceGuard,
    ModelSaver,
    ScheduledHyperParamSetter,
    SendStat,
    StatMonitorParamSetter,
    StepCallback,
    Unfreeze,
)
from flowtrain.dataflow import BatchData, DataFromArrays, LiveData, RandomMapData
from tests.helpers import (
    Mlp,
    arrays,
    assert_identical,
    config,
    history,
    hooks,
    injected,
    linear,
    trained,
    trainer,
    validation,
)


class Witness(StepCallback):
    """Keeps each step's batch, and the weights after it."""

    def __init__(self):
        self.seen = {}

    def inside_step(self, step):
        return step.batch["x"], step.params

    def after_step(self, global_step, result):
        self.seen[global_step] = result


def noisy(data=None):
    def jitter(point, rng):
        return {**point, "x": point["x"] + rng.normal(size=4).astype(np.float32) / 10}

    return BatchData(RandomMapData(DataFromArrays(data or arrays(), shuffle=True), jitter), 16)


def snapshot(folder="run"):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


def assert_replays(done, witness, steps):
    for step in steps:
        past = done.replay(step)
        assert past.matches_log is True
        assert past.state.step == step - 1
        assert_identical(past.batch["x"], witness.seen[step][0])
        if step > 1:
            assert_identical(past.state.params, witness.seen[step - 1][1])


@pytest.mark.parametrize("kind", ["linen", "nnx"])
@pytest.mark.slow
def test_any_step_comes_back_and_nothing_is_written_or_sent(kind, server, capsys):
    def make(*more):
        callbacks = ModelSaver(2), validation(), SendStat(f"http://{server.host}/", "loss"), *more
        options = {"model": Mlp(kind), "dataflow": noisy(), "max_epoch": 4, "ema_decay": 0.9}
        return trainer(*callbacks, devices=4, **options)

    (done := make(witness := Witness())).train()
    files, sent, params = snapshot(), len(server.requests), done.params
    capsys.readouterr()
    assert_replays(done, witness, [1, 7, 13, 16])
    assert_replays(make(), witness, [14])  # in a new trainer
    assert done.replay(7).loss == history(done, "loss")[6]
    assert (snapshot(), len(server.requests), capsys.readouterr().out) == (files, sent, "")
    assert_identical(done.params, params)


def test_it_starts_at_the_checkpoint_before_the_step(calls):
    done = trained(ModelSaver(), max_epoch=4)
    for step, taken in [(4, 4), (5, 1), (12, 4), (15, 3)]:
        calls.clear()
        done.replay(step)
        assert sum(calls) == taken


def test_hyperparameters_follow_the_log_whoever_set_them():
    def steer(self):
        self.trainer.hyperparams["learning_rate"] *= 0.7

    callbacks = [
        ScheduledHyperParamSetter("momentum", [(0, 0.8), (6, 0.5)], step_based=True),
        StatMonitorParamSetter("learning_rate", "validation_loss", lambda x: x / 2, 9, 2),
        hooks(trigger=steer),
        validation(),
        witness := Witness(),
    ]
    done = trained(*callbacks, model=linear(optimizer=injected(momentum=0.9)), max_epoch=4)
    assert_replays(done, witness, [1, 5, 7, 16])
    assert done.replay(5).state.opt_state.hyperparams["learning_rate"] == np.float32(0.07)


def test_a_command_is_replayed():
    def make(*more, **options):
        return trainer(*more, model=linear(optimizer=injected(momentum=0.9)), **options)

    make(ModelSaver(None), max_epoch=1).train()
    (done := make(ModelSaver(None), witness := Witness())).send_command("set momentum=0.1")
    done.train()
    witness.seen[4] = None, done.replay(5).state.params
    assert_replays(make(), witness, [8])


@pytest.mark.slow
def test_unfreezing_and_skipped_batches_are_replayed():
    data = arrays(128)
    data["x"][70] = np.nan
    callbacks = [ModelSaver(), DivergenceGuard(), Unfreeze("^hidden", 1), witness := Witness()]
    options = {"model": Mlp(), "dataflow": noisy(data), "freeze": "^hidden", "max_steps": 10}
    done = trained(*callbacks, **options)
    assert done.progress.rollbacks
    assert_replays(done, witness, [6, 8, 10])


class Shrink(Callback):
    """It changes the weights, by a factor that is its own state."""

    state_per_run, factor = True, 0.9

    def trigger(self):
        self.factor -= 0.1
        self.trainer.params = jax.tree.map(lambda x: x * self.factor, self.trainer.params)

    def state_dict(self):
        return self.factor

    def load_state_dict(self, state):
        self.factor = state


def test_a_callback_that_changes_the_weights_is_reported_until_it_is_declared(capsys):
    done = trained(shrink := Shrink(), witness := Witness(), max_epoch=3)
    assert done.replay(4).matches_log is True
    assert done.replay(7).matches_log is False
    out = capsys.readouterr().out
    assert "The replay differs from the run: at step 5 " in out
    assert "runs_in_replay = True" in out
    shrink.runs_in_replay = True
    assert done.replay(10).matches_log is True
    assert_identical(done.replay(11).state.params, witness.seen[10][1])
    assert (shrink.factor, shrink.trainer) == (pytest.approx(0.6), done)


def test_other_data_is_reported_with_its_cause(capsys):
    trained(ModelSaver(), dataflow=noisy())
    capsys.readouterr()
    assert trainer(dataflow=noisy(arrays(seed=5))).replay(6).matches_log is False
    out = capsys.readouterr().out
    assert "at step 5 " in out
    assert "the training data has changed" in out
    assert "Callbacks that are gone" not in out


def test_with_no_log_it_says_that_nothing_was_checked(capsys):
    assert trained(ModelSaver(), default_callbacks=[]).replay(6).matches_log is True  # from memory
    assert trainer(default_callbacks=[]).replay(6).matches_log is None
    assert "could not be checked" in capsys.readouterr().out


def test_a_damaged_checkpoint_or_line_is_passed_over():
    trained(ModelSaver(), witness := Witness())
    Path("run/checkpoints/step-4/contents.json").write_text("{")
    lines = Path("run/stats.jsonl").read_text().splitlines()
    Path("run/stats.jsonl").write_text("\n".join([*lines[:2], "oops", *lines[3:], '{"glo']))
    assert json.loads(lines[2])["global_step"] == 3
    assert_replays(trainer(), witness, [6])


def test_a_run_that_began_with_other_weights_or_as_a_branch():
    trained(ModelSaver(), log_dir="parent")
    done = trained(witness := Witness(), session_init=ParamRestore("parent"))
    assert_replays(done, witness, [3])
    branch = trained(
        witness := Witness(), session_init=Branch("parent"), log_dir="branch", max_epoch=3
    )
    assert_replays(branch, witness, [11])
    with pytest.raises(ValueError, match=r"began after step 8.* the run that it came from"):
        branch.replay(5)


@pytest.mark.parametrize(
    "make",
    [
        lambda config: ShardedTrainer(config, 4, fsdp=2),
        lambda config: AsyncMultiDeviceTrainer(config, 4, sync_every=3, outer=optax.sgd(0.7)),
    ],
)
@pytest.mark.slow
def test_the_other_trainers(make):
    (done := make(config(ModelSaver(), model=Mlp(), dataflow=noisy(), max_epoch=3))).train()
    for step in (3, 11):
        past = done.replay(step)
        assert (past.matches_log, past.loss) == (True, history(done, "loss")[step - 1])


def test_live_data_is_made_again():
    ds = LiveData(lambda rng: arrays(16, int(rng.integers(1000))))
    done = trained(witness := Witness(), dataflow=ds, steps_per_epoch=4)
    assert_replays(done, witness, [6])


def test_a_callback_may_replay_and_the_run_goes_on_unchanged():
    found = []
    look_back = hooks(trigger=lambda self: found.append(self.trainer.replay(self.global_step)))
    done = trained(look_back, ModelSaver(), model=Mlp())
    assert [past.matches_log for past in found] == [True, True]
    assert_identical(done.params, trained(model=Mlp(), log_dir="plain").params)


@pytest.mark.parametrize(
    ("step", "message"), [(9, "has taken 8 steps, so it has no step 9"), (0, "step must be")]
)
def test_a_step_that_the_run_has_not_taken_is_refused(step, message):
    with pytest.raises(ValueError, match=message):
        trained().replay(step)
