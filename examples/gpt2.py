"""Fine-tune GPT-2 on a text file, with sharding and accumulation, and then write with it.

    python examples/gpt2.py tinyshakespeare.txt
    JAX_NUM_CPU_DEVICES=4 python examples/gpt2.py tinyshakespeare.txt --fsdp 2 --tensor 2

Expect the validation perplexity on Tiny Shakespeare to fall from 96.3 to 50.5, in eight minutes on
two CPU cores. Over five steps, the losses under --fsdp 2, --tensor 2 and both are those of one
device within 2e-6.
"""

import argparse
import functools
import json
from pathlib import Path
from typing import Any

import huggingface_hub
import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx
from jax.sharding import PartitionSpec as P
from tokenizers import Tokenizer

import flowtrain
from flowtrain import ModelDesc, ParamRestore, Predictor, ShardedTrainer, TrainConfig, Weighted
from flowtrain.callbacks import Inferencer, InferenceRunner, ModelSaver
from flowtrain.dataflow import BatchData, DataFromArrays

PADDING = -1
RULES = [("c_(attn|fc)/kernel", P("fsdp", "tensor")), ("c_proj/kernel", P("tensor", "fsdp"))]


class Block(nnx.Module):
    def __init__(self, config: dict[str, Any], rngs: nnx.Rngs) -> None:
        width, epsilon, self.heads = (
            config["n_embd"],
            config["layer_norm_epsilon"],
            config["n_head"],
        )
        linear = functools.partial(nnx.Linear, rngs=rngs)
        self.ln_1 = nnx.LayerNorm(width, epsilon=epsilon, rngs=rngs)
        self.attn = nnx.Dict(c_attn=linear(width, 3 * width), c_proj=linear(width, width))
        self.ln_2 = nnx.LayerNorm(width, epsilon=epsilon, rngs=rngs)
        self.mlp = nnx.Dict(c_fc=linear(width, 4 * width), c_proj=linear(4 * width, width))
        self.dropout = nnx.Dropout(config["resid_pdrop"], rngs=rngs)

    def __call__(self, x: jax.Array, mask: Any, cache: Any) -> jax.Array:
        heads = self.attn.c_attn(self.ln_1(x)).reshape(*x.shape[:2], 3 * self.heads, -1)
        queries, keys, values = jnp.split(heads, 3, axis=2)
        if cache is not None:
            keys, values, mask = cache.update(keys, values)
        mixed = jax.nn.dot_product_attention(
            queries, keys, values, mask=mask, is_causal=cache is None
        )
        x += self.dropout(self.attn.c_proj(mixed.reshape(x.shape)))
        return x + self.dropout(self.mlp.c_proj(nnx.gelu(self.mlp.c_fc(self.ln_2(x)))))


class GPT2(nnx.Module):
    def __init__(self, config: dict[str, Any], rngs: nnx.Rngs) -> None:
        self.wte = nnx.Embed(config["vocab_size"], config["n_embd"], rngs=rngs)
        self.wpe = nnx.Embed(config["n_positions"], config["n_embd"], rngs=rngs)
        self.h = nnx.List([Block(config, rngs) for _ in range(config["n_layer"])])
        self.ln_f = nnx.LayerNorm(config["n_embd"], epsilon=config["layer_norm_epsilon"], rngs=rngs)

    def __call__(
        self, ids: jax.Array, cache: Any = None, positions: Any = None, mask: Any = None
    ) -> jax.Array:
        """`generate` passes a cache. Packed documents need their own positions and a mask."""
        if cache is not None:
            positions = cache.positions
        x = self.wte(ids) + self.wpe(jnp.arange(ids.shape[1]) if positions is None else positions)
        for block in self.h:
            x = block(x, mask, cache)
        return self.wte.attend(self.ln_f(x))


class Model(ModelDesc):
    def __init__(self, folder: Path, rate: Any) -> None:
        self.config, self.rate = json.loads((folder / "config.json").read_text()), rate

    def build(self, rngs: nnx.Rngs) -> GPT2:
        return GPT2(self.config, rngs)

    def forward(self, net: GPT2, batch: Any, ctx: Any) -> jax.Array:
        return net(batch["ids"])

    def loss(self, logits: jax.Array, batch: Any, ctx: Any) -> dict[str, Weighted]:
        nats = optax.softmax_cross_entropy_with_integer_labels(logits, batch["next"])
        return {"loss": Weighted(nats, batch["next"] != PADDING)}

    def optimizer(self) -> optax.GradientTransformation:
        adam = optax.inject_hyperparams(optax.adam)(learning_rate=self.rate)
        return optax.chain(optax.clip_by_global_norm(1), adam)


class Perplexity(Inferencer):
    def reset(self) -> None:
        self.nats = []

    def update(self, outputs: Any, values: Any, batch: Any) -> None:
        nats, real = values["loss"]
        self.nats.extend(nats[real])

    def result(self) -> dict[str, float]:
        return {"perplexity": np.exp(np.mean(self.nats, dtype=np.float64))}


def windows(ids: list[int], length: int) -> dict[str, np.ndarray]:
    """Rows of `length` in which each token but the first is a target once."""
    padding = (0, -(len(ids) - 1) % length)
    return {
        "ids": np.pad(ids[:-1], padding).reshape(-1, length),
        "next": np.pad(ids[1:], padding, constant_values=PADDING).reshape(-1, length),
    }


def pretrained(folder: Path) -> ParamRestore:
    """GPT-2's dense layers are Conv1D, whose weight is the transpose of a Linear's."""
    rename, conv1d = {r"^transformer\.": ""}, {r"\.c_\w+\.weight": np.transpose}
    return ParamRestore(folder, layout="torch", rename=rename, transform=conv1d, strict=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("text", type=Path, help="a UTF-8 file, whose last tenth is held out")
    parser.add_argument("--model", default="distilbert/distilgpt2", help="a name or folder")
    parser.add_argument("--epochs", type=int, default=2)
    parser.add_argument("--steps-per-epoch", type=int, default=25)
    parser.add_argument("--batch", type=int, default=8, help="rows in each update")
    parser.add_argument("--length", type=int, default=128, help="tokens in each row")
    parser.add_argument("--accumulate", type=int, default=2, help="micro-batches in each update")
    parser.add_argument("--fsdp", type=int, default=1)
    parser.add_argument("--tensor", type=int, default=1)
    parser.add_argument("--prompt", default="ROMEO:\n")
    parser.add_argument("--tokens", type=int, default=60, help="how many to write")
    parser.add_argument("--log-dir", default="train_log/gpt2")
    args = parser.parse_args()
    flowtrain.init_distributed()

    if not (folder := Path(args.model)).is_dir():
        files = ["config.json", "model.safetensors", "tokenizer.json"]
        folder = Path(huggingface_hub.snapshot_download(args.model, allow_patterns=files))
    model = Model(folder, optax.linear_schedule(1e-4, 0, args.epochs * args.steps_per_epoch))
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    prompt, most = tokenizer.encode(args.prompt).ids, model.config["n_positions"]
    if not prompt or max(args.length, len(prompt) + args.tokens) > most:
        parser.error(f"--prompt needs text; it with --tokens, and --length, must fit {most} tokens")
    ids = tokenizer.encode(args.text.read_text(encoding="utf-8-sig")).ids
    cut = len(ids) * 9 // 10
    train = DataFromArrays(windows(ids[:cut], args.length), shuffle=True)
    test = DataFromArrays(windows(ids[cut - 1 :], args.length))

    config = TrainConfig(
        model=model,
        dataflow=BatchData(train, args.batch),
        callbacks=[
            ModelSaver(max_to_keep=2),
            InferenceRunner(BatchData(test, args.batch // args.accumulate), Perplexity()),
        ],
        session_init=pretrained(folder),
        accumulate=args.accumulate,
        steps_per_epoch=args.steps_per_epoch,
        max_epoch=args.epochs,
        log_dir=args.log_dir,
    )
    trainer = ShardedTrainer(config, fsdp=args.fsdp, tensor=args.tensor, rules=RULES)
    if trainer.global_step == 0:
        print(f"Perplexity before training: {trainer.evaluate()['perplexity']:.2f}")
    trainer.train()

    write = functools.partial(
        flowtrain.generate,
        max_new_tokens=args.tokens,
        eos=model.config.get("eos_token_id"),
        temperature=0.8,
        top_p=0.9,
        max_positions=most,
    )
    written = Predictor(model, ParamRestore(args.log_dir), write)({"ids": np.array([prompt])})
    print(tokenizer.decode(prompt + written["ids"][written["mask"]].tolist()))


if __name__ == "__main__":
    main()
