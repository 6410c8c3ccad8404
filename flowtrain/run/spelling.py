"""Catching a callback whose hook would never be called."""

import difflib
import inspect
from collections.abc import Iterator
from types import CodeType
from typing import Any

from .callback import PHASES, Callback, Monitor, overrides

_HOOKS = {
    name: method
    for base in (Callback, Monitor)
    for name, method in vars(base).items()
    if inspect.isfunction(method) and not name.startswith("_")
}
# What Tensorpack, Keras and Lightning call them.
_FOREIGN = {
    "before_train": "setup_graph on_train_begin on_train_start on_fit_start",
    "before_epoch": "on_epoch_begin on_epoch_start on_train_epoch_start",
    "trigger_step": "before_run after_run before_step after_step on_batch_end on_train_batch_end",
    "trigger_epoch": "on_epoch_end on_train_epoch_end",
    "after_train": "on_train_end on_fit_end",
    "on_error": "on_exception",
}
_MEANT = {foreign: hook for hook, names in _FOREIGN.items() for foreign in names.split()}


def check_callback(callback: Any) -> None:
    if not isinstance(callback, Callback):
        fix = "Add () to make one." if isinstance(callback, type) else "Subclass Callback."
        if hasattr(callback, "result"):
            fix = "An inferencer goes inside InferenceRunner(ds, [...])."
        raise TypeError(f"Expected an instance of a Callback, but got {callback!r:.80}. {fix}")
    name = type(callback).__name__
    if callback.phase not in PHASES:
        raise ValueError(f"{name}.phase is {callback.phase!r}; it must be one of {PHASES}.")
    if overrides(callback, "state_dict") != overrides(callback, "load_state_dict"):
        raise TypeError(f"{name} must define both state_dict and load_state_dict, or neither.")
    _check_names(type(callback))
    for hook, method in _HOOKS.items():
        parameters = list(inspect.signature(method).parameters)
        try:
            if hasattr(callback, hook):
                inspect.signature(getattr(callback, hook)).bind(*parameters[1:])
        except TypeError:
            raise TypeError(
                f"{name}.{hook} takes the wrong arguments. "
                f"Write: def {hook}({', '.join(parameters)})"
            ) from None


def _check_names(kind: type) -> None:
    """A method with a name close to a hook's is a mistake, unless the class itself calls it."""
    methods = [
        (name, value)
        for base in kind.__mro__
        if not base.__module__.startswith("flowtrain.")
        for name, value in vars(base).items()
        if inspect.isfunction(value) and name not in ("__init_subclass__", "__annotate_func__")
    ]
    used = {name for _, method in methods for name in _names(method.__code__)}
    for name, _ in methods:
        if name not in _HOOKS and name not in used and not name.startswith("__"):
            plain = name.strip("_").lower()
            close = difflib.get_close_matches(plain, _HOOKS, n=1, cutoff=0.84)
            if hook := _MEANT.get(plain) or next(iter(close), None):
                raise TypeError(
                    f"{kind.__name__}.{name} is not a hook, so it would never run. "
                    f"Rename it to {hook}. The hooks are: {', '.join(_HOOKS)}."
                )


def _names(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _names(constant)
