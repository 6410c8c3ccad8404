"""A sweep's files: its plan in sweep.json, and a trial.json in each trial's folder."""

import json
import math
import re
from collections.abc import Iterable, Mapping
from dataclasses import asdict, dataclass, field
from typing import Any

from .._util.nesting import parse_json
from .storage import files
from .storage.locations import Location

SWEEP, TRIAL = "sweep.json", "trial.json"
Settings = dict[str, Any]


def is_repeat(name: str) -> bool:
    """True for a setting that repeats an experiment, and whose results are therefore averaged."""
    return re.search(r"(^|[._])seed$|(^|\.)fold$", name) is not None


def without_repeats(settings: Mapping[str, Any]) -> Settings:
    return {name: value for name, value in settings.items() if not is_repeat(name)}


def best_of(values: Iterable[float], maximize: bool) -> float:
    """A run's score: the best of its finite values, or NaN if it has none."""
    return (max if maximize else min)(filter(math.isfinite, values), default=math.nan)


@dataclass
class Plan:
    """What a sweep tries, and how it judges the results.

    Attributes:
        script: Its path, as it was typed.
        script_digest: Of its text.
        stat: The stat that ranks the trials.
        maximize: True if higher is better.
        axes: For each setting that varies, a list of values or a dict with low, high and log.
        fixed: The script's other settings. Text may be a secret, so it is only a digest.
        devices: How many each trial gets.
        budget: The number of combinations that a search tries. It is None for a grid.
        search_seed: Decides the search's draws.
        trials: The settings of each trial so far, by the name of its folder, in their order.
    """

    script: str
    script_digest: str
    stat: str
    maximize: bool
    axes: dict[str, Any]
    fixed: Settings
    devices: int
    budget: int | None
    search_seed: int
    trials: dict[str, Settings] = field(default_factory=dict)

    def groups(self) -> list[list[str]]:
        """The names of the trials, with those together that differ only in seed or fold."""
        found: dict[str, list[str]] = {}
        for name, settings in self.trials.items():
            found.setdefault(json.dumps(without_repeats(settings)), []).append(name)
        return list(found.values())


@dataclass
class Outcome:
    """What has become of a trial.

    Attributes:
        state: "unfinished", "finished", "pruned", "diverged" or "failed".
        values: Those of the sweep's stat so far.
        detail: Why it ended.
        launch: For a failed trial, the launch of the sweep that saw it fail.
        step: The step at which it finished or was pruned.
        code: A digest of each of the user's modules that it had loaded then.
        data: A digest of its training and validation data.
        outdated: How the script would now train it differently, if it would.
    """

    state: str = "unfinished"
    values: list[float] = field(default_factory=list)
    detail: str = ""
    launch: str = ""
    step: int = 0
    code: dict[str, str] = field(default_factory=dict)
    data: str = ""
    outdated: str = ""

    @property
    def is_final(self) -> bool:
        """A failed trial is tried again by the next launch, since its cause may have been fixed."""
        return self.state in ("finished", "pruned", "diverged")


def read_plan(folder: Location) -> Plan | None:
    try:
        return Plan(**parse_json((folder / SWEEP).read_bytes()))
    except FileNotFoundError:
        return None
    except (ValueError, TypeError):
        raise ValueError(
            f"{folder / SWEEP} is damaged. Restore it, or start the sweep in a new folder."
        ) from None


def write_plan(folder: Location, plan: Plan) -> None:
    files.write(folder / SWEEP, json.dumps(asdict(plan), indent=1).encode())


def read_outcome(folder: Location) -> Outcome:
    """A record that is missing or damaged is made again when the trial is next launched."""
    try:
        outcome = Outcome(**parse_json((folder / TRIAL).read_bytes()))
        outcome.values = list(map(float, outcome.values))
    except (FileNotFoundError, ValueError, TypeError):
        return Outcome()
    return outcome


def write_outcome(folder: Location, outcome: Outcome) -> None:
    values = [x if math.isfinite(x) else json.dumps(x) for x in outcome.values]
    folder.mkdir(parents=True, exist_ok=True)
    files.write(folder / TRIAL, json.dumps({**asdict(outcome), "values": values}).encode())


def as_text(value: Any) -> str:
    """A value, as a flag or a folder's name has it."""
    return value if isinstance(value, str) else json.dumps(value)


def label(settings: Mapping[str, Any]) -> str:
    return ",".join(f"{name}={as_text(value)}" for name, value in settings.items())
