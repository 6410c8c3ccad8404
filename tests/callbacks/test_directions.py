"""No callback guesses which way a stat is better."""

from pathlib import Path

import pytest

from flowtrain.callbacks import EarlyStopping, MaxSaver, MinSaver, SendStat, StatMonitorParamSetter
from tests.helpers import injected, linear, scripted, trained


def rising(name, *callbacks):
    model = linear(optimizer=injected())
    return trained(scripted(name, [1, 2, 3, 4]), *callbacks, model=model, max_epoch=4)


def warnings():
    lines = Path("run/log.log").read_text().splitlines()
    return [line.partition("WARNING ")[2] for line in lines if "WARNING" in line]


def plateau(name, **options):
    return StatMonitorParamSetter("learning_rate", name, lambda old: old / 2, 0, 2, **options)


def test_a_direction_that_nothing_gives_is_asked_for():
    for callback, fix in [
        (EarlyStopping("fidelity", 2), "maximize"),
        (plateau("fidelity"), "reverse"),
    ]:
        with pytest.raises(ValueError, match=f"a higher or a lower fidelity.*{fix}=True"):
            rising("fidelity", callback)


@pytest.mark.parametrize(
    ("name", "options", "other", "epochs"),
    [
        ("val-error", {}, None, 3),
        ("val-accuracy", {}, None, 4),
        ("fidelity", {"maximize": False}, None, 3),
        ("fidelity", {"maximize": True}, None, 4),
        ("fidelity", {}, MinSaver, 3),
        ("fidelity", {}, MaxSaver, 4),
        ("fidelity", {}, lambda name: plateau(name, reverse=True), 4),
    ],
)
def test_early_stopping_is_quiet_when_it_is_told(name, options, other, epochs):
    others = [other(name)] if other else []
    assert rising(name, EarlyStopping(name, 2, **options), *others).epoch_num == epochs
    assert not warnings()


@pytest.mark.parametrize(
    ("name", "reverse", "rate"),
    [
        ("fidelity", False, 0.025),
        ("fidelity", True, 0.1),
        ("val-accuracy", None, 0.1),
        ("val-error", None, 0.025),
    ],
)
def test_the_plateau_setter_follows_the_stats_direction(name, reverse, rate):
    run = rising(name, plateau(name, reverse=reverse))
    assert run.hyperparams["learning_rate"] == pytest.approx(rate)


def test_only_improved_names_the_stats_that_it_cannot_judge(server):
    rising("fidelity", SendStat(server.url, ["loss", "fidelity"], only_improved=True))
    (warning,) = warnings()
    assert "is better for fidelity, so only the other stats" in warning
    assert not any("fidelity" in message["best"] for message in server.posted())
    with pytest.raises(ValueError, match="Add a MinSaver"):
        trained(SendStat(server.url, "v", only_improved=True), scripted("v", []), log_dir="other")
