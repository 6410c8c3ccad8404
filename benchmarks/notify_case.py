"""Microseconds that SendStat takes on the training thread, for endpoints that misbehave."""

import json
import socket
import sys
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import numpy as np
import optax

from flowtrain import FunctionalModel, SyncMultiDeviceTrainer, TrainConfig
from flowtrain.callbacks import SendStat


class Endpoint(BaseHTTPRequestHandler):
    def do_POST(self):
        time.sleep(60 * (self.path == "/hangs"))
        self.send_response(int(self.path[1:]))
        self.end_headers()

    def log_message(self, *args):
        pass


class Timed(SendStat):
    def trigger(self):
        self.trainer.monitors.get_latest("loss")  # waiting for the device is not sending
        began = time.perf_counter()
        super().trigger()
        self.spent.append(1e6 * (time.perf_counter() - began))


server, closed = ThreadingHTTPServer(("127.0.0.1", 0), Endpoint), socket.socket()
threading.Thread(target=server.serve_forever, daemon=True).start()
closed.bind(("127.0.0.1", 0))
urls = {
    name: f"http://127.0.0.1:{server.server_port}/{name}" for name in ("hangs", "302", "429", "500")
}
urls["down"] = f"http://127.0.0.1:{closed.getsockname()[1]}"
senders = {name: Timed(url, "loss") for name, url in urls.items()}
for sender in senders.values():
    sender.spent = []
model = FunctionalModel(
    {"w": 1.0}, lambda p, b, _: p["w"] * b["x"], lambda y, *_: {"loss": y**2}, optax.sgd(0.1)
)
config = TrainConfig(model=model, dataflow=[{"x": np.ones(4)}], steps_per_epoch=100, max_epoch=200)
config.callbacks, config.log_dir = list(senders.values()), sys.argv[1]
SyncMultiDeviceTrainer(config).train()
print("result:", json.dumps({name: sender.spent for name, sender in senders.items()}))
