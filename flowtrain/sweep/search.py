"""Choosing settings and pruning trials. This is the only module that knows Optuna.

Each decision builds a study from the trials' records. So there is no database that could disagree
with the folders after a kill, and a resumed search decides as an unbroken one does.
"""

import math
import statistics
import zlib
from collections.abc import Mapping, Sequence
from typing import Any

from .._util.checks import optional_import
from ..rundir.trials import Outcome, Plan, Settings, best_of, without_repeats

_RANDOM_TRIALS, _TRIES = 5, 1000
# Keeping a third would keep only one of up to five trials, and often lose a close winner.
_REDUCTION = 2


def optuna() -> Any:
    module = optional_import("optuna", "sweep")
    module.logging.set_verbosity(module.logging.WARNING)
    return module


def _distribution(axis: Any) -> Any:
    kinds = optuna().distributions
    if isinstance(axis, list):
        return kinds.CategoricalDistribution(axis)
    is_whole = isinstance(axis["low"], int) and isinstance(axis["high"], int)
    return (kinds.IntDistribution if is_whole else kinds.FloatDistribution)(**axis)


def _study(plan: Plan, **parts: Any) -> Any:
    return optuna().create_study(direction="maximize" if plan.maximize else "minimize", **parts)


def _score(plan: Plan, values: Sequence[float]) -> float:
    best = best_of(values, plan.maximize)
    return best if math.isfinite(best) else -math.inf if plan.maximize else math.inf


def _rounded(value: Any, axis: Any) -> Any:
    """To three digits, or more in a narrow range, so that a table shows the exact setting."""
    if isinstance(axis, list) or isinstance(value, int):
        return value
    low, high = axis["low"], axis["high"]
    digits = 3 + max(0, round(math.log10(max(-low, high) / (high - low))))
    return float(min(max(float(f"{value:.{digits}g}"), low), high))


def propose(plan: Plan, outcomes: Mapping[str, Outcome]) -> Settings | None:
    """The next settings to try, or None if it finds none that are new."""
    library, axes = optuna(), without_repeats(plan.axes)
    distributions = {name: _distribution(axis) for name, axis in axes.items()}
    groups = plan.groups()
    tried = [without_repeats(plan.trials[group[0]]) for group in groups]
    seed = zlib.crc32(f"{plan.search_seed} {len(groups)}".encode())
    sampler = library.samplers.TPESampler(n_startup_trials=_RANDOM_TRIALS, seed=seed)
    study = _study(plan, sampler=sampler)
    for settings, group in zip(tried, groups, strict=True):
        if result := _result(plan, [outcomes[name] for name in group]):
            study.add_trial(
                library.trial.create_trial(params=settings, distributions=distributions, **result)
            )
    for _ in range(_TRIES):
        drawn = study.ask(distributions).params
        if (settings := {name: _rounded(drawn[name], axes[name]) for name in axes}) not in tried:
            return settings
        if study.sampler is sampler:
            study.sampler = library.samplers.RandomSampler(seed)
    return None


def _result(plan: Plan, group: Sequence[Outcome]) -> dict[str, Any]:
    """What the sampler learns from the trials of one combination: nothing, until they end."""
    states, first = {outcome.state for outcome in group}, group[0]
    if first.state == "pruned":
        reached = {len(first.values): _score(plan, first.values)}
        return {"state": optuna().trial.TrialState.PRUNED, "intermediate_values": reached}
    if "diverged" in states:
        return {"value": _score(plan, [])}
    if states == {"finished"}:
        return {"value": statistics.fmean(_score(plan, outcome.values) for outcome in group)}
    return {}


def is_rung(count: int, first_rung: int) -> bool:
    """True if trials are compared once they have so many values."""
    return count in _rungs(count, first_rung)


def _rungs(count: int, first: int) -> list[int]:
    return [rung for i in range(count.bit_length()) if (rung := first * _REDUCTION**i) <= count]


def lags(
    plan: Plan, values: Sequence[float], others: Sequence[Sequence[float]], first_rung: int
) -> bool:
    """Successive halving: True unless a trial is in the better half of those that came as far."""
    pruners = optuna().pruners
    study = _study(plan, pruner=pruners.SuccessiveHalvingPruner(first_rung, _REDUCTION))
    verdict = False
    for curve in (*others, values):
        trial = study.ask()
        for rung in _rungs(len(curve), first_rung):
            trial.report(_score(plan, curve[:rung]), rung)
            verdict = trial.should_prune()  # which also enters the value in the rung
    return bool(verdict)
