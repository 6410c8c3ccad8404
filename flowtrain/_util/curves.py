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


def draw(
    panels: Mapping[str, Mapping[str, Curve]],
    kind: str = "png",
    note: str = "",
    *,
    beside: Mapping[str, str] | None = None,
    log: bool = False,
    smooth: int = 1,
    diverged: Collection[str] = (),
) -> bytes:
    """A panel for each stat, with a line for each run. A run has one colour in all of them.

    Args:
        panels: For each stat, the curve of each run.
        kind: "png" or "svg".
        note: A line under the panels.
        beside: For a validation stat, the training stat that is drawn dashed in its panel.
        log: Gives a log scale to the panels that have no negative value.
        smooth: Each point is the mean of those within a window of so many steps.
        diverged: Runs that may leave the panels, since their values would flatten the others.
    """
    beside = beside or {}
    stats = [stat for stat in panels if stat not in beside.values()]
    columns = min(len(stats), 2 if len(stats) == 4 else 3)
    rows = -(-len(stats) // columns)
    runs = list(dict.fromkeys(run for curves in panels.values() for run in curves))
    width = max(4.6 * columns, 6.4 if len(runs) > 1 else 0)
    labels = [_shortened(run, 60) + " (diverged)" * (run in diverged) for run in runs]
    across = max(1, min(2 * columns, int(width / (0.7 + 0.085 * max(map(len, labels))))))
    size = (width, 3 * rows + 0.2 + 0.22 * -(-len(runs) // across))
    figure = optional_import("matplotlib.figure", "plot").Figure(size, layout="constrained")
    colours = dict(zip(runs, _colours(len(runs)), strict=True))
    handles: dict[str, Any] = {}
    for number, stat in enumerate(stats, 1):
        axes = figure.add_subplot(rows, columns, number)
        for run, curve in panels[stat].items():
            steps, values = _thinned(_smoothed(curve, smooth))
            style = {"color": colours[run], "marker": "o" if len(steps) < 40 else None}
            (handles[run],) = axes.plot(steps, values, markersize=3, linewidth=1.4, **style)
        lines = [(run, handles[run]) for run in panels[stat]]
        if stat in beside:
            dashed = _add_training(axes, stat, beside[stat], panels[beside[stat]], colours, smooth)
            handles, lines = dashed | handles, [*lines, *dashed.items()]
        _fit(axes, [line for run, line in lines if run not in diverged])
        _finish(axes, stat, log)
    if len(runs) > 1:
        place = {"loc": "outside upper center", "ncols": across}
        _legend(figure, [handles[run] for run in runs], labels, place)
    if note:
        figure.supxlabel(note, fontsize="medium", parse_math=False, wrap=True)
    file = io.BytesIO()
    figure.savefig(file, format=kind, dpi=120)
    return file.getvalue()


def _colours(count: int) -> list[Any]:
    """Matplotlib's ten, and then their paler twins."""
    pale = optional_import("matplotlib", "plot").colormaps["tab20"].colors[1::2]
    return [f"C{i}" if i % 20 < 10 else pale[i % 10] for i in range(count)]


def _shortened(name: str, most: int) -> str:
    """The names of layers differ at both ends."""
    return name if len(name) <= most else f"{name[:15]}...{name[18 - most :]}"


def _legend(owner: Any, handles: Sequence[Any], labels: Sequence[str], options: Any) -> None:
    """Matplotlib would drop a label that begins with "_", and read one with "$" as a formula."""
    legend = owner.legend(handles, ["label"] * len(labels), frameon=False, **options)
    for text, label in zip(legend.get_texts(), labels, strict=True):
        text.set(text=label, parse_math=False)


def _add_training(
    axes: Any,
    stat: str,
    training: str,
    curves: Mapping[str, Curve],
    colours: Mapping[str, Any],
    smooth: int,
) -> dict[str, Any]:
    """Returns the line of each run."""
    faint = {"linestyle": "--", "linewidth": 1, "alpha": 0.6, "zorder": 1.9}
    lines = {
        run: axes.plot(*_thinned(_smoothed(curve, smooth)), color=colours[run], **faint)[0]
        for run, curve in curves.items()
    }
    line = optional_import("matplotlib.lines", "plot").Line2D
    keys = [line([], [], color="black"), line([], [], color="black", **faint)]
    labels = [_shortened(name, 40) for name in (stat, training)]
    _legend(axes, keys, labels, {"loc": "best", "fontsize": "small"})
    return lines


def _fit(axes: Any, lines: Sequence[Any]) -> None:
    """Has only these lines decide the range of the values, if there are any."""
    if 0 < len(lines) < len(axes.lines):
        points = np.concatenate([line.get_xydata() for line in lines])
        axes.dataLim.update_from_data_xy(points, ignore=True, updatex=False)


def _finish(axes: Any, stat: str, log: bool) -> None:
    axes.set_title(_shortened(stat, 40), loc="left", parse_math=False)
    axes.set_xlabel("step")
    axes.locator_params(axis="x", nbins=5, integer=True)
    values = np.concatenate([line.get_ydata() for line in axes.lines])
    if log and (values > 0).any() and not (values < 0).any():
        axes.set_yscale("log")
        _label_plainly(axes)
    axes.grid(alpha=0.25)
    axes.spines[["top", "right"]].set_visible(False)


def _label_plainly(axes: Any) -> None:
    """Over a few decades, ticks at 0.1, 0.2 and 0.5 are easier to read than powers of ten."""
    ticker, (low, high) = optional_import("matplotlib.ticker", "plot"), axes.get_ylim()
    if high < 1000 * low:
        close = high < 5 * low
        locator = ticker.MaxNLocator(6) if close else ticker.LogLocator(subs=(1, 2, 5))
        axes.yaxis.set(major_locator=locator, major_formatter="{x:g}")
        axes.yaxis.set_minor_locator(ticker.NullLocator())


def _smoothed(curve: Curve, window: int) -> tuple[Any, Any]:
    """A centred mean, which does not lag. It narrows at the start, where a loss falls steeply.

    What is not finite becomes NaN, which leaves a gap, and is not part of its neighbours' means.
    """
    steps, values = (np.asarray(part, float) for part in curve)
    values = np.where(is_finite := np.isfinite(values), values, np.nan)
    if window == 1:
        return steps, values
    reach = np.minimum(window // 2, steps - steps[0])
    first, end = (
        np.searchsorted(steps, steps - reach),
        np.searchsorted(steps, steps + reach, "right"),
    )
    # Not by differences of a running sum, in which one huge loss would swamp all later ones.
    bounds = np.stack([first, end], 1).ravel()
    sums, counts = (
        np.add.reduceat(np.append(part, 0), bounds)[::2]
        for part in (np.nan_to_num(values), is_finite.astype(float))
    )
    return steps, np.where(is_finite, sums / np.maximum(counts, 1), np.nan)


def _thinned(curve: tuple[Any, Any]) -> tuple[Any, Any]:
    """A long curve as the means of neighbouring points."""
    steps, values = curve
    starts = np.arange(0, len(steps), -(-len(steps) // _MOST_POINTS))
    sizes = np.diff(starts, append=len(steps))
    return np.add.reduceat(steps, starts) / sizes, np.add.reduceat(values, starts) / sizes
