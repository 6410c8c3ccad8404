"""A callback's state comes back whole and to its owner, or the run says that it cannot."""

import collections
import enum
from pathlib import Path

import numpy as np
import pytest

from flowtrain.callbacks import Callback, ModelSaver, PeriodicTrigger
from tests.helpers import hooks, trained

Pair = collections.namedtuple("Counter", "a b")  # its name must not make it a dict


class Stage(enum.IntEnum):
    EARLY, LATE = 1, 2


class Keeper(Callback):
    """Starts with one value in `before_train`, and has another after an epoch."""

    def __init__(self, first, later):
        self.values = first, later

    def before_train(self):
        self.state = self.values[0]

    def trigger(self):
        self.state = self.values[1] if self.epoch_num == 1 else self.state

    def state_dict(self):
        return self.state

    def load_state_dict(self, state):
        self.state = state


def log():
    return Path("run/log.log").read_text()


@pytest.mark.parametrize(
    ("first", "later"),
    [
        (None, np.ones(2, [("id", "i4"), ("loss", ">f4", 2)])),
        (None, [collections.Counter("aab"), collections.OrderedDict(b=1, a=2)]),
        (Stage.EARLY, Stage.LATE),
        ({"pair": Pair(0, 0)}, {"pair": Pair(1, 2.5)}),
    ],
    ids=["records", "counter", "enum", "namedtuple"],
)
def test_it_comes_back_whole(first, later):
    trained(ModelSaver(), Keeper(first, later), max_epoch=1)
    trained(ModelSaver(), keeper := Keeper(first, None))
    assert repr(keeper.state) == repr(later)
    assert "WARNING" not in log()


@pytest.mark.parametrize(
    "state", [np.ma.masked_equal([1, 2], 1), np.zeros(1, [("name", "O")]), b"bytes"]
)
def test_what_cannot_come_back_is_refused_before_step_1(state):
    steps = []
    with pytest.raises(TypeError, match=r"Cannot save a .*Keeper"):
        trained(ModelSaver(), Keeper(state, None), hooks(trigger_step=lambda *_: steps.append(1)))
    assert not steps


def test_a_class_that_a_resume_could_not_rebuild_is_reported_when_it_is_first_saved():
    trained(ModelSaver(), Keeper(None, Pair(1, 2)))
    assert log().count("A resume could not rebuild") == 1


class Count(Callback):
    def __init__(self, by, key=None):
        self.by, self.total, self.state_key = by, 0, key or "Count"

    def trigger(self):
        self.total += self.by

    def state_dict(self):
        return self.total

    def load_state_dict(self, state):
        self.total = state


@pytest.mark.parametrize(
    "wrap", [lambda one: one, lambda one: PeriodicTrigger(one, every_k_steps=4)]
)
@pytest.mark.parametrize("later", [(10, 1, 100), (100,), (10, 100)])
def test_callbacks_of_one_class_each_get_their_own_state(later, wrap):
    trained(ModelSaver(), *[wrap(Count(by, f"by {by}")) for by in (1, 10, 100)], max_epoch=1)
    counts = [Count(by, f"by {by}") for by in later]
    trained(ModelSaver(), *map(wrap, counts))
    assert [count.total for count in counts] == [2 * by for by in later]
    assert ("WARNING" in log()) == (len(later) < 3)


def test_two_states_under_one_key_are_refused_and_the_fix_resumes_an_older_run():
    with pytest.raises(ValueError, match='state_key = "Count#2"'):
        trained(ModelSaver(), Count(3), Count(5))
    assert not Path("run/checkpoints").exists()
    numbered = [Count(3), Count(5)]  # as earlier versions saved any two of one class
    for count in numbered:
        count.shares_state_key = True
    trained(ModelSaver(), *numbered, max_epoch=1)
    trained(ModelSaver(), second := Count(5, "Count#2"), first := Count(3))
    assert (first.total, second.total) == (6, 10)
    assert "WARNING" not in log()
