"""`flowtrain plot`."""

import base64
import contextlib
import dataclasses
import math
import re
from collections.abc import Collection, Mapping, Sequence
from fnmatch import fnmatchcase
from html import escape

from ..._util import curves
from ..._util.checks import choices
from ..._util.filenames import STATS
from ..._util.stats_file import read_stats
from ..._util.text import printable
from ...rundir import status, trials
from ...rundir.storage.locations import Location
from . import ranking, tables

_Report = tuple[str, Mapping[str, float]]
"""A run's state in words, and the best value of each stat that has one."""

_MOST_PANELS, _MOST_RUNS = 18, 20
_EXPLODED = 100  # times the first loss
_VALIDATION = re.compile(r"(?:validation|valid|val)[-_/](.+)")
_STYLE = """
body { font: 15px system-ui, sans-serif; max-width: 70em; margin: 2em auto; padding: 0 1em; }
img { max-width: 100%; } div { overflow-x: auto; } table { border-collapse: collapse; }
th, td { padding: .4em .8em; border-bottom: 1px solid #ddd; text-align: left; white-space: nowrap; }
small { color: #666; font-weight: normal; display: block; }
.ranks td { border-bottom: 0; border-top: 1px solid #ddd; } .ranks .same td { border-top: 0; }
"""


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
    found = {run: _read_stats(folder) for run, folder in runs.items()}
    known = list(dict.fromkeys(stat for run in found.values() for stat in run))
    if not known:
        raise ValueError("These runs have logged nothing yet.")
    stats, pairs = _split_pairs(stats or ["*"], known)
    wanted = _matching(stats, known)
    panels = {s: {run: own[s] for run, own in found.items() if s in own} for s in wanted}
    states = {run.folder: run.state for table in ranked.values() for run in table.runs}
    reports = {run: _read_status(folder, states.get(folder)) for run, folder in runs.items()}
    # A stat that was asked for by its full name is always drawn.
    named = set(wanted).intersection(stats)
    preferred = {"loss", *(stat for _, best in reports.values() for stat in best)}
    others = [stat for stat in wanted if stat not in named]
    chosen = {*named, *curves.choose(others, max(_MOST_PANELS - len(named), 0), preferred)}
    drawn = {stat: panel for stat, panel in panels.items() if stat in chosen}
    if len(drawn) < len(panels):
        notes.append(
            f"Showing {len(drawn)} of {len(panels)} stats. To choose others, give --stats their "
            "names or a pattern, such as 'grad_norm/*'."
        )
    for line in notes:
        print(printable(line))
    notes += [f"Averaged over {smooth:,} steps."] if smooth > 1 else []
    note, beside = " ".join(notes), _beside(drawn, pairs)
    diverged = [run for run in runs if _has_diverged(found[run], states.get(runs[run]))]
    form = "svg" if kind == "html" else kind
    picture = curves.draw(
        drawn, form, note, beside=beside, log=log, smooth=smooth, diverged=diverged
    )
    if kind == "html":
        picture = _page(list(ranked.values()), reports, panels, chosen, picture)
    output.parent.mkdir(parents=True, exist_ok=True)
    output.write_bytes(picture)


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


def _beside(stats: Collection[str], pairs: Mapping[str, str]) -> dict[str, str]:
    """Adds the pairs that names show, as "validation_loss" and "loss". None forms a chain."""
    found = list(pairs.items())
    for stat in stats:
        if match := _VALIDATION.fullmatch(stat):
            names = [match[1], *(f"train{mark}{match[1]}" for mark in "-_/")]
            found += [(stat, name) for name in names if name in stats]
    beside: dict[str, str] = {}
    for validation, training in found:
        if validation not in (*beside, *beside.values()) and training not in beside:
            beside[validation] = training
    return beside


def _matching(patterns: Sequence[str], known: Sequence[str]) -> list[str]:
    """A stat's own name is never read as a pattern, whatever characters it has."""
    matched = []
    for pattern in patterns:
        found = [pattern] if pattern in known else [s for s in known if fnmatchcase(s, pattern)]
        if not found:
            raise ValueError(f"No run has a stat named {pattern!r}. {choices(pattern, known)}")
        matched += found
    return list(dict.fromkeys(matched))


def _read_stats(folder: Location) -> Mapping[str, curves.Curve]:
    if not (folder / STATS).is_file():
        raise FileNotFoundError(f"{folder} is not the folder of a run: it has no {STATS}.")
    return read_stats(folder)


def _read_status(folder: Location, state: str | None) -> _Report:
    """A table's `state` is the more exact: it knows a pruned run from a finished one."""
    with contextlib.suppress(OSError, ValueError):
        report = status.read(folder)
        return dataclasses.replace(report, state=state or report.state).headline(), report.best
    return "", {}


def _page(
    ranked: Sequence[ranking.Table],
    reports: Mapping[str, _Report],
    panels: Mapping[str, Mapping[str, curves.Curve]],
    drawn: Collection[str],
    picture: bytes,
) -> bytes:
    def cell(run: str, stat: str) -> str:
        best = reports[run][1]
        note = f"<small>best {best[stat]:.4g}</small>" if stat in best else ""
        return f"{panels[stat][run][1][-1]:.4g}{note}" if run in panels[stat] else ""

    shown = [stat for stat in panels if stat in drawn]
    latest = _table(
        ["Run", *map(escape, shown)],
        [
            [f"{escape(run)}<small>{escape(state)}</small>", *(cell(run, stat) for stat in shown)]
            for run, (state, _) in reports.items()
        ],
    )
    if rest := [stat for stat in panels if stat not in drawn]:
        table = _table(
            ["Stat", *map(escape, reports)],
            [[escape(stat), *(cell(run, stat) for run in reports)] for stat in rest],
        )
        latest += f"<details><summary>{len(rest)} more, not drawn</summary>{table}</details>"
    source = f"data:image/svg+xml;base64,{base64.b64encode(picture).decode()}"
    title = ", ".join([table.folder.resolve().name for table in ranked] or reports)
    ranks = "".join(f"<h1>Ranking</h1>{tables.as_html(table)}" for table in ranked)
    drawing = f'<h1>Curves</h1><img alt="Each stat against the step" src="{source}">'
    latest = f"<h1>Latest values</h1>{latest}"
    body = ranks + drawing + latest if ranks else latest + drawing
    return (
        '<!doctype html><html lang="en"><meta charset="utf-8">'
        '<meta name="viewport" content="width=device-width">'
        f"<title>{escape(title)}</title><style>{_STYLE}</style>{body}</html>"
    ).encode(errors="replace")


def _table(head: Sequence[str], body: Sequence[Sequence[str]]) -> str:
    """The cells are HTML."""
    rows = ["".join(f"<th>{cell}</th>" for cell in head)]
    rows += [f"<th>{name}</th>" + "".join(f"<td>{x}</td>" for x in cells) for name, *cells in body]
    return f"<div><table>{''.join(f'<tr>{row}</tr>' for row in rows)}</table></div>"
