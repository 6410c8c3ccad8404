"""Headless Chromium, driven through its debugging pipe. It resolves no host's name."""

import base64
import contextlib
import json
import os
import shutil
import subprocess
from pathlib import Path

import pytest

FLAGS = [
    *("--headless", "--disable-gpu", "--disable-quic", "--no-first-run", "--disable-sync"),
    *("--disable-background-networking", "--disable-component-update"),
    *("--host-resolver-rules=MAP * ~NOTFOUND", "--remote-debugging-pipe"),
    *["--no-sandbox"] * (os.geteuid() == 0),  # without which it does not start as root
]


class Page:
    """`events` has all that the browser has announced, such as its requests."""

    def __init__(self, process):
        self._process, self._session, self.events = process, {}, []
        target = self.ask("Target.createTarget", url="about:blank")
        self._session = self.ask("Target.attachToTarget", flatten=True, **target)
        self.ask("Page.enable")
        self.ask("Network.enable")

    def _read(self):
        data = bytearray()
        while (byte := self._process.stdout.read(1)) != b"\0":
            assert byte, "Chromium has ended"
            data += byte
        return json.loads(data)

    def ask(self, method, **params):
        request = {"id": 1, "method": method, "params": params, **self._session}
        self._process.stdin.write(json.dumps(request).encode() + b"\0")
        self._process.stdin.flush()
        while "id" not in (answer := self._read()):
            self.events.append(answer)
        assert "result" in answer, answer
        return answer["result"]

    def open(self, file, width=1200):
        size = {"width": width, "height": 800, "deviceScaleFactor": 1, "mobile": width < 600}
        self.ask("Emulation.setDeviceMetricsOverride", **size)
        self.events.clear()
        self.ask("Page.navigate", url=Path(file).resolve().as_uri())
        while not any(event["method"] == "Page.loadEventFired" for event in self.events):
            self.events.append(self._read())

    def value(self, code):
        answer = self.ask("Runtime.evaluate", expression=code, returnByValue=True)
        assert "exceptionDetails" not in answer, answer
        return answer["result"].get("value")

    def visible(self, selector, member="textContent"):
        found = f"[...document.querySelectorAll({selector!r})]"
        return self.value(f"{found}.filter(x => x.checkVisibility()).map(x => x.{member})")

    def press(self, selector, key):
        self.value(f"document.querySelector({selector!r}).focus()")
        code = {"End": 35, "Home": 36, "ArrowLeft": 37, "ArrowRight": 39}[key]
        for kind in ("rawKeyDown", "keyUp"):
            self.ask("Input.dispatchKeyEvent", type=kind, key=key, windowsVirtualKeyCode=code)

    def screenshot(self):
        answer = self.ask("Page.captureScreenshot", captureBeyondViewport=True)
        return base64.b64decode(answer["data"])


@contextlib.contextmanager
def chromium():
    if not (program := shutil.which("chromium")):
        pytest.skip("install Chromium")
    command = [program, *FLAGS, f"--user-data-dir={Path('profile').resolve()}"]
    with subprocess.Popen(
        ["sh", "-c", 'exec "$@" 3<&0 4>&1 </dev/null >/dev/null 2>&1', "sh", *command],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
    ) as process:
        try:
            yield Page(process)
        finally:
            process.terminate()
