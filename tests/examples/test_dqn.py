import re

import pytest

from tests.examples.support import load, run, run_with_a_break
from tests.helpers import stats_rows

pytestmark = pytest.mark.slow


def test_a_resumed_agent_plays_and_learns_as_an_unbroken_one():
    example = load("dqn")
    rows = run_with_a_break(example)
    run(example, "--epochs", 2, "--log-dir", "unbroken")
    assert rows == stats_rows("unbroken")
    assert max(row.get("mean_return", 0) for row in rows) > 100  # random moves score 22


def test_cartpole_is_solved(capsys):
    run(load("dqn"))
    assert float(re.search(r"100 new episodes: (\S+)", capsys.readouterr().out)[1]) >= 475
