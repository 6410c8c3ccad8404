"""Telling apart callbacks that share a `state_key`, so that each gets its own state back."""

import hashlib
import inspect
import re
from collections import defaultdict
from collections.abc import Iterable, Mapping
from pathlib import PurePath
from typing import Any

from .._util.log import logger
from .callback import Callback


def settings_digest(callback: Callback) -> str:
    """Sums up a callback's plain attributes, as they were when a trainer first saw it."""
    attributes = vars(callback)
    if "_settings_digest" not in attributes:
        # It is short, so that it says nothing of a secret among them.
        digest = hashlib.sha256(ascii(_plain(callback, 8)).encode()).hexdigest()[:8]
        attributes["_settings_digest"] = digest
    return str(attributes["_settings_digest"])


def _settings(callback: Callback) -> dict[str, Any]:
    added = "trainer", "state_key", "_settings_digest"
    return {name: value for name, value in vars(callback).items() if name not in added}


def _plain(value: Any, depth: int) -> Any:
    """Reduces a value to builtins that are the same in every launch."""
    if isinstance(value, str | bytes | int | float | PurePath | None):
        return value
    if isinstance(value, Callback) and depth:
        return _plain(_settings(value), depth - 1)
    if isinstance(value, list | tuple | dict) and depth:
        items = value.items() if isinstance(value, dict) else value
        return [_plain(item, depth - 1) for item, _ in zip(items, range(100), strict=False)]
    return value.__name__ if inspect.isfunction(value) else type(value).__name__


def _families(keys: Iterable[str]) -> dict[str, list[str]]:
    families = defaultdict(list)
    for key in keys:
        families[re.sub(r"#\d+", "", key)].append(key)
    return families


def saved_keys(
    saved: Mapping[str, str], present: Mapping[str, str], states: Mapping[str, Any]
) -> dict[str, str]:
    """Maps each present callback's key to the key of its state in a checkpoint, if it has one.

    `saved` and `present` give each key's `settings_digest`. Callbacks with one `state_key` are
    matched by their settings, and where those do not decide, by their order.
    """
    found, before = {}, _families(states)
    for family, keys in _families(present).items():
        old, new = before[family], list(keys)
        was, it_is = {saved.get(key) for key in old}, {present[key] for key in keys}
        is_edited = bool(was - it_is and it_is - was)  # then one may have the other's old settings
        for key in () if is_edited else keys:
            same = [other for other in old if saved.get(other) == present[key]]
            if len(same) == 1 and [present[other] for other in keys].count(present[key]) == 1:
                found[key] = same[0]
                old.remove(same[0])
                new.remove(key)
        found |= zip(new, old, strict=False)
        has_state = any(states[key] is not None for key in old)
        if saved and new and has_state and max(len(old), len(new)) > 1:
            logger.warning(
                "The settings of the %s callbacks do not tell which is which, so they take the "
                "saved states in the list's order. If that may change, give each its own "
                "state_key.",
                family,
            )
    return found
