import socket
import threading
from pathlib import Path

import numpy as np
import pytest

from flowtrain.callbacks import ModelSaver, PeriodicTrigger, SendStat, delivery, notify
from tests.helpers import hooks, scripted, trained


@pytest.fixture(autouse=True)
def _quick_retries(monkeypatch):
    monkeypatch.setattr(delivery, "_PAUSES", (0.01, 0.01, 0.01))


def test_a_webhook_gets_each_fresh_value_once_and_nan_too(server):
    rare = PeriodicTrigger(scripted("score", [0, np.nan, 0, 0.25]), every_k_epochs=2)
    trained(SendStat(f"{server.url}/hook?token=x", "score"), rare, max_epoch=4)
    assert [request.path for request in server.requests] == ["/hook?token=x"] * 2
    assert [request.json["data"] for request in server.requests] == [
        {"run": "run", "epoch_num": 2, "global_step": 8, "stats": {"score": "NaN"}},
        {"run": "run", "epoch_num": 4, "global_step": 16, "stats": {"score": 0.25}},
    ]


def test_ntfy_gets_json_at_its_root(server):
    sender = SendStat(f"ntfy://{server.host}/my-topic", "précision")
    trained(sender, scripted("précision", [0.123456]), max_epoch=1)
    (request,) = server.requests
    assert request.path == "/"
    assert request.json == {
        "topic": "my-topic",
        "title": "run, epoch 1",
        "message": "précision: 0.1235",
    }


def test_training_goes_on_while_the_endpoint_hangs(server):
    finished = threading.Event()
    server.respond = lambda request: (200 if finished.wait(60) else 500, {}, b"")
    trained(
        SendStat(server.url, "loss"), hooks(after_train=lambda self: finished.set()), max_epoch=3
    )
    assert [request.json["data"]["epoch_num"] for request in server.requests] == [1, 2, 3]


def test_the_end_of_a_run_waits_only_so_long(server, monkeypatch, capsys):
    monkeypatch.setattr(notify, "_FLUSH_SECONDS", 0.05)
    released = threading.Event()
    server.respond = lambda request: (200 if released.wait(60) else 500, {}, b"")
    trained(SendStat(server.url, "loss"))
    released.set()
    assert "Gave up on 2 message(s)" in capsys.readouterr().out


@pytest.mark.parametrize(("status", "tries"), [(302, 1), (404, 1), (429, 4), (500, 4)])
def test_a_failure_is_a_warning_without_the_secret(status, tries, server, capsys):
    server.respond = lambda request: (status, {"Location": "/elsewhere"}, b"")
    trained(SendStat(f"{server.url}/SECRET", "loss"), ModelSaver(), max_epoch=1)
    assert [request.method for request in server.requests] == ["POST"] * tries
    assert len({request.headers["webhook-id"] for request in server.requests}) == 1
    out = capsys.readouterr().out
    assert f"HTTP {status}" in out
    assert "SECRET" not in out
    assert not any(
        b"SECRET" in path.read_bytes() for path in Path("run").rglob("*") if path.is_file()
    )


def test_an_endpoint_that_is_down_is_a_warning_without_the_secret(capsys):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        trained(SendStat(f"http://127.0.0.1:{closed.getsockname()[1]}/SECRET", "loss"), max_epoch=1)
    out = capsys.readouterr().out
    assert "Could not notify 127.0.0.1: ConnectionError" in out
    assert "SECRET" not in out


@pytest.mark.parametrize(
    "target", ["SECRET", "http://", "http://127.0.0.1:SECRET", "ntfy://", None]
)
def test_a_bad_target_is_refused_and_not_shown(target):
    with pytest.raises(ValueError, match="must be a URL") as caught:
        SendStat(target, "loss")
    assert "SECRET" not in str(caught.value)
