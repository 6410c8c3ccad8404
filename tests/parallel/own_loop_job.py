"""One process of a job with a user's own step and loader.

python -m tests.parallel.own_loop_job '{"rank": 0, "port": 1234, "epochs": 1}'
"""

import json
import sys
from pathlib import Path

import jax

from flowtrain import SyncMultiDeviceTrainer, init_distributed
from flowtrain.callbacks import InferenceRunner, ModelSaver, ScalarStats
from flowtrain.dataflow import DataFromGenerator
from tests.helpers import config, history
from tests.loop.test_loaders import Loader
from tests.model.test_step_model import model


def main(rank, port, epochs, seed_by_rank=False, as_stream=False):
    init_distributed(f"127.0.0.1:{port}", 2, rank)
    callbacks = ModelSaver(), InferenceRunner(Loader(9), ScalarStats())
    loader = Loader(rank * seed_by_rank)
    data = DataFromGenerator(lambda: loader, len(loader)) if as_stream else loader
    run = SyncMultiDeviceTrainer(config(*callbacks, model=model(), dataflow=data, max_epoch=epochs))
    run.train()
    found = {
        "params": jax.tree.map(lambda x: x.tolist(), run.params),
        "validation_loss": history(run, "validation_loss")[-1],
    }
    Path(f"rank-{rank}.json").write_text(json.dumps(found))


if __name__ == "__main__":
    main(**json.loads(sys.argv[1]))
