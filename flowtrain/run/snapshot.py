"""What a checkpoint holds of a run, and taking it back into a run that may have changed."""

import contextlib
from typing import TYPE_CHECKING, Any

import numpy as np

from ..dataflow.reader import Reader
from ..device import hyperparams
from ..device.learner import Learner
from ..device.state import describe, named
from ..storage import values
from ..storage.checkpoint import Checkpoint
from .callback import Builtin, is_users, overrides
from .log import logger
from .saving import Snapshot

if TYPE_CHECKING:
    from .loop import Run

_OR_START_OVER = (
    "Change it back, or start a new run: with another log_dir, or with resume=False. "
    "To carry the weights over, give the new run session_init=ParamRestore(<this run's folder>)."
)


def experiment(learner: Learner, reader: Reader) -> dict[str, Any]:
    """The settings, as they are at the start, that a resume compares."""
    state = learner.state
    found = hyperparams.find(state.opt_state)
    return {
        "seed": learner.seed,
        "batch size": learner.batch_size,
        "list of frozen parameters": sorted(learner.frozen),
        "devices": str(learner.layout),
        "precision": learner.precision,
        "accumulate": learner.accumulate,
        "ema_decay": learner.ema_decay,
        "dense": reader.is_dense,
        "hyperparams": {name: float(h.value) for name, h in found.items() if not h.scheduled},
        "constants": hyperparams.constants(learner.optimizers, state.opt_state, state.params),
    }


def take(run: "Run") -> Snapshot:
    """The stats must have been flushed."""
    state = {
        "experiment": run.experiment,
        "origin": run.origin,
        "clock": run.clock.state_dict(),
        "stats": run.stats.state_dict(),
        "commands": run.steering.obeyed,
    }
    arrays: dict[str, Any] = {}
    contents = {key: values.encode(value, arrays, f"run/{key}") for key, value in state.items()}
    contents["callbacks"] = {
        name: values.encode(callback.state_dict(), arrays, f"run/callbacks/{name}")
        for name, callback in run.hooks.everyone.items()
    }
    return {"run": contents}, arrays


def saved(checkpoint: Checkpoint, key: str) -> Any:
    """One of the parts that hold no arrays: "experiment" or "origin"."""
    if "run" not in checkpoint.contents:
        raise ValueError(
            f"{checkpoint.path} holds weights alone, so no run can go on from it. "
            "Use ParamRestore for it."
        )
    return values.decode(checkpoint.contents["run"][key], {})


class Restored:
    """Loads a checkpoint into a run, after refusing the changes that it cannot survive."""

    def __init__(self, run: "Run", checkpoint: Checkpoint) -> None:
        self._run, self._checkpoint = run, checkpoint
        before = saved(checkpoint, "experiment")
        self._refuse_changes(before)
        self._contents = checkpoint.contents["run"]
        self._arrays = {f"run/{name}": array for name, array in checkpoint.read("run").items()}
        run.clock.load_state_dict(values.decode(self._contents["clock"], self._arrays))
        run.stats.load_state_dict(values.decode(self._contents["stats"], self._arrays))
        run.steering.obeyed = values.decode(self._contents["commands"], {})
        if before["dense"] != run.experiment["dense"]:
            logger.warning("The dataflow's stages have changed. Replaying the current pass.")
            with contextlib.closing(run.reader):
                run.clock.position = run.reader.found_again(run.clock.position)
        self._load_device_state()
        self._report_changes(before)
        self.load_callbacks()

    def _refuse_changes(self, before: dict[str, Any]) -> None:
        now, state = self._run.experiment, self._run.learner.state
        for name in ("seed", "batch size", "list of frozen parameters"):
            if before[name] != now[name]:
                raise self._refusal(f"the {name} was {before[name]} and is now {now[name]}")
        for part, what in (
            ("params", "model"),
            ("model_state", "model"),
            ("opt_state", "optimizer"),
        ):
            old = {n: f"{s['dtype']}{s['shape']}" for n, s in self._checkpoint.specs(part).items()}
            new = {name: describe(array) for name, array in named(getattr(state, part)).items()}
            for name in {**old, **new}:
                if old.get(name) != new.get(name):
                    was, it_is = old.get(name, "absent"), new.get(name, "absent")
                    raise self._refusal(f"the {what} has changed: {name} was {was} and is {it_is}")

    def _refusal(self, why: str) -> ValueError:
        return ValueError(f"Cannot resume from {self._checkpoint.path}: {why}. {_OR_START_OVER}")

    def _load_device_state(self) -> None:
        learner, checkpoint = self._run.learner, self._checkpoint
        learner.load("step", {"": np.int32(self._run.clock.step)})
        had, has = bool(checkpoint.specs("average")), learner.state.average is not None
        parts = ["params", "model_state", "opt_state", "loss_scale", "average"]
        for part in parts:
            arrays = named(getattr(learner.state, part))
            if arrays and checkpoint.specs(part):
                shardings = {name: array.sharding for name, array in arrays.items()}
                for array in arrays.values():
                    array.delete()  # or the devices would need room for both
                learner.adopt(part, checkpoint.read(part, shardings))
        if has and not had:
            learner.load("average", named(learner.state.params))

    def _report_changes(self, before: dict[str, Any]) -> None:
        now = self._run.experiment
        for name, value in now["hyperparams"].items():
            if (old := before["hyperparams"].get(name, value)) != value:
                self._take_new_initial(name, old, value)
        old, new = set(before["constants"]), set(now["constants"])
        if old != new:
            logger.warning(
                "The optimizer's learning rate or other settings changed, and take effect: "
                "it had the values %s and now has %s.",
                sorted(old - new),
                sorted(new - old),
            )
        for name in ("devices", "precision", "accumulate", "ema_decay"):
            if before[name] != now[name]:
                logger.warning(
                    "The run goes on with %s: %s, not %s.", name, now[name], before[name]
                )
        known, present = self._contents["callbacks"].keys(), self._run.hooks.everyone.keys()
        if added := sorted(present - known):
            logger.warning("New callbacks, which start afresh: %s.", ", ".join(added))
        if removed := sorted(known - present):
            logger.warning("Callbacks that are gone, with their state: %s.", ", ".join(removed))

    def _take_new_initial(self, name: str, old: float, new: float) -> None:
        run, news = self._run, f"The initial {name} was {old:g} and is now {new:g}"
        live = hyperparams.find(run.learner.state.opt_state)[name]
        if any(callback._dictates(name) for callback in run.hooks.of_type(Builtin)):
            logger.warning("%s, but its schedule has taken over and still decides.", news)
            return
        replaced = f" in place of {float(live.value):g}" * (float(live.value) != old)
        logger.warning("%s, which takes effect%s.", news, replaced)
        run.learner.load("opt_state", {live.path: new})

    def load_callbacks(self, only_users: bool = False) -> None:
        for name, callback in self._run.hooks.everyone.items():
            data = self._contents["callbacks"].get(name)
            wanted = overrides(callback, "load_state_dict") and (
                is_users(callback) or not only_users
            )
            if data is not None and wanted:
                like = callback.state_dict() if values.has_custom_tree(data) else None
                callback.load_state_dict(values.decode(data, self._arrays, like))
