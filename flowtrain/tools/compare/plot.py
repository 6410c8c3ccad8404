"""`flowtrain plot`."""

import contextlib
import dataclasses
import math
import re
from collections.abc import Mapping, Sequence
from fnmatch import fnmatchcase
from functools import partial

from ..._util import curves, panels
from ..._util.checks import choices
from ..._util.filenames import EVAL, STATS
from ..._util.stats_file import read_stats
from ..._util.text import printable
from ...rundir import reruns, status, trials
from ...rundir.storage.locations import Location
from . import gallery, ranking, report

_MOST_PANELS, _MOST_RUNS = 18, 20
_EXPLODED = 100  # times the first loss


def plot(
    folders: Sequence[Location],
    output: Location,
    stats: Sequence[str] | None,
    log: bool,
    smooth: int,
    goal: tuple[str | None, bool],
) -> None:
    kind = output.suffix.lower()[1:]
    if kind not in ("png", "svg", "html"):
        raise ValueError(f"The output must end in .png, .svg or .html, but it is {output}.")
    ranked = {
        folder: ranking.rank(folder, *goal) for folder in folders if status.holds_runs(folder)
    }
    if goal[0] is not None and not ranked:
        raise ValueError("--minimize and --maximize rank a folder of runs, such as train_log.")
    runs, notes = _runs(folders, ranked)
    states = {run.folder: run.state for table in ranked.values() for run in table.runs}
    found = {name: _read(folder, states.get(folder)) for name, folder in runs.items()}
    known = list(dict.fromkeys(stat for run in found.values() for stat in run.stats))
    if not known:
        raise ValueError("These runs have logged nothing yet.")
    wanted, drawn = _choose(stats, known, {stat for run in found.values() for stat in run.best})
    if (count := sum(len(panel.stats) for panel in drawn)) < len(wanted):
        notes.append(
            f"Showing {count} of {len(wanted)} stats. To choose others, give --stats their "
            "names or a pattern, such as 'grad_norm/*'."
        )
    for line in notes:
        print(printable(line))
    notes += [f"Averaged over {smooth:,} steps."] if smooth > 1 else []
    draw = partial(
        curves.draw,
        drawn,
        {name: run.stats for name, run in found.items()},
        "svg" if kind == "html" else kind,
        " ".join(notes),
        log=log,
        smooth=smooth,
        diverged=[x for x in runs if _has_diverged(found[x].stats, states.get(runs[x]))],
    )
    content = draw()
    if kind == "html":
        leading = [stat for panel in drawn if not panel.members for stat in panel.stats]
        latest = report.latest_values(found, leading, wanted)
        pictures = report.curves(wide=content, narrow=draw(most_columns=1))
        content = report.page(list(ranked.values()), runs, latest, pictures, gallery.as_html(runs))
    output.parent.mkdir(parents=True, exist_ok=True)
    output.write_bytes(content)


def _choose(
    asked: Sequence[str] | None, known: Sequence[str], scores: set[str]
) -> tuple[list[str], list[panels.Panel]]:
    """The stats that match, and the panels to draw. One given by its full name is always drawn."""
    patterns, pairs = _split_pairs(asked or ["*"], known)
    wanted = _matching(patterns, known)
    named = set(wanted).intersection(patterns)
    found = panels.grouped(wanted, pairs, alone=named)
    others = panels.ordered((x for x in found if named.isdisjoint(x.stats)), scores)
    room = max(_MOST_PANELS - (len(found) - len(others)), 0)
    left_out = set(others).difference(panels.first(others, room))
    in_order = found if asked else others
    return wanted, [panel for panel in in_order if panel not in left_out]


def _runs(
    folders: Sequence[Location], ranked: Mapping[Location, ranking.Table]
) -> tuple[dict[str, Location], list[str]]:
    """The runs to draw by their labels, of which a folder gives its best, and notes on that."""
    chosen, notes = [], []
    for folder in folders:
        if folder not in ranked:
            chosen.append(folder)
            continue
        logged = [run.folder for run in ranked[folder].runs if (run.folder / STATS).is_file()]
        chosen += logged[:_MOST_RUNS]
        if len(logged) > _MOST_RUNS:
            notes.append(f"Showing the first {_MOST_RUNS} of the {len(logged)} runs in {folder}.")
    # A trial's folder may spell its settings badly, as it does a list.
    plans = {folder: trials.read_plan(folder) for folder in ranked}
    spelled = {
        folder / name: trials.label(settings)
        for folder, plan in plans.items()
        for name, settings in (plan.trials.items() if plan else ())
    }
    names = [spelled.get(folder) or folder.resolve().name for folder in chosen]
    labels = names if len(set(names)) == len(names) else map(str, chosen)
    return dict(zip(labels, chosen, strict=True)), notes


def _has_diverged(stats: Mapping[str, curves.Curve], state: str | None) -> bool:
    """A loss may also explode and stay finite."""
    losses = stats["loss"][1] if "loss" in stats else [0.0]
    has_exploded = losses[0] > 0 and losses[-1] > _EXPLODED * losses[0]
    return state == "diverged" or has_exploded or not math.isfinite(losses[-1])


def _split_pairs(stats: Sequence[str], known: Sequence[str]) -> tuple[list[str], dict[str, str]]:
    """The single names and patterns, and the training stat of each TRAINING,VALIDATION."""
    single, pairs = [], {}
    for text in stats:
        parts = [text] if text in known or re.search(r"[*?[]", text) else text.split(",", 1)
        single += parts
        if len(set(parts)) == 2:
            pairs[parts[1]] = parts[0]
    return single, pairs


def _matching(patterns: Sequence[str], known: Sequence[str]) -> list[str]:
    """A stat's own name is never read as a pattern, whatever characters it has."""
    matched = []
    for pattern in patterns:
        found = [pattern] if pattern in known else [s for s in known if fnmatchcase(s, pattern)]
        if not found:
            raise ValueError(f"No run has a stat named {pattern!r}. {choices(pattern, known)}")
        matched += found
    return list(dict.fromkeys(matched))


def _read(folder: Location, state: str | None) -> report.Run:
    """A table's `state` is the more exact: it knows a pruned run from a finished one."""
    if not (folder / STATS).is_file():
        raise FileNotFoundError(f"{folder} is not the folder of a run: it has no {STATS}.")
    stats = dict(reruns.stats_with_reruns(folder))
    if (folder / EVAL / STATS).is_file():  # its data may differ, so it joins no curve of the run's
        stats |= {name: x for name, x in read_stats(folder / EVAL).items() if name not in stats}
    with contextlib.suppress(OSError, ValueError):
        found = status.read(folder)
        headline = dataclasses.replace(found, state=state or found.state).headline()
        return report.Run(stats, headline, found.best)
    return report.Run(stats, "", {})
