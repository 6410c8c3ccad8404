"""Against a real ntfy server on loopback: `make test-ntfy`."""

import contextlib
import io
import json
import os
import re
import signal
import subprocess
import threading
import time
from pathlib import Path

import numpy as np
import pytest
import requests
from PIL import Image

from flowtrain.callbacks import ModelSaver, PauseTraining, PeriodicTrigger, SendStat
from flowtrain.callbacks.notify import ntfy
from tests.examples import support
from tests.helpers import (
    Crash,
    free_ports,
    hooks,
    python,
    scripted,
    trained,
    wait_until,
    write_script,
)

pytestmark = pytest.mark.ntfy


@pytest.fixture
def host(request):
    """An indirect parameter gives the server more options."""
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
    options += getattr(request, "param", "").split()
    with subprocess.Popen(["ntfy", "serve", *options], stderr=subprocess.DEVNULL) as process:
        try:
            wait_until(lambda: is_up(address), 30)
            yield address
        finally:
            process.kill()


def is_up(address):
    with contextlib.suppress(requests.ConnectionError):
        return requests.get(f"http://{address}/v1/health").ok


def messages(host, scheduled=False):
    answer = requests.get(f"http://{host}/phone/json", {"poll": 1, "sched": int(scheduled)})
    return [one for one in map(json.loads, answer.text.splitlines()) if one["event"] == "message"]


def silent(host, scheduled=False):
    return [one for one in messages(host, scheduled) if "silent" in one["title"]]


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


def test_the_gans_pictures_and_the_lstms_text_arrive(host, capsys):
    options = "--epochs", 2, "--notify", f"ntfy://{host}/phone", "--log-dir"
    support.run(support.load("gan"), "--data", support.write_idx("data"), *options, "gan")
    *grids, _ = messages(host)
    for message, file in zip(grids, sorted(Path("gan/samples").iterdir()), strict=True):
        picture = Image.open(io.BytesIO(requests.get(message["attachment"]["url"]).content))
        assert picture.size == (224, 224)
        np.testing.assert_array_equal(picture, Image.open(file))
    Path("text.txt").write_text("<b>día</b>, *x*\n" * 3000, encoding="utf-8")
    support.run(support.load("char_lstm"), "text.txt", "--width", 16, *options, "lstm")
    printed = capsys.readouterr().out
    for epoch, message in zip((1, 2), messages(host)[3:5], strict=True):
        written = printed.partition(f"a sample after epoch {epoch} ---\n")[2][:215]
        assert message["message"].endswith(f"\nsample:\n{written}".rstrip())
        assert "NaN" not in message["message"]


def test_a_backslash_in_a_text_stays_one_beside_a_picture(host):
    code = 'print("a\\nb")\n  # & %20'
    write = hooks(trigger=lambda self: self.trainer.monitors.put_text("code", code))
    trained(SendStat(f"ntfy://{host}/phone", ["loss", "code"]), write, max_epoch=1)
    text, picture, _ = messages(host)
    assert text["message"].endswith(code)
    assert (picture["title"], picture["attachment"]["name"]) == (text["title"], "curves.png")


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


KILLED = """
    from flowtrain.callbacks import SendStat
    from tests.callbacks.test_ntfy import silent

    def get_config(host: str, postponements: int = 0):
        def die(self):
            ids = set()
            while len(ids) <= postponements:
                ids.update(message["id"] for message in silent(host, scheduled=True))
                time.sleep(0.1)
            signal.raise_signal(signal.SIGKILL)

        senders = [SendStat(f"ntfy://{host}/phone", "loss", silent_seconds=10) for _ in range(2)]
        return config(*senders, hooks(trigger=die), log_dir="killed")
"""
BATCHING = "--cache-file cache.db --cache-batch-size 25 --cache-batch-timeout 1s"


def killed(host, *flags, options=()):
    command = "-m", "flowtrain", "run", *options, write_script(KILLED), "--host", host, *flags
    return python(*command, check=False).returncode


def raising(error):
    def trigger(self):
        raise error

    return hooks(trigger=trigger)


@pytest.mark.parametrize("host", [BATCHING], indirect=True)
def test_only_a_killed_run_goes_silent_and_only_once(host):
    def run(name, *more):
        sender = SendStat(f"ntfy://{host}/phone", "loss", silent_seconds=10)
        trained(sender, *more, log_dir=name)

    run("finished")
    run("paused", raising(PauseTraining("for lunch")))
    with pytest.raises(Crash):
        run("crashed", raising(Crash()))
    with pytest.raises(SystemExit):
        run("stopped", hooks(trigger=lambda self: signal.raise_signal(signal.SIGTERM)))
    assert killed(host, "--postponements", 1) == -signal.SIGKILL
    (message,) = wait_until(lambda: time.sleep(0.2) or silent(host))
    assert (message["title"], message["priority"]) == ("killed: has gone silent", 4)
    assert "killed" not in message["sequence_id"]
    assert silent(host, scheduled=True) == [message]


def test_a_relaunch_and_a_supervisor_each_take_the_message_back(host):
    assert killed(host) == -signal.SIGKILL
    assert len(silent(host, scheduled=True)) == 1
    trained(SendStat(f"ntfy://{host}/phone", "loss"), log_dir="killed")
    assert not silent(host, scheduled=True)
    assert killed(host, options=["--restarts", 0]) == 128 + signal.SIGKILL
    assert messages(host)[-1]["title"] == "killed: crashed"
    assert not silent(host, scheduled=True)


@pytest.mark.parametrize("host", ["--visitor-message-daily-limit 20"], indirect=True)
def test_the_message_is_taken_back_while_the_daily_limit_still_allows_that(host):
    def use_half(self):
        wait_until(lambda: silent(host, scheduled=True))
        for _ in range(10):
            requests.post(f"http://{host}/another", data="of another run")
        wait_until(lambda: "Half of today's messages" in Path("run/log.log").read_text())
        assert not silent(host, scheduled=True)

    sender = SendStat(f"ntfy://{host}/phone", "loss", silent_seconds=30)
    trained(sender, hooks(trigger=use_half), max_epoch=1)


@pytest.mark.parametrize("host", ["--cache-duration 0"], indirect=True)
def test_a_server_without_a_cache_is_named(host):
    def wait(self):
        wait_until(lambda: "keeps no delayed messages" in Path("run/log.log").read_text())

    trained(SendStat(f"ntfy://{host}/phone", "loss"), hooks(trigger=wait), max_epoch=1)
