"""Every optimizer and wrapper that Optax exports, against a hand-written loop."""

import inspect
import os
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from optax import contrib

from flowtrain import FunctionalModel, ParamRestore, ShardedTrainer, export_weights
from flowtrain.callbacks import InferenceRunner, MinSaver, ModelSaver, ScalarStats
from tests.helpers import arrays, assert_close, classify, config, flow, history, trained, trainer

START = {
    "w": np.random.default_rng(1).normal(size=(4, 3)).astype(np.float32),
    "b": np.array([0.1, 0.2, 0.3], np.float32),
}
ADAM, SGD, MASK = optax.adam(0.05), optax.sgd(0.1), {"w": True, "b": False}
KEY = {"key": 0}
ARGUMENTS = {
    **dict.fromkeys(("clipping", "max_delta", "threshold", "max_norm"), 0.2),
    **dict.fromkeys(("inner", "tx", "opt", "optimizer", "base_optimizer", "fast_optimizer"), ADAM),
    **dict.fromkeys(("every_k_schedule", "max_consecutive_errors", "sync_period"), 3),
    **dict.fromkeys(("max_backtracking_steps", "max_linesearch_steps"), 8),
    **dict.fromkeys(("decay", "eta", "gamma", "step_size", "slow_step_size"), 0.5),
    **dict.fromkeys(("l2_norm_clip", "noise_multiplier"), 1.0),
    **dict.fromkeys(("mask", "freeze_mask"), MASK),
    "learning_rate": 0.05,
    "should_transform_fn": lambda step: step % 2 == 0,
    "step_size_fn": optax.linear_schedule(1.0, 0.1, 6),
    "transforms": {"one": ADAM, "other": SGD},
    "param_labels": {"w": "one", "b": "other"},
    "measure_name": "norm",
    "measure": optax.tree.norm,
}


def _muon_axes(params):
    return jax.tree.map(lambda _: contrib.MuonDimensionNumbers(), params)


SPECIAL = {
    "chain": lambda: optax.chain(optax.clip(0.1), ADAM),
    "named_chain": lambda: optax.named_chain(("clip", optax.clip(0.1)), ("adam", ADAM)),
    "inject_hyperparams": lambda: optax.inject_hyperparams(optax.adam)(0.05),
    "inject_stateful_hyperparams": lambda: optax.inject_stateful_hyperparams(optax.adam)(0.05),
    "stateless": lambda: optax.stateless(lambda grads, _: optax.tree.scale(-0.1, grads)),
    "stateless_with_tree_map": lambda: optax.stateless_with_tree_map(lambda grad, _: -0.1 * grad),
    "monitor": lambda: optax.chain(optax.monitor({"norm": optax.tree.norm}), ADAM),
    "measure_with_ema": lambda: optax.monitor({"a": optax.measure_with_ema(optax.tree.norm, 0.5)}),
    "sam": lambda: contrib.sam(ADAM, optax.chain(contrib.normalize(), SGD)),
    "opaque_sam": lambda: contrib.sam(
        ADAM, optax.chain(contrib.normalize(), SGD), opaque_mode=True
    ),
    # The gradient of "w" has rank 2, so a third singular vector would be rounding noise.
    "galore": lambda: contrib.galore(0.05, rank=2),
    "scale_by_galore": lambda: contrib.scale_by_galore(rank=2),
    "scale_by_muon": lambda: optax.masked(
        contrib.scale_by_muon(weight_dimension_numbers=_muon_axes), MASK
    ),
    "schedule_free": lambda: contrib.schedule_free(optax.sgd(0.1), 0.1),
    "sophia": lambda: contrib.sophia(0.05, update_interval=2),
    "hutchinson_estimator_diag_hessian": contrib.hutchinson_estimator_diag_hessian,
    "scale_by_zoom_linesearch": lambda: optax.chain(SGD, optax.scale_by_zoom_linesearch(8)),
    "scale_by_backtracking_linesearch": lambda: optax.chain(
        optax.sgd(9.0), optax.scale_by_backtracking_linesearch(8, store_grad=True)
    ),
}
REFUSED = ["lookahead", "dpsgd", "differentially_private_aggregate"]
# `make test` runs these. FLOWTRAIN_EXHAUSTIVE=1 runs all.
USUAL = "lbfgs sophia opaque_sam monitor momo MultiSteps add_noise scale_by_backtracking_linesearch"


def exported():
    found = {"MultiSteps": optax.MultiSteps, "scale_by_factored_rms": optax.scale_by_factored_rms}
    found |= {"dog": contrib.dog, "dowg": contrib.dowg}  # these four declare no return type
    for module in (optax, contrib):
        for name, fn in vars(module).items():
            returns = inspect.signature(fn).return_annotation if inspect.isfunction(fn) else None
            if not name.startswith("_") and "GradientTransformation" in str(returns):
                found[name] = fn
    return found | SPECIAL


def make(name):
    parameters = inspect.signature(factory := exported()[name]).parameters
    required = {n: ARGUMENTS[n] for n, p in parameters.items() if p.default is p.empty}
    if "learning_rate" in parameters and parameters["learning_rate"].default is None:
        required["learning_rate"] = 0.05
    return factory(**required, **(KEY if name in ("add_noise", "noisy_sgd", *REFUSED[1:]) else {}))


def forward(params, batch, ctx):
    return {"logits": batch["x"] @ params["w"] + params["b"]}


def mean_loss(params, batch):
    return classify(forward(params, batch, None), batch, None)["loss"].mean()


def by_hand(optimizer, name, batches, params=START, loss=mean_loss):
    optimizer = optax.with_extra_args_support(optimizer)

    @jax.jit
    def step(params, state, batch):
        def value_fn(params):
            return loss(params, batch)

        value, grads = jax.value_and_grad(value_fn)(params)
        extra = {"value": value, "grad": grads, "value_fn": value_fn}
        if name.startswith(("sophia", "hutchinson")):
            extra = {"obj_fn": value_fn}
        if name.endswith("sam"):
            extra = {"grad_fn": lambda params, _: jax.grad(value_fn)(params)}
        updates, state = optimizer.update(grads, state, params, **extra)
        return optax.apply_updates(params, updates), state

    state = optimizer.init(params)
    for batch in batches:
        params, state = step(params, state, batch)
    return params, state


def model(optimizer):
    return FunctionalModel(START, forward, classify, optimizer)


ALL = sorted(exported().keys() - set(REFUSED))


@pytest.mark.parametrize("name", ALL if os.environ.get("FLOWTRAIN_EXHAUSTIVE") else USUAL.split())
def test_it_equals_a_hand_written_loop_across_a_resume(name):
    for epochs in (1, 2):
        run = trained(ModelSaver(), model=model(make(name)), max_epoch=epochs, devices=2)
    assert "Restored step 4" in Path("run/log.log").read_text()
    expected = by_hand(make(name), name, [*flow(), *flow()])[0]
    assert np.isfinite(expected["w"]).all()
    for key, value in expected.items():
        np.testing.assert_allclose(run.params[key], value, rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize("name", REFUSED)
def test_it_is_refused_by_name_with_the_way_out(name):
    with pytest.raises(ValueError, match=rf"{name}.*train_step"):
        trained(model=model(make(name)))


def test_the_manuals_recipe_for_lookahead_equals_optaxs():
    class Lookahead(FunctionalModel):
        def init_extra(self, params, batch):
            return {"slow": params}

        def train_step(self, state, batch, ctx):
            state, values = super().train_step(state, batch, ctx)
            is_due = (ctx.step + 1) % 5 == 0
            slow = optax.incremental_update(state.params, state.extra["slow"], 0.5 * is_due)
            params = optax.tree.where(is_due, slow, state.params)
            return state._replace(params=params, extra={"slow": slow}), values

    run = trained(model=Lookahead(START, forward, classify, ADAM))
    optimizer, pair = optax.lookahead(ADAM, 5, 0.5), optax.LookaheadParams.init_synced(START)
    state = optimizer.init(pair)
    for batch in [*flow(), *flow()]:
        updates, state = optimizer.update(jax.grad(mean_loss)(pair.fast, batch), state, pair)
        pair = optax.apply_updates(pair, updates)
    assert_close((run.params, run.state.extra["slow"]), (pair.fast, pair.slow))


def test_a_line_search_sees_the_whole_batch_with_accumulation_freezing_and_shards():
    def loss(trained, batch):
        return mean_loss({**START, **trained}, batch)

    expected = by_hand(optax.lbfgs(), "lbfgs", flow(), {"w": START["w"]}, loss)[0]
    options = {"model": model(optax.lbfgs()), "max_epoch": 1, "accumulate": 2, "freeze": "b"}
    sharded = ShardedTrainer(config(**options, log_dir="sharded"), 2)
    sharded.train()
    for run in (sharded, trained(**options, devices=4)):
        assert_close(run.params, {**START, **expected}, 1e-3)


@pytest.mark.parametrize("freeze", [(), "b"])
def test_a_schedule_free_run_is_validated_kept_and_exported_at_its_evaluation_weights(freeze):
    inner = contrib.schedule_free_adamw(0.3)
    optimizer = optax.chain(optax.identity(), inner)
    runner = InferenceRunner(flow(), ScalarStats())
    callbacks = runner, ModelSaver(), MinSaver("validation_loss", weights_only=True)
    run = trained(*callbacks, model=model(optimizer), max_epoch=1, freeze=freeze)
    free = {name: x for name, x in START.items() if name != freeze}
    params, state = by_hand(inner, "", flow(), free, lambda p, b: mean_loss({**START, **p}, b))
    expected = {**START, **contrib.schedule_free_eval_params(state, params)}
    assert np.abs(expected["w"] - params["w"]).max() > 0.01
    assert history(run, "validation_loss") == [
        pytest.approx(float(mean_loss(expected, arrays())), 1e-4)
    ]
    export_weights("run", "weights.npz")
    with np.load("weights.npz") as file:
        assert_close(dict(file), expected)
    best = ParamRestore("run/min-validation_loss")
    assert_close(trainer(model=model(SGD), session_init=best, log_dir="new").params, expected)


def test_a_schedule_free_state_that_cannot_be_read_is_refused():
    optimizer = optax.flatten(contrib.schedule_free_sgd(0.1))
    with pytest.raises(ValueError, match="evaluation_params"):
        trained(model=model(optimizer), max_epoch=1)


def test_complex_weights_descend_with_a_line_search_too():
    x = arrays(32)["x"]
    z = (x + 1j * np.roll(x, 1, 0)).astype(np.complex64)
    wanted = np.array([1 + 2j, -1j, 0.5, 0], np.complex64)
    fit = FunctionalModel(
        {"w": np.zeros(4, np.complex64)},
        lambda params, batch, ctx: batch["z"] @ params["w"],
        lambda outputs, batch, ctx: {"loss": jnp.abs(outputs - batch["y"]) ** 2},
        optax.lbfgs(),
    )
    data = [{"z": z, "y": z @ wanted}] * 6
    for epochs in (1, 2):
        run = trained(ModelSaver(), model=fit, dataflow=data, max_epoch=epochs, devices=2)
    np.testing.assert_allclose(run.params["w"], wanted, atol=1e-3)
    export_weights("run", "weights.safetensors")
    again = trainer(
        model=fit, dataflow=data, session_init=ParamRestore("weights.safetensors"), log_dir="new"
    )
    np.testing.assert_array_equal(again.params["w"], run.params["w"])
