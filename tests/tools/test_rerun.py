"""`trainer.rerun`, against a run that had the callbacks from the start."""

from pathlib import Path

import numpy as np
import optax
import pytest
from tensorboard.backend.event_processing.event_multiplexer import EventMultiplexer

from flowtrain import AsyncMultiDeviceTrainer, Branch, SaverRestore, ShardedTrainer
from flowtrain._util.stats_file import read_stats
from flowtrain.callbacks import (
    Callback,
    DivergenceGuard,
    InferenceRunner,
    LayerStats,
    ModelSaver,
    ScalarStats,
    Unfreeze,
)
from flowtrain.dataflow import BatchData, DataFromArrays
from flowtrain.rundir.reruns import stats_with_reruns
from tests.helpers import (
    Mlp,
    arrays,
    config,
    flow,
    hooks,
    injected,
    linear,
    stats_rows,
    tensorboard,
    trained,
    trainer,
    validation,
    write_script,
)


def own_files(folder="run"):
    paths = [x for x in Path(folder).rglob("*") if x.is_file() and "reruns" not in x.parts]
    return {path: (path.stat().st_mtime_ns, path.read_bytes()) for path in paths}


def curves(stats, part, start=0, stop=np.inf):
    return {
        name: [(step, x) for step, x in zip(*curve, strict=True) if start < step <= stop]
        for name, curve in stats.items()
        if part in name
    }


def eventful_run(folder, *more, devices=1):
    """Three launches and two commands, and then a rollback to before the second command."""
    data = arrays(256)
    data["x"][8 * 16] = np.nan  # in the batch of step 9

    def make(epochs):
        return trainer(
            ModelSaver(None),
            DivergenceGuard(spike=None),
            *more,
            model=Mlp(optimizer=injected(momentum=0.9)),
            dataflow=BatchData(DataFromArrays(data), 16),
            steps_per_epoch=4,
            max_epoch=epochs,
            log_dir=folder,
            devices=devices,
        )

    make(1).train()
    for epochs, command in (2, "learning_rate=0.05 momentum=0.5"), (3, "momentum=0.2"):
        (done := make(epochs)).send_command(f"set {command}")
        done.train()
    assert done.progress.rollbacks == 1
    return make(3)


@pytest.mark.parametrize("devices", [1, pytest.param(4, marks=pytest.mark.slow)])
def test_layer_stats_afterwards_are_those_of_a_run_that_had_them(devices, capsys):
    eventful_run("had", LayerStats(1), devices=devices)
    expected = read_stats(Path("had"))
    later, before = eventful_run("run", devices=devices), own_files()
    capsys.readouterr()
    monitors = later.rerun([LayerStats(1)])
    assert "Replayed steps 1 to 12. The losses are the logged ones, bit" in capsys.readouterr().out
    assert len(norms := curves(expected, "_norm/")) == 9
    assert {name: monitors.get_history(name) for name in norms} == norms
    assert curves(stats_with_reruns(Path("run")), "_norm/") == norms
    ours, theirs = (tensorboard(x).Histograms("grads/head")[-1] for x in ("run/reruns/1", "had"))
    assert (ours.step, ours.histogram_value) == (theirs.step, theirs.histogram_value)
    shown = EventMultiplexer().AddRunsFromDirectory("run").Reload().Runs()
    assert "grad_norm/head" in shown["reruns/1"]["scalars"]
    assert "loss" in shown["."]["scalars"]
    later.rerun([LayerStats(1)], 5, 11)
    assert curves(read_stats(Path("run/reruns/2")), "_norm/") == curves(expected, "_norm/", 5, 11)
    assert own_files() == before


def test_every_change_of_a_hyperparameter_is_followed():
    def steer(self):
        self.trainer.hyperparams["momentum"] *= 0.5

    def make(*more, **options):
        return trainer(*more, model=linear(optimizer=injected(momentum=0.9)), **options)

    make(ModelSaver(1), hooks(trigger=steer)).train()
    for epochs, value in (3, 0.8), (4, 0.1):
        (done := make(ModelSaver(1), max_epoch=epochs)).send_command(f"set momentum={value}")
        done.train()
    assert make(max_epoch=4).replay(16).matches_log is True


class Diary(Callback):
    def __init__(self):
        self.lines = []

    def note(self, hook):
        self.lines.append((hook, self.global_step))

    def before_train(self):
        self.note("before_train")

    def before_epoch(self):
        self.note("before_epoch")

    def trigger_step(self, metrics):
        self.note("step")

    def trigger(self):
        self.note("trigger")
        self.trainer.monitors.put_scalar("gap", self.trainer.monitors.get_latest("validation_loss"))

    def after_train(self):
        self.note("after_train")


def test_callbacks_see_only_their_steps_and_can_read_what_the_run_logged(calls):
    done = trained(ModelSaver(), validation(), max_epoch=4)
    calls.clear()
    monitors = done.rerun([diary := Diary()], 6, 9)
    assert sum(calls) == 5  # from the checkpoint of step 4
    assert diary.lines == [
        *[("before_train", 6), ("before_epoch", 6), ("step", 7), ("step", 8), ("trigger", 8)],
        *[("before_epoch", 8), ("step", 9), ("after_train", 9)],
    ]
    assert monitors.get_history("gap") == done.monitors.get_history("validation_loss")[1:2]
    assert [row["global_step"] for row in stats_rows("run/reruns/1")] == [7, 8, 9]


class Anneal(Callback):
    """It changes the weights by its own count, and by how far the run has come."""

    runs_in_replay, count = True, 0

    def trigger(self):
        self.count += 1
        share = self.global_step / self.trainer.progress.last_step / self.count
        self.trainer.params = {"w": self.trainer.params["w"] * (1 - share)}
        self.trainer.monitors.put_scalar("share", share)


def test_the_configs_own_callbacks_begin_as_they_did_and_are_left_as_they_are():
    def peek(self):
        self.trainer.monitors.get_latest("loss")
        best = self.trainer.monitors.peek_best("validation_loss")
        self.trainer.monitors.put_scalar("best", best)

    done = trained(anneal := Anneal(), validation(), look := hooks(trigger=peek), max_epoch=4)
    monitors = done.rerun([look], stop=12)
    for name in ("share", "best"):
        assert monitors.get_history(name) == done.monitors.get_history(name)[:3]
    assert anneal.count == 4


def test_a_branch_is_rerun_from_where_it_began():
    trained(ModelSaver(), log_dir="parent")
    done = trained(session_init=Branch("parent"), max_epoch=3)
    assert [step for step, _ in done.rerun([LayerStats(2)]).get_history("grad_norm/w")] == [10, 12]


def test_another_validation_set_has_a_curve_of_its_own_even_under_the_same_name():
    def other():
        return InferenceRunner(flow(8, 8, seed=3), ScalarStats("loss"))

    options = {"max_epoch": None, "max_steps": 10}
    expected = trained(other(), log_dir="had", **options).monitors.get_history("validation_loss")
    done = trained(ModelSaver(), runner := validation(), **options)
    own = done.monitors.get_history("validation_loss")
    assert done.rerun([other()], 4).get_history("validation_loss") == expected[1:]
    assert done.rerun([runner]).get_history("validation_loss") == own
    assert curves(stats_with_reruns(Path("run")), "validation_loss") == {
        "validation_loss": own,
        "validation_loss (rerun 1)": expected[1:],
    }
    assert done.evaluate()["validation_loss"] == own[-1][1]  # it has its runner back


def test_nothing_is_logged_once_the_losses_leave_the_runs():
    trained(max_epoch=3, steps_per_call=1)
    data = arrays()
    data["x"][40] += 1
    edited = trainer(dataflow=BatchData(DataFromArrays(data), 16), max_epoch=3, steps_per_call=1)
    with pytest.raises(ValueError, match=r"(?s)has left the run: at step 3 .*needs the run's code"):
        edited.rerun([LayerStats(1)])
    assert all(row["global_step"] < 3 for row in stats_rows("run/reruns/1"))


def test_other_devices_and_a_lower_limit_are_accepted():
    done = trained(LayerStats(4), devices=1)
    again = trainer(devices=4, max_steps=5).rerun([LayerStats(4)])
    name = "grad_norm/w"
    np.testing.assert_allclose(again.get_history(name), done.monitors.get_history(name), 1e-5)


def test_a_rerun_of_steps_that_the_run_has_since_undone_is_not_shown():
    trained(ModelSaver(), max_epoch=3).rerun([LayerStats(2)])
    back = SaverRestore("run/checkpoints/step-4")
    trained(ModelSaver(), session_init=back, dataflow=flow(seed=1), resume="anyway", max_epoch=3)
    assert list(stats_with_reruns(Path("run"))["grad_norm/w"][0]) == [2, 4]
    trained(resume=False)
    assert not Path("run/reruns/1").exists()  # it has moved aside with its run


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (([], 0, 9), "has taken 8 steps, so it has no step 9"),
        (([], 8), "has taken 8 steps, so it has no step 9"),
        (([], 5, 5), "no step after 5 and up to 5"),
        (([], -1), "start must be"),
        ((LayerStats(),), "takes a list"),
    ],
)
def test_bad_arguments_are_refused_and_leave_no_folder(arguments, message):
    with pytest.raises((ValueError, TypeError), match=message):
        trained().rerun(*arguments)
    assert not Path("run/reruns").exists()


@pytest.mark.slow
@pytest.mark.parametrize(
    "make",
    [
        lambda config: ShardedTrainer(config, 4, fsdp=2),
        lambda config: AsyncMultiDeviceTrainer(config, 4, sync_every=3, outer=optax.sgd(0.7)),
    ],
)
def test_the_other_trainers_and_unfreezing(make):
    def run(*more, **options):
        callbacks = ModelSaver(), Unfreeze("^hidden", 1), *more
        done = make(config(*callbacks, model=Mlp(), freeze="^hidden", max_epoch=3, **options))
        done.train()
        return done

    run(LayerStats(2), log_dir="had")
    run().rerun([LayerStats(2)], 2, 10)
    found, expected = read_stats(Path("run/reruns/1")), read_stats(Path("had"))
    assert curves(found, "_norm/") == curves(expected, "_norm/", 2, 10)


SCRIPT = """
    from flowtrain.callbacks import *

    def get_config(epochs: int = 2):
        shout = hooks(trigger=lambda self: print("the old callback"))
        callbacks = [ModelSaver(1), validation(), shout, {}]
        return trainer(*callbacks, model=linear(optimizer=injected()), max_epoch=epochs)
"""


def test_the_command_runs_what_the_script_has_gained_and_tells_nobody(cli, server):
    assert cli("run", write_script(SCRIPT.format("")))[0] == 0
    status, out = cli("rerun", "run")
    assert (status, "no callback that the run lacked at step 1" in out) == (1, True)
    gained = f"""
        LayerStats(2), DivergenceGuard(), MinSaver("validation_loss"),
        SendStat("http://{server.host}/", "validation_loss"), Heartbeat("http://{server.host}/"),
        HyperParamSetterWithFunc("learning_rate", lambda epoch, rate: rate / 2)"""
    write_script(SCRIPT.format(gained).replace("Saver(1)", "Saver(2)"))
    before = own_files()
    status, out = cli("rerun", "run", "--steps", "2:6")
    assert status == 0, out
    assert (
        "Rerunning with LayerStats, DivergenceGuard, SendStat(validation_loss), Heartbeat." in out
    )
    assert ("the old callback" in out, server.requests, own_files()) == (False, [], before)
    assert list(read_stats(Path("run/reruns/1"))["grad_norm/w"][0]) == [4, 6]
    # A later launch has had them, but these steps have not.
    assert cli("run", "script.py", "--epochs", 4)[0] == 0
    assert cli("rerun", "run", "--steps", ":8")[0] == 0
    assert list(stats_with_reruns(Path("run"))["grad_norm/w"][0]) == [*range(2, 17, 2)]
    assert cli("plot", "run", "--stats", "grad_norm/w", "-o", "report.html")[0] == 0
    assert "the old callback" in cli("rerun", "run", "--steps", "12:", "--callbacks", "Mine")[1]
    assert "'LayerStats'" in cli("rerun", "run", "--callbacks", "LayerStat")[1]
    assert "as in 1000:2000" in cli("rerun", "run", "--steps", "5")[1]
