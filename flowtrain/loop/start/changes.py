"""How an experiment differs from the one that a checkpoint recorded, and which changes matter."""

import contextlib
import itertools
import re
from collections.abc import Callable, Iterator
from functools import cache, partial
from typing import Any, NamedTuple

from ..._util.log import logger
from ..._util.text import some
from ..._util.trees import Difference, diff, named, same_type
from ...checkpoint.checkpoint import Checkpoint
from ...checkpoint.formats.format6 import Data, Experiment, was_per_device
from ...dataflow import identity
from ...dataflow.iterables import reader_for
from ...dataflow.reader import Reader
from ...learner.learner import Learner
from ...parallel import processes
from ..experiment import field_digests, upgrades_since
from ..hooks.callback import without_number
from ..run import Run

_MUST_STAY = {"batch_size": "batch size", "frozen": "list of frozen parameters"}
_MUST_FIT = {
    "params": "model",
    "model_state": "model",
    "opt_state": "optimizer",
    "extra": "model's extra state",
}
_SETTINGS = "seed", "ema_decay", "freeze_batch_norm"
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
    now, upgrades = run.experiment, upgrades_since(before)
    _log_harmless(before, now)
    found = list(_settings(before, now))
    if why := _why_incomparable(before, now, upgrades):
        logger.info("The training step cannot be compared, since %s. It is recorded afresh.", why)
    elif not found:
        found += _update(before, now)
    with_stages = not upgrades and before["seed"] == now["seed"]

    def change(old: Data | None, new: Data | None, ds: Any, training: bool) -> str:
        def first_batch() -> Any:
            return reader_for(ds, now["seed"], run.learner.layout.share).first_batch(training)

        return source_changes(old, new) or (_stages(old, new, first_batch) if with_stages else "")

    if how := change(before["data"], now["data"], run.config.dataflow, training=True):
        found.append(f"the training data has changed ({how})")

    def validation_change(old: str, new: str) -> str:
        ds = run.hooks.callbacks[new].validates_on
        return change(before["validation"][old], now["validation"][new], ds, training=False)

    replaced = _replaced([*before["validation"]], [*now["validation"]], cache(validation_change))
    found += [f"the validation data of {key} has changed ({how})" for key, how in replaced.items()]
    return Changes(*processes.gather([found, list(replaced)])[0])


def _replaced(
    olds: list[str], news: list[str], change: Callable[[str, str], str]
) -> dict[str, str]:
    """A validation set may be added, removed or renamed, but none may take another's place.

    Returns how each of those that do differs, by its callback's key.
    """

    def have_one_name(old: str, new: str) -> bool:
        return without_number(old) == without_number(new)

    def pair_off(may_pair: Callable[[str, str], bool]) -> None:
        for old, new in itertools.product(olds, news):
            if old in olds and new in news and may_pair(old, new) and not change(old, new):
                olds.remove(old)
                news.remove(new)

    pair_off(have_one_name)
    # A name that stays is compared with itself alone, so that two sets cannot swap places.
    pair_off(lambda old, _: not any(have_one_name(old, new) for new in news))
    nearest = {new: max(olds, key=partial(have_one_name, new)) for new in news if olds}
    return {new: how for new, old in nearest.items() if (how := change(old, new))}


def _log_harmless(before: Any, now: Any) -> None:
    for key in _HARMLESS:
        if before[key] != now[key]:
            logger.info("The run goes on with %s: %s, not %s.", key, now[key], before[key])
    if was_per_device(before) and not now["per_device"]:
        logger.warning(
            "Until now each device ran the model on its slice of the batch, and from here on the "
            "model sees the whole batch. That changes BatchNorm, dropout and any loss that "
            "compares examples. To go on as before, pass per_device=True to SyncMultiDeviceTrainer."
        )
    elif now["per_device"] and not was_per_device(before):
        logger.info("The run goes on with per_device=True, which it did not have.")


def _settings(before: Any, now: Any) -> Iterator[str]:
    for key in _SETTINGS:
        if before[key] != now[key]:
            yield f"{key} was {before[key]} and is now {now[key]}"
    for name, new in now["hyperparams"].items():
        if (old := before["hyperparams"].get(name, new)) != new:
            yield f"the initial {name} was {old:g} and is now {new:g}"


def _why_incomparable(before: Experiment, now: Experiment, upgrades: list[str]) -> str:
    if before["update"] is None or now["update"] is None:
        return "the checkpoint is from an earlier version of flowtrain"
    if upgrades:
        return f"the version of {some(upgrades, 4)} has changed"
    if before["update"]["only_for"] != now["update"]["only_for"]:
        return "it cannot be traced apart from its devices and settings, which have changed"
    return ""


def _update(before: Any, now: Any) -> list[str]:
    old, new = before["update"], now["update"]
    if old["plain"] == new["plain"]:
        return []
    details = [
        f"it {verb} {some(names, 6)}"
        for verb, one, other in (("now has", new, old), ("no longer has", old, new))
        if (names := [name for name in one["ingredients"] if name not in other["ingredients"]])
    ]
    how = f" ({', and '.join(details)})" if details else ""
    return [f"the model, the loss or the optimizer computes something else{how}"]


def source_changes(before: Data | None, now: Data | None) -> str:
    """How the sources of two dataflows differ, or an empty string."""
    return "; ".join(identity.differences(before, now)) if before and now else ""


def _stages(before: Data | None, now: Data | None, first_batch: Callable[[], Any]) -> str:
    """Another first batch proves a change only if the dataflow gives the same one each time."""
    if not (before and now) or (before["share"], before["size"]) != (now["share"], now["size"]):
        return ""
    if not (fields := _other_fields(before, now["fields"])):
        return ""
    if any(field_digests([first_batch()]) != now["fields"] for _ in range(_REREADS)):
        logger.info("The dataflow draws its own random numbers, so its batches are not compared.")
        return ""
    return f"its first batch has other values in {some([x or 'its array' for x in fields], 4)}"


def _other_fields(before: Data, fields: dict[str, str]) -> list[str]:
    return [name for name, found in fields.items() if before["fields"].get(name, found) != found]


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
    return not _other_fields(before, fields)


def check_settings(checkpoint: Checkpoint, before: Any, run: Run) -> None:
    """Refuses the changes of the config that a run cannot survive."""
    constants = _script_constants(checkpoint, run.learner)
    now = {**run.settings, "frozen": sorted(set(run.settings["frozen"]) - constants)}
    if not run.reader.is_repeatable:  # its first batch may have another size in each launch
        now["batch_size"] = before["batch_size"]
    for key, what in _MUST_STAY.items():
        if before[key] != now[key]:
            change = f"the {what} was {before[key]} and is now {now[key]}"
            raise ChangedExperiment(checkpoint, [change], can_go_on=False)


def check_state(checkpoint: Checkpoint, learner: Learner) -> None:
    """Refuses a state that no longer fits."""
    for part, what in _MUST_FIT.items():
        wanted = named(getattr(learner.state, part))
        for difference in diff(checkpoint.shapes(part), wanted, same_type):
            if not _is_of_older_release(checkpoint, learner, part, difference):
                name, was, it_is = difference
                change = f"the {what} has changed: {name} was {was} and is {it_is}"
                raise ChangedExperiment(checkpoint, [change], can_go_on=False)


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
