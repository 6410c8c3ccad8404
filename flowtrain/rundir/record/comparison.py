"""How one experiment differs from another: the one comparison, and its words.

A resume, a new launch, a replay and `flowtrain diff` all use it. They differ in what they know of
the two sides, and in which changes matter to them.
"""

import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cache, partial
from pathlib import PurePath
from typing import Any, NamedTuple

import numpy as np

from ..._util.text import some, without_number
from ...dataflow import identity
from .secrets import WITHHELD, is_secret

TOPICS = SETTINGS, CODE, DATA, PACKAGES, DEVICES = "Settings", "Code", "Data", "Packages", "Devices"
UNKNOWN = "Unknown"

_ABSENT, _TOO_OLD = "absent", "a checkpoint is from an earlier version of flowtrain"
_NONE_UNLESS_RECORDED = dict.fromkeys(("max_epoch", "max_steps", "ema_decay"))
_CONFIG = "seed", "batch_size", "ema_decay", "freeze_batch_norm", "precision", "accumulate"
_IN_THE_STEP = "seed", "ema_decay", "freeze_batch_norm", "frozen"
_LABELS = {"batch_size": "the batch size", "devices": "the device layout"}

Facts = Mapping[str, Any]
"""What is known of one side, as `facts_of` arranges it. What either side lacks is not compared."""


class Change(NamedTuple):
    """One difference or, under the topic `UNKNOWN`, one thing that cannot be compared.

    `name` is that of the setting, the package or the validation's callback.
    """

    topic: str
    name: str
    phrase: str


def facts_of(launch: Facts | None = None, experiment: Facts | None = None) -> dict[str, Any]:
    """Takes an entry of run.json and a checkpoint's `Experiment`. The second is more exact."""
    found: dict[str, Any] = {"config": {}, "packages": {}}
    if launch is not None:
        values = _NONE_UNLESS_RECORDED | launch["config"]
        config = {x: values.pop(x) for x in (*_CONFIG, *_NONE_UNLESS_RECORDED) if x in values}
        found |= {**launch, "config": config | launch.get("options", {}), "hyperparams": values}
    if experiment is not None:
        found |= {
            **experiment,
            "config": found["config"] | {name: experiment[name] for name in _CONFIG},
            "packages": found["packages"] | experiment["packages"],
            # As a float32, 0.1 is shown as that, and not as 0.10000000149.
            "hyperparams": {n: np.float32(x) for n, x in experiment["hyperparams"].items()},
        }
    return found


def compare(
    before: Facts, now: Facts, is_repeatable: Callable[[str | None], bool] = lambda key: True
) -> list[Change]:
    """All that has changed.

    Another first batch counts only if `is_repeatable`, which is given the key of a validation's
    callback, or None for the training data.
    """
    return [
        *_settings(before, now),
        *_code(before, now),
        *_update(before, now),
        *_data(before, now, is_repeatable),
        *_packages(before["packages"], now["packages"]),
        *(
            Change(DEVICES, name, was_and_is(_LABELS.get(name, name), before[name], now[name]))
            for name in ("devices", "per_device")
            if _differs(name, before, now)
        ),
    ]


def was_and_is(what: str, old: Any, new: Any) -> str:
    old, new = (text if text.strip() else f'"{text}"' for text in (str(old), str(new)))
    return f"{what} was {old} and is now {new}"


def not_compared(what: str, why: str, name: str = "") -> Change:
    return Change(UNKNOWN, name, f"{what} cannot be compared, since {why}")


def _differs(name: str, before: Facts, now: Facts) -> bool:
    return name in before and name in now and before[name] != now[name]


def _gained_and_lost(old: Sequence[str], new: Sequence[str]) -> str:
    details = [
        f"it {verb} {some(names, 6)}"
        for verb, one, other in (("now has", new, set(old)), ("no longer has", old, set(new)))
        if (names := [name for name in one if name not in other])
    ]
    return f" ({', and '.join(details)})" if details else ""


def _settings(before: Facts, now: Facts) -> Iterator[Change]:
    if "settings" in before and "settings" in now:
        yield from _given_settings(before, now)
    for part, prefix in (("config", ""), ("hyperparams", "the initial ")):
        old, new = before.get(part, {}), now.get(part, {})
        for name in new:
            if _differs(name, old, new):
                label = _LABELS.get(prefix + name, prefix + name)
                yield Change(SETTINGS, prefix + name, was_and_is(label, old[name], new[name]))
    for name, what in (("frozen", "frozen parameters"), ("callbacks", "callbacks")):
        if name in before and name in now and (how := _gained_and_lost(before[name], now[name])):
            yield Change(SETTINGS, name, f"the list of {what} has changed{how}")
    # Each has several names, such as a relative path and an absolute one.
    old, new = (side.get("session_inits") or [None] for side in (before, now))
    if _differs("session_inits", before, now) and set(old).isdisjoint(new):
        yield Change(SETTINGS, "session_init", was_and_is("session_init", old[0], new[0]))


def _given_settings(before: Facts, now: Facts) -> Iterator[Change]:
    """What one side has withheld may be a secret in the other too."""
    old, new = before["settings"], now["settings"]
    names = list({**old, **new})
    has_defaults = [side["command"][:1] == ["flowtrain"] for side in (before, now)]
    if has_defaults[0] != has_defaults[1] and (alone := sorted(old.keys() ^ new.keys())):
        why = "only one was started by `flowtrain run`, which records the defaults too"
        yield not_compared(f"the setting(s) {some(alone, 6)}", why)
        names = [name for name in names if name not in alone]
    for name in names:
        values = [side[name] for side in (old, new) if name in side]
        if any(WITHHELD in str(value) or is_secret(name, value) for value in values):
            yield not_compared(f"the setting {name}", "it is withheld as a possible secret", name)
        elif len(values) == 1 or values[0] != values[1]:
            phrase = was_and_is(name, old.get(name, _ABSENT), new.get(name, _ABSENT))
            yield Change(SETTINGS, name, phrase)


def _code(before: Facts, now: Facts) -> Iterator[Change]:
    old, new = before.get("script"), now.get("script")
    if old and new and old["digest"] != new["digest"]:
        was, it_is = PurePath(old["path"]).name, PurePath(new["path"]).name
        phrase = "the script has changed" if was == it_is else was_and_is("the script", was, it_is)
        yield Change(CODE, "script", phrase)
    for name in now.get("modules", {}):
        if _differs(name, before.get("modules", {}), now["modules"]):
            yield Change(CODE, name, f"the module {name} has changed")
    old, new = before.get("git"), now.get("git")
    if old and new and old["commit"] != new["commit"]:
        yield Change(
            CODE, "git", was_and_is("the git commit", old["commit"][:10], new["commit"][:10])
        )
    elif old and new and _differs("digest", old, new):
        yield Change(CODE, "git", "the uncommitted changes are not the same")


def _packages(old: Facts, new: Facts) -> Iterator[Change]:
    """Checkpoints list none before format 6."""
    for name in sorted({*old, *new}) if old and new else ():
        if (was := old.get(name, _ABSENT)) != (it_is := new.get(name, _ABSENT)):
            yield Change(PACKAGES, name, was_and_is(name, was, it_is))


def upgrades(old: Facts, new: Facts) -> list[str]:
    """The packages that have another version now. Any of them may trace or decode differently."""
    return [name for name in new if _differs(name, old, new)]


def _update(before: Facts, now: Facts) -> Iterator[Change]:
    if "update" not in before or "update" not in now:
        return
    old, new = before["update"], now["update"]
    if old and new and (old["plain"], old["only_for"]) == (new["plain"], new["only_for"]):
        return
    if why := _why_incomparable(before, now):
        yield not_compared("the training step", why, "update")
    else:
        how = _gained_and_lost(old["ingredients"], new["ingredients"])
        phrase = f"the model, the loss or the optimizer computes something else{how}"
        yield Change(CODE, "update", phrase)


def _why_incomparable(before: Facts, now: Facts) -> str:
    old, new = before["update"], now["update"]
    if old is None or new is None:
        return _TOO_OLD
    if names := upgrades(before["packages"], now["packages"]):
        return f"the version of {some(names, 4)} has changed"
    if old["only_for"] != new["only_for"]:
        return "it cannot be traced apart from its devices and settings, which have changed"
    if names := [name for name in _IN_THE_STEP if _differs(name, before, now)]:
        return f"it depends on {some(names)}"
    if any(_differs(name, old["shapes"], new["shapes"]) for name in new["shapes"]):
        return "it depends on the batch's shape"
    return ""


def _data(
    before: Facts, now: Facts, is_repeatable: Callable[[str | None], bool]
) -> Iterator[Change]:
    if "data" not in before or "data" not in now:
        return

    def why_incomparable(old: Any, new: Any) -> str:
        """Why two dataflows' first batches say nothing of their stages."""
        if not (old and new and old["fields"] and new["fields"]):
            return "no first batch is recorded"
        if (old["share"], old["size"]) != (new["share"], new["size"]):
            return "the first batch has another size"
        return "the seed has changed" if before["seed"] != now["seed"] else ""

    def change(old: Any, new: Any, key: str | None) -> str:
        if (how := source_changes(old, new)) or why_incomparable(old, new):
            return how
        fields = other_fields(old, new["fields"])
        if not (fields and is_repeatable(key)):
            return ""
        return f"its first batch has other values in {some([x or 'its array' for x in fields], 4)}"

    if how := change(before["data"], now["data"], None):
        yield Change(DATA, "", f"the training data has changed ({how})")
    elif not (before["data"] and now["data"]):
        yield not_compared("the data", _TOO_OLD)
    elif why := why_incomparable(before["data"], now["data"]):
        yield not_compared("the preprocessing", why)

    def validation_change(old: str, new: str) -> str:
        return change(before["validation"][old], now["validation"][new], new)

    replaced = _replaced([*before["validation"]], [*now["validation"]], cache(validation_change))
    for key, how in replaced.items():
        yield Change(DATA, key, f"the validation data of {key} has changed ({how})")


def source_changes(before: Facts | None, now: Facts | None) -> str:
    """How the sources of two dataflows differ, or an empty string."""
    return "; ".join(identity.differences(before, now)) if before and now else ""


def other_fields(before: Facts, fields: Mapping[str, str]) -> list[str]:
    return [name for name in fields if _differs(name, before["fields"], fields)]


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
