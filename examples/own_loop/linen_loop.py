"""A usual Linen script, with a TrainState and a PyTorch DataLoader. linen_loop.diff moves it in."""

import flax.linen as nn
import jax
import numpy as np
import optax
import torch
from flax.training import train_state
from sklearn.datasets import load_digits
from torch.utils.data import DataLoader, default_collate


class Net(nn.Module):
    @nn.compact
    def __call__(self, x, training):
        x = nn.Dense(64, use_bias=False)(x)
        x = nn.gelu(nn.BatchNorm(use_running_average=not training, momentum=0.9)(x))
        return nn.Dense(10)(nn.Dropout(0.1, deterministic=not training)(x))


class TrainState(train_state.TrainState):
    batch_stats: dict
    key: jax.Array


@jax.jit
def train_step(state, batch):
    images, labels = batch

    def objective(params):
        logits, new = state.apply_fn(
            {"params": params, "batch_stats": state.batch_stats},
            images,
            training=True,
            rngs={"dropout": jax.random.fold_in(state.key, state.step)},
            mutable="batch_stats",
        )
        return optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean(), new

    (loss, new), grads = jax.value_and_grad(objective, has_aux=True)(state.params)
    return state.apply_gradients(grads=grads, batch_stats=new["batch_stats"]), {"loss": loss}


@jax.jit
def eval_step(state, batch):
    images, labels = batch
    variables = {"params": state.params, "batch_stats": state.batch_stats}
    logits = state.apply_fn(variables, images, training=False)
    loss = optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean()
    return {"loss": loss, "accuracy": (logits.argmax(-1) == labels).mean()}


def collate(examples):
    return [np.asarray(field) for field in default_collate(examples)]


images, labels = load_digits(return_X_y=True)
examples = list(zip(np.float32(images / 16), labels, strict=True))
shuffling = torch.Generator().manual_seed(0)
train = DataLoader(examples[:1501], 64, shuffle=True, generator=shuffling, collate_fn=collate)
test = DataLoader(examples[1501:], 128, collate_fn=collate)

net = Net()
variables = net.init(jax.random.key(0), images[:1], training=False)
state = TrainState.create(
    apply_fn=net.apply, tx=optax.adam(3e-3), key=jax.random.key(1), **variables
)

for epoch in range(12):
    for batch in train:
        state, metrics = train_step(state, batch)
    right = sum(eval_step(state, batch)["accuracy"] * len(batch[1]) for batch in test)
    print(f"epoch {epoch + 1}: accuracy {right / len(test.dataset):.4f}")

print("test loss", float(eval_step(state, collate(examples[1501:]))["loss"]))
