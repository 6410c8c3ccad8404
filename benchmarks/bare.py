"""A hand-written training loop that logs nothing. It imports nothing of flowtrain."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

cross_entropy = optax.softmax_cross_entropy_with_integer_labels


class BareLoop:
    """Trains a Linen network on batches {"x", "y"}, with all devices splitting each batch.

    With `fsdp`, they also split each matrix of the state, along its longest dimension.
    """

    def __init__(self, net, optimizer, batch, accumulate=1, fsdp=False, devices=None):
        mesh = Mesh(np.array(devices or jax.devices()), ("i",))
        self.rows = NamedSharding(mesh, P("i"))

        def init(x):
            variables = net.init(jax.random.key(0), x)
            params = variables.pop("params")
            return params, variables, optimizer.init(params)

        def placed(x):
            is_split = fsdp and x.ndim > 1
            return NamedSharding(mesh, P(*[None] * np.argmax(x.shape), "i") if is_split else P())

        def objective(params, stats, batch):
            logits, stats = net.apply({"params": params, **stats}, batch["x"], mutable=list(stats))
            return cross_entropy(logits.astype(jnp.float32), batch["y"]).mean(), stats

        gradient = jax.value_and_grad(objective, has_aux=True)

        def accumulated(params, stats, batch):
            def add(carry, micro):
                (loss, stats), grads = gradient(params, carry[1], micro)
                sums = jax.tree.map(lambda a, b: a + b / accumulate, carry[0], (loss, grads))
                return (sums, stats), None

            micro = jax.tree.map(
                lambda x: x.reshape(-1, accumulate, *x.shape[1:]).swapaxes(0, 1), batch
            )
            zeros = jnp.float32(0), jax.tree.map(jnp.zeros_like, params)
            ((loss, grads), stats), _ = jax.lax.scan(add, (zeros, stats), micro)
            return (loss, stats), grads

        def step(state, batch):
            params, stats, opt_state = state
            (loss, stats), grads = (accumulated if accumulate > 1 else gradient)(
                params, stats, batch
            )
            updates, opt_state = optimizer.update(grads, opt_state, params)
            return (optax.apply_updates(params, updates), stats, opt_state), loss

        init = jax.jit(init)
        places = jax.tree.map(placed, init.eval_shape(batch["x"]))
        self.state = jax.jit(init, out_shardings=places)(batch["x"])
        self.step = jax.jit(step, donate_argnums=0, out_shardings=(places, None))

    def train(self, batches):
        """Returns the last loss, and so waits for the device once."""
        for batch in batches:
            self.state, loss = self.step(self.state, jax.device_put(batch, self.rows))
        return float(loss)

    def traced(self, batch):
        return self.step.trace(self.state, jax.device_put(batch, self.rows))
