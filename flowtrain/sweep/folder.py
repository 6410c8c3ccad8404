"""A sweep's folder: agreeing on its plan, claiming its trials, and reporting its end once."""

import contextlib
import json
import time
from collections.abc import Callable, Iterator
from pathlib import Path

from .._util import durable
from ..rundir import trials
from ..rundir.lock import Lock
from ..rundir.status import STATUS
from ..rundir.trials import Outcome, Plan, as_text
from . import search, space

_OWN = ".sweep"


class SweepFolder:
    """The state that a sweep's workers and trials share. Locks end with their processes."""

    def __init__(self, path: Path) -> None:
        self.path = path

    def claim(self, kind: str, name: str) -> contextlib.ExitStack | None:
        """Takes a lock until the result is closed. Returns None if another process has it."""
        stack = contextlib.ExitStack()
        try:
            stack.enter_context(Lock(self.path / _OWN / kind / name).held())
        except RuntimeError:
            return None
        return stack

    @contextlib.contextmanager
    def waiting_for(self, kind: str, name: str) -> Iterator[None]:
        while (stack := self.claim(kind, name)) is None:
            time.sleep(0.1)
        with stack:
            yield

    def plan(self) -> Plan:
        if (plan := trials.read_plan(self.path)) is None:
            raise FileNotFoundError(f"{self.path / trials.SWEEP} has been deleted or moved.")
        return plan

    def outcomes(self, plan: Plan) -> dict[str, Outcome]:
        return {name: trials.read_outcome(self.path / name) for name in plan.trials}

    def check_usable(self) -> None:
        if self.path.exists() and not self.path.is_dir():
            raise ValueError(f"{self.path} is a file. Give --dir a folder for the sweep.")
        runs = [*self.path.glob(STATUS), *self.path.glob(f"*/{STATUS}")]
        if runs and not (self.path / trials.SWEEP).exists():
            raise ValueError(
                f"{runs[0].parent} is a run that is not of a sweep. Give --dir a new folder."
            )

    def join(self, wanted: Plan, worker: str) -> None:
        """Records the plan, if it fits the one that is there."""
        with self.waiting_for("shared", "plan"):
            if (old := trials.read_plan(self.path)) is not None:
                self._continue(old, wanted, worker)
            if wanted.budget is None:
                names, known = list(wanted.trials), list(wanted.trials.values())
                wanted.trials = {
                    names[known.index(one)] if one in known else space.folder_name(one): one
                    for one in space.combinations(wanted.axes)
                }
            trials.write_plan(self.path, wanted)

    def _continue(self, old: Plan, new: Plan, worker: str) -> None:
        """A mistake may be corrected as long as it has led to no result."""
        has_values = any(outcome.values for outcome in self.outcomes(old).values())
        has_trained = has_values or any(self.path.glob("*/checkpoints/step-*"))
        changes, is_new_goal = (
            _changes(old, new),
            (old.stat, old.maximize) != (new.stat, new.maximize),
        )
        is_shared = bool(changes or is_new_goal) and self._has_other_workers(worker)
        if is_new_goal and (has_values or is_shared):
            changes.append(f"it was to {'maximize' if old.maximize else 'minimize'} {old.stat}")
        if changes and (has_trained or is_shared):
            raise ValueError(
                f"{self.path} holds another sweep: {'; '.join(changes)}. Give the same command to "
                "resume it, or a new --dir. You may add values to a grid, or raise --trials."
            )
        if changes:
            for name in old.trials:
                (self.path / name / trials.TRIAL).unlink(missing_ok=True)
        else:
            added = {name: old.fixed[name] for name in new.axes if name not in old.axes}
            new.trials = {name: settings | added for name, settings in old.trials.items()}
            new.axes = {name: new.axes[name] for name in (*old.axes, *added)}  # in the old order

    def _has_other_workers(self, worker: str) -> bool:
        for path in (self.path / _OWN / "workers").iterdir():
            if path.name != worker:
                if (stack := self.claim("workers", path.name)) is None:
                    return True
                stack.close()
        return False

    def extend(self) -> bool:
        """Adds the search's next trials to the plan. Returns False if there are no more."""
        with self.waiting_for("shared", "plan"):
            plan = self.plan()
            if len(plan.groups()) >= (plan.budget or 0):
                return False
            if (proposed := search.propose(plan, self.outcomes(plan))) is None:
                return False
            repeats = {name: axis for name, axis in plan.axes.items() if trials.is_repeat(name)}
            for repeat in space.combinations(repeats):
                settings = proposed | repeat
                plan.trials[space.folder_name(settings)] = settings
            trials.write_plan(self.path, plan)
            return True

    def report_once(self, result: str, send: Callable[[], None]) -> None:
        """Calls `send`, unless some worker has done so for this result."""
        mark = self.path / _OWN / "reported"
        with self.waiting_for("shared", "report"):
            if not (mark.exists() and mark.read_bytes() == json.dumps(result).encode()):
                send()
                durable.write(mark, json.dumps(result).encode())


def _changes(old: Plan, new: Plan) -> list[str]:
    """The differences that would mix unlike results, or drop some."""
    found = []
    if Path(old.script).name != Path(new.script).name or (
        old.script != new.script and old.script_digest != new.script_digest
    ):
        found.append(f"its script was {old.script}")
    for name in dict.fromkeys([*old.axes, *old.fixed, *new.axes, *new.fixed]):
        before, now = old.axes.get(name), new.axes.get(name)
        tried = [old.fixed[name]] if name in old.fixed else before
        if old.budget is None and isinstance(tried, list) and isinstance(now, list):
            is_same = all(value in now for value in tried)
        else:
            is_same = before == now and old.fixed.get(name) == new.fixed.get(name)
        if not is_same:
            found.append(f"--{name} was {_described(old, name)}")
    if (old.budget is None) != (new.budget is None) or len(old.groups()) > (new.budget or 1e99):
        found.append(f"--trials was {old.budget or 'not given'}")
    if old.search_seed != new.search_seed:
        found.append(f"--search-seed was {old.search_seed}")
    if old.devices != new.devices:
        found.append(f"--trial-devices was {old.devices}")
    return found


def _described(plan: Plan, name: str) -> str:
    if isinstance(axis := plan.axes.get(name), list):
        return ",".join(map(as_text, axis))
    if axis is not None:
        return f"{axis['low']}:{axis['high']}" + (":log" if axis["log"] else "")
    if name not in plan.fixed:
        return "not a setting"
    return "different" if isinstance(value := plan.fixed[name], str) else as_text(value)
