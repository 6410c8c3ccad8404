"""The layout for local steps: replicas that each have a group of devices, and their own state."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import Mesh, NamedSharding

from .._util import checks
from ..model.axis import AXIS, REPLICA_AXIS
from ..model.state import Params, TrainState, Tree
from ..step import exchange, local
from ..step.optimizers import Optimizers
from ..step.parts import PerDevice
from ..step.train_step import StepResults, TrainStep, Updater
from . import drift
from .layout import Devices, Replicas


class ReplicaGroups(Replicas):
    """Neighbouring devices form a replica. Batches and the replicas' mean lie as under `Replicas`.

    Attributes:
        count: The number of replicas.
        groups: The devices of `mesh`, in the same order, with a row for each replica.
        stacked: The sharding of an array whose first axis counts the replicas.
    """

    def __init__(self, devices: Devices, size: int, sync_every: int, outer: Any) -> None:
        self.sync_every, self.outer = checks.whole_number("sync_every", sync_every), outer
        size = checks.whole_number("devices_per_replica", size)
        if outer is not None and not (hasattr(outer, "init") and hasattr(outer, "update")):
            raise TypeError(
                "outer must be an Optax optimizer such as optax.sgd(0.7, momentum=0.9, "
                f"nesterov=True), or None to average the weights, but it is {outer!r:.80}."
            )
        super().__init__(devices)
        self.shows_slices, self.replica_axes = True, (REPLICA_AXIS,)
        self.count, left = divmod(self.slices, size)
        if left:
            options = [n for n in range(1, self.slices + 1) if self.slices % n == 0]
            raise ValueError(
                f"{self.slices} device(s) do not divide into replicas of {size}. Set "
                f"devices_per_replica to one of {options}, or change devices."
            )
        self.groups = Mesh(self.mesh.devices.reshape(self.count, size), (REPLICA_AXIS, AXIS))
        self.stacked = NamedSharding(self.groups, local.STACKED)
        self._copies = jax.jit(self._for_each_replica, out_shardings=self.stacked)
        self._means = jax.jit(self._on_each_device(_means), out_shardings=self.replicated)

    def __str__(self) -> str:
        replicas = f"{self.count} replica{'s' * (self.count > 1)}"
        ending = "averaging" if self.outer is None else "an outer step"
        return f"{super().__str__()}, as {replicas} with {ending} every {self.sync_every} step(s)"

    def round_end(self, global_step: int) -> float:
        return global_step + self.sync_every - global_step % self.sync_every

    def spread(self, fn: PerDevice) -> PerDevice:
        """Runs `fn` on each device's slice. The axis "batch" spans only one replica."""
        specs = local.SHARED, local.SLICED
        return jax.shard_map(fn, mesh=self.groups, in_specs=specs, out_specs=specs, check_vma=False)

    def train_step(self, updater: Updater) -> TrainStep:
        return local.LocalStep(updater, self.spread, mesh=self.groups)

    def check_replicas(self, state: TrainState) -> None:
        if self.groups.shape[AXIS] > 1:
            drift.check_replicas(state, self.groups)

    def jit_steps(self, fn: Callable[..., Any], shardings: Tree, **options: Any) -> Any:
        """Each replica keeps its own metrics, since gathering them would make it wait."""

        @functools.wraps(fn)
        def placed(*arguments: Any) -> Any:
            state, results = fn(*arguments)
            metrics, observed = jax.lax.with_sharding_constraint(
                (results.metrics, results.observed),
                (NamedSharding(self.groups, local.METRICS), self.replicated),
            )
            return state, StepResults(metrics, observed, results.names)

        return jax.jit(placed, out_shardings=(shardings, None), **options)

    def stack(self, arrays: dict[str, Any]) -> dict[str, Any]:
        """Gives each replica a copy of some arrays, or of their placeholders."""
        stacked = {
            name: jax.ShapeDtypeStruct((self.count, *x.shape), x.dtype, sharding=self.stacked)
            for name, x in arrays.items()
            if isinstance(x, jax.ShapeDtypeStruct)
        }
        real = {name: x for name, x in arrays.items() if name not in stacked}
        return stacked | (self._copies(real) if real else {})

    def _for_each_replica(self, tree: Tree) -> Tree:
        return jax.tree.map(lambda x: jnp.broadcast_to(x, (self.count, *x.shape)), tree)

    def means(self, stacked: dict[str, Any], near: dict[str, Any]) -> dict[str, Any]:
        """The replicas' mean of each array, by `exchange.mean`. It is a collective."""
        found: dict[str, Any] = self._means(stacked, near)
        return found

    def exchange(self, outer: Optimizers | None) -> Any:
        """The program that ends a round.

        It maps the replicas' `(params, model_state)` and `(anchor, constants, outer_state)` to the
        new weights for each replica, the same weights once, and the new outer state.
        """

        def on_device(weights: tuple[Params, Tree], shared: tuple[Params, Params, Tree]) -> Tree:
            params, outer_state = exchange.next_params(outer, weights[0], *shared)
            return (params, jax.tree.map(exchange.mean, weights[1])), outer_state

        def end_round(stacked: Tree, shared: Tree) -> Tree:
            weights, outer_state = self._on_each_device(on_device)(stacked, shared)
            return self._for_each_replica(weights), weights, outer_state

        shardings = self.stacked, self.replicated, self.replicated
        return jax.jit(end_round, donate_argnums=0, out_shardings=shardings)

    def _on_each_device(self, fn: Callable[[Tree, Tree], Tree]) -> Callable[[Tree, Tree], Tree]:
        """Maps `fn(own, shared)` over the replicas. Its result must be the same in all."""
        return jax.shard_map(
            lambda stacked, shared: fn(local.unstack(stacked), shared),
            mesh=self.groups,
            in_specs=(local.STACKED, local.SHARED),
            out_specs=local.SHARED,
            check_vma=False,
        )


def _means(own: dict[str, Any], near: dict[str, Any]) -> dict[str, Any]:
    return {name: exchange.mean(array, near.get(name)) for name, array in own.items()}
