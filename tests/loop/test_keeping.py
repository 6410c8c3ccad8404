"""Work is never lost: checkpoints that nobody asked for, and what they hold."""

import collections
import itertools
import json
import signal
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

from flowtrain import Branch, ParamRestore, Predictor, SaverRestore, export_weights
from flowtrain.callbacks import (
    Callback,
    EarlyStopping,
    LayerStats,
    MinSaver,
    ModelSaver,
    Monitor,
    PeriodicTrigger,
    SendStat,
    StatMonitorParamSetter,
    Throughput,
    TimeLimit,
    Unfreeze,
    Verdict,
)
from flowtrain.dataflow import DataFromGenerator
from tests.checkpoint import large
from tests.helpers import (
    Crash,
    Mlp,
    Terminate,
    arrays,
    assert_close,
    assert_identical,
    flow,
    history,
    hooks,
    injected,
    linear,
    stats_rows,
    trained,
    trainer,
    validation,
)


def names(folder="run/checkpoints"):
    return sorted(path.name for path in Path(folder).glob("step-*"))


def unbroken(*callbacks, **options):
    return trained(*callbacks, log_dir="whole", **options)


def test_a_run_without_a_saver_keeps_its_last_state_and_is_then_started_afresh():
    run = trained()
    batch = arrays(4)
    assert_close(Predictor(linear(), ParamRestore("run"))(batch), run.predict(batch))
    assert history(trained(max_epoch=1), "loss") == history(run, "loss")[:4]
    assert (names(), len(stats_rows())) == (["step-4"], 4)
    assert names(next(Path("run/previous").glob("*/checkpoints"))) == ["step-8"]


def test_an_interrupted_run_without_a_saver_resumes():
    for step in (3, 5):
        with pytest.raises(SystemExit):
            trained(Terminate(step))
        assert names() == [f"step-{step}"]
    assert_identical(trained().params, unbroken().params)
    assert not Path("run/previous").exists()


@pytest.mark.parametrize(
    "change",
    [{"model": linear(optimizer=optax.sgd(0.5))}, {"model": Mlp()}, {"dataflow": flow(batch=8)}],
)
def test_a_changed_experiment_takes_the_place_of_a_run_without_a_saver(change):
    with pytest.raises(SystemExit):
        trained(Terminate(3))
    assert_identical(trained(**change).params, unbroken(**change).params)
    assert list(Path("run/previous").glob("*/checkpoints/step-3"))


def test_a_run_that_has_had_a_saver_keeps_its_checkpoints_without_it():
    trained(ModelSaver())
    for epochs in (3, 4, 4):
        assert trained(max_epoch=epochs).global_step == 4 * epochs
    assert names() == ["step-16", "step-4", "step-8"]


@pytest.mark.parametrize("saver", [[], [ModelSaver(2)]])
def test_the_clock_saves_every_15_minutes_and_takes_no_savers_place(saver, monkeypatch):
    seen = {}

    def look(self, metrics):
        self.trainer.checkpoints.best_value("none")  # which waits for the last save
        seen[self.global_step] = names()

    run = trainer(*saver, hooks(trigger_step=look), steps_per_epoch=8, max_epoch=3)
    monkeypatch.setattr(
        run._actions, "now", lambda: 300.0 * ((run._opened and run.global_step) or 0)
    )
    run.train()
    assert seen[3] == []
    assert (seen[4], seen[7]) == (["step-3"], ["step-6"])
    assert seen[23] == (["step-16", "step-22", "step-8"] if saver else ["step-21"])
    assert names() == (["step-16", "step-24"] if saver else ["step-24"])


def test_an_error_in_the_data_loses_no_step():
    def run(is_broken, **options):
        def stream():
            for number, batch in enumerate(itertools.cycle(flow())):
                if is_broken and number == 19:
                    raise OSError("a shard is unreadable")
                yield batch

        options |= {"max_epoch": None, "max_steps": 20}
        return trained(ModelSaver(), dataflow=DataFromGenerator(stream), **options)

    with pytest.raises(OSError, match="unreadable"):
        run(True)
    assert names() == ["step-19"]
    assert_identical(run(False).params, run(False, log_dir="whole").params)
    assert stats_rows() == stats_rows("whole")


class Decay(Callback):
    """It has no `state_dict`, and may fail after it has counted."""

    def __init__(self, fails_in=None, in_place=False, factor=1):
        self.fails_in, self.in_place, self.factor = fails_in, in_place, factor
        self.count, self.seen = 0, []

    def count_in(self, hook):
        if hook == "trigger":
            self.count += self.factor
            if self.in_place:
                self.seen.append(self.count)
        if hook == self.fails_in and self.epoch_num == 2:
            raise Crash

    def before_epoch(self):
        self.count_in("before_epoch")

    def trigger(self):
        self.count_in("trigger")
        self.trainer.hyperparams["learning_rate"] = 0.1 / (self.count + len(self.seen))


@pytest.mark.parametrize(
    ("hook", "in_place", "step"), [("trigger", 0, 8), ("before_epoch", 0, 4), ("trigger", 1, 8)]
)
def test_a_hook_that_raises_is_repeated_as_if_it_had_not_begun(hook, in_place, step):
    def run(fails_in, **options):
        decay = PeriodicTrigger(Decay(fails_in, in_place), every_k_epochs=1)
        model, saver = linear(optimizer=injected()), [ModelSaver()] * in_place
        return trained(*saver, decay, validation(), model=model, max_epoch=3, **options)

    with pytest.raises(Crash):
        run(hook)
    assert names()[-1] == f"step-{step}"
    assert_identical(run(None).params, run(None, log_dir="whole").params)
    assert stats_rows() == stats_rows("whole")


def halving_then_failing(self):
    self.trainer.params = jax.tree.map(lambda x: x / 2, self.trainer.params)
    raise Crash


class FailingMonitor(Monitor):
    def process_scalars(self, records):
        raise Crash


@pytest.mark.parametrize(
    "options",
    [
        {"callbacks": [hooks(trigger=halving_then_failing)]},
        {"callbacks": [FailingMonitor(), validation(), MinSaver("validation_loss")]},
        {"callbacks": [], "model": linear(optimizer=optax.sgd(np.inf))},
    ],
)
def test_a_state_that_may_be_unsound_is_not_saved(options):
    with pytest.raises((Crash, FloatingPointError)):
        trained(*options["callbacks"], model=options.get("model", linear()))
    assert names() == []


def test_attributes_of_plain_data_that_have_changed_survive_a_resume():
    class Keeper(Callback):
        not_saved = ("launch_only",)

        def __init__(self, outside, setting):
            self.outside, self.setting, self.sums = outside, setting, np.zeros(2)
            self.lists, self.recent = collections.defaultdict(list), collections.deque(maxlen=2)

        def before_train(self):
            self.count = self.launch_only = 0
            self.epochs, self.key = set(), jax.random.key(0)

        def trigger(self):
            self.count, self.launch_only = self.count + 1, self.launch_only + 1
            self.sums += 1
            self.outside.append(jnp.float32(self.count))
            self.lists[self.count % 2].append((self.count, None))
            self.recent.append(self.count)
            self.epochs.add(self.epoch_num)
            self.key, self.file = jax.random.split(self.key)[0], object()
            self.access_token = f"MADEUP{self.count}"

    def kept(keeper):
        key = jax.random.key_data(keeper.key).tolist()
        return keeper.count, keeper.sums.tolist(), keeper.lists, keeper.recent, keeper.epochs, key

    trained(ModelSaver(), Keeper([], "old"), max_epoch=1)
    run = trained(ModelSaver(), resumed := Keeper(outside := [], "new"))
    run.config.max_epoch = 3
    run.train()
    unbroken(whole := Keeper([], "new"), max_epoch=3)
    assert kept(resumed) == kept(whole)
    assert (outside, resumed.setting, resumed.launch_only) == ([1, 2, 3], "new", 1)
    assert "MADEUP" not in Path("run/checkpoints/step-12/checkpoint.json").read_text()


def test_callbacks_of_one_class_get_their_own_attributes_back():
    def run(factors, epochs):
        callbacks = [Decay(factor=factor) for factor in factors]
        trained(ModelSaver(), *callbacks, model=linear(optimizer=injected()), max_epoch=epochs)
        return [callback.count for callback in callbacks]

    run([1, 10], 2)
    assert run([100, 10, 1], 3) == [100, 30, 3]


def test_no_stock_callback_has_an_attribute_saved():
    stock = [Throughput(), LayerStats(every=2), TimeLimit(hours=1)]
    stock += [validation(), MinSaver("validation_loss"), Unfreeze("head", 1), ModelSaver()]
    trained(*stock, model=Mlp(), freeze="head", default_callbacks=[Verdict(min_seconds=0)])
    saved = json.loads(Path("run/checkpoints/step-8/checkpoint.json").read_text())["run"]
    assert len(saved["attributes"]) == len(stock) + 1
    assert [key for key, x in saved["attributes"].items() if x["values"]["dict"]] == []


def watched(steps, *more, **options):
    """Its validation loss is lowest at step 6, which only a run that ends there sees."""

    def score(self):
        self.trainer.monitors.put_scalar(
            "score", {4: 5, 6: 1, 8: 4, 12: 3, 16: 6}[self.global_step]
        )

    plateau = StatMonitorParamSetter("learning_rate", "score", lambda x: x / 2, 0, 2, reverse=False)
    callbacks = hooks("evaluate", ["score"], trigger=score), MinSaver("score"), plateau, Decay()
    options |= {"model": linear(optimizer=injected()), "max_epoch": None, "max_steps": steps}
    return trained(ModelSaver(), *callbacks, EarlyStopping("score", 2), *more, **options)


def test_a_run_that_ends_in_mid_epoch_is_validated_reported_and_kept(server):
    run = watched(6, PeriodicTrigger(validation(), every_k_steps=5), SendStat(server.url, "score"))
    assert run.monitors.get_history("score") == [(4, 5), (6, 1)]
    assert [step for step, _ in run.monitors.get_history("validation_loss")] == [5, 6]
    assert (stats_rows()[-1]["score"], server.posted("stats")[-1]["stats"]) == (1, {"score": 1})
    assert names("run/min-score") == ["step-6"]
    export_weights("run/min-score", "best.npz")
    assert_identical(dict(np.load("best.npz")), run.params)
    assert watched(6).monitors.get_latest("score") == 1


@pytest.mark.parametrize("how", ["resumed", "same trainer", "relaunched first"])
def test_an_extension_of_it_equals_one_longer_run(how):
    run = watched(6)
    run = watched(6) if how == "relaunched first" else run
    if how == "resumed":
        run = watched(16)
    else:
        run.config.max_steps = 16
        run.train()
    whole = watched(16, log_dir="whole")
    assert_identical(run.params, whole.params)
    assert history(run, "score") == history(whole, "score") == [5, 4, 3, 6]
    assert stats_rows() == stats_rows("whole")
    assert names("run/min-score") == names("whole/min-score") == ["step-12"]


def test_the_best_before_the_last_validation_comes_back():
    watched(6)
    with pytest.raises(SystemExit):
        watched(16, Terminate(7))
    assert [path.name for path in Path("run/min-score").iterdir()] == ["step-4"]
    assert list(Path("run/previous").glob("*/min-score/step-6"))


def test_a_signal_in_the_last_validation_leaves_it_to_the_next_launch():
    def stop(self):
        if self.global_step == 6:
            signal.raise_signal(signal.SIGTERM)

    with pytest.raises(SystemExit):
        trained(hooks("evaluate", trigger=stop), validation(), max_steps=6)
    assert "validation_loss" not in stats_rows()[-1]
    trained(validation(), max_steps=6)
    assert ["validation_loss" in row for row in stats_rows()] == [0, 0, 0, 1, 0, 1]


def test_data_that_runs_out_in_mid_epoch_is_validated_too():
    run = trained(validation(), dataflow=iter(flow()), max_epoch=None, max_steps=100)
    assert run.monitors.get_history("validation_loss")[0][0] == run.global_step == 4


def test_two_stats_may_not_share_a_folder_of_best_checkpoints():
    def log(self):
        for name in ("val/a", "val_a"):
            self.trainer.monitors.put_scalar(name, 1)

    with pytest.raises(ValueError, match="'val/a' and 'val_a' would share"):
        trained(hooks(trigger=log), MinSaver("val/a"), MinSaver("val_a"))
    assert names() == []
    trained(ModelSaver(), hooks(trigger=log), MinSaver("val/a"), max_epoch=1)
    with pytest.raises(ValueError, match="'val/a' and 'val_a' would share"):
        trained(ModelSaver(), hooks(trigger=log), MinSaver("val_a"))


def test_a_new_run_does_not_inherit_an_early_stop():
    def run(**options):
        return trained(ModelSaver(), EarlyStopping("loss", 2, 100), max_epoch=9, **options)

    assert run().global_step == 12
    assert run(session_init=SaverRestore("run"), log_dir="new").global_step == 20


def frozen_file():
    files = Path("run/checkpoints/step-4/frozen").rglob("*")
    return max(filter(Path.is_file, files), key=lambda path: path.stat().st_size)


@pytest.mark.parametrize("init", [None, ParamRestore, Branch])
def test_the_scripts_frozen_weights_stand_in_for_a_damaged_file(init):
    def run(epochs, **options):
        callbacks = ModelSaver(), validation(), MinSaver("validation_loss")
        options |= {"freeze": "hidden", "session_init": init and init("base"), "ema_decay": 0.5}
        return trained(*callbacks, model=Mlp(), max_epoch=epochs, **options)

    if init:
        trained(model=Mlp(), max_steps=1, log_dir="base")
    run(2)
    with large.flipped(frozen_file()):
        assert_identical(run(3).params, run(3, log_dir="whole").params)
        assert names("run/min-validation_loss") == names("whole/min-validation_loss")
        export_weights("run", "all.npz")
    assert "hidden/kernel" in np.load("all.npz")


def test_other_frozen_weights_do_not_stand_in():
    def run(value, epochs):
        start = ParamRestore({"hidden/kernel": np.eye(4, 8, value, "f")})
        options = {"freeze": "hidden", "session_init": start, "max_epoch": epochs}
        return trained(ModelSaver(), model=Mlp(), **options)

    run(0, 1)
    with large.flipped(frozen_file()), pytest.raises(ValueError, match="are not the saved ones"):
        run(1, 2)
