"""Runs contestants in turn, each in a fresh process, and tabulates medians and spread."""

import json
import os
import platform
import signal
import statistics
import subprocess
import sys
import tempfile
from functools import partial
from importlib.metadata import version
from pathlib import Path

HERE = Path(__file__).parent
CASE_SECONDS = 3600


def run_limited(command, timeout=CASE_SECONDS, env=None, **options):
    """Runs a command and returns its exit status. Past the limit, it is killed with its children.

    Raises:
        subprocess.TimeoutExpired: If it has not ended within `timeout` seconds.
    """
    env = {**os.environ, **(env or {})}
    process = subprocess.Popen(command, env=env, process_group=0, **options)
    try:
        return process.wait(timeout)
    finally:
        if process.returncode is None:  # also after Ctrl-C, which its own group does not get
            os.killpg(process.pid, signal.SIGKILL)
            process.wait()


def measure(script, *args, python=sys.executable, timeout=CASE_SECONDS, **env):
    """The JSON that `script` prints after "result:"."""
    command = [python, HERE / script, *map(str, args)]
    # Files and not pipes, which a child that was left behind could hold open for ever.
    with tempfile.TemporaryFile("w+") as stdout, tempfile.TemporaryFile("w+") as stderr:
        status = run_limited(
            command, timeout, env, stdin=subprocess.DEVNULL, stdout=stdout, stderr=stderr
        )
        stdout.seek(0)
        stderr.seek(0)
        if status:
            raise RuntimeError(f"{script} {args} failed:\n{stderr.read()[-3000:]}")
        return json.loads(stdout.read().rpartition("result:")[2].splitlines()[0])


class Peer:
    """Measures another library's case. After one hang or failure, it is not run again.

    Attributes:
        problem: Why it has no result, or None.
    """

    def __init__(self, name, *case, python, timeout):
        self.name, self.problem = name, None
        self._measure = partial(measure, *case, python=python, timeout=timeout)

    def __call__(self):
        """The case's result, or None if there is a `problem`."""
        if self.problem:
            return None
        try:
            return self._measure()
        except subprocess.TimeoutExpired as error:
            self.problem = f"given up after {error.timeout:g} s"
            print(f"\n{self.name}: {self.problem}", flush=True)
        except RuntimeError as error:
            self.problem = "does not run here"
            print(f"\n{self.name} {self.problem}: {str(error).splitlines()[-1]}", flush=True)
        return None


def interleave(contestants, rounds):
    """Each function's results. Taking turns spreads a noisy machine's slow spells over all."""
    results = {name: [] for name in contestants}
    for _ in range(rounds):
        for name, contestant in contestants.items():
            results[name].append(contestant())
    return results


def summary(values, digits=0):
    low, median, high = min(values), statistics.median(values), max(values)
    return f"{median:,.{digits}f} ({low:,.{digits}f} to {high:,.{digits}f})"


def table(title, header, rows):
    print(f"\n### {title}\n")
    for row in (header, ["---"] * len(header), *rows):
        print("| " + " | ".join(map(str, row)) + " |", flush=True)


def describe_machine():
    """Prints what the figures are from, and returns the devices' platform and their number."""
    # In a process of its own: this one must not hold a GPU's memory.
    code = "import jax; d = jax.devices(); print(len(d), d[0].platform, d[0].device_kind)"
    found = subprocess.check_output([sys.executable, "-c", code], text=True)
    count, backend, kind = found.strip().split(maxsplit=2)
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    print(
        f"{cores} cores, {platform.machine()}, Python {platform.python_version()}, "
        f"jax {version('jax')} on {count} x {kind}",
        flush=True,
    )
    return backend, int(count)
