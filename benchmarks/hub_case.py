"""Seconds for a step of the GLUE example's BERT, on 32 sentences of 16 tokens: hub_case.py FOLDER.

Its rivals are transformers' own `Trainer` and a port to JAX by hand, which is the example as it was
in the commit `PORT`. All three train with dropout and AdamW, and take turns in one process.
"""

import runpy
import subprocess
import sys
import threading
import time
from argparse import Namespace
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import transformers
from step_common import report

from flowtrain import SyncMultiDeviceTrainer, TrainConfig
from flowtrain.callbacks import Callback

ROOT, PORT = Path(__file__).parents[1], "ce7060d"
ROUNDS, STEPS, RATE = 8, 3, 2e-5
IDS = np.random.default_rng(0).integers(1000, 20_000, (32, 16))
MASK, LABELS = np.arange(16) < np.arange(32)[:, None] % 4 + 13, np.arange(32) % 2
BATCH = {"input_ids": IDS, "token_type_ids": 0 * IDS, "attention_mask": MASK, "label": LABELS}


class Turns:
    """Lets several loops, each on its own thread, run one epoch at a time and in order."""

    def __init__(self, *names):
        self.seconds, self.changed = {name: [] for name in names}, threading.Condition()
        self.order = [*names] * (1 + ROUNDS)  # the first round compiles

    def begin(self, name):
        with self.changed:
            self.changed.wait_for(lambda: self.order[0] == name)
        self.began = time.perf_counter()

    def end(self, name):
        self.seconds[name].append((time.perf_counter() - self.began) / STEPS)
        with self.changed:
            del self.order[0]
            self.changed.notify_all()
            if name not in self.order:  # so that its last save slows no other
                self.changed.wait_for(lambda: not self.order)


turns = Turns("flowtrain", "The port", "Trainer")


class OurTurn(Callback):
    def __init__(self, name):
        self.name = name

    def before_epoch(self):
        turns.begin(self.name)

    def trigger(self):
        self.trainer.monitors.get_latest("loss")
        turns.end(self.name)


class TheirTurn(transformers.TrainerCallback):
    def on_epoch_begin(self, *_, **__):
        turns.begin("Trainer")

    def on_epoch_end(self, *_, **__):
        turns.end("Trainer")


def ours(name, model, batch, folder, **options):
    options |= {"callbacks": [OurTurn(name)], "max_epoch": 1 + ROUNDS, "log_dir": folder / name}
    return SyncMultiDeviceTrainer(TrainConfig(model=model, dataflow=[batch] * STEPS, **options))


def main(folder):
    source = subprocess.check_output(["git", "show", f"{PORT}:examples/glue.py"], cwd=ROOT)
    (folder / "port.py").write_bytes(source)
    glue, port = (
        Namespace(**runpy.run_path(str(file)))
        for file in (ROOT / "examples/glue.py", folder / "port.py")
    )
    model = glue.Model(glue.MODEL, glue.TASKS["cola"], RATE)
    weights = port.model_folder(port.MODEL)
    ported = port.build_model(weights, port.TASKS["cola"], RATE)
    renamed = dict(zip(["ids", "types", "mask", "label"], BATCH.values(), strict=True))
    trainers = [
        ours("flowtrain", model, BATCH, folder),
        ours("The port", ported, renamed, folder, session_init=port.pretrained(weights)),
    ]
    options = transformers.TrainingArguments(
        folder / "Trainer",
        per_device_train_batch_size=32,
        num_train_epochs=1 + ROUNDS,
        learning_rate=RATE,
        weight_decay=0.01,
        max_grad_norm=0,  # the others do not clip either
        save_strategy="no",
        disable_tqdm=True,
    )
    rows = [{name: x[row].tolist() for name, x in BATCH.items()} for row in range(32)] * STEPS
    theirs = transformers.Trainer(
        model.build(None), options, train_dataset=rows, callbacks=[TheirTurn]
    )
    with ThreadPoolExecutor(3) as threads:
        list(threads.map(lambda trainer: trainer.train(), [*trainers, theirs]))
    report({name: seconds[1:] for name, seconds in turns.seconds.items()})


if __name__ == "__main__":
    main(Path(sys.argv[1]))
