"""Local steps in two real processes on loopback, with two devices each."""

from pathlib import Path

import pytest

from tests.helpers import assert_close
from tests.parallel.local_steps import async_job
from tests.parallel.test_processes import launch, seen


@pytest.mark.parametrize("group", [2, 1])
@pytest.mark.slow
def test_two_processes_give_the_answer_of_one_through_a_resume_and_a_rollback(group):
    statuses, outputs = launch(async_job, group=group)
    assert statuses == [0, 0], outputs
    assert seen(0) == seen(1)
    assert seen(0)["stopped"] == 11
    assert "at step 23. Went back to step 16" in Path("run/log.log").read_text()
    whole = async_job.build("whole", devices=4, group=group)
    whole.train()
    assert_close(seen(0)["ending"], async_job.ending(whole))
    assert seen(0)["every 7"][0] % 7 == 0
