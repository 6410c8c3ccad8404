"""`find_learning_rate`, against quadratics whose stable rates are known and a loop by hand."""

import os
import subprocess
import sys
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from PIL import Image

from flowtrain import (
    Branch,
    FunctionalModel,
    ParamRestore,
    SaverRestore,
    ShardedTrainer,
    SyncMultiDeviceTrainer,
    find_learning_rate,
)
from flowtrain.callbacks import ModelSaver, SendStat
from tests.helpers import (
    ROOT,
    Mlp,
    arrays,
    assert_identical,
    classify,
    config,
    environment,
    first_weights,
    flow,
    free_ports,
    hooks,
    injected,
    linear,
    linear_forward,
    numpy_loss,
    trained,
    write_script,
)

find = partial(find_learning_rate, trainer=partial(SyncMultiDeviceTrainer, devices=1))
WARM_UP = optax.linear_schedule(0, 1, 1000)


def quadratic(curvature, offset=0.0, optimizer=None):
    """Gradient descent on it is stable below a rate of 2 / curvature."""
    model = FunctionalModel(
        {"w": jnp.ones(())},
        lambda params, batch, ctx: params["w"] * batch,
        lambda outputs, batch, ctx: {"loss": curvature / 2 * outputs**2 + offset},
        optimizer or injected(),
    )
    return config(model=model, dataflow=[np.ones(8, np.float32)])


@pytest.mark.parametrize("seed", range(4))
def test_it_stops_beyond_a_quadratics_stable_limit_and_suggests_a_rate_below_it(seed):
    curvature = 10 ** np.random.default_rng(seed).uniform(0, 4)
    result, limit = find(quadratic(curvature)), 2 / curvature
    assert limit / 4 < result.suggestion < limit * 0.63  # limit / 2 reaches the minimum at once
    assert limit < result.rates[-1] < 20 * limit
    w = np.cumprod(1 - curvature * np.array(result.rates))
    np.testing.assert_allclose(result.losses, curvature / 2 * w**2, rtol=0.02)


def test_a_negative_loss_diverges_too():
    result = find(quadratic(50.0, offset=-100.0))
    assert 0.04 / 10 < result.suggestion < 0.04 < result.rates[-1] < 1


@pytest.mark.parametrize(
    ("own", "given", "by_hand"),
    [
        (injected(0.3, optax.adam), None, optax.adam),
        (optax.sgd(WARM_UP), optax.adamw, optax.adamw),
        (optax.sgd(1), lambda rate: {"w": optax.sgd(rate / 2)}, lambda rate: optax.sgd(rate / 2)),
    ],
)
def test_the_losses_are_those_of_a_loop_by_hand(own, given, by_hand):
    settings = config(model=linear(optimizer=own), dataflow=flow(64, 64))
    trainer = partial(ShardedTrainer, devices=2)
    result = find_learning_rate(settings, given, lowest=1e-3, highest=1, steps=30, trainer=trainer)
    params, batch, losses = first_weights(), arrays(), []
    gradient = jax.jit(
        jax.grad(lambda p: classify(linear_forward(p, batch, None), batch, None)["loss"].mean())
    )
    state = by_hand(1.0).init(params)
    for rate in np.logspace(-3, 0, 30):
        updates, state = by_hand(float(rate)).update(gradient(params), state, params)
        params = optax.apply_updates(params, updates)
        losses.append(numpy_loss(batch["x"] @ params["w"], batch["label"]).mean())
    np.testing.assert_allclose(result.rates, np.logspace(-3, 0, 30))
    np.testing.assert_allclose(result.losses, losses, rtol=1e-3)


@pytest.mark.parametrize(
    ("own", "given", "problem"),
    [
        (optax.adam(0.1), None, "no injected learning_rate"),
        (optax.adam(WARM_UP), None, "has a schedule"),
        (injected(WARM_UP), None, "has a schedule"),
        (optax.chain(injected(), optax.scale_by_schedule(WARM_UP)), None, "has a schedule"),
        (injected(), lambda rate: optax.sgd(lambda step: rate * WARM_UP(step)), "has a schedule"),
        ({"head": injected(), "": injected()}, None, "several injected rates"),
        (injected(), injected, "several injected rates"),
    ],
)
def test_a_rate_that_it_cannot_set_is_refused_with_the_fix(own, given, problem):
    with pytest.raises(ValueError, match=rf"(?s){problem}.*\(config, optax.adam\)"):
        find(config(model=Mlp(optimizer=own)), given)


def test_other_mistakes_are_named():
    with pytest.raises(TypeError, match="a function from a rate"):
        find(quadratic(1.0), optax.adam(0.1))
    with pytest.raises(ValueError, match="0 < lowest < highest"):
        find(quadratic(1.0), lowest=0)
    with pytest.raises(FloatingPointError, match="before any update"):
        find(quadratic(np.nan))


@pytest.mark.parametrize("kind", ["linen", "nnx"])
@pytest.mark.slow
def test_the_run_is_untouched_and_trains_as_without_the_test(kind, server):
    def settings(*callbacks, **options):
        return config(*callbacks, model=Mlp(kind), dataflow=flow(shuffle=True), **options)

    heard = []
    spy = hooks(on_setup=lambda self: heard.append(self))
    tested = settings(ModelSaver(), SendStat(server.url, "loss"), spy)
    assert find(tested, optax.adam, steps=60).rates
    assert (os.listdir(), server.requests, heard) == ([], [], [])
    runs = [SyncMultiDeviceTrainer(one, 1) for one in (tested, settings(log_dir="other"))]
    for run in runs:
        run.train()
    assert_identical(*((run.params, run.state.model_state) for run in runs))


@pytest.mark.parametrize("kind", [ParamRestore, SaverRestore, Branch])
def test_it_starts_from_session_init(kind):
    weights = trained(ModelSaver(), max_epoch=3).params["w"]
    settings = config(session_init=kind("run"), dataflow=flow(64, 64), log_dir="new")
    result, batch = find(settings, optax.sgd, steps=30), arrays()
    expected = numpy_loss(batch["x"] @ weights, batch["label"]).mean()
    assert result.losses[0] == pytest.approx(expected, rel=1e-4)


def test_a_range_that_shows_nothing_gives_no_number(capsys):
    noise = config(model=linear(optimizer=injected()), dataflow=flow(4096, shuffle=True))
    for result in (find(noise, highest=1e-5), find(quadratic(1e3), lowest=1)):
        assert result.suggestion is None
        assert result.plot().axes[0].get_xscale() == "log"
    assert capsys.readouterr().out.count("no suggestion") == 2
    find(quadratic(1.0), highest=0.01)
    assert "Raise highest" in capsys.readouterr().out


def test_the_plot_shows_the_curve_and_the_suggestion():
    result = find(quadratic(10.0))
    (axes,) = result.plot("rates.png").axes
    curve, _, mark = axes.lines
    assert (list(curve.get_ydata()), mark.get_xdata()[0]) == (result.losses, result.suggestion)
    assert axes.get_ylim()[1] < 10 < max(result.losses)
    with Image.open("rates.png") as picture:
        assert picture.format == "PNG"


@pytest.mark.slow
def test_a_script_that_uses_it_can_be_checked_and_scored(cli):
    script = write_script("""
        from flowtrain import find_learning_rate
        from flowtrain.callbacks import ModelSaver

        def get_config():
            rate = find_learning_rate(config(), optax.sgd, steps=60).suggestion
            return trainer(ModelSaver(), validation(), model=linear(optimizer=optax.sgd(rate)))
    """)
    assert cli("run", script)[0] == 0
    for command, expected in [(["eval", "run"], "validation_loss"), (["check", script], "Memory")]:
        status, out = cli(*command)
        assert (status, expected in out) == (0, True), out


@pytest.mark.slow
def test_two_processes_get_the_suggestion_of_one():
    script = write_script("""
        import flowtrain
        from tests.tools.test_range_test import quadratic

        flowtrain.init_distributed()
        print("got", flowtrain.find_learning_rate(quadratic(10.0)).suggestion)
    """)
    address = f"127.0.0.1:{free_ports(1)[0]}"
    job = {"JAX_COORDINATOR_ADDRESS": address}
    ranks = [
        subprocess.Popen(
            [sys.executable, script],
            env=environment(**job, JAX_NUM_PROCESSES="2", JAX_PROCESS_ID=str(rank)),
            stdout=subprocess.PIPE,
            text=True,
        )
        for rank in range(2)
    ]
    try:
        outs = [rank.communicate(timeout=90)[0] for rank in ranks]
    finally:
        for rank in ranks:
            rank.kill()
    expected = f"got {find(quadratic(10.0)).suggestion}"
    assert [(expected in out, "WARNING" in out) for out in outs] == [(True, False)] * 2, outs


@pytest.mark.usefixtures("_fashion_mnist")
@pytest.mark.slow
@pytest.mark.parametrize("name", ["adam", "sgd"])
def test_on_fashion_mnist_it_is_within_ten_times_the_best_of_a_grid(name, monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "benchmarks")
    import learning_rate_case as case

    monkeypatch.setattr(case, "SyncMultiDeviceTrainer", find.keywords["trainer"])
    make = case.OPTIMIZERS[name]
    best = min(case.GRID, key=partial(case.error, make))
    assert best / 10 <= find(case.config(make, 1.0)).suggestion <= best * 10
