"""Three scripts in the usual styles, before and after their diffs move them in."""

import re
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from tests.helpers import ROOT, environment, python, wait_until

FOLDER = ROOT / "examples/own_loop"
STYLES = ["linen", "nnx", "equinox"]


def changed_lines(style):
    lines = (FOLDER / f"{style}_loop.diff").read_text().splitlines()
    return [line for line in lines[2:] if line.startswith(("+", "-"))]


@pytest.mark.parametrize("style", STYLES)
def test_a_script_moves_in_with_ten_lines_and_its_steps_stay(style):
    lines = changed_lines(style)
    removed = "\n".join(line[1:] for line in lines if line[0] == "-")
    assert len([line for line in lines if line[0] == "+"]) <= 10
    assert f"\n\n{removed}\n\n" in (FOLDER / f"{style}_loop.py").read_text()
    assert removed.startswith("for ")


def test_the_manual_shows_the_linen_scripts_diff():
    page = (ROOT / "docs/how-to/own-loop.md").read_text().splitlines()
    assert [line for line in changed_lines("linen") if line not in page] == []


def loss_of(*arguments, devices):
    output = python(*arguments, JAX_NUM_CPU_DEVICES=str(devices)).stdout
    return float(re.search(r"test loss (\S+)", output)[1])


@pytest.mark.slow
@pytest.mark.parametrize("style", STYLES)
def test_a_script_keeps_its_numbers_survives_a_kill_and_posts(style, server):
    if style == "linen":
        pytest.importorskip("torch")
    script = Path(shutil.copy(FOLDER / f"{style}_loop.py", "."))
    wanted = loss_of(script, devices=1)
    subprocess.run(["git", "apply", FOLDER / f"{style}_loop.diff"], check=True)
    script.write_text(script.read_text().replace("ntfy://my-topic", f"{server.url}/hook"))
    run = Path("train_log", script.stem)

    assert loss_of(script, devices=1) == pytest.approx(wanted, rel=1e-4)
    assert len(server.posted()) == 12
    shutil.rmtree(run)
    unbroken = loss_of(script, devices=4)
    assert unbroken == pytest.approx(wanted, rel=1e-4)
    shutil.rmtree(run)

    command, four = [sys.executable, script], environment(JAX_NUM_CPU_DEVICES="4")
    with subprocess.Popen(command, env=four, stdout=subprocess.DEVNULL) as process:
        try:
            wait_until(lambda: len(list(run.glob("checkpoints/step-*[0-9]"))) > 1)
        finally:
            process.kill()
    assert process.returncode == -signal.SIGKILL
    assert loss_of(script, devices=4) == unbroken
    log = (run / "log.log").read_text()
    assert 0 < int(re.search(r"Restored step (\d+)", log)[1]) < 288
    assert "WARNING" not in log
    print(f"{style}: {wanted} in its own loop, {unbroken} on 4 devices")
