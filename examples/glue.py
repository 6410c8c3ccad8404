"""Fine-tune BERT on a GLUE task, and export a folder that transformers loads.

    python examples/glue.py cola glue_data/CoLA --export bert-cola

Expect a Matthews correlation of 0.585 on CoLA's 1,043 validation sentences, in under an hour
on two CPU cores.
The folder holds the task's train.tsv and dev.tsv, as GLUE distributes them, or CoLA's raw files.
Only CoLA was run in full, and --push-to-hub only against a local stand-in for the hub.
"""

import argparse
import contextlib
import json
import math
import re
import shutil
from pathlib import Path
from typing import Any, NamedTuple

import huggingface_hub
import jax
import jax.numpy as jnp
import numpy as np
import optax
from safetensors.numpy import save
from scipy import stats
from sklearn import metrics
from tokenizers import Tokenizer

from flowtrain import FunctionalModel, ParamRestore, SyncMultiDeviceTrainer, TrainConfig
from flowtrain.callbacks import InferenceRunner, ModelSaver, Score, SendStat
from flowtrain.dataflow import BucketByLength, DataFromList


class Task(NamedTuple):
    columns: list[str]  # one or two texts, then the label
    classes: list[str]  # none for regression
    metrics: list[str]


PAIR, BINARY = ["sentence1", "sentence2"], ["0", "1"]
ENTAILS = ["entailment", "not_entailment"]
TASKS = {
    "cola": Task(["sentence", "label"], BINARY, ["matthews"]),
    "sst2": Task(["sentence", "label"], BINARY, ["accuracy"]),
    "mrpc": Task(["#1 string", "#2 string", "quality"], BINARY, ["f1", "accuracy"]),
    "stsb": Task([*PAIR, "score"], [], ["pearson", "spearman"]),
    "qqp": Task(["question1", "question2", "is_duplicate"], BINARY, ["f1", "accuracy"]),
    "mnli": Task([*PAIR, "gold_label"], ["entailment", "neutral", "contradiction"], ["accuracy"]),
    "qnli": Task(["question", "sentence", "label"], ENTAILS, ["accuracy"]),
    "rte": Task([*PAIR, "label"], ENTAILS, ["accuracy"]),
    "wnli": Task([*PAIR, "label"], BINARY, ["accuracy"]),
}
METRICS = {
    "matthews": metrics.matthews_corrcoef,
    "accuracy": metrics.accuracy_score,
    "f1": metrics.f1_score,
    "pearson": stats.pearsonr,
    "spearman": stats.spearmanr,
}
MODEL, LENGTHS = "google-bert/bert-base-cased", [12, 16, 24, 48, 80, 128]
TABLES = {
    "word": "vocab_size",
    "token_type": "type_vocab_size",
    "position": "max_position_embeddings",
}
TOKENIZER_FILES = ["tokenizer.json", "tokenizer_config.json", "vocab.txt"]
MODEL_FILES = ["config.json", "model.safetensors", *TOKENIZER_FILES]


def read_rows(path: Path) -> list[tuple[int, list[str]]]:
    """The cells of each line that has any, with its number."""
    try:
        lines = path.read_text(encoding="utf-8-sig").split("\n")
    except (OSError, UnicodeError) as error:
        raise SystemExit(f"Cannot read {path}, which must be UTF-8 text: {error}") from None
    rows = [[" ".join(cell.split()) for cell in line.split("\t")] for line in lines]
    # In GLUE's files a quote is just text. A spreadsheet wraps each cell that has one in more.
    if all(re.fullmatch('"([^"]|"")*"', cell) for row in rows for cell in row if '"' in cell):
        rows = [[c[1:-1].replace('""', '"') if '"' in c else c for c in row] for row in rows]
    return [(number, row) for number, row in enumerate(rows, 1) if any(row)]


def label_value(label: str, classes: list[str]) -> float | None:
    with contextlib.suppress(ValueError):
        if not classes:
            return float(label) if math.isfinite(float(label)) else None
        return [0, 1].index(float(label)) if classes == BINARY else classes.index(label.lower())
    return None


def read_tsv(path: Path, task_name: str) -> list[tuple[list[str], float]]:
    """Each example's texts and label."""
    task, rows, examples = TASKS[task_name], read_rows(path), []
    header = [cell.lower() for cell in rows[0][1]] if rows else []
    if set(task.columns) <= set(header):
        del rows[0]
    elif task_name == "cola":
        header = ["source", "label", "mark", "sentence"]
    else:
        raise SystemExit(f"{path} must begin with a tab-separated header that has {task.columns}.")
    for number, row in rows:
        cells = dict(zip(header, row, strict=False))
        if any(row[len(header) :]) or not set(task.columns) <= set(cells):
            raise SystemExit(f"{path}, line {number}: expected {header} between tabs, not {row}.")
        *texts, label = (cells[column] for column in task.columns)
        if not any(texts):
            raise SystemExit(f"{path}, line {number} has no text. Remove it.")
        if (value := label_value(label, task.classes)) is None:
            wanted = " or ".join(task.classes) or "a number such as 3.5"
            raise SystemExit(f"{path}, line {number}: the label must be {wanted}, not {label!r}.")
        examples.append((texts, value))
    if not examples:
        raise SystemExit(f"{path} has no examples.")
    return examples


def splits(folder: Path, task: str) -> dict[str, list[Path]]:
    if task == "cola" and (folder / "in_domain_train.tsv").exists():
        dev = [folder / "in_domain_dev.tsv", folder / "out_of_domain_dev.tsv"]
        return {"train": [folder / "in_domain_train.tsv"], "dev": dev}
    names = ["dev_matched", "dev_mismatched"] if task == "mnli" else ["dev"]
    return {name: [folder / f"{name}.tsv"] for name in ["train", *names]}


def model_folder(name: str) -> Path:
    if Path(name).is_dir():
        return Path(name)
    return Path(huggingface_hub.snapshot_download(name, allow_patterns=MODEL_FILES))


def dataflow(paths: list[Path], folder: Path, args: Any, shuffle: bool) -> BucketByLength:
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.no_padding()
    tokenizer.enable_truncation(max(args.lengths))
    points = []
    for texts, label in (example for path in paths for example in read_tsv(path, args.task)):
        tokens = tokenizer.encode(*texts)
        points.append({"ids": tokens.ids, "types": tokens.type_ids, "label": label})
    ds = DataFromList(points, shuffle=shuffle)
    return BucketByLength(ds, args.batch, args.lengths, pad={"ids": 0, "types": 0}, mask="mask")


def initial_params(config: dict[str, Any], outputs: int, seed: int) -> dict[str, np.ndarray]:
    """Room for the encoder, under the names that transformers uses, and a new classifier."""
    width, inner = config["hidden_size"], config["intermediate_size"]
    layers = {"bert.embeddings.LayerNorm": (width,), "bert.pooler.dense": (width, width)}
    for layer in (f"bert.encoder.layer.{i}" for i in range(config["num_hidden_layers"])):
        for name in ("self.query", "self.key", "self.value", "output.dense"):
            layers[f"{layer}.attention.{name}"] = width, width
        layers[f"{layer}.intermediate.dense"] = inner, width
        layers[f"{layer}.output.dense"] = width, inner
        for name in ("attention.output", "output"):
            layers[f"{layer}.{name}.LayerNorm"] = (width,)
    shapes = {f"{name}.weight": shape for name, shape in layers.items()}
    shapes |= {f"{name}.bias": shape[:1] for name, shape in layers.items()}
    for kind, size in TABLES.items():
        shapes[f"bert.embeddings.{kind}_embeddings.weight"] = config[size], width
    params = {name: np.zeros(shape, np.float32) for name, shape in shapes.items()}
    rng = np.random.default_rng(seed)
    params["classifier.weight"] = np.float32(rng.normal(0, 0.02, (outputs, width)))
    params["classifier.bias"] = np.zeros(outputs, np.float32)
    return params


def pretrained(folder: Path) -> ParamRestore:
    return ParamRestore(folder, layout="torch", ignore=r"^(classifier|cls)\.", strict=True)


def bert(config: dict[str, Any], params: dict[str, Any], batch: Any, ctx: Any) -> jax.Array:
    def dense(name: str, x: jax.Array) -> jax.Array:
        return jnp.einsum("...i,oi->...o", x, params[f"{name}.weight"]) + params[f"{name}.bias"]

    def norm(name: str, x: jax.Array) -> jax.Array:
        x = jax.nn.standardize(x, epsilon=config["layer_norm_eps"])
        return x * params[f"{name}.LayerNorm.weight"] + params[f"{name}.LayerNorm.bias"]

    def dropout(x: jax.Array, rate: float = config["hidden_dropout_prob"]) -> jax.Array:
        if not ctx.training:
            return x
        return x * jax.random.bernoulli(ctx.rng(), 1 - rate, x.shape) / (1 - rate)

    def attend(name: str, x: jax.Array) -> jax.Array:
        heads = *x.shape[:2], config["num_attention_heads"], -1
        q, k, v = (dense(f"{name}.{part}", x).reshape(heads) for part in ("query", "key", "value"))
        scores = jnp.einsum("bqhd,bkhd->bhqk", q, k) / math.sqrt(q.shape[-1])
        weights = jax.nn.softmax(scores, where=batch["mask"][:, None, None])
        weights = dropout(weights, config["attention_probs_dropout_prob"])
        return jnp.einsum("bhqk,bkhd->bqhd", weights, v).reshape(x.shape)

    def add(name: str, x: jax.Array, update: jax.Array) -> jax.Array:
        return norm(name, x + dropout(dense(f"{name}.dense", update)))

    positions = jnp.arange(batch["ids"].shape[1])
    indices = {"word": batch["ids"], "token_type": batch["types"], "position": positions}
    x = sum(params[f"bert.embeddings.{kind}_embeddings.weight"][i] for kind, i in indices.items())
    x = dropout(norm("bert.embeddings", x))
    for layer in (f"bert.encoder.layer.{i}" for i in range(config["num_hidden_layers"])):
        x = add(f"{layer}.attention.output", x, attend(f"{layer}.attention.self", x))
        hidden = jax.nn.gelu(dense(f"{layer}.intermediate.dense", x), approximate=False)
        x = add(f"{layer}.output", x, hidden)
    return dense("classifier", dropout(jnp.tanh(dense("bert.pooler.dense", x[:, 0]))))


def loss(logits: jax.Array, batch: Any, ctx: Any) -> dict[str, jax.Array]:
    if logits.shape[1] == 1:
        return {"loss": (logits[:, 0] - batch["label"]) ** 2}
    return {"loss": optax.softmax_cross_entropy_with_integer_labels(logits, batch["label"])}


def build_model(folder: Path, task: Task, rate: Any, seed: int = 0) -> FunctionalModel:
    config = json.loads((folder / "config.json").read_text())
    params = initial_params(config, len(task.classes) or 1, seed)
    decayed = {name: array.ndim > 1 for name, array in params.items()}  # no bias, no LayerNorm
    adamw = optax.inject_hyperparams(optax.adamw)(rate, eps=1e-6, weight_decay=0.01, mask=decayed)
    return FunctionalModel(params, lambda *inputs: bert(config, *inputs), loss, adamw)


def scores(split: str, task: Task) -> list[Score]:
    """A task's metrics, over the whole of one validation set."""
    takes = "labels" if task.classes else "outputs"
    return [Score(METRICS[name], f"{split}-{name}", takes=takes) for name in task.metrics]


def export(params: Any, source: Path, results: dict[str, float], args: Any) -> None:
    args.export.mkdir(parents=True, exist_ok=True)
    (args.export / "model.safetensors").write_bytes(save(params, metadata={"format": "pt"}))
    labels = TASKS[args.task].classes or ["score"]
    config = json.loads((source / "config.json").read_text()) | {
        "architectures": ["BertForSequenceClassification"],
        "id2label": dict(enumerate(labels)),
        "label2id": {label: number for number, label in enumerate(labels)},
        "problem_type": "single_label_classification" if len(labels) > 1 else "regression",
    }
    (args.export / "config.json").write_text(json.dumps(config, indent=2))
    for name in TOKENIZER_FILES:
        if (source / name).exists():
            shutil.copyfile(source / name, args.export / name)
    is_local = Path(args.model).is_dir()
    facts = huggingface_hub.ModelCardData(
        base_model=None if is_local else args.model,
        datasets=["nyu-mll/glue"],
        library_name="transformers",
        pipeline_tag="text-classification",
    )
    (args.export / "README.md").write_text(
        f"---\n{facts.to_yaml()}\n---\n# {Path(args.model).name}, fine-tuned on {args.task}\n\n"
        f"Trained with flowtrain for {args.epochs} epochs at batch {args.batch}, with AdamW at "
        f"{args.lr} decaying linearly.\n\n| Metric | Value |\n| --- | --- |\n"
        + "".join(f"| {name} | {value:.4f} |\n" for name, value in results.items()),
        encoding="utf-8",
    )


def parse_args() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("task", choices=TASKS)
    parser.add_argument("data", type=Path, help="the task's folder of .tsv files")
    parser.add_argument("--model", default=MODEL, help="a name or folder")
    parser.add_argument("--epochs", type=int, default=3)
    parser.add_argument("--batch", type=int, default=32)
    parser.add_argument("--lr", type=float, default=2e-5)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--lengths", type=int, nargs="+", default=LENGTHS, help="of the buckets")
    parser.add_argument("--export", type=Path, metavar="DIR", help="for the trained model")
    parser.add_argument("--push-to-hub", metavar="USER/NAME", help="uploads what --export wrote")
    parser.add_argument("--notify", metavar="URL", help="a webhook, or ntfy://<topic>")
    parser.add_argument("--log-dir", help="by default train_log/glue-<task>")
    args = parser.parse_args()
    if args.push_to_hub and not args.export:
        parser.error("--push-to-hub needs --export DIR")
    if args.export and args.export.resolve() == Path(args.model).resolve():
        parser.error("--export would overwrite --model; choose another folder")
    return args


def main() -> None:
    args = parse_args()
    task, source = TASKS[args.task], model_folder(args.model)
    flows = {
        name: dataflow(paths, source, args, shuffle=name == "train")
        for name, paths in splits(args.data, args.task).items()
    }
    train = flows.pop("train")
    steps = sum(len(batch["label"]) == args.batch for batch in train)

    schedule = optax.linear_schedule(args.lr, 0, args.epochs * steps)
    runners = [InferenceRunner(ds, scores(name, task), prefix=name) for name, ds in flows.items()]
    config = TrainConfig(
        model=build_model(source, task, schedule, args.seed),
        dataflow=train,
        callbacks=[ModelSaver(max_to_keep=2), *runners],
        session_init=pretrained(source),
        max_epoch=args.epochs,
        log_dir=args.log_dir or f"train_log/glue-{args.task}",
        seed=args.seed,
    )
    names = [f"{split}-{metric}" for split in flows for metric in task.metrics]
    if args.notify:
        config.callbacks.append(SendStat(args.notify, names))
    trainer = SyncMultiDeviceTrainer(config)
    trainer.train()
    if not trainer.progress.finished:  # it was paused, and the same command resumes it
        return

    if args.export:
        export(trainer.params, source, trainer.evaluate(), args)
    if args.push_to_hub:
        repo = huggingface_hub.create_repo(args.push_to_hub, private=True, exist_ok=True)
        files = ["README.md", *MODEL_FILES]
        huggingface_hub.upload_folder(
            repo_id=repo.repo_id, folder_path=args.export, allow_patterns=files
        )


if __name__ == "__main__":
    main()
