"""The examples' networks against PyTorch's, on the real weights: `make test-transformers`."""

import re
from pathlib import Path

import huggingface_hub
import numpy as np
import pytest
from PIL import Image

from flowtrain import ParamRestore, Predictor
from tests.examples import support
from tests.examples.support import load, run
from tests.helpers import stats_rows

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
    files = ["config.json", "model.safetensors", "tokenizer*.json", "vocab.txt", "merges.txt"]
    return Path(huggingface_hub.snapshot_download(name, allow_patterns=files))


def largest_gap(theirs, predictor, tokens):
    names = {"ids": "input_ids", "types": "token_type_ids", "mask": "attention_mask"}
    batch = {ours: tokens[name].numpy() for ours, name in names.items() if name in tokens}
    ours = predictor(batch | {"mask": batch["mask"] > 0})
    gap = abs(ours - theirs(**tokens).logits.numpy()).max()
    print(f"The logits, up to {abs(ours).max():.3g}, differ by at most {gap:.2g}.")
    return gap


@pytest.mark.parametrize(
    ("task", "name"), [("cola", "FacebookAI/roberta-base"), ("stsb", "google-bert/bert-base-cased")]
)
def test_glue_exports_what_it_trained(transformers, task, name):
    example, options = load("glue"), ["--epochs", 1, "--lengths", 16, "--model", name]
    data = support.write_task("data", task, train=64)
    run(example, task, data, *options, "--export", "out", "--log-dir", "run")
    kind = transformers.AutoModelForSequenceClassification
    theirs, report = kind.from_pretrained("out", output_loading_info=True)
    assert not any(report.values())
    tokenizer = transformers.AutoTokenizer.from_pretrained("out")
    tokens = tokenizer(FIRSTS, SECONDS, padding=True, return_tensors="pt")
    ours = Predictor(example.Model(name, example.TASKS[task], 0.0), ParamRestore("run"), devices=1)
    logits = ours({name: x.numpy() for name, x in tokens.items()})
    np.testing.assert_allclose(logits, theirs(**tokens).logits, atol=1e-4)


def test_gpt2(transformers):
    example, folder = load("gpt2"), downloaded("distilbert/distilgpt2")
    theirs = transformers.AutoModelForCausalLM.from_pretrained(folder)
    tokens = transformers.AutoTokenizer.from_pretrained(folder)(FIRSTS[1:], return_tensors="pt")
    predictor = Predictor(example.Model(folder, 0.0), example.pretrained(folder), devices=1)
    assert largest_gap(theirs, predictor, tokens) < 1e-3  # of logits near -100


def test_lora_after_export(transformers, capsys):
    import peft
    import torch

    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    example, folder = load("lora"), downloaded(name)
    theirs = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    tokens = transformers.AutoTokenizer.from_pretrained(folder)(FIRSTS[1:], return_tensors="pt")
    Path("text.txt").write_text(" ".join(FIRSTS + SECONDS) * 10)
    options = "--steps-per-epoch", 1, "--length", 16, "--held-out", 4, "--log-dir", "run"
    run(example, "text.txt", *options, "--export", "adapter")
    out = capsys.readouterr().out
    assert stats_rows()[-1]["validation_loss"] < float(re.search(r"training: ([\d.]+)", out)[1])
    assert len(list(Path("run/checkpoints").glob("step-*"))) == 5
    sizes = {file.stat().st_ino: file.stat().st_size for file in Path("run/checkpoints").rglob("*")}
    base = (folder / "model.safetensors").stat().st_size
    assert sum(sizes.values()) < 1.5 * base  # the five share one copy of it

    print(out, f"The checkpoints take {sum(sizes.values()) / base:.2f} times the base.")
    tuned = Predictor(example.Model(name, 4, 0.0), ParamRestore("run"), devices=1)
    assert largest_gap(theirs, tuned, tokens) > 0.1
    assert largest_gap(peft.PeftModel.from_pretrained(theirs, "adapter"), tuned, tokens) < 1e-3


def test_resnet18_and_its_accuracy(real_data, capsys):
    import timm
    import torch

    example, folder = load("transfer"), real_data / "images/imagenet"
    synsets = timm.data.ImageNetInfo().label_names()
    Path("synsets.txt").write_text("\n".join(synsets))
    run(example, folder, "--imagenet", "synsets.txt")
    ours = int(re.search(r"(\d+) of \d+\n$", capsys.readouterr().out)[1])

    theirs, paths = timm.create_model("resnet18.a1_in1k", pretrained=True), sorted(folder.iterdir())
    prepare = timm.data.create_transform(**timm.data.resolve_model_data_config(theirs))
    images = torch.stack([prepare(Image.open(path).convert("RGB")) for path in paths])
    with torch.no_grad():
        logits = theirs.eval()(images).numpy()
    right = sum(logits.argmax(-1) == [synsets.index(path.name[:9]) for path in paths])

    weights = ParamRestore("hf://timm/resnet18.a1_in1k", layout="torch")
    pixels = 255 * (images.permute(0, 2, 3, 1).numpy() * example.STD + example.MEAN)
    gap = np.abs(
        Predictor(example.Model(1000), weights, devices=1)({"image": pixels}) - logits
    ).max()
    print(f"{ours} of {len(paths)} are right, and in timm {right}. The logits differ by {gap:.2g}.")
    assert gap < 1e-3
    assert ours >= right - 3  # the two resize differently
