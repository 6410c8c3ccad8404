"""Two real processes that share nothing but a bucket, through kills and an outage.

FLOWTRAIN_KILLS sets the number of kills.
"""

import collections
import contextlib
import itertools
import os
import random
import signal
import tempfile
import time
from functools import partial
from pathlib import Path

import pytest

from flowtrain.rundir import lock
from flowtrain.rundir.storage.bucket import Bucket
from tests.checkpoint.test_kills import Launch, aim, outcome
from tests.helpers import ROOT

pytestmark = [pytest.mark.bucket, pytest.mark.parametrize("storage", ["s3"], indirect=True)]
KILLS = int(os.environ.get("FLOWTRAIN_KILLS", 6))
MOMENTS = ["upload", "any", "upload", "rollback", "upload", "validation", "command", "start"]
UNFINISHED = {"upload": "[cm][hi]*/.unfinished-*"}


def on_a_new_host(prefixes, settings):
    """Gives this process an empty working folder, with its temporary files and caches in it."""
    for name in [name for name in os.environ if name.startswith(prefixes)]:
        del os.environ[name]
    os.chdir(tempfile.mkdtemp(prefix="host-", dir="."))
    os.environ.update(settings, TMPDIR=os.getcwd(), FLOWTRAIN_CACHE=os.getcwd())
    tempfile.tempdir = None
    lock._LEASE_SECONDS, Bucket.pace = 3.0, 4


@pytest.fixture
def launch(storage, url):
    prepare = partial(on_a_new_host, storage.prefixes, storage.environment())
    return lambda pause, folder=url: Launch(folder, "nnx", 2, pause, prepare)


@pytest.fixture
def unbroken(monkeypatch):
    """What the same run leaves on a disk."""
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    with Launch("whole", "nnx", 2, 0) as whole:
        assert whole.statuses() == [0, 0], whole.output()
    return outcome("whole")


def kill(job, moment, rng, dial):
    """Kills one process at the moment, and the other soon after."""
    if moment in UNFINISHED:
        job.wait_for_text("<training>")
        job.wait_for_text("Saved", rng.randint(0, 3))
        job.wait_for(lambda: any(job.folder.glob(UNFINISHED[moment])))
    else:
        aim(job, moment, rng, dial)
    with contextlib.suppress(ProcessLookupError):
        os.kill(rng.choice(job.ranks).pid, signal.SIGKILL)
    time.sleep(rng.uniform(0, 0.2) * (moment not in UNFINISHED))


def test_a_job_killed_anywhere_resumes_on_new_hosts_to_the_same_bits(
    storage, url, launch, unbroken
):
    rng, kills, moments = random.Random(0), collections.Counter(), itertools.cycle(MOMENTS)
    dial, caught = itertools.count(1), collections.Counter()
    for number in itertools.count():
        while True:
            with launch(0.02, f"{url}/{number}") as job:
                if kills.total() < KILLS:
                    kill(job, moment := next(moments), rng, dial)
                    kills[moment] += not (job.folder / "finished.json").exists()
                else:
                    assert job.statuses(300) == [0, 0], job.output()
                assert "AssertionError" not in job.output()
            caught.update(name for name, left in UNFINISHED.items() if any(job.folder.glob(left)))
            if (job.folder / "ending.json").exists():
                break
        copy = storage.download(f"{url}/{number}", f"copy{number}")
        assert outcome(copy) == unbroken
        assert not list(copy.glob("*/damaged-*"))
        assert not any(word in (copy / "log.log").read_text() for word in ("damaged", "history."))
        if kills.total() >= KILLS:
            break
    print(f"{kills.total()} kills in {number + 1} runs: {dict(kills)}; left behind: {dict(caught)}")
    assert caught["upload"]


def test_a_minute_without_the_server_loses_nothing(storage, url, launch, unbroken):
    with launch(0.02) as job:
        job.wait_for_text("Saved", 3)
        job.wait_for(lambda: any(job.folder.glob(UNFINISHED["upload"])))
        storage.stop()
        try:
            time.sleep(60)
            assert all(rank.is_alive() for rank in job.ranks), job.output()
        finally:
            storage.start()
        assert job.statuses(300) == [0, 0], job.output()
    copy = storage.download(url, "copy")
    assert outcome(copy) == unbroken
    log = Path(copy, "log.log").read_text()
    assert "answers again" in log
    assert log.count("Batches of") == 1
