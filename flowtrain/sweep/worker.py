"""Running a sweep's trials on this host's devices, until none is left to claim."""

import contextlib
import functools
import json
import signal
import subprocess
import tempfile
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from .._util.forking import STOP_SIGNALS
from .._util.text import printable
from ..cluster.signals import Signals
from ..rundir.trials import Outcome, Plan, Settings, best_of, read_outcome, write_outcome
from . import processes
from .folder import SweepFolder
from .processes import Slot
from .recheck import mark_outdated, refuse_changed

_STOPPED = {status for number in STOP_SIGNALS for status in (-number, 128 + number)}


def say(text: str) -> None:
    with contextlib.suppress(OSError):  # a closed terminal must not end the sweep
        print(printable(text), flush=True)


@dataclass
class _Running:
    name: str
    slot: Slot
    process: subprocess.Popen[bytes]
    claim: contextlib.ExitStack


class Worker:
    """Keeps each slot busy with a trial.

    Args:
        sweep: The sweep, whose plan it has joined.
        launch: Names this launch. Its workers do not repeat one another's failed trials.
        command: Gives the script's flags and config files, for a trial's name and settings.

    Attributes:
        signals: Those that have stopped it.
    """

    def __init__(
        self, sweep: SweepFolder, launch: str, command: Callable[[str, Settings], dict[str, Any]]
    ) -> None:
        self._sweep, self._launch, self._command = sweep, launch, command
        self._plan = sweep.plan()
        self._running: list[_Running] = []
        self._tried: set[str] = set()
        self.signals: list[signal.Signals] = []

    def run(self, script: str, slots: Sequence[Slot]) -> None:
        with Signals(lambda number: self.signals.append(signal.Signals(number))).caught():
            try:
                recheck = functools.partial(self._recheck, script, slots[0])
                refuse_changed(self._sweep, Path(script), recheck)
                self._fill(script, slots)
                has_trained = bool(self._running)
                while self._running and not self.signals:
                    time.sleep(0.05)
                    if self._collect():
                        self._fill(script, slots)
                if has_trained:
                    mark_outdated(self._sweep, recheck)
            finally:
                self._stop_all()

    def _request(self, script: str, name: str) -> dict[str, Any]:
        own = {"sweep": str(self._sweep.path), "name": name, "launch": self._launch}
        return {**own, "script": script, **self._command(name, self._plan.trials[name])}

    def _recheck(self, script: str, slot: Slot, name: str) -> Any:
        if self.signals:
            return None
        with tempfile.TemporaryDirectory() as scratch:
            request = {**self._request(script, name), "answer": f"{scratch}/answer.json"}
            with processes.start(Path(scratch), slot, request) as process:
                process.wait()
            answer = Path(request["answer"])
            return json.loads(answer.read_bytes()) if answer.exists() else None

    def has_ended(self, outcome: Outcome) -> bool:
        return outcome.is_final or (outcome.state, outcome.launch) == ("failed", self._launch)

    def _fill(self, script: str, slots: Sequence[Slot]) -> None:
        for slot in slots:
            if self.signals or any(slot is other.slot for other in self._running):
                continue
            if (claimed := self._claim_next()) is None:
                return
            name, claim = claimed
            process = processes.start(self._sweep.path / name, slot, self._request(script, name))
            self._running.append(_Running(name, slot, process, claim))
            say(f"{self._place(name)}: started")

    def _claim_next(self) -> tuple[str, contextlib.ExitStack] | None:
        while True:
            self._plan = self._sweep.plan()
            for group in self._plan.groups():
                for name in group:
                    if name not in self._tried and (claim := self._claim(name, group[0])):
                        return name, claim
            if not self._sweep.extend() and self._sweep.plan().trials == self._plan.trials:
                return None

    def _claim(self, name: str, first_repeat: str) -> contextlib.ExitStack | None:
        folder = self._sweep.path / name
        if self.has_ended(read_outcome(folder)):
            self._tried.add(name)
            return None
        if (claim := self._sweep.claim("trials", name)) is None:
            return None
        self._tried.add(name)
        if not self.has_ended(outcome := read_outcome(folder)):  # it may have, meanwhile
            if read_outcome(self._sweep.path / first_repeat).state != "pruned":
                return claim
            detail = f"it was pruned with {first_repeat}"
            write_outcome(folder, Outcome("pruned", outcome.values, detail))
        claim.close()
        return None

    def _collect(self) -> bool:
        """Sees to the trials whose processes have ended. Returns True if there were any."""
        ended = [one for one in self._running if one.process.poll() is not None]
        for one in ended:
            self._running.remove(one)
            with one.claim, one.process:
                self._conclude(one.name, one.process.returncode)
        return bool(ended)

    def _conclude(self, name: str, status: int) -> None:
        outcome = read_outcome(folder := self._sweep.path / name)
        if status == processes.BAD_STAT and outcome.detail:
            others = self._sweep.outcomes(self._plan).values()
            if not any(other.values for other in others):  # so every trial would fail alike
                raise ValueError(outcome.detail)
        if status and status not in _STOPPED and not (self.has_ended(outcome) or self.signals):
            how = f"status {status}" if status > 0 else signal.strsignal(-status)
            detail = f"its process ended ({how})"
            outcome = replace(outcome, state="failed", detail=detail, launch=self._launch)
            write_outcome(folder, outcome)
        say(f"{self._place(name)}: {_told(self._plan, outcome)}")
        if outcome.state == "failed":
            say(f"  See {folder / processes.OUTPUT}")

    def _stop_all(self) -> None:
        """Lets each trial save. A second Ctrl-C ends the waiting, and reaches the trials too."""
        for one in self._running:
            one.process.terminate()
        while self._running:
            time.sleep(0.05)
            with contextlib.suppress(ValueError):  # the sweep is ending anyway
                self._collect()

    def _place(self, name: str) -> str:
        plan = self._plan
        total = len(plan.groups()[0]) * plan.budget if plan.budget else len(plan.trials)
        return f"[{list(plan.trials).index(name) + 1}/{total}] {name}"


def _told(plan: Plan, outcome: Outcome) -> str:
    if outcome.state in ("finished", "pruned") and outcome.values:
        return f"{outcome.state}, {plan.stat} {best_of(outcome.values, plan.maximize):.4g}"
    if outcome.state == "unfinished":
        return "stopped"
    return f"{outcome.state}: {outcome.detail.partition(chr(10))[0]}"
