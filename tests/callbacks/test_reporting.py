"""What the default callbacks show and write."""

import base64
import contextlib
import io
import os
import pty
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import optax
import pytest
from PIL import Image

from flowtrain import FunctionalModel
from tests.helpers import (
    Mlp,
    assert_close,
    assert_identical,
    environment,
    history,
    hooks,
    stats_rows,
    tensorboard,
    trained,
    validation,
    write_script,
)


def test_the_files_hold_every_step_once():
    picture = np.random.default_rng(0).integers(0, 256, (5, 7, 3), np.uint8)
    draw = hooks(trigger=lambda self: self.trainer.monitors.put_image("sample", picture))
    run = trained(validation(), draw)
    rows, board = stats_rows(), tensorboard()
    assert [(r["global_step"], r["epoch_num"]) for r in rows] == [
        (s + 1, s // 4 + 1) for s in range(8)
    ]
    for name in ("loss", "wrong", "validation_loss"):
        expected = run.monitors.get_history(name)
        assert [(row["global_step"], row[name]) for row in rows if name in row] == expected
        assert_close([(event.step, event.value) for event in board.Scalars(name)], expected)
    assert [event.step for event in board.Images("sample")] == [4, 8]
    assert_identical(
        np.array(Image.open(io.BytesIO(board.Images("sample")[0].encoded_image_string))), picture
    )


def test_piped_output_is_a_table_and_a_plain_line_an_epoch(capsys):
    run = trained(validation(), model=Mlp(), freeze="hidden", steps_per_epoch=50)
    out, err = capsys.readouterr()
    assert re.search(r"hidden/kernel \(frozen\) +\| \[4, 8\] +\| float32 +\| +32", out)
    assert "75 parameters, 43 of them trained" in out
    epochs = [line for line in out.splitlines() if line.startswith("epoch")]
    assert len(epochs) == 2
    assert f"loss {np.mean(history(run, 'loss')[50:]):.4g}" in epochs[1]
    assert f"validation_error {history(run, 'validation_error')[1]:.4g}" in epochs[1]
    assert not re.search("[\x1b\r]", out + err)
    assert all(line in Path("run/log.log").read_text() for line in out.splitlines())


@pytest.mark.parametrize("mark", "/.")
def test_a_large_models_table_goes_by_layer(mark, capsys):
    params = {f"layer{mark}{i}{mark}w{j}": np.ones(2) for i in range(8) for j in range(10)}
    model = FunctionalModel(params, lambda *_: 0.0, lambda *_: {"loss": 0.0}, optax.sgd(1))
    trained(model=model)
    assert len(re.findall(rf"layer\{mark}\d +\| 10 arrays .* 20 ", capsys.readouterr().out)) == 8


def test_default_callbacks_can_be_replaced():
    trained(default_callbacks=[])
    assert [name for name in sorted(os.listdir("run")) if name[0] != "."] == [
        "checkpoints",
        "finished.json",
        "log.log",
        "run.json",
        "status.json",
    ]


SLOW = "trained(hooks(trigger_step=lambda self, metrics: time.sleep(0.05)), steps_per_epoch=15)"


@pytest.mark.slow
def test_a_terminal_shows_a_bar_with_the_time_left():
    ours, theirs = pty.openpty()
    command = [sys.executable, write_script(SLOW)]
    with subprocess.Popen(
        command, stdout=theirs, env=environment(TERM="xterm", COLUMNS="100")
    ) as process:
        os.close(theirs)
        shown = b""
        with open(ours, "rb", buffering=0) as terminal, contextlib.suppress(OSError):
            while block := terminal.read(4096):
                shown += block
    assert process.returncode == 0
    assert re.search(r"epoch 2/2 .*━.* \d+/15  loss .* ETA \d", shown.decode())
    assert shown.rfind(b"\x1b[?25h") > shown.rfind(b"\x1b[?25l")  # the cursor is back
    assert os.path.isfile("run/log.log")


@pytest.mark.slow
def test_a_real_notebook_kernel_shows_a_bar_and_curves_that_update_and_stay():
    from jupyter_client.manager import KernelManager

    def run_cell(code, interrupt=False):
        """Returns how it ended, and all that each of its two displays has shown."""
        displays = {}

        def hear(message):
            if message["msg_type"] in ("display_data", "update_display_data"):
                content = message["content"]
                shown = displays.setdefault(content["transient"]["display_id"], [])
                shown.append(content["data"])
                if interrupt and "image/png" in shown[-1] and len(shown) == 2:
                    manager.interrupt_kernel()

        reply = client.execute_interactive(code, output_hook=hear, timeout=120, stop_on_error=False)
        return reply["content"].get("ename"), *displays.values()

    manager = KernelManager(transport="ipc", ip="kernel")
    manager.start_kernel(env=environment(IPYTHONDIR=os.getcwd()))
    client = manager.client()
    try:
        client.start_channels()
        client.wait_for_ready(120)
        hide = "from tests.helpers import *\nsys.modules['matplotlib'] = None"
        bare = run_cell(f"{hide}\n{SLOW}\ndel sys.modules['matplotlib']")
        whole = run_cell(f"{SLOW[:-1]}, log_dir='whole');")
        cut = run_cell(f"{SLOW[:-1]}, log_dir='cut', max_epoch=1000);", interrupt=True)
    finally:
        client.stop_channels()
        manager.shutdown_kernel(now=True)
    assert [cell[0] for cell in (bare, whole, cut)] == [None, None, "KeyboardInterrupt"]
    for _, bar, _ in (bare, whole):
        assert any(re.search("<progress.*ETA", data.get("text/html", "")) for data in bar)
    assert bare[2] == [{"text/plain": ""}]
    for _, _, (*_, last) in (whole, cut):
        picture = Image.open(io.BytesIO(base64.b64decode(last["image/png"])))
        assert (31, 119, 180, 255) in {colour for _, colour in picture.getcolors(10**6)}
    assert whole[2][1] != whole[2][-1]
