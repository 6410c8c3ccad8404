"""`tracked` logs the rate that each update used, and trains as the plain optimizer does."""

import jax.numpy as jnp
import numpy as np
import optax
import pytest

from flowtrain import Branch, FunctionalModel, StepModel, find_learning_rate, tracked
from flowtrain.callbacks import ModelSaver, Unfreeze
from tests.helpers import (
    arrays,
    assert_close,
    assert_identical,
    classify,
    config,
    first_weights,
    history,
    hooks,
    linear,
    linear_forward,
    stats_rows,
    trained,
)

SCHEDULE = optax.linear_schedule(0.8, 0.0, 8)
RATES = [0.8, 0.7, 0.6, 0.5, 0.4, 0.3, 0.2, 0.1]


def slope(optimizer, names="a"):
    """Each weight's gradient is the batch's number, so SGD takes that many rates off it."""

    def forward(params, batch, ctx):
        return batch * sum(params.values()).astype(jnp.float32)

    params = dict.fromkeys(names, np.float32(0))
    return FunctionalModel(params, forward, lambda outputs, *_: {"loss": outputs}, optimizer)


def numbers(*values):
    return {"dataflow": [np.float32([x]) for x in values or [1] * 8], "max_epoch": 1}


@pytest.mark.parametrize(
    ("rate", "dtype"),
    [(SCHEDULE, jnp.float32), (SCHEDULE, jnp.bfloat16), (0.3, jnp.float32), (0.3, jnp.bfloat16)],
)
def test_the_weights_are_the_plain_optimizers_to_the_bit(rate, dtype):
    def run(optimizer, folder):
        params = {"w": first_weights()["w"].astype(dtype)}
        model = FunctionalModel(params, linear_forward, classify, optimizer)
        return trained(model=model, log_dir=folder).params

    plain = run(optax.adamw(rate, b2=0.95), "plain")
    assert_identical(run(tracked(optax.adamw, rate, b2=0.95), "run"), plain)
    logged = [row["learning_rate"] for row in stats_rows()]
    assert_close(logged, RATES if callable(rate) else [rate] * 8, 1e-7)


def test_under_multi_steps_it_counts_updates():
    optimizer = optax.MultiSteps(tracked(optax.sgd, SCHEDULE), 2)
    run = trained(model=slope(optimizer), **numbers())
    assert_close(history(run, "learning_rate"), [0.8, 0.8, 0.8, 0.7, 0.7, 0.6, 0.6, 0.5])
    assert_close(run.params["a"], -sum(RATES[:4]))


def test_an_update_that_is_not_finite_does_not_advance_the_schedule():
    def forward(params, batch, ctx):
        return jnp.sqrt(batch * (params["a"] + 1e4))  # at 0 its slope is not finite

    optimizer = optax.apply_if_finite(tracked(optax.sgd, SCHEDULE), 3)
    model = FunctionalModel({"a": 0.0}, forward, lambda x, *_: {"loss": x}, optimizer)
    run = trained(model=model, **numbers(1, 0, 1, 1))
    assert_close(history(run, "learning_rate"), [0.8, 0.8, 0.7, 0.6])
    assert_close(run.params["a"], -(0.8 + 0.7 + 0.6) / 200)


def test_a_step_that_fp16_skips_has_its_rate_used_again():
    run = trained(model=slope(tracked(optax.sgd, SCHEDULE)), precision="fp16", **numbers(1, 2, 1))
    assert history(run, "loss_scale") == [2**15, 2**15, 2**14]
    assert_close(history(run, "learning_rate"), [0.8, 0.7, 0.7])
    assert_close(run.params["a"], -1.5)


def test_several_optimizers_log_each_its_own_through_unfreezing():
    optimizers = {"a|b": tracked(optax.sgd, SCHEDULE), "c": tracked(optax.sgd, 1)}
    options = numbers() | {"steps_per_epoch": 4, "max_epoch": 2, "freeze": "b"}
    run = trained(Unfreeze("b", after_epoch=1), model=slope(optimizers, "abc"), **options)
    assert_close(history(run, "a|b/learning_rate"), RATES)
    assert history(run, "c/learning_rate") == [1] * 8
    assert_close(run.params, {"a": -sum(RATES), "b": -sum(RATES[4:]), "c": -8})


def test_a_number_can_be_set_and_a_branch_goes_on_with_a_schedule():
    def trigger_step(self, metrics):
        if self.global_step == 2:
            self.trainer.hyperparams["learning_rate"] = 0.25

    setter = hooks(trigger_step=trigger_step)
    run = trained(setter, ModelSaver(), model=slope(tracked(optax.sgd, 1)), **numbers(1, 1, 1, 1))
    assert (history(run, "learning_rate"), run.params["a"]) == ([1, 1, 0.25, 0.25], -2.5)
    options = numbers(1, 1, 1, 1) | {"max_epoch": 2, "log_dir": "b", "session_init": Branch("run")}
    branch = trained(model=slope(tracked(optax.sgd, SCHEDULE)), **options)
    assert_close(history(branch, "learning_rate")[-4:], RATES[4:])
    assert_close(branch.params["a"], -2.5 - sum(RATES[4:]))
    with pytest.raises(ValueError, match=r"follows an Optax schedule.*tracked\(optax.adam, 1e-3"):
        branch.hyperparams["learning_rate"] = 0.1


def test_the_range_test_can_set_it():
    settings = config(model=slope(tracked(optax.sgd, 1e-3)), **numbers())
    result = find_learning_rate(settings, lowest=0.01, highest=1.0, steps=30)
    assert_close(result.losses, list(-np.cumsum(result.rates)), 1e-5)


def test_a_users_own_step_logs_it_too():
    optimizer = tracked(optax.sgd, SCHEDULE)

    def step(state, batch):
        updates, opt_state = optimizer.update(batch.mean(), state[1])
        return (state[0] + updates, opt_state), {"loss": state[0]}

    run = trained(
        model=StepModel((jnp.zeros(()), optimizer.init(jnp.zeros(()))), step), **numbers()
    )
    assert_close(history(run, "learning_rate"), RATES)
    assert_close(run.state[0], -sum(RATES))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((optax.adam(0.1), 0.1), "Do not call it yourself"),
        ((optax.adam, "0.1"), "a number or a schedule"),
        ((lambda rate: optax.MultiSteps(optax.sgd(rate), 2), SCHEDULE), "Wrap it from outside"),
        ((lambda rate: optax.sgd(0.1), SCHEDULE), "never calls its schedule"),
    ],
)
def test_what_cannot_be_tracked_is_refused(arguments, message):
    with pytest.raises((TypeError, ValueError), match=message):
        trained(model=linear(optimizer=tracked(*arguments)), dataflow=[arrays(4)])
