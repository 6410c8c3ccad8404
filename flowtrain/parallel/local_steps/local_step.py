"""A local step: each replica updates its own state, and waits for no other."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import Mesh, PartitionSpec

from ..._util.trees import combine
from ...model.axis import AXIS, REPLICA_AXIS, as_one_device
from ...model.precision import at_least_float32
from ...model.state import Batch, Params, TrainState, Tree, merge_constants, merge_rows, split_rows
from ...step.parts import for_joining
from ...step.train_step import (
    Observer,
    StepResults,
    TrainStep,
    Update,
    finished,
    observe,
    step_results,
)

SHARED, STACKED = PartitionSpec(), PartitionSpec(REPLICA_AXIS)
SLICED = PartitionSpec((REPLICA_AXIS, AXIS))
METRICS = PartitionSpec(None, REPLICA_AXIS)


@dataclass(frozen=True, eq=False, kw_only=True)
class LocalStep(TrainStep):
    """Runs a `TrainStep` in each replica, which is one row of the devices of `mesh`.

    The state's arrays have a first axis for the replicas, except for the step and the `PerExample`
    rows. The metrics have a second axis for them, and are fractions for the host to pool. Only
    what an observer reads crosses replicas.
    """

    mesh: Mesh

    def __call__(
        self, state: TrainState, constants: Params, batch: Batch, observers: Mapping[str, Observer]
    ) -> tuple[TrainState, StepResults]:
        updater, per_example = self.updater, self.updater.per_example

        def on_device(shared: Tree, stacked: TrainState, sliced: Tree) -> Tree:
            (count, constants), (batch, rows) = shared, sliced
            old = merge_constants(merge_rows(unstack(stacked), rows), constants)._replace(
                step=count
            )
            update, seen = updater(old, batch, bool(observers) or updater.reads_step)
            new, rows = split_rows(update.state, per_example)
            scalars, arrays = for_joining(seen)
            shown = (stack((update._replace(state=new), scalars)), arrays) if observers else None
            if updater.reads_step:
                batch, rows, arrays = jax.lax.all_gather((batch, rows, arrays), AXIS, tiled=True)
                update = update._replace(state=merge_rows(new, rows))
                step = finished(update, combine(scalars, arrays), old.params, constants, batch)
                new, rows = split_rows(updater.finish(update, step), per_example)
                rows = _of_this_device(rows)
            of_replica, of_device = shown or (None, None)
            new = stack(new._replace(step=None))
            return (new, of_replica), (rows, of_device), _as_fractions(update)

        stacked, rows = split_rows(state._replace(step=None), per_example)
        (new, of_replicas), (rows, arrays), results = jax.shard_map(
            # XLA would keep collectives that have one participant.
            as_one_device(on_device) if self.mesh.shape[AXIS] == 1 else on_device,
            mesh=self.mesh,
            in_specs=(SHARED, STACKED, SLICED),
            out_specs=(STACKED, SLICED, METRICS),
            check_vma=False,
        )((state.step, constants), stacked, (batch, rows))
        new = merge_rows(new, rows)._replace(step=state.step + 1)
        if not observers:
            return new, results
        # The compiler drops each mean that no observer reads, and its collective with it.
        (mean, scalars), old_params = jax.tree.map(_mean, (of_replicas, state.params))
        mean = mean._replace(state=mean.state._replace(step=new.step))
        step = finished(
            mean, combine(scalars, arrays), combine(old_params, constants), constants, batch
        )
        found = jax.tree.map(lambda x: x[None], observe(step, observers))
        return new, StepResults(results.metrics, found, results.names)


def _as_fractions(update: Update) -> StepResults:
    """One replica's metrics. Each has a row for every term: its numerator and its denominator."""
    results = step_results(update, {})
    plain = jnp.stack([results.metrics[0], jnp.ones_like(results.metrics[0])], -1)[:, None]
    rows = [update.fractions.get(name, plain[i]) for i, name in enumerate(results.names)]
    most = max(map(len, rows))
    padded = jnp.stack([jnp.pad(x, [(0, most - len(x)), (0, 0)]) for x in rows])
    return StepResults(padded[None, None], {}, results.names)


def stack(tree: Tree) -> Tree:
    """One replica's arrays, as its part of the stacked ones."""
    return jax.tree.map(lambda x: jnp.asarray(x)[None], tree)


def unstack(tree: Tree) -> Tree:
    return jax.tree.map(lambda x: x[0], tree)


def _of_this_device(rows: Tree) -> Tree:
    def own(x: jax.Array) -> jax.Array:
        size = len(x) // jax.lax.axis_size(AXIS)
        return jax.lax.dynamic_slice_in_dim(x, jax.lax.axis_index(AXIS) * size, size)

    return jax.tree.map(own, rows)


def _mean(stacked: jax.Array) -> Any:
    if not jnp.issubdtype(stacked.dtype, jnp.inexact):
        return stacked[0]
    return at_least_float32(stacked).mean(0).astype(stacked.dtype)
