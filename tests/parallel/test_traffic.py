"""The default layout sends no more than Megatron's, which is given here as rules."""

import functools
import re

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from jax.sharding import PartitionSpec as P

from flowtrain import ModelDesc, ShardedTrainer
from flowtrain._util.trees import named
from flowtrain.callbacks import ModelSaver
from tests.helpers import assert_close, config, history
from tests.parallel.programs import traffic, training_step

WIDTH, HEADS, HEAD, HIDDEN, TOKENS, VOCABULARY = 32, 4, 8, 96, 32, 512


def attend(*qkv):
    heads = (x.reshape(*x.shape[:2], -1, HEAD) for x in qkv)
    return jax.nn.dot_product_attention(*heads)


class LinenBlock(nn.Module):
    kind: str

    @nn.compact
    def __call__(self, x, _=None):
        y = nn.LayerNorm()(x)
        if self.kind == "flax":
            x += nn.MultiHeadDotProductAttention(HEADS, normalize_qk=True)(y)
        elif self.kind == "dense":
            y = attend(*(nn.Dense(WIDTH, name=name)(y) for name in ("query", "key", "value")))
            x += nn.Dense(WIDTH, name="out")(y.reshape(x.shape))
        elif self.kind == "einsum":
            project = functools.partial(nn.Einsum, (WIDTH, HEADS, HEAD), "btd,dnh->btnh")
            y = attend(*(project(name=name)(y) for name in ("query", "key", "value")))
            x += nn.Einsum((HEADS, HEAD, WIDTH), "btnh,nhd->btd", name="out")(y)
        elif self.kind == "grouped":
            counts = {"query": HEADS, "lone_key": 1, "lone_value": 1}
            y = attend(*(nn.DenseGeneral((n, HEAD), name=name)(y) for name, n in counts.items()))
            x += nn.DenseGeneral(WIDTH, (-2, -1), name="out")(y)
        y = nn.LayerNorm()(x)
        hidden = nn.gelu(nn.Dense(WIDTH if self.kind == "square" else HIDDEN, name="up")(y))
        if self.kind in ("gated", "grouped"):
            hidden *= nn.Dense(HIDDEN, name="gate")(y)
        return x + nn.Dense(WIDTH, name="down")(hidden), None


class LinenModel(nn.Module):
    kind: str
    stacked: bool

    @nn.compact
    def __call__(self, ids):
        tokens = nn.Embed(VOCABULARY, WIDTH, name="tokens")
        x = tokens(ids) + nn.Embed(TOKENS, WIDTH)(jnp.arange(TOKENS))
        block = LinenBlock
        if self.stacked:
            block = nn.scan(block, {"params": 0}, split_rngs={"params": True}, length=2)
        return tokens.attend(nn.LayerNorm()(block(self.kind, name="block")(x, None)[0]))


class NnxBlock(nnx.Module):
    def __init__(self, kind, rngs):
        linear, self.kind = functools.partial(nnx.Linear, rngs=rngs), kind
        self.norm = nnx.LayerNorm(WIDTH, rngs=rngs)
        if kind == "dense":
            for name in ("query", "key", "value", "out"):
                setattr(self, name, linear(WIDTH, WIDTH))
        else:
            groups = {"num_kv_heads": 1} if kind == "grouped" else {}
            self.attention = nnx.MultiHeadAttention(HEADS, WIDTH, decode=False, rngs=rngs, **groups)
        hidden = WIDTH if kind == "square" else HIDDEN
        self.gate = linear(WIDTH, HIDDEN) if kind == "grouped" else None
        self.up, self.down = linear(WIDTH, hidden), linear(hidden, WIDTH)

    def __call__(self, x):
        y = self.norm(x)
        if self.kind == "dense":
            x += self.out(attend(self.query(y), self.key(y), self.value(y)).reshape(x.shape))
        else:
            x += self.attention(y)
        return x + self.down(nnx.gelu(self.up(x)) * (self.gate(x) if self.gate else 1))


class NnxModel(nnx.Module):
    def __init__(self, kind, stacked, rngs):
        self.tokens, self.stacked = nnx.Embed(VOCABULARY, WIDTH, rngs=rngs), stacked
        self.positions = nnx.Param(jnp.zeros((1, TOKENS, WIDTH)))
        if stacked:
            keys = jax.random.split(rngs(), 2)
            self.block = nnx.vmap(lambda key: NnxBlock(kind, nnx.Rngs(key)))(keys)
        else:
            self.block = NnxBlock(kind, rngs)
        self.head = nnx.Linear(WIDTH, VOCABULARY, rngs=rngs)

    def __call__(self, ids):
        def apply(x, block):
            return block(x)

        if self.stacked:
            apply = nnx.scan(apply, in_axes=(nnx.Carry, 0), out_axes=nnx.Carry)
        return self.head(apply(self.tokens(ids) + self.positions[...], self.block))


class Transformer(ModelDesc):
    def __init__(self, library, kind, stacked=False):
        self.library, self.kind, self.stacked = library, kind, stacked

    def build(self, rngs):
        if self.library == "linen":
            return LinenModel(self.kind, self.stacked)
        return NnxModel(self.kind, self.stacked, rngs)

    def forward(self, net, batch, ctx):
        return net(batch["ids"])

    def loss(self, logits, batch, ctx):
        chosen = jax.nn.one_hot(batch["ids"][:, ::-1], VOCABULARY)
        return {"loss": optax.softmax_cross_entropy(logits, chosen).mean(-1)}

    def optimizer(self):
        return optax.sgd(0.1, momentum=0.9)


def megatron(model, names):
    """Whole weights are split by FSDP alone, and vectors not at all."""
    stack = [None] * model.stacked
    columns = "query|up|gate" + "|key|value" * (model.kind != "grouped")
    has_heads = model.kind != "dense"
    rules = {
        f"/({columns})/kernel": P(*stack, "fsdp", "tensor"),
        f"/({columns})/bias": P(*stack, "tensor"),
        "(key|value)/kernel": P(*stack, "fsdp"),
        "out/kernel": P(*stack, "tensor", *[None] * has_heads, "fsdp"),
        "down/kernel": P(*stack, "tensor", "fsdp"),
        "tokens/embedding": P("tensor", "fsdp"),
        "head/kernel": P("fsdp", "tensor"),
        "head/bias": P("tensor"),
        "Embed_0": P("fsdp"),
        "positions": P(None, "fsdp"),
        ".": P(),
    }
    return [rule for rule in rules.items() if any(re.search(rule[0], name) for name in names)]


def sharded(model, *callbacks, epochs=1, log_dir="run", **mesh):
    batch = {"ids": np.random.default_rng(0).integers(0, VOCABULARY, (8, TOKENS))}
    options = {"dataflow": [batch] * 2, "max_epoch": epochs, "steps_per_call": 1}
    return ShardedTrainer(config(*callbacks, model=model, log_dir=log_dir, **options), **mesh)


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


@pytest.mark.parametrize(
    ("library", "kind", "stacked", "fsdp"),
    [
        ("linen", "flax", False, 1),
        ("nnx", "grouped", True, 2),
        ("nnx", "dense", False, 1),
        *(slow("linen", kind, False, 1) for kind in ("dense", "einsum", "grouped", "square")),
        *(slow("linen", kind, True, 2) for kind in ("flax", "gated", "grouped")),
        *(slow("nnx", kind, False, 1) for kind in ("flax", "grouped", "square")),
        slow("linen", "flax", False, 2),
        slow("linen", "flax", True, 1),
        slow("nnx", "flax", False, 2),
        slow("nnx", "flax", True, 1),
    ],
)
def test_the_default_layout_sends_what_megatrons_does(library, kind, stacked, fsdp):
    model, mesh = Transformer(library, kind, stacked), {"devices": 2 * fsdp, "fsdp": fsdp}
    default = sharded(model, tensor=2, **mesh)
    ruled = sharded(model, tensor=2, rules=megatron(model, named(default.state.params)), **mesh)
    sent = [traffic(training_step(trainer)) for trainer in (default, ruled)]
    assert 0 < sent[0] <= 1.1 * sent[1]
    assert held(default.state.params) <= 1.1 * held(ruled.state.params)


def held(tree):
    return sum(array.addressable_shards[0].data.nbytes for array in jax.tree.leaves(tree))


@pytest.mark.slow
@pytest.mark.parametrize("model", [("linen", "flax"), ("nnx", "grouped", True)])
def test_a_run_that_was_split_otherwise_resumes_and_gives_one_devices_numbers(model):
    model = Transformer(*model)
    alone = sharded(model, epochs=2, log_dir="alone", devices=1)
    alone.train()
    last = P(*[None] * (2 + model.stacked), "tensor")
    sharded(model, ModelSaver(), devices=2, tensor=2, rules=[("(query|out)/kernel", last)]).train()
    resumed = sharded(model, epochs=2, fsdp=2, tensor=2)
    assert resumed.global_step == 2
    resumed.train()
    assert_close(resumed.state, alone.state)
    assert_close(history(resumed, "loss"), history(alone, "loss"))


class Chain(ModelDesc):
    def __init__(self, *sizes):
        self.sizes = sizes

    def build(self, rngs):
        return nn.Sequential([nn.Dense(size) for size in self.sizes])

    def forward(self, net, batch, ctx):
        return net(batch["ids"] / VOCABULARY)

    def loss(self, outputs, batch, ctx):
        return {"loss": (outputs**2).mean(-1)}

    def optimizer(self):
        return optax.sgd(0.01, momentum=0.9)


def test_a_chain_alternates_columns_and_rows_and_leaves_an_odd_head_whole():
    params = sharded(Chain(*[TOKENS] * 4, 3), devices=2, tensor=2).state.params
    found = [(x["kernel"].sharding.spec, x["bias"].sharding.spec) for x in params.values()]
    assert found == [(P(None, "tensor"), P("tensor")), (P("tensor"), P())] * 2 + [(P(), P())]


def test_with_whole_parameters_fsdp_splits_only_the_optimizers_state():
    model = Chain(256, 256, 256)
    zero, plain = sharded(model, fsdp=8, rules=[(".", P())]), sharded(model, log_dir="plain")
    # An all-reduce of the gradients, and an all-gather of the updates.
    assert traffic(training_step(zero)) <= 2 * traffic(training_step(plain))
    zero.train()
    plain.train()
    assert_close(zero.state, plain.state)
    assert held(zero.state.params) == held(plain.state.params)
    assert held(zero.state.opt_state) < 0.2 * held(plain.state.opt_state)


def test_a_layout_needs_only_shapes():
    trainer = sharded(Chain(256, 256, 256), fsdp=2, tensor=2, rules=[("2/kernel", P())])
    learner, state = trainer._run.learner, trainer.state
    params, moments = jax.tree.map(
        lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=x.sharding),
        (state.params, state.opt_state),
    )
    found = (
        learner.layout.for_params(params, learner.trainable.network.layers, {}),
        learner.layout.shard_like_params(moments, params),
    )
    assert found == jax.tree.map(lambda x: x.sharding, (params, moments))
