"""Train an LSTM to predict a text's next character, and print what it writes after each epoch.

    python examples/char_lstm.py tinyshakespeare.txt
    flowtrain plot train_log/char_lstm -o report.html

The text is read in 64 parallel streams. Each batch goes on where the one before left off, from the
LSTM's state there, so the network learns from far more context than the 64 characters through which
gradients flow (truncated backpropagation through time).

Expect 1.48 nats a character on the last tenth of Tiny Shakespeare, after a few minutes on two CPU
cores.
"""

import argparse
from pathlib import Path
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax

from flowtrain import ModelDesc, PerExample, SyncMultiDeviceTrainer, TrainConfig, Weighted
from flowtrain.callbacks import (
    Callback,
    InferenceRunner,
    MinSaver,
    ModelSaver,
    ScalarStats,
    SendStat,
)
from flowtrain.dataflow import BatchData, DataFromArrays

PADDING, STREAMS = -1, 64


class CharLSTM(nn.Module):
    symbols: int
    width: int

    @nn.compact
    def __call__(self, ids: jax.Array, training: bool, carry: Any = None) -> tuple[jax.Array, Any]:
        x = nn.Embed(self.symbols, 64, embedding_init=nn.initializers.normal(1))(ids)
        lstm = nn.RNN(nn.OptimizedLSTMCell(self.width), return_carry=True)
        carry, x = lstm(x, initial_carry=carry)
        return nn.Dense(self.symbols)(nn.Dropout(0.1, deterministic=not training)(x)), carry


class Model(ModelDesc):
    def __init__(self, symbols: int, width: int, steps: int) -> None:
        self.symbols, self.width, self.steps = symbols, width, steps

    def build(self, rngs: Any) -> CharLSTM:
        return CharLSTM(self.symbols, self.width)

    def init_extra(self, params: Any, batch: Any) -> PerExample:
        zeros = jnp.zeros((len(batch["ids"]), self.width))
        return PerExample((zeros, zeros))  # validation starts from these for each of its batches

    def forward(self, net: CharLSTM, batch: Any, ctx: Any) -> dict[str, Any]:
        logits, carry = net(batch["ids"], ctx.training, ctx.extra)
        return {"logits": logits, "carry": carry}

    def update_extra(self, extra: Any, step: Any) -> Any:
        at_end = step.batch["is_last"][:, None]
        return jax.tree.map(lambda x: jnp.where(at_end, 0, x), step.outputs["carry"])

    def loss(self, outputs: Any, batch: Any, ctx: Any) -> dict[str, Weighted]:
        nats = optax.softmax_cross_entropy_with_integer_labels(outputs["logits"], batch["next"])
        return {"loss": Weighted(nats, batch["next"] != PADDING)}

    def optimizer(self) -> optax.GradientTransformation:
        schedule = optax.cosine_decay_schedule(1e-2, self.steps)
        adam = optax.inject_hyperparams(optax.adam)(learning_rate=schedule)
        return optax.chain(optax.clip_by_global_norm(1), adam)


def write(net: CharLSTM, batch: Any, ctx: Any) -> jax.Array:
    """Goes on from each prompt for 200 characters."""

    def one(state: Any, key: jax.Array) -> tuple[Any, jax.Array]:
        logits, carry = state
        drawn = jax.random.categorical(key, logits / 0.7)
        logits, carry = net(drawn[:, None], False, carry)
        return (logits[:, -1], carry), drawn

    logits, carry = net(batch["ids"], False)
    return jnp.transpose(
        jax.lax.scan(one, (logits[:, -1], carry), jax.random.split(ctx.rng(), 200))[1]
    )


class PrintSample(Callback):
    provides = ("sample",)

    def __init__(self, alphabet: np.ndarray, prompt: np.ndarray) -> None:
        self.alphabet, self.prompt = alphabet, prompt

    def trigger(self) -> None:
        (written,) = self.trainer.predict({"ids": self.prompt[None]}, fn=write)
        text = "".join(self.alphabet[[*self.prompt, *written]])
        print(f"--- a sample after epoch {self.epoch_num} ---\n{text}\n")
        self.trainer.monitors.put_text("sample", text)


def windows(ids: np.ndarray, length: int) -> dict[str, np.ndarray]:
    """Rows of `length` in which each character but the first is a target once."""
    padding = (0, -(len(ids) - 1) % length)
    return {
        "ids": np.pad(ids[:-1], padding).reshape(-1, length),
        "next": np.pad(ids[1:], padding, constant_values=PADDING).reshape(-1, length),
    }


def in_streams(rows: dict[str, np.ndarray], streams: int) -> dict[str, np.ndarray]:
    """Orders the rows so that row i of each batch continues row i of the batch before."""
    length = len(rows["ids"]) // streams
    order = np.arange(streams * length).reshape(streams, length).T.ravel()
    return {**{name: x[order] for name, x in rows.items()}, "is_last": (order + 1) % length == 0}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("text", type=Path, help="a UTF-8 file, whose last tenth is held out")
    parser.add_argument("--epochs", type=int, default=6)
    parser.add_argument("--width", type=int, default=256)
    parser.add_argument("--log-dir", default="train_log/char_lstm")
    parser.add_argument("--notify", metavar="URL", help="where to send each sample")
    args = parser.parse_args()

    characters = list(args.text.read_text(encoding="utf-8-sig"))
    alphabet, ids = np.unique(characters, return_inverse=True)
    cut = len(ids) * 9 // 10
    train = BatchData(DataFromArrays(in_streams(windows(ids[:cut], 64), STREAMS)), STREAMS)
    test = BatchData(DataFromArrays(windows(ids[cut - 1 :], 1024)), 64)

    senders = [SendStat(args.notify, ["validation_loss", "sample"])] if args.notify else []
    config = TrainConfig(
        model=Model(len(alphabet), args.width, steps=args.epochs * len(train)),
        dataflow=train,
        callbacks=[
            ModelSaver(),
            InferenceRunner(test, ScalarStats("loss")),
            MinSaver("validation_loss"),
            PrintSample(alphabet, prompt=ids[:15]),
            *senders,
        ],
        max_epoch=args.epochs,
        log_dir=args.log_dir,
    )
    SyncMultiDeviceTrainer(config).train()


if __name__ == "__main__":
    main()
