"""Seconds for a CoLA epoch of the BERT example, in buckets and padded: bucket_case.py COLA FOLDER.

A step's time depends only on its shape. So the shapes take turns in one run, and each one's time is
multiplied by its steps in an epoch.
"""

import runpy
import sys
import time
from argparse import Namespace
from collections import Counter
from pathlib import Path

import numpy as np
from step_common import report

from flowtrain import SyncMultiDeviceTrainer, TrainConfig
from flowtrain.callbacks import Callback

ROUNDS, BATCH = 3, 32
glue = Namespace(**runpy.run_path(str(Path(__file__).parents[1] / "examples/glue.py")))


class Clock(Callback):
    def before_train(self):
        self.times = [time.perf_counter()]

    def trigger_step(self, metrics):
        metrics["loss"]
        self.times.append(time.perf_counter())


def main(cola, log_dir):
    tokenizer = glue.AutoTokenizer.from_pretrained(glue.MODEL)
    paths = glue.splits(Path(cola), "cola")["train"]
    batches, steps = {}, []
    for lengths in (glue.LENGTHS, [128]):
        flow = glue.dataflow(
            paths, tokenizer, Namespace(task="cola", batch=BATCH, lengths=lengths), True
        )
        full = [batch for batch in flow if len(batch["label"]) == BATCH]
        steps.append(Counter(batch["input_ids"].shape[1] for batch in full))
        batches |= {batch["input_ids"].shape[1]: batch for batch in full}
    config = TrainConfig(
        model=glue.Model(glue.MODEL, glue.TASKS["cola"], 2e-5),
        dataflow=list(batches.values()),
        callbacks=[clock := Clock()],
        max_epoch=1 + ROUNDS,  # the first compiles
        log_dir=log_dir,
    )
    SyncMultiDeviceTrainer(config).train()
    seconds = np.diff(clock.times).reshape(-1, len(batches))[1:]
    report([(seconds @ [counts[length] for length in batches]).tolist() for counts in steps])


if __name__ == "__main__":
    main(*sys.argv[1:])
