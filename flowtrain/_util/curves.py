"""Drawing stats against steps, with Matplotlib."""

import io
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from flowtrain._util.checks import optional_import

Curve = tuple[Sequence[float], Sequence[float]]
"""Steps, and the values at them."""

_MOST_POINTS = 400


def draw(panels: Mapping[str, Mapping[str, Curve]], kind: str = "png") -> bytes:
    """A panel for each stat, with a line for each run. A run has one colour in all of them."""
    columns = min(len(panels), 2 if len(panels) == 4 else 3)
    rows = -(-len(panels) // columns)
    size = (4.6 * columns, 3 * rows + 0.4)
    figure = optional_import("matplotlib.figure", "plot").Figure(size, layout="constrained")
    runs = list(dict.fromkeys(run for curves in panels.values() for run in curves))
    lines = {}
    for number, (stat, curves) in enumerate(panels.items(), 1):
        axes = figure.add_subplot(rows, columns, number)
        for run, curve in curves.items():
            steps, values = _thinned(curve)
            style = {"color": f"C{runs.index(run)}", "marker": "o" if len(steps) < 40 else None}
            (lines[run],) = axes.plot(steps, values, markersize=3, linewidth=1.4, **style)
        axes.set_title(stat if len(stat) <= 40 else f"{stat[:37]}...", loc="left", parse_math=False)
        axes.set_xlabel("step")
        axes.locator_params(axis="x", nbins=5, integer=True)
        axes.grid(alpha=0.25)
        axes.spines[["top", "right"]].set_visible(False)
    if len(runs) > 1:
        legend = figure.legend(
            lines.values(),
            ["run"] * len(lines),
            loc="outside upper center",
            ncols=2 * columns,
            frameon=False,
        )
        for label, run in zip(legend.get_texts(), lines, strict=True):
            label.set(text=run, parse_math=False)
    file = io.BytesIO()
    figure.savefig(file, format=kind, dpi=120)
    return file.getvalue()


def _thinned(curve: Curve) -> tuple[Any, Any]:
    """A long curve as the means of neighbouring points. What is not finite leaves a gap."""
    steps, values = (np.asarray(part, float) for part in curve)
    starts = np.arange(0, len(steps), -(-len(steps) // _MOST_POINTS))
    sizes = np.diff(starts, append=len(steps))
    values = np.where(np.isfinite(values), values, np.nan)
    return np.add.reduceat(steps, starts) / sizes, np.add.reduceat(values, starts) / sizes
