"""SendStat against loopback servers that hold it to each service's contract."""

import base64
import email
import json
import logging
import re
import signal
import socket
import threading
import time
from pathlib import Path

import jax.numpy as jnp
import numpy as np
import pytest
from standardwebhooks import Webhook

from flowtrain.callbacks import ModelSaver, PeriodicTrigger, SendStat
from flowtrain.callbacks.notify import delivery, sender
from tests.helpers import Crash, crash_at, hooks, linear, scripted, trained, wait_until

PNG = b"\x89PNG"
NASTY = "@everyone <!channel> *bold* $(touch pwned); é"


@pytest.fixture(autouse=True)
def _quick_retries(monkeypatch):
    monkeypatch.setattr(delivery, "_PAUSES", (0.01, 0.01, 0.01))


def sent(target, values=(0.5, 0.25), name="error", **options):
    options = {"alerts": False, **options}
    return trained(SendStat(target, name, **options), scripted(name, values), max_epoch=len(values))


def form(request):
    head = f"Content-Type: {request.headers['Content-Type']}\r\n\r\n".encode()
    parts = email.message_from_bytes(head + request.body).get_payload()
    return {
        part.get_param("name", header="Content-Disposition"): part.get_payload(decode=True)
        for part in parts
    }


def test_a_webhook_gets_each_fresh_value_once_nan_too_and_the_end(server, monkeypatch):
    monkeypatch.setenv("HOOK", f"{server.url}/hook?token=x")
    rare = PeriodicTrigger(scripted("error", [0, 0.25, 0, np.nan, 0, 0.5, 0]), every_k_epochs=2)
    trained(SendStat("$HOOK", "error"), rare, max_epoch=7)
    assert {request.path for request in server.requests} == {"/hook?token=x"}
    assert [(m["global_step"], m["stats"]["error"]) for m in server.posted()] == [
        (8, 0.25),
        (16, "NaN"),
        (24, 0.5),
    ]
    assert server.posted()[2]["title"] == "run: epoch 6/7"
    assert re.fullmatch(r"error 0.5 \(best 0.25\)\nETA \d.*s", server.posted()[2]["text"])
    assert "reached max_epoch=7" in server.posted("finished")[0]["text"]


def test_a_signed_webhook_verifies_and_410_ends_it(server):
    secret = "whsec_" + base64.b64encode(bytes(range(24))).decode()
    server.respond = lambda request: (410, {}, b"")
    sent(server.url, secret=secret, alerts=True)
    (request,) = server.requests
    assert Webhook(secret).verify(request.body, dict(request.headers))["data"]["stats"] == {
        "error": 0.5
    }


def test_only_improvements_and_only_so_often(server, monkeypatch):
    sent(server.url, [0.5, 0.7, np.nan, 0.7, 0.6, 0.9], "accuracy", only_improved=True)
    assert [message["epoch_num"] for message in server.posted()] == [1, 2, 6]
    server.requests.clear()
    now = hooks(
        trigger=lambda self: monkeypatch.setattr(
            sender.time, "time", lambda e=self.epoch_num: 1e9 + e
        )
    )
    trained(SendStat(server.url, "loss", min_seconds=3), now, max_epoch=8, log_dir="other")
    assert [message["epoch_num"] for message in server.posted()] == [1, 4, 7]


def test_ntfy_gets_text_then_a_picture_and_does_without_if_it_must(server):
    server.respond = lambda request: (400 if len(server.requests) == 3 else 200, {}, b"")
    sent(f"ntfy://tk_1@{server.host}/my-topic", [4, 3, 2, 1], "é" * 3000)
    assert [request.method for request in server.requests] == ["POST", "PUT", "PUT", "POST", "POST"]
    first, second = server.requests[:2]
    assert (first.path, first.json["topic"], first.headers["Authorization"]) == (
        "/",
        "my-topic",
        "Bearer tk_1",
    )
    assert second.path.startswith("/my-topic?")
    assert second.body.startswith(PNG)
    assert all(2000 < len(request.ntfy["message"].encode()) < 4096 for request in server.requests)


def test_slack_gets_no_mention_and_no_markup(server):
    sent(f"slack+{server.url}/services/x", [1], NASTY)
    (request,) = server.requests
    assert request.json["mrkdwn"] is False
    assert "&lt;!channel&gt; *bold*" in request.json["text"]


def test_discord_gets_no_mention_and_no_markup_and_404_ends_it(server):
    server.respond = lambda request: (404 if len(server.requests) > 1 else 200, {}, b"")
    sent(f"discord+{server.url}/api/webhooks/1/x", [3, 2, 1], NASTY + "-" * 3000)
    plain, pictured = server.requests
    assert form(pictured)["files[0]"].startswith(PNG)
    for payload in (plain.json, json.loads(form(pictured)["payload_json"])):
        assert payload["allowed_mentions"] == {"parse": []}
        assert r"\<!channel\> \*bold\*" in payload["content"]
        assert len(payload["content"]) <= 2000
    assert plain.path == pictured.path == "/api/webhooks/1/x?wait=true"


def test_pushbullet_gets_a_note_and_then_a_file(server):
    place = {"upload_url": f"{server.url}/upload", "file_url": f"{server.url}/file"}
    server.respond = lambda request: (200, {}, json.dumps(place).encode())
    sent(f"pushbullet+http://o.TOKEN@{server.host}")
    note, ask, upload, file = server.requests
    assert [r.path for r in server.requests] == [
        "/v2/pushes",
        "/v2/upload-request",
        "/upload",
        "/v2/pushes",
    ]
    assert [r.headers["Access-Token"] for r in (note, ask, upload, file)] == [
        "o.TOKEN",
        "o.TOKEN",
        None,
        "o.TOKEN",
    ]
    assert (note.json["type"], note.json["title"]) == ("note", "run: epoch 1/2")
    assert form(upload)["file"].startswith(PNG)
    assert (file.json["type"], file.json["file_url"]) == ("file", place["file_url"])


def test_other_urls_go_through_apprise(server):
    sent(f"json://{server.host}/hook")
    assert [request.json["title"] for request in server.requests] == [
        "run: epoch 1/2",
        "run: epoch 2/2",
    ]
    assert server.requests[1].json["attachments"]


def test_in_a_shell_command_no_value_becomes_syntax(monkeypatch):
    def fail(self):
        raise Crash(NASTY)

    command = """echo '{"e": {val-error}}' {val-error:.1%} ${NOTHING}"$FLOWTRAIN_MESSAGE" >> out"""
    with pytest.raises(Crash):
        trained(
            SendStat(command, "val-error"),
            scripted("val-error", [0.25]),
            hooks(after_train=fail),
            max_epoch=1,
        )
    assert '{"e": 0.25} 25.0% val-error 0.25' in Path("out").read_text()
    assert NASTY in Path("out").read_text()
    assert not Path("pwned").exists()
    with pytest.raises(ValueError, match="Did you mean 'val-error'"):
        SendStat("echo {val-eror}", "val-error")


def nan_loss(outputs, batch, ctx):
    return {"loss": outputs["logits"] * jnp.nan}


ENDINGS = {
    "Crash: .*trigger_step": ("crashed", lambda: {"callbacks": [crash_at(2)]}),
    "is nan at step 1": ("diverged", lambda: {"model": linear(nan_loss)}),
    "SIGTERM at step 4. It is saved": (
        "stopped",
        lambda: {
            "callbacks": [
                ModelSaver(),
                hooks(trigger=lambda self: signal.raise_signal(signal.SIGTERM)),
            ]
        },
    ),
    "does not divide": ("crashed", lambda: {"devices": 3, "per_device": True}),
}


@pytest.mark.parametrize("text", ENDINGS)
def test_alerts(text, server):
    kind, options = ENDINGS[text][0], ENDINGS[text][1]()
    with pytest.raises((Exception, SystemExit)):
        trained(
            PeriodicTrigger(SendStat(server.url, "loss"), every_k_steps=100),
            *options.pop("callbacks", []),
            **options,
        )
    (alert,) = server.posted(kind)
    assert re.search(text, alert["text"], re.DOTALL)
    assert len(server.requests) == 1


def test_a_stall_is_reported_while_the_main_thread_hangs(server):
    def hang(self):
        wait_until(lambda: any("at step 4" in alert["text"] for alert in server.posted("stalled")))
        time.sleep(0.5)

    trained(SendStat(server.url, "loss", stall_seconds=0.2), hooks(trigger=hang), max_epoch=1)
    assert (
        sum("at step 4, in wait_until" in alert["text"] for alert in server.posted("stalled")) == 1
    )


def test_training_goes_on_while_the_endpoint_hangs_and_the_backlog_merges(server):
    finished = threading.Event()
    server.respond = lambda request: (200 if finished.wait(60) else 500, {}, b"")
    once = hooks(
        provides=["once"],
        trigger=lambda self: self.epoch_num != 3 or self.trainer.monitors.put_scalar("once", 7),
    )
    end = hooks(after_train=lambda self: finished.set())
    trained(SendStat(server.url, ["loss", "once"]), once, end, max_epoch=100)
    assert len(server.posted()) < 20
    assert server.posted()[-1]["epoch_num"] == 100
    assert [
        message["stats"]["once"] for message in server.posted() if "once" in message["stats"]
    ] == [7]


def test_the_end_of_a_run_waits_only_so_long(server, monkeypatch, capsys):
    monkeypatch.setattr(sender, "_FLUSH_SECONDS", 0.05)
    released = threading.Event()
    server.respond = lambda request: (200 if released.wait(60) else 500, {}, b"")
    sent(server.url)
    released.set()
    assert "gave up on 2 message(s)" in capsys.readouterr().out


def test_retry_after_is_obeyed(server):
    times = []
    server.respond = lambda _: (
        times.append(time.monotonic())
        or (429 if len(times) == 1 else 200, {"Retry-After": 0.3}, b"")
    )
    sent(server.url, [1])
    assert times[1] - times[0] >= 0.3


@pytest.mark.parametrize(("status", "tries"), [(302, 1), (404, 1), (429, 4), (500, 4), (None, 0)])
def test_a_failure_is_a_warning_and_the_secret_shows_nowhere(status, tries, server, capsys, caplog):
    caplog.set_level(logging.DEBUG, "urllib3")
    server.respond = lambda request: (status, {"Location": "/elsewhere"}, b"")
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        url = server.url if status else f"http://127.0.0.1:{closed.getsockname()[1]}"
        callback = SendStat(f"{url}/SECRET", "loss", alerts=False)
        trained(callback, ModelSaver(), max_epoch=1)
    assert [request.method for request in server.requests] == ["POST"] * tries
    assert len({request.headers["webhook-id"] for request in server.requests}) == bool(tries)
    out = capsys.readouterr().out
    problem = f"it answered HTTP {status}" if status else "ConnectionError"
    assert f"Could not notify 127.0.0.1: {problem}" in out
    assert "SECRET" not in out + caplog.text + repr(vars(callback))
    assert not any(
        b"SECRET" in path.read_bytes() for path in Path("run").rglob("*") if path.is_file()
    )


@pytest.mark.parametrize(
    "target", ["SECRET", "http://", "http://127.0.0.1:SECRET", "ntfy://", "what://SECRET", None]
)
def test_a_bad_target_is_refused_and_not_shown(target, caplog):
    with pytest.raises(ValueError, match="must be a URL") as caught:
        SendStat(target, "loss")
    assert "SECRET" not in str(caught.value) + caplog.text
