"""Runs that were cut short by an earlier format's code, and the values that they must end on.

Each function below makes a trainer. Given `cut=True`, it is interrupted in mid-run. To record a
new format's archive, run this with the code that introduces the format:

    python -m tests.checkpoint.released_runs tests/checkpoint/format-N-runs.tar.gz

Never remake an archive, and never change a function that an archive was made from.
"""

import contextlib
import json
import signal
import sys
import tarfile
import tempfile
from pathlib import Path

import jax
import numpy as np
import optax

from flowtrain import AsyncMultiDeviceTrainer, Branch, FunctionalModel
from flowtrain.callbacks import (
    Callback,
    DivergenceGuard,
    EarlyStopping,
    Inferencer,
    InferenceRunner,
    LayerStats,
    MinSaver,
    ModelSaver,
    PeriodicTrigger,
    ScheduledHyperParamSetter,
    StatMonitorParamSetter,
    Unfreeze,
)
from flowtrain.dataflow import BatchData, DataFlow, LocallyShuffleData
from tests.helpers import (
    Mlp,
    classify,
    config,
    flow,
    injected,
    linear,
    stats_rows,
    trainer,
    validation,
)
from tests.model.carrying import Carrying


class Interrupt(Callback):
    provides = ()

    def __init__(self, step):
        self.step = step

    def trigger_step(self, metrics):
        if self.global_step == self.step:
            signal.raise_signal(signal.SIGTERM)


def run(cut, *callbacks, at=6, keep=1, **options):
    options = {"dataflow": flow(shuffle=True), "max_epoch": 3, **options}
    return trainer(ModelSaver(keep), Interrupt(at if cut else None), *callbacks, **options)


def freezing(cut):
    model = Mlp(optimizer=injected(0.01, optax.adamw, weight_decay=0.1))
    setter = ScheduledHyperParamSetter("learning_rate", [(1, 0.02), (2, 0.005)])
    best = validation(), MinSaver("validation_loss")
    return run(cut, setter, *best, model=model, freeze="^hidden/", ema_decay=0.8, devices=2)


def frozen_bfloat16(cut):
    params = {"w": np.eye(4, 3, dtype=np.float32), "scale": jax.numpy.bfloat16(1.5)}

    def forward(params, batch, ctx):
        return {"logits": batch["x"] @ params["w"] * params["scale"]}

    model = FunctionalModel(params, forward, classify, optax.sgd(0.1))
    return run(cut, model=model, freeze="scale", precision="bf16", ema_decay=0.8)


def several_optimizers(cut):
    class Alternating(Mlp):
        def train_step(self, state, batch, ctx):
            grads, _, state = ctx.gradient(state, batch)
            state = ctx.apply(state, grads, "head")
            grads, values, state = ctx.gradient(state, batch)
            return ctx.apply(state, grads, "hidden|norm"), values

    optimizers = {"head": injected(0.02, optax.adam), "hidden|norm": injected(0.1, momentum=0.5)}
    setter = ScheduledHyperParamSetter("head/learning_rate", [(2, 0.05)])
    return run(cut, setter, model=Alternating(optimizer=optimizers), accumulate=2)


def fp16(cut):
    def loss(outputs, batch, ctx):  # it overflows at two steps, one on each side of the cut
        return {"loss": classify(outputs, batch, ctx)["loss"] * (1 + 1e4 * (ctx.step % 6 == 2))}

    return run(cut, model=linear(loss, optax.sgd(0.1, momentum=0.9)), precision="fp16")


def nnx(cut):
    return run(cut, validation(), model=Mlp("nnx"), devices=2, seed=7)


class Stream(DataFlow):
    done = 0

    def __iter__(self):
        while self.done < 100:
            self.done += 1
            yield {"x": self.rng.normal(size=4).astype(np.float32), "label": self.done % 3}

    def state_dict(self):
        return {"done": self.done}

    def load_state_dict(self, state):
        self.done = state["done"]


def stream(cut):
    return run(cut, dataflow=BatchData(LocallyShuffleData(Stream(), 9), 16), steps_per_epoch=4)


class InterruptValidation(Inferencer):
    def __init__(self, at):
        self.batches_left = at

    def update(self, outputs, values, batch):
        self.batches_left -= 1
        if not self.batches_left:
            signal.raise_signal(signal.SIGTERM)

    def result(self):
        return {}


class CountSteps(Callback):
    provides, count = ("count",), 0

    def trigger_step(self, metrics):
        self.count += 1

    def trigger(self):
        self.trainer.monitors.put_scalar("count", self.count)

    def state_dict(self):
        return self.count

    def load_state_dict(self, state):
        self.count = state


def pending_hooks(cut, wrap=lambda runner: runner):
    """The signal comes in the second validation: after a trial batch, one pass and two batches."""
    runner = InferenceRunner(flow(48, 8), InterruptValidation(9 if cut else -1), prefix="cut")
    return run(
        False,
        wrap(runner),
        wrap(validation()),
        PeriodicTrigger(CountSteps(), every_k_steps=3),
        MinSaver("validation_loss"),
        EarlyStopping("validation_loss", 5),
        StatMonitorParamSetter("learning_rate", "validation_loss", lambda x: x / 2, 10, 2),
        model=linear(optimizer=injected()),
    )


def pending_step_hooks(cut):
    return pending_hooks(cut, lambda runner: PeriodicTrigger(runner, every_k_steps=3))


def skips(cut):
    """It is cut after the rollback to step 4, and before the batches that must be skipped."""
    data = [batch for batch in flow(16 * 20)]
    data[7]["x"] = data[7]["x"] * np.nan
    visits = []

    class InterruptSecondVisit(Callback):
        provides = ()

        def trigger_step(self, metrics):
            visits.append(self.global_step)
            if cut and visits.count(5) == 2:
                signal.raise_signal(signal.SIGTERM)

    guard = DivergenceGuard(max_tries=1)
    return run(False, guard, InterruptSecondVisit(), keep=2, dataflow=data, steps_per_epoch=4)


def extra_state(cut):
    class Teacher(Carrying):
        def evaluation_params(self, state):
            return state.extra["teacher"]

    best = validation(), MinSaver("validation_loss")
    options = {"model": Teacher(), "max_epoch": None, "max_steps": 11, "devices": 2}
    return run(cut, LayerStats(5), *best, **options)


def long_history(cut):
    """A stat with more points than a checkpoint holds, and a last value that needs them all."""

    class Chatter(Callback):
        provides = ("noise", "total")

        def trigger_step(self, metrics):
            monitors = self.trainer.monitors
            for number in range(400):
                monitors.put_scalar("noise", number % 7)
            monitors.put_scalar("total", sum(value for _, value in monitors.get_history("noise")))

    return run(cut, Chatter())


def unfreezing(cut, at=10):
    """It is cut after one part was unfrozen, while another is still frozen and held."""
    options = {"freeze": "hidden|norm", "freeze_batch_norm": True, "ema_decay": 0.8, "devices": 2}
    best = validation(), MinSaver("validation_loss")
    return run(cut, Unfreeze("hidden", 1), *best, at=at, keep=2, model=Mlp(), **options)


def before_unfreezing(cut):
    return unfreezing(cut, at=3)


def branch(cut):
    """Its parent is gone by the time that it resumes."""
    if not Path("ending.json").exists():
        parent = {"model": Mlp(), "freeze": "hidden", "dataflow": flow(shuffle=True)}
        trainer(ModelSaver(), max_steps=3, log_dir="parent", **parent).train()
    clipped = optax.chain(
        optax.clip_by_global_norm(1), optax.adam(optax.linear_schedule(0.01, 0, 12))
    )
    return run(cut, model=Mlp(optimizer=clipped), session_init=Branch("parent"))


def mid_round(cut):
    """Its two replicas are one step into their second round."""
    callbacks = ModelSaver(1), Interrupt(6 if cut else None), validation()
    options = {"dataflow": flow(shuffle=True), "max_epoch": 3, "ema_decay": 0.8}
    settings = config(*callbacks, model=Mlp(optimizer=injected(0.01, optax.adamw)), **options)
    outer = optax.sgd(0.7, momentum=0.9, nesterov=True)
    return AsyncMultiDeviceTrainer(settings, 2, sync_every=5, outer=outer)


def counting(cut):
    """It has no saver, and a callback with no `state_dict`. It ends in mid-epoch."""

    class Decay(Callback):
        count = 0

        def trigger(self):
            self.count += 1
            self.trainer.hyperparams["learning_rate"] = 0.1 / (1 + self.count)

    callbacks = Interrupt(6 if cut else None), Decay(), validation(), MinSaver("validation_loss")
    return trainer(*callbacks, model=linear(optimizer=injected()), max_epoch=None, max_steps=11)


FORMAT_1 = [
    freezing,
    frozen_bfloat16,
    several_optimizers,
    fp16,
    nnx,
    stream,
    pending_hooks,
    pending_step_hooks,
    skips,
]
RUNS = {
    1: FORMAT_1,
    2: [*FORMAT_1, extra_state],
    3: [stream, pending_hooks, skips, extra_state, long_history],
    4: [freezing, frozen_bfloat16, skips, unfreezing, before_unfreezing, branch],
    5: [freezing, skips, mid_round],
    6: [frozen_bfloat16, skips, counting],
}


def ending(finished):
    """The stats of a finished run, and its state by path, as JSON."""
    state = jax.tree.leaves_with_path(finished.state)
    values = {jax.tree_util.keystr(p): np.asarray(x, np.float64).tolist() for p, x in state}
    return {"stats": stats_rows(), "state": values}


def record(archive):
    for build in RUNS[max(RUNS)]:
        with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
            whole = build(False)
            whole.train()
            Path("ending.json").write_text(json.dumps(ending(whole)))
            Path("run").rename("whole")
            with contextlib.suppress(SystemExit):
                build(True).train()
            assert not Path("run/finished.json").exists()
            kept = ["ending.json", "run/checkpoints", "run/stats.jsonl", *Path().glob("run/min-*")]
            kept += [*Path().glob("run/history.bin"), *Path().glob("run/rollback.json")]
            for path in kept:
                archive.add(path, f"{build.__name__}/{path}")


if __name__ == "__main__":
    with tarfile.open(sys.argv[1], "x:gz") as opened:
        record(opened)
