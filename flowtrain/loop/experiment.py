"""What determines a run's result, and how that differs from what a checkpoint recorded."""

import contextlib
import hashlib
import itertools
import re
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from .._util.log import logger
from .._util.trees import Difference, diff, named, same_type
from ..checkpoint.checkpoint import Checkpoint
from ..checkpoint.formats.format5 import Experiment, was_per_device
from ..dataflow import identity
from ..dataflow.reader import Reader
from ..learner.learner import Learner, Settings
from ..model.inputs import numeric_part
from ..model.state import Batch
from ..parallel import processes
from ..step.optimizers import hyperparams

_MUST_STAY = {"seed": "seed", "batch_size": "batch size", "frozen": "list of frozen parameters"}
_MUST_FIT = {
    "params": "model",
    "model_state": "model",
    "opt_state": "optimizer",
    "extra": "model's extra state",
}
_REPORTED = ("devices", "precision", "accumulate", "ema_decay", "freeze_batch_norm")


def describe_experiment(settings: Settings, learner: Learner, reader: Reader) -> Experiment:
    """Call it before anything is restored or set, so that it has the initial values.

    Its `data` is left for `describe_data`, which only a run with checkpoints needs.
    """
    found, held = hyperparams.find(learner.state.opt_state), settings.freeze_batch_norm
    held = [held] if isinstance(held, str) else held
    return Experiment(
        seed=learner.trainable.seed,
        batch_size=learner.batch_size,
        frozen=sorted(learner.trainable.treatment.untrained),
        freeze_batch_norm=held if isinstance(held, bool) else [*held],
        devices=str(learner.layout),
        per_device=learner.layout.per_device and learner.layout.slices > 1,
        precision=settings.precision,
        accumulate=settings.accumulate,
        ema_decay=settings.ema_decay and float(settings.ema_decay),
        dense=reader.is_dense,
        hyperparams={name: float(h.value) for name, h in found.items() if not h.scheduled},
        data=None,
        callbacks={},
    )


def describe_data(dataflow: Any, reader: Reader, learner: Learner) -> dict[str, Any]:
    """The sources' fingerprint, and a digest of what the stages make of them in this process."""
    share = "/".join(map(str, learner.layout.share[:2]))
    sources = identity.fingerprint(dataflow)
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
    for part, what in _MUST_FIT.items():
        for difference in diff(
            checkpoint.shapes(part), named(getattr(learner.state, part)), same_type
        ):
            if not _is_of_older_release(checkpoint, learner, part, difference):
                name, was, it_is = difference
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


def _is_of_older_release(
    checkpoint: Checkpoint, learner: Learner, part: str, difference: Difference
) -> bool:
    """True for what earlier releases stored in another way, and a resume can do with."""
    name, was, it_is = difference
    if part == "params" and name in learner.trainable.treatment.untrained:
        # Format 1 widened frozen parameters to float32 too. They are loaded as they are.
        is_widened = was == "float32" + it_is[it_is.index("[") :]
        return is_widened or name in _script_constants(checkpoint, learner)
    # Before format 3, a Linen variable that holds a tuple was not kept.
    is_in_tuple = part == "model_state" and re.search(r"/\d+(/|$)", name)
    if is_in_tuple and was == "absent" and checkpoint.contents["format"] < 3:
        logger.warning("The checkpoint has no %s, which starts afresh.", name)
        return True
    return False


def data_changes(before: Mapping[str, Any], now: Mapping[str, Any]) -> str:
    """How the training data differs between two experiments, or an empty string."""
    known = before["data"] is not None
    return "; ".join(identity.differences(before["data"], now["data"])) if known else ""
