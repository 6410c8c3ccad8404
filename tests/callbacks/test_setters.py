import jax.numpy as jnp
import numpy as np
import optax
import pytest

from flowtrain import FunctionalModel
from flowtrain.callbacks import (
    HyperParamSetterWithFunc,
    ScheduledHyperParamSetter,
    StatMonitorParamSetter,
)
from tests.helpers import assert_close, crash_at, history, injected, scripted, trained


def slope(optimizer, params=None):
    """Its gradient is 1, so that under SGD each update is the learning rate."""

    def loss(total, batch, ctx):
        return {"loss": total}

    params = params or {"w": 0.0}
    return FunctionalModel(params, lambda p, *_: sum(p.values()), loss, optimizer)


def rates(*callbacks, optimizer=None, **options):
    options = {"steps_per_epoch": 2, "max_epoch": 4, **options}
    run = trained(*callbacks, model=slope(optimizer or injected(1.0)), **options)
    used = -np.diff([*history(run, "loss"), run.params["w"]])
    assert_close(np.array(history(run, "learning_rate")), used)
    return used


@pytest.mark.parametrize(
    ("schedule", "options", "expected"),
    [
        ([(3, 0.1), (1, 0.5)], {}, [1, 1, 0.5, 0.5, 0.5, 0.5, 0.1, 0.1]),
        ([(0, 0.2), (2, 0.6)], {"interp": "linear"}, [0.2, 0.2, 0.4, 0.4, 0.6, 0.6, 0.6, 0.6]),
        ([(3, 0.5)], {"step_based": True}, [1, 1, 1, 0.5, 0.5, 0.5, 0.5, 0.5]),
        (
            [(1, 0), (5, 0.4)],
            {"step_based": True, "interp": "linear"},
            [1, 0, 0.1, 0.2, 0.3, 0.4, 0.4, 0.4],
        ),
    ],
)
def test_schedules(schedule, options, expected):
    assert_close(
        rates(ScheduledHyperParamSetter("learning_rate", schedule, **options)), np.array(expected)
    )


def test_a_schedule_may_be_an_iterator():
    setter = ScheduledHyperParamSetter("learning_rate", zip([3, 1], [0.1, 0.5], strict=True))
    assert_close(rates(setter), np.array([1, 1, 0.5, 0.5, 0.5, 0.5, 0.1, 0.1]))


def test_a_function_of_the_epoch():
    setter = HyperParamSetterWithFunc("learning_rate", lambda epoch, old: old / (epoch + 1))
    assert_close(rates(setter), np.repeat([1, 1 / 2, 1 / 6, 1 / 24], 2))


@pytest.mark.parametrize("sign", [1, -1])
def test_a_plateau_lowers_the_rate(sign):
    setter = StatMonitorParamSetter(
        "learning_rate", "score", lambda x: x / 2, 0.1, 2, reverse=sign < 0
    )
    scores = scripted("score", sign * np.array([5, 4, 3.95, 3.95, np.nan, 1]))
    assert_close(
        rates(setter, scores, max_epoch=6, steps_per_epoch=1), np.array([1, 1, 1, 0.5, 0.5, 0.25])
    )


def test_an_optax_schedule_is_logged():
    optimizer = optax.chain(optax.clip(5), injected(optax.linear_schedule(0.8, 0, 8)))
    assert_close(rates(optimizer=optimizer), np.linspace(0.8, 0.1, 8))


def test_groups_have_their_own_names_and_other_values_are_logged_when_set():
    groups = {"body": injected(1.0), "head": injected(2.0, momentum=0.0)}
    model = slope(optax.partition(groups, {"a": "body", "b": "head"}), {"a": 0.0, "b": 0.0})
    run = trained(
        ScheduledHyperParamSetter("head/learning_rate", [(1, 0.5)]),
        ScheduledHyperParamSetter("momentum", [(2, 0.5)]),
        model=model,
    )
    assert_close(run.params, {"a": -8, "b": -10})
    assert history(run, "head/learning_rate") == [2] * 4 + [0.5] * 4
    assert run.monitors.get_history("momentum") == [(8, 0.5)]


@pytest.mark.parametrize(
    ("optimizer", "name", "message"),
    [
        (optax.sgd(0.1), "learning_rate", r"tracked\(optax.adam, 1e-3\)"),
        (optax.sgd(0.1), "b1", r"inject_hyperparams\(optax.adam\)\(b1="),
        (injected(), "learning_rat", "Did you mean 'learning_rate'"),
        (injected(optax.constant_schedule(0.1)), "learning_rate", "schedule.*Give it a number"),
        (injected(1), "learning_rate", "Write 1.0"),
    ],
)
def test_a_name_that_cannot_be_set_fails_before_the_first_step(optimizer, name, message):
    with pytest.raises(ValueError, match=message):
        trained(ScheduledHyperParamSetter(name, [(9, 0.5)]), crash_at(1), model=slope(optimizer))


def test_adams_hyperparameters_may_not_be_rounded_to_sixteen_bits():
    with pytest.raises(ValueError, match=r"hyperparam_dtype=jnp\.float32"):
        trained(model=slope(injected(0.1, optax.adam), {"w": jnp.bfloat16(0)}))
