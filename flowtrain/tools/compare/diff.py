"""`flowtrain diff`: why two runs differ, from their folders alone."""

import math
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np

from ..._util.directions import direction_of
from ..._util.filenames import STATS
from ..._util.stats_file import read_rows
from ..._util.text import printable
from ...checkpoint.checkpoint import DamagedCheckpoint
from ...checkpoint.formats.format6 import RUN
from ...checkpoint.store import CHECKPOINTS, Store
from ...loop.experiment import experiment_facts
from ...loop.start.changes import state_changes
from ...rundir.record import run_file
from ...rundir.record.comparison import (
    CODE,
    DATA,
    TOPICS,
    UNKNOWN,
    Change,
    compare,
    facts_of,
    not_compared,
)
from ...rundir.storage.locations import AnyPath, Location, as_url, locate
from .weights import WEIGHTS, compare_weights

_HISTORY, _LOSSES = "History", "Losses"
_CLEARLY = 0.01  # the share by which two losses differ that is more than rounding
_MOST_SCORES = 3
_SURE_CAUSES = "update", "state", "seed", "batch_size", "precision"
_NO_CAUSE = "Nothing that they recorded explains it. "
_NOT_RECORDED = (
    "Not recorded: the initial weights, callbacks' arguments, random numbers with no seed, and "
    "edits to files of data. On a GPU, try deterministic=True."
)

Series = dict[int, float]


def diff_runs(first: AnyPath, second: AnyPath) -> str:
    """Says why two runs differ, as `flowtrain diff` does. Print the text that it returns.

    It lists the settings, code, data, packages and devices that differ, the first step at which the
    losses part, and the layers whose weights differ most. It reads the two folders, and changes
    nothing.

    Args:
        first: A run's folder.
        second: Another's. The text says what has changed from the first to this one.
    """
    a, b = _Run(first), _Run(second)
    causes = [*_causes(a, b), *_history(a, b)]
    results = [*_losses(a, b), *compare_weights(a.store, b.store)]
    has_cause = any(change.topic != UNKNOWN for change in causes)
    has_result = any(change.topic != UNKNOWN and change.name for change in results)
    lines = [f"From {a.name} to {b.name}:"]
    if not (has_cause or has_result):
        lines = [f"No difference was found between {a.name} and {b.name}."]
    for topic in (*TOPICS, _HISTORY, _LOSSES, WEIGHTS, UNKNOWN):
        phrases = dict.fromkeys(x.phrase for x in causes + results if x.topic == topic)
        lines += ["", topic, *(f"  {phrase}" for phrase in phrases)] if phrases else []
    if any(change.name == "parted" for change in results) and not any(map(_explains, causes)):
        lines += ["", _NOT_RECORDED if has_cause else _NO_CAUSE + _NOT_RECORDED]
    return "\n".join(printable(line.replace("\n", "?")) for line in lines)


def _explains(cause: Change) -> bool:
    """True if it must change the losses. Another limit, script or callback may not."""
    is_sure = cause.name in _SURE_CAUSES or cause.name.startswith("the initial ")
    return (is_sure and cause.topic != UNKNOWN) or (cause.topic, cause.name) == (DATA, "")


def show_diff(first: Location, second: Location) -> int:
    jax.config.update("jax_platforms", "cpu")  # a live run may be using the GPU or TPU
    print(diff_runs(first, second))
    return 0


class _Run:
    """What a run's folder holds."""

    def __init__(self, path: AnyPath) -> None:
        self.folder, self.name = locate(path), as_url(path) or str(path)
        self.launches, self.store = run_file.launches(self.folder), Store(self.folder / CHECKPOINTS)
        self.has_stats = (self.folder / STATS).exists()
        if not (self.launches or self.has_stats or self.store.checkpoints()):
            raise FileNotFoundError(
                f"There is no run in {self.name}: it has no {run_file.RUN}, {STATS} or checkpoint. "
                "Give the folder that was a run's log_dir."
            )
        try:
            self.checkpoint = self.store.newest_good(scope="contents", together=False, quiet=True)
        except DamagedCheckpoint:  # which `_causes` reports
            self.checkpoint = None

    def facts(self, with_launch: bool, with_checkpoint: bool) -> dict[str, Any]:
        launch = self.launches[-1] if with_launch else None
        if launch:  # no two runs share a log_dir
            settings = {name: x for name, x in launch["settings"].items() if name != "log_dir"}
            launch = launch | {"settings": settings}
        if not (with_checkpoint and (saved := self.checkpoint)):
            return facts_of(launch)
        return experiment_facts(saved.plain_part("experiment"), launch) | {
            "callbacks": list(saved.contents[RUN]["callbacks"]),
            "session_inits": saved.origin["session_inits"],
        }

    def events(self) -> list[tuple[int, str]]:
        """What changed the run on its way, each with the step after which it did."""
        found = []
        for before, now in zip([None, *self.launches], self.launches, strict=False):
            step, accepted = now.get("step", 0), now.get("accepted", [])
            for topic, _, phrase in compare(facts_of(before), facts_of(now)):
                if topic != UNKNOWN and phrase not in accepted:
                    found.append((step, f"it was launched again, and {phrase}"))
            found += [(step, f"it was resumed, although {phrase}") for phrase in accepted]
        if self.checkpoint:
            journal = self.checkpoint.plain_part("journal")
            for name, (step, value) in journal["held"].items():
                found.append((step, f"flowtrain ctl set {name} to {value:g}"))
            for step, count in journal["skips"]:
                found.append((step, f"it was rolled back, and skipped {count} batch(es)"))
        return sorted(found, key=lambda event: event[0])

    def curves(self) -> tuple[dict[str, Series], dict[str, Series]]:
        """Its losses and scores, and its hyperparameters, which hold until they are next logged."""
        scores: dict[str, Series] = {}
        hyperparams: dict[str, Series] = {}
        names = self.facts(bool(self.launches), True).get("hyperparams", {})
        is_from_start = self.launches and self.launches[0].get("step") == 0
        initial = facts_of(self.launches[0])["hyperparams"] if is_from_start else {}
        held = {name: _as_recorded(value) for name, value in initial.items()}
        for step, row in (
            read_rows(self.folder / STATS, skip_damaged=True) if self.has_stats else ()
        ):
            for name, value in row.items():
                if name.endswith("learning_rate") or name in names:
                    held[name] = _as_recorded(value)
                elif name.endswith("loss") or direction_of(name):
                    scores.setdefault(name, {})[step] = value
            for name, value in held.items():
                hyperparams.setdefault(name, {})[step] = value
        return scores, hyperparams


def _as_recorded(hyperparam: float) -> float:
    """As run.json has it, so that setting the value that it has is no change."""
    return float(f"{np.float32(hyperparam):.7g}")


def _causes(a: _Run, b: _Run) -> Iterator[Change]:
    """How their last launches and their newest checkpoints differ."""
    known = bool(a.launches and b.launches), bool(a.checkpoint and b.checkpoint)
    yield from compare(a.facts(*known), b.facts(*known))
    if a.checkpoint and b.checkpoint:
        for phrase in state_changes(a.checkpoint, b.checkpoint):
            yield Change(CODE, "state", phrase)
    for run in (a, b):
        if not run.launches:
            yield not_compared("the script and its settings", f"{run.name} has no {run_file.RUN}")
        elif not run.launches[-1]["script"]:
            yield not_compared("the script", f"{run.name} had none, as in a notebook")
        elif "modules" not in run.launches[-1]:
            yield not_compared("the script's modules", f"{run.name} has no record of them")
        if not run.checkpoint:
            why = f"{run.name} has no undamaged checkpoint"
            yield not_compared("the data, the training step and the weights", why)


def _history(a: _Run, b: _Run) -> Iterator[Change]:
    old, new = a.events(), b.events()
    for run, own, other in ((a, old, new), (b, new, old)):
        for step, what in own:
            if (step, what) not in other:
                yield Change(_HISTORY, run.name, f"{run.name}, after step {step}: {what}")


def _losses(a: _Run, b: _Run) -> Iterator[Change]:
    """Only a line that tells of a difference has a name."""
    (old, old_hyperparams), (new, new_hyperparams) = a.curves(), b.curves()
    losses = [name for name in old if name.endswith("loss") and _shared_steps(name, old, new)]
    if not losses:
        yield not_compared("the losses", "the two have logged none at the same step")
    leading = ["loss"] if "loss" in losses else losses
    for name in leading:
        yield from _parting(name, old[name], new[name], _shared_steps(name, old, new))
        if (ends := (max(old[name]), max(new[name])))[0] != ends[1]:
            phrase = f"{a.name} has logged {name} up to step {ends[0]}, and {b.name} to {ends[1]}"
            yield Change(_LOSSES, "length", phrase)
    # The others follow from the loss, so they are news only if they part before it does.
    apart = _first_differences(old, new)
    until = min((step for step, name, _ in apart if name in leading), default=math.inf)
    earlier = [one for one in apart if one[0] < until][:_MOST_SCORES]
    for step, name, values in earlier + _first_differences(old_hyperparams, new_hyperparams):
        yield Change(_LOSSES, "parted", f"{name} first differs at step {step}: {values}")


def _shared_steps(name: str, old: dict[str, Series], new: dict[str, Series]) -> list[int]:
    return sorted(old[name].keys() & new.get(name, {}).keys())


def _first_differences(
    old: dict[str, Series], new: dict[str, Series]
) -> list[tuple[int, str, str]]:
    """The step, the name and both values. The earliest come first, and of those the losses."""
    found = []
    for name in filter(new.get, old):
        step = _first_apart(old[name], new[name], _shared_steps(name, old, new))
        if step is not None:
            found.append((step, name, _both(old[name][step], new[name][step])))
    return sorted(found, key=lambda one: (one[0], not one[1].endswith("loss")))


def _parting(name: str, old: Series, new: Series, steps: list[int]) -> Iterator[Change]:
    if (first := _first_apart(old, new, steps)) is None:
        phrase = f"{name} is the same in both, from step {steps[0]} to step {steps[-1]}"
        yield Change(_LOSSES, "", phrase)
        return
    clearly = _first_apart(old, new, steps, _CLEARLY)
    phrases = {
        steps[-1]: "at the last step of both,",
        clearly: f"first differs by over {_CLEARLY:.0%} at",
        first: "first differs at",
    }
    for step in sorted(x for x in phrases if x is not None):
        values = _both(old[step], new[step])
        yield Change(_LOSSES, "parted", f"{name} {phrases[step]} step {step}: {values}")
    if clearly is None:
        yield Change(_LOSSES, "parted", f"{name} never differs by over {_CLEARLY:.0%}")


def _first_apart(old: Series, new: Series, steps: list[int], share: float = 0) -> int | None:
    def are_close(x: float, y: float) -> bool:
        return math.isclose(x, y, rel_tol=share) or (math.isnan(x) and math.isnan(y))

    return next((step for step in steps if not are_close(old[step], new[step])), None)


def _both(old: float, new: float) -> str:
    """With enough digits to tell them apart."""
    digits = next((n for n in range(4, 17) if f"{old:.{n}g}" != f"{new:.{n}g}"), 4)
    return f"{old:.{digits}g} against {new:.{digits}g}"
