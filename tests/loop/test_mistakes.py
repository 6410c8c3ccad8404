"""Mistakes fail before step 1 and name the fix; exceptions arrive whole."""

import os
import traceback
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from flowtrain import Weighted
from flowtrain.callbacks import (
    Callback,
    ClassificationError,
    Inferencer,
    InferenceRunner,
    MaxSaver,
    MinSaver,
    ModelSaver,
    PeriodicTrigger,
    ScalarStats,
    SendStat,
)
from flowtrain.dataflow import (
    DataFromArrays,
    DataFromGenerator,
    MapData,
    PrefetchData,
    RepeatedData,
)
from tests.helpers import (
    Crash,
    Mlp,
    arrays,
    assert_identical,
    classify,
    crash_at,
    first_weights,
    flow,
    history,
    hooks,
    linear,
    python,
    stats_rows,
    trained,
    trainer,
    validation,
    write_script,
)


def declaring(**specs):
    class Model(Mlp):
        def inputs(self):
            return {name: jax.ShapeDtypeStruct(*spec) for name, spec in specs.items()}

    return Model()


def returning(fn):
    return linear(lambda outputs, batch, ctx: fn(outputs["logits"]))


def runner(*inferencers, data=None):
    return InferenceRunner(data or flow(), list(inferencers))


def nothing(self):
    pass


MISTAKES = {
    "18 examples does not divide among 4 devices.*use 16 or 20": lambda: trainer(
        dataflow=flow(batch=18), devices=4, per_device=True
    ),
    "empty.*at least batch_size": lambda: trainer(dataflow=flow(0)),
    "no full batch": lambda: trainer(dataflow=flow(10)),
    "empty.*no batch": lambda: trainer(runner(ScalarStats(), data=flow(0))),
    "repeats for ever": lambda: trainer(runner(ScalarStats(), data=RepeatedData(flow(), -1))),
    r"wrap it: BatchData": lambda: trainer(dataflow=DataFromArrays(arrays())),
    "Set steps_per_epoch": lambda: trainer(dataflow=DataFromGenerator(lambda: iter(flow()))),
    "Use DataFromArrays": lambda: trainer(dataflow=arrays()),
    r"""keys \['cost'\].*return \{"loss": value\}""": lambda: trainer(
        model=returning(lambda x: {"cost": x})
    ),
    "no dict": lambda: trainer(model=returning(lambda x: x.mean())),
    "'loss' as a tuple": lambda: trainer(model=returning(lambda x: {"loss": (x, x)})),
    "One must broadcast": lambda: trainer(
        model=returning(lambda x: {"loss": Weighted(x[:, :1], x[:, 0])})
    ),
    "Did you mean 'validation_error'.*loss, validation_error": lambda: trainer(
        validation(), MinSaver("validation-eror")
    ),
    "SendStat: No stat is named 'los'": lambda: trainer(
        PeriodicTrigger(SendStat("exit 0", "los"), every_k_steps=5)
    ),
    "returns no 'wrong-top1'.*loss, wrong": lambda: trainer(
        runner(ClassificationError("wrong-top1"))
    ),
    "needs its own prefix": lambda: trainer(validation(), validation()),
    "Two inferencers": lambda: trainer(runner(ScalarStats(), ScalarStats())),
    "must define update": lambda: trainer(runner(Inferencer())),
    "_trigger_epoch is not a hook.*Rename it to trigger_epoch": lambda: trainer(
        hooks(_trigger_epoch=nothing)
    ),
    "Rename it to before_train": lambda: trainer(hooks(befor_train=nothing)),
    "Rename it to trigger_step": lambda: trainer(hooks(after_step=nothing)),
    r"Rename it to trigger\.": lambda: trainer(
        PeriodicTrigger(hooks(triger=nothing), every_k_steps=1)
    ),
    r"def trigger_step\(self, metrics\)": lambda: trainer(hooks(trigger_step=nothing)),
    "both state_dict and load_state_dict": lambda: trainer(hooks(state_dict=nothing)),
    "Cannot save a range": lambda: trainer(
        ModelSaver(),
        hooks(state_dict=lambda self: range(1), load_state_dict=lambda self, state: None),
    ),
    "logged with every stat": lambda: trainer(
        hooks(before_train=lambda self: self.trainer.monitors.put_scalar("global_step", 1))
    ),
    "phase is 'late'": lambda: trainer(hooks("late")),
    r"Add \(\) to make one": lambda: trainer(ModelSaver),
    "Cannot write to log_dir.*Set log_dir": lambda: trainer(log_dir="/dev/null/run"),
    "JAX_NUM_CPU_DEVICES=64": lambda: trainer(devices=64),
    r"model=Model\(\)": lambda: trainer(model=Mlp),
    "max_epoch must be a whole number": lambda: trainer(max_epoch=1e3),
    "freeze pattern 'body' matches nothing": lambda: trainer(freeze="body"),
    "no regular expression": lambda: trainer(freeze="*/bias"),
    "nothing to train": lambda: trainer(freeze="."),
    "SmartInit": lambda: trainer(session_init="run"),
    r"'x' as float32\[-1, 5\], but the batch has float32\[16, 4\]": lambda: trainer(
        model=declaring(x=((-1, 5), "float32"))
    ),
    "declares field 'image'": lambda: trainer(model=declaring(image=((-1,), "uint8"))),
}


@pytest.mark.parametrize("message", MISTAKES)
def test_a_mistake_fails_before_the_first_step(message):
    def attempt():
        run = MISTAKES[message]()
        run.config.callbacks.append(crash_at(1))
        run.train()

    with pytest.raises(
        (ValueError, TypeError, KeyError, OSError, NotImplementedError), match=message
    ):
        attempt()


def test_right_declarations_and_helper_methods_pass():
    class Helped(Callback):
        def trigger(self):
            self._trigger()

        def _trigger(self):
            self.trainer.monitors.put_scalar("mine", 1)

        def training_report(self):
            pass

    model = declaring(x=((-1, 4), "float32"), id=((-1,), "int32"))
    assert history(trained(Helped(), MaxSaver("mine"), model=model), "mine") == [1, 1]


def test_a_method_named_like_a_hook_is_refused_unless_another_method_uses_it():
    with pytest.raises(TypeError, match=r"Mine.on_epoch_begin is not a hook.*to before_epoch"):
        trained(hooks(trigger=nothing, on_epoch_begin=nothing))
    with pytest.raises(TypeError, match=r"Mine.process_scalars is not a hook.*Subclass Monitor"):
        trained(hooks(trigger=nothing, process_scalars=nothing))
    helped = hooks(trigger=lambda self: self.on_epoch_end(), on_epoch_end=nothing)
    assert trained(helped).global_step == 8


def test_a_stat_that_a_users_callback_might_log_fails_at_first_use():
    mine = hooks(trigger=lambda self: self.trainer.monitors.put_scalar("accuracy", 1))
    run = trainer(mine, MaxSaver("acuracy"))
    with pytest.raises(KeyError, match="Did you mean 'accuracy'"):
        run.train()
    assert run.global_step == 4


def test_wrong_params_cannot_be_assigned():
    run = trainer()
    with pytest.raises(ValueError, match=r"'w' is float32\[4, 3\].* it is absent"):
        run.params = {"v": 1}
    with pytest.raises(ValueError, match=r"float32\[4, 3\].*float64\[3, 4\]"):
        run.params = {"w": np.ones((3, 4))}
    assert_identical(run.params, first_weights())


@pytest.mark.parametrize("bad", [jnp.nan, jnp.inf])
def test_divergence_stops_with_its_step_and_is_never_saved(bad):
    def loss(outputs, batch, ctx):
        return {"loss": classify(outputs, batch, ctx)["loss"] + jnp.where(ctx.step >= 6, bad, 0)}

    with pytest.raises(FloatingPointError, match=f"is {bad} at step 7"):
        trained(ModelSaver(), model=linear(loss), max_epoch=5)
    assert os.listdir("run/checkpoints") == ["step-4"]
    assert str(float(stats_rows()[6]["loss"])) == str(bad)


def faulty_reader(batch):
    if batch["id"][0] == 32:
        raise Crash("bad record")
    return batch


@pytest.mark.parametrize("wrap", [lambda ds: ds, PrefetchData])
def test_an_error_in_the_data_arrives_at_its_step_with_its_traceback(wrap):
    errors = []
    listener = hooks(
        on_error=lambda self, error: errors.append(error), after_train=lambda self: 1 / 0
    )
    clumsy = hooks(on_error=lambda self, error: 1 / 0)
    run = trainer(clumsy, listener, dataflow=wrap(MapData(flow(), faulty_reader, drops=False)))
    with pytest.raises(Crash) as caught:
        run.train()
    assert traceback.extract_tb(caught.tb)[-1].name == "faulty_reader"
    assert errors == [caught.value]
    assert [row["global_step"] for row in stats_rows()] == [1, 2]
    assert "bad record" in Path("run/log.log").read_text()


@pytest.mark.parametrize(
    "call",
    [
        "hooks(trigger=explode)",
        "dataflow=PrefetchData(MapData(flow(), explode, drops=False), 2, True)",
    ],
)
@pytest.mark.slow
def test_a_script_that_fails_exits_with_its_traceback(call):
    script = write_script(f"""
        from flowtrain.dataflow import *
        def explode(batch):
            if not isinstance(batch, dict) or batch["id"][0]:
                raise KeyError("mine")
            return batch
        trained({call})
    """)
    done = python(script, check=False)
    assert done.returncode == 1
    assert "in explode" in done.stderr
    assert done.stderr.endswith("KeyError: 'mine'\n")
