"""Argument checks whose errors name the cause and the fix."""

import difflib
import importlib
import numbers
import os
from collections.abc import Iterable
from typing import Any


def whole_number(name: str, value: Any, minimum: int = 1) -> int:
    """Returns `value` as an int, if it is one and at least `minimum`."""
    if isinstance(value, bool) or not isinstance(value, numbers.Integral):
        raise TypeError(f"{name} must be a whole number, but it is {value!r}.")
    if int(value) < minimum:
        raise ValueError(f"{name} must be at least {minimum}, but it is {value}.")
    return int(value)


def function(name: str, value: Any) -> None:
    if not callable(value):
        raise TypeError(
            f"{name} must be a function, but it is a {type(value).__name__}. "
            "Pass the function itself, without calling it."
        )


def choices(name: object, valid: Iterable[object]) -> str:
    """The end of an error about an unknown name: the nearest valid one, then all of them."""
    names = sorted(map(str, valid))
    nearest = difflib.get_close_matches(str(name), names, n=1)
    guess = f"Did you mean {nearest[0]!r}? " if nearest else ""
    return f"{guess}The valid names are: {', '.join(names) or '(none)'}."


def usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def optional_import(module: str, extra: str) -> Any:
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise ImportError(
            f"This needs {module}, which comes with flowtrain's {extra!r} extra. "
            f"In flowtrain's folder, run: pip install '.[{extra}]'"
        ) from error


class Refusal(ValueError):
    """A tool or a command cannot do what was asked. A command shows it without a traceback."""


def check_seed(seed: Any) -> int:
    if (number := whole_number("seed", seed, minimum=0)) >= 2**32:
        raise ValueError(f"seed must be below 2**32, but it is {seed}.")
    return number
