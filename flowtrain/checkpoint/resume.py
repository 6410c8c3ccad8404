"""Loading a checkpoint onto the devices, in a run whose settings may have changed since."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from .._util.log import logger
from .._util.trees import describe, named, with_named
from ..dataflow.reader import Reader
from ..parallel.learner import Learner
from ..step import hyperparams
from .checkpoint import Checkpoint
from .format2 import STATE_PARTS, Experiment

_MUST_STAY = {"seed": "seed", "batch_size": "batch size", "frozen": "list of frozen parameters"}
_MUST_FIT = {
    "params": "model",
    "model_state": "model",
    "opt_state": "optimizer",
    "extra": "model's extra state",
}
_REPORTED = ("devices", "precision", "accumulate", "ema_decay")


def describe_experiment(learner: Learner, reader: Reader) -> Experiment:
    """Call it before anything is restored or set, so that it has the initial values."""
    found = hyperparams.find(learner.state.opt_state)
    return Experiment(
        seed=learner.seed,
        batch_size=learner.batch_size,
        frozen=sorted(learner.frozen),
        devices=str(learner.layout),
        precision=learner.precision,
        accumulate=learner.accumulate,
        ema_decay=learner.ema_decay,
        dense=reader.is_dense,
        hyperparams={name: float(h.value) for name, h in found.items() if not h.scheduled},
    )


def check_changes(
    checkpoint: Checkpoint, learner: Learner, before: Mapping[str, Any], now: Mapping[str, Any]
) -> None:
    """Refuses the changes that a run cannot survive, and reports the others."""

    def refusal(why: str) -> ValueError:
        return ValueError(
            f"Cannot resume from {checkpoint.path}: {why}. Change it back, or start a new run: "
            "with another log_dir, or with resume=False. To carry the weights over, give the new "
            "run session_init=ParamRestore(<this run's folder>)."
        )

    for key, what in _MUST_STAY.items():
        if before[key] != now[key]:
            raise refusal(f"the {what} was {before[key]} and is now {now[key]}")
    for part, what in _MUST_FIT.items():
        old = {n: f"{s['dtype']}{s['shape']}" for n, s in checkpoint.specs(part).items()}
        arrays = named(getattr(learner.state, part))
        new = {name: describe(array) for name, array in arrays.items()}
        for name in {**old, **new}:
            was, it_is = old.get(name, "absent"), new.get(name, "absent")
            # Format 1 widened frozen parameters to float32 too. They are loaded as they are.
            is_frozen = part == "params" and name in learner.frozen
            if was != it_is and not (is_frozen and was == f"float32{list(arrays[name].shape)}"):
                raise refusal(f"the {what} has changed: {name} was {was} and is {it_is}")
    for key in _REPORTED:
        if before[key] != now[key]:
            logger.warning("The run goes on with %s: %s, not %s.", key, now[key], before[key])


def load_state(checkpoint: Checkpoint, learner: Learner) -> None:
    learner.load({"": np.int32(checkpoint.contents["step"])}, "step")
    for part in STATE_PARTS:
        # The average has no arrays of its own for frozen parameters.
        tree = getattr(learner.donated if part == "average" else learner.state, part)
        arrays = named(tree)
        if arrays and checkpoint.specs(part):
            shardings = {name: array.sharding for name, array in arrays.items()}
            for array in arrays.values():
                array.delete()  # or the devices would need room for both
            loaded = with_named(tree, checkpoint.read(part, shardings))
            learner.state = learner.state._replace(**{part: loaded})
        elif part == "average":
            learner.load(named(learner.donated.params), "average")
