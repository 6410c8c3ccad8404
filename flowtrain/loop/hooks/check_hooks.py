"""Catching mistakes in a callback, above all a misspelt hook that would never be called."""

import difflib
import inspect
from types import CodeType
from typing import Any

from ..._util.checks import whole_number
from ..._util.classes import overrides
from .callback import PHASES, Callback, Monitor, StepCallback

_BASES = (Callback, Monitor, StepCallback)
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


def _hooks(*bases: type) -> dict[str, type]:
    """Each hook's name, and the class that defines it."""
    return {
        name: base
        for base in bases
        for name, method in vars(base).items()
        if inspect.isfunction(method) and not name.startswith("_")
    }


def check_callback(callback: Any) -> None:
    if not isinstance(callback, Callback):
        fix = "Add () to make one." if isinstance(callback, type) else "Subclass Callback."
        if hasattr(callback, "result"):
            fix = "An inferencer goes inside InferenceRunner(ds, [...])."
        raise TypeError(f"Expected an instance of a Callback, but got {callback!r:.80}. {fix}")
    name = type(callback).__name__
    hooks = _hooks(*(base for base in _BASES if isinstance(callback, base)))
    defined = {hook for hook, base in hooks.items() if overrides(callback, hook, base)}
    if callback.phase not in PHASES:
        raise ValueError(f"{name}.phase is {callback.phase!r}; it must be one of {PHASES}.")
    if ("state_dict" in defined) != ("load_state_dict" in defined):
        raise TypeError(f"{name} must define both state_dict and load_state_dict, or neither.")
    if isinstance(callback, StepCallback):
        whole_number(f"{name}.every", callback.every)
    _check_names(callback, hooks, defined)
    for hook in defined:
        parameters = list(inspect.signature(getattr(hooks[hook], hook)).parameters)
        try:
            inspect.signature(getattr(callback, hook)).bind(*parameters[1:])
        except TypeError:
            raise TypeError(
                f"{name}.{hook} takes the wrong arguments. "
                f"Write: def {hook}({', '.join(parameters)})"
            ) from None


def _check_names(callback: Callback, hooks: dict[str, type], defined: set[str]) -> None:
    """A method named almost like a hook is a helper only if another method uses it."""
    kind = type(callback)
    members = [x for base in kind.__mro__ for x in vars(base).values()]
    functions = [inspect.unwrap(x) for x in members if inspect.isfunction(x)]
    used = {name for function in functions for name in _names_in(function.__code__)}
    for name in sorted({*dir(kind)} - {*hooks, *used}):
        if name.startswith("__") or not inspect.isfunction(getattr(kind, name)):
            continue
        plain = name.strip("_").lower()
        close = difflib.get_close_matches(plain, hooks, n=1, cutoff=0.84)
        if name in (others := _hooks(*_BASES)) and name not in _MEANT:
            fix = f"Subclass {others[name].__name__}."
        elif (hook := next(iter(close), None) or _MEANT.get(plain)) and hook not in defined:
            fix = f"Rename it to {hook}. The hooks are: {', '.join(hooks)}."
        else:
            continue
        raise TypeError(
            f"{kind.__name__}.{name} is not a hook, so the trainer never calls it. {fix}"
        )


def _names_in(code: CodeType) -> set[str]:
    inner = [_names_in(constant) for constant in code.co_consts if isinstance(constant, CodeType)]
    return set(code.co_names).union(*inner)
