"""Any iterable of batches is a dataflow: none of its batches is lost, repeated or skipped."""

import gc
import itertools
import random
import time
import weakref
from pathlib import Path

import grain
import numpy as np
import pytest

from flowtrain import ParamRestore, Predictor, find_learning_rate
from flowtrain.callbacks import DivergenceGuard, InferenceRunner, ModelSaver, ScalarStats
from tests.helpers import (
    arrays,
    classify,
    config,
    first_weights,
    flow,
    history,
    hooks,
    linear,
    trained,
    trainer,
)

DATA = arrays(21)


def with_ids(outputs, batch, ctx):
    return {**classify(outputs, batch, ctx), "id": batch["id"]}


MODEL = linear(with_ids)


def rows(chosen):
    return {name: column[chosen] for name, column in DATA.items()}


def shuffled(seed):
    order = np.random.default_rng(seed).permutation(21)
    return map(rows, np.split(order, [8, 16]))


class Loader:
    """Shuffles anew as each pass begins, and has a short last batch."""

    def __init__(self, seed=0):
        self.rng, self.reads = np.random.default_rng(seed), 0

    def __len__(self):
        return 3

    def __iter__(self):
        for batch in shuffled(self.rng.integers(1000)):
            self.reads += 1
            yield batch


class Stateful:
    def __init__(self, late=False):
        self.passes, self.taken, self.late = 0, 0, late

    def __len__(self):
        return 3

    def __iter__(self):
        for batch in itertools.islice(shuffled(self.passes), self.taken, None):
            self.taken += not self.late
            yield batch
            self.taken += self.late
        self.passes, self.taken = self.passes + 1, 0

    def state_dict(self):
        return {"passes": self.passes, "taken": self.taken, "name": b"\x00\xff"}

    def load_state_dict(self, state):
        assert state["name"] == b"\x00\xff"
        self.passes, self.taken = state["passes"], state["taken"]


class SlowStateful(Stateful):
    """A thread that reads ahead is nearly always inside it."""

    def __iter__(self):
        for batch in super().__iter__():
            yield batch
            time.sleep(0.04)


def generator():
    """It refills one buffer."""
    buffer = rows(slice(4))
    buffer = {name: column.copy() for name, column in buffer.items()}
    for number in itertools.count():
        for name, column in rows(np.arange(4) * number % 21).items():
            buffer[name][:] = column
        yield buffer


def grain_iterator():
    batches = grain.MapDataset.range(21).shuffle(0).repeat().batch(8).map(rows)
    return iter(batches.to_iter_dataset(grain.ReadOptions(0)))


def grain_loader():
    sampler = grain.samplers.IndexSampler(21, shuffle=True, num_epochs=1, seed=0)
    source = [rows(number) for number in range(21)]
    return grain.DataLoader(
        data_source=source, sampler=sampler, operations=[grain.transforms.Batch(8)]
    )


def torch_loader(seeded=True, **options):
    torch = pytest.importorskip("torch")
    if seeded:
        torch.manual_seed(0)
    return torch.utils.data.DataLoader([rows(n) for n in range(21)], 8, shuffle=True, **options)


def torch_loader_with_generator():
    return torch_loader(False, generator=pytest.importorskip("torch").Generator().manual_seed(1))


def torch_loader_with_workers():
    return torch_loader(num_workers=2)


def torch_loader_with_lasting_workers():
    return torch_loader(num_workers=2, persistent_workers=True)


LOADERS = [
    Loader,
    Stateful,
    generator,
    grain_iterator,
    grain_loader,
    torch_loader,
    torch_loader_with_generator,
    torch_loader_with_workers,
    torch_loader_with_lasting_workers,
]


def ids_by_hand(loader, count):
    batches = itertools.chain.from_iterable(itertools.repeat(loader))
    return [np.asarray(batch["id"]).mean() for batch in itertools.islice(batches, count)]


def launch(loader, steps, *callbacks, **options):
    limits = {"max_epoch": None, "max_steps": steps, "steps_per_epoch": 3}
    return trained(ModelSaver(), *callbacks, model=MODEL, dataflow=loader, **limits, **options)


def log():
    return Path("run/log.log").read_text()


def test_a_rerun_gets_a_data_loaders_batches_again_and_leaves_its_order_alone():
    run = launch(torch_loader(), 6)
    assert [x for _, x in run.rerun([], stop=2).get_history("id")] == history(run, "id")[:2]
    run.config.max_steps = 11
    run.train()
    assert history(run, "id") == pytest.approx(ids_by_hand(torch_loader(), 11))


@pytest.mark.filterwarnings("ignore:.*fork")
@pytest.mark.parametrize("make", LOADERS)
@pytest.mark.parametrize("seed", range(2))
def test_resumes_anywhere_give_the_batches_of_a_for_loop(make, seed):
    rng = random.Random(seed)
    for steps in [*sorted(rng.sample(range(1, 10), 3)), 11]:
        run = launch(make(), steps, devices=1 + seed, steps_per_call=rng.choice([1, None]))
    assert history(run, "id") == pytest.approx(ids_by_hand(make(), 11))
    assert "has not arrived" not in log()
    has_state = make in (Stateful, grain_iterator, grain_loader)
    assert not (has_state and "forward" in log())


@pytest.mark.parametrize("make", [Loader, Stateful, generator, grain_iterator])
def test_what_was_read_ahead_is_trained_on_when_the_trainer_goes_on(make):
    run = launch(make(), 2)
    for run.config.max_steps in (3, 7):
        run.train()
    assert history(run, "id") == pytest.approx(ids_by_hand(make(), 7))


def test_a_resume_at_a_passs_end_does_not_read_that_pass_again():
    launch(Loader(), 30)
    resumed = trainer(ModelSaver(), model=MODEL, dataflow=(loader := Loader()), max_epoch=11)
    batches = resumed._run.reader.training_batches(resumed._run.progress.position)
    assert loader.reads == 11
    assert next(batches)[0]["id"].mean() == ids_by_hand(Loader(), 31)[-1]


@pytest.mark.parametrize(
    ("first", "second"), [(Loader(0), Loader(1)), (Stateful(True), Stateful(True))]
)
def test_a_loader_that_arrives_elsewhere_is_logged_and_the_run_goes_on(first, second):
    launch(first, 4)
    assert launch(second, 8).global_step == 8
    assert "has not arrived at the batch that came next" in log()


def test_an_unseeded_data_loader_finishes_its_pass_and_validation_leaves_its_order_alone():
    def runner():
        return InferenceRunner(torch_loader(seeded=False), ScalarStats())

    launch(torch_loader(), 4, runner())
    pytest.importorskip("torch").seed()
    run = launch(torch_loader(seeded=False), 9, runner())
    assert history(run, "id") == pytest.approx(ids_by_hand(torch_loader(), 9))


@pytest.mark.parametrize("make", [Stateful, SlowStateful, grain_iterator])
def test_a_rollback_takes_a_loader_back_by_its_state(make):
    def roll_back_once(self, metrics):
        if self.global_step == 2 and not self.trainer.progress.rollbacks:
            self.trainer.request_rollback(2, skip_batches=1)

    run = launch(make(), 5, DivergenceGuard(), hooks(trigger_step=roll_back_once))
    wanted = ids_by_hand(make(), 6)
    assert history(run, "id") == pytest.approx(wanted[:1] + wanted[2:])


def test_after_a_rollback_a_generator_goes_on_from_where_it_is():
    def roll_back_once(self, metrics):
        if self.global_step == 5 and not self.trainer.progress.rollbacks:
            self.trainer.request_rollback(5)

    run = launch(generator(), 6, hooks(trigger_step=roll_back_once))
    wanted = ids_by_hand(generator(), 8)
    assert history(run, "id") == pytest.approx(wanted[:3] + wanted[5:])
    assert "has not arrived" in log()


@pytest.mark.parametrize("wrap", [iter, list])
@pytest.mark.parametrize("options", [{"devices": 4}, {"devices": 2, "accumulate": 2}])
def test_a_short_batch_is_trained_on(wrap, options):
    run = launch(wrap(shuffled(0)), 3, **options)
    whole = launch(list(shuffled(0)), 3, log_dir="whole")
    assert history(run, "id") == pytest.approx(ids_by_hand(list(shuffled(0)), 3))
    np.testing.assert_allclose(run.params["w"], whole.params["w"], atol=1e-6)


def test_a_generator_that_ends_ends_the_run_and_it_is_saved():
    run = launch(itertools.islice(generator(), 5), 100)
    assert (run.global_step, run.progress.finished) == (5, True)
    assert Path("run/checkpoints/step-5").exists()
    assert "its data ran out" in log()


def test_the_batches_before_a_loaders_error_are_trained_on():
    def failing():
        yield from itertools.islice(generator(), 4)
        raise OSError("unreadable")

    run = trainer(model=MODEL, dataflow=failing(), steps_per_epoch=9)
    with pytest.raises(OSError, match="unreadable"):
        run.train()
    assert run.global_step == 4


def test_batches_that_were_trained_on_are_freed():
    class Tag:
        pass

    def tagged():
        for batch in generator():
            tags.add(tag := Tag())
            yield {**batch, "tag": np.array([tag] * 4)}

    tags, alive = weakref.WeakSet(), []
    count = hooks(trigger=lambda self: alive.append(gc.collect() * 0 + len(tags)))
    trained(count, model=MODEL, dataflow=tagged(), steps_per_epoch=1000, steps_per_call=1)
    assert max(alive) < 500


@pytest.mark.parametrize(
    "make", [Loader, Stateful, lambda: shuffled(0), grain_loader, torch_loader]
)
def test_validation_and_prediction_read_every_example_of_a_loader_once(make):
    run = trained(InferenceRunner(make(), ScalarStats("id")), model=MODEL, devices=2)
    assert history(run, "validation_id") == [10, 10]
    assert run.evaluate() == run.evaluate(make(), ScalarStats("id")) == {"validation_id": 10}
    outputs = Predictor(MODEL, ParamRestore(first_weights())).map(make())
    total = sum(one["logits"].sum() for one in outputs)
    assert total == pytest.approx((DATA["x"] @ first_weights()["w"]).sum(), abs=1e-4)


def test_a_step_of_a_loader_that_starts_anew_can_be_replayed():
    launch(Loader(), 5)
    replayed = trainer(model=MODEL, dataflow=Loader(), steps_per_epoch=3).replay(5)
    assert replayed.matches_log
    assert replayed.batch["id"].mean() == ids_by_hand(Loader(), 5)[-1]


@pytest.mark.parametrize(
    ("attempt", "message"),
    [
        (lambda: trained(dataflow=generator()), "no length.*steps_per_epoch"),
        (lambda: trained(dataflow=iter([]), steps_per_epoch=1), "gave no batch"),
        (lambda: launch(generator(), 2).replay(1), "second time.*DataFromGenerator"),
        (lambda: launch(both := generator(), 2, InferenceRunner(both, ScalarStats())), "second"),
        (lambda: find_learning_rate(config(dataflow=Stateful())), "second time"),
        (lambda: [trainer().evaluate(used, ScalarStats()) for used in [iter(flow())] * 2], "once"),
    ],
)
def test_what_cannot_work_is_refused_by_name(attempt, message):
    with pytest.raises((TypeError, ValueError), match=message):
        attempt()
