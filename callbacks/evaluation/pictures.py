"""The figures that the stock inferencers log."""

import importlib.util
import math
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from flowtrain._util.checks import optional_import
from flowtrain._util.text import printable
from flowtrain.dataflow.core.warn import warn_once

from ..base import Inferencer

_MOST_NAMES, _MOST_COUNTS = 50, 20  # with more classes, names or counts would be illegible


def log(inferencer: Inferencer, name: str, text: str, draw: Callable[[], Any] | None) -> None:
    """Logs a text and a figure. Without Matplotlib, the text must do."""
    vars(inferencer)["sample_names"] = [name, f"{name}_picture"] if draw else [name]
    trainer = getattr(inferencer, "trainer", None)
    if trainer is None or inferencer.in_trial or not trainer.is_chief:
        return
    trainer.monitors.put_text(name, text)
    if draw is None:
        return
    if importlib.util.find_spec("matplotlib") is None:
        warn_once(f"The picture {name} needs matplotlib, from flowtrain's 'plot' extra.")
        return
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph|Matplotlib currently")  # the text has the names
        trainer.monitors.put_figure(f"{name}_picture", draw())


def _figure(width: float, height: float) -> Any:
    return optional_import("matplotlib.figure", "plot").Figure(
        (width, height), layout="constrained"
    )


def confusion(counts: Any, names: Sequence[str]) -> Any:
    """Each row is coloured by its own shares, so that a rare class shows as well as any."""
    size = len(names)
    side = 4.5 + 0.3 * min(size, 25)
    figure = _figure(side + 1, side)
    axes = figure.add_subplot(xlabel="predicted", ylabel="true")
    shares = counts / np.maximum(counts.sum(1, keepdims=True), 1)
    image = axes.imshow(shares, cmap="Blues", vmin=0, vmax=1)
    figure.colorbar(image, shrink=0.7, label="share of the true class")
    if size <= _MOST_NAMES:
        short = [_cut(name.replace("\n", " "), 24) for name in names]
        slanted = {"rotation": 45, "ha": "right", "rotation_mode": "anchor"}
        axes.set_xticks(range(size), short, parse_math=False, **slanted)
        axes.set_yticks(range(size), short, parse_math=False)
    for row, column in np.argwhere(counts) if size <= _MOST_COUNTS else ():
        count, colour = counts[row, column], "white" if shares[row, column] > 0.5 else "black"
        text = str(count) if count < 10**5 else f"{count:.0e}"
        axes.text(column, row, text, ha="center", va="center", color=colour, fontsize="small")
    return figure


def gallery(images: Sequence[Any], captions: Sequence[str]) -> Any:
    columns = min(len(images), max(4, math.isqrt(len(images))))
    rows = -(-len(images) // columns)
    figure = _figure(2.6 * columns, 3.3 * rows)
    for number, (image, caption) in enumerate(zip(images, captions, strict=True), 1):
        axes = figure.add_subplot(rows, columns, number)
        axes.imshow(_visible(image), cmap="gray", vmin=0, vmax=1)
        lines = [_cut(line, 36) for line in caption.splitlines()[:4]]
        axes.set_title("\n".join(lines), fontsize="small", loc="left", parse_math=False)
        axes.set_axis_off()
    return figure


def _visible(image: Any) -> Any:
    """From 0 to 1, with the channels last. A normalised image is stretched to that range."""
    pixels = np.nan_to_num(image.astype(np.float32), posinf=0, neginf=0)
    if pixels.ndim == 3 and pixels.shape[2] not in (1, 3, 4):
        pixels = np.moveaxis(pixels, 0, 2)
    if image.dtype == np.uint8:
        return pixels / 255
    low, high = pixels.min(), pixels.max()
    return pixels if 0 <= low <= high <= 1 else (pixels - low) / (high - low or 1)


def _cut(text: str, width: int) -> str:
    return printable(text if len(text) <= width else text[: width - 3] + "...")
