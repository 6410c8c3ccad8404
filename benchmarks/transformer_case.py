"""A 12-layer transformer, in flowtrain and in a bare loop: transformer_case.py CASE [ARGUMENTS].

Each launch imports only what its own script would.
"""

import json
import sys
import tempfile
import time

import optax
from networks import Transformer
from step_common import report
from workloads import token_batches

NET = Transformer()
BATCHES = token_batches(count=2, size=8, length=64, vocabulary=NET.vocabulary)


def step(options):
    from contest import race

    return race(NET, BATCHES, blocks=48, memory=True, **json.loads(options))


def launch_bare():
    """The clock when the first step's loss has arrived."""
    from bare import BareLoop

    BareLoop(NET, optax.adamw(1e-4), BATCHES[0]).train(BATCHES[:1])
    return time.time()


def launch_flowtrain():
    """With a saver, for which the start prepares."""
    from contest import Model

    from flowtrain import SyncMultiDeviceTrainer, TrainConfig
    from flowtrain.callbacks import Callback, ModelSaver

    class Clock(Callback):
        def trigger_step(self, metrics):
            self.loss, self.time = metrics["loss"], time.time()

    model, clock = Model(NET, optax.adamw(1e-4)), Clock()
    with tempfile.TemporaryDirectory() as folder:
        options = {"callbacks": [clock, ModelSaver()], "max_steps": 1, "log_dir": folder}
        SyncMultiDeviceTrainer(TrainConfig(model=model, dataflow=BATCHES, **options)).train()
    return clock.time


def resume_checks(options):
    """The seconds that a resume spends on describing its experiment and on comparing it.

    `options` has the run's folder and more fields of its config. The first call makes the run.
    """
    from contest import Model

    from flowtrain import SyncMultiDeviceTrainer, TrainConfig
    from flowtrain.callbacks import ModelSaver
    from flowtrain.loop.start import open_run

    folder, options, spent = *json.loads(options), []

    def timed(fn):
        def call(*args):
            began = time.perf_counter()
            result = fn(*args)
            spent.append(time.perf_counter() - began)
            return result

        return call

    for name in ("describe_experiment", "changes_since"):
        setattr(open_run, name, timed(getattr(open_run, name)))
    options |= {"callbacks": [ModelSaver()], "max_steps": 1, "log_dir": folder}
    model = Model(NET, optax.adamw(1e-4))
    SyncMultiDeviceTrainer(TrainConfig(model=model, dataflow=BATCHES, **options)).train()
    return sum(spent)


if __name__ == "__main__":
    report(globals()[sys.argv[1]](*sys.argv[2:]))
