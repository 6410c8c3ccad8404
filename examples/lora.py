"""Train a LoRA adapter (Hu et al.) on a frozen bfloat16 Llama, and export it for PEFT.

    python examples/lora.py tinyshakespeare.txt --export adapter

Expect the validation loss to fall from 3.737 to 3.513, in about ten minutes on two CPU cores. The
five checkpoints take 285 MB together, where the base is 269 MB.
The base is SmolLM2-135M-Instruct. Only its weights are bfloat16: the arithmetic is in float32.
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
from tokenizers import Tokenizer

from flowtrain import ModelDesc, ParamRestore, SyncMultiDeviceTrainer, TrainConfig, export_weights
from flowtrain.callbacks import InferenceRunner, ModelSaver, ScalarStats
from flowtrain.dataflow import BatchData, DataFromArrays

ADAPTED = ["q_proj", "v_proj"]
# What a config.json may ask for that the network below does not do.
UNSUPPORTED = ["rope_scaling", "attention_bias", "mlp_bias"]


def rotate(x: jax.Array, theta: float) -> jax.Array:
    """Rotary positions, for (batch, time, heads, features)."""
    half = x.shape[-1] // 2
    angles = jnp.arange(x.shape[1])[:, None, None] * theta ** -(jnp.arange(half) / half)
    cos, sin, a, b = jnp.cos(angles), jnp.sin(angles), x[..., :half], x[..., half:]
    return jnp.concatenate([a * cos - b * sin, b * cos + a * sin], -1)


def rms_norm(config: dict[str, Any], rngs: nnx.Rngs) -> nnx.RMSNorm:
    width, epsilon = config["hidden_size"], config["rms_norm_eps"]
    return nnx.RMSNorm(width, epsilon=epsilon, param_dtype=jnp.bfloat16, rngs=rngs)


class Block(nnx.Module):
    """Its layers have the names that they have in transformers, so that none needs renaming."""

    def __init__(self, config: dict[str, Any], rank: int, rngs: nnx.Rngs) -> None:
        def linears(**sizes: tuple[int, int]) -> nnx.Dict:
            options = {"use_bias": False, "param_dtype": jnp.bfloat16, "rngs": rngs}
            adapted = functools.partial(nnx.LoRALinear, lora_rank=rank)
            kinds = {name: adapted if name in ADAPTED else nnx.Linear for name in sizes}
            return nnx.Dict({name: kinds[name](*size, **options) for name, size in sizes.items()})

        width, inner = config["hidden_size"], config["intermediate_size"]
        self.head_size, self.theta = width // config["num_attention_heads"], config["rope_theta"]
        square, shared = (width, width), (width, self.head_size * config["num_key_value_heads"])
        self.input_layernorm = rms_norm(config, rngs)
        self.self_attn = linears(q_proj=square, k_proj=shared, v_proj=shared, o_proj=square)
        self.post_attention_layernorm = rms_norm(config, rngs)
        self.mlp = linears(
            gate_proj=(width, inner), up_proj=(width, inner), down_proj=(inner, width)
        )

    def __call__(self, x: jax.Array) -> jax.Array:
        y, heads = self.input_layernorm(x), (*x.shape[:2], -1, self.head_size)
        q, k, v = (self.self_attn[f"{name}_proj"](y).reshape(heads) for name in "qkv")
        q, k = rotate(q, self.theta), rotate(k, self.theta)
        mixed = jax.nn.dot_product_attention(q, k, v, is_causal=True)
        x += self.self_attn.o_proj(mixed.reshape(x.shape))
        y = self.post_attention_layernorm(x)
        return x + self.mlp.down_proj(nnx.silu(self.mlp.gate_proj(y)) * self.mlp.up_proj(y))


class Llama(nnx.Module):
    def __init__(self, config: dict[str, Any], rank: int, rngs: nnx.Rngs) -> None:
        shape = config["vocab_size"], config["hidden_size"]
        self.embed_tokens = nnx.Embed(*shape, param_dtype=jnp.bfloat16, rngs=rngs)
        self.layers = nnx.List(
            Block(config, rank, rngs) for _ in range(config["num_hidden_layers"])
        )
        self.norm = rms_norm(config, rngs)

    def __call__(self, ids: jax.Array) -> jax.Array:
        x = self.embed_tokens(ids).astype(jnp.float32)
        for layer in self.layers:
            x = layer(x)
        return self.norm(x) @ self.embed_tokens.embedding[...].T


class Model(ModelDesc):
    def __init__(self, folder: Path, rank: int, rate: Any) -> None:
        self.config = config = json.loads((folder / "config.json").read_text())
        is_tied_llama = config["model_type"] == "llama" and config.get("tie_word_embeddings")
        if not is_tied_llama or "rope_theta" not in config or any(map(config.get, UNSUPPORTED)):
            raise SystemExit(
                "--model must be a Llama with tied embeddings, whose config.json has rope_theta "
                f"and none of {UNSUPPORTED}."
            )
        self.rank, self.rate = rank, rate

    def build(self, rngs: nnx.Rngs) -> Llama:
        return Llama(self.config, self.rank, rngs)

    def forward(self, net: Llama, batch: Any, ctx: Any) -> jax.Array:
        return net(batch["ids"])

    def loss(self, logits: jax.Array, batch: Any, ctx: Any) -> dict[str, jax.Array]:
        nats = optax.softmax_cross_entropy_with_integer_labels(logits, batch["next"])
        return {"loss": nats.mean(-1)}

    def optimizer(self) -> optax.GradientTransformation:
        adam = optax.inject_hyperparams(optax.adam)(learning_rate=self.rate)
        return optax.chain(optax.clip_by_global_norm(1), adam)


def pretrained(source: Any) -> ParamRestore:
    return ParamRestore(
        source, layout="torch", rename={r"^model\.": ""}, ignore="lora", strict=True
    )


def export_for_peft(run: str, folder: Path, base: str, rank: int) -> None:
    rename = {"/lora/lora_a": ".lora_A.weight", "/lora/lora_b": ".lora_B.weight"}
    rename |= {"/": ".", "^": "base_model.model.model."}
    file = folder / "adapter_model.safetensors"
    export_weights(run, file, only="lora", rename=rename, transform={"weight": np.transpose})
    config = {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "base_model_name_or_path": base,
        "target_modules": ADAPTED,
        "r": rank,
        "lora_alpha": rank,  # PEFT scales the adapter by alpha / r, and Flax does not scale it
    }
    (folder / "adapter_config.json").write_text(json.dumps(config, indent=2))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("text", type=Path, help="a UTF-8 file, whose last rows are held out")
    parser.add_argument(
        "--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="or a folder"
    )
    parser.add_argument("--rank", type=int, default=4)
    parser.add_argument("--lr", type=float, default=1e-3)
    parser.add_argument("--epochs", type=int, default=5)
    parser.add_argument("--steps-per-epoch", type=int, default=10)
    parser.add_argument("--batch", type=int, default=4, help="rows in each update")
    parser.add_argument("--length", type=int, default=128, help="tokens in each row")
    parser.add_argument("--held-out", type=int, default=16, help="rows to validate on")
    parser.add_argument("--export", type=Path, metavar="DIR", help="for PEFT's two files")
    parser.add_argument("--log-dir", default="train_log/lora")
    args = parser.parse_args()

    source = folder = Path(args.model)
    if not folder.is_dir():
        source, files = f"hf://{args.model}", ["config.json", "tokenizer.json"]
        folder = Path(huggingface_hub.snapshot_download(args.model, allow_patterns=files))
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    ids = np.array(tokenizer.encode(args.text.read_text(encoding="utf-8-sig")).ids)
    if (count := (len(ids) - 1) // args.length) < args.held_out + args.batch:
        parser.error(f"{args.text} is too short: it makes {count} rows of {args.length} tokens")
    rows = ids[args.length * np.arange(count)[:, None] + np.arange(args.length + 1)]
    train, test = (
        BatchData(DataFromArrays({"ids": x[:, :-1], "next": x[:, 1:]}, shuffle=shuffle), args.batch)
        for x, shuffle in ((rows[: -args.held_out], True), (rows[-args.held_out :], False))
    )

    rate = optax.linear_schedule(args.lr, 0, args.epochs * args.steps_per_epoch)
    config = TrainConfig(
        model=Model(folder, args.rank, rate),
        dataflow=train,
        callbacks=[ModelSaver(max_to_keep=5), InferenceRunner(test, ScalarStats("loss"))],
        session_init=pretrained(source),
        freeze="^(?!.*lora)",
        steps_per_epoch=args.steps_per_epoch,
        max_epoch=args.epochs,
        log_dir=args.log_dir,
    )
    trainer = SyncMultiDeviceTrainer(config)
    if trainer.global_step == 0:
        print(f"Validation loss before training: {trainer.evaluate()['validation_loss']:.3f}")
    trainer.train()
    if args.export:
        export_for_peft(args.log_dir, args.export, args.model, args.rank)


if __name__ == "__main__":
    main()
