"""The callbacks' state, which belongs to the run: saving it, loading it and lending callbacks."""

import contextlib
import copy
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import jax
import numpy as np

from ..._util.classes import describes, overrides
from ..._util.log import logger
from ..._util.text import without_number
from ...checkpoint.formats import format6, values
from ...checkpoint.formats.format6 import SavedRun
from .attributes import Attributes, assign, marks_of, rewind
from .callback import Callback
from .callback_api import TrainerHandle

_INITIAL, _IS_TRAINING = "_initial_state", "_is_training"


def has_state(callback: Callback) -> bool:
    return overrides(callback, "state_dict", Callback)


def _is_per_run(callback: Callback) -> bool:
    return callback.state_per_run and describes(callback, "state_per_run", "state_dict")


def is_taken(callback: Callback, by_another_than: object) -> bool:
    """True if another trainer is training with it."""
    return _IS_TRAINING in vars(callback) and getattr(callback, "trainer", None) not in (
        None,
        by_another_than,
    )


class CallbackStates:
    """Owns the state of a run's callbacks, each under its key.

    Another trainer may use a callback between two launches. So the states that are `state_per_run`
    are kept here meanwhile, and the callbacks get them back when they are attached again.
    """

    def __init__(self, callbacks: Mapping[str, Callback]) -> None:
        self._callbacks = callbacks
        self._kept: dict[str, Any] = {}
        self._classes: dict[str, Any] | None = None  # the custom ones in the first saved states
        self._attributes = {key: Attributes(callback) for key, callback in callbacks.items()}
        self._stateless = [key for key, callback in callbacks.items() if not has_state(callback)]

    def attach(self, trainer: TrainerHandle) -> None:
        for key, callback in self._callbacks.items():
            if getattr(callback, "trainer", None) is trainer:
                continue
            if is_taken(callback, trainer):
                raise RuntimeError(
                    f"Another trainer is training with this {callback.state_key}. Make a new one."
                )
            if _is_per_run(callback) and _INITIAL in vars(callback):
                callback.load_state_dict(
                    copy.deepcopy(self._kept.get(key, vars(callback)[_INITIAL]))
                )
            elif _is_per_run(callback):
                vars(callback)[_INITIAL] = copy.deepcopy(callback.state_dict())
            callback.trainer = trainer

    def detach(self, staying: Iterable[Callback]) -> None:
        """Lets the callbacks go. Those that stay for the next run are as this one found them."""
        again = {id(callback) for callback in staying}
        for callback in self._callbacks.values():
            vars(callback).pop("trainer", None)
            if id(callback) in again:
                rewind(callback)

    def keep(self) -> None:
        """Call it whenever the trainer has finished with its callbacks for now."""
        per_run = {key: one for key, one in self._callbacks.items() if _is_per_run(one)}
        self._kept = {key: copy.deepcopy(one.state_dict()) for key, one in per_run.items()}

    @contextlib.contextmanager
    def training(self) -> Iterator[None]:
        """In this context, no other trainer may take the callbacks."""
        for callback in self._callbacks.values():
            vars(callback)[_IS_TRAINING] = True
        try:
            yield
        finally:
            self.watch_attributes(False)
            for callback in self._callbacks.values():
                del vars(callback)[_IS_TRAINING]

    def reset_by_before_train(self) -> dict[str, Callback]:
        """The callbacks that may set their starting values there, and so overwrite their state."""
        return {
            k: one for k, one in self._callbacks.items() if has_state(one) and not _is_per_run(one)
        }

    @contextlib.contextmanager
    def outlasting_before_train(self) -> Iterator[None]:
        """Gives the callbacks back what they have at the start of this context."""
        resetting = self.reset_by_before_train()
        states = {key: copy.deepcopy(one.state_dict()) for key, one in resetting.items()}
        changed = {key: copy.deepcopy(self._attributes[key].changed()) for key in self._stateless}
        yield
        for key, state in states.items():
            resetting[key].load_state_dict(state)
        for key, attributes in changed.items():
            self._attributes[key].restore(attributes)

    def watch_attributes(self, is_on: bool) -> None:
        """It is on from after `before_train` until the last step has been saved."""
        for attributes in self._attributes.values():
            attributes.watch(is_on)

    def before_hook(self, keys: Iterable[str], with_copies: bool) -> None:
        for key in keys:
            self._attributes[key].before_hook(with_copies)

    def undo_hook(self, key: str) -> bool:
        """Gives a callback its attributes from `before_hook`. Returns whether that is exact."""
        return self._attributes[key].undo_hook()

    def encode(self) -> tuple[dict[str, Any], dict[str, Any], dict[str, Any]]:
        """Returns the `callbacks`, `attributes` and `arrays` of a `SavedRun`."""
        states = {key: callback.state_dict() for key, callback in self._callbacks.items()}
        classes: dict[str, Any] = {}
        callbacks, arrays = format6.encode_callbacks(states, classes)
        self._warn_of_new_classes(classes)
        found: dict[str, Any] = {}
        attributes = {
            key: {
                "settings": self._attributes[key].settings,
                "values": values.encode(
                    self._attributes[key].save(), found, f"{format6.RUN}/attributes/{key}"
                ),
            }
            for key in self._stateless
        }
        # They may be thousands of scalars, or be in one process alone, and Orbax suits neither.
        return callbacks, attributes, arrays | {name: _on_host(x) for name, x in found.items()}

    def load_attributes(self, saved: SavedRun, keys: Iterable[str]) -> None:
        sources = self._sources(saved.attributes)
        for key in sources.keys() & keys:
            data, like = saved.attributes[sources[key]]["values"], vars(self._callbacks[key])
            self._attributes[key].restore(values.decode(data, saved.arrays, like))

    def _sources(self, saved: Mapping[str, Any]) -> dict[str, str]:
        """Each callback's saved key. Those of one class go by their settings, and then in turn."""
        found: dict[str, str] = {}
        for by_settings in (True, False):
            for key in self._stateless:
                fitting = (
                    old
                    for old in saved
                    if without_number(old) == without_number(key) and old not in found.values()
                    if not by_settings or saved[old]["settings"] == self._attributes[key].settings
                )
                if key not in found and (source := next(fitting, None)):
                    found[key] = source
        return found

    def _warn_of_new_classes(self, classes: dict[str, Any]) -> None:
        """A resume rebuilds objects on the pattern of those that the callbacks start with."""
        if self._classes is None:
            self._classes = classes
        for where, kind in classes.items():
            first = self._classes.get(where, object)
            if first is not None and not (type(first) is type(kind) and first == kind):
                self._classes[where] = None  # once is enough
                logger.warning(
                    "A resume could not rebuild the %.80s at %s, which the callback did not have "
                    "at the start. Keep it in plain dicts, lists and arrays, or create it in "
                    "__init__.",
                    kind,
                    where,
                )

    def load(self, saved: SavedRun, keys: Iterable[str], is_last_chance: bool) -> None:
        """A state whose classes only `before_train` creates has to wait for the last chance."""
        for key in keys:
            callback, data = self._callbacks[key], saved.callbacks.get(key)
            if data is None or not has_state(callback):
                continue
            try:
                like = callback.state_dict() if values.has_custom_tree(data) else None
                state = values.decode(data, saved.arrays, like)
            except (AttributeError, values.NothingLike):
                if is_last_chance or _is_per_run(callback):
                    raise
            else:
                callback.load_state_dict(state)


def _on_host(array: Any) -> Any:
    if not isinstance(array, jax.Array) or jax.numpy.issubdtype(array.dtype, jax.dtypes.prng_key):
        return array
    return np.asarray(array) if array.is_fully_addressable or array.is_fully_replicated else array


@contextlib.contextmanager
def lent(callback: Callback) -> Iterator[None]:
    """Frees a callback for a replay, as its run found it, and then gives it back as it was."""
    owner = vars(callback).pop("trainer", None)
    must_restore = owner is not None or _is_per_run(callback)
    state = copy.deepcopy(callback.state_dict()) if must_restore else None
    attributes = copy.deepcopy({name: vars(callback)[name] for name in marks_of(callback)})
    try:
        rewind(callback)
        yield
    finally:
        vars(callback).pop("trainer", None)
        if owner is not None:
            callback.trainer = owner
        assign(callback, attributes)
        if must_restore:
            callback.load_state_dict(state)
