"""Drawing stats against steps, with Matplotlib."""

import importlib.util
import io
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from flowtrain._util.checks import optional_import
from flowtrain._util.log import logger
from flowtrain._util.panels import Panel, first, grouped, ordered

Curve = tuple[Sequence[float], Sequence[float]]
"""Steps, and the values at them."""

_Curves = Mapping[str, Mapping[str, Any]]  # by stat, and then by run
_Lines = list[tuple[str, Any]]  # each with its run

_MOST_POINTS = 400
_PANELS_AT_A_GLANCE = 6
_MOST_NAMED = 8  # of a family's members, in its legend
_OVER_LINES = {"fontsize": "x-small", "frameon": True, "framealpha": 0.7, "edgecolor": "none"}


def overview(
    stats: Iterable[str], curve_of: Callable[[str], Curve], scores: Collection[str]
) -> bytes | None:
    """A PNG of what matters most of one run, for a phone or a notebook.

    It is None if no stat has two points yet, or if Matplotlib is missing or fails.
    """
    curves = {stat: curve_of(stat) for stat in stats}
    if all(len(steps) < 2 for steps, _ in curves.values()):
        return None
    if importlib.util.find_spec("matplotlib") is None:
        return None
    panels = first(ordered(grouped(curves), scores), _PANELS_AT_A_GLANCE)
    count = sum(len(panel.stats) for panel in panels)
    note = f"{count} of {len(curves)} stats" if count < len(curves) else ""
    try:
        return draw(panels, {"": curves}, note=note)
    except Exception as error:
        logger.warning("Could not draw the curves: %r", error)
        return None


def draw(
    panels: Sequence[Panel],
    runs: Mapping[str, Mapping[str, Curve]],
    kind: str = "png",
    note: str = "",
    *,
    log: bool = False,
    smooth: int = 1,
    diverged: Collection[str] = (),
    most_columns: int = 3,
) -> bytes:
    """The panels, with a line for each run. A run has one colour in all of them.

    Args:
        panels: What to draw. Some run must have each of their stats.
        runs: For each run, the curve of each stat.
        kind: "png" or "svg".
        note: A line under the panels.
        log: Gives a log scale to the panels that have no negative value.
        smooth: Each point is the mean of those within a window of so many steps.
        diverged: Runs that may leave the panels, since their values would flatten the others.
        most_columns: How many panels may stand side by side.
    """
    columns = min(len(panels), most_columns, 2 if len(panels) == 4 else 3)
    rows = -(-len(panels) // columns)
    labels = [_shortened(run, 60) + " (diverged)" * (run in diverged) for run in runs]
    label_width = 0.7 + 0.085 * max(map(len, labels))
    width = max(4.6 * columns, label_width)
    across = max(1, min(len(runs), int(width / label_width)))
    size = (width, 3 * rows + 0.2 + 0.22 * -(-len(runs) // across))
    figure = optional_import("matplotlib.figure", "plot").Figure(size, layout="constrained")
    colours = dict(zip(runs, _colours(len(runs)), strict=True))

    def points(stat: str) -> dict[str, Any]:
        return {run: _smoothed(own[stat], smooth) for run, own in runs.items() if stat in own}

    for number, panel in enumerate(panels, 1):
        axes = figure.add_subplot(rows, columns, number)
        curves = {stat: points(stat) for stat in panel.stats}
        if not panel.members:
            drawn = _add_stat(axes, panel, curves, colours)
        elif len(runs) == 1:
            drawn = _add_members(axes, curves)
        else:
            drawn = _add_ranges(axes, curves, colours)
        _fit(axes, [line for run, line in drawn if run not in diverged])
        _finish(axes, panel, log)
    if len(runs) > 1:
        place = {"loc": "outside upper center", "ncols": across}
        _legend(figure, [_key(color=colour) for colour in colours.values()], labels, place)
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
    legend = owner.legend(handles, ["label"] * len(labels), **{"frameon": False} | options)
    for text, label in zip(legend.get_texts(), labels, strict=True):
        text.set(text=label, parse_math=False)


def _key(**style: Any) -> Any:
    """A line for a legend."""
    return optional_import("matplotlib.lines", "plot").Line2D([], [], **style)


def _line(axes: Any, curve: Any, **style: Any) -> Any:
    steps, values = _thinned(curve)
    plain = {"marker": "o" if len(steps) < 40 else None, "markersize": 3, "linewidth": 1.4}
    return axes.plot(steps, values, **plain | style)[0]


def _add_stat(axes: Any, panel: Panel, curves: _Curves, colours: Mapping[str, Any]) -> _Lines:
    lines = [(run, _line(axes, x, color=colours[run])) for run, x in curves[panel.title].items()]
    if panel.training:
        faint = {"linestyle": "--", "linewidth": 1, "alpha": 0.6, "zorder": 1.9, "marker": None}
        for run, curve in curves[panel.training].items():
            lines.append((run, _line(axes, curve, color=colours[run], **faint)))
        keys = [_key(color="black"), _key(color="black", **faint)]
        labels = [_shortened(name, 40) for name in (panel.title, panel.training)]
        _legend(axes, keys, labels, {"loc": "best", "fontsize": "small"})
    return lines


def _add_members(axes: Any, curves: _Curves) -> _Lines:
    """One run's family. Many members shade from dark to light, and only the extremes are named."""
    own = {
        stat.partition("/")[2]: curve for stat, runs in curves.items() for curve in runs.values()
    }
    if len(own) <= _MOST_NAMED:
        named, place = {name: _line(axes, curve) for name, curve in own.items()}, "best"
    else:
        shades = optional_import("matplotlib", "plot").colormaps["viridis"]
        thin = {"linewidth": 0.8, "marker": None, "rasterized": True}
        lines = {
            name: _line(axes, curve, color=shades(0.9 * number / len(own)), **thin)
            for number, (name, curve) in enumerate(own.items())
        }
        names = list(own)
        by_end = sorted(own, key=lambda name: np.nan_to_num(own[name][1][-1], nan=np.inf))
        roles = {"first": names[0], "last": names[-1], "highest": by_end[-1], "lowest": by_end[0]}
        named = {f"{role}: {name}": lines[name] for role, name in roles.items()}
        place = "lower left"  # the "best" is often on the one line that stands out
    labels = [_shortened(name, 40) for name in named]
    _legend(axes, list(named.values()), labels, {"loc": place, **_OVER_LINES})
    return []


def _add_ranges(axes: Any, curves: _Curves, colours: Mapping[str, Any]) -> _Lines:
    """Several runs' families: each is its median, in a band from its lowest to its highest."""
    lines = []
    for run, colour in colours.items():
        if not (members := [runs[run] for runs in curves.values() if run in runs]):
            continue
        steps = np.unique(np.concatenate([steps for steps, _ in members]))
        table = np.full((len(members), len(steps)), np.nan)
        for row, (own_steps, values) in zip(table, members, strict=True):
            row[np.searchsorted(steps, own_steps)] = values
        known = np.ma.masked_invalid(table)
        low, middle, high = (
            (steps, part.filled(np.nan))
            for part in (known.min(0), np.ma.median(known, 0), known.max(0))
        )
        edges = [_line(axes, x, color=colour, linewidth=0.4, marker=None) for x in (low, high)]
        axes.fill_between(*edges[0].get_data(), edges[1].get_ydata(), color=colour, alpha=0.15)
        lines += [(run, line) for line in (*edges, _line(axes, middle, color=colour))]
    axes.set_title("median and range", loc="right", fontsize="small")
    return lines


def _fit(axes: Any, lines: Sequence[Any]) -> None:
    """Has only these lines decide the range of the values, if there are any."""
    if 0 < len(lines) < len(axes.lines):
        points = np.concatenate([line.get_xydata() for line in lines])
        axes.dataLim.update_from_data_xy(points, ignore=True, updatex=False)


def _finish(axes: Any, panel: Panel, log: bool) -> None:
    axes.set_title(_shortened(panel.title, 40), loc="left", parse_math=False)
    axes.set_xlabel("step")
    axes.locator_params(axis="x", nbins=5, integer=True)
    values = np.concatenate([line.get_ydata() for line in axes.lines])
    positive = values[values > 0]
    if positive.size and not (values < 0).any():
        is_spread = bool(panel.members) and positive.max() > 30 * positive.min()
        if is_spread and (values == 0).any():  # a dead layer must stay in sight
            axes.set_yscale("symlog", linthresh=10 ** np.floor(np.log10(positive.min())))
        elif log or is_spread:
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
    start, end = (
        np.searchsorted(steps, steps - reach),
        np.searchsorted(steps, steps + reach, "right"),
    )
    # Not by differences of a running sum, in which one huge loss would swamp all later ones.
    bounds = np.stack([start, end], 1).ravel()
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
