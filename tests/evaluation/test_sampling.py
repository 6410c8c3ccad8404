"""Which random numbers a prediction gets."""

import signal
from functools import partial
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from flowtrain import ParamRestore, Predictor, StepModel, generate
from flowtrain.callbacks import Callback, Inferencer, ModelSaver, PeriodicTrigger, StepCallback
from flowtrain.dataflow import LiveData
from tests.helpers import Crash, arrays, first_weights, flow, hooks, linear, trained, trainer

BATCH = arrays(4)


def noise(params, batch, ctx):
    return jax.random.bits(ctx.rng(), batch["x"].shape[:1])


def drawn(predict, *arguments, **options):
    return tuple(predict(BATCH, *arguments, **options).tolist())


def predictor(fn=noise, **options):
    return Predictor(linear(), ParamRestore(first_weights()), fn, **{"devices": 1, **options})


class Drawing(Callback):
    """Notes two draws in each hook, each time that it runs."""

    provides = ()

    def __init__(self):
        seen = {}
        self.seen = lambda: seen  # no checkpoint holds it

    def draw(self, hook, step):
        draws = drawn(self.trainer.predict, noise), drawn(self.trainer.predict, noise)
        self.seen().setdefault((hook, step), set()).add(draws)

    def before_train(self):
        self.draw("before_train", None)

    def before_epoch(self):
        self.draw("before_epoch", self.global_step)

    def trigger_step(self, metrics):
        self.draw("trigger_step", self.global_step)

    def trigger(self):
        self.draw("trigger", self.global_step)


class Validating(Drawing):
    phase = "evaluate"


class Another(Drawing):
    pass


def all_draws(*callbacks):
    return [x for one in callbacks for pairs in one.seen().values() for pair in pairs for x in pair]


def test_no_two_calls_draw_alike_and_no_callback_changes_anothers_draws():
    first, second, wrapped = Drawing(), Another(), Validating()
    trained(first, second, PeriodicTrigger(wrapped, every_k_steps=3))
    draws = all_draws(first, second, wrapped)
    assert len(set(draws)) == len(draws) == 3 * 2 * (1 + 2 + 8 + 2)
    trained(ahead := Another(), twin := Drawing(), behind := Drawing(), devices=2, resume=False)
    assert (ahead.seen(), twin.seen(), behind.seen()) == (second.seen(), first.seen(), first.seen())
    trained(reseeded := Drawing(), seed=1, resume=False)
    assert set(draws).isdisjoint(all_draws(reseeded))


def test_a_resume_amid_a_steps_hooks_a_rollback_and_ctl_eval_change_no_draw():
    whole, broken, faults = (Drawing(), Validating()), (Drawing(), Validating()), [4, 6, 7]

    def trigger(self):
        if faults and self.global_step == faults[0] == 4:
            faults.pop(0)
            raise Crash

    def trigger_step(self, metrics):
        if faults and self.global_step == faults[0] == 6:
            self.trainer.request_rollback(faults.pop(0))
        elif faults and self.global_step == faults[0] == 7:
            faults.pop(0)
            self.trainer.evaluate()  # as `ctl eval` does
            signal.raise_signal(signal.SIGTERM)

    def launch():
        saboteur = hooks("evaluate", (), trigger=trigger)
        trained(*broken, saboteur, hooks(trigger_step=trigger_step), ModelSaver())

    trained(*whole, log_dir="whole")
    for ending in (Crash, SystemExit):
        with pytest.raises(ending):
            launch()
    launch()
    log = Path("run/log.log").read_text()
    assert all(f"{x} step {n}" in log for x, n in [("Restored", 4), ("to", 4), ("Restored", 7)])
    assert broken[1].seen().pop(("trigger", 7))
    assert [one.seen() for one in broken] == [one.seen() for one in whole]


def test_after_step_draws_for_its_own_step_however_the_steps_are_fused():
    class Late(StepCallback):
        def inside_step(self, step):
            return step.global_step

        def after_step(self, step, result):
            seen.append(drawn(self.trainer.predict, noise))

    seen = []
    for count in (1, 4):
        trained(Late(), steps_per_call=count, max_epoch=1)
    assert len(set(seen)) == 4
    assert seen[:4] == seen[4:]


@pytest.mark.slow
def test_live_data_draws_the_same_after_a_resume_whatever_the_script_has_drawn():
    def launch(steps, folder, warm_up=False):
        seen = {}

        def batch(rng):
            seen[run.global_step] = drawn(run.predict, noise)
            return BATCH

        options = {"max_steps": steps, "max_epoch": None, "log_dir": folder, "steps_per_epoch": 2}
        run = trainer(ModelSaver(), dataflow=LiveData(batch, example=BATCH), **options)
        if warm_up:
            assert drawn(run.predict, noise) != drawn(run.predict, noise)
        run.train()
        return seen

    whole = launch(4, "whole")
    assert len(set(whole.values())) == 4
    assert launch(2, "run") | launch(4, "run", warm_up=True) == whole


def test_a_seed_gives_the_same_draws_everywhere_and_nothing_compiles_again():
    traces = []

    def counted(params, batch, ctx):
        traces.append(1)
        return noise(params, batch, ctx)

    run, one = trainer(seed=3), predictor(counted, seed=9, devices=2)
    first, count = drawn(one), len(traces)
    for seed in (0, 5, 2**32 - 1):
        key = jax.random.key(seed)
        for counter in (2, 0, 0, 1):  # evaluation, the batch, the device and the draw
            key = jax.random.fold_in(key, counter)
        expected = tuple(jax.random.bits(key, (4,)).tolist())
        assert drawn(one, seed=seed) == drawn(run.predict, noise, seed=seed) == expected
    second, again = drawn(one), predictor(seed=9)
    assert len(traces) == count
    assert first != second
    assert [drawn(again), drawn(again)] == [first, second]
    assert drawn(predictor()) != first


def test_validation_draws_the_same_in_every_pass_and_so_does_a_seeded_map():
    class Noting(Inferencer):
        def reset(self):
            self.draws = []

        def update(self, outputs, values, batch):
            self.draws += outputs.tolist()

        def result(self):
            return {}

    run, noting, one, ds = trainer(seed=3), Noting(), predictor(), flow(8, 4)
    seeded = np.concatenate([*one.map(ds, seed=3)]).tolist()
    for _ in range(2):
        run.predict(BATCH, noise)
        run.evaluate(ds, noting, fn=noise)
        assert noting.draws == seeded
    assert len({*seeded, *np.concatenate([*one.map(ds), *one.map(ds)])}) == 24


def test_a_keyed_step_model_and_each_devices_slice_draw_afresh():
    def train_step(state, batch, key):
        return state, {"loss": batch["x"].mean()}

    def eval_step(state, batch, key):
        return jax.random.bits(key, batch["x"].shape[:1])

    model = StepModel({"w": jnp.ones(2)}, train_step, eval_step, keyed=True)
    predict = trainer(model=model, devices=2, per_device=True).predict
    assert len({*drawn(predict), *drawn(predict), *drawn(predict, seed=1)}) == 12
    assert drawn(predict, seed=1) == drawn(predict, seed=1)


def test_generate_writes_another_text_at_each_call():
    def call(params, ids):
        return jnp.zeros((*ids.shape, 50))

    options = {"max_new_tokens": 8, "temperature": 1.0, "cache": False, "max_positions": 9}
    write = predictor(partial(generate, call=call, **options))
    texts = [write({"ids": np.zeros((1, 1), int)}, seed=x)["ids"] for x in (None, None, 1, 1)]
    assert len({text.tobytes() for text in texts[:3]}) == 3
    assert (texts[2] == texts[3]).all()


def test_an_exported_file_has_the_predictors_seed_or_takes_one():
    one, batch = predictor(seed=7), {"x": BATCH["x"]}
    for options, seed, more in [({}, 7, []), ({"takes_seed": True}, 5, [np.uint32(5)])]:
        one.export("model.jax", batch, platforms="cpu", **options)
        call = jax.export.deserialize(bytearray(Path("model.jax").read_bytes())).call
        assert tuple(call(batch, *more).tolist()) == drawn(one, seed=seed)


@pytest.mark.parametrize("seed", [-1, 2**32, 0.5, True])
def test_a_seed_must_be_a_32_bit_number(seed):
    with pytest.raises((TypeError, ValueError), match="seed must be"):
        predictor()(BATCH, seed=seed)
