"""LiveData: each batch is made after the previous step's callbacks."""

import threading

import numpy as np
import optax
import pytest

from flowtrain import FunctionalModel
from flowtrain.callbacks import Callback, InferenceRunner, ModelSaver, ScalarStats, StepCallback
from flowtrain.dataflow import (
    BatchData,
    DataFlow,
    DataFromPasses,
    FixedSizeData,
    JoinData,
    LiveData,
    MapData,
    PrefetchData,
    RandomMapData,
)
from tests.dataflow.pipelines import read
from tests.helpers import (
    Crash,
    assert_identical,
    crash_at,
    history,
    hooks,
    trained,
    trainer,
)

EXAMPLE = {"x": np.zeros(4, np.float32)}


def follower():
    """One weight, which each step moves halfway to the batch's mean."""
    return FunctionalModel(
        {"w": np.float32(0)},
        lambda params, batch, ctx: params["w"] + 0 * batch["x"],
        lambda w, batch, ctx: {"loss": (w - batch["x"]) ** 2 / 2, "x": batch["x"]},
        optax.sgd(0.5),
    )


def options(data, steps=6, **more):
    return {"model": follower(), "dataflow": data, "max_epoch": None, "max_steps": steps, **more}


def noise(rng):
    return {"x": rng.normal(size=4).astype(np.float32)}


@pytest.mark.parametrize("devices", [1, 2])
@pytest.mark.parametrize("mapped", [False, True])
def test_a_batch_sees_the_hooks_before_it_and_is_made_on_the_training_thread(devices, mapped):
    buffer, threads = [], []

    def newest(rng):
        threads.append(threading.current_thread())
        return {"x": np.full(4, buffer[-1], np.float32)}

    writer = hooks(
        before_epoch=lambda self: buffer.append(100 * self.epoch_num),
        trigger_step=lambda self, metrics: buffer.append(self.global_step),
    )
    data = LiveData(newest, example=EXAMPLE)
    data = MapData(data, lambda batch: batch) if mapped else data
    run = trained(writer, devices=devices, **options(data, steps_per_epoch=3))
    assert history(run, "x") == [100, 1, 2, 200, 4, 5]
    assert threads == [threading.current_thread()] * 6


def test_a_batch_sees_the_live_model():
    def one_ahead(rng):
        return {"x": run.predict(EXAMPLE) + 1}

    run = trainer(**options(LiveData(one_ahead, example=EXAMPLE)))
    run.train()
    assert history(run, "x") == [1, 1.5, 2, 2.5, 3, 3.5]


def test_a_batch_sees_what_after_step_made_of_the_step_before():
    class Doubler(StepCallback):
        x = 1

        def inside_step(self, step):
            return 2 * step.batch["x"][0]

        def after_step(self, global_step, result):
            self.x = result

    doubler = Doubler()
    data = LiveData(lambda rng: {"x": np.full(4, doubler.x, np.float32)})
    assert history(trained(doubler, **options(data)), "x") == [1, 2, 4, 8, 16, 32]


def test_a_batch_is_not_changed_by_later_writes_to_its_buffer():
    buffer = np.zeros(4)
    batch = next(iter(LiveData(lambda rng: {"x": buffer})))
    buffer += 1
    assert not batch["x"].any()


@pytest.mark.parametrize("seed", range(3))
def test_draws_depend_on_the_seed_and_the_position_alone(seed):
    def jitter(batch, rng):
        return {**batch, "y": rng.normal(size=4).astype(np.float32)}

    data = RandomMapData(LiveData(noise), jitter, drops=seed == 1)
    batches = read(data, 8, seed)
    assert len({x for batch, _ in batches for name in "xy" for x in batch[name]}) == 64
    assert read(data, 8, seed + 1)[0][0] != batches[0][0]
    for taken, (_, position) in enumerate(batches[:-1], 1):
        assert read(data, 8 - taken, seed, position, width=4) == batches[taken:]


class Replay(Callback):
    """Adds the live weight, and so everything before it, to a buffer that it saves."""

    def __init__(self):
        self.items, self.batches = [1.0, 5.0], 0

    def sample(self, rng):
        self.batches += 1
        return {"x": np.float32(rng.choice(self.items, 4) + rng.normal())}

    def trigger_step(self, metrics):
        self.items.append(float(self.trainer.params["w"]))

    def state_dict(self):
        return self.items

    def load_state_dict(self, state):
        self.items = list(state)


def test_a_resume_is_exact_and_makes_no_batch_again(caplog):
    def make(*callbacks, **more):
        replay = Replay()
        settings = options(LiveData(replay.sample), 12, steps_per_epoch=4, **more)
        return trainer(replay, ModelSaver(), *callbacks, **settings), replay

    unbroken, _ = make(log_dir="unbroken")
    unbroken.train()
    with pytest.raises(Crash):
        make(crash_at(10))[0].train()
    resumed, replay = make()
    resumed.train()
    assert_identical(resumed.params, unbroken.params)
    assert replay.batches == 1 + 4  # for the shapes, and for steps 9 to 12
    assert "first batch" not in caplog.text


def test_a_fixed_number_of_live_batches_is_a_validation_set():
    data = LiveData(noise, example=EXAMPLE)
    runner = InferenceRunner(FixedSizeData(data, 3), [ScalarStats("x")])
    run = trained(runner, **options(data, steps_per_epoch=3))
    expected = np.mean([batch["x"] for batch in FixedSizeData(data, 3)])
    assert history(run, "validation_x") == pytest.approx([expected] * 2)


class Wrapper(DataFlow):
    def __init__(self, inner):
        self.inner = inner

    def __iter__(self):
        yield from self.inner


@pytest.mark.parametrize(
    "stage",
    [
        PrefetchData,
        Wrapper,
        lambda ds: BatchData(ds, 2),
        lambda ds: JoinData([ds, [{"y": np.zeros(4)}]]),
        lambda ds: DataFromPasses(lambda number: ds),
    ],
)
def test_a_stage_that_would_read_ahead_is_refused(stage):
    with pytest.raises(TypeError, match="only maps, such as MapData, may follow it"):
        trained(**options(stage(LiveData(noise))))


def test_mistakes_are_explained_before_the_first_step():
    with pytest.raises(ValueError, match="Leave steps_per_call out"):
        trained(**options(LiveData(noise), steps_per_call=8))
    with pytest.raises(ValueError, match="Set steps_per_epoch"):
        trained(model=follower(), dataflow=LiveData(noise))
    with pytest.raises(TypeError, match="returned None"):
        trained(**options(LiveData(lambda rng: None)))
    with pytest.raises(IndexError, match="pass example="):
        trained(**options(LiveData(lambda rng: [][0])))
    run = trainer(**options(LiveData(lambda rng: {"x": run.predict(EXAMPLE)})))
    with pytest.raises(RuntimeError, match=r"(?s)has no model yet.*pass example="):
        run.train()


def test_a_dry_run_makes_no_batch(capsys):
    assert trainer(**options(LiveData(lambda rng: 1 / 0, example=EXAMPLE))).check()
    assert "Batches of 4" in capsys.readouterr().out
