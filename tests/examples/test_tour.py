"""examples/tour.ipynb on a real kernel, which is interrupted as a user would do it."""

import json
import os
import re
from pathlib import Path

import pytest
from jupyter_client.manager import KernelManager

from tests.helpers import ROOT, environment, stats_rows

NOTEBOOK = json.loads((ROOT / "examples/tour.ipynb").read_text())
ERRORS = {"interrupt": "KeyboardInterrupt", "raises-exception": "KeyError"}


@pytest.fixture
def run_cell():
    manager = KernelManager(transport="ipc", ip="kernel")
    manager.start_kernel(env=environment(IPYTHONDIR=os.getcwd(), JAX_NUM_CPU_DEVICES="1"))
    client = manager.client()

    def run(source, tag=None):
        """Returns the cell's text, and all that it has shown by its type."""
        texts, shown = [], []

        def take(message):
            content = message["content"]
            shown.append(data := content.get("data", {}))
            texts.append(content.get("text") or data.get("text/plain", ""))
            if tag == "interrupt" and "epoch 1/10  step" in texts[-1]:
                manager.interrupt_kernel()

        reply = client.execute_interactive(source, output_hook=take, timeout=300)["content"]
        assert reply.get("ename") == ERRORS.get(tag), "\n".join(reply.get("traceback", texts))
        return "".join(texts), shown

    try:
        client.start_channels()
        client.wait_for_ready(120)
        yield run
    finally:
        client.stop_channels()
        manager.shutdown_kernel(now=True)


@pytest.mark.slow
def test_train_interrupt_edit_train_again_and_compare(run_cell):
    cells = [cell for cell in NOTEBOOK["cells"] if cell["cell_type"] == "code"]
    results = [run_cell("".join(x["source"]), *x["metadata"].get("tags", ())) for x in cells]
    _, _, interrupted, summary, went_on, _, mended, rerun, diff, plot = results
    step = int(re.search(r"Stopped by SIGINT at step (\d+)\. Call train", interrupted[0])[1])
    assert f"step {step:,} of 2,000" in summary[0]
    assert any("<progress" in data.get("text/html", "") for data in went_on[1])
    assert any("image/png" in data for data in went_on[1])
    assert "Restored step 200 " in mended[0]
    assert "The losses are the logged ones, bit for bit" in rerun[0]
    assert "at step 1" in diff[0]
    assert "image/png" in plot[1][-2]

    first, second = sorted(Path("train_log").glob("interactive-*"))
    for folder in (first, second):
        rows = stats_rows(folder)
        assert [row["global_step"] for row in rows] == [*range(1, 2001)]
        assert rows[0]["learning_rate"] == pytest.approx(1e-3)
        assert rows[-1]["validation_wrong"] < 0.1
    for folder, rows in (first, stats_rows(first / "reruns/1")), (second, stats_rows(second)):
        logged = stats_rows(folder)[199]
        assert rows[199]["gap"] == logged["validation_loss"] - logged["loss"]
