"""The GLUE example, on a tiny made-up BERT."""

import json
import re
from pathlib import Path

import huggingface_hub
import numpy as np
import pytest
from safetensors.numpy import load_file

from flowtrain.callbacks import TimeLimit
from tests.examples import support
from tests.examples.support import load, run, run_with_a_break
from tests.helpers import python, stats_rows

pytest.importorskip("transformers")
GLUE = "--batch", 4, "--lengths", 16, "--lr", 0.01


@pytest.mark.slow
def test_glue_classifies_exports_and_uploads(server):
    def hub(request):
        if request.path.endswith("/repos/create"):
            answer = {"url": f"{server.url}/me/cola"}
        elif "/preupload/" in request.path:
            plain = {"uploadMode": "regular", "shouldIgnore": False}
            answer = {"files": [{"path": file["path"], **plain} for file in request.json["files"]]}
        else:
            answer = {"commitUrl": f"{server.url}/me/cola/commit/1", "commitOid": "1"}
        return 200, {"Content-Type": "application/json"}, json.dumps(answer).encode()

    server.respond = hub
    Path("out").mkdir()
    Path("out/private.txt").touch()
    example, data = load("glue"), support.write_task("data", "cola")
    options = "cola", data, *GLUE, "--model", support.write_bert("bert")
    assert run_with_a_break(example, *options)[-1]["dev-matthews"] == 1

    options += "--epochs", 2, "--log-dir", "run", "--export", "out", "--push-to-hub", "me/cola"
    local = {"HF_ENDPOINT": server.url, "HF_HOME": "home", "HF_HUB_DISABLE_XET": "1"}
    python(example.__file__, *options, HF_TOKEN="a-token", JAX_NUM_CPU_DEVICES="1", **local)
    assert "| dev-matthews | 1.0000 |" in huggingface_hub.ModelCard.load("out/README.md").text
    assert load_file("out/model.safetensors")["classifier.weight"].shape == (2, 8)
    (commit,) = [request for request in server.requests if "/me/cola/commit/" in request.path]
    sent = {json.loads(line)["value"].get("path") for line in commit.body.splitlines()[1:]}
    assert sent == {"README.md", "config.json", "model.safetensors"} | {
        "tokenizer.json",
        "tokenizer_config.json",
    }


@pytest.mark.slow
def test_glue_regresses_on_pairs():
    data, model = support.write_task("data", "stsb"), support.write_bert("bert")
    run(load("glue"), "stsb", data, *GLUE, "--model", model, "--log-dir", "run")
    assert stats_rows()[-1]["dev-pearson"] > 0.95


@pytest.mark.slow
def test_glue_exports_nothing_of_a_paused_run(monkeypatch):
    example, data, model = load("glue"), support.write_task("data", "cola"), support.write_bert("b")
    monkeypatch.setattr(example, "ModelSaver", lambda max_to_keep: TimeLimit(1e-9))
    run(example, "cola", data, *GLUE, "--model", model, "--log-dir", "run", "--export", "out")
    assert json.loads(Path("run/status.json").read_text())["state"] == "stopped"
    assert not Path("out").exists()


def test_each_glue_task_has_its_own_metrics():
    example = load("glue")

    def score(task, logits, labels):
        stats = {}
        for inferencer in example.scores("dev", example.TASKS[task]):
            for rows in (slice(2), slice(2, None)):
                inferencer.update(np.float32(logits)[rows], {}, {"label": np.array(labels)[rows]})
            stats |= inferencer.result()
        return {name.removeprefix("dev-"): value for name, value in stats.items()}

    # Three true positives, a false positive, two false negatives and two true negatives.
    guesses = np.eye(2)[[1, 1, 1, 1, 0, 0, 0, 0]], [1, 1, 1, 0, 1, 1, 0, 0]
    assert score("cola", *guesses) == pytest.approx({"matthews": 4 / np.sqrt(4 * 5 * 3 * 4)})
    for task in ("mrpc", "qqp"):
        assert score(task, *guesses) == pytest.approx({"f1": 6 / 9, "accuracy": 5 / 8})
    for task in ("sst2", "mnli", "qnli", "rte", "wnli"):
        assert score(task, *guesses) == {"accuracy": 5 / 8}
    wanted = {"pearson": np.corrcoef([1, 2, 9], [0, 3, 4])[0, 1], "spearman": 1}
    assert score("stsb", [[1], [2], [9]], [0, 3, 4]) == pytest.approx(wanted)


def test_glue_decays_no_bias_and_no_layer_norm():
    example = load("glue")
    model = example.Model(support.write_bert("bert"), example.TASKS["cola"], 1.0)
    params = {name: x.detach().numpy() + 1 for name, x in model.build(None).named_parameters()}
    optimizer = model.optimizer()
    zeros = {name: 0 * array for name, array in params.items()}
    updates, _ = optimizer.update(zeros, optimizer.init(params), params)
    moved = {name for name, update in updates.items() if update.any()}
    assert moved == {name for name in params if not re.search("bias|LayerNorm", name)}


@pytest.mark.parametrize(
    ("task", "text", "texts", "label"),
    [
        ("cola", 'x\t0\t*\t"Go, she said\nx\t1\t\t"No"', ['"Go, she said'], 0),
        ("cola", '\n"x"\t"1"\t""\t"She said ""no"""\r\n\t\t\t\r\n', ['She said "no"'], 1),
        ("sst2", "Sentence \tLabel\t\nNA\t1.0\t\n", ["NA"], 1),
        ("mrpc", "\ufeffQuality\t#1 ID\t#2 ID\t#1 String\t#2 String\n1\t7\t8\ta\tb", ["a", "b"], 1),
        ("stsb", "sentence1\tsentence2\tscore\na\u2028b\tc\t3.800\n", ["a b", "c"], 3.8),
        ("qqp", "id\tquestion1\tquestion2\tis_duplicate\n0\ta\t\t0\n", ["a", ""], 0),
        ("mnli", "sentence1\tsentence2\tlabel1\tgold_label\na\tb\t?\tneutral", ["a", "b"], 1),
        ("qnli", "question\tsentence\tlabel\na\tb\tnot_entailment", ["a", "b"], 1),
    ],
)
def test_glues_reader_takes_each_layout(task, text, texts, label):
    Path("a.tsv").write_bytes(text.encode())
    assert load("glue").read_tsv(Path("a.tsv"), task)[0] == (texts, label)


@pytest.mark.parametrize(
    ("task", "data", "message"),
    [
        ("cola", b"", "no examples"),
        ("cola", b"x\t1\t\ta\nx,1,,b\n", "line 2: expected"),
        ("cola", b"x\t1\t\ta\tb\n", "line 1: expected"),
        ("cola", b"x\tyes\t\ta\n", "must be 0 or 1, not 'yes'"),
        ("cola", "x\t1\t\tcaf\xe9".encode("cp1252"), "must be UTF-8"),
        ("stsb", b"sentence1\tsentence2\tscore\n\t\t11.6\n", "line 2 has no text"),
        ("rte", b"a\tb\tentailment\n", "header"),
        ("stsb", b"sentence1\tsentence2\tscore\na\tb\t3,8\n", "line 2: .* not '3,8'"),
    ],
)
def test_glues_reader_names_what_is_wrong(task, data, message):
    Path("a.tsv").write_bytes(data)
    with pytest.raises(SystemExit, match=message):
        load("glue").read_tsv(Path("a.tsv"), task)


def test_glues_reader_finds_all_of_cola(real_data):
    example = load("glue")
    found = example.splits(real_data / "cola", "cola")
    counts = {k: sum(len(example.read_tsv(p, "cola")) for p in paths) for k, paths in found.items()}
    assert counts == {"train": 8551, "dev": 1043}
