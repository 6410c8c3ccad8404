"""The benchmarks give up on a case that hangs."""

import importlib
import sys
from pathlib import Path

from tests.helpers import ROOT, is_alive, wait_until

HANGS = """
import os, subprocess, time
child = subprocess.Popen(["sleep", "600"])
with open("pids", "a") as file:
    print(os.getpid(), child.pid, file=file)
time.sleep(600)
"""


def test_a_peer_that_hangs_is_ended_with_its_children_and_not_run_again(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "benchmarks")
    harness = importlib.import_module("harness")
    for name, code in {"hangs": HANGS, "works": "print('result: 7')"}.items():
        Path(name).write_text(code)
    peers = {
        name: harness.Peer(name, Path(name).absolute(), python=sys.executable, timeout=seconds)
        for name, seconds in {"hangs": 1, "works": 60}.items()
    }
    assert harness.interleave(peers, 2) == {"hangs": [None, None], "works": [7, 7]}
    assert peers["hangs"].problem == "given up after 1 s"
    pids = Path("pids").read_text().split()
    assert len(pids) == 2
    wait_until(lambda: not any(map(is_alive, pids)), 20)
