"""Against a real ntfy server on loopback: `make test-ntfy`."""

import contextlib
import json
import os
import re
import subprocess
import threading
import time
from pathlib import Path

import pytest
import requests

from flowtrain.callbacks import ModelSaver, PeriodicTrigger, SendStat
from flowtrain.callbacks.notify import ntfy
from tests.helpers import Crash, free_ports, hooks, scripted, trained, wait_until

pytestmark = pytest.mark.ntfy


@pytest.fixture
def host():
    address = f"127.0.0.1:{free_ports(1)[0]}"
    Path("empty.yml").touch()
    options = [
        "--listen-http",
        address,
        "--base-url",
        f"http://{address}",
        "--attachment-cache-dir",
        "files",
    ]
    options += ["--config", "empty.yml", "--visitor-request-limit-burst", "5000"]
    with subprocess.Popen(["ntfy", "serve", *options], stderr=subprocess.DEVNULL) as process:
        try:
            wait_until(lambda: is_up(address), 30)
            yield address
        finally:
            process.kill()


def is_up(address):
    with contextlib.suppress(requests.ConnectionError):
        return requests.get(f"http://{address}/v1/health").ok


def messages(host):
    return [
        json.loads(line)
        for line in requests.get(f"http://{host}/phone/json?poll=1").text.splitlines()
    ]


@pytest.mark.filterwarnings("ignore:Glyph")
@pytest.mark.one_per_server
def test_messages_and_the_picture_arrive(host):
    name = "précision_err " + "語" * 5
    trained(SendStat(f"ntfy://{host}/phone", name), scripted(name, [0.5, 0.75]), log_dir="模型")
    first, second, end = messages(host)
    assert (first["title"], second["title"], end["title"]) == (
        "模型: epoch 1/2",
        "模型: epoch 2/2",
        "模型: finished in epoch 2/2",
    )
    assert second["message"] == f"{name} 0.75 (best 0.5)"
    assert requests.get(second["attachment"]["url"]).content.startswith(b"\x89PNG")


def test_a_urls_priority_is_kept_with_and_without_a_picture(host):
    trained(SendStat(f"ntfy://{host}/phone?priority=low", "v"), scripted("v", [1, 2]))
    assert [message["priority"] for message in messages(host)] == [2, 2, 2]


@pytest.mark.parametrize("topics", ["phone", "phone/desk?priority=high&tags=fire"])
def test_a_long_crash_message_arrives(topics, host):
    def fail(self):
        raise Crash("語" * 5000)

    with pytest.raises(Crash):
        trained(SendStat(f"ntfy://{host}/{topics}", "loss"), hooks(trigger=fail))
    (alert,) = messages(host)
    assert alert["message"].startswith("Crash: 語語")
    assert alert["priority"] == 4


def test_the_buttons_round_trip_once_and_never_replay(host, monkeypatch):
    monkeypatch.setattr(ntfy, "_POLL_SECONDS", 0.1)

    def press():
        actions = wait_until(lambda: [m for m in messages(host) if "attachment" in m])[0]["actions"]
        save, stop = actions
        assert [action["label"] for action in actions] == ["Save", "Stop"]
        requests.post(save["url"], data="set learning_rate=9")
        requests.post(save["url"], data=save["body"])
        wait_until(lambda: any(Path("run/control").glob("*.answer")))
        requests.post(stop["url"], data=stop["body"])

    def launch(**options):
        slow = hooks(trigger_step=lambda self, metrics: time.sleep(0.1))
        saver = PeriodicTrigger(ModelSaver(), every_k_epochs=1000)
        return trained(
            SendStat(f"ntfy://{host}/phone", "loss", buttons=True), slow, saver, **options
        )

    presser = threading.Thread(target=press)
    presser.start()
    stopped = launch(max_epoch=100).epoch_num
    presser.join()
    assert stopped < 100
    assert len(os.listdir("run/checkpoints")) == 2
    assert launch(max_epoch=stopped + 4).epoch_num == stopped + 4
    assert re.findall(r"Command '(.*?)'", Path("run/log.log").read_text()) == ["save", "stop"]
