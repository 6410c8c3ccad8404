"""Where weights come from: arrays, files, the hub, a checkpoint, or the average of several."""

import os
from collections.abc import Mapping
from functools import partial
from typing import Any, TypeGuard

import jax
import jax.numpy as jnp

from .._util.trees import named
from ..checkpoint.checkpoint import Checkpoint
from ..checkpoint.formats.format6 import BEST, EVALUATION
from ..checkpoint.store import CHECKPOINTS, Store, holds_whole_run, open_checkpoint
from ..rundir.storage.locations import AnyPath, Location, as_url, locate, path_text
from .adapters import with_scale
from .conversion import average
from .flax_files import holds_saves, is_one_save, open_saved
from .hub import HubAddress
from .lazy import Lazy, lazy_arrays
from .weight_files import INDEX, MODEL, holds_weights, is_weights_name, open_weights

EXTRA = "extra_state/"
"""Begins the names of a model's extra state among its weights. Exported files have it."""
_KEY = "@key="  # follows the name of a random key, and is followed by its kind


def split_extra(arrays: Mapping[str, Lazy]) -> tuple[dict[str, Lazy], dict[str, Lazy]]:
    """The weights proper, and the extra state by its own paths."""
    extra = {}
    for name, array in arrays.items():
        if name.startswith(EXTRA):
            path, _, kind = name.removeprefix(EXTRA).partition(_KEY)
            as_key = partial(jax.random.wrap_key_data, impl=kind)
            extra[path] = array.map(as_key, array.shape[:-1]) if kind else array
    return {name: x for name, x in arrays.items() if not name.startswith(EXTRA)}, extra


def extra_for_file(path: str, array: Any) -> tuple[str, Any]:
    """The name and the numbers that an array of the extra state is exported as."""
    if jnp.issubdtype(array.dtype, jax.dtypes.prng_key):
        return f"{EXTRA}{path}{_KEY}{jax.random.key_impl(array)}", jax.random.key_data(array)
    return EXTRA + path, array


def _is_from_flax(path: Location) -> bool:
    """True if Orbax or Flax wrote it. A folder's own checkpoints and safetensors come first."""
    if not path.is_dir():
        return is_one_save(path)
    steps = Store(path / CHECKPOINTS).checkpoints() + Store(path).checkpoints()
    if not all(is_one_save(step.path) for step in steps) or any(path.glob("*.safetensors")):
        return False
    return is_one_save(path) or holds_saves(path)


def is_checkpoint_path(path: Location) -> bool:
    """True if it is meant as a run or a checkpoint of flowtrain's, whether or not it is there."""
    if _is_from_flax(path):
        return False
    if not path.is_dir():
        return not path.is_file() and not is_weights_name(path.name)
    if Store(path / CHECKPOINTS).checkpoints() or Store(path).checkpoints():
        return True
    if Checkpoint.is_at(path):  # which goes by the name, and other tools write step-<number> too
        return (path / "arrays").is_dir() or not any((path / n).exists() for n in (MODEL, INDEX))
    return not holds_weights(path)


class Source:
    """What a user passed for weights. Nothing is read, or downloaded, until it is asked for."""

    def __init__(self, source: Any, scale_adapter: bool | None = None) -> None:
        if not isinstance(scale_adapter, bool | None):
            raise TypeError(f"scale_adapter must be True or False, but it is {scale_adapter!r}.")
        self._scale_adapter = scale_adapter
        listed = source if isinstance(source, list | tuple) else [source]
        are_paths = all(isinstance(path, str | os.PathLike) for path in listed)
        if not listed:
            raise ValueError("The list of weights is empty. Did a glob find nothing?")
        self._places = [_place(path) for path in listed] if are_paths else []
        self._tree = None if are_paths else source
        self._opened: list[Checkpoint | None] = []

    def as_text(self, folder: Location | None = None) -> str:
        """For messages and checkpoints: with absolute paths, or with paths relative to `folder`."""
        names = [_text_of(place, folder) for place in self._places]
        if not names:
            return repr("<arrays>") if folder else "<arrays>"
        return repr(names if len(names) > 1 else names[0])

    def is_whole_run(self) -> bool:
        """True if it is one checkpoint, from which a run can go on."""
        place, *others = self._places
        return not others and _is_checkpoint(place) and holds_whole_run(place)

    def weights(self, averaged: bool, together: bool, doubt: str | None) -> dict[str, Lazy]:
        """Parameters, model state and extra state. With `together`, all processes must call it.

        A `doubt` says what else may scale an adapter. The user must then have chosen what does.
        """
        if not self._places:
            return {name: Lazy.of(array) for name, array in named(self._tree).items()}
        self._opened = [
            open_checkpoint(place, together) if _is_checkpoint(place) else None
            for place in self._places
        ]
        found = [
            self._in_files(place, doubt) if opened is None else _in_checkpoint(opened, averaged)
            for place, opened in zip(self._places, self._opened, strict=True)
        ]
        return self._averaged(found)

    def _in_files(self, place: Location | HubAddress, doubt: str | None) -> dict[str, Lazy]:
        path = place.download() if isinstance(place, HubAddress) else place
        if _is_from_flax(path):
            return open_saved(path)
        if self._scale_adapter is False:
            return open_weights(path)
        return with_scale(open_weights(path), path, None if self._scale_adapter else doubt)

    def release(self) -> None:
        for checkpoint in filter(None, self._opened):
            checkpoint.copy.release()

    def _averaged(self, found: list[dict[str, Lazy]]) -> dict[str, Lazy]:
        """Extra state counts only if every source has it."""
        if len(found) == 1:
            return found[0]
        if not all(split_extra(arrays)[1] for arrays in found):
            found = [split_extra(arrays)[0] for arrays in found]
        return average(list(zip(map(_text_of, self._places), found, strict=True)))


def _place(path: AnyPath) -> Location | HubAddress:
    if (url := as_url(path)) and url.startswith("hf://"):
        return HubAddress.parse(url)
    return locate(path, "Download the weights and pass their path, or use hf://owner/model.")


def _text_of(place: Location | HubAddress, folder: Location | None = None) -> str:
    return place.url if isinstance(place, HubAddress) else path_text(place, folder)


def _is_checkpoint(place: Location | HubAddress) -> TypeGuard[Location]:
    return not isinstance(place, HubAddress) and is_checkpoint_path(place)


def _in_checkpoint(checkpoint: Checkpoint, averaged: bool) -> dict[str, Lazy]:
    averaged &= checkpoint.contents.get(BEST, {}).get("averaged", True)
    params = lazy_arrays(checkpoint, EVALUATION if averaged else "params")
    extra = {EXTRA + name: array for name, array in lazy_arrays(checkpoint, "extra").items()}
    return params | lazy_arrays(checkpoint, "model_state") | extra
