"""Runs contestants in turn, each in a fresh process, and tabulates medians and spread."""

import json
import os
import platform
import statistics
import subprocess
import sys
from importlib.metadata import version
from pathlib import Path

HERE = Path(__file__).parent


def measure(script, *args, python=sys.executable, timeout=None, **env):
    """The JSON that `script` prints after "result:"."""
    command = [python, HERE / script, *map(str, args)]
    done = subprocess.run(
        command, capture_output=True, text=True, timeout=timeout, env={**os.environ, **env}
    )
    if done.returncode:
        raise RuntimeError(f"{script} {args} failed:\n{done.stderr[-3000:]}")
    return json.loads(done.stdout.rpartition("result:")[2].splitlines()[0])


def interleave(contestants, rounds):
    """Each function's results. Taking turns spreads a noisy machine's slow spells over all."""
    results = {name: [] for name in contestants}
    for _ in range(rounds):
        for name, run in contestants.items():
            results[name].append(run())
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
