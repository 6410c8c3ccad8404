"""Seconds for a step of the GLUE example's BERT, on 32 sentences of 16 tokens: hub_case.py FOLDER.

Its rivals are transformers' own `Trainer` and a port to JAX by hand, which is the example as it was
in the commit `PORT`. All three train with dropout and AdamW, and take turns in one process.
"""

import runpy
import subprocess
import sys
import time
from argparse import Namespace
from pathlib import Path

import numpy as np
import transformers
from step_common import report

from flowtrain import SyncMultiDeviceTrainer, TrainConfig
from flowtrain.callbacks import Callback

ROOT, PORT = Path(__file__).parents[1], "ce7060d"
ROUNDS, STEPS, RATE = 6, 3, 2e-5
IDS = np.random.default_rng(0).integers(1000, 20_000, (32, 16))
MASK, LABELS = np.arange(16) < np.arange(32)[:, None] % 4 + 13, np.arange(32) % 2
BATCH = {"input_ids": IDS, "token_type_ids": 0 * IDS, "attention_mask": MASK, "label": LABELS}


class Clock(Callback):
    def __init__(self):
        self.times = []

    def before_epoch(self):
        self.began = time.perf_counter()

    def trigger(self):
        self.trainer.monitors.get_latest("loss")
        self.times.append((time.perf_counter() - self.began) / STEPS)


def block_of_steps(model, batch, folder, **options):
    """A function that trains for `STEPS` more steps, and returns the seconds for each."""
    clock = Clock()
    config = TrainConfig(
        model=model, dataflow=[batch] * STEPS, callbacks=[clock], log_dir=folder, **options
    )
    trainer = SyncMultiDeviceTrainer(config)

    def block():
        config.max_epoch = len(clock.times) + 1
        trainer.train()
        return clock.times[-1]

    return block


class Turns(transformers.TrainerCallback):
    """Times each of the Trainer's epochs, and then a block of each of the others."""

    def __init__(self, others):
        self.others, self.seconds = others, {name: [] for name in (*others, "Trainer")}

    def on_epoch_begin(self, *_, **__):
        self.began = time.perf_counter()

    def on_epoch_end(self, *_, **__):
        self.seconds["Trainer"].append((time.perf_counter() - self.began) / STEPS)
        for name, block in self.others.items():
            self.seconds[name].append(block())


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
    turns = Turns(
        {
            "flowtrain": block_of_steps(model, BATCH, folder / "a"),
            "The port": block_of_steps(
                ported, renamed, folder / "b", session_init=port.pretrained(weights)
            ),
        }
    )
    options = transformers.TrainingArguments(
        folder / "c",
        per_device_train_batch_size=32,
        num_train_epochs=1 + ROUNDS,  # the first compiles
        learning_rate=RATE,
        weight_decay=0.01,
        max_grad_norm=0,  # the others do not clip either
        save_strategy="no",
        disable_tqdm=True,
    )
    rows = [{name: x[row].tolist() for name, x in BATCH.items()} for row in range(32)] * STEPS
    transformers.Trainer(model.build(None), options, train_dataset=rows, callbacks=[turns]).train()
    report({name: seconds[1:] for name, seconds in turns.seconds.items()})


if __name__ == "__main__":
    main(Path(sys.argv[1]))
