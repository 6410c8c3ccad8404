"""No random key is used twice."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

from tests.helpers import Mlp, arrays, assert_close, linear, trained, trainer

REPEATING = {
    "scan": lambda fn: jax.lax.scan(lambda _, x: (None, fn(x)), None, jnp.zeros(3))[1],
    "vmap": lambda fn: jax.vmap(fn)(jnp.zeros(3)),
    "remat": lambda fn: jnp.stack([*map(jax.checkpoint(fn), jnp.zeros(3))]),
    "grad in vmap": lambda fn: jax.vmap(jax.grad(fn))(jnp.zeros(3)),
}


def predicted(fn, model=None):
    return trainer(model=model or linear()).predict(arrays(4), fn=fn)


@pytest.mark.parametrize("kind", REPEATING)
def test_a_key_that_would_repeat_is_refused(kind):
    def forward(params, batch, ctx):
        return REPEATING[kind](lambda x: (x + 1) * jax.random.normal(ctx.rng()))

    with pytest.raises(ValueError, match=r"ctx\.rng\(\) was called inside.*split"):
        predicted(forward)


def test_keys_may_be_drawn_under_differentiation():
    def forward(params, batch, ctx):
        slope = jax.grad(lambda x: x * jax.random.normal(ctx.rng()))
        return jnp.stack([slope(1.0), slope(1.0)])

    def plain(params, batch, ctx):
        return jnp.stack([jax.random.normal(ctx.rng()) for _ in range(2)])

    assert_close(predicted(forward), predicted(plain))


class Dropping(Mlp):
    def build(self, rngs):
        if self.kind == "linen":
            return nn.Sequential([nn.Dense(64), nn.Dropout(self.dropout, deterministic=False)])
        return nnx.Sequential(nnx.Linear(4, 64, rngs=rngs), nnx.Dropout(self.dropout, rngs=rngs))

    def forward(self, net, batch, ctx):
        return {"logits": net(batch["x"])}


@pytest.mark.parametrize("kind", ["linen", "nnx"])
def test_a_network_that_is_called_in_a_vmap_needs_keys_only_if_it_draws(kind, capsys):
    def copies(with_keys):
        def forward(net, batch, ctx):
            def one(key):
                key = key if with_keys else None
                return ctx.call(ctx.params, lambda net: net(batch["x"]), True, key=key)

            return jax.vmap(one)(jax.random.split(ctx.rng(), 3))

        return forward

    plain = Dropping(kind, dropout=0)
    expected = predicted(None, plain)["logits"]
    assert_close(predicted(copies(False), plain), np.stack([expected] * 3))
    assert "WARNING" not in capsys.readouterr().out
    with pytest.raises(ValueError, match=r"ctx\.call\(\.\.\., key=key\)"):
        predicted(copies(False), Dropping(kind, dropout=0.5))
    dropped = predicted(copies(True), Dropping(kind, dropout=0.5))
    assert len({mask.tobytes() for mask in dropped == 0}) == 3


def test_a_key_that_a_scan_in_train_step_would_repeat_is_refused():
    class Looping(Mlp):
        def train_step(self, state, batch, ctx):
            REPEATING["scan"](lambda x: jax.random.normal(ctx.rng()))
            return super().train_step(state, batch, ctx)

    with pytest.raises(ValueError, match="was called inside"):
        trained(model=Looping())
