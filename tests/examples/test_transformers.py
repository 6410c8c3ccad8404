"""The examples' networks against transformers', on the real weights: `make test-transformers`."""

from pathlib import Path

import huggingface_hub
import pytest

from flowtrain import ParamRestore, Predictor
from tests.examples import support
from tests.examples.support import load, run

pytestmark = [pytest.mark.transformers, pytest.mark.filterwarnings("default")]
FIRSTS = ["The dog slept.", "Which book did the girl by the window say she had read?"]
SECONDS = ["Nobody in the house was awake that night.", "She never said."]


@pytest.fixture
def transformers():
    import torch
    import transformers

    with torch.no_grad():
        yield transformers


def downloaded(name):
    files = ["config.json", "model.safetensors", "tokenizer*.json", "vocab.txt"]
    return Path(huggingface_hub.snapshot_download(name, allow_patterns=files))


def largest_gap(theirs, predictor, tokens):
    names = {"ids": "input_ids", "types": "token_type_ids", "mask": "attention_mask"}
    batch = {ours: tokens[name].numpy() for ours, name in names.items() if name in tokens}
    ours = predictor(batch | {"mask": batch["mask"] > 0})
    gap = abs(ours - theirs(**tokens).logits.numpy()).max()
    print(f"The logits, up to {abs(ours).max():.3g}, differ by at most {gap:.2g}.")
    return gap


@pytest.mark.parametrize("task", ["cola", "stsb"])
def test_bert_before_training_and_after_export(transformers, task):
    import torch

    example, folder = load("glue"), downloaded("google-bert/bert-base-cased")
    model = example.build_model(folder, example.TASKS[task], 0.0)
    params, kind = model.build(None), transformers.AutoModelForSequenceClassification
    theirs = kind.from_pretrained(folder, num_labels=len(params["classifier.bias"]))
    theirs.classifier.weight.copy_(torch.from_numpy(params["classifier.weight"]))
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    tokens = tokenizer(FIRSTS, SECONDS, padding=True, return_tensors="pt")
    assert (
        largest_gap(theirs, Predictor(model, example.pretrained(folder), devices=1), tokens) < 1e-4
    )

    options = "--epochs", 1, "--lengths", 16, "--export", "out", "--log-dir", "run"
    run(example, task, support.write_task("data", task), *options)
    theirs, report = kind.from_pretrained("out", output_loading_info=True)
    assert not any(report.values())
    tokenizer = transformers.AutoTokenizer.from_pretrained("out")
    again = tokenizer(FIRSTS, SECONDS, padding=True, return_tensors="pt")
    assert again.input_ids.equal(tokens.input_ids)
    assert largest_gap(theirs, Predictor(model, ParamRestore("run"), devices=1), again) < 1e-4


def test_gpt2(transformers):
    example, folder = load("gpt2"), downloaded("distilbert/distilgpt2")
    theirs = transformers.AutoModelForCausalLM.from_pretrained(folder)
    tokens = transformers.AutoTokenizer.from_pretrained(folder)(FIRSTS[1:], return_tensors="pt")
    predictor = Predictor(example.Model(folder, 0.0), example.pretrained(folder), devices=1)
    assert largest_gap(theirs, predictor, tokens) < 1e-3  # of logits near -100
