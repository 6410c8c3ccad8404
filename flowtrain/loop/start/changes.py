"""Which changes of the experiment a resume refuses. `comparison.py` finds and words them."""

import contextlib
import itertools
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

from ..._util.log import logger
from ..._util.trees import Difference, diff, named, same_type
from ...checkpoint.checkpoint import Checkpoint
from ...checkpoint.formats.format6 import Data, Experiment, was_per_device
from ...dataflow.iterables import reader_for
from ...dataflow.reader import Reader
from ...learner.learner import Learner
from ...parallel import processes
from ...rundir.record.comparison import (
    CODE,
    DATA,
    SETTINGS,
    UNKNOWN,
    compare,
    other_fields,
    upgrades,
    was_and_is,
)
from ..experiment import experiment_facts, field_digests
from ..run import Run

_MUST_STAY = "batch_size", "frozen"
_MUST_FIT = {
    "params": "model",
    "model_state": "model",
    "opt_state": "optimizer",
    "extra": "model's extra state",
}
_HARMLESS = "devices", "precision", "accumulate"
_REREADS = 30
_START_ANEW = (
    "To begin a new run from here, give it another log_dir and session_init=Branch(<this run's "
    "folder>). To start afresh, use another log_dir, or resume=False."
)


class ChangedExperiment(ValueError):
    """A checkpoint is of another experiment than the config is.

    Attributes:
        changes: What differs, in phrases.
    """

    def __init__(self, checkpoint: Checkpoint, changes: list[str], can_go_on: bool = True) -> None:
        anyway = 'To go on with the change, pass resume="anyway" (flowtrain run --resume-anyway).'
        if not can_go_on:
            anyway = 'Its state does not fit, so not even resume="anyway" can go on with it.'
        super().__init__(
            f"Cannot resume from {checkpoint.path}, which is of another experiment: "
            f"{'; '.join(changes)}. {anyway} {_START_ANEW}"
        )
        self.changes = changes


class Changes(NamedTuple):
    """The changes that give another result, in phrases, and the validations that they touch."""

    phrases: list[str]
    validations: list[str]  # by their callbacks' keys


def changes_since(before: Experiment, run: Run) -> Changes:
    """Also logs the harmless changes, and what cannot be compared. All processes must call it."""
    now = run.experiment

    def is_repeatable(key: str | None) -> bool:
        """Another first batch proves a change only if the dataflow gives the same one each time."""
        ds = run.config.dataflow if key is None else run.hooks.callbacks[key].validates_on
        data: Any = now["data"] if key is None else now["validation"][key]
        if upgrades(before["packages"], now["packages"]):
            return False
        for _ in range(_REREADS):
            first = reader_for(ds, now["seed"], run.learner.layout.share).first_batch(key is None)
            if field_digests([first]) != data["fields"]:
                logger.info(
                    "The dataflow draws its own random numbers, so its batches are not compared."
                )
                return False
        return True

    found = Changes([], [])
    changes = compare(experiment_facts(before), experiment_facts(now), is_repeatable)
    for topic, name, phrase in changes:
        if topic == DATA and name:
            found.validations.append(name)
        if topic in (DATA, CODE) or (topic == SETTINGS and name not in _HARMLESS + _MUST_STAY):
            found.phrases.append(phrase)
        elif name in _HARMLESS:
            logger.info("The run goes on, and %s.", phrase)
        elif (topic, name) == (UNKNOWN, "update"):
            logger.info("In this launch, %s. It is recorded afresh.", phrase)
    _log_per_device(before, now)
    return Changes(*processes.gather(list(found))[0])


def _log_per_device(before: Experiment, now: Experiment) -> None:
    if was_per_device(before) and not now["per_device"]:
        logger.warning(
            "Until now each device ran the model on its slice of the batch, and from here on the "
            "model sees the whole batch. That changes BatchNorm, dropout and any loss that "
            "compares examples. To go on as before, pass per_device=True to SyncMultiDeviceTrainer."
        )
    elif now["per_device"] and not was_per_device(before):
        logger.info("The run goes on with per_device=True, which it did not have.")


def begins_alike(before: Data | None, now: Data | None, reader: Reader) -> bool | None:
    """Whether two dataflows begin with the same examples, or None if that is unknown."""
    if not (before and now and before["fields"].keys() & now["fields"].keys()):
        return None
    size, fields = before["size"], now["fields"]
    if before["share"] != now["share"] or (size != now["size"] and not processes.is_alone()):
        return None
    if size != now["size"]:
        with contextlib.closing(reader), contextlib.closing(reader.training_batches()) as batches:
            first = [batch for batch, _ in itertools.islice(batches, -(-size // now["size"]))]
        fields = field_digests(first, size)
    return not other_fields(before, fields)


def check_settings(checkpoint: Checkpoint, before: Any, run: Run) -> None:
    """Refuses the changes of the config that a run cannot survive."""
    constants = _script_constants(checkpoint, run.learner)
    now = {**run.settings, "frozen": sorted(set(run.settings["frozen"]) - constants)}
    if not run.reader.is_repeatable:  # its first batch may have another size in each launch
        now["batch_size"] = before["batch_size"]
    for topic, name, phrase in compare(experiment_facts(before), experiment_facts(now)):
        if topic == SETTINGS and name in _MUST_STAY:
            raise ChangedExperiment(checkpoint, [phrase], can_go_on=False)


def check_state(checkpoint: Checkpoint, learner: Learner) -> None:
    """Refuses a state that no longer fits."""
    for part in _MUST_FIT:
        wanted = named(getattr(learner.state, part))
        for difference in diff(checkpoint.shapes(part), wanted, same_type):
            if not _is_of_older_release(checkpoint, learner, part, difference):
                raise ChangedExperiment(checkpoint, [_phrase(part, difference)], can_go_on=False)


def state_changes(before: Checkpoint, now: Checkpoint) -> Iterator[str]:
    """For each part of the state, the first array that `check_state` would refuse."""
    for part in _MUST_FIT:
        for difference in diff(before.shapes(part), now.shapes(part), same_type)[:1]:
            yield _phrase(part, difference)


def _phrase(part: str, difference: Difference) -> str:
    return f"the {_MUST_FIT[part]} has changed: {was_and_is(*difference)}"


def _script_constants(checkpoint: Checkpoint, learner: Learner) -> set[str]:
    """The integer arrays that were no parameters when the checkpoint was written."""
    return set(learner.trainable.optional - checkpoint.specs("params").keys())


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
