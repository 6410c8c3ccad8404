"""The same command resumes; a changed one is handled or refused by name."""

import collections
import os
import re
import shutil
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

from flowtrain import ParamRestore, Predictor, SaverRestore
from flowtrain.callbacks import (
    Callback,
    EarlyStopping,
    MinSaver,
    ModelSaver,
    PeriodicTrigger,
    ScheduledHyperParamSetter,
)
from flowtrain.dataflow import (
    BatchData,
    DataFlow,
    DataFromArrays,
    LocallyShuffleData,
    MapData,
    RepeatedData,
)
from tests.helpers import (
    ROOT,
    Crash,
    Mlp,
    arrays,
    assert_close,
    assert_identical,
    crash_at,
    flow,
    hooks,
    injected,
    linear,
    numpy_loss,
    scripted,
    stats_rows,
    tensorboard,
    trained,
    trainer,
    validation,
)


def saver(every=3):
    return PeriodicTrigger(ModelSaver(None), every_k_steps=every)


def crashed(*callbacks, step=7, **options):
    with pytest.raises(Crash):
        trained(saver(), *callbacks, crash_at(step), **options)


def files(folder):
    return {
        path.relative_to(folder): path.read_bytes()
        for path in Path(folder).rglob("*")
        if path.is_file()
    }


class Stream(DataFlow):
    done = 0

    def __iter__(self):
        while self.done < 70:
            self.done += 1
            yield {"x": self.rng.normal(size=4), "label": self.done % 3}

    def state_dict(self):
        return np.array([self.done])

    def load_state_dict(self, state):
        (self.done,) = state


@pytest.mark.parametrize(
    "data",
    [
        flow(70, shuffle=True),
        BatchData(Stream(), 16),
        RepeatedData(BatchData(LocallyShuffleData(Stream(), 9), 16), -1),
    ],
)
def test_a_resume_in_mid_epoch_equals_an_unbroken_run(data):
    options = {"model": Mlp(), "dataflow": data, "steps_per_epoch": 4, "max_epoch": 3}
    whole = trained(validation(), log_dir="whole", **options)
    crashed(validation(), step=8, **options)
    resumed = trained(saver(), validation(), **options)
    assert_identical(resumed.state, whole.state)
    assert resumed.monitors.get_history("loss") == whole.monitors.get_history("loss")
    assert stats_rows() == stats_rows("whole")
    assert [event.step for event in tensorboard().Scalars("loss")] == list(range(1, 13))
    assert '"global_step": 8' in Path("run/stats.abandoned.jsonl").read_text()


def test_a_resume_does_not_count_or_replay_a_filter():
    calls = []

    def data():
        return BatchData(
            MapData(DataFromArrays(arrays(40_000)), lambda p: calls.append(1) or p), 16
        )

    crashed(dataflow=data(), step=4, steps_per_call=1)
    calls.clear()
    crashed(dataflow=data(), step=5, steps_per_call=1)
    assert len(calls) < 2000


def test_any_callback_state_comes_back_as_it_was():
    Pair = collections.namedtuple("Pair", "a b")
    state = {
        "plain": [1, 2.5, None, True, "é", float("inf"), 2**80],
        3: (1, ()),
        (1, "a"): {},
        "numpy": np.arange(3, dtype=np.float64),
        "scalar": np.float32(1.5),
        "empty": np.zeros((0, 2)),
        "jax": jnp.ones(2, jnp.bfloat16),
        "key": jax.random.key(1),
        "pair": Pair(np.ones(1), 2),
    }
    loaded = []

    def keeper():
        return hooks(
            state_dict=lambda self: state, load_state_dict=lambda self, s: loaded.append(s)
        )

    crashed(keeper())
    trained(keeper())
    assert repr(loaded[0]) == repr(state)


def test_a_finished_run_says_so_and_goes_on_only_with_a_higher_limit(capsys):
    ended = []
    end = hooks(after_train=lambda self: ended.append(self.global_step))
    first = trained(saver(), end)
    before = files("run/checkpoints"), stats_rows()
    again = trained(saver(), end)
    assert re.search("is finished, at step 8.*resume=False", capsys.readouterr().out)
    assert (files("run/checkpoints"), stats_rows()) == before
    assert_identical(again.params, first.params)
    trained(saver(), end, max_epoch=3)
    trained(max_epoch=3, log_dir="whole")
    assert ended == [8, 12]
    assert stats_rows() == stats_rows("whole")
    assert not Path("run/stats.abandoned.jsonl").exists()


def test_after_train_is_not_lost_and_the_weights_that_it_sets_are_saved():
    def fail(self):
        raise Crash

    with pytest.raises(Crash):
        trained(saver(), hooks(after_train=fail))
    trained(
        saver(),
        hooks(after_train=lambda self: setattr(self.trainer, "params", {"w": np.ones((4, 3))})),
    )
    assert_close(trainer().params, {"w": np.ones((4, 3))})


@pytest.mark.parametrize("phase", ["evaluate", "save"])
def test_a_kill_while_the_callbacks_close_loses_no_stats(phase):
    as_a_kill_leaves_it = hooks(phase, on_close=lambda self: shutil.copytree("run", "killed"))
    trained(saver(), validation(), as_a_kill_leaves_it)
    trained(saver(), validation(), hooks(phase), log_dir="killed")
    assert stats_rows("killed") == stats_rows()
    assert "validation_loss" in stats_rows("killed")[-1]
    assert Path("killed/finished.json").exists()


def test_a_run_that_was_stopped_stays_stopped():
    def launch(**options):
        return trained(
            saver(),
            EarlyStopping("score", 1, maximize=False),
            scripted("score", [1, 2, 0, 5]),
            **options,
        )

    assert launch(max_epoch=3).epoch_num == launch(max_epoch=3).epoch_num == 2
    assert launch(max_epoch=9).epoch_num == 4


def test_starting_over_moves_the_old_run_aside_and_leaves_the_users_files():
    trained(saver(), validation(), MinSaver("validation_loss"))
    before = {name: data for name, data in files("run").items() if not name.name.startswith(".")}
    Path("run/notes.txt").write_text("mine")
    assert trained(saver(), resume=False, max_epoch=1, seed=5).global_step == 4
    (aside,) = Path("run/previous").iterdir()
    assert files(aside) == before
    assert Path("run/notes.txt").read_text() == "mine"
    assert len(stats_rows()) == 4


CHANGES = {
    "seed was 0 and is now 1": {"seed": 1},
    "batch size was 16 and is now 8": {"dataflow": flow(batch=8)},
    r"model has changed: head/kernel was float32\[8, 3\] and is now float32\[9, 3\]": {
        "model": Mlp(width=9)
    },
    "optimizer has changed": {"model": Mlp(optimizer=optax.sgd(0.1))},
    "frozen parameters": {"freeze": "head"},
    "did not begin with ParamRestore": {"session_init": ParamRestore({"head/bias": np.ones(3)})},
}


def test_changes_that_a_run_cannot_survive_are_refused_by_name():
    crashed(model=Mlp())
    before = files("run/checkpoints"), stats_rows()
    for message, change in CHANGES.items():
        with pytest.raises(ValueError, match=f"{message}.*resume=False"):
            trained(saver(), **{"model": Mlp(), **change})
    assert (files("run/checkpoints"), stats_rows()) == before


@pytest.mark.parametrize("optimizer", [injected, optax.sgd])
def test_a_new_initial_learning_rate_takes_effect_anyway(optimizer, capsys):
    crashed(model=linear(optimizer=optimizer(0.1)))
    crashed(model=linear(optimizer=optimizer(0.1)))
    assert "WARNING" not in capsys.readouterr().out
    start = trainer(model=linear(optimizer=optimizer(0.1))).params
    moved = trained(model=linear(optimizer=optimizer(0.0003)), resume="anyway").params["w"]
    assert 0 < abs(moved - start["w"]).max() < 0.001
    assert re.search(r"WARNING The run goes on, although.*0\.0003", Path("run/log.log").read_text())


def test_other_changes_are_handled_and_reported():
    crashed(EarlyStopping("loss", 5))
    resumed = trained(
        saver(),
        validation(),
        devices=4,
        steps_per_epoch=5,
        max_epoch=3,
        ema_decay=0.5,
        resume="anyway",
    )
    assert resumed.global_step == 13
    assert_close(resumed.params, trained(steps_per_epoch=13, max_epoch=1, log_dir="whole").params)
    log = Path("run/log.log").read_text()
    for text in (
        "afresh: InferenceRunner",
        "state: EarlyStopping(loss)",
        "device layout was 1 cpu device and is now 4 ",
        "had 4 steps",
        "ema_decay was None and is now 0.5",
    ):
        assert text in log


def test_a_resume_wins_over_the_session_init_that_the_run_began_with():
    np.savez("start.npz", w=np.ones((4, 3)))
    whole = trained(session_init=ParamRestore("start.npz"), log_dir="whole")
    crashed(session_init=ParamRestore("start.npz"))
    os.remove("start.npz")
    assert_identical(trained(saver(), session_init=ParamRestore("start.npz")).params, whole.params)


@pytest.mark.parametrize("source", ["run/checkpoints/step-3", "run/min-score"])
def test_a_new_saver_restore_is_obeyed_once(source):
    starts = []
    note = hooks(before_train=lambda self: starts.append(self.global_step))
    best = [MinSaver("score"), PeriodicTrigger(scripted("score", [1, 2, 3]), every_k_steps=3)]
    whole = trained(saver(), log_dir="other", max_epoch=3)
    trained(saver(), *best)
    last = files("run/checkpoints/step-8")
    for step in (4, 7, 11):
        crashed(note, step=step, session_init=SaverRestore(source), max_epoch=3)
    assert_identical(trained(saver(), note, max_epoch=3).params, whole.params)
    assert starts == [3, 3, 6, 9]
    (aside,) = Path("run/previous").glob("*/checkpoints/step-8")
    assert files(aside) == last
    steps = [row["global_step"] for row in stats_rows()]
    assert steps == list(range(steps[0], 13))


def test_a_run_of_format_1_opens_whole():
    """The fixture was written by `fixture_run(...)` with a crash at step 7. Never remake it."""
    shutil.unpack_archive(ROOT / "tests/checkpoint/format-1.tar.gz", filter="data")
    tally = fixture_tally()
    resumed = fixture_run("format-1", tally)
    assert resumed.global_step == 6
    assert tally.state == {"steps": 6, "marks": pytest.approx(np.arange(3))}
    best = Predictor(Mlp(), ParamRestore("format-1/min-validation_loss"))(arrays(21, 9))
    saved = numpy_loss(best["logits"], arrays(21, 9)["label"]).mean()
    assert_close(resumed.monitors.get_history("validation_loss"), [(4, saved)])
    resumed.train()
    assert "WARNING" not in Path("format-1/log.log").read_text().replace(
        "WARNING Callbacks that", ""
    )
    whole = fixture_run("whole", fixture_tally())
    whole.train()
    assert_close(resumed.state, whole.state, 1e-4)
    assert_close(stats_rows("format-1"), stats_rows("whole"), 1e-4)


def fixture_tally():
    class Tally(Callback):
        def __init__(self):
            self.state = {"steps": 0, "marks": np.arange(3)}

        def trigger_step(self, metrics):
            self.state["steps"] += 1

        def state_dict(self):
            return self.state

        def load_state_dict(self, state):
            self.state = state

    return Tally()


def fixture_run(folder, *callbacks):
    return trainer(
        PeriodicTrigger(ModelSaver(1), every_k_steps=6),
        validation(),
        MinSaver("validation_loss"),
        EarlyStopping("validation_loss", 3),
        ScheduledHyperParamSetter("learning_rate", [(1, 0.02)]),
        *callbacks,
        model=Mlp(optimizer=injected(0.01, optax.adam)),
        dataflow=flow(shuffle=True),
        max_epoch=3,
        ema_decay=0.5,
        log_dir=folder,
    )
