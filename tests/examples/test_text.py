import re
from pathlib import Path

import numpy as np
import pytest

from tests.examples import support
from tests.examples.support import load, run, run_with_a_break
from tests.helpers import stats_rows


@pytest.mark.slow
def test_the_lstm_learns_a_pattern_and_prints_it(capsys):
    Path("text.txt").write_text("día, " * 20_000, encoding="utf-8")
    rows = run_with_a_break(load("char_lstm"), "text.txt", "--width", 16)
    assert rows[-1]["validation_loss"] < 0.3
    assert "día, " * 5 in capsys.readouterr().out.partition("a sample after epoch 2")[2]


@pytest.mark.parametrize("name", ["char_lstm", "gpt2"])
@pytest.mark.parametrize("count", [2, 8, 9, 10])
def test_windows_predict_each_symbol_once(name, count):
    rows = load(name).windows(np.arange(count), 4)
    real = rows["next"] >= 0
    assert rows["next"][real].tolist() == (rows["ids"][real] + 1).tolist() == [*range(1, count)]


def test_each_of_the_lstms_batches_continues_the_one_before():
    example = load("char_lstm")
    rows = example.in_streams(example.windows(np.arange(100), 4), 3)
    ids, following, last = (rows[k].reshape(8, 3, -1) for k in ("ids", "next", "is_last"))
    assert (ids[1:, :, 0] == following[:-1, :, -1]).all()
    assert last.all(axis=(1, 2)).tolist() == last.any(axis=(1, 2)).tolist() == [False] * 7 + [True]


@pytest.mark.slow
def test_gpt2_learns_alike_on_two_meshes_and_writes(capsys):
    example = load("gpt2")
    Path("text.txt").write_text("a very good day " * 400)
    options = ["text.txt", "--model", support.write_gpt2("gpt2"), "--length", 8, "--batch", 16]
    options += ["--steps-per-epoch", 3, "--prompt", "a very", "--tokens", 4]
    rows = run_with_a_break(example, *options, "--fsdp", 8)
    out = capsys.readouterr().out
    assert rows[-1]["perplexity"] < float(re.search(r"before training: ([\d.]+)", out)[1])
    assert out.splitlines()[-1].startswith("a very")
    run(example, *options, "--fsdp", 2, "--tensor", 2, "--log-dir", "other")
    losses = [[row["loss"] for row in stats_rows(folder)] for folder in ("run", "other")]
    np.testing.assert_allclose(*losses, rtol=1e-5)
