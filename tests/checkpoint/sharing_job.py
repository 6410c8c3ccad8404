"""One of two processes that save and verify checkpoints. It leaves what it saw in rank-<n>.json.

python -m tests.checkpoint.sharing_job '{"rank": 0, "port": 1234, "case": "shares"}'
"""

import contextlib
import errno
import json
import os
import shutil
import sys
from pathlib import Path

import jax
from jax.experimental.multihost_utils import sync_global_devices

from flowtrain import (
    ParamRestore,
    SaverRestore,
    ShardedTrainer,
    SmartInit,
    export_weights,
    init_distributed,
)
from flowtrain.callbacks import ModelSaver
from tests.checkpoint import large
from tests.helpers import assert_identical, config, hooks, trainer


def build(*more, rows=2048, **options):
    settings = config(ModelSaver(), *more, model=large.model(rows=rows), **options)
    return ShardedTrainer(settings, fsdp=4)


@contextlib.contextmanager
def in_chief(harm):
    with harm if jax.process_index() == 0 else contextlib.nullcontext():
        sync_global_devices("harmed")
        yield
        sync_global_devices("seen")


@contextlib.contextmanager
def hidden(path):
    path.rename("hidden")
    yield
    Path("hidden").rename(path)


def step_or_error(run):
    try:
        return run.global_step
    except ValueError as error:
        return str(error)


def shares(rank):
    build(max_epoch=1, log_dir="warm").train()  # so that no import or compilation is counted
    synced, fsync = set(), os.fsync
    os.fsync = lambda descriptor: (synced.add(os.fstat(descriptor).st_ino), fsync(descriptor))
    seen = {"two saves": large.times_read(build().train), "synced": sorted(synced)}
    seen["resume"] = large.times_read(lambda: build().state)
    seen["load"] = large.times_read(lambda: build(session_init=SmartInit("run"), log_dir="a").state)
    seen["weights"] = large.times_read(
        lambda: build(session_init=ParamRestore("run"), log_dir="b").state
    )
    if rank == 0:
        export_weights("run", "alone.npz", only="^w$")
    return seen


def damage(rank):
    build(rows=256).train()
    newest, seen = Path("run/checkpoints/step-8"), {}
    for writer in range(2):
        shards = large.largest_file(newest / f"arrays/ocdbt.process_{writer}")
        for harm in (large.flipped, hidden):
            with in_chief(harm(shards)):
                seen[f"{harm.__name__} {writer}"] = step_or_error(build(rows=256))
        with in_chief(large.flipped(shards)):
            run = build(rows=256, session_init=SaverRestore(newest), log_dir="new")
            seen[f"named {writer}"] = step_or_error(run)
    # As on nodes that each have a copy on their own disk.
    copy = shutil.copytree(newest, Path(f"copy-{rank}"))
    with in_chief(large.flipped(large.largest_file(copy / "arrays/ocdbt.process_1"))):
        run = build(rows=256, session_init=SaverRestore(copy), log_dir="new")
        seen["copies"] = step_or_error(run)
    seen["format 1"] = []
    for path in sorted(Path("two[2]/checkpoints/step-4").rglob("d/*")):
        with in_chief(large.flipped(path)):
            seen["format 1"].append(step_or_error(trainer(devices=None, log_dir="two[2]")))
    return seen


def groups(rank):
    os.environ["XLA_PJRT_GPU_HOST_MEMORY_LIMIT_GB"] = ["0.01", "64"][rank]
    run = build(rows=256, freeze="layers/[0-3]")
    run.train()
    resumed = build(rows=256, freeze="layers/[0-3]")
    assert_identical(resumed.params, run.params)
    return {"step": resumed.global_step}


def full_disk(rank):
    def refuse(descriptor):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    def fill(self):
        self.trainer.checkpoints.best_value("none")  # which waits for the first checkpoint
        if rank == 1 and self.epoch_num == 2:
            os.fsync = refuse

    build(hooks(before_epoch=fill), rows=256).train()


def main(rank, port, case):
    init_distributed(f"127.0.0.1:{port}", 2, rank, heartbeat_seconds=10)
    cases = {fn.__name__: fn for fn in (shares, damage, groups, full_disk)}
    Path(f"rank-{rank}.json").write_text(json.dumps(cases[case](rank)))


if __name__ == "__main__":
    main(**json.loads(sys.argv[1]))
