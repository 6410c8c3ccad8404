"""The trackers' real clients, with no server. test_mlflow.py has the real one."""

import contextlib
import json
import os
import signal
import struct
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from flowtrain import PauseTraining, StopTraining
from flowtrain.callbacks import ModelSaver
from tests.helpers import Crash, hooks, python, stats_rows, trained, write_script

ENDINGS = ["pause", "signal", "crash", "stop"]


def launch(tracker, ending):
    """Resumes the run, and ends the launch in this way after one more epoch."""

    def end(self):
        is_due = self.epoch_num == ENDINGS.index(ending) + 1
        if is_due and ending == "signal":
            signal.raise_signal(signal.SIGTERM)
        elif is_due:
            raise {"pause": PauseTraining, "crash": Crash, "stop": StopTraining}[ending]("enough")

    with contextlib.suppress(Crash, SystemExit):
        trained(ModelSaver(), tracker, hooks(trigger=put_media, after_epoch=end), max_epoch=9)


def put_media(callback):
    monitors = callback.trainer.monitors
    monitors.put_image("dot", np.eye(2))
    monitors.put_histogram("a/b", [2, 3], edges=[0, 1, 5])
    monitors.put_text("sample", "<b>")


@pytest.mark.slow
def test_mlflow_needs_no_arguments_and_no_server():
    script = write_script("""
        import mlflow
        from flowtrain import SaverRestore
        from flowtrain.callbacks import MLflowMonitor
        from tests.callbacks.test_trackers import ENDINGS, launch
        client, statuses = mlflow.MlflowClient("sqlite:///mlflow.db"), []
        for ending in ENDINGS:
            launch(MLflowMonitor(), ending)
            (run,) = client.search_runs(["0"])
            statuses.append(run.info.status)
        losses = [(m.step, m.value) for m in client.get_metric_history(run.info.run_id, "loss")]
        fork = {"log_dir": "fork", "session_init": SaverRestore("run"), "max_epoch": 10}
        trained(MLflowMonitor(), scripted("/top@1", range(10)), **fork)
        other = [r.data.metrics for r in client.search_runs(["0"]) if r.info.run_name == "fork"]
        print(json.dumps([statuses, sorted(set(losses)), other]))
    """)
    out = python(script, MLFLOW_DISABLE_TELEMETRY="true", MLFLOW_TRACKING_URI="").stdout
    statuses, losses, (fork,) = json.loads(out.splitlines()[-1])
    assert statuses == ["KILLED", "KILLED", "FAILED", "FINISHED"]
    assert losses == [[row["global_step"], row["loss"]] for row in stats_rows()]
    assert fork["_/top_1"] == 9
    (artifacts,) = {path.parent for path in Path("mlruns").glob("0/*/artifacts/sample")}
    assert (artifacts / "sample/step-4.txt").read_text() == "<b>"
    assert json.loads((artifacts / "a_b/step-8.json").read_text())["counts"] == [2, 3]
    assert np.array(Image.open(artifacts / "dot/step-8.png")).tolist() == [[255, 0], [0, 255]]


def wandb_records(path):
    """W&B's file is a LevelDB log: blocks of 32 KiB, with records that may come in pieces."""
    from wandb.proto.wandb_internal_pb2 import Record

    data, at, piece = path.read_bytes(), 7, b""
    while at + 7 <= len(data):
        if (left := -at % 32768) and left < 7:
            at += left
            continue
        size, kind = struct.unpack_from("<HB", data, at + 4)
        piece, at = piece + data[at + 7 : at + 7 + size], at + 7 + size
        if kind in (1, 4):  # a whole record, or its last piece
            yield Record.FromString(piece)
            piece = b""


@pytest.mark.slow
def test_wandbs_real_client_records_every_step_and_each_ending_offline(server):
    script = write_script("""
        from flowtrain.callbacks import WandbMonitor
        from tests.callbacks.test_trackers import ENDINGS, launch
        for ending in ENDINGS:
            launch(WandbMonitor(mode="offline", dir=ending), ending)
    """)
    done = python(
        script, WANDB_ERROR_REPORTING="false", WANDB_BASE_URL=server.url, HOME=os.getcwd()
    )
    assert "losing" not in done.stdout
    files = [next(Path(ending).glob("wandb/offline-*/*.wandb")) for ending in ENDINGS]
    assert len({file.name for file in files}) == 1
    launches = [list(wandb_records(file)) for file in files]
    assert [
        (
            any(record.HasField("preempting") for record in records),
            *(record.exit.exit_code for record in records if record.HasField("exit")),
        )
        for records in launches
    ] == [(True, 1), (True, 1), (False, 1), (False, 0)]
    values = {item.value_json for records in launches for r in records for item in r.history.item}
    assert {repr(row["loss"]) for row in stats_rows()} | {'"histogram"'} <= values
    assert list(files[0].parent.glob("files/media/images/*.png"))
    page = next(files[0].parent.glob("files/media/html/*.html"))
    assert "<pre>&lt;b&gt;</pre>" in page.read_text()
