"""The verdict, the profiler and the trackers. Planted delays dwarf any noise."""

import json
import logging
import os
import re
import time
from pathlib import Path

import jax
import numpy as np
from PIL import Image

from flowtrain.callbacks import Callback, Profiler
from flowtrain.dataflow import MapData
from tests.helpers import arrays, hooks, linear, python, stats_rows, trained, write_script


def verdicts():
    return re.findall(
        r"Verdict: \d+% of the time goes to (.*?)\. ", Path("run/log.log").read_text()
    )


def test_a_slow_loader_and_then_a_slow_callback():
    def load(number):
        time.sleep(0.1 * (number < 20))
        return arrays(16)

    class Dawdle(Callback):
        def trigger_step(self, metrics):
            time.sleep(0.05 * (self.epoch_num > 2))

    trained(
        Dawdle(), dataflow=MapData(range(99), load, drops=False), steps_per_epoch=10, max_epoch=4
    )
    assert verdicts() == ["waiting for data", "the callback Dawdle"]
    assert (
        len(re.findall(r"\d examples/s; .*peak memory [\d.]+ GB", Path("run/log.log").read_text()))
        == 4
    )


def test_the_verdict_does_not_blame_its_own_printing(monkeypatch):
    def slow(record):
        time.sleep(0.3 * record.getMessage().startswith("Verdict"))
        return True

    monkeypatch.setattr(logging.getLogger("flowtrain"), "filters", [slow])
    trained(max_epoch=3)
    assert verdicts()
    assert "the callback Verdict" not in verdicts()


def test_a_shape_that_keeps_changing():
    trained(dataflow=[arrays(size) for size in range(4, 16)], max_epoch=1)
    assert verdicts() == ["compiling again"]


def test_a_callback_that_waits_for_a_slow_step_is_not_blamed():
    def forward(params, batch, ctx):
        x = jax.pure_callback(lambda x: time.sleep(0.1) or x, batch["x"], batch["x"])
        return {"logits": x @ params["w"]}

    reader = hooks(trigger_step=lambda self, metrics: (metrics["loss"], self.trainer.params))
    trained(reader, model=linear(forward=forward))
    assert verdicts() == ["the step itself"]


def test_the_profiler_traces_its_window():
    def mark(self, metrics):
        with jax.profiler.TraceAnnotation(f"marked-{self.global_step}"):
            pass

    trained(hooks("evaluate", trigger_step=mark), Profiler(start=2, steps=3))
    (trace,) = Path("run/plugins/profile").glob("*/*.xplane.pb")
    assert set(re.findall(rb"marked-(\d)", trace.read_bytes())) == {b"3", b"4", b"5"}


def put_media(callback):
    monitors = callback.trainer.monitors
    monitors.put_image("dot", np.eye(2))
    monitors.put_histogram("a/b", [2, 3], edges=[0, 1, 5])
    monitors.put_text("sample", "<b>")


def test_mlflows_real_client_logs_every_step_to_one_run(server):
    def respond(request):
        info = {"run_id": "r1", "run_uuid": "r1", "experiment_id": "7"}
        info["artifact_uri"] = artifacts.as_uri()
        answers = {
            "get-by-name": {"experiment": {"experiment_id": "7", "name": "mine"}},
            "create": {"run": {"info": info}},
            "get": {"run": {"info": info}},
        }
        answer = answers.get(request.path.partition("?")[0].rpartition("/")[2], {})
        return 200, {"Content-Type": "application/json"}, json.dumps(answer).encode()

    server.respond, artifacts = respond, Path("artifacts").absolute()
    script = write_script("""
        from flowtrain.callbacks import MLflowMonitor, ModelSaver
        from tests.callbacks.test_diagnosis import put_media
        for epochs in (1, 2):
            tracker = MLflowMonitor("mine", sys.argv[1])
            trained(ModelSaver(), tracker, hooks(trigger=put_media), max_epoch=epochs)
        from flowtrain import SaverRestore
        fork = {"log_dir": "fork", "session_init": SaverRestore("run")}
        trained(ModelSaver(), MLflowMonitor("mine", sys.argv[1]), **fork)
    """)
    python(script, server.url, MLFLOW_DISABLE_TELEMETRY="true")
    assert (
        sum(request.path.endswith("runs/create") for request in server.requests) == 2
    )  # one a fork
    metrics = [
        m for r in server.requests if r.path.endswith("log-batch") for m in r.json["metrics"]
    ]
    losses = sorted((int(m["step"]), m["value"]) for m in metrics if m["key"] == "loss")
    assert losses == [(row["global_step"], row["loss"]) for row in stats_rows()]
    assert server.requests[-1].json["status"] == "FINISHED"
    assert (artifacts / "sample/step-4.txt").read_text() == "<b>"
    assert json.loads((artifacts / "a_b/step-8.json").read_text())["counts"] == [2, 3]
    assert np.array(Image.open(artifacts / "dot/step-8.png")).tolist() == [[255, 0], [0, 255]]


def test_wandbs_real_client_records_every_step_offline(server):
    script = write_script("""
        from flowtrain.callbacks import ModelSaver, WandbMonitor
        from tests.callbacks.test_diagnosis import put_media
        draw = hooks(trigger=put_media)
        for epochs in (1, 2):
            trained(ModelSaver(), WandbMonitor(mode="offline"), draw, max_epoch=epochs)
    """)
    done = python(
        script, WANDB_ERROR_REPORTING="false", WANDB_BASE_URL=server.url, HOME=os.getcwd()
    )
    assert "losing" not in done.stdout
    files = list(Path("run/wandb").glob("offline-*/*.wandb"))
    assert len({file.name for file in files}) == 1
    recorded = b"".join(file.read_bytes() for file in files)
    assert all(repr(row["loss"]).encode() in recorded for row in stats_rows())
    assert list(Path("run/wandb").glob("offline-*/files/media/images/*.png"))
    assert b'"histogram"' in recorded
    page = next(Path("run/wandb").glob("offline-*/files/media/html/*.html"))
    assert "<pre>&lt;b&gt;</pre>" in page.read_text()
