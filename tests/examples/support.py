"""Running the examples in this process, on tiny data and tiny pretrained models."""

import importlib.util
import itertools
import json
import sys
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
from PIL import Image
from safetensors.numpy import save_file
from tokenizers import Tokenizer, models, pre_tokenizers

from flowtrain import SyncMultiDeviceTrainer
from flowtrain.callbacks import ModelSaver
from tests.helpers import ROOT, Crash, idx_bytes, python, stats_rows

WORDS = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "good", "bad", "a", "day", "very"]
SPLITS = "train", "val", "test"
SERVER = """
import sys
sys.modules |= dict.fromkeys(["flowtrain", "flax", "optax", "orbax"])  # so that no import works
import jax, numpy as np
with open(sys.argv[1], "rb") as file:
    model = jax.export.deserialize(bytearray(file.read()))
np.save("logits.npy", model.call({"image": np.load("images.npy")}))
"""


def load(name):
    """With one device, which compiles quickest."""
    spec = importlib.util.spec_from_file_location(f"example_{name}", ROOT / f"examples/{name}.py")
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    with mock.patch.object(sys, "path", [str(ROOT / "examples"), *sys.path]):  # as for a script
        spec.loader.exec_module(module)
    module.SyncMultiDeviceTrainer = lambda config: SyncMultiDeviceTrainer(config, 1)
    return module


def run(module, *args):
    with mock.patch.object(sys, "argv", [module.__file__, *map(str, args)]):
        module.main()


def run_with_a_break(module, *args):
    """Two epochs in the folder "run", with a crash between them. Returns the stats."""

    def crash(saver):
        if saver.epoch_num == 2:
            raise Crash

    args = *args, "--epochs", 2, "--log-dir", "run"
    with mock.patch.object(ModelSaver, "before_epoch", crash), pytest.raises(Crash):
        run(module, *args)
    run(module, *args)
    rows = stats_rows()
    assert "Restored step" in Path("run/log.log").read_text()
    assert [row["global_step"] for row in rows] == list(range(1, len(rows) + 1))
    return rows


def shades(count, rng, shape):
    """Noisy images whose brightness tells their label, one of three."""
    labels = np.arange(count) % 3
    noise = rng.integers(0, 40, (count, *shape))
    return np.uint8(noise + 100 * labels.reshape(-1, *[1] * len(shape))), labels


def write_idx(folder, train=128, test=32):
    Path(folder).mkdir()
    for prefix, count in (("train", train), ("t10k", test)):
        arrays = shades(count, np.random.default_rng(count), (28, 28))
        for name, array in zip(("images", "labels"), arrays, strict=True):
            Path(folder, f"{prefix}-{name}-idx{array.ndim}-ubyte").write_bytes(idx_bytes(array))
    return folder


def write_ilsvrc(folder, real_data, classes=8):
    """Some real JPEGs, each its own class. The flat validation folder holds them again."""
    Path(folder, "val").mkdir(parents=True)
    lines = ["ImageId,PredictionString"]
    for number, path in enumerate(sorted((real_data / "images/imagenet").iterdir())[:classes], 1):
        synset, name = path.name[:9], f"ILSVRC2012_val_{number:08d}"
        Path(folder, "train", synset).mkdir(parents=True)
        Path(folder, "train", synset, f"{synset}_1.JPEG").symlink_to(path)
        Path(folder, "val", f"{name}.JPEG").symlink_to(path)
        lines.append(f"{name},{synset} 0 0 1 1")
    Path(folder, "LOC_val_solution.csv").write_text("\n".join(lines))
    return folder


def write_image_folders(folder, splits):
    """`splits` has the images and the labels of each."""
    for split, (images, labels) in splits.items():
        for number, (image, label) in enumerate(zip(images, labels, strict=True)):
            Path(folder, split, str(label)).mkdir(parents=True, exist_ok=True)
            Image.fromarray(image).save(Path(folder, split, str(label), f"{number}.png"))
    return folder


def served(file, images):
    """The outputs of an exported model, in a process without flowtrain."""
    np.save("images.npy", images)
    python("-c", SERVER, file)
    return np.load("logits.npy")


def write_resnet(folder):
    """timm's ResNet-18, 16 times narrower."""
    rng, weights = np.random.default_rng(0), {"fc.weight": np.zeros((1000, 32))}

    def add(conv, norm, before, after, size):
        weights[f"{conv}.weight"] = rng.normal(0, before**-0.5 / size, (after, before, size, size))
        values = {"weight": 1, "bias": 0, "running_mean": 0, "running_var": 1}
        weights.update({f"{norm}.{name}": np.full(after, x) for name, x in values.items()})

    add("conv1", "bn1", 3, 4, 7)
    for stage, (before, after) in enumerate([(4, 4), (4, 8), (8, 16), (16, 32)], 1):
        for block, i in itertools.product((f"layer{stage}.0", f"layer{stage}.1"), "12"):
            is_first = (block[-1], i) == ("0", "1")
            add(f"{block}.conv{i}", f"{block}.bn{i}", before if is_first else after, after, 3)
        if stage > 1:
            add(f"layer{stage}.0.downsample.0", f"layer{stage}.0.downsample.1", before, after, 1)
    Path(folder).mkdir()
    save_file({n: np.float32(x) for n, x in weights.items()}, Path(folder, "model.safetensors"))
    return folder


def _write_model(folder, config, shapes):
    Path(folder).mkdir()
    rng = np.random.default_rng(0)
    weights = {name: np.float32(rng.normal(0, 0.3, shape)) for name, shape in shapes.items()}
    scales = [n for n in weights if "ln_" in n and n.endswith("weight")]
    save_file(weights | {n: weights[n] + 1 for n in scales}, Path(folder, "model.safetensors"))
    Path(folder, "config.json").write_text(json.dumps(config))
    tokenizer = Tokenizer(models.WordLevel({w: i for i, w in enumerate(WORDS)}, "[UNK]"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer.save(str(Path(folder, "tokenizer.json")))
    return folder


def write_bert(folder):
    import torch
    import transformers

    torch.manual_seed(0)
    sizes = {"hidden_size": 8, "intermediate_size": 8, "max_position_embeddings": 16}
    config = transformers.BertConfig(
        vocab_size=16, num_hidden_layers=1, num_attention_heads=2, initializer_range=0.3, **sizes
    )
    transformers.BertModel(config).save_pretrained(folder)
    transformers.BertTokenizer({word: i for i, word in enumerate(WORDS)}).save_pretrained(folder)
    return folder


def write_gpt2(folder):
    config = {
        "vocab_size": 48,
        "n_positions": 16,
        "n_embd": 8,
        "n_head": 2,
        "n_layer": 1,
        "layer_norm_epsilon": 1e-5,
        "resid_pdrop": 0.1,
    }
    layers = {"ln_f": (8,), "h.0.ln_1": (8,), "h.0.ln_2": (8,)}
    layers |= {"h.0.attn.c_attn": (8, 24), "h.0.attn.c_proj": (8, 8)}
    layers |= {"h.0.mlp.c_fc": (8, 32), "h.0.mlp.c_proj": (32, 8)}
    shapes = {"transformer.wte.weight": (48, 8), "transformer.wpe.weight": (16, 8)}
    for name, shape in layers.items():
        shapes |= {f"transformer.{name}.weight": shape, f"transformer.{name}.bias": shape[-1:]}
    return _write_model(folder, config, shapes)


def write_tsv(path, rows):
    Path(path).parent.mkdir(exist_ok=True)
    Path(path).write_text("".join("\t".join(map(str, row)) + "\n" for row in rows))


def write_task(folder, task, train=800):
    """Sentences in which one word tells the label: CoLA's layout, or STS-B's."""
    texts = ["a good day", "a bad day", "a very very very good day", "a very very very bad day"]
    for name, count in (("train", train), ("dev", 11)):
        chosen = [texts[i % 4] for i in range(count)]
        if task == "cola":
            rows = [("x", int("good" in text), "", text) for text in chosen]
        else:
            rows = [(i, "a day", text, 4.5 * ("good" in text)) for i, text in enumerate(chosen)]
            rows.insert(0, ("index", "sentence1", "sentence2", "score"))
        write_tsv(f"{folder}/{name}.tsv", rows)
    return folder
