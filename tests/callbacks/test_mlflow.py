"""Against a real MLflow server on loopback: `make test-mlflow`. Its REST API gives the answers."""

import contextlib
import json
import os
import signal
import subprocess
from pathlib import Path

import numpy as np
import pytest
import requests

from flowtrain import SaverRestore
from flowtrain.callbacks import MLflowMonitor, ModelSaver
from tests.callbacks.test_trackers import ENDINGS, launch
from tests.helpers import free_ports, hooks, stats_rows, trained, wait_until

pytestmark = pytest.mark.mlflow


@pytest.fixture(scope="module")
def url(tmp_path_factory):
    port = free_ports(1)[0]
    address = f"http://127.0.0.1:{port}"
    command = ["mlflow", "server", "--host", "127.0.0.1", "--port", str(port), "--workers", "1"]
    command += ["--backend-store-uri", "sqlite:///server.db"]
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("MLFLOW_DISABLE_TELEMETRY", "true")
        patch.setenv("MLFLOW_SERVER_ENABLE_JOB_EXECUTION", "false")
        patch.setenv("no_proxy", "127.0.0.1")
        folder = tmp_path_factory.mktemp("server")
        with subprocess.Popen(
            command, cwd=folder, stdout=subprocess.DEVNULL, start_new_session=True
        ) as process:
            try:
                wait_until(lambda: process.poll() is not None or is_up(address), 300)
                assert process.poll() is None
                yield address
            finally:
                with contextlib.suppress(ProcessLookupError):
                    os.killpg(process.pid, signal.SIGKILL)


def is_up(url):
    with contextlib.suppress(requests.ConnectionError):
        return requests.get(f"{url}/health").ok


def ask(url, path, **query):
    return requests.get(f"{url}/api/2.0/mlflow/{path}", query).json()


def runs(url, experiment):
    found = ask(url, "experiments/get-by-name", experiment_name=experiment)["experiment"]
    query = {"experiment_ids": [found["experiment_id"]]}
    return requests.post(f"{url}/api/2.0/mlflow/runs/search", json=query).json()["runs"]


def artifact(url, run, path):
    return requests.get(f"{url}/get-artifact", {"run_id": run["info"]["run_id"], "path": path})


@pytest.mark.one_per_server
def test_each_ending_has_its_status_and_a_resume_goes_on_in_the_same_run(url, monkeypatch):
    monkeypatch.setenv("MLFLOW_TRACKING_URI", url)
    for ending, status in zip(ENDINGS, ["KILLED", "KILLED", "FAILED", "FINISHED"], strict=True):
        launch(MLflowMonitor(), ending)
        (run,) = runs(url, "Default")
        assert run["info"]["status"] == status
    logged = ask(
        url, "metrics/get-history", run_id=run["info"]["run_id"], metric_key="loss", max_results=99
    )
    assert {(point["step"], point["value"]) for point in logged["metrics"]} == {
        (row["global_step"], row["loss"]) for row in stats_rows()
    }
    assert artifact(url, run, "sample/step-4.txt").text == "<b>"
    assert artifact(url, run, "a_b/step-8.json").json() == {"counts": [2, 3], "edges": [0, 1, 5]}
    assert artifact(url, run, "dot/step-16.png").content.startswith(b"\x89PNG")


def test_every_name_arrives_and_keeps_its_own_curve_after_a_resume(url):
    names = ["/a", "a//b", "a/", "a", "a/b", "a/../b", "..a", ".", "", "top_1", "top@1", "é 語"]
    names += ["n" * 300, "n" * 301, "n" * 249 + "/x", "top#1"]

    def put(self):
        monitors = self.trainer.monitors
        for number, name in enumerate(names[: None if self.epoch_num == 2 else -1]):
            monitors.put_scalar(name, number)
            monitors.put_text(name, str(number))
        monitors.put_scalar("nan", np.nan)

    for epochs in (1, 2):
        trained(MLflowMonitor("names", url), ModelSaver(), hooks(trigger=put), max_epoch=epochs)
    (run,) = runs(url, "names")
    latest = {m["key"]: m["value"] for m in run["data"]["metrics"] if m["step"] == 8}
    assert str(latest.pop("nan")).lower() == "nan"
    del latest["loss"], latest["wrong"]
    assert sorted(latest.values()) == list(range(len(names)))
    assert all(names[int(latest[key])] == key for key in ("a", "a/b", "top_1", "é 語"))
    assert latest["top_1_2"] == names.index("top@1")
    assert "the stat 'top@1' is named 'top_1_2'" in Path("run/log.log").read_text()
    folders = ask(url, "artifacts/list", run_id=run["info"]["run_id"])["files"]
    texts = [artifact(url, run, f"{folder['path']}/step-8.txt").text for folder in folders]
    assert sorted(map(json.loads, texts)) == list(range(len(names)))


def test_a_branch_and_a_run_that_was_deleted_there_begin_anew(url):
    trained(MLflowMonitor("anew", url), ModelSaver(), max_epoch=1)
    (first,) = runs(url, "anew")
    requests.post(f"{url}/api/2.0/mlflow/runs/delete", json={"run_id": first["info"]["run_id"]})
    trained(MLflowMonitor("anew", url), ModelSaver())
    assert "so a new one begins" in Path("run/log.log").read_text()
    trained(
        MLflowMonitor("anew", url), session_init=SaverRestore("run"), log_dir="fork", max_epoch=3
    )
    steps = {r["info"]["run_name"]: r["data"]["metrics"][0]["step"] for r in runs(url, "anew")}
    assert steps == {"run": 8, "fork": 12}


def test_a_value_that_is_read_before_training_arrives(url):
    def before_train(self):
        self.trainer.monitors.put_scalar("early", 7)
        self.trainer.monitors.get_latest("early")

    trained(MLflowMonitor("early", url), hooks(before_train=before_train))
    (run,) = runs(url, "early")
    assert {m["key"]: m["value"] for m in run["data"]["metrics"]}["early"] == 7


def test_a_password_in_the_uri_is_not_shown(url, capsys):
    uri = url.replace("://", "://me:SECRET@")
    trained(MLflowMonitor("login", uri))
    with pytest.raises(RuntimeError, match=r"MLflow at http://127\.0\.0\.1") as caught:
        trained(MLflowMonitor("login", f"{uri}/nowhere"), log_dir="other")
    shown = str(caught.value) + "".join(capsys.readouterr()) + Path("other/log.log").read_text()
    assert "SECRET" not in shown
