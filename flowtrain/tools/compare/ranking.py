"""Ranking the runs in a folder, with means over seeds and folds."""

import json
import math
import re
import statistics
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from ..._util.checks import choices
from ..._util.directions import direction_of
from ..._util.text import some
from ...rundir import trials
from ...rundir.record.secrets import WITHHELD
from ...rundir.storage.locations import Location
from ...rundir.trials import best_of, is_repeat, without_repeats
from .results import Result, read_results


@dataclass
class Group:
    """Runs that differ only in seed or fold. It has a rank and a mean once all have finished."""

    runs: list[Result]
    rank: int | None = None
    mean: float | None = None
    deviation: float | None = None


@dataclass
class Table:
    """The runs in a folder, best first.

    Attributes:
        folder: The folder.
        stat: The stat that ranks them, or None if there is none to choose.
        maximize: True if higher is better.
        uses_last: True if a run's score is the stat's last value, and not its best.
        columns: The names of the settings that differ.
        groups: The runs.
        notes: What a reader must know so as not to be misled.
    """

    folder: Location
    stat: str | None
    maximize: bool
    uses_last: bool
    columns: list[str]
    groups: list[Group]
    notes: list[str]

    @property
    def runs(self) -> list[Result]:
        return [run for group in self.groups for run in group.runs]

    @property
    def winner(self) -> Group | None:
        return next((group for group in self.groups if group.rank), None)


def rank(folder: Location, stat: str | None = None, maximize: bool = False) -> Table:
    """With no `stat`, it takes the sweep's, or else one for which the runs keep a best value."""
    plan = trials.read_plan(folder)
    runs = read_results(folder, plan)
    if stat is None:
        stat, maximize = (plan.stat, plan.maximize) if plan else _choose_stat(runs)
    elif not any(run.values(stat) for run in runs) and not (plan and plan.stat == stat):
        known = {name for run in runs for name in run.latest}
        raise ValueError(f"No run has a stat named {stat!r}. {choices(stat, known)}")
    columns = list(plan.axes) if plan else _differing(runs)
    uses_last = stat is not None and not any(stat in {*run.best, *run.recorded} for run in runs)
    table = Table(folder, stat, maximize, uses_last, columns, _grouped(runs, columns), [])
    if stat is None:
        table.notes.append("To rank the runs, name a stat: --minimize STAT or --maximize STAT.")
        return table
    for run in runs:
        _score(run, stat, table)
    _rank_groups(table, is_sweep=plan is not None)
    return table


def _choose_stat(runs: Sequence[Result]) -> tuple[str | None, bool]:
    """Prefers the stat of a MinSaver or MaxSaver, and avoids a test set's and then a loss."""
    counts = Counter(stat for run in runs for stat in run.best)
    saved = {path.name for run in runs for path in run.folder.glob("m??-*")}

    def preference(stat: str) -> tuple[Any, ...]:
        is_saved = bool(saved & {f"min-{stat}", f"max-{stat}"})
        return not is_saved, "test" in stat.lower(), -counts[stat], "loss" in stat.lower()

    for stat in sorted(counts, key=preference):
        if sign := _direction(stat, runs, saved):
            return stat, sign < 0
    return None, False


def _direction(stat: str, runs: Sequence[Result], saved: set[str]) -> int:
    """A run's best value shows which way it counts as better, unless all its values are equal."""
    for run in runs:
        values = list(filter(math.isfinite, run.values(stat))) if stat in run.best else []
        if values and min(values) < max(values) and run.best[stat] in (min(values), max(values)):
            return 1 if run.best[stat] == min(values) else -1
    return (f"min-{stat}" in saved) - (f"max-{stat}" in saved) or direction_of(stat)


def _differing(runs: Sequence[Result]) -> list[str]:
    """Leaves out a setting that only names the run's folder."""
    recorded = [run for run in runs if run.settings]
    names = dict.fromkeys(name for run in recorded for name in run.settings)
    return [
        name
        for name in names
        if len({json.dumps(run.settings.get(name)) for run in recorded}) > 1
        and name not in ("log_dir", "logdir")
        and not all(_is_own_folder(run.settings.get(name), run) for run in recorded)
    ]


def _is_own_folder(value: Any, run: Result) -> bool:
    tail = f"{run.folder.resolve().parent.name}/{run.name}"
    return isinstance(value, str) and f"/{value.rstrip('/')}".endswith(f"/{tail}")


def _repeats(run: Result, columns: Sequence[str]) -> str:
    return json.dumps([run.settings.get(name) for name in columns if is_repeat(name)])


def _name_without_repeats(run: Result, columns: Sequence[str]) -> str:
    name = run.name
    for repeat in filter(is_repeat, columns):
        number = re.escape(str(run.settings.get(repeat)))
        name = re.sub(rf"(.*)(?<![\d.]){number}(?![\d.])", r"\1", name)
    return name


def _grouped(runs: Sequence[Result], columns: Sequence[str]) -> list[Group]:
    """Runs are averaged only if nothing suggests that they differ in more than seed or fold."""
    alike: dict[str, list[Result]] = {}
    for run in runs:
        key = json.dumps(without_repeats({name: run.settings.get(name) for name in columns}))
        if not run.settings:
            key = run.name
        elif any(WITHHELD in json.dumps(x) for x in run.settings.values()):
            # Text that was not recorded may differ, so the folders' names must agree.
            key += _name_without_repeats(run, columns)
        alike.setdefault(key, []).append(run)
    groups = []
    for members in alike.values():
        is_sound = len({_repeats(run, columns) for run in members}) == len(members)
        groups += [Group(members)] if is_sound else [Group([run]) for run in members]
    return groups


def _score(run: Result, stat: str, table: Table) -> None:
    values = run.values(stat)
    run.value = best_of(values[-1:] if table.uses_last else values, table.maximize)
    if run.state == "finished" and values and not math.isfinite(values[-1]):
        run.state, run.detail = "diverged", f"its last {stat} is {values[-1]}"


def _rank_groups(table: Table, is_sweep: bool) -> None:
    sign = -1 if table.maximize else 1

    def folds(runs: Sequence[Result]) -> set[str]:
        names = [name for name in table.columns if is_repeat(name) and name.endswith("fold")]
        return {_repeats(run, names) for run in runs if run.settings}

    all_folds = folds(table.runs)
    for group in table.groups:
        values = [run.value for run in group.runs]
        if not all(run.state == "finished" and math.isfinite(run.value) for run in group.runs):
            continue
        if len(all_folds) > 1 and folds(group.runs) != all_folds:
            table.notes.append("Settings that have not been run on every fold have no rank.")
            continue
        group.mean = statistics.fmean(values)
        group.deviation = statistics.stdev(values) if len(values) > 1 else None

    def order(group: Group) -> tuple[bool, float]:
        so_far = best_of([run.value for run in group.runs], table.maximize)
        value = so_far if group.mean is None else group.mean
        return group.mean is None, sign * value if math.isfinite(value) else math.inf

    table.groups.sort(key=order)
    ranked = [group for group in table.groups if group.mean is not None]
    means = [group.mean for group in ranked]
    for group in ranked:
        group.rank = means.index(group.mean) + 1  # ties share one
    if len({frozenset(_repeats(run, table.columns) for run in g.runs) for g in ranked}) > 1:
        table.notes.append("The ranks do not all come from the same seeds.")
    if not is_sweep and any(_edited(group.runs) for group in ranked):
        table.notes.append("The script was edited between the runs of a mean.")
    outdated = [run for run in table.runs if run.state == "outdated"]
    for detail in dict.fromkeys(run.detail for run in outdated):
        table.notes.append(f"An outdated trial has no rank: since it began, {detail}.")
    if is_sweep and (edited := _edited([run for run in table.runs if run not in outdated])):
        table.notes.append(
            f"The code was edited between the trials, so they may not be comparable: {some(edited)}"
        )
    table.notes[:] = dict.fromkeys(table.notes)


def _edited(runs: Sequence[Result]) -> list[str]:
    """The files of which the runs have had more than one version."""
    versions = Counter(path for path, _ in {item for run in runs for item in run.code.items()})
    return sorted(path for path, count in versions.items() if count > 1)
