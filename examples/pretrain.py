"""Pretrain a small GPT on a folder of text, and then cool it down in a branch.

    python examples/pretrain.py corpus

Each subfolder or .txt file in the folder is one source, and each paragraph is one document. The
sources are at first drawn in proportion to their sizes, and by the end equally. The main run keeps
its learning rate, so that it could go on. A branch repeats its last fifth with a falling rate.

On Tiny Shakespeare and CoLA's sentences, expect a validation loss of 1.69 nats a byte from the main
run and 1.62 from the branch, in about two minutes on two CPU cores.
"""

import argparse
import functools
import zlib
from pathlib import Path
from typing import Any

import jax
import optax
from flax import nnx
from gpt2 import GPT2
from tokenizers import Tokenizer

import flowtrain
from flowtrain import Branch, ModelDesc, SyncMultiDeviceTrainer, TrainConfig, Weighted
from flowtrain.callbacks import InferenceRunner, ModelSaver, ScalarStats
from flowtrain.dataflow import (
    BatchData,
    DataFromText,
    MapData,
    PackSequences,
    RandomChooseData,
    TokenizeData,
)

EPOCHS = 10  # an epoch is only the period of validation and of saving


class Model(ModelDesc):
    def __init__(self, config: dict[str, Any], rate: optax.Schedule) -> None:
        self.config, self.rate = config, rate

    def build(self, rngs: nnx.Rngs) -> GPT2:
        return GPT2(self.config, rngs)

    def forward(self, net: GPT2, batch: Any, ctx: Any) -> jax.Array:
        segments = batch["segment_ids"]
        same_document = segments[:, None, :, None] == segments[:, None, None, :]
        return net(batch["ids"], positions=batch["positions"], mask=same_document)

    def loss(self, logits: jax.Array, batch: Any, ctx: Any) -> dict[str, Weighted]:
        return {"loss": flowtrain.next_token_loss(logits, batch)}

    def optimizer(self) -> optax.GradientTransformation:
        adam = optax.inject_hyperparams(optax.adam)(learning_rate=self.rate, b2=0.95)
        return optax.chain(optax.clip_by_global_norm(1), adam)


def documents(paths: list[Path], tokenizer: Any, eos: int, held_out: bool) -> TokenizeData:
    """One document in twenty is held out. Its text decides, so that no copy of it is trained on."""

    def chosen(document: dict[str, str]) -> dict[str, str] | None:
        return document if (zlib.crc32(document["text"].encode()) % 20 == 0) == held_out else None

    texts = MapData(DataFromText(paths, by="paragraph"), chosen)
    # The cache notices other files or another tokenizer. After an edit of `chosen`, change this.
    version = f"one in twenty, held out: {held_out}"
    return TokenizeData(texts, tokenizer, eos=eos, shuffle=not held_out, version=version)


def mixture(sources: list[TokenizeData], length: int, rows: int) -> RandomChooseData:
    """Packing comes first, so the weights are shares of tokens, and `drawn` counts rows."""

    def weight(tokens: int, drawn: int) -> float:
        return tokens ** max(0, 1 - drawn / rows)

    flows = [
        (PackSequences(ds, length), functools.partial(weight, ds.num_tokens)) for ds in sources
    ]
    return RandomChooseData(flows, size=rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path, help="holds UTF-8 .txt files, or folders of them")
    parser.add_argument("--tokenizer", help="a tokenizer.json. By default, a token is a byte")
    parser.add_argument("--steps", type=int, default=1000, help=f"a multiple of {EPOCHS}")
    parser.add_argument("--batch", type=int, default=16, help="rows in each update")
    parser.add_argument("--length", type=int, default=128, help="tokens in each row")
    parser.add_argument("--width", type=int, default=128, help="a multiple of 32")
    parser.add_argument("--layers", type=int, default=2)
    parser.add_argument("--lr", type=float, default=3e-3)
    parser.add_argument("--log-dir", type=Path, default="train_log/pretrain")
    args = parser.parse_args()
    paths = [p for p in sorted(args.folder.glob("[!.]*")) if p.is_dir() or ".txt" in p.suffixes]
    if not paths or args.steps % EPOCHS or args.width % 32:
        parser.error(f"{args.folder} needs text, --steps a multiple of {EPOCHS}, --width one of 32")
    flowtrain.init_distributed()

    tokenizer = Tokenizer.from_file(args.tokenizer) if args.tokenizer else str.encode
    eos = tokenizer.get_vocab_size() if args.tokenizer else 256
    train = [documents([path], tokenizer, eos, held_out=False) for path in paths]
    held_out = documents(paths, tokenizer, eos, held_out=True)
    test = BatchData(PackSequences(held_out, args.length), args.batch)
    sizes = {"n_embd": args.width, "n_head": args.width // 32, "n_layer": args.layers}
    sizes |= {"vocab_size": eos + 1, "n_positions": args.length}
    network = {**sizes, "layer_norm_epsilon": 1e-5, "resid_pdrop": 0.0}

    def run(name: str, rate: optax.Schedule, start: Branch | None = None) -> None:
        config = TrainConfig(
            model=Model(network, rate),
            dataflow=BatchData(mixture(train, args.length, args.steps * args.batch), args.batch),
            callbacks=[ModelSaver(max_to_keep=None), InferenceRunner(test, ScalarStats("loss"))],
            session_init=start,
            steps_per_epoch=args.steps // EPOCHS,
            max_steps=args.steps,
            log_dir=args.log_dir / name,
        )
        trainer = SyncMultiDeviceTrainer(config)
        trainer.train()
        if not trainer.progress.finished:  # it was paused, and the same command resumes it
            raise SystemExit

    run("main", optax.linear_schedule(0, args.lr, args.steps // 20 + 1))
    fork = args.steps * 4 // 5
    cooldown = optax.linear_schedule(args.lr, 0, args.steps - fork, transition_begin=fork)
    run("cooldown", cooldown, Branch(args.log_dir / f"main/checkpoints/step-{fork}"))


if __name__ == "__main__":
    main()
