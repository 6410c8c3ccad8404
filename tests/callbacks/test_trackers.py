"""The trackers' real clients, with no server. test_mlflow.py has the real one."""

import contextlib
import gzip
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
        script,
        "--pw=MADEUP",
        WANDB_ERROR_REPORTING="false",
        WANDB_BASE_URL=server.url,
        HOME=os.getcwd(),
    )
    assert not [x for x in Path().rglob("*") if x.is_file() and b"MADEUP" in x.read_bytes()]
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


@pytest.mark.slow
def test_a_run_that_was_deleted_in_wandb_does_not_block_the_resume(server):
    """The server knows no run that is asked for, and refuses an id that it has had before."""
    created = []

    def respond(request):
        body = gzip.decompress(request.body) if request.body[:2] == b"\x1f\x8b" else request.body
        asked = json.loads(body) if request.path == "/graphql" else {}
        query, name = asked.get("query", ""), (asked.get("variables") or {}).get("name")
        project = {"name": "p", "entity": {"name": "me"}}
        data = {"viewer": {"id": "1", "entity": "me", "username": "me", "flags": "{}"}}
        if "RunResumeStatus" in query:
            Path("deleted").write_text(created[0])
            data = {"model": {**project, "bucket": None}}
        elif "upsertBucket" in query:
            if Path("deleted").exists() and name == created[0]:
                return 409, {}, b'{"errors": [{"message": "previously created and deleted"}]}'
            created.append(name)
            data = {"upsertBucket": {"bucket": {"id": name, "name": name, "project": project}}}
        elif "createRunFiles" in query:
            data = {"createRunFiles": {"files": []}}
        return 200, {"Content-Type": "application/json"}, json.dumps({"data": data}).encode()

    server.respond = respond
    script = write_script("""
        from flowtrain.callbacks import ModelSaver, WandbMonitor
        for epochs in (1, 2):
            monitor = WandbMonitor(project="p", settings={"init_timeout": 10})
            print("reached", trained(ModelSaver(), monitor, max_epoch=epochs).global_step)
    """)
    variables = {"WANDB_ERROR_REPORTING": "false", "WANDB_API_KEY": "a" * 40, "HOME": os.getcwd()}
    out = python(script, "--pw=MADEUP", WANDB_BASE_URL=server.url, **variables).stdout
    assert f"cannot resume its run {created[0]}" in out
    assert "reached 8" in out
    assert len(set(filter(None, created))) == 2
    assert not [x for x in Path("run").rglob("*") if x.is_file() and b"MADEUP" in x.read_bytes()]
