"""One process of a job with local steps. Its one argument is JSON, as '{"rank": 0, ...}'.

It is stopped in mid-round, resumes, and is rolled back. It leaves what it saw in rank-<n>.json.
"""

import contextlib
import json
import signal
import sys
from pathlib import Path

import jax
import numpy as np
import optax

from flowtrain import AsyncMultiDeviceTrainer, init_distributed
from flowtrain.callbacks import (
    DivergenceGuard,
    MinSaver,
    ModelSaver,
    Monitor,
    PeriodicTrigger,
    Throughput,
)
from tests.helpers import config, flow, history, hooks, injected, linear, validation


def in_the_chief_alone(self):
    """None of this may start a collective."""
    trainer = self.trainer
    if trainer.is_chief:
        trainer.monitors.put_scalar("lone", trainer.monitors.get_latest("loss"))
        trainer.hyperparams["learning_rate"] *= 0.9
        assert trainer.state.step == self.global_step
        assert self.global_step % 5 or np.isfinite(trainer.params["w"]).all()  # at a round's end


def build(folder, *more, devices=None, group=1):
    data = [*flow(16 * 40)]
    data[22]["x"][-1] = np.nan  # in the last replica's slice
    settings = config(
        ModelSaver(),
        DivergenceGuard(),
        validation(),
        MinSaver("validation_loss"),
        Throughput(),
        PeriodicTrigger(hooks(provides=["lone"], trigger=in_the_chief_alone), every_k_steps=3),
        *more,
        model=linear(optimizer=injected(0.05, optax.adam)),
        dataflow=data,
        steps_per_epoch=8,
        max_epoch=4,
        ema_decay=0.8,
        log_dir=folder,
    )
    outer = optax.sgd(0.7, momentum=0.9, nesterov=True)
    return AsyncMultiDeviceTrainer(
        settings, devices, sync_every=5, outer=outer, devices_per_replica=group
    )


def ending(run):
    stats = {name: history(run, name) for name in ("loss", "learning_rate", "validation_loss")}
    return {"w": run.params["w"].tolist(), **stats}


def stop_one_process(self):
    if jax.process_index() == 1 and self.global_step == 11:
        signal.raise_signal(signal.SIGTERM)


def main(rank, port, group):
    init_distributed(f"127.0.0.1:{port}", 2, rank, heartbeat_seconds=10)
    first = build(
        "run", PeriodicTrigger(hooks(trigger=stop_one_process), every_k_steps=11), group=group
    )
    with contextlib.suppress(SystemExit):
        first.train()
    resumed = build("run", group=group)
    resumed.train()
    seen = {"stopped": first.global_step, "ending": ending(resumed)}

    # With no hook to meet at, only the ends of rounds and the clock bring the processes together.
    for sync_every in (7, 10**9):
        endless = {"steps_per_epoch": 10**9, "log_dir": f"endless-{sync_every}"}
        run = AsyncMultiDeviceTrainer(
            config(Signaller(), **endless), sync_every=sync_every, devices_per_replica=group
        )
        with contextlib.suppress(SystemExit):
            run.train()
        seen[f"every {sync_every}"] = [run.global_step, history(run, "loss")[:100]]
    Path(f"rank-{rank}.json").write_text(json.dumps(seen))


class Signaller(Monitor):
    """Sends the chief SIGTERM once it has heard of 100 steps."""

    sent = False

    def process_scalars(self, records):
        if records[-1][0] >= 100 and not self.sent:
            self.sent = True
            signal.raise_signal(signal.SIGTERM)


if __name__ == "__main__":
    main(**json.loads(sys.argv[1]))
