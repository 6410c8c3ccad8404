"""Loading a checkpoint onto the devices, in a run whose settings may have changed since."""

import contextlib
import hashlib
import itertools
import re
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from .._util.log import logger
from .._util.trees import describe, named, with_named
from ..dataflow import identity
from ..dataflow.reader import Reader
from ..model.inputs import numeric_part
from ..model.state import Batch
from ..parallel import processes
from ..parallel.learner import Learner, Settings
from ..step import hyperparams
from .checkpoint import Checkpoint
from .format5 import STATE_PARTS, Experiment, was_per_device

_MUST_STAY = {"seed": "seed", "batch_size": "batch size", "frozen": "list of frozen parameters"}
_MUST_FIT = {
    "params": "model",
    "model_state": "model",
    "opt_state": "optimizer",
    "extra": "model's extra state",
}
_REPORTED = ("devices", "precision", "accumulate", "ema_decay", "freeze_batch_norm")


def describe_experiment(
    settings: Settings, learner: Learner, reader: Reader, callbacks: dict[str, str]
) -> Experiment:
    """Call it before anything is restored or set, so that it has the initial values.

    Its `data` is left for `describe_data`, which only a run with checkpoints needs.
    """
    found, held = hyperparams.find(learner.state.opt_state), settings.freeze_batch_norm
    held = [held] if isinstance(held, str) else held
    return Experiment(
        seed=learner.seed,
        batch_size=learner.batch_size,
        frozen=sorted(learner.trainable.frozen_at_first),
        freeze_batch_norm=held if isinstance(held, bool) else [*held],
        devices=str(learner.layout),
        per_device=learner.layout.per_device and learner.layout.slices > 1,
        precision=settings.precision,
        accumulate=settings.accumulate,
        ema_decay=settings.ema_decay and float(settings.ema_decay),
        dense=reader.is_dense,
        hyperparams={name: float(h.value) for name, h in found.items() if not h.scheduled},
        data=None,
        callbacks=callbacks,
    )


def describe_data(dataflow: Any, reader: Reader, learner: Learner) -> dict[str, Any]:
    """The sources' fingerprint, and a digest of what the stages make of them in this process."""
    share = "/".join(map(str, learner.layout.share[:2]))
    sources = identity.fingerprint(dataflow, processes.is_alone())  # a host loads only its share
    is_fixed = reader.is_repeatable and not reader.is_live
    first = {share: _digest([reader.first_batch(training=True)])} if is_fixed else {}
    return {**sources, "first_batch": first}


def _digest(batches: Sequence[Batch], size: int | None = None) -> str:
    """A digest of the first `size` examples, however they are batched."""
    digest = hashlib.sha256()
    for arrays in zip(*(named(numeric_part(batch)).values() for batch in batches), strict=False):
        left = size
        for array in arrays:
            if isinstance(array, np.ndarray):
                array = np.atleast_1d(array)
                digest.update(array[:left].tobytes())
                left = left and max(0, left - len(array))
    return digest.hexdigest()[:16]


def begins_alike(before: Mapping[str, Any], now: Mapping[str, Any], reader: Reader) -> bool | None:
    """Whether the data begins with the same examples in two experiments, or None if unknown."""
    was = before["data"]["first_batch"] if before["data"] else {}
    it_is, size = now["data"]["first_batch"], before["batch_size"]
    if not it_is or was.keys() != it_is.keys():
        return None
    if size == now["batch_size"]:
        return bool(was == it_is)
    if not processes.is_alone():
        return None
    with contextlib.closing(reader), contextlib.closing(reader.training_batches()) as batches:
        first = [batch for batch, _ in itertools.islice(batches, -(-size // now["batch_size"]))]
    return _digest(first, size) in was.values()


def _refusal(checkpoint: Checkpoint, why: str) -> ValueError:
    return ValueError(
        f"Cannot resume from {checkpoint.path}: {why}. Change it back, or start a new run: with "
        "another log_dir, or with resume=False. To go on from here with the change, give the new "
        "run session_init=Branch(<this run's folder>), or a ParamRestore for the weights alone."
    )


def _script_constants(checkpoint: Checkpoint, learner: Learner) -> set[str]:
    """The integer arrays that were no parameters when the checkpoint was written."""
    return set(learner.trainable.optional - checkpoint.specs("params").keys())


def check_settings(
    checkpoint: Checkpoint,
    learner: Learner,
    reader: Reader,
    before: Mapping[str, Any],
    now: Mapping[str, Any],
) -> None:
    """Refuses the changes of the config that a run cannot survive."""
    now = {**now, "frozen": sorted(set(now["frozen"]) - _script_constants(checkpoint, learner))}
    if not reader.is_repeatable:  # its first batch may have another size in each launch
        now["batch_size"] = before["batch_size"]
    for key, what in _MUST_STAY.items():
        if before[key] != now[key]:
            raise _refusal(checkpoint, f"the {what} was {before[key]} and is now {now[key]}")


def check_changes(
    checkpoint: Checkpoint,
    learner: Learner,
    reader: Reader,
    before: Mapping[str, Any],
    now: Mapping[str, Any],
) -> None:
    """Refuses a state that no longer fits, and reports the changes that the run survives."""
    constants = _script_constants(checkpoint, learner)
    for part, what in _MUST_FIT.items():
        old = {n: f"{s['dtype']}{s['shape']}" for n, s in checkpoint.specs(part).items()}
        arrays = named(getattr(learner.state, part))
        new = {name: describe(array) for name, array in arrays.items()}
        for name in {**old, **new}:
            was, it_is = old.get(name, "absent"), new.get(name, "absent")
            # Format 1 widened frozen parameters to float32 too. They are loaded as they are.
            is_frozen = part == "params" and name in learner.frozen
            if is_frozen and (name in constants or was == f"float32{list(arrays[name].shape)}"):
                continue
            # Before format 3, a Linen variable that holds a tuple was not kept.
            if name not in old and part == "model_state" and _lacks_tuples(checkpoint, name):
                logger.warning("The checkpoint has no %s, which starts afresh.", name)
            elif was != it_is:
                raise _refusal(
                    checkpoint, f"the {what} has changed: {name} was {was} and is {it_is}"
                )
    for key in _REPORTED:
        if before[key] != now[key]:
            logger.warning("The run goes on with %s: %s, not %s.", key, now[key], before[key])
    if was_per_device(before) and not now["per_device"]:
        logger.warning(
            "Until now each device ran the model on its slice of the batch, and from here on the "
            "model sees the whole batch. That changes BatchNorm, dropout and any loss that "
            "compares examples. To go on as before, pass per_device=True to SyncMultiDeviceTrainer."
        )
    elif now["per_device"] and not was_per_device(before):
        logger.warning("The run goes on with per_device=True, which it did not have.")
    if changes := data_changes(before, now):
        logger.warning(
            "The training data has changed: %s. Reading goes on from the same position, so "
            "this pass may repeat or miss examples. For a new experiment, change log_dir.",
            changes,
        )
    elif begins_alike(before, now, reader) is False:
        logger.warning(
            "The dataflow's first batch is not what it was: its data or its stages have "
            "changed, or it draws random numbers that do not come from flowtrain's rng."
        )


def _lacks_tuples(checkpoint: Checkpoint, name: str) -> bool:
    return bool(checkpoint.contents["format"] < 3 and re.search(r"/\d+(/|$)", name))


def data_changes(before: Mapping[str, Any], now: Mapping[str, Any]) -> str:
    """How the training data differs between two experiments, or an empty string."""
    known = before["data"] is not None
    return "; ".join(identity.differences(before["data"], now["data"])) if known else ""


def load_state(checkpoint: Checkpoint, learner: Learner) -> None:
    learner.load({"": np.int32(checkpoint.contents["step"])}, "step")
    for part in STATE_PARTS:
        tree, saved = learner.stored(part), checkpoint.specs(part)
        if arrays := {name: array for name, array in named(tree).items() if name in saved}:
            shardings = {name: array.sharding for name, array in arrays.items()}
            for array in arrays.values():
                array.delete()  # or the devices would need room for both
            loaded = with_named(tree, checkpoint.read(part, shardings))
            learner.state = learner.state._replace(**{part: loaded})
        elif part == "average":
            learner.load(named(learner.without_constants("params")), "average")
