"""Real processes, killed at random moments. FLOWTRAIN_KILLS sets how many kills a lone one gets."""

import collections
import contextlib
import itertools
import json
import multiprocessing
import os
import random
import signal
import time
from pathlib import Path

import pytest

from flowtrain.cli.main import main
from flowtrain.rundir.storage.locations import locate
from tests.checkpoint import experiment, ordeal
from tests.helpers import ROOT, free_ports, wait_until

pytestmark = pytest.mark.slow
KILLS = int(os.environ.get("FLOWTRAIN_KILLS", 5))
SIGNALS = [signal.SIGKILL, signal.SIGTERM, *[signal.SIGKILL] * 2, signal.SIGINT, signal.SIGHUP]
MOMENTS = ["rollback", "save", "validation", "command", "any", "start", "save"]


class Launch(contextlib.ExitStack):
    """The processes of one launch. They are forked, since importing JAX takes most of a launch."""

    def __init__(self, folder, kind, count, pause, prepare=None):
        super().__init__()
        port = free_ports(1)[0]
        context = multiprocessing.get_context("forkserver")
        context.set_forkserver_preload([ordeal.__name__])
        self.folder, self.ranks = locate(folder), []
        for rank in range(count):
            Path(f"out-{rank}").write_text("")
            arguments = folder, kind, pause, rank, count, port, prepare
            self.ranks.append(process := context.Process(target=ordeal.launch, args=arguments))
            process.start()
            self.callback(process.join)
            self.callback(process.kill)

    def output(self):
        return "".join(Path(f"out-{rank}").read_text() for rank in range(len(self.ranks)))

    def wait_for(self, condition):
        wait_until(lambda: condition() or not all(rank.is_alive() for rank in self.ranks))

    def wait_for_text(self, text, times=1):
        self.wait_for(lambda: Path("out-0").read_text().count(text) >= times)

    def statuses(self, seconds=120):
        for process in self.ranks:
            process.join(seconds)
        return [process.exitcode for process in self.ranks]


def aim(launch, moment, rng, dial):
    """Sends some commands, and returns at the moment."""
    folder = launch.folder
    if moment == "start":
        time.sleep(rng.uniform(0, 2))
        return
    launch.wait_for_text("<training>")
    commands = [["set", f"dial={next(dial)}"], ["save"], ["eval"]]
    for command in commands[:1] if moment == "command" else rng.sample(commands, rng.randint(0, 2)):
        main(["ctl", str(folder), *command])
    if moment == "validation":
        launch.wait_for_text("<validating>", rng.randint(2, 3))
    elif moment == "save":
        launch.wait_for_text("Saved", rng.randint(0, 2))
        launch.wait_for(lambda: any(folder.glob("[cm][hi]*/.partial-*")))
    elif moment == "rollback":
        moved = set(folder.glob("previous/*"))
        launch.wait_for(
            lambda: set(folder.glob("previous/*")) > moved or "Went back" in launch.output()
        )
    elif moment == "command":
        launch.wait_for_text("Command 'set")
    time.sleep(rng.uniform(0, {"any": 1.5, "command": 0.3}.get(moment, 0.05)))


def outcome(folder):
    """Commands leave their mark on the dial and in the journal, and nowhere else."""
    found = experiment.outcome(folder)
    for name in ("checkpoints", "min-validation_error"):
        (dial,) = [path for path in found[name]["opt_state"] if path.endswith("hyperparams/dial")]
        del found[name]["opt_state"][dial]
        found[name]["journal"] = found[name]["journal"]["skips"]
    return {**found, "history": json.loads(Path(folder, "ending.json").read_text())}


@pytest.mark.parametrize(("kind", "count"), [("linen", 1), ("nnx", 1), ("linen", 2)])
def test_a_run_killed_anywhere_ends_with_the_same_bits(kind, count, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    with Launch("whole", kind, count, 0) as launch:
        assert launch.statuses() == [0] * count, launch.output()
    expected = outcome("whole")
    assert len({row.get("learning_rate") for row in expected["stats"]}) > 3
    assert len(expected["checkpoints"]["journal"]) > 1  # it was rolled back more than once
    rng, kills, runs = random.Random(kind), collections.Counter(), 0
    plan, dial = zip(itertools.cycle(SIGNALS), itertools.cycle(MOMENTS)), itertools.count(1)
    wanted = KILLS if count == 1 else max(2, KILLS * 2 // 9)  # two take four times as long
    while kills.total() < wanted:
        runs += 1
        folder = f"broken{runs}"
        while not Path(folder, "ending.json").exists():
            number, moment = next(plan)
            number = signal.SIGKILL if moment == "start" else number  # no handler is set yet
            is_aimed = kills.total() < wanted
            with Launch(folder, kind, count, 0.02 * is_aimed) as launch:
                victim = rng.choice(launch.ranks)
                if is_aimed:
                    aim(launch, moment, rng, dial)
                    with contextlib.suppress(ProcessLookupError):
                        os.kill(victim.pid, number)
                victim.join(120)
                if victim.exitcode == -signal.SIGKILL:
                    time.sleep(rng.uniform(0, 0.2) * (count > 1))  # then the survivor is killed
                    assert "AssertionError" not in launch.output()
                elif not Path(folder, "finished.json").exists():
                    assert launch.statuses() == [128 + number] * count, launch.output()
                else:
                    assert "Traceback" not in launch.output()
                    launch.ranks[0].join(5)
            if is_aimed and not Path(folder, "finished.json").exists():
                kills[number.name, moment] += 1
        assert outcome(folder) == expected
        assert not list(Path(folder).glob("*/damaged-*"))
        assert "history.bin" not in Path(folder, "log.log").read_text()
        print(f"{kills.total()} kills in {runs} runs: {dict(kills)}")
