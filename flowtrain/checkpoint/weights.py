"""Weights by name: reading them from any source, and exporting them."""

import io
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import jax.numpy as jnp
import numpy as np
import safetensors
import safetensors.numpy

from .._util import durable
from .._util.trees import named
from ..parallel import processes
from .format4 import BEST, EVALUATION
from .store import open_checkpoint

StrPath = str | os.PathLike[str]
SUFFIXES = (".safetensors", ".npz")


def read_weights(source: Any, averaged: bool = True) -> dict[str, Any]:
    """The arrays of a nested or flat dict, a weights file, or a checkpoint's model."""
    if not isinstance(source, str | os.PathLike):
        return named(source)
    path = Path(source).expanduser()
    if is_checkpoint_path(path):
        checkpoint = open_checkpoint(path)
        averaged &= checkpoint.contents.get(BEST, {}).get("averaged", True)
        params = checkpoint.read(EVALUATION if averaged else "params")
        return {**params, **checkpoint.read("model_state")}
    return _read_npz(path) if _suffix(path) == ".npz" else _read_safetensors(path)


def is_checkpoint_path(path: Path) -> bool:
    return not path.is_file() and path.suffix.lower() not in SUFFIXES


def _suffix(path: Path) -> str:
    if path.suffix.lower() not in SUFFIXES:
        raise ValueError(
            f"{path} is neither .safetensors nor .npz. Pickled formats (.npy dicts, .pt, .pkl) "
            "can run code when loaded, so convert them first or pass a dict of arrays."
        )
    return path.suffix.lower()


def _read_npz(path: Path) -> dict[str, Any]:
    with path.open("rb") as file:
        try:
            with np.load(file, allow_pickle=False) as archive:
                return dict(archive)
        except Exception as error:  # zipfile, zlib and NumPy each have their own
            raise ValueError(
                f"Cannot read {path}: it is damaged, or holds pickled objects, which are never "
                "loaded. Save plain arrays: np.savez(path, **{name: array})."
            ) from error


def _read_safetensors(path: Path) -> dict[str, Any]:
    try:
        return safetensors.numpy.load_file(path)
    except safetensors.SafetensorError as error:
        raise ValueError(f"Cannot read {path}: it is damaged or incomplete ({error}).") from error


def export_weights(source: Any, path: StrPath, dtype: Any = None, *, averaged: bool = True) -> None:
    """Writes a model's weights to a .safetensors or .npz file, under names like "Dense_0/kernel".

    Args:
        source: Anything that `ParamRestore` takes, such as a run's folder.
        path: The file to write.
        dtype: A type to convert the floating-point arrays to, such as "float16".
        averaged: From a checkpoint, write the evaluation weights: the moving average if the run
            kept one, or what the model's `evaluation_params` chose. If False, the trained ones.

    Examples:
        >>> export_weights({"head": {"bias": np.ones(2)}}, "weights.npz", dtype="float16")
        >>> with np.load("weights.npz") as saved:
        ...     saved["head/bias"]
        array([1., 1.], dtype=float16)
    """
    target = Path(path).expanduser()
    suffix = _suffix(target)
    if dtype is not None and not jnp.issubdtype(dtype, jnp.floating):
        raise ValueError(f"dtype must be a floating-point type such as 'float16', not {dtype!r}.")
    weights = {n: _converted(n, w, dtype) for n, w in read_weights(source, averaged).items()}
    if not processes.is_chief():
        return
    target.parent.mkdir(parents=True, exist_ok=True)
    durable.write(target, _npz(weights) if suffix == ".npz" else safetensors.numpy.save(weights))


def _converted(name: str, weight: Any, dtype: Any) -> Any:
    array = np.asarray(processes.to_host(weight), order="C")
    if dtype is None or not jnp.issubdtype(array.dtype, jnp.floating):
        return array
    with np.errstate(over="ignore"):
        converted = array.astype(dtype)
    if (np.isfinite(array) & ~np.isfinite(converted)).any():
        raise ValueError(f"{name!r} overflows {converted.dtype}. Export as bfloat16 or float32.")
    return converted


def _npz(weights: Mapping[str, Any]) -> bytes:
    if exotic := {str(w.dtype) for w in weights.values() if w.dtype.kind == "V"}:
        raise ValueError(f".npz cannot hold {exotic.pop()}. Use .safetensors, or dtype='float32'.")
    file = io.BytesIO()
    np.savez(file, **weights)
    return file.getvalue()
