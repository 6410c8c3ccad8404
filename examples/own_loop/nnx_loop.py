"""A usual NNX script, whose steps change their arguments in place. nnx_loop.diff moves it in."""

import numpy as np
import optax
from flax import nnx
from sklearn.datasets import load_digits


class Net(nnx.Module):
    def __init__(self, rngs):
        self.hidden = nnx.Linear(64, 64, use_bias=False, rngs=rngs)
        self.norm = nnx.BatchNorm(64, momentum=0.9, rngs=rngs)
        self.dropout = nnx.Dropout(0.1, rngs=rngs)
        self.head = nnx.Linear(64, 10, rngs=rngs)

    def __call__(self, x):
        return self.head(self.dropout(nnx.gelu(self.norm(self.hidden(x)))))


def cross_entropy(model, batch):
    logits = model(batch["image"])
    return optax.softmax_cross_entropy_with_integer_labels(logits, batch["label"]).mean()


@nnx.jit
def train_step(model, optimizer, batch):
    model.train()
    loss, grads = nnx.value_and_grad(cross_entropy)(model, batch)
    optimizer.update(model, grads)
    return loss


@nnx.jit
def eval_step(model, batch):
    model.eval()
    return cross_entropy(model, batch)


def batches(epochs):
    rng = np.random.default_rng(0)
    for _ in range(epochs):
        for rows in rng.permutation(1500).reshape(30, 50):
            yield {"image": images[rows], "label": labels[rows]}


images, labels = load_digits(return_X_y=True)
images = np.float32(images / 16)
train, test = batches(epochs=12), {"image": images[1500:], "label": labels[1500:]}
model = Net(nnx.Rngs(0))
optimizer = nnx.Optimizer(model, optax.adam(3e-3), wrt=nnx.Param)

for step, batch in enumerate(train, 1):
    train_step(model, optimizer, batch)
    if step % 30 == 0:
        print(f"step {step}: loss {eval_step(model, test):.4f}")

print("test loss", float(eval_step(model, test)))
