import signal
from pathlib import Path

import jax
import numpy as np
import pytest
from flax import nnx

from flowtrain import export_weights
from flowtrain.dataflow import BatchData, PackSequences
from tests.examples.support import load, run
from tests.helpers import assert_identical, python, stats_rows

KILLED = """
import os, runpy, signal, sys
from flowtrain.callbacks import ModelSaver

def kill(saver, metrics):
    if saver.trainer.log_dir.name == os.environ["KILL_IN"]:
        if saver.global_step == int(os.environ["KILL_AT"]):
            os.kill(os.getpid(), signal.SIGKILL)

ModelSaver.trigger_step = kill
del sys.argv[0]
sys.path.insert(0, os.path.dirname(sys.argv[0]))
runpy.run_path(sys.argv[0], run_name="__main__")
"""


@pytest.fixture
def example():
    return load("pretrain")


def test_a_packed_document_has_the_loss_that_it_has_alone(example):
    sizes = {"n_embd": 8, "n_head": 2, "n_layer": 1, "vocab_size": 9, "n_positions": 8}
    model = example.Model({**sizes, "layer_norm_epsilon": 1e-5, "resid_pdrop": 0.0}, 0)
    net = nnx.jit(lambda: model.build(nnx.Rngs(0)))()
    documents = [[1, 2, 3, 4], [5, 6, 7]]
    (batch,) = BatchData(PackSequences([{"ids": ids} for ids in documents], 8), 1)
    losses = nnx.jit(lambda net: model.loss(model.forward(net, batch, None), batch, None))
    nats, real = losses(net)["loss"]

    alone = nnx.jit(lambda net, ids: jax.nn.log_softmax(net(ids)))
    expected = []
    for ids in documents:
        log_probs = np.asarray(alone(net, np.array([ids])))[0]
        expected += [-log_probs[at, token] for at, token in enumerate(ids[1:])]
    np.testing.assert_allclose(np.asarray(nats)[np.asarray(real)], expected, rtol=1e-5)


def test_the_mixture_moves_from_the_sizes_to_equal_shares(example):
    class Source(list):
        num_tokens = property(len)

    sources = [Source([{"ids": [token]}] * count) for token, count in ((1, 900), (2, 100))]
    is_small = np.array([row["ids"][0] == 2 for row in example.mixture(sources, 1, 6400)])
    assert is_small[:128].mean() == pytest.approx(0.1, abs=0.02)
    assert is_small[-128:].mean() == pytest.approx(0.5, abs=0.02)


@pytest.mark.slow
def test_killed_in_the_main_run_and_in_the_branch_it_ends_on_the_same_bits(example):
    rng = np.random.default_rng(0)
    Path("corpus/plays").mkdir(parents=True)
    for name, words, count in (("plays/a.txt", "to be or not", 600), ("b.txt", "1 22 333", 150)):
        texts = [" ".join(rng.choice(words.split(), rng.integers(1, 20))) for _ in range(count)]
        Path("corpus", name).write_text("\n\n".join(texts))
    options = ["corpus", "--steps", 300, "--batch", 8, "--length", 32, "--width", 32, "--layers", 1]

    run(example, *options, "--log-dir", "whole")
    for part, step in (("main", 140), ("cooldown", 285)):
        command = "-c", KILLED, example.__file__, *options, "--log-dir", "killed"
        where = {"KILL_IN": part, "KILL_AT": str(step), "JAX_NUM_CPU_DEVICES": "1"}
        assert python(*command, check=False, **where).returncode == -signal.SIGKILL
    run(example, *options, "--log-dir", "killed")

    for part in ("main", "cooldown"):
        assert "Restored step" in Path("killed", part, "log.log").read_text()
        folders = [f"{name}/{part}" for name in ("whole", "killed")]
        for folder in folders:
            export_weights(folder, f"{folder}.npz")
        assert_identical(*(dict(np.load(f"{folder}.npz")) for folder in folders))
        assert len({tuple(row["loss"] for row in stats_rows(folder)) for folder in folders}) == 1
    assert "The data goes on where it was" in Path("whole/cooldown/log.log").read_text()
    last = stats_rows("killed/cooldown")[-1]
    assert last["global_step"] == 300
    assert last["learning_rate"] < 1e-4
    assert last["validation_loss"] < 1
