"""Where the batch is not split by hand, the axis "batch" has size 1 and costs nothing."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import pytest
from jax import lax

from flowtrain import ShardedTrainer, SyncMultiDeviceTrainer
from tests.helpers import Mlp, arrays, assert_close, config, history, linear, trained, validation

IDENTITIES = [
    lambda x: lax.pmean(x, "batch"),
    lambda x: lax.pmax(lax.stop_gradient(x), "batch") + x - lax.stop_gradient(x),
    lambda x: lax.all_gather(x, "batch", tiled=True),
    lambda x: lax.psum_scatter(x, "batch", tiled=True),
    lambda x: lax.ppermute(x, "batch", [(0, 0)]),
    lambda x: lax.all_to_all(x, "batch", 0, 1, tiled=True),
    lambda x: x * lax.axis_size("batch") + lax.axis_index("batch"),
    lambda x: lax.scan(lambda x, _: (lax.psum(x, "batch"), None), x, length=2)[0],
    lambda x: lax.cond(x[0, 0] > 0, lambda: lax.psum(x, "batch"), lambda: x),
    jax.checkpoint(jax.jit(lambda x: lax.psum(x, "batch"))),
]


def test_every_collective_is_the_identity_under_the_sharded_trainer():
    def forward(params, batch, ctx):
        logits = batch["x"] @ params["w"]
        for identity in IDENTITIES:
            logits = identity(logits)
        return {"logits": logits}

    run = ShardedTrainer(config(validation(), model=linear(forward=forward)), 4, fsdp=2)
    run.train()
    plain = trained(validation(), log_dir="plain")
    assert_close(run.params, plain.params)
    assert_close(history(run, "validation_loss"), history(plain, "validation_loss"))


@pytest.mark.parametrize("kind", [SyncMultiDeviceTrainer, ShardedTrainer])
def test_an_operation_with_no_batching_rule_runs_and_a_cond_takes_one_branch(kind):
    class Experts(nn.Module):
        @nn.compact
        def __call__(self, x, training):
            x = nn.BatchNorm(not training, axis_name="batch")(x)
            w = self.param("w", nn.initializers.normal(), (2, 4, 3))
            return lax.ragged_dot(x, w, jnp.array([1, len(x) - 1], jnp.int32))

    class Model(Mlp):
        def build(self, rngs):
            return Experts()

        def forward(self, net, batch, ctx):
            never = jax.random.uniform(ctx.rng()) > 1
            lax.cond(never, lambda: jax.debug.callback(lambda: taken.append(1)), lambda: None)
            return super().forward(net, batch, ctx)

    taken = []
    run = kind(config(validation(), model=Model()), 1)
    run.train()
    stats, params, x = run.state.model_state["batch_stats"], run.params, arrays(5)["x"]
    expected = Experts().apply({"params": params, "batch_stats": stats}, x, False)
    assert_close(run.predict({"x": x})["logits"], expected)
    assert not taken
