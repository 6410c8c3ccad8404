"""Train a small network on scikit-learn's digits, with nothing to download.

    python examples/quickstart.py

Expect a validation error near 3% within seconds, and a notification after each epoch. They go to
a receiver that this script starts; to get them on your phone, use "ntfy://<your topic>" instead.
"""

import argparse
import json
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import flax.linen as nn
import numpy as np
import optax
from sklearn.datasets import load_digits

from flowtrain import ModelDesc, SyncMultiDeviceTrainer, TrainConfig
from flowtrain.callbacks import (
    Callback,
    ClassificationError,
    InferenceRunner,
    MinSaver,
    ModelSaver,
    SendStat,
)
from flowtrain.dataflow import BatchData, DataFromArrays


class Model(ModelDesc):
    def build(self, rngs):
        return nn.Sequential([nn.Dense(128), nn.relu, nn.Dense(10)])

    def forward(self, net, batch, ctx):
        return {"logits": net(batch["pixels"] / 16)}

    def loss(self, outputs, batch, ctx):
        logits, label = outputs["logits"], batch["label"]
        return {
            "loss": optax.softmax_cross_entropy_with_integer_labels(logits, label),
            "wrong": logits.argmax(-1) != label,
        }

    def optimizer(self):
        return optax.adam(1e-2)


class WeightNorm(Callback):
    """A callback of our own: it logs one more stat after each epoch."""

    provides = ("weight-norm",)

    def trigger(self):
        self.trainer.monitors.put_scalar("weight-norm", optax.tree.norm(self.trainer.params))


class Receiver(BaseHTTPRequestHandler):
    """Stands in for your phone."""

    def do_POST(self):
        data = json.loads(self.rfile.read(int(self.headers["Content-Length"])))["data"]
        print(
            f"[notification] {data['title']} | {data['text']}".replace("\n", " | ") + "\n", end=""
        )
        self.send_response(204)
        self.end_headers()

    def log_message(self, *args):
        pass


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--log-dir", default="train_log/quickstart")
    args = parser.parse_args()

    server = HTTPServer(("127.0.0.1", 0), Receiver)
    threading.Thread(target=server.serve_forever, daemon=True).start()

    pixels, labels = load_digits(return_X_y=True)
    held_out = np.arange(len(labels)) % 5 == 0
    train = DataFromArrays({"pixels": pixels[~held_out], "label": labels[~held_out]}, shuffle=True)
    test = DataFromArrays({"pixels": pixels[held_out], "label": labels[held_out]})

    config = TrainConfig(
        model=Model(),
        dataflow=BatchData(train, 48),
        callbacks=[
            ModelSaver(),
            InferenceRunner(BatchData(test, 120), [ClassificationError("wrong", "val-error")]),
            MinSaver("val-error"),
            WeightNorm(),
            SendStat(f"http://127.0.0.1:{server.server_port}/", "val-error"),
        ],
        max_epoch=8,
        log_dir=args.log_dir,
        resume=False,  # a demonstration trains anew each time; by default a run resumes
    )
    SyncMultiDeviceTrainer(config).train()


if __name__ == "__main__":
    main()
