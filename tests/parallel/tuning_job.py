"""One process of a job that fine-tunes: frozen weights, unfreezing, a resume and a branch.

python -m tests.parallel.tuning_job '{"rank": 0, "port": 1234}'
"""

import json
import sys
from pathlib import Path

import jax
import numpy as np
import optax

from flowtrain import Branch, ParamRestore, ShardedTrainer, init_distributed
from flowtrain.callbacks import MinSaver, ModelSaver, Unfreeze
from tests.helpers import Mlp, config, flow, validation


def train(folder):
    def launch(**options):
        callbacks = (
            ModelSaver(),
            Unfreeze("head/kernel", 1),
            validation(),
            MinSaver("validation_loss"),
        )
        options = {"model": Mlp(), "freeze": "hidden|head/kernel", "ema_decay": 0.8, **options}
        run = ShardedTrainer(config(*callbacks, **options), 4, fsdp=4)
        run.train()
        return run

    hidden = ParamRestore({"hidden/kernel": np.linspace(-1, 1, 32).reshape(4, 8)}, ignore="head")
    for epochs in (2, 3):
        launch(session_init=hidden, max_epoch=epochs, log_dir=folder)
    return launch(
        session_init=Branch(f"{folder}/checkpoints/step-8"),
        model=Mlp(optimizer=optax.chain(optax.clip_by_global_norm(0.5), optax.adam(0.01))),
        dataflow=flow(batch=8),
        max_epoch=3,
        log_dir=f"{folder}-branch",
    )


def main(rank, port):
    init_distributed(f"127.0.0.1:{port}", 2, rank, heartbeat_seconds=10)
    params = jax.tree.map(np.ndarray.tolist, train("run").params)
    Path(f"rank-{rank}.json").write_text(json.dumps(params))


if __name__ == "__main__":
    main(**json.loads(sys.argv[1]))
