"""Exporting weights to a file."""

import io
import itertools
from collections.abc import Iterable, Mapping
from typing import Any

import jax.numpy as jnp
import numpy as np
import safetensors.numpy

from .._util.trees import matching
from ..parallel import processes
from ..rundir.storage import files
from ..rundir.storage.locations import AnyPath, locate
from .adapters import ADAPTER, CONFIG
from .conversion import Conversion, Transforms, check_cast
from .lazy import LazyDict
from .sources import Source, extra_for_file, split_extra
from .weight_files import suffix_of


def export_weights(
    source: Any,
    path: AnyPath,
    dtype: Any = None,
    *,
    averaged: bool = True,
    only: str | Iterable[str] | None = None,
    rename: Mapping[str, str] | None = None,
    transform: Transforms | None = None,
    scale_adapter: bool | None = None,
) -> None:
    """Writes a model's weights to a .safetensors or .npz file, under names like "Dense_0/kernel".

    A model's extra state goes under "extra_state/", untouched by `rename` and `transform`.

    Args:
        source: Anything that `ParamRestore` takes, such as a run's folder. A list of paths gives
            the average of their weights. That of LoRA adapters has the sum of their ranks.
        path: The file to write, on a disk or in a bucket.
        dtype: A type to convert the floating-point arrays to, such as "float16".
        averaged: From a checkpoint, write the evaluation weights: the moving average if the run
            kept one, or what the model's `evaluation_params` chose. If False, the trained ones.
        only: Regular expressions. Only arrays in whose name one is found are read and written.
        rename: As for `ParamRestore`, to write the names that another library expects.
        transform: As for `ParamRestore`. It follows `only` and `rename`.
        scale_adapter: Whether to multiply each B of a PEFT adapter by the scale that its
            adapter_config.json gives. By default it is done, but you must say for a file that
            such a config may scale again: one that has PEFT's name, or lies beside a config.

    Examples:
        >>> weights = {"body": {"bias": np.zeros(9)}, "head": {"bias": np.ones(2)}}
        >>> export_weights(weights, "head.npz", dtype="float16", only="^head/")
        >>> with np.load("head.npz") as saved:
        ...     dict(saved)
        {'head/bias': array([1., 1.], dtype=float16)}
    """
    target = locate(path, "Export to a local file, and then upload that.")
    suffix, conversion = suffix_of(target), Conversion(rename, transform)
    if dtype is not None and not jnp.issubdtype(dtype, jnp.floating):
        raise ValueError(f"dtype must be a floating-point type such as 'float16', not {dtype!r}.")
    is_for_peft = target.name == ADAPTER or (target.parent / CONFIG).exists()
    doubt = f"an {CONFIG} beside {target} would scale it again" if is_for_peft else None
    # The chief may call this alone.
    arrays = Source(source, scale_adapter).weights(averaged, together=False, doubt=doubt)
    kept = arrays.keys() if only is None else matching("only", only, list(arrays))
    if only is not None and not kept:
        raise ValueError("only has no patterns, so nothing would be written. Leave it out for all.")
    proper, extra = split_extra({name: array for name, array in arrays.items() if name in kept})
    on_host = {name: array.map(processes.to_host) for name, array in proper.items()}
    chosen = {entry.name: entry.array for entry in conversion.apply(on_host, "The export")}
    read = {name: _converted(name, array, dtype) for name, array in LazyDict(chosen).items()}
    weights = {name: read[name] for name in chosen}
    for name, array in itertools.starmap(extra_for_file, LazyDict(extra).items()):
        weights[name] = _converted(name, processes.to_host(array), dtype)
    if not processes.is_chief():
        return
    target.parent.mkdir(parents=True, exist_ok=True)
    files.write(target, _npz(weights) if suffix == ".npz" else safetensors.numpy.save(weights))


def _converted(name: str, weight: Any, dtype: Any) -> Any:
    array = np.asarray(weight, order="C")
    if dtype is None or not jnp.issubdtype(array.dtype, jnp.floating):
        return array
    check_cast(name, array, np.dtype(dtype), "Export as bfloat16 or float32.")
    return array.astype(dtype)


def _npz(weights: Mapping[str, Any]) -> bytes:
    if exotic := {str(w.dtype) for w in weights.values() if w.dtype.isbuiltin == 2}:
        raise ValueError(f".npz cannot hold {exotic.pop()}. Use .safetensors, or dtype='float32'.")
    file = io.BytesIO()
    np.savez(file, **weights)
    return file.getvalue()
