"""Drawing stats against steps, with Matplotlib."""

import io
import re
from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from flowtrain._util.checks import optional_import

Curve = tuple[Sequence[float], Sequence[float]]
"""Steps, and the values at them."""

_MOST_POINTS = 400


def choose(stats: Iterable[str], most: int, preferred: Collection[str] = ()) -> list[str]:
    """At most so many of the stats, in their order.

    Names that differ only in digits or after a slash, as those of layers do, are one family.
    Families take turns, so that a large one cannot crowd out the others.
    """
    sizes, ranks = Counter[tuple[str, bool]](), {}
    for stat in stats:
        family = re.sub(r"\d+|(?<=/).*", "", stat), stat in preferred
        ranks[stat] = sizes[family], stat not in preferred
        sizes[family] += 1
    chosen = set(sorted(ranks, key=ranks.__getitem__)[:most])
    return [stat for stat in ranks if stat in chosen]


def draw(panels: Mapping[str, Mapping[str, Curve]], kind: str = "png", note: str = "") -> bytes:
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
        # The names of layers differ at both ends.
        title = stat if len(stat) <= 40 else f"{stat[:15]}...{stat[-22:]}"
        axes.set_title(title, loc="left", parse_math=False)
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
    if note:
        figure.supxlabel(note, fontsize="medium", parse_math=False)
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
