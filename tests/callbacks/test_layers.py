import json
from pathlib import Path

import jax
import numpy as np
import optax
import pytest

from flowtrain import FunctionalModel, ShardedTrainer, SyncMultiDeviceTrainer
from flowtrain.callbacks import LayerStats, ModelSaver
from tests.helpers import assert_close, classify, config, flow, history, tensorboard, trained


def forward(params, batch, ctx):
    body, head = params["body"]["dense"], params["head"]
    return {"logits": jax.nn.tanh(batch["x"] @ body["w"] + body["b"]) @ head["w"] + params["fixed"]}


def start():
    draw = np.random.default_rng(0).standard_normal
    body = {"w": draw((4, 8), np.float32), "b": draw(8, np.float32)}
    return {"body": {"dense": body}, "head": {"w": draw((8, 3), np.float32)}, "fixed": 1.0}


def flat(tree):
    return np.concatenate([np.ravel(x) for x in jax.tree.leaves(tree)])


@pytest.mark.parametrize(
    "make", [lambda c: SyncMultiDeviceTrainer(c, 2), lambda c: ShardedTrainer(c, 4, fsdp=4)]
)
@pytest.mark.slow
def test_norms_and_histograms_equal_numpys_and_stay_off_the_console(make, capsys):
    model = FunctionalModel(start(), forward, classify, optax.sgd(0.1))
    for epochs in (1, 2):
        run = make(
            config(ModelSaver(), LayerStats(3), model=model, freeze="fixed", max_epoch=epochs)
        )
        run.train()
    params, board = start(), tensorboard()
    for batch in [*flow(), *flow()][:6]:
        grads = jax.grad(lambda p, b: classify(forward(p, b, 0), b, 0)["loss"].mean())(
            params, batch
        )
        params = {**jax.tree.map(lambda p, g: p - 0.1 * g, params, grads), "fixed": 1.0}
    for layer, key in (("body/dense", "body"), ("head", "head")):
        grad, weights = flat(grads[key]), flat(params[key])
        for kind, array in (("grad", grad), ("update", 0.1 * grad), ("weight", weights)):
            events = board.Scalars(f"{kind}_norm/{layer}")
            assert [event.step for event in events] == [3, 6]
            assert_close(events[1].value, np.linalg.norm(array))
        for kind, array in (("grads", grad), ("weights", weights)):
            found, (counts, edges) = board.Histograms(f"{kind}/{layer}")[1], np.histogram(array, 32)
            assert (found.step, found.histogram_value.bucket) == (6, counts.tolist())
            assert_close(found.histogram_value.bucket_limit, edges[1:].tolist())
    assert len(board.Tags()["histograms"]) == 4
    assert "_norm/" not in capsys.readouterr().out + Path("run/status.json").read_text()
    assert json.loads(Path("run/status.json").read_text())["latest"].keys() == {"loss", "wrong"}


def test_blocks_constant_arrays_and_entries_that_are_not_finite():
    params = {"block": {"a": {"w": np.ones(3)}, "b": {"w": np.array([1, np.inf])}}}
    model = FunctionalModel(params, lambda *_: 0.0, lambda *_: {"loss": 0.0}, optax.sgd(1))
    run = trained(LayerStats(8, depth=1), model=model)
    assert history(run, "weight_norm/block") == [np.inf]
    histogram = tensorboard().Histograms("weights/block")[0].histogram_value
    assert (histogram.num, histogram.min, histogram.max) == (4, 1, 1)
    trained(LayerStats(8, histograms=False), model=model, log_dir="plain")
    assert tensorboard("plain").Tags()["histograms"] == []
    assert len(tensorboard("plain").Scalars("grad_norm/block/a")) == 1
