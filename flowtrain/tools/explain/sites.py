"""Showing an operation to the user: the line that asked for it, and its numbers."""

import linecache
import re
import sysconfig
from pathlib import Path
from typing import Any

import jax
import numpy as np

from .operations import Operation, Site

_ENGINE, _JAX = str(Path(__file__).parents[2]), str(Path(jax.__file__).parent)
_LIBRARIES = (*(sysconfig.get_path(name) for name in ("purelib", "platlib", "stdlib")), _JAX)
_TRANSFORMS = re.compile(r"\b(jvp|transpose|vmap|rematted_computation|checkpoint)\b|[()]")
_MOST_FRAMES = 4


def _frames_outside(site: Site, *folders: str) -> list[Any]:
    return [
        frame
        for frame in site.frames
        if not any(map(Path(frame.file_name).is_relative_to, folders))
        and not frame.file_name.startswith("<frozen")
    ]


def is_users(site: Site) -> bool:
    return bool(_frames_outside(site, _ENGINE, *_LIBRARIES))


def _operand(array: Any) -> str:
    if array.size == 1:
        return f"{array.item():.6g}"
    is_nan = np.isnan(array)
    largest = np.abs(array[~is_nan]).max(initial=0).item()
    return f"{'nan and ' * bool(is_nan.any())}values up to {largest:.6g}"


def describe(operation: Operation) -> list[str]:
    name, site, operands, result = operation
    shown = ", ".join(map(_operand, operands))
    lines = [f"  {name}({shown}) gives {result.item():.6g} in {result.dtype}"]
    if "transpose(" in site.scope:
        lines[0] += ", in the backward pass of this line"
    if layer := "/".join(filter(None, _TRANSFORMS.sub("", site.scope).split("/"))):
        lines.append(f"  in the layer {layer}")
    # With no line of the user's, as in a stock optimizer, the library's is the next best.
    frames = _frames_outside(site, _ENGINE, *_LIBRARIES)[:_MOST_FRAMES]
    for frame in frames or _frames_outside(site, _JAX)[:1]:
        lines.append(f"  at {frame.file_name}:{frame.line_num}, in {frame.function_name}")
        if text := linecache.getline(frame.file_name, frame.line_num).strip():
            lines.append(f"      {text}")
    is_finite = all(np.isfinite(x).all() and x.any() for x in operands)
    if result.dtype == np.float16 and np.isinf(result) and is_finite:
        lines.append(
            "This is an overflow: float16 ends at 65,504. Scale the values down, compute this "
            'part in float32, or use precision="bf16".'
        )
    return lines
