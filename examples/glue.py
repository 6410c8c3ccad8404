"""Fine-tune any encoder from the hub on a GLUE task, and export a folder that transformers loads.

    python examples/glue.py cola glue_data/CoLA --export bert-cola

Expect a Matthews correlation of 0.572 on CoLA's 1,043 validation sentences, in under an hour
on two CPU cores.
The folder holds the task's train.tsv and dev.tsv, as GLUE distributes them, or CoLA's raw files.
Only CoLA was run in full, and --push-to-hub only against a local stand-in for the hub.
"""

import argparse
import contextlib
import math
import re
from pathlib import Path
from typing import Any, NamedTuple

import huggingface_hub
import jax
import optax
from scipy import stats
from sklearn import metrics
from transformers import AutoModelForSequenceClassification, AutoTokenizer

from flowtrain import ModelDesc, SyncMultiDeviceTrainer, TrainConfig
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


def dataflow(paths: list[Path], tokenizer: Any, args: Any, shuffle: bool) -> BucketByLength:
    options = {"truncation": True, "max_length": max(args.lengths), "return_attention_mask": False}
    points = [
        {**tokenizer(*texts, **options), "label": label}
        for path in paths
        for texts, label in read_tsv(path, args.task)
    ]
    pad = {name: 0 for name in points[0] if name != "label"} | {"input_ids": tokenizer.pad_token_id}
    ds = DataFromList(points, shuffle=shuffle)
    return BucketByLength(ds, args.batch, args.lengths, pad=pad, mask="attention_mask")


class Model(ModelDesc):
    def __init__(self, name: str, task: Task, rate: Any) -> None:
        self.name, self.labels, self.rate = name, task.classes or ["score"], rate

    def build(self, rngs: Any) -> Any:
        return AutoModelForSequenceClassification.from_pretrained(
            self.name,
            id2label=dict(enumerate(self.labels)),
            label2id={label: number for number, label in enumerate(self.labels)},
            ignore_mismatched_sizes=True,  # it may have a head for another task
        )

    def forward(self, net: Any, batch: Any, ctx: Any) -> jax.Array:
        return net(**{name: x for name, x in batch.items() if name != "label"}).logits

    def loss(self, logits: jax.Array, batch: Any, ctx: Any) -> dict[str, jax.Array]:
        if logits.shape[1] == 1:
            return {"loss": (logits[:, 0] - batch["label"]) ** 2}
        return {"loss": optax.softmax_cross_entropy_with_integer_labels(logits, batch["label"])}

    def optimizer(self) -> optax.GradientTransformation:
        def decayed(params: Any) -> Any:  # no bias, no LayerNorm
            return jax.tree.map(lambda array: array.ndim > 1, params)

        adamw = optax.inject_hyperparams(optax.adamw, static_args="mask")
        return adamw(self.rate, eps=1e-6, weight_decay=0.01, mask=decayed)


def scores(split: str, task: Task) -> list[Score]:
    """A task's metrics, over the whole of one validation set."""
    takes = "labels" if task.classes else "outputs"
    return [Score(METRICS[name], f"{split}-{name}", takes=takes) for name in task.metrics]


def write_card(results: dict[str, float], args: Any) -> None:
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
    parser.add_argument("--model", default=MODEL, help="a name on the hub, or a folder")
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
    task, tokenizer = TASKS[args.task], AutoTokenizer.from_pretrained(args.model)
    flows = {
        name: dataflow(paths, tokenizer, args, shuffle=name == "train")
        for name, paths in splits(args.data, args.task).items()
    }
    train = flows.pop("train")
    steps = sum(len(batch["label"]) == args.batch for batch in train)

    schedule = optax.linear_schedule(args.lr, 0, args.epochs * steps)
    runners = [InferenceRunner(ds, scores(name, task), prefix=name) for name, ds in flows.items()]
    config = TrainConfig(
        model=Model(args.model, task, schedule),
        dataflow=train,
        callbacks=[ModelSaver(max_to_keep=2), *runners],
        max_epoch=args.epochs,
        log_dir=args.log_dir or f"train_log/glue-{args.task}",
        seed=args.seed,
    )
    names = [f"{split}-{metric}" for split in flows for metric in task.metrics]
    if args.notify:
        config.callbacks.append(SendStat(args.notify, names))
    trainer = SyncMultiDeviceTrainer(config)
    trainer.train()
    if not (args.export and trainer.progress.finished):  # the same command resumes a paused run
        return

    trainer.module().save_pretrained(args.export)
    files = [Path(file).name for file in tokenizer.save_pretrained(args.export)]
    write_card(trainer.evaluate(), args)
    if args.push_to_hub:
        repo = huggingface_hub.create_repo(args.push_to_hub, private=True, exist_ok=True)
        files += ["README.md", "config.json", "model*.safetensors*"]
        huggingface_hub.upload_folder(
            repo_id=repo.repo_id, folder_path=args.export, allow_patterns=files
        )


if __name__ == "__main__":
    main()
