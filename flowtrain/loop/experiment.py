"""What determines a run's result: its settings, its traced update and its data."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from .._util.digests import digest_of_numbers
from .._util.trees import named
from ..checkpoint.formats.format6 import Data, Experiment, was_per_device
from ..dataflow import identity
from ..dataflow.core.batches import size_of
from ..dataflow.core.datapoints import Share
from ..dataflow.iterables import reader_for
from ..dataflow.reader import Reader
from ..learner.learner import Learner
from ..learner.traced_update import trace_update
from ..model.inputs import numeric_part
from ..model.state import Batch
from ..rundir.record.comparison import Facts, facts_of, upgrades
from ..rundir.record.provenance import packages
from ..step.optimizers import hyperparams
from .hooks.callback import Callback


def describe_experiment(learner: Learner, reader: Reader, earlier: Experiment | None) -> Experiment:
    """Call it before anything is restored or set, so that it has the initial values.

    Its `data` and `validation` are left for later, since only training needs them.
    """
    settings = learner.settings
    found, held = hyperparams.find(learner.state.opt_state), settings.freeze_batch_norm
    held = [held] if isinstance(held, str) else held
    traced = (
        earlier["update"] if earlier and not upgrades(earlier["packages"], packages()) else None
    )
    return Experiment(
        seed=learner.trainable.seed,
        batch_size=learner.batch_size,
        frozen=sorted(learner.trainable.treatment.untrained),
        freeze_batch_norm=held if isinstance(held, bool) else [*held],
        devices=str(learner.layout),
        per_device=learner.layout.per_device and learner.layout.slices > 1,
        precision=settings.precision,
        accumulate=settings.accumulate,
        ema_decay=settings.ema_decay and float(settings.ema_decay),
        dense=reader.is_dense,
        hyperparams={name: float(h.value) for name, h in found.items() if not h.scheduled},
        update=trace_update(learner, traced),
        packages=packages(),
        data=None,
        validation={},
    )


def experiment_facts(experiment: Facts, launch: Facts | None = None) -> dict[str, Any]:
    """One side of a comparison."""
    return facts_of(launch, {**experiment, "per_device": was_per_device(experiment)})


def describe_data(dataflow: Any, reader: Reader, share: Share, training: bool) -> Data:
    """The sources' fingerprint, and digests of this process's `share` of the first batch."""
    first = [reader.first_batch(training)] if reader.is_fixed else []
    return Data(
        sources=identity.fingerprint(dataflow)["sources"],
        fields=field_digests(first),
        size=sum(map(size_of, first)),
        share=list(share[:2]),
    )


def describe_validation(
    callbacks: Mapping[str, Callback], seed: int, share: Share
) -> dict[str, Data]:
    return {
        key: describe_data(ds, reader_for(ds, seed, share), share, training=False)
        for key, callback in callbacks.items()
        if (ds := callback.validates_on) is not None
    }


def field_digests(batches: Sequence[Batch], size: int | None = None) -> dict[str, str]:
    """A digest of each numeric field of the first `size` examples, however they are batched."""
    found = [named(numeric_part(batch)) for batch in batches]
    return {
        name: digest_of_numbers(np.concatenate(list(_entries((x[name] for x in found), size))))
        for name, first in (found[0].items() if found else ())
        if isinstance(first, np.ndarray)
    }


def _entries(arrays: Iterable[Any], rows: int | None) -> Iterable[Any]:
    for array in map(np.atleast_1d, arrays):
        yield array[:rows].ravel()
        rows = rows and max(0, rows - len(array))
