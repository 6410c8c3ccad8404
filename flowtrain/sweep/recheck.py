"""Whether the trials that have ended are still what the script, as it is now, would train.

Trials differ from one another on purpose. So each is built again, and compared with its own
checkpoint as a resume would compare it.
"""

from collections.abc import Callable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from ..rundir.record import run_file
from ..rundir.trials import Outcome, write_outcome
from .folder import SweepFolder

Recheck = Callable[[str], Mapping[str, Any] | None]
"""Gives a trial's "changes" and its present "code", or None if the script has failed."""


def refuse_changed(sweep: SweepFolder, script: Path, recheck: Recheck) -> None:
    """Before a launch adds trials. Other data would show in any trial, so the first will do."""
    ended, answers = _ended(sweep), {}
    for number, (name, outcome) in enumerate(ended.items()):
        if number == 0 or outcome.outdated or _is_edited(outcome, script):
            if (answer := recheck(name)) and answer["changes"]:
                raise ValueError(
                    f"{sweep.path} holds another sweep: since the trial {name} ended, "
                    f"{answer['changes']}. Change that back, or give a new --dir. To have a trial "
                    "run again, delete its folder."
                )
            answers[name] = answer
    for name, answer in answers.items():
        _record(sweep, name, ended[name], answer)


def mark_outdated(sweep: SweepFolder, recheck: Recheck) -> None:
    """After a launch, during which the code or the data may have been changed."""
    ended = _ended(sweep)
    versions = {item for one in ended.values() for item in [*one.code.items(), ("", one.data)]}
    versions -= {("", "")}  # an earlier version of flowtrain did not record the data
    if len(versions) > len(dict(versions)):
        for name, outcome in ended.items():
            _record(sweep, name, outcome, recheck(name))


def _ended(sweep: SweepFolder) -> dict[str, Outcome]:
    return {
        name: outcome
        for name, outcome in sweep.outcomes(sweep.plan()).items()
        if outcome.state in ("finished", "pruned") and outcome.step
    }


def _is_edited(outcome: Outcome, script: Path) -> bool:
    def is_at(path: Path, digest: str) -> bool:
        return path.is_file() and run_file.digest(path.read_bytes()) == digest

    homes = Path.cwd(), script.parent, script.resolve().parent
    return not all(any(is_at(home / path, x) for home in homes) for path, x in outcome.code.items())


def _record(
    sweep: SweepFolder, name: str, outcome: Outcome, answer: Mapping[str, Any] | None
) -> None:
    if answer is not None:
        code = outcome.code if answer["changes"] else answer["code"]
        if (new := replace(outcome, code=code, outdated=answer["changes"])) != outcome:
            write_outcome(sweep.path / name, new)
