"""Whatever has to assume that a stat should fall says so."""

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


def test_early_stopping_says_what_it_assumed_and_again_when_it_stops():
    assert rising("fidelity", EarlyStopping("fidelity", 2)).epoch_num == 3
    (warning,) = warnings()
    assert "EarlyStopping assumes that a lower fidelity is better" in warning
    assert "maximize=True" in warning
    assert "in 2 tries (lower counts as better)" in Path("run/log.log").read_text()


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
    ("name", "reverse", "doubt"),
    [
        ("fidelity", False, "the name does not say"),
        ("val-accuracy", False, "higher seems to be"),
        ("val-error", False, None),
        ("fidelity", True, None),
    ],
)
def test_the_plateau_setter_says_what_it_assumed(name, reverse, doubt):
    run = rising(name, plateau(name, reverse=reverse))
    assert run.hyperparams["learning_rate"] == pytest.approx(0.1 if reverse else 0.025)
    expected = (
        f"StatMonitorParamSetter assumes that a lower {name} is better, though {doubt}. "
        "Pass reverse=True if higher is."
    )
    assert warnings() == [expected] * bool(doubt)


def test_only_improved_names_the_stats_that_it_cannot_judge(server):
    rising("fidelity", SendStat(server.url, ["loss", "fidelity"], only_improved=True))
    (warning,) = warnings()
    assert "is better for fidelity, so only the other stats" in warning
    assert not any("fidelity" in message["best"] for message in server.posted())
    with pytest.raises(ValueError, match="Add a MinSaver"):
        trained(SendStat(server.url, "v", only_improved=True), scripted("v", []), log_dir="other")
