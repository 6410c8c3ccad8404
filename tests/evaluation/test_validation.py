import os

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from sklearn.metrics import matthews_corrcoef

from flowtrain import Weighted
from flowtrain.callbacks import (
    ClassificationError,
    Inferencer,
    InferenceRunner,
    SavePredictions,
    ScalarStats,
)
from flowtrain.dataflow import BatchData, DataFromArrays, MapData
from tests.helpers import (
    Mlp,
    arrays,
    assert_close,
    classify,
    first_weights,
    flow,
    hooks,
    linear,
    numpy_loss,
    trained,
    trainer,
    validation,
)


class Keep(Inferencer):
    def reset(self):
        self.seen = []

    def update(self, outputs, values, batch):
        self.seen.append((outputs, batch))

    def result(self):
        return {}


class Matthews(Keep):
    def result(self):
        guesses = np.concatenate([outputs["logits"].argmax(-1) for outputs, _ in self.seen])
        return {
            "mcc": matthews_corrcoef(np.concatenate([b["label"] for _, b in self.seen]), guesses)
        }


@pytest.mark.parametrize("devices", [1, 2, 4, 8])
@pytest.mark.parametrize("batch_size", [64, 100])
def test_499_examples_equal_numpy(devices, batch_size):
    def loss(outputs, batch, ctx):
        values = classify(outputs, batch, ctx)
        weighted = Weighted(values["loss"], batch["id"] % 5)
        mean = values["loss"].mean()
        return {**values, "mean": mean, "weighted": weighted, "sum": [weighted, mean], "one": 1}

    names, matthews = ["loss", "mean", "weighted", "sum", "one"], Matthews()
    inferencers = [ClassificationError("wrong", "val-error"), ScalarStats(names), matthews]
    runner = InferenceRunner(flow(499, batch_size, seed=3), inferencers)
    run = trained(runner, model=linear(loss), max_epoch=1, devices=devices)

    data = arrays(499, 3)
    logits = data["x"] @ run.params["w"]
    losses = numpy_loss(logits, data["label"])
    weighted = np.average(losses, weights=data["id"] % 5)
    expected = [losses.mean(), losses.mean(), weighted, weighted + losses.mean(), 1]
    assert_close([run.monitors.get_latest(f"validation_{n}") for n in names], expected, 1e-6)
    assert run.monitors.get_latest("val-error") == (logits.argmax(-1) != data["label"]).sum() / 499
    assert_close(
        run.monitors.get_latest("mcc"), matthews_corrcoef(data["label"], logits.argmax(-1))
    )
    assert np.concatenate([batch["id"] for _, batch in matthews.seen]).tolist() == list(range(499))
    assert_close(np.concatenate([outputs["logits"] for outputs, _ in matthews.seen]), logits)


def test_two_validation_sets():
    other = InferenceRunner(flow(10, 4, seed=5), [ScalarStats("loss")], prefix="other")
    run = trained(validation(), other, devices=2)
    for name, data in (("validation_loss", arrays(21, 9)), ("other_loss", arrays(10, 5))):
        steps, values = zip(*run.monitors.get_history(name), strict=True)
        assert steps == (4, 8)
        assert_close(values[-1], numpy_loss(data["x"] @ run.params["w"], data["label"]).mean())


def test_validation_reads_pass_zero_and_draws_by_batch_whatever_the_step():
    keep, passes = Keep(), []
    data = flow(12, 4, shuffle=True)

    def noise(net, batch, ctx):
        return jax.random.normal(ctx.rng(), batch["id"].shape)

    def note(self):
        passes.append([(out.tolist(), batch["id"].tolist()) for out, batch in keep.seen])
        next(iter(data))

    trained(InferenceRunner(data, keep, fn=noise), hooks(trigger=note), devices=2)
    assert passes[0] == passes[1]
    assert len({value for out, _ in passes[0] for value in out}) == 12


def test_outputs_of_any_layout_come_back_as_from_one_device():
    def odd(params, batch, ctx):
        x = batch["x"]
        return {
            "time_major": x.T,
            "flat": x.ravel(),
            "table": params["w"],
            "mean": x.mean(),
            "n": 3,
        }

    x = arrays(16)["x"]
    expected = {
        "time_major": x.T,
        "flat": x.ravel(),
        "table": first_weights()["w"],
        "mean": x.mean(),
        "n": 3,
    }
    assert_close(trainer(devices=4).predict(arrays(16), odd), expected)


def test_loss_runs_on_a_replaced_forward_if_it_can_and_fails_only_if_read():
    def doubled(params, batch, ctx):
        return {"logits": 2 * batch["x"] @ params["w"]}

    data = arrays(21, 9)
    expected = numpy_loss(2 * data["x"] @ first_weights()["w"], data["label"]).mean()
    assert_close(trainer(validation(fn=doubled)).evaluate()["validation_loss"], expected)
    with pytest.raises(KeyError, match="logits"):
        trainer(validation(fn=lambda net, batch, ctx: {"text": batch["id"]})).train()


def test_evaluate_writes_nothing(tmp_path):
    stats = trainer(validation()).evaluate()
    assert set(stats) == {"validation_error", "validation_loss"}
    assert not list(tmp_path.iterdir())


def test_predictions_are_saved_for_each_validation_with_no_labels_needed():
    data = DataFromArrays({"x": arrays(11)["x"], "name": [f"é{i}" for i in range(11)]})
    run = trained(InferenceRunner(BatchData(data, 4), SavePredictions(fields=["name"])), devices=2)
    assert sorted(os.listdir("run/predictions")) == [f"validation-step-{n}.npz" for n in (4, 8)]
    with np.load("run/predictions/validation-step-8.npz") as saved:
        assert_close(saved["logits"], arrays(11)["x"] @ run.params["w"])
        assert saved["batch/name"].tolist() == [f"é{i}" for i in range(11)]


def test_bfloat16_values_are_averaged_exactly():
    def loss(outputs, batch, ctx):
        return {**classify(outputs, batch, ctx), "low": batch["id"].astype(jnp.bfloat16)}

    data = MapData(flow(250, 250), lambda batch: batch)
    stats = trainer(
        InferenceRunner(data, ScalarStats("low")), model=linear(loss), devices=2
    ).evaluate()
    assert stats == {"validation_low": 124.5}


def test_outputs_that_are_not_per_example_do_not_depend_on_the_devices():
    def totals(params, batch, ctx):
        x = batch["x"]
        return {
            "count": (x > 0).sum(),
            "top": x.max(0),
            "pairs": x @ x.T,
            "flat": x[:, :1].squeeze(),
        }

    run = trainer(devices=4)
    for batch in (arrays(4), arrays(8), arrays(7)):
        assert_close(run.predict(batch, totals), totals(None, batch, None))


def test_batch_norm_left_in_training_mode_is_refused_unless_it_is_meant():
    class Forgetful(Mlp):
        def forward(self, net, batch, ctx):
            return {"logits": net(batch["x"], True)}

    data = arrays(4)
    run = trainer(model=Forgetful(dropout=0))
    with pytest.raises(ValueError, match=r"Pass ctx\.training"):
        run.predict(data)

    def meant(net, batch, ctx):
        return ctx.call(ctx.params, lambda net: net(batch["x"], True))

    hidden = data["x"] @ run.params["hidden"]["kernel"]
    hidden = np.maximum((hidden - hidden.mean(0)) / np.sqrt(hidden.var(0) + 1e-5), 0)
    assert_close(run.predict(data, fn=meant), hidden @ run.params["head"]["kernel"], 1e-4)
