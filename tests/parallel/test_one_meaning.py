"""A model sees the whole batch on any number of devices, unless the user asks for parts."""

import re
from functools import partial
from pathlib import Path

import flax.struct
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

from flowtrain import (
    AsyncMultiDeviceTrainer,
    FunctionalModel,
    ShardedTrainer,
    SyncMultiDeviceTrainer,
    Weighted,
)
from flowtrain.callbacks import Inferencer, InferenceRunner, LayerStats, ModelSaver, ScalarStats
from flowtrain.dataflow import DataFromArrays, MapData
from tests.helpers import (
    LinenNet,
    Mlp,
    arrays,
    assert_close,
    classify,
    config,
    first_weights,
    flow,
    history,
    linear,
    linear_forward,
    trained,
    trainer,
    validation,
)
from tests.model.test_step_model import Watch
from tests.parallel.programs import traffic, training_step


def by_hand(loss, batches, forward=linear_forward):
    """Plain SGD on one device."""

    def objective(params, batch):
        return loss(forward(params, batch, None), batch, None)["loss"].mean()

    params, losses = first_weights(), []
    for batch in batches:
        value, grads = jax.value_and_grad(objective)(params, batch)
        params = jax.tree.map(lambda p, g: p - 0.1 * g, params, grads)
        losses.append(float(value))
    return params, losses


def contrastive(outputs, batch, ctx):
    scores = outputs["logits"] @ batch["x"][:, :3].T
    return {
        "loss": optax.softmax_cross_entropy_with_integer_labels(scores, jnp.arange(len(scores)))
    }


def gathering(outputs, batch, ctx):
    mine, others = outputs["logits"], jax.lax.all_gather(batch["x"][:, :3], "batch", tiled=True)
    partner = jax.lax.axis_index("batch") * len(mine) + jnp.arange(len(mine))
    return {"loss": optax.softmax_cross_entropy_with_integer_labels(mine @ others.T, partner)}


def summaries(outputs, batch, ctx):
    nats, label = classify(outputs, batch, ctx)["loss"], batch["label"]
    return {
        "loss": (nats * (label > 0)).sum() / (label > 0).sum(),
        "total": nats.sum(),
        "worst": nats.max(),
        "counts": jnp.bincount(label, length=3),
        "time_major": batch["x"].T,
    }


@pytest.mark.parametrize(
    ("loss", "devices", "per_device"),
    [(contrastive, 8, False), (contrastive, 3, False), (gathering, 4, False), (gathering, 4, True)],
)
def test_a_loss_that_compares_examples_sees_them_all(loss, devices, per_device):
    run = trained(model=linear(loss), devices=devices, per_device=per_device, max_epoch=1)
    assert_close((run.params, history(run, "loss")), by_hand(contrastive, flow()))


class Collect(Inferencer):
    def reset(self):
        self.seen = []

    def update(self, outputs, values, batch):
        self.seen.append(dict(values))

    def result(self):
        return {}


def test_sums_counts_and_masked_means_are_the_whole_batchs_everywhere():
    runner = InferenceRunner(flow(23, 16, seed=9), collect := Collect())
    watch = Watch(lambda step: dict(step.values))
    run = trained(runner, watch, model=linear(summaries), max_epoch=1, devices=4)

    def values(params, batch):
        return summaries(linear_forward(params, batch, None), batch, None)

    first = values(first_weights(), next(iter(flow())))
    assert_close({n: history(run, n)[0] for n in first}, {n: x.mean() for n, x in first.items()})
    assert_close(watch.seen[0], first)
    assert_close(run.params, by_hand(summaries, flow())[0])
    assert_close(collect.seen, [values(run.params, batch) for batch in flow(23, 16, seed=9)])


@pytest.mark.parametrize("kind", ["linen", "nnx"])
def test_batch_norm_and_the_librarys_own_dropout_are_those_of_one_device(kind):
    def run(devices):
        model = Mlp(kind, optimizer=optax.sgd(0.1))
        done = trained(validation(), model=model, devices=devices, log_dir=f"on-{devices}")
        return done.params, done.state.model_state, history(done, "validation_loss")

    assert_close(run(4), run(1))


class OwnGradient(FunctionalModel):
    def train_step(self, state, batch, ctx):
        def objective(params):
            return classify(linear_forward(params, batch, None), batch, None)["loss"].mean()

        loss, grads = jax.value_and_grad(objective)(state.params)
        params = jax.tree.map(lambda p, g: p - 0.1 * g, state.params, grads)
        return state._replace(params=params), {"loss": loss}


OWN_GRADIENT = OwnGradient(first_weights(), linear_forward, classify, optax.sgd(1.0))


def test_a_step_that_takes_its_own_gradient_is_right_or_refused():
    run = trained(model=OWN_GRADIENT, devices=4, max_epoch=1)
    assert_close((run.params, history(run, "loss")), by_hand(classify, flow()))
    with pytest.raises(ValueError, match=r"gradient of 'w' is not known.*LayerStats"):
        trained(LayerStats(), model=OWN_GRADIENT)
    with pytest.raises(ValueError, match="come to differ in params/w"):
        trained(model=OWN_GRADIENT, devices=4, per_device=True)
    groups = {"sync_every": 2, "devices_per_replica": 2}
    with pytest.raises(ValueError, match="come to differ in params/w"):
        AsyncMultiDeviceTrainer(
            config(model=OWN_GRADIENT, max_steps=1), 4, **groups | {"sync_every": 3}
        ).train()


def test_per_device_equals_a_pmap_loop_with_batch_norm():
    def loss(outputs, batch, ctx):
        nats = classify(outputs, batch, ctx)["loss"]
        return {"loss": nats.mean(), "total": nats.sum()}

    model, net, optimizer = (
        Mlp(dropout=0, optimizer=optax.sgd(0.1, 0.9)),
        LinenNet(0),
        optax.sgd(0.1, 0.9),
    )
    model.loss = loss
    runner = InferenceRunner(flow(23, 16, seed=9), ScalarStats())
    run = trainer(runner, model=model, devices=4, per_device=True)

    @partial(jax.pmap, axis_name="batch", devices=jax.devices()[:4])
    def step(params, stats, opt_state, batch):
        def objective(params):
            logits, new = net.apply({"params": params, **stats}, batch["x"], True, mutable=[*stats])
            values = loss({"logits": logits}, batch, None)
            return values["loss"], (values, new)

        grads, (values, stats) = jax.lax.pmean(jax.grad(objective, has_aux=True)(params), "batch")
        updates, opt_state = optimizer.update(grads, opt_state)
        return (optax.apply_updates(params, updates), stats, opt_state), values

    start = run.params, jax.device_get(run.state.model_state), optimizer.init(run.params)
    state, totals = jax.tree.map(lambda x: np.stack([x] * 4), start), []
    for batch in [*flow(), *flow()]:
        state, values = step(*state, jax.tree.map(lambda x: x.reshape(4, 4, *x.shape[1:]), batch))
        totals.append(float(values["total"][0]))
    params, stats, _ = jax.tree.map(lambda x: np.asarray(x)[0], state)
    run.train()
    assert_close(
        (run.params, run.state.model_state, history(run, "total")), (params, stats, totals)
    )
    held_out = arrays(23, 9)
    logits = net.apply({"params": params, **stats}, held_out["x"], False)
    assert_close(
        history(run, "validation_loss")[-1], loss({"logits": logits}, held_out, None)["loss"]
    )
    assert_close(run.predict(held_out)["logits"], logits)


def test_a_resume_logs_that_the_meaning_has_changed():
    trained(ModelSaver(), devices=2, per_device=True, max_epoch=1)
    trained(ModelSaver(), devices=2, per_device=True, max_epoch=2)
    assert "WARNING" not in Path("run/log.log").read_text()
    trained(ModelSaver(), devices=2, max_epoch=3)
    assert "To go on as before, pass per_device=True" in Path("run/log.log").read_text()


def local_steps(made, devices=2):
    return AsyncMultiDeviceTrainer(made, devices, sync_every=2)


IN_PARTS = {
    "accumulate": lambda **options: trainer(accumulate=2, **options),
    "accumulate on 4": lambda **options: trainer(accumulate=2, devices=4, **options),
    "sharded": lambda **options: ShardedTrainer(config(accumulate=2, **options), 2),
    "local": lambda **options: local_steps(config(**options)),
    "local on 1": lambda **options: local_steps(config(**options), 1),
}


@pytest.mark.parametrize("parts", IN_PARTS)
def test_a_summary_of_the_examples_is_refused_in_parts(parts):
    with pytest.raises(
        ValueError, match=r"'counts', 'loss', 'total', 'worst' as a scalar.*Weighted"
    ):
        IN_PARTS[parts](model=linear(summaries)).train()


@pytest.mark.parametrize("parts", ["accumulate on 4", "local on 1"])
def test_a_penalty_on_the_weights_and_a_declared_mean_are_not(parts):
    def loss(outputs, batch, ctx):
        nats = classify(outputs, batch, ctx)["loss"]
        return {"loss": [Weighted(nats.mean(), 1), 0.1 * optax.tree.norm(ctx.params)]}

    run = IN_PARTS[parts](model=linear(loss))
    run.train()
    assert_close(run.params, trained(model=linear(loss), log_dir="whole").params)


@pytest.mark.parametrize("seed", range(6))
def test_micro_batches_of_any_batch_give_its_gradient_and_its_outputs_in_order(seed):
    rng = np.random.default_rng(seed)
    size, accumulate, devices = (int(rng.integers(*ends)) for ends in ((1, 30), (2, 5), (1, 5)))

    def masked(outputs, batch, ctx):
        return {"loss": Weighted(classify(outputs, batch, ctx)["loss"], batch["id"] % 3 + 1)}

    def mean(*given):
        values, weights = masked(*given)["loss"]
        return {"loss": (values * weights).sum() / weights.sum()}

    batch, watch = arrays(size), Watch(lambda step: step.outputs["logits"])
    options = {"model": linear(masked), "dataflow": [batch], "accumulate": accumulate}
    run = (ShardedTrainer if seed % 3 == 0 else SyncMultiDeviceTrainer)(
        config(watch, **options), devices
    )
    run.train()
    assert_close((run.params, history(run, "loss")), by_hand(mean, [batch] * 2))
    assert_close(watch.seen[0], batch["x"] @ first_weights()["w"])


@pytest.mark.parametrize("options", [{"accumulate": 2}, {"per_device": True, "devices": 2}])
def test_an_output_without_the_examples_first_is_refused_in_parts_if_it_is_used(options):
    def forward(params, batch, ctx):
        return {**linear_forward(params, batch, ctx), "by_class": batch["x"][:, :3].T}

    trained(Watch(lambda step: step.outputs["logits"]), model=linear(forward=forward), **options)
    with pytest.raises(ValueError, match=r"by_class.*examples on its first axis"):
        trained(
            Watch(lambda step: step.outputs["by_class"] + 1),
            model=linear(forward=forward),
            **options,
        )


@pytest.mark.parametrize("accumulate", [1, 4])
def test_the_gradient_is_reduced_once(accumulate):
    sent = {}
    for per_device in (False, True):
        step = training_step(trainer(devices=4, accumulate=accumulate, per_device=per_device))
        sent[per_device] = traffic(step)
        assert not re.search(r"all-reduce\(.*op_name=\"[^\"]*while", step.as_text())
    assert first_weights()["w"].nbytes <= sent[False] <= sent[True]


@flax.struct.dataclass
class Graph:
    nodes: jax.Array
    senders: jax.Array


def odd_batch(seed):
    rng = np.random.default_rng(seed)
    return {
        "graph": Graph(arrays(34, seed)["x"], rng.integers(34, size=63)),
        "points": [rng.normal(size=(count, 4)).astype(np.float32) for count in (8, 5)],
        "none": np.zeros((0, 2)),
        "scale": 0.5 + seed,
        "key": jax.random.key(seed),
        "name": "text",
    }


def odd_forward(params, batch, ctx):
    graph, noise = batch["graph"], jax.random.uniform(batch["key"])
    messages = jax.ops.segment_sum((graph.nodes @ params["w"])[graph.senders], graph.senders % 5, 5)
    inner, border = (points @ params["w"] for points in batch["points"])
    return batch["scale"] * jnp.tanh(messages - border + inner.mean() * noise)


ODD = linear(lambda outputs, batch, ctx: {"loss": outputs**2}, forward=odd_forward)


@pytest.mark.parametrize(("devices", "fused"), [(1, None), (4, None), (4, 1)])
def test_a_batch_is_any_pytree(devices, fused):
    batches = [odd_batch(seed) for seed in range(3)]
    options = {"dataflow": batches, "devices": devices, "steps_per_call": fused, "max_epoch": 1}
    run = trained(InferenceRunner(batches, ScalarStats()), ModelSaver(), model=ODD, **options)
    assert_close((run.params, history(run, "loss")), by_hand(ODD.loss, batches, odd_forward))
    outputs = [odd_forward(run.params, batch, None) for batch in batches]
    assert_close(run.predict(batches[0]), outputs[0])
    assert_close(history(run, "validation_loss"), [np.mean(np.square(outputs))])


@pytest.mark.parametrize(
    "make", [IN_PARTS["accumulate"], IN_PARTS["local"], partial(trainer, per_device=True)]
)
def test_fields_of_unequal_length_are_refused_in_parts(make):
    with pytest.raises(ValueError, match=r"one length.*'graph/nodes': 34.*'scale': none"):
        make(model=ODD, dataflow=[odd_batch(0)]).train()


def test_a_batch_of_100_is_split_among_8_devices():
    def flops_on_each(size, devices):
        made = trainer(model=Mlp(width=256), dataflow=flow(size, size), devices=devices)
        return training_step(made).cost_analysis()["flops"]

    assert flops_on_each(100, 8) < 1.5 * flops_on_each(104, 8) < flops_on_each(100, 1) / 3
    with pytest.raises(ValueError, match=r"100 examples does not divide.*use 96 or 104"):
        trained(dataflow=flow(100, 100), devices=8, per_device=True)


def test_examples_that_were_not_batched_are_named():
    examples = DataFromArrays(arrays())
    with pytest.raises(ValueError, match="wrap it: BatchData"):
        trained(dataflow=examples)
    with pytest.raises(Exception, match="wrap it: BatchData"):
        trained(model=Mlp(), dataflow=MapData(examples, lambda point: {**point, "label": [0]}))


def test_a_kernels_gradient_is_reduced_in_the_kernels_own_shape():
    def forward(params, batch, ctx):
        hidden = jnp.dot(batch["x"], params["w"], precision=("highest", "default"))
        return {"logits": hidden + (batch["x"][:, :2].T @ hidden).T.sum(1) / 16}

    run = trainer(model=linear(forward=forward), devices=2, max_epoch=1)
    reduced = " ".join(re.findall(r"= (.*) all-reduce\(", training_step(run).as_text()))
    assert "f32[4,3]" in reduced
    run.train()
    assert_close(run.params, by_hand(classify, flow(), forward)[0], 1e-4)
