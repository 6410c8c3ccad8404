"""A usual Equinox script, with a Grain iterator. equinox_loop.diff moves it in."""

import equinox as eqx
import grain
import jax
import numpy as np
import optax
from sklearn.datasets import load_digits


@eqx.filter_jit
def cross_entropy(model, x, y):
    return optax.softmax_cross_entropy_with_integer_labels(jax.vmap(model)(x), y).mean()


@eqx.filter_jit
def make_step(model, opt_state, x, y):
    loss, grads = eqx.filter_value_and_grad(cross_entropy)(model, x, y)
    updates, opt_state = optimizer.update(grads, opt_state, eqx.filter(model, eqx.is_array))
    return (eqx.apply_updates(model, updates), opt_state), loss


images, labels = load_digits(return_X_y=True)
images = np.float32(images / 16)
rows = grain.MapDataset.range(1500).shuffle(seed=0).repeat().batch(50)
train = iter(rows.map(lambda i: (images[i], labels[i])).to_iter_dataset(grain.ReadOptions(0)))
test = images[1500:], labels[1500:]

model = eqx.nn.MLP(64, 10, 64, depth=1, activation=jax.nn.gelu, key=jax.random.key(0))
optimizer = optax.adamw(3e-3)
opt_state = optimizer.init(eqx.filter(model, eqx.is_array))

for step in range(1, 361):
    (model, opt_state), loss = make_step(model, opt_state, *next(train))
    if step % 30 == 0:
        print(f"step {step}: loss {cross_entropy(model, *test):.4f}")

print("test loss", float(cross_entropy(model, *test)))
